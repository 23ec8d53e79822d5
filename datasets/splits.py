"""Patient-disjoint splits and external cohorts."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pathal.common.errors import DatasetError, StudyError, format_truncated_list
from pathal.datasets.base import RESERVED_COHORTS, Catalog, Entry
from pathal.datasets.label_map import LabelEncoder, LabelMap, get_class_names
from pathal.datasets.tile_store import TileStore

_MAX_SPLIT_ATTEMPTS = 200


def compute_split_sizes(
    declared_splits: list[str], validation: float, test: float, fill_declared: bool = False
) -> dict[str, int]:
    """Return the number of patients without a declared split to assign to each split.

    Args:
        declared_splits: Each patient's declared split or external cohort; "" if there is none.
        validation: A fraction of the unassigned patients or, if at least 1, a count.
        test: The same for the test split.
        fill_declared: Whether a split with declared patients is filled up to its fraction of all
            patients. Otherwise it receives no more patients.

    Raises:
        DatasetError: If no patient would remain for the pool.
    """
    unassigned_count = declared_splits.count("")
    internal_count = sum(split in ("", "pool", "validation", "test") for split in declared_splits)
    min_pool_size = int("pool" not in declared_splits)
    requested_sizes = {"validation": validation, "test": test} if unassigned_count else {}
    sizes = {
        split: _to_patient_count(size, unassigned_count)
        for split, size in requested_sizes.items()
        if split not in declared_splits
    }
    for split, size in requested_sizes.items():
        if fill_declared and split in declared_splits:
            missing_count = _to_patient_count(size, internal_count) - declared_splits.count(split)
            available_count = unassigned_count - sum(sizes.values()) - min_pool_size
            sizes[split] = max(0, min(missing_count, available_count))
    sizes["pool"] = unassigned_count - sum(sizes.values())
    if sizes["pool"] < min_pool_size:
        raise DatasetError(
            f"{unassigned_count} patients without a split are too few for validation, test and a "
            "pool; lower split.validation and split.test, or declare the splits in the manifest"
        )
    return sizes


def _to_patient_count(size: float, total_count: int) -> int:
    return int(size) if size >= 1 else max(round(size * total_count), int(size > 0))


def describe_partial_splits(entries: Iterable[Entry]) -> list[str]:
    """Return a warning for each declared split of `entries` that may gain unassigned patients."""
    patient_counts = Counter({entry.patient: entry.split for entry in entries}.values())
    return [
        f"Patients whom the manifest names for {split}: {patient_counts[split]}. A study adds "
        f"others, from the {patient_counts['']} without a split, until it has split.{split} of "
        f"all patients; split.{split} = 0 adds none."
        for split in ("validation", "test")
        if patient_counts[split] and patient_counts[""]
    ]


def assign_cohorts(
    store: TileStore, validation: float, test: float, rng: np.random.Generator
) -> NDArray[np.str_]:
    """Split the patients at random, and return each tile's split or external cohort name.

    The first random split with every class in every split is used. If no attempt achieves that,
    the one with the most classes is used. See `compute_split_sizes` for `validation` and `test`.
    """
    patient_indices, _ = pd.factorize(store.tiles.patient, sort=True)
    cohorts = _get_declared_cohorts(store.tiles).groupby(patient_indices).max().to_numpy(object)
    tile_has_class = pd.DataFrame(store.counts[:, : len(store.classes)] > 0)
    has_class = tile_has_class.groupby(patient_indices).any().to_numpy()
    unassigned_indices = np.flatnonzero(cohorts == "")
    sizes = compute_split_sizes(cohorts.tolist(), validation, test, store.from_manifest)
    assignments = np.repeat(list(sizes), list(sizes.values()))
    random_splits = [split for split, size in sizes.items() if size]
    best_cohorts, best_coverage = cohorts, -1
    for _ in range(_MAX_SPLIT_ATTEMPTS):
        cohorts = cohorts.copy()
        cohorts[unassigned_indices] = rng.permutation(assignments)
        coverage = sum(has_class[cohorts == split].any(0).sum() for split in random_splits)
        if coverage > best_coverage:
            best_cohorts, best_coverage = cohorts, coverage
        if coverage == len(random_splits) * has_class.any(0).sum():
            break
    return np.asarray(best_cohorts.astype(str)[patient_indices])


def assign_listed_cohorts(
    store: TileStore, patients: Mapping[Any, Sequence[str]]
) -> NDArray[np.str_]:
    """Return each tile's cohort according to `patients`, the config's `split.patients` table.

    A split that the dataset declares takes precedence. Other unlisted patients join the pool,
    because they may be renamed training patients and must not be used for testing.
    """
    tiles = store.tiles
    split_by_patient = {patient: split for split, group in patients.items() for patient in group}
    if len(split_by_patient) < sum(len(set(group)) for group in patients.values()):
        raise StudyError("split.patients lists a patient in two splits; keep one")
    listed_cohorts = tiles.patient.map(split_by_patient).fillna("")
    declared_cohorts = _get_declared_cohorts(tiles).groupby(tiles.patient).transform("max")
    tuning_splits = ["pool", "validation"]
    is_leaked = listed_cohorts.isin(tuning_splits) & ~declared_cohorts.isin(["", *tuning_splits])
    if is_leaked.any():
        leaked_patients = format_truncated_list(tiles.patient[is_leaked].unique())
        raise StudyError(
            f"the dataset now tests on {leaked_patients}, which split.patients lists for the pool "
            "or validation, so tuning may have used them. Restore their earlier split, or tune "
            "again with a new --out"
        )
    cohorts = declared_cohorts.where(declared_cohorts != "", listed_cohorts).replace("", "pool")
    if patients.get("test") and not (cohorts == "test").any():
        raise StudyError(
            "the dataset has none of the test patients that split.patients lists "
            f"({format_truncated_list(patients['test'], 3)}). If they were renamed, rename them "
            "there too. For a dataset that was not used in tuning, delete [split.patients] from "
            "the config"
        )
    return np.asarray(cohorts.to_numpy(str))


def _get_declared_cohorts(tiles: pd.DataFrame) -> pd.Series[str]:
    return tiles.split.where(tiles.split != "external", tiles.cohort)


def add_external_cohort(
    catalog: Catalog,
    name: str,
    cohort: Catalog,
    classes: LabelMap,
    merge: Mapping[str, list[str]],
) -> Catalog:
    """Return `catalog` with the entries of `cohort` appended as the external cohort `name`.

    `classes` overrides the cohort's label map. `merge` maps a class of the cohort to the model
    classes that are scored as it.
    """
    class_names = get_class_names(catalog.legend)
    if name in RESERVED_COHORTS:
        raise DatasetError(f"an external cohort cannot be named {name!r}")
    members = [member for group in merge.values() for member in group]
    if not all(merge.values()) or len({*members} & {*class_names[1:]}) != len(members):
        raise DatasetError(
            f"external.{name}.merge must list, once each, classes from "
            f"{format_truncated_list(class_names[1:], 99)}"
        )
    if conflicting_names := {*merge} & {*class_names}:
        raise DatasetError(
            f"external.{name}.merge needs a name other than "
            f"{format_truncated_list(conflicting_names)}"
        )

    def convert_label_map(label_map: LabelMap) -> LabelMap:
        remapped = _remap_classes(label_map, classes, merge)
        try:
            LabelEncoder(class_names, remapped)
        except DatasetError as error:
            raise DatasetError(
                f"external.{name}: {error}. Map it under `classes` or `merge`"
            ) from error
        return remapped

    default_label_map = convert_label_map(cohort.legend)
    entries = [
        replace(
            entry,
            slide=f"{name}/{entry.slide}",
            patient=f"{name}/{entry.patient}",
            split="external",
            cohort=name,
            legend=convert_label_map(entry.legend) if entry.legend else default_label_map,
        )
        for entry in cohort.entries
    ]
    study_images = {entry.image.resolve() for entry in catalog.entries}
    if duplicates := study_images & {entry.image.resolve() for entry in entries}:
        raise DatasetError(
            f"external.{name} repeats images of the study: "
            f"{format_truncated_list(sorted(duplicates), 3)}"
        )
    return replace(
        catalog,
        entries=[*catalog.entries, *entries],
        merges={**catalog.merges, name: merge},
        notes=(*catalog.notes, *cohort.notes),
    )


def _remap_classes(
    label_map: LabelMap, overrides: LabelMap, merge: Mapping[str, list[str]]
) -> LabelMap:
    """Return `label_map` with its values reassigned according to `overrides` and `merge`.

    `overrides` may list an individual label value, or a class name to reassign all its values.
    """
    targets = {
        str(value).casefold(): class_name
        for class_name, values in overrides.items()
        for value in values
    }
    remapped: dict[str, list[str | int]] = {}
    for class_name, values in [*label_map.items(), *overrides.items()]:
        default_target = targets.get(class_name.casefold(), class_name)
        for value in (class_name, *values):
            target = targets.get(str(value).casefold()) or default_target
            # A merged class is stored as its first member; evaluation sums over the group.
            remapped.setdefault(merge.get(target, [target])[0], []).append(value)
    return remapped
