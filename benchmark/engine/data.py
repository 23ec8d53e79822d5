"""Loads the tiles and the oracle of a study, and splits the tiles into cohorts."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from pathal.benchmark.config.factories import create_dataset
from pathal.benchmark.config.schema import Config, SplitConfig, validate_config
from pathal.benchmark.engine.tasks import Oracle, Task, get_task
from pathal.benchmark.learners.config import EncoderConfig
from pathal.benchmark.learners.encoders.registry import find_encoder_spec
from pathal.common.rng import create_rng
from pathal.common.types import IndexArray
from pathal.datasets import Catalog, Tiling
from pathal.datasets.splits import assign_cohorts, assign_listed_cohorts, describe_partial_splits
from pathal.datasets.tile_store import TileStore, build_store

_MAX_MPP_RATIO = 1.6


@dataclass(frozen=True)
class StudyData:
    """The tiles of a study and the oracle that provides their labels."""

    task: Task
    catalog: Catalog
    store: TileStore
    oracle: Oracle


@dataclass(frozen=True)
class Split:
    """The tiles of each cohort, as indices into the tile store."""

    pool: IndexArray
    held_out: Mapping[str, IndexArray]  # by cohort; only tiles with ground truth


def load_catalog(config: Config) -> Catalog:
    """Load the dataset's catalog with the tiling and the external cohorts of `config`."""
    catalog = create_dataset(config).catalog()
    spec = find_encoder_spec(config.encoder.name)
    defaults = catalog.tiling.model_dump()
    if spec and catalog.has_auto_mpp:
        defaults["mpp"] = spec.mpp
    tiling = validate_config(Tiling, defaults | config.tiling, "tiling.")
    if spec:
        notes = _describe_resolution_mismatch(config.encoder, spec.mpp, tiling)
        catalog = replace(catalog, notes=(*catalog.notes, *notes))
    unannotated = config.segmentation.unannotated or catalog.unannotated
    catalog = replace(catalog, tiling=tiling, unannotated=unannotated)
    if catalog.from_manifest and (config.split.validation or config.split.test):
        catalog = replace(
            catalog, notes=(*catalog.notes, *describe_partial_splits(catalog.entries))
        )
    return get_task(config).prepare_catalog(catalog, config)


def _describe_resolution_mismatch(
    encoder: EncoderConfig, expected_mpp: float, tiling: Tiling
) -> list[str]:
    if not tiling.mpp:
        return []
    input_mpp = tiling.mpp * tiling.tile_size / (encoder.size or tiling.tile_size)
    if 1 / _MAX_MPP_RATIO < input_mpp / expected_mpp < _MAX_MPP_RATIO:
        return []
    return [
        f"{encoder.name} is meant for {expected_mpp} µm a pixel, but receives {input_mpp:.2g}, "
        "which is tiling.mpp × tiling.tile_size / encoder.size."
    ]


def load_data(
    config: Config, catalog: Catalog | None = None, store: TileStore | None = None
) -> StudyData:
    """Return the `StudyData` of `config`, loading `catalog` and `store` if they are None."""
    task, catalog = get_task(config), catalog or load_catalog(config)
    store = store or build_store(catalog, task.name)
    return StudyData(task, catalog, store, task.create_oracle(store, catalog, config))


def assign_fixed_cohorts(store: TileStore, sizes: SplitConfig) -> NDArray[np.str_]:
    """Return the cohort name of each tile of `store` in the seed-independent split."""
    if sizes.patients:
        return assign_listed_cohorts(store, sizes.patients)
    return assign_cohorts(store, sizes.validation, sizes.test, create_rng(0, "fixed split"))


def create_split(seed: int, store: TileStore, oracle: Oracle, sizes: SplitConfig) -> Split:
    """Split `store` into the pool and the held-out cohorts, by `seed` if `sizes.per_seed`."""
    if sizes.per_seed and not sizes.patients:
        cohorts = assign_cohorts(store, sizes.validation, sizes.test, create_rng(seed, "split"))
    else:
        cohorts = assign_fixed_cohorts(store, sizes)
    is_annotated = store.tiles.annotated.to_numpy(bool)
    held_out = {}
    for cohort in sorted(set(np.unique(cohorts).tolist()) - {"pool"}):
        tiles = np.flatnonzero((cohorts == cohort) & is_annotated)
        held_out[cohort] = oracle.get_ground_truth(tiles).drop_unlabelled_tiles().tiles
    return Split(np.flatnonzero(cohorts == "pool"), held_out)
