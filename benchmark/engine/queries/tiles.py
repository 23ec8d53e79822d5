"""The query spaces whose units are groups of whole tiles: a patient, one tile or one patch."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from pathal.benchmark.config.schema import Config
from pathal.benchmark.engine.queries.base import (
    PoolView,
    QuerySpace,
    add_label_noise,
    count_viewed_tiles,
    format_tile_names,
)
from pathal.benchmark.engine.queries.click_cost import CLICK_TOLERANCES, count_clicks_per_tile
from pathal.benchmark.engine.queries.evidence import TileEvidence
from pathal.benchmark.engine.tasks import Oracle, Score, compute_yield_scores
from pathal.benchmark.engine.training import LazyModel
from pathal.benchmark.learners.labels import Labels, PatchLabels
from pathal.common.rng import create_rng
from pathal.common.types import BoolArray, FloatArray, IndexArray
from pathal.datasets.tile_store import TileStore

_MAX_BACKGROUND_FRACTION = 0.5


@dataclass(frozen=True)
class TilePoolView(PoolView):
    """A `PoolView` in which each row is one tile."""

    tiles: IndexArray  # each row's index in the tile store

    def get_row_labels(self, labels: Labels) -> FloatArray:
        fractions = np.zeros((len(self.tiles), labels.class_count), np.float32)
        rows = np.isin(self.tiles, labels.tiles) & self.is_labelled[self.unit_of_row]
        fractions[rows] = labels.fractions[np.searchsorted(labels.tiles, self.tiles[rows])]
        return fractions

    def create_evidence(
        self, lazy_model: LazyModel, mc_sample_count: int, pass_count: int
    ) -> TileEvidence:
        is_labelled = self.is_labelled[self.unit_of_row]
        return TileEvidence(self.tiles, is_labelled, lazy_model, mc_sample_count, pass_count)


class TileGroupQuerySpace(QuerySpace):
    """A query space whose units are groups of tiles, indexed in a seeded random order.

    With `is_available`, a group that is available in part forms two units. Views mark the unit of
    its unavailable tiles as labelled.
    """

    def __init__(
        self,
        pool: IndexArray,
        store: TileStore,
        oracle: Oracle,
        config: Config,
        seed: int,
        is_available: BoolArray | None = None,
    ) -> None:
        self._store, self._oracle, self._config, self._seed = store, oracle, config, seed
        rng = create_rng(seed, "order")
        order = rng.permutation(len(pool))
        names = np.array(self.get_group_names(store.tiles.iloc[pool]), object)
        available_mask = None if is_available is None else is_available[pool]
        self._tiles = pool[order]
        self._unit_of_tile = _assign_unit_indices(names, available_mask, rng)[order]
        first_rows = order[np.unique(self._unit_of_tile, return_index=True)[1]]
        self._unit_names = names[first_rows]
        self._is_unit_available = np.True_ if available_mask is None else available_mask[first_rows]
        sizes = np.bincount(self._unit_of_tile)
        self._costs = sizes if config.budget.unit == "tile" else np.ones_like(sizes)
        self.total_cost = int(self._costs.sum())
        self.all_units = list(range(len(sizes)))

    @staticmethod
    @abstractmethod
    def get_group_names(tiles: pd.DataFrame) -> list[str]:
        """Return the name of the group of each row of `tiles`."""

    def create_view(
        self, labelled_units: Sequence[int], budget: int, rng: np.random.Generator
    ) -> TilePoolView:
        units, rows = np.arange(len(self.all_units)), self._visible_mask
        is_labelled = np.isin(units, labelled_units) | ~self._is_unit_available
        unit_of_row, tiles = self._unit_of_tile[rows], self._tiles[rows]
        return TilePoolView(units, self._costs, is_labelled, unit_of_row, tiles)

    def compute_cost(self, units: Sequence[int]) -> int:
        return int(self._costs[list(units)].sum())

    def get_tile_indices(self, units: Sequence[int]) -> IndexArray:
        return np.sort(self._tiles[np.isin(self._unit_of_tile, units)])

    def compute_area_mm2(self, units: Sequence[int]) -> float:
        areas = np.bincount(self._unit_of_tile, self._store.tiles.mm2.iloc[self._tiles])
        return float(areas[list(units)].sum())

    def get_unit_names(self, units: Sequence[int]) -> list[str]:
        return list(self._unit_names[list(units)])

    def get_unit_indices(self, names: Sequence[str]) -> list[int]:
        return [self._unit_indices_by_name[name] for name in names]

    def get_labels(self, units: Sequence[int]) -> Labels:
        tiles = self.get_tile_indices(units)
        is_annotated = self._store.tiles.annotated.to_numpy(bool)
        return self._oracle.get_training_labels(tiles[is_annotated[tiles]])

    @cached_property
    def _unit_indices_by_name(self) -> dict[str, int]:
        return {name: unit for unit, name in enumerate(self._unit_names)}

    @cached_property
    def _visible_mask(self) -> BoolArray:
        """A Boolean mask over `_tiles` that selects the tiles included in a `PoolView`."""
        return np.ones(len(self._tiles), bool)


class MaskQuerySpace(TileGroupQuerySpace):
    """A query space of mask-annotated units, which also reports their cost in polygon clicks."""

    has_masks = True

    def compute_query_scores(self, selection_history: Sequence[list[int]]) -> list[Score]:
        units = [unit for selection in selection_history for unit in selection]
        totals = zip(CLICK_TOLERANCES, self._click_counts[units].sum(0).tolist(), strict=True)
        clicks = [("all", metric, total) for metric, total in totals]
        return [*clicks, *count_viewed_tiles(self._store.tiles, self.get_tile_indices(units))]

    @cached_property
    def _click_counts(self) -> FloatArray:
        """The click counts, of shape (units, tolerances); at least 1 for a unit with a label."""
        counts = np.zeros((len(self.all_units), len(CLICK_TOLERANCES)))
        np.add.at(counts, self._unit_of_tile, count_clicks_per_tile(self._store)[self._tiles])
        tile_has_label = self._store.counts[self._tiles, : len(self._store.classes)].any(1)
        unit_has_label = np.bincount(self._unit_of_tile, tile_has_label) > 0
        return np.maximum(counts, unit_has_label[:, None])


class PatientQuerySpace(MaskQuerySpace):
    """A query space in which each unit comprises all tiles of one patient."""

    unit_type = "patient"

    @staticmethod
    def get_group_names(tiles: pd.DataFrame) -> list[str]:
        return list(tiles.patient)

    @cached_property
    def _visible_mask(self) -> BoolArray:
        """A Boolean mask over `_tiles`; `true_mask_filter` limits it to foreground tiles.

        At least one tile of each patient remains in the mask.

        This filter, from SHAL's §2.5, reads the masks of unlabelled tiles and so leaks them.
        """
        if not self._config.segmentation.true_mask_filter:
            return super()._visible_mask
        fractions = self._oracle.get_training_labels(self._tiles).fractions
        background = pd.Series(1 - fractions[:, 1:].sum(1))
        is_visible = background.to_numpy() <= _MAX_BACKGROUND_FRACTION
        is_visible[background.groupby(self._unit_of_tile).idxmin()] = True
        return is_visible


class TileQuerySpace(MaskQuerySpace):
    """A query space in which each unit is a single tile."""

    unit_type = "tile"

    @staticmethod
    def get_group_names(tiles: pd.DataFrame) -> list[str]:
        return format_tile_names(tiles)


class PatchQuerySpace(TileGroupQuerySpace):
    """A query space in which each unit is a patch, labelled as a target class or non-target."""

    unit_type = "patch"

    @staticmethod
    def get_group_names(tiles: pd.DataFrame) -> list[str]:
        return list(tiles.slide)

    def get_labels(self, units: Sequence[int]) -> Labels:
        labels = super().get_labels(units)
        assert isinstance(labels, PatchLabels)
        # Noise produces the non-target label only if the pool contains a non-target.
        choices, rate = np.unique(self._ground_truth.class_ids), self._config.oracle.noise
        class_ids = add_label_noise(labels.class_ids, labels.tiles, choices, rate, self._seed)
        return PatchLabels(labels.tiles, labels.class_count, class_ids)

    def compute_query_scores(self, selection_history: Sequence[list[int]]) -> list[Score]:
        if len(selection_history[0]) == len(self.all_units):  # the fully supervised baseline
            return []
        one_hot = self._ground_truth.counts
        return list(compute_yield_scores(one_hot, selection_history, self._oracle.classes))

    @cached_property
    def _ground_truth(self) -> PatchLabels:
        """The true labels of all units, in the order of their indices."""
        labels = self._oracle.get_ground_truth(self._tiles[np.argsort(self._unit_of_tile)])
        assert isinstance(labels, PatchLabels)
        return labels


def _assign_unit_indices(
    group_names: np.ndarray, is_available: BoolArray | None, rng: np.random.Generator
) -> IndexArray:
    """Return a random unit index per tile, shared for equal `group_names` and `is_available`.

    Results depend on the exact indices, because strategies break ties by index.
    """
    if is_available is None:
        groups, unique_names = pd.factorize(group_names, sort=True)
        return np.argsort(rng.permutation(len(unique_names)))[groups]
    keys, groups = np.unique(2 * pd.factorize(group_names)[0] + is_available, return_inverse=True)
    return rng.permutation(len(keys))[groups]
