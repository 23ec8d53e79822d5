"""Classification of patch images into one CSV table."""

import csv
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import batched
from pathlib import Path

from filelock import FileLock

from pathal.common.atomic_io import OutputDirectory
from pathal.common.csv_io import format_csv, unescape_cell
from pathal.common.errors import DatasetError
from pathal.common.parallel import track_progress
from pathal.common.paths import find_common_path, format_relative_path
from pathal.common.types import UInt8Array
from pathal.datasets.file_search import find_files
from pathal.datasets.wsi.backend import DECODE_ERRORS
from pathal.datasets.wsi.image_ops import resize_image
from pathal.datasets.wsi.pillow_backend import decode_rgb, open_image
from pathal.datasets.wsi.slide import IMAGE_SUFFIXES, compute_image_hashes
from pathal.inference.jobs import (
    PredictorSource,
    create_executor,
    format_unfinished_error,
    get_predictor,
)
from pathal.inference.predictor import Predictor

CLASSES_FILE = "classes.csv"
# A row is an unreviewed prediction until `class` is changed or `annotator` is filled in.
_COLUMNS = (
    "slide",
    "class",
    "probability",
    "predicted_class",
    "annotator",
    "path",
    "image_hash",
    "model",
)
_MAX_SIZE_RATIO = 4  # of a patch's size to the model's tile size
_PATCHES_PER_JOB = 4096

type Row = dict[str, str]  # cells by column name


@dataclass(frozen=True)
class PatchPredictionResult:
    """The table path, patch count and errors of one `predict_patches` call."""

    table_path: Path  # not written if `patch_count` is 0
    patch_count: int
    errors: list[str]  # one message per skipped image


def predict_patches(
    model: PredictorSource, input_paths: Sequence[Path], output_directory: Path
) -> PatchPredictionResult:
    """Classify the images at or under `input_paths`, into classes.csv in `output_directory`.

    The table keeps the rows of other images, from earlier and concurrent calls. An unreadable image
    is skipped and reported in the result.
    """
    output, errors = OutputDirectory(output_directory), list[str]()
    output.check_no_conflicts([CLASSES_FILE])
    root, paths = _find_patches(input_paths)
    jobs = [PatchJob(model, group) for group in batched(paths, _PATCHES_PER_JOB, strict=False)]
    with (
        create_executor(model, len(jobs)) as executor,
        track_progress(jobs, "Groups of patches") as progress_bar,
    ):

        def show_progress(job_count: int) -> None:
            progress_bar.update(job_count - progress_bar.n)

        results = executor.execute_jobs(jobs, show_progress)
    rows: dict[Path, Row] = {}
    for index, job in enumerate(jobs):
        job_rows, job_errors = results.get(index, ({}, map(format_unfinished_error, job.paths)))
        rows |= job_rows
        errors += job_errors
    for path, image_hash in compute_image_hashes(list(rows)).items():
        rows[path]["image_hash"] = image_hash
    if rows:
        with FileLock(output_directory / f".{CLASSES_FILE}.lock"):
            table = _merge_rows(_read_rows(output), rows, root)
            cells = ([row.get(column, "") for column in _COLUMNS] for row in table)
            output.write_file(CLASSES_FILE, format_csv(_COLUMNS, cells))
    return PatchPredictionResult(output_directory / CLASSES_FILE, len(rows), errors)


@dataclass(frozen=True)
class PatchJob:
    """Classifies the images at `paths`, and returns their rows and errors."""

    model: PredictorSource
    paths: Sequence[Path]

    def __str__(self) -> str:
        return f"the prediction of {self.paths[0]}"

    def __call__(self) -> tuple[dict[Path, Row], list[str]]:
        predictor, rows, errors = get_predictor(self.model), {}, []

        def read_patches() -> Iterator[tuple[Path, UInt8Array]]:
            for path in track_progress(self.paths, "Predicting patches", transient=True):
                try:
                    yield path, _read_patch(path, predictor)
                except DatasetError as error:
                    errors.append(str(error))

        for path, logits in predictor.predict_logits(read_patches()):
            probability, class_id = logits.mean((1, 2)).softmax(0).max(0)
            rows[path] = {
                "class": predictor.classes[class_id],
                "probability": f"{round(float(probability), 4):g}",
                "predicted_class": predictor.classes[class_id],
                "path": str(path),
                "model": predictor.checksum[:8],
            }
        return rows, errors


def _read_rows(output: OutputDirectory) -> list[Row]:
    if not output.is_unmodified_output(CLASSES_FILE):
        return []
    with (output.path / CLASSES_FILE).open(encoding="utf-8", newline="") as file:
        rows = [{key: unescape_cell(row[key]) for key in row} for row in csv.DictReader(file)]
    return [{"predicted_class": row["class"]} | row for row in rows]  # older tables lack it


def _merge_rows(old_rows: list[Row], new_rows: dict[Path, Row], root: Path) -> list[Row]:
    """Merge `new_rows` into `old_rows`, updating known images and giving new ones unique names.

    New names are relative to `root`, or to its nearest parent for which none is in use. A row
    without a path, from an older table, is taken to describe the image with its name.
    """
    table = {row["slide"]: row for row in old_rows}
    names = {Path(row["path"]): row["slide"] for row in old_rows if row.get("path")}
    used_names, new_paths = set(names.values()), new_rows.keys() - names.keys()
    for directory in (root, *root.parents, Path()):  # the last one gives absolute paths
        new_names = {path: format_relative_path(path, directory) for path in new_paths}
        if used_names.isdisjoint(new_names.values()):
            break
    names |= new_names
    table |= {names[path]: row | {"slide": names[path]} for path, row in new_rows.items()}
    return list(table.values())


def _find_patches(input_paths: Sequence[Path]) -> tuple[Path, list[Path]]:
    """Return the common directory of `input_paths`, and the image paths at or under them."""
    directories, images = [], []
    for path in (Path(os.path.normpath(path.absolute())) for path in input_paths):
        matches = find_files(path, IMAGE_SUFFIXES) if path.is_dir() else [path]
        if not matches:
            raise DatasetError(f"{path}: contains no images ({' '.join(sorted(IMAGE_SUFFIXES))})")
        directories.append(path if path.is_dir() else path.parent)
        images += matches
    return find_common_path(directories), list(dict.fromkeys(images))


def _read_patch(path: Path, predictor: Predictor) -> UInt8Array:
    size = predictor.tiling.tile_size
    with DatasetError.wrap_file_errors(path, *DECODE_ERRORS), open_image(path) as image:
        if max(image.size) > max(1024, _MAX_SIZE_RATIO * size):
            raise ValueError(
                f"{image.width} x {image.height} pixels is too large for a model with tile size "
                f"{size}; split the image into patches of the size used in the campaign"
            )
        return resize_image(decode_rgb(image, predictor.applies_icc_profiles), size, size)
