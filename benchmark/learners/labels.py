"""The labels that a learner trains on and that a model is scored against."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from typing import Self

import cv2
import numpy as np

from pathal.common.array_cache import NamedArrays, RowArray, get_or_compute_rows
from pathal.common.hashing import hash_values
from pathal.common.types import BoolArray, FloatArray, IndexArray, UInt8Array
from pathal.datasets.label_map import GLASS, UNANNOTATED
from pathal.datasets.tile_store import TileStore

NO_LABEL = 255
_MAX_CACHED_PIXELS = 1 << 26


def get_resize_indices(source_size: int, target_size: int) -> IndexArray:
    """Return the source index at the center of each target pixel, for nearest-neighbor resizing."""
    return (2 * np.arange(target_size) + 1) * source_size // (2 * target_size)


def _create_empty_indices() -> IndexArray:
    return np.zeros(0, np.intp)


@dataclass(frozen=True)
class Points:
    """Single pixels, each given by a tile index and by a row and a column within that tile."""

    tiles: IndexArray = field(default_factory=_create_empty_indices)
    rows: IndexArray = field(default_factory=_create_empty_indices)
    columns: IndexArray = field(default_factory=_create_empty_indices)

    def __len__(self) -> int:
        return len(self.tiles)

    def __getitem__(self, index: IndexArray | BoolArray | slice) -> Points:
        return Points(self.tiles[index], self.rows[index], self.columns[index])

    def to_flat_indices(self, tile_size: int) -> IndexArray:
        """Return each point's flat index into an array of shape (tile, tile_size, tile_size)."""
        return (self.tiles * tile_size + self.rows) * tile_size + self.columns

    @classmethod
    def from_flat_indices(cls, flat_indices: IndexArray, tile_size: int) -> Points:
        """Create `Points` from `flat_indices` into an array (tile, tile_size, tile_size)."""
        tiles, pixels = np.divmod(flat_indices, tile_size**2)
        return cls(tiles, *np.divmod(pixels, tile_size))


class MaskReader:
    """Reads the label images of a tile store as class indices.

    Args:
        store: The tile store.
        glass: The class that glass pixels are mapped to, or NO_LABEL.
        unannotated: The class that unannotated tissue is mapped to, or NO_LABEL.
    """

    def __init__(self, store: TileStore, glass: int, unannotated: int) -> None:
        classes = np.arange(len(store.classes))
        self._store, self.tile_size = store, store.tile_size
        self._label_ids = [*classes, GLASS, UNANNOTATED]  # in the column order of store.counts
        label_classes = np.array([*classes, glass, unannotated])
        self._label_to_class_matrix = np.asarray(label_classes[:, None] == classes, np.float32)
        self._class_lookup = np.full(256, NO_LABEL, np.uint8)
        self._class_lookup[self._label_ids] = label_classes
        # Every round scores the same masks, and decompressing them takes longer than scoring.
        cache_size = _MAX_CACHED_PIXELS // store.tile_size**2
        self._read_cached_label_ids = lru_cache(cache_size)(store.read_label_ids)
        self._grids_by_size: dict[int, RowArray] = {}

    def count_pixels(self, tiles: IndexArray) -> FloatArray:
        """Return the pixel count of each class in each of `tiles`, of shape (tile, class)."""
        return np.asarray(self._store.counts[tiles] @ self._label_to_class_matrix)

    def is_annotated(self, tiles: IndexArray) -> BoolArray:
        """Return whether the store has a label image for each of `tiles`."""
        return np.isin(tiles, self._annotated_tiles)

    def read_mask(self, tile: int) -> UInt8Array:
        """Return the class of each pixel of `tile`, of shape (tile_size, tile_size)."""
        return np.asarray(self._class_lookup.take(self._store.read_label_ids(tile)))

    def read_grids(self, tiles: IndexArray, grid_size: int) -> UInt8Array:
        """Return the masks of annotated `tiles`, downsampled to shape (tile, grid_size**2)."""
        if grid_size not in self._grids_by_size:
            self._grids_by_size[grid_size] = self._load_grids(grid_size)
        rows = np.searchsorted(self._annotated_tiles, tiles)
        return np.asarray(cv2.LUT(self._grids_by_size[grid_size].take(rows), self._class_lookup))

    def compute_confusion_matrix(self, tiles: IndexArray, predicted: UInt8Array) -> FloatArray:
        """Count pixels by (true, predicted) class. `predicted` has shape (tile, S, S) for any S."""
        class_count = self._label_to_class_matrix.shape[1]
        counts = np.zeros((256, class_count))
        indices = get_resize_indices(predicted.shape[1], self.tile_size)
        for tile, grid in zip(tiles.tolist(), predicted, strict=True):
            images = [self._read_cached_label_ids(tile), grid.take(indices, 1)[indices]]
            counts += cv2.calcHist(images, [0, 1], None, counts.shape, [0, 256, 0, class_count])
        return np.asarray(self._label_to_class_matrix.T @ counts[self._label_ids])

    def _load_grids(self, grid_size: int) -> RowArray:
        store, indices = self._store, get_resize_indices(self.tile_size, grid_size)

        def downsample_masks(rows: IndexArray) -> NamedArrays:
            tiles = self._annotated_tiles[rows]
            grids = [store.read_label_ids(tile)[indices][:, indices] for tile in tiles]
            return {"codes": np.reshape(grids, (len(rows), grid_size**2))}

        key = hash_values("mask grids", self.tile_size, grid_size)
        row_keys = [hash_values(x) for x in store.tiles.label_hash.iloc[self._annotated_tiles]]
        return get_or_compute_rows(key, row_keys, 256, downsample_masks, "Reducing masks")["codes"]

    @cached_property
    def _annotated_tiles(self) -> IndexArray:
        return np.flatnonzero(self._store.tiles.annotated.to_numpy(bool))


