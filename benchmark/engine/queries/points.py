"""The query space whose units are single pixels, each labelled with one class."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pathal.benchmark.config.schema import Config
from pathal.benchmark.engine.queries.base import (
    PoolView,
    QuerySpace,
    add_label_noise,
    count_viewed_tiles,
    format_tile_names,
)
from pathal.benchmark.engine.queries.click_cost import CLICK_TOLERANCES
from pathal.benchmark.engine.queries.evidence import PointEvidence
from pathal.benchmark.engine.queries.glass import PixelSubset, add_glass_points
from pathal.benchmark.engine.tasks import Oracle, Score
from pathal.benchmark.engine.training import LazyModel
from pathal.benchmark.learners.labels import NO_LABEL, Labels, PixelLabels, Points
from pathal.common.types import BoolArray, FloatArray, IndexArray
from pathal.datasets.tile_store import TileStore

_MIN_CANDIDATES_PER_SELECTED_POINT = 4  # so that a strategy has a choice in a large round


@dataclass(frozen=True)
class PointPoolView(PoolView):
    """A `PoolView` in which each unit is one point and has one row."""

    tile_size: int

    def get_row_labels(self, labels: Labels) -> FloatArray:
        assert isinstance(labels, PixelLabels)
        labelled_units = labels.points.to_flat_indices(self.tile_size)
        _, rows, label_indices = np.intersect1d(self.units, labelled_units, return_indices=True)
        one_hot = np.zeros((len(self.units), labels.class_count), np.float32)
        one_hot[rows, labels.point_classes[label_indices]] = 1
        return one_hot

    def create_evidence(
        self, lazy_model: LazyModel, mc_sample_count: int, pass_count: int
    ) -> PointEvidence:
        points = Points.from_flat_indices(self.units, self.tile_size)
        return PointEvidence(points, self.is_labelled, lazy_model, pass_count)


class PointQuerySpace(QuerySpace):
    """A query space whose units are pixels, indexed by `Points.to_flat_indices`.

    Its memory use is independent of the pixel count of a tile.
    """

    unit_type = "point"

    def __init__(
        self,
        pool: IndexArray,
        store: TileStore,
        oracle: Oracle,
        config: Config,
        seed: int,
        is_available: BoolArray | None = None,
    ) -> None:
        self._tiles = pool if is_available is None else pool[is_available[pool]]
        self._store, self._oracle, self._config, self._seed = store, oracle, config, seed
        self._pixels = PixelSubset(store, self._tiles, is_glass=False)
        self.total_cost = int(self._pixels.areas.sum())
        self._true_class_ids: dict[int, int] = {}

    def create_view(
        self, labelled_units: Sequence[int], budget: int, rng: np.random.Generator
    ) -> PointPoolView:
        """Create a view of `labelled_units` and of uniformly sampled non-glass candidates."""
        tile_size = self._store.tile_size
        count = max(self._config.budget.candidates, _MIN_CANDIDATES_PER_SELECTED_POINT * budget)
        draw_count = min(count + len(labelled_units), self.total_cost)
        pixels = rng.choice(self.total_cost, draw_count, replace=False)
        candidates = self._pixels.get_flat_points(pixels).to_flat_indices(tile_size)
        candidates = candidates[~np.isin(candidates, labelled_units)][:count]
        units = rng.permutation(np.concatenate([np.array(labelled_units, np.intp), candidates]))
        costs, is_labelled = np.ones_like(units), np.isin(units, labelled_units)
        return PointPoolView(units, costs, is_labelled, np.arange(len(units)), tile_size)

    def get_points(self, units: Sequence[int]) -> Points:
        """Return the tile, row and column of each of `units`."""
        return Points.from_flat_indices(np.array(units, np.intp), self._store.tile_size)

    def compute_cost(self, units: Sequence[int]) -> int:
        return len(units)

    def get_tile_indices(self, units: Sequence[int]) -> IndexArray:
        return np.unique(self.get_points(units).tiles)

    def compute_area_mm2(self, units: Sequence[int]) -> float:
        return np.nan

    def get_unit_names(self, units: Sequence[int]) -> list[str]:
        """Return `TILE+COLUMN,ROW` for each of `units`."""
        points = self.get_points(units)
        tile_names = format_tile_names(self._store.tiles.iloc[points.tiles])
        parts = zip(tile_names, points.columns, points.rows, strict=True)
        return [f"{tile_name}+{column},{row}" for tile_name, column, row in parts]

    def get_unit_indices(self, names: Sequence[str]) -> list[int]:
        coordinates = np.zeros((len(names), 3), np.intp)
        for index, name in enumerate(names):
            tile_name, _, pixel = name.rpartition("+")
            tile = self._tile_indices_by_name[tile_name]
            column, row = map(int, pixel.split(","))
            coordinates[index] = tile, row, column
        return list(Points(*coordinates.T).to_flat_indices(self._store.tile_size).tolist())

    def get_labels(self, units: Sequence[int]) -> PixelLabels:
        """Return the point labels of `units`, plus background points on their tiles' glass.

        Units on unannotated pixels receive no label.
        """
        self._read_true_classes([unit for unit in units if unit not in self._true_class_ids])
        class_ids = np.array([self._true_class_ids[unit] for unit in units], np.intp)
        has_label = class_ids != NO_LABEL
        class_ids[has_label] = add_label_noise(
            class_ids[has_label],
            np.array(units, np.intp)[has_label],
            np.arange(len(self._oracle.classes)),
            self._config.oracle.noise,
            self._seed,
        )
        empty_labels = self._oracle.get_training_labels(np.zeros(0, np.intp))
        assert isinstance(empty_labels, PixelLabels)
        labels = empty_labels.replace_points(self.get_points(units), class_ids)
        return add_glass_points(labels, self._store)

    def compute_query_scores(self, selection_history: Sequence[list[int]]) -> list[Score]:
        units = [unit for selection in selection_history for unit in selection]
        clicks = [("all", metric, float(len(units))) for metric in CLICK_TOLERANCES]
        return [*clicks, *count_viewed_tiles(self._store.tiles, self.get_tile_indices(units))]

    def _read_true_classes(self, units: list[int]) -> None:
        points = self.get_points(units)
        labels = self._oracle.get_training_labels(np.unique(points.tiles))
        for position, tile in enumerate(labels.tiles):
            mask = labels.mask(position)
            for i in np.flatnonzero(points.tiles == tile):
                self._true_class_ids[units[i]] = int(mask[points.rows[i], points.columns[i]])

    @cached_property
    def _tile_indices_by_name(self) -> dict[str, int]:
        names = format_tile_names(self._store.tiles.iloc[self._tiles])
        return dict(zip(names, self._tiles, strict=True))
