"""A campaign's masks and point labels, and the review status of partly annotated slides."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from pathal.benchmark.learners.labels import Points
from pathal.campaign.coordinates import CoordinateMapper, TileWindow
from pathal.campaign.state import Batch
from pathal.campaign.units import UNIT_TYPES
from pathal.common.hashing import hash_bytes
from pathal.common.types import BoolArray, IndexArray, UInt8Array
from pathal.datasets.annotations import is_polygon_file
from pathal.datasets.base import Catalog, Entry
from pathal.datasets.label_map import GLASS, IGNORED, UNANNOTATED
from pathal.datasets.manifest.label_matching import has_only_suggestion_files
from pathal.datasets.tile_store import TileStore

_GLASS_COLUMN, _UNANNOTATED_COLUMN = -2, -1  # of `TileStore.counts`
# An ROI with a smaller newly labelled fraction may only overlap a polygon of a neighbouring ROI.
_MIN_ANNOTATED_FRACTION = 0.02


@dataclass(frozen=True)
class Annotations:
    """Tiles with masks, and points or patches with one class each."""

    mask_tiles: IndexArray  # indices into the tile store
    points: Points  # a patch is represented by its first pixel
    point_classes: IndexArray

    def __len__(self) -> int:
        return len(self.mask_tiles) + len(self.points)

    @property
    def tiles(self) -> IndexArray:
        """The sorted indices of all tiles with a mask or a point."""
        return np.union1d(self.mask_tiles, self.points.tiles)

    def select_items(self, keep_masks: BoolArray, keep_points: BoolArray) -> Annotations:
        """Return the subset that boolean masks over `mask_tiles` and over `points` select."""
        return Annotations(
            self.mask_tiles[keep_masks], self.points[keep_points], self.point_classes[keep_points]
        )

    def select_tiles(self, keep_tiles: BoolArray) -> Annotations:
        """Return the annotations on the tiles that a boolean mask over the tile store selects."""
        return self.select_items(keep_tiles[self.mask_tiles], keep_tiles[self.points.tiles])

    def exclude_batch(
        self, batch: Batch, tiles: pd.DataFrame, mapper: CoordinateMapper
    ) -> Annotations:
        """Return the annotations that `batch` did not request.

        If a patient had no labels before a patient `batch`, all of its tiles are excluded.
        """
        unit_type = UNIT_TYPES[batch.unit]
        batch_tiles = batch_points = np.zeros(0, np.intp)
        if unit_type.has_rois:
            batch_tiles = mapper.find_overlapping_tiles(batch.asked)
        else:
            batch_points = mapper.find_point_indices(batch.asked)
        if unit_type.is_patient:
            patients = [patient for patient in batch.patients if not batch.outlined.get(patient)]
            batch_tiles = np.union1d(batch_tiles, np.flatnonzero(tiles.patient.isin(patients)))
        return self.select_items(
            ~np.isin(self.mask_tiles, batch_tiles),
            ~np.isin(self.points.to_flat_indices(mapper.tile_size), batch_points),
        )

    def format_counts(self, are_patches: bool) -> str:
        """Format the annotation counts, such as "30 points and 4 outlined tiles"."""
        counts = {
            "patches" if are_patches else "points": len(self.points),
            "outlined tiles": len(self.mask_tiles),
        }
        return " and ".join(f"{count:,} {name}" for name, count in counts.items() if count)


@dataclass(frozen=True)
class _PartlyReviewedStore(TileStore):
    """A `TileStore` that reads unreviewed, unannotated pixels as IGNORED instead of background."""

    reviewed_windows: Mapping[int, list[TileWindow]] = field(default_factory=dict)  # by tile

    def read_label_ids(self, tile: int) -> UInt8Array:
        label_ids = super().read_label_ids(tile)
        if not self.tiles.unreviewed.iat[tile]:
            return label_ids
        is_reviewed = _draw_windows(self.reviewed_windows.get(tile, []), self.tile_size)
        return np.where((label_ids == UNANNOTATED) & ~is_reviewed, np.uint8(IGNORED), label_ids)


def add_review_status(
    store: TileStore,
    catalog: Catalog,
    batches: Sequence[Batch],
    mapper: CoordinateMapper,
    outdated_slides: Sequence[str],
) -> TileStore:
    """Return `store` with the tile columns `outlined`, `done` and `has_labels`.

    `outlined` is the number of labelled pixels. `done` marks tiles that need no more annotation.
    If `catalog.unannotated` is "background", it applies only to the regions that were reviewed.
    Nothing counts as reviewed on `outdated_slides`, whose annotators lacked one of the classes.
    """
    tiles, counts = store.tiles, store.counts
    is_annotated = tiles.annotated.to_numpy(bool)
    areas = (tiles.width * tiles.height).to_numpy()
    labelled_counts = areas - counts[:, _GLASS_COLUMN] - counts[:, _UNANNOTATED_COLUMN]
    roi_counts, reviewed_windows = _measure_rois(store, labelled_counts, batches, mapper)
    is_outdated = tiles.slide.isin(outdated_slides).to_numpy()
    reviewed_windows = {tile: w for tile, w in reviewed_windows.items() if not is_outdated[tile]}
    is_annotated_roi = np.zeros(len(tiles), bool)
    for tile, windows in reviewed_windows.items():
        is_annotated_roi[tile] = _draw_windows(windows, store.tile_size).sum() == areas[tile]
    is_mostly_labelled = labelled_counts >= counts[:, _UNANNOTATED_COLUMN]
    is_done = is_annotated_roi | (is_annotated & is_mostly_labelled)
    has_labels = is_annotated & (is_done | (labelled_counts > 0))
    tiles = tiles.assign(outlined=labelled_counts, done=is_done, has_labels=has_labels)
    if catalog.unannotated == "ignore":
        return replace(store, tiles=tiles)

    partial_slides = _find_partly_annotated_slides(catalog.entries, batches, tiles, roi_counts)
    partial_slides += outdated_slides
    is_reviewed = is_annotated_roi | (is_annotated & ~tiles.slide.isin(partial_slides).to_numpy())
    is_unreviewed = is_annotated & ~is_reviewed
    counts, label_hashes = counts.copy(), tiles.label_hash.to_numpy(object, copy=True)
    counts[is_unreviewed, _UNANNOTATED_COLUMN] = 0
    label_hashes[is_unreviewed] += " unreviewed"
    for tile in (tile for tile in reviewed_windows if is_unreviewed[tile]):
        mask = _draw_windows(reviewed_windows[tile], store.tile_size)
        counts[tile, _UNANNOTATED_COLUMN] = np.sum(store.read_label_ids(tile)[mask] == UNANNOTATED)
        label_hashes[tile] += hash_bytes(mask.tobytes())
    tiles = tiles.assign(
        done=is_done | is_reviewed,
        has_labels=has_labels
        | (is_annotated & (is_reviewed | (counts[:, _UNANNOTATED_COLUMN] > 0))),
        unreviewed=is_unreviewed,
        label_hash=label_hashes,
    )
    store = replace(store, tiles=tiles, counts=counts)
    return _PartlyReviewedStore(**vars(store), reviewed_windows=reviewed_windows)


def _measure_rois(
    store: TileStore,
    labelled_counts: IndexArray,
    batches: Sequence[Batch],
    mapper: CoordinateMapper,
) -> tuple[IndexArray, dict[int, list[TileWindow]]]:
    """Return each tile's labelled pixel count in ROIs, and the ROIs that have gained labels."""
    tiles, size = store.tiles, store.tile_size
    areas, extents = (tiles.width * tiles.height).to_numpy(), tiles.extent.to_numpy()

    def count_labelled_pixels(tile: int, windows: list[TileWindow]) -> int:
        if not labelled_counts[tile] or areas[tile] in map(_compute_area, windows):
            return int(labelled_counts[tile])
        label_ids = store.read_label_ids(tile)[_draw_windows(windows, size)]
        return int(np.sum((label_ids != GLASS) & (label_ids != UNANNOTATED)))

    roi_windows, reviewed_windows = defaultdict(list), defaultdict(list)
    rois = [(roi, batch.tile_size) for batch in batches for roi in batch.asked if roi.side]
    for roi, old_size in rois:
        if not (windows := mapper.find_roi_windows(roi)):
            continue
        roi_size = round(roi.side * size / extents[windows[0].tile])  # in current tile pixels
        old_count = roi.outlined * (roi_size / (old_size or roi_size)) ** 2
        new_count = sum(count_labelled_pixels(window.tile, [window]) for window in windows)
        area = sum(map(_compute_area, windows))
        for window in windows:
            roi_windows[window.tile].append(window)
            if new_count - old_count > _MIN_ANNOTATED_FRACTION * area:
                reviewed_windows[window.tile].append(window)
    roi_counts = np.zeros_like(labelled_counts)
    for tile, windows in roi_windows.items():
        roi_counts[tile] = count_labelled_pixels(tile, windows)
    return roi_counts, dict(reviewed_windows)