@dataclass(frozen=True)
class Labels(ABC):
    """The labels of a set of tiles. Index arguments are positions in `tiles`.

    Attributes:
        tiles: The tile indices, as `Model.load` takes them, of shape (len(self),).
        class_count: The number of classes.
    """

    tiles: IndexArray
    class_count: int

    def __len__(self) -> int:
        return len(self.tiles)

    @property
    @abstractmethod
    def counts(self) -> FloatArray:
        """The labelled pixel counts, of shape (tile, class). A patch counts 1 for its class."""

    @property
    @abstractmethod
    def fractions(self) -> FloatArray:
        """The labelled fraction of each tile's area for each class, of shape (tile, class)."""

    @abstractmethod
    def mask(self, index: int, side: int | None = None) -> UInt8Array:
        """Return the label mask of one tile.

        Args:
            index: An index into `tiles`.
            side: The edge length that the mask is resized to. The default is the tile size.

        Returns:
            Class indices of shape (side, side), with 255 (NO_LABEL) at unlabelled pixels. The mask
            of a patch always has shape (1, 1).
        """

    @abstractmethod
    def compute_confusion_matrix(self, indices: IndexArray, predicted: UInt8Array) -> FloatArray:
        """Count patches or mask pixels by true and predicted class. Point labels are not counted.

        Args:
            indices: Indices into `tiles`, of shape (N,).
            predicted: Predicted classes of shape (N, S, S), on a square grid of any size S.

        Returns:
            The counts, of shape (true class, predicted class).
        """

    @abstractmethod
    def select_tiles(self, keep_mask: BoolArray) -> Self:
        """Return the labels of `tiles[keep_mask]`."""

    def drop_unlabelled_tiles(self) -> Self:
        """Return these labels without non-target patches and tiles that have no labelled pixel."""
        return self.select_tiles(self.counts.sum(1) > 0)


