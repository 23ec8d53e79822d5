"""The `folder` dataset, which the user describes in `manifest.csv` and `dataset.toml`."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import (
    ModelWrapValidatorHandler,
    PrivateAttr,
    StrictInt,
    ValidationError,
    model_validator,
)

from pathal.common.csv_io import WORKBOOK_SUFFIXES
from pathal.common.errors import DatasetError
from pathal.common.toml_io import read_toml
from pathal.common.validation import format_validation_error
from pathal.datasets.base import Catalog, Dataset, Tiling, UnannotatedPolicy
from pathal.datasets.label_map import LabelEncoder, get_class_names
from pathal.datasets.manifest.label_matching import attach_label_files
from pathal.datasets.manifest.reader import parse_path, read_manifest

MANIFEST_NAME, CONFIG_NAME = "manifest.csv", "dataset.toml"
_AUTO_MPP = 1.0  # unless the encoder has a resolution of its own


class DatasetConfig(Tiling):
    """The schema of `dataset.toml`."""

    _has_auto_mpp: bool = PrivateAttr(False)
    unannotated: UnannotatedPolicy = "ignore"
    annotations: str | None = None  # directory to search for rows with an empty annotation cell
    classes: dict[str, list[StrictInt | str]]

    @model_validator(mode="wrap")
    @classmethod
    def _parse_auto_mpp(cls, values: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        is_auto = values.get("mpp") == "auto"
        config = validate(values | {"mpp": _AUTO_MPP} if is_auto else values)
        config._has_auto_mpp = is_auto
        return config

    def create_encoder(self) -> LabelEncoder:
        """Return the label encoder of `classes`; raise DatasetError if they are inconsistent."""
        return LabelEncoder(get_class_names(self.classes), self.classes)


def find_manifest(directory: Path) -> Path:
    """Return the path of manifest.csv in `directory`, or of the workbook that replaces it.

    Raises:
        DatasetError: If there are several manifests, and their entries differ.
    """
    default_path = directory / MANIFEST_NAME
    paths = [default_path, *map(default_path.with_suffix, WORKBOOK_SUFFIXES)]
    first_path, *other_paths = [path for path in paths if path.is_file()] or [default_path]
    for path in other_paths:
        if read_manifest(path)[0] != read_manifest(first_path)[0]:
            raise DatasetError(f"{first_path} and {path} differ; move the outdated one away")
    return first_path


def read_dataset_config(path: Path) -> DatasetConfig:
    """Parse and validate the `dataset.toml` at `path`; raise DatasetError if it is invalid."""
    with DatasetError.wrap_file_errors(path, DatasetError):
        try:
            config = DatasetConfig(**read_toml(path))
        except ValidationError as error:
            raise ValueError(format_validation_error(error, DatasetConfig)) from error
        config.create_encoder()
    return config


@dataclass(frozen=True)
class PartialCatalog:
    """The `catalog` of a manifest's valid rows, and the `errors` of its invalid rows."""

    catalog: Catalog
    errors: list[str]
    directory_errors: list[str]  # non-empty if the annotation directory does not exist


class Folder(Dataset):
    """Your own slides, described by manifest.csv and dataset.toml."""

    layout = "DIR/manifest.csv and DIR/dataset.toml, which `pathal init` generates"

    def catalog(self) -> Catalog:
        result = self.read_partial_catalog()
        catalog = result.catalog
        # The annotation directory need not exist before the first annotation does.
        has_labels = any(entry.label_files for entry in catalog.entries)
        if errors := result.errors + (result.directory_errors if has_labels else []):
            raise DatasetError("\n".join(errors))
        return replace(catalog, notes=(*catalog.notes, *result.directory_errors))

    def read_partial_catalog(self) -> PartialCatalog:
        """Read the manifest and `dataset.toml`, collecting row errors instead of raising them."""
        manifest_path, config_path = find_manifest(self.folder), self.folder / CONFIG_NAME
        for path in (manifest_path, config_path):
            if not path.is_file():
                raise self.missing(f"{path}: no such file")
        entries, errors, notes = read_manifest(manifest_path)
        try:
            config = read_dataset_config(config_path)
        except DatasetError as error:
            raise DatasetError("\n".join([str(error), *errors])) from error
        annotation_directory, directory_errors = None, []
        if config.annotations is not None:
            annotation_directory = parse_path(config.annotations, self.folder)
            if not annotation_directory.is_dir():
                directory_errors.append(
                    f"{config_path}: annotations = {config.annotations!r}, but there is no "
                    f"directory {annotation_directory}. Create it, or correct the value."
                )
        entries, matching_errors, matching_notes = attach_label_files(
            entries, self.folder, annotation_directory, config.create_encoder()
        )
        catalog = Catalog(
            entries,
            config.classes,
            Tiling(**config.model_dump(include=set(Tiling.model_fields))),
            config.unannotated,
            notes=(*notes, *matching_notes),
            from_manifest=True,
            has_auto_mpp=config._has_auto_mpp,
        )
        return PartialCatalog(catalog, errors + matching_errors, directory_errors)
