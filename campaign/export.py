"""Export of a batch for annotators: the table, and either the labelling page or ROI files."""

import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image, ImageDraw, ImageFont

from pathal.campaign.crops import extract_patch_crops, extract_point_crops
from pathal.campaign.labeling_page import Question, render_labeling_page
from pathal.campaign.pending import PendingTracker
from pathal.campaign.project import Project
from pathal.campaign.selection import Suggestion
from pathal.campaign.state import Batch, Location, Unit
from pathal.campaign.units import UNIT_TYPES
from pathal.common.atomic_io import OutputDirectory
from pathal.common.csv_io import format_csv
from pathal.datasets.annotations.geojson import format_suggestion_geojson
from pathal.datasets.base import Entry
from pathal.datasets.file_search import to_file_name
from pathal.datasets.tile_store import TileImages
from pathal.datasets.wsi.image_ops import resize_image
from pathal.datasets.wsi.slide import Slide

SUGGESTIONS_FILE = "suggestions.csv"
LABELING_PAGE_FILE = "label.html"
CONTACT_SHEET_FILE = "contact-sheet.png"
TIES_FILE, TIES_PAGE_FILE = "ties.csv", "ties.html"
MAX_QUESTION_COUNT = 3000  # a browser must hold the whole labelling page in memory
_SIZE_COLUMNS = ["tiles", "tissue_mm2", "tissue_pixels", "slides"]
_MAX_SHEET_ROWS, _SHEET_COLUMN_COUNT = 200, 8
_THUMBNAIL_SIZE, _CAPTION_HEIGHT = 160, 26

FileContents = Mapping[str, bytes | str]  # by file name


@dataclass(frozen=True)
class ExportResult:
    """The existing files in the output directory that an export archived or preserved."""

    archives: dict[int, Path]  # batch number -> directory to which its pending files were copied
    modified_paths: list[Path] = field(default_factory=list)  # edited by the user, and preserved


def format_suggestions_csv(
    unit: Unit, suggestions: Sequence[Suggestion], tiles: pd.DataFrame
) -> str:
    """Return the contents of suggestions.csv, with one row for each of `suggestions`."""
    location_columns = UNIT_TYPES[unit].location_columns
    score_columns = list(dict.fromkeys(["score", *(n for s in suggestions for n in s.scores)]))
    size_columns = _SIZE_COLUMNS if UNIT_TYPES[unit].is_patient else []
    rows = []
    for rank, suggestion in enumerate(suggestions, 1):
        row = [rank, *(getattr(suggestion.location, column) for column in location_columns)]
        row += [suggestion.scores.get(column, np.nan) for column in score_columns]
        if size_columns:
            row += _measure_tiles(tiles.iloc[sorted(suggestion.candidate_tiles)])
        rows.append([*row, suggestion.chosen_by])
    return format_csv(["rank", *location_columns, *score_columns, *size_columns, "chosen_by"], rows)


def _measure_tiles(tiles: pd.DataFrame) -> list[Any]:
    """Return the values of `_SIZE_COLUMNS` for `tiles`."""
    area_mm2 = float(np.sum((tiles.tissue * tiles.mm2).to_numpy()))
    pixel_count = round((tiles.tissue * tiles.extent**2 / tiles.aspect).sum())
    return [len(tiles), area_mm2, pixel_count, "; ".join(tiles.slide.unique())]


def build_batch_files(batches: Sequence[Batch], project: Project) -> FileContents:
    """Return the contents of the annotators' files for the last of `batches`, by file name."""
    batch, mapper = batches[-1], project.coordinate_mapper
    catalog, store = project.catalog, project.store
    if UNIT_TYPES[batch.unit].has_rois:
        rois = store.tiles.iloc[mapper.find_tile_indices(batch.asked)]
        store.images.extract_tiles(rois.index.to_numpy())  # faster than one at a time
        return {
            SUGGESTIONS_FILE: batch.table,
            CONTACT_SHEET_FILE: _render_contact_sheet(rois, store.images),
            **_build_roi_files(rois, _get_roi_file_names(batches)[-1], catalog.entries),
        }
    votes: dict[Location, Mapping[str, str]] = {location: {} for location in batch.asked}
    page = _build_page(f"Batch {len(batches)}", [len(batches), batch.date], votes, project)
    return {SUGGESTIONS_FILE: batch.table, LABELING_PAGE_FILE: page}


def build_tie_files(project: Project) -> FileContents:
    """Return the contents of ties.csv and ties.html by file name, or {} if there are no ties."""
    if not project.ties:
        return {}
    rows = [
        [tie.location.slide, tie.location.x, tie.location.y, annotator, vote]
        for tie in project.ties
        for annotator, vote in tie.votes.items()
    ]
    votes = {tie.location: tie.votes for tie in project.ties[:MAX_QUESTION_COUNT]}
    identity = [[project.image_hashes[location.slide], votes[location]] for location in votes]
    return {
        TIES_FILE: format_csv(["slide", "x", "y", "annotator", "vote"], rows),
        TIES_PAGE_FILE: _build_page("Ties", identity, votes, project),
    }