@dataclass(frozen=True)
class PixelLabels(Labels):
    """Segmentation labels: dense masks for some tiles, and point labels in any tile.

    Attributes:
        has_mask: Whether the mask of each of `tiles` is part of the labels.
        points: The labelled single pixels.
        point_classes: The class of each of `points`.
    """

    _reader: MaskReader
    has_mask: BoolArray
    points: Points = field(default_factory=Points)
    point_classes: IndexArray = field(default_factory=_create_empty_indices)

    @property
    def tile_size(self) -> int:
        return self._reader.tile_size

    @cached_property
    def mask_counts(self) -> FloatArray:
        """The mask pixel counts, of shape (tile, class), excluding point labels."""
        return self._reader.count_pixels(self.tiles) * self._has_annotated_mask[:, None]

    @cached_property
    def counts(self) -> FloatArray:
        counts = self.mask_counts.copy()
        np.add.at(counts, (np.searchsorted(self.tiles, self.points.tiles), self.point_classes), 1)
        return counts

    @property
    def fractions(self) -> FloatArray:
        return self.counts / self.tile_size**2

    def mask(self, index: int, side: int | None = None) -> UInt8Array:
        tile, side = self.tiles[index], side or self.tile_size
        if not self.has_mask[index]:
            mask = np.full((side, side), NO_LABEL, np.uint8)
        elif side == self.tile_size:
            mask = self._reader.read_mask(tile)
        else:
            indices = get_resize_indices(self.tile_size, side)
            mask = self._reader.read_mask(tile)[indices][:, indices]
        # Points are written after resizing, which would drop most single pixels.
        in_tile, to_grid = self.points.tiles == tile, get_resize_indices(side, self.tile_size)
        points = self.points[in_tile]
        mask[to_grid[points.rows], to_grid[points.columns]] = self.point_classes[in_tile]
        return mask

    def read_grids(self, indices: IndexArray, grid_size: int) -> UInt8Array:
        """Return the dense masks at `indices`, downsampled to shape (tile, grid_size**2)."""
        assert self._has_annotated_mask[indices].all()
        return self._reader.read_grids(self.tiles[indices], grid_size)

    def compute_confusion_matrix(self, indices: IndexArray, predicted: UInt8Array) -> FloatArray:
        is_scored = self._has_annotated_mask[indices]
        if not is_scored.any():
            return np.zeros((self.class_count, self.class_count))
        tiles = self.tiles[indices[is_scored]]
        return self._reader.compute_confusion_matrix(tiles, predicted[is_scored])

    def select_tiles(self, keep_mask: BoolArray) -> Self:
        keep_points = np.isin(self.points.tiles, self.tiles[keep_mask])
        return replace(
            self,
            tiles=self.tiles[keep_mask],
            has_mask=self.has_mask[keep_mask],
            points=self.points[keep_points],
            point_classes=self.point_classes[keep_points],
        )

    def replace_points(self, points: Points, classes: IndexArray) -> PixelLabels:
        """Return a copy whose point labels are `points` with `classes`, omitting NO_LABEL."""
        has_label = classes != NO_LABEL
        points, classes = points[has_label], classes[has_label]
        mask_tiles = self.tiles[self.has_mask]
        tiles = np.union1d(mask_tiles, points.tiles)
        has_mask = np.isin(tiles, mask_tiles)
        return PixelLabels(tiles, self.class_count, self._reader, has_mask, points, classes)

    @cached_property
    def _has_annotated_mask(self) -> BoolArray:
        return self.has_mask & self._reader.is_annotated(self.tiles)


@dataclass(frozen=True)
class PatchLabels(Labels):
    """The class labels of a set of patches.

    Attributes:
        class_ids: The class of each of `tiles`, or NO_LABEL for a non-target patch.
    """

    class_ids: IndexArray

    @cached_property
    def counts(self) -> FloatArray:
        return np.asarray(self.class_ids[:, None] == np.arange(self.class_count), float)

    @property
    def fractions(self) -> FloatArray:
        return self.counts

    def mask(self, index: int, side: int | None = None) -> UInt8Array:
        return np.full((1, 1), self.class_ids[index], np.uint8)

    def compute_confusion_matrix(self, indices: IndexArray, predicted: UInt8Array) -> FloatArray:
        return np.asarray(self.counts[indices].T @ np.eye(self.class_count)[predicted.ravel()])

    def select_tiles(self, keep_mask: BoolArray) -> Self:
        return replace(self, tiles=self.tiles[keep_mask], class_ids=self.class_ids[keep_mask])

    def add_non_target_class(self) -> PatchLabels:
        """Return labels in which the non-target patches form an additional, last class."""
        class_ids = np.minimum(self.class_ids, self.class_count)
        return PatchLabels(self.tiles, self.class_count + 1, class_ids)
