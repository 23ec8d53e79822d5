"""Validation of a `folder` dataset: reads every slide without tiling it and collects all errors."""

import io
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from pathal.common.atomic_io import OutputDirectory
from pathal.common.csv_io import format_csv
from pathal.common.errors import DatasetError, format_truncated_list
from pathal.common.hashing import hash_bytes
from pathal.common.parallel import map_in_threads
from pathal.common.types import BoolArray, FloatArray
from pathal.datasets.annotations import SlideLabels, open_labels
from pathal.datasets.base import Catalog, Entry, Tiling
from pathal.datasets.file_search import to_file_name
from pathal.datasets.label_map import BACKGROUND, LabelEncoder, get_class_names
from pathal.datasets.manifest.dataset import Folder
from pathal.datasets.manifest.label_matching import UNUSED_FILE_PREFIXES
from pathal.datasets.overlay import TileBox, draw_overlay
from pathal.datasets.splits import describe_partial_splits
from pathal.datasets.tile_store import (
    NEGATIVE_SLIDE_HINT,
    format_duplicate_error,
    is_blank,
    is_reviewed,
)
from pathal.datasets.tiling import compute_tissue_fractions, detect_tissue
from pathal.datasets.wsi.slide import MAX_UPSAMPLING, CorruptRegionError, Slide

_MAX_LABEL_SAMPLE_COUNT = 16_000_000  # per slide, to estimate the labelled area outside tiles
_FINGERPRINT_CROP_SIZE = 512


@dataclass
class ValidationReport:
    """The errors and notes of a dataset, and the (slide, class, level-0 pixel count) areas."""

    errors: list[str]
    notes: list[str]
    areas: list[tuple[str, str, int]] = field(default_factory=list)


@dataclass
class _SlideReport:
    errors: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    areas: dict[str, int] = field(default_factory=dict)  # level-0 pixel count by class name
    tile_count: int = 0
    is_annotated: bool = False
    fingerprint: str = ""  # equal for duplicates of an image
    is_blank: bool = False
    overlay_png: bytes = b""

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        try:
            yield
        except DatasetError as error:
            self.errors.append(str(error))


@dataclass(frozen=True)
class _TileGrid:
    keep_mask: BoolArray  # (rows, columns)
    extent: float  # the width of a tile in level-0 pixels
    boxes: list[TileBox]  # of the tiles in `keep_mask`


def validate_dataset(directory: Path, output_directory: Path) -> ValidationReport:
    """Validate the dataset in `directory`, and write `areas.csv` and `overlays/SLIDE.png`.

    Errors in rows, images and label files are returned in the report.

    Raises:
        PathalError: If the manifest or `dataset.toml` cannot be read at all, or an output would
            overwrite a user's file in `output_directory`.
    """
    with DatasetError.wrap_file_errors(output_directory):
        output = OutputDirectory(output_directory)
    output.check_no_conflicts(["areas.csv"])
    stale_overlays = {
        name for name in output.list_unmodified_outputs() if name.startswith("overlays/")
    }
    result = Folder(root=directory).read_partial_catalog()
    catalog = result.catalog
    slide_reports = []
    pending_reports = map_in_threads(
        lambda entry: _validate_slide(entry, catalog), catalog.entries, "Checking"
    )
    for entry, slide_report in zip(catalog.entries, pending_reports, strict=True):
        if slide_report.overlay_png:
            name = f"overlays/{to_file_name(entry.slide)}.png"
            with DatasetError.wrap_file_errors(output_directory / name):
                output.write_file(name, slide_report.overlay_png)
            stale_overlays.discard(name)
            slide_report.overlay_png = b""  # keeps memory use independent of the slide count
        slide_reports.append(slide_report)
    report = _merge_reports(catalog, slide_reports, result.directory_errors + result.errors)
    with DatasetError.wrap_file_errors(output_directory):
        output.write_file("areas.csv", format_csv(["slide", "class", "pixels"], report.areas))
    for name in stale_overlays:
        output.remove_file(name)
    return report


def _merge_reports(
    catalog: Catalog, slide_reports: list[_SlideReport], catalog_errors: list[str]
) -> ValidationReport:
    """Concatenate `slide_reports`, and add the checks that span slides, such as duplicates."""
    entries = catalog.entries
    report = ValidationReport(catalog_errors, [*catalog.notes, *describe_partial_splits(entries)])
    unannotated_slides = []
    duplicate_groups: dict[tuple[str, bool], dict[str, str]] = defaultdict(dict)
    for entry, slide in zip(entries, slide_reports, strict=True):
        report.errors += slide.errors
        report.notes += [f"{entry.slide}: {note}" for note in slide.notes]
        report.areas += [(entry.slide, name, area) for name, area in slide.areas.items()]
        if not slide.is_annotated and not slide.errors:
            unannotated_slides.append(entry.slide)
        if slide.fingerprint:
            duplicate_groups[slide.fingerprint, slide.is_blank][entry.slide] = entry.patient
    for (_, is_blank_image), patient_by_slide in duplicate_groups.items():
        if len(set(patient_by_slide.values())) > 1 and not is_blank_image:
            report.errors.append(format_duplicate_error(patient_by_slide))
        elif len(patient_by_slide) > 1:
            names = format_truncated_list(patient_by_slide)
            report.notes.append(f"These slides are the same image: {names}")
    if unannotated_slides:
        names = format_truncated_list(unannotated_slides)
        report.notes.append(f"No annotation ({len(unannotated_slides)}): {names}")
        if not any(note.startswith(UNUSED_FILE_PREFIXES) for note in catalog.notes):
            report.notes.append(NEGATIVE_SLIDE_HINT)  # an unused file may hold the slide's labels
    used_classes = {name for _, name, _ in report.areas}
    if unused := [name for name in get_class_names(catalog.legend)[1:] if name not in used_classes]:
        report.notes.append(f"Classes that no slide has: {format_truncated_list(unused)}")
    patient_count = len({entry.patient for entry in entries})
    tile_count = sum(slide.tile_count for slide in slide_reports)
    report.notes.append(f"Slides: {len(entries)}. Patients: {patient_count}. Tiles: {tile_count}.")
    return report


