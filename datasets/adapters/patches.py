"""Patch datasets for the open-set task, with one directory for each class."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import mode
from typing import Any, ClassVar

from pydantic import field_validator

from pathal.common.errors import DatasetError
from pathal.datasets.base import (
    MAX_TILE_SIZE,
    MIN_TILE_SIZE,
    Archive,
    Catalog,
    Dataset,
    Entry,
    Task,
    Tiling,
)
from pathal.datasets.file_search import find_files
from pathal.datasets.wsi.pillow_backend import open_image

PATCH_SPLIT_NOTE = "The split is by patch, so it is not patient-disjoint."
_SIZE_SAMPLE_COUNT = 100  # approximate number of patches opened to estimate their size


class PatchDataset(Dataset):
    """Base class of patch datasets. Without patient IDs, each patch counts as a patient."""

    task: ClassVar[Task] = "openset"
    defaults: ClassVar[dict[str, Any]] = {"split": {"validation": 0.1, "test": 0.2}}

    def get_extracted_directory(self, name: str) -> Path:
        """Return the subdirectory `name` if it exists, otherwise the dataset directory."""
        return self.folder / name if (self.folder / name).is_dir() else self.folder

    def list_patches(
        self, directory: Path, split: str = "", parse_label: Callable[[str], str] = str
    ) -> list[Entry]:
        """Return an entry for each image in a class subdirectory of `directory`.

        The label is `parse_label` applied to the subdirectory name, and the split is `split`.
        """
        entries = []
        for image in find_files(directory):
            parts = image.parts[len(directory.parts) :]
            if len(parts) > 1:
                name = "/".join([split, *parts] if split else parts)
                entries.append(Entry(name, name, image, split=split, label=parse_label(parts[0])))
        if not entries:
            raise self.missing(f"{directory}: no class directories with images")
        return entries


def build_custom_patch_catalog(entries: list[Entry], patient_pattern: str | None) -> Catalog:
    """Build a catalog whose tile size is the most common width of a sample of `entries`.

    Patches from the edge of a slide can be smaller than the rest, so one patch is not enough.
    """
    widths = []
    for entry in entries[:: max(1, len(entries) // _SIZE_SAMPLE_COUNT)]:
        with DatasetError.wrap_file_errors(entry.image), open_image(entry.image) as image:
            widths.append(image.width)
    tile_size = min(max(mode(sorted(widths, reverse=True)), MIN_TILE_SIZE), MAX_TILE_SIZE)
    return _build_catalog(entries, Tiling(tile_size=tile_size), patient_pattern)


def _build_catalog(entries: list[Entry], tiling: Tiling, patient_pattern: str | None) -> Catalog:
    """Build a catalog of `entries`, extracting patient IDs with `patient_pattern`.

    If `patient_pattern` is None, each patch counts as one patient.
    """
    if patient_pattern is None:
        return Catalog(entries, tiling=tiling, notes=(PATCH_SPLIT_NOTE,))
    entries = [
        replace(entry, patient=_extract_patient(entry, patient_pattern)) for entry in entries
    ]
    patient_count = len({entry.patient for entry in entries})
    note = f"The split is by patient. The patch names identify {patient_count} patients."
    return Catalog(entries, tiling=tiling, notes=(note,))


def _extract_patient(entry: Entry, pattern: str) -> str:
    # Matching is case-insensitive, so that `p01` and `P01` are in the same split.
    match = re.search(pattern, entry.slide, re.IGNORECASE)
    patient = match[1 if match.re.groups else 0] if match else None
    if not patient:
        raise DatasetError(
            f"{entry.image}: the pattern {pattern} finds no patient in {entry.slide}; "
            "rename the file, or change the option that identifies the patients"
        )
    return patient.upper()


class ClassFolders(PatchDataset):
    """Your own patches, with one directory for each class."""

    layout = "DIR/<class>/*.png (or .jpg, .tif)"

    # A regular expression for `<class>/<file>`. Its first group, or all of it, is the patient.
    patient_pattern: str | None = None

    @field_validator("patient_pattern")
    @classmethod
    def _check_pattern(cls, pattern: str | None) -> str | None:
        try:
            re.compile(pattern or "")
        except re.error as error:
            raise ValueError(f"expected a regular expression such as P[0-9]+ ({error})") from error
        return pattern

    def catalog(self) -> Catalog:
        return build_custom_patch_catalog(self.list_patches(self.folder), self.patient_pattern)


class Kather2016(PatchDataset):
    """5,000 colorectal texture patches, eight classes."""

    source = "Kather et al., Scientific Reports 6:27988, 2016, CC BY 4.0. Zenodo record 53169."
    layout = "DIR/01_TUMOR ... DIR/08_EMPTY, directly or as the zip unpacks"
    defaults: ClassVar[dict[str, Any]] = PatchDataset.defaults | {
        "openset": {"targets": ["TUMOR", "LYMPHO", "MUCOSA"]}
    }

    by_patient: bool = False  # off, because the ten patients' classes are very imbalanced
    mirror: str = "https://zenodo.org/records/53169/files"

    def list_archives(self) -> list[Archive]:
        name = "Kather_texture_2016_image_tiles_5000"
        return [Archive(f"{self.mirror}/{name}.zip", "0ddbebfc56344752028fda72602aaade", name)]

    def catalog(self) -> Catalog:
        directory = self.get_extracted_directory(self.list_archives()[0].directory_name)
        entries = self.list_patches(directory, parse_label=lambda name: name.split("_", 1)[-1])
        pattern = r"CRC-Prim-HE-\d\d" if self.by_patient else None
        return _build_catalog(entries, Tiling(tile_size=150, mpp=0.495), pattern)


class NctCrc(PatchDataset):
    """NCT-CRC-HE-100K, tested on CRC-VAL-HE-7K: OpenAL's dataset."""

    source = "Kather, Halama and Marx, 2018, CC BY 4.0. Zenodo record 1214456."
    layout = "DIR/NCT-CRC-HE-100K/<class>/*.tif and DIR/CRC-VAL-HE-7K/<class>/*.tif"
    defaults: ClassVar[dict[str, Any]] = {
        "split": {"validation": 0.05},
        "openset": {"targets": ["TUM", "LYM", "NORM"]},
    }
    variants: ClassVar[dict[str, dict[str, Any]]] = {
        "33%": {},
        "42%": {"openset": {"exclude": ["BACK", "DEB"]}},
        "imbalanced": {"openset": {"limit": {"LYM": 6000, "NORM": 3000, "TUM": 9000}}},
    }

    normalised: bool = True
    mirror: str = "https://zenodo.org/records/1214456/files"

    def list_archives(self) -> list[Archive]:
        pool = (
            ("NCT-CRC-HE-100K", "6fd702d11df6292bc054397ae038a464")
            if self.normalised
            else ("NCT-CRC-HE-100K-NONORM", "035777cf327776a71a05c95da6d6325f")
        )
        test = ("CRC-VAL-HE-7K", "2fd1651b4f94ebd818ebf90ad2b6ce06")
        return [Archive(f"{self.mirror}/{name}.zip", md5, name) for name, md5 in (pool, test)]

    def catalog(self) -> Catalog:
        pool, test = (self.folder / archive.directory_name for archive in self.list_archives())
        note = "Validation is split from the pool by patch; the test set is of other patients."
        entries = self.list_patches(pool) + self.list_patches(test, "test")
        return Catalog(entries, tiling=Tiling(tile_size=224, mpp=0.5), notes=(note,))