def _build_page(
    title: str,
    identity: Sequence[object],
    votes: Mapping[Location, Mapping[str, str]],
    project: Project,
) -> str:
    """Return a labelling page with a question for each location in `votes`."""
    catalog, choices = project.catalog, project.answer_choices
    if project.store.task == "openset":
        crops = extract_patch_crops(list(votes), catalog.entries)
    else:
        crops = extract_point_crops(list(votes), catalog.entries, catalog.tiling.mpp)
        choices = (*choices[1:], choices[0])  # list background last
    questions = [
        Question(point.slide, point.x, point.y, project.image_hashes[point.slide], point_votes)
        for point, point_votes in votes.items()
    ]
    return render_labeling_page(title, identity, questions, crops, choices)


def write_batch_files(
    output_directory: Path,
    files: FileContents,
    previous_batches: Sequence[Batch],
    tracker: PendingTracker,
) -> ExportResult:
    """Write `files`, and remove the files of `previous_batches` that have no pending location.

    A pending batch whose files would be overwritten is first copied to the directory batch-N.

    Raises:
        PathalError: If a file to be overwritten was created or modified by the user.
    """
    output = OutputDirectory(output_directory)
    pending = [tracker.get_pending_locations(batch) for batch in previous_batches]
    existing_files = {
        name: (output_directory / name).read_bytes()
        for name in (SUGGESTIONS_FILE, LABELING_PAGE_FILE, CONTACT_SHEET_FILE)
        if output.is_unmodified_output(name)
    }
    archived_files, archives = {}, {}
    for number, (batch, locations) in enumerate(zip(previous_batches, pending, strict=True), 1):
        is_on_disk = batch.table.encode() == existing_files.get(SUGGESTIONS_FILE)
        if locations and is_on_disk and batch.table != files.get(SUGGESTIONS_FILE):
            archived_files = {f"batch-{number}/{n}": data for n, data in existing_files.items()}
            archives = {number: output_directory / f"batch-{number}"}
    output.check_no_conflicts([*archived_files, *files])
    for name, content in {**archived_files, **files}.items():
        output.write_file(name, content)
    completed_names = [
        name
        for names, locations in zip(_get_roi_file_names(previous_batches), pending, strict=True)
        for slide, name in names.items()
        if all(location.slide != slide for location in locations)
    ]
    optional_names = {LABELING_PAGE_FILE, CONTACT_SHEET_FILE, TIES_FILE, TIES_PAGE_FILE}
    for name in optional_names.union(completed_names) - set(files):
        output.remove_file(name)
    return ExportResult(archives)


def rewrite_batch_files(
    output_directory: Path,
    files: FileContents,
    previous_batches: Sequence[Batch],
    tracker: PendingTracker,
) -> ExportResult:
    """Write the `files` of a repeated batch, skipping those that the user has modified."""
    modified_paths = OutputDirectory(output_directory).find_conflicts(files)
    modified_names = {path.name for path in modified_paths}
    files = {name: content for name, content in files.items() if name not in modified_names}
    result = write_batch_files(output_directory, files, previous_batches, tracker)
    return replace(result, modified_paths=modified_paths)


def _get_roi_file_names(batches: Sequence[Batch]) -> list[dict[str, str]]:
    """Return a map from slide to ROI file name for each of `batches`.

    A slide's later files include the batch number, so that no file overwrites an earlier one.
    """
    previous_slides: set[str] = set()
    names = []
    for number, batch in enumerate(batches, 1):
        slides = dict.fromkeys(roi.slide for roi in batch.asked if roi.side)
        suffixes = {slide: f"-{number}" if slide in previous_slides else "" for slide in slides}
        names.append({s: f"{to_file_name(s)}.suggested{suffixes[s]}.geojson" for s in slides})
        previous_slides.update(slides)
    return names


def _build_roi_files(
    rois: pd.DataFrame, file_names: Mapping[str, str], entries: Sequence[Entry]
) -> dict[str, str]:
    """Return QuPath GeoJSON by file name; `rois` are rows of `TileStore.tiles` in rank order."""
    files = {}
    for entry in (entry for entry in entries if entry.slide in file_names):
        squares = rois[rois.slide == entry.slide][["x", "y", "extent"]].to_numpy().tolist()
        with Slide(entry.image, entry.mpp) as slide:
            geojson = format_suggestion_geojson(
                squares, slide.bounds, slide.aspect, slide.focus_plane
            )
        files[file_names[entry.slide]] = geojson
    return files


def _render_contact_sheet(rois: pd.DataFrame, images: TileImages) -> bytes:
    """Return a PNG with one row per patient, showing thumbnails of its first `rois`."""
    patients = rois.patient.unique()[:_MAX_SHEET_ROWS]
    column_width, row_height = _THUMBNAIL_SIZE + 4, _THUMBNAIL_SIZE + _CAPTION_HEIGHT + 8
    sheet_size = _SHEET_COLUMN_COUNT * column_width + 4, len(patients) * row_height
    sheet = Image.new("RGB", sheet_size, "white")
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(16)
    for row, patient in enumerate(patients):
        top = row * row_height
        draw.text((4, top + 5), f"{row + 1}.  {patient}", "black", font)
        for column, index in enumerate(rois.index[rois.patient == patient][:_SHEET_COLUMN_COUNT]):
            pixels = resize_image(images[index], _THUMBNAIL_SIZE, _THUMBNAIL_SIZE)
            sheet.paste(Image.fromarray(pixels), (4 + column * column_width, top + _CAPTION_HEIGHT))
    buffer = io.BytesIO()
    sheet.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