def _validate_slide(entry: Entry, catalog: Catalog) -> _SlideReport:
    report, classes = _SlideReport(), get_class_names(catalog.legend)
    with report.collect_errors(), Slide(entry.image, entry.mpp) as slide:
        grid = _TileGrid(np.zeros((0, 0), bool), 0, [])
        with report.collect_errors():  # after an invalid resolution, still validate the labels
            grid = _compute_tile_grid(slide, catalog.tiling)
            if (factor := catalog.tiling.tile_size / grid.extent) > MAX_UPSAMPLING:
                report.notes.append(f"enlarged {factor:.1f} times; is its mpp {slide.mpp:g} right?")
            if not grid.boxes:
                report.notes.append("no tissue")
        report.tile_count = len(grid.boxes)
        with suppress(CorruptRegionError):
            report.fingerprint, report.is_blank = _compute_fingerprint(slide, grid.boxes)
        with open_labels(entry, LabelEncoder(classes, catalog.legend), slide) as labels:
            report.areas = {
                classes[label_id]: round(area)
                for label_id, area in sorted(labels.compute_areas().items())
                if label_id < len(classes) and area
            }
            report.is_annotated = bool(report.areas) or is_reviewed(entry, catalog.unannotated)
            report.notes += [f"{text}: {count}" for text, count in labels.warning_counts.items()]
            if report.areas and not grid.keep_mask.all():
                fractions = _compute_untiled_fractions(labels, slide, grid)
                report.notes += _describe_untiled_areas(classes, fractions, report.areas)
            buffer = io.BytesIO()
            draw_overlay(slide, labels, classes, grid.boxes).save(buffer, "PNG", compress_level=1)
            report.overlay_png = buffer.getvalue()
    return report


def _compute_tile_grid(slide: Slide, tiling: Tiling) -> _TileGrid:
    extent = tiling.tile_size * slide.get_scale(tiling.mpp)
    keep_mask = compute_tissue_fractions(detect_tissue(slide, tiling)) >= tiling.min_tissue
    boxes = [
        (column * extent, row * extent / slide.aspect, extent)
        for row, column in np.argwhere(keep_mask).tolist()
    ]
    return _TileGrid(keep_mask, extent, boxes)


def _compute_fingerprint(slide: Slide, boxes: list[TileBox]) -> tuple[str, bool]:
    """Return a hash of the size of `slide` and of up to three crops at `boxes`.

    The second return value is whether the first crop is blank.
    """
    if not boxes:
        return "", True
    left, top, width, height = slide.bounds
    crops = []
    for x, y, _ in dict.fromkeys([boxes[0], boxes[len(boxes) // 2], boxes[-1]]):
        crop_width, crop_height = (
            max(1, int(min(_FINGERPRINT_CROP_SIZE, remaining_length)))
            for remaining_length in (width - x, (height - y) * slide.aspect)
        )
        crops.append(slide.read_region(left + x, top + y, crop_width, crop_height, 1))
    digest = hash_bytes(b"".join(crop.tobytes() for crop in crops))
    return f"{width} {height} {digest}", is_blank(crops[0])


def _compute_untiled_fractions(labels: SlideLabels, slide: Slide, grid: _TileGrid) -> FloatArray:
    """Return the fraction of each label ID's area in `labels` that `grid.keep_mask` excludes."""
    row_count, column_count = grid.keep_mask.shape
    max_size = (_MAX_LABEL_SAMPLE_COUNT / grid.keep_mask.size) ** 0.5
    size = max(1, int(min(grid.extent, max_size)))  # samples along the edge of a tile
    label_ids = labels.read_region(
        *slide.bounds[:2], column_count * size, row_count * size, grid.extent / size
    )
    is_discarded = ~grid.keep_mask.repeat(size, 0).repeat(size, 1)
    total_counts = np.bincount(label_ids.ravel(), minlength=256)
    return np.bincount(label_ids[is_discarded], minlength=256) / np.maximum(total_counts, 1)


def _describe_untiled_areas(
    classes: tuple[str, ...], fractions: FloatArray, areas: dict[str, int]
) -> list[str]:
    items = [
        f"{name} {fraction:.1%} (about {fraction * areas[name]:,.0f} pixels)"
        for name, fraction in zip(classes, fractions, strict=False)
        if fraction and name in areas and name != classes[BACKGROUND]
    ]
    return [f"annotated outside all tiles: {'; '.join(items)}"] if items else []