def _compute_area(window: TileWindow) -> int:
    rows, columns = window.rows, window.columns
    return int((rows.stop - rows.start) * (columns.stop - columns.start))


def _draw_windows(windows: Sequence[TileWindow], tile_size: int) -> BoolArray:
    mask = np.zeros((tile_size, tile_size), bool)
    for window in windows:
        mask[window.rows, window.columns] = True
    return mask


def has_glass(store: TileStore) -> BoolArray:
    """Return, for each tile of `store`, whether its mask contains glass."""
    if store.task == "openset":
        return np.zeros(len(store.tiles), bool)
    return store.counts[:, _GLASS_COLUMN] > 0


def _find_partly_annotated_slides(
    entries: Sequence[Entry], batches: Sequence[Batch], tiles: pd.DataFrame, roi_counts: IndexArray
) -> list[str]:
    """Return the slides that are annotated only within ROIs, and so are not fully reviewed."""
    tile_batches = [batch for batch in batches if batch.unit == "tile"]
    roi_slides = {roi.slide for batch in tile_batches for roi in batch.asked}
    # The labelled pixels inside ROIs minus those outside, for each slide.
    balance = (2 * roi_counts - tiles.outlined).groupby(tiles.slide).sum()
    roi_slides |= set(balance.index[balance > 0])

    def is_partly_annotated(entry: Entry) -> bool:
        if entry.negative or not all(is_polygon_file(file.path) for file in entry.label_files):
            return False
        return entry.slide in roi_slides or has_only_suggestion_files(entry)

    return [entry.slide for entry in entries if is_partly_annotated(entry)]
