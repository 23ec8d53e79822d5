"""Selects a campaign's next batch: a random sample, and the strategy's top-ranked units.

A campaign reuses the benchmark's query spaces and `run_strategy`. This module finds the tiles
that are available, given the annotations, pending suggestions and excluded patients. The strategy
ranks a sample of a large cohort; the random units are drawn from the entire cohort.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd

from pathal.benchmark.engine.queries import TILE_GROUP_QUERY_SPACES
from pathal.benchmark.engine.queries.base import PoolView
from pathal.benchmark.engine.queries.points import PointQuerySpace
from pathal.benchmark.engine.queries.tiles import TileGroupQuerySpace, TilePoolView
from pathal.benchmark.engine.selection import Selection, run_strategy
from pathal.benchmark.engine.training import LazyModel
from pathal.campaign.coordinates import INVALID_INDEX
from pathal.campaign.pending import PendingTracker
from pathal.campaign.project import Project
from pathal.campaign.state import Campaign, Location, Unit
from pathal.campaign.tile_sample import TileSample
from pathal.common.hashing import hash_values
from pathal.common.rng import create_rng
from pathal.common.types import BoolArray, FloatArray, IndexArray
from pathal.strategies import Ranking
from pathal.strategies.base import normalize_rows
from pathal.strategies.geometry import (
    FacilityLocation,
    create_gaussian_kernel,
    sample_reference_indices,
)

_RANDOM_SAMPLE_NAME = "random share"  # in the `chosen_by` column
_MAX_ROIS_PER_PATIENT = 20
_MIN_CANDIDATES_PER_SELECTED_UNIT = 2


@dataclass(frozen=True)
class Suggestion:
    """A unit to annotate, with its location, the name of its selector and its scores."""

    location: Location
    chosen_by: str
    scores: dict[str, float] = field(default_factory=dict)  # "score", then its components
    boxes: tuple[int, ...] = ()  # the tiles to export as ROIs, best first
    candidate_tiles: tuple[int, ...] = ()  # all available tiles of the unit


@dataclass(frozen=True)
class BatchSelection:
    """The suggestions of one batch and its random sample."""

    suggestions: list[Suggestion]  # in rank order, then those of the random sample
    sample: list[Location]  # includes sampled units that were already labelled or pending
    sample_cost: int


@dataclass(frozen=True)
class BatchSelector(ABC):
    """Selects a batch of one unit type."""

    unit_type: ClassVar[Unit]

    project: Project
    campaign: Campaign
    tracker: PendingTracker
    lazy_model: LazyModel
    strategy_name: str
    tile_sample: TileSample  # of the eligible tiles that are not done

    @abstractmethod
    def select_batch(self, budget: int, random_budget: int) -> BatchSelection:
        """Select units within `budget`, of which up to `random_budget` is sampled at random."""

    @cached_property
    def _eligible_mask(self) -> BoolArray:
        return get_eligible_mask(self.project, self.campaign.excluded)

    def _load_candidate_mask(self, extra_tiles: IndexArray) -> BoolArray:
        """Return a mask of the strategy's candidate tiles, and extract the sampled tiles.

        Of `tile_sample.order`, only readable tiles that are sampled, labelled or in `extra_tiles`
        are candidates.
        """
        project, sample = self.project, self.tile_sample
        tiles = np.concatenate([sample.tiles, project.training_annotation.tiles, extra_tiles])
        is_candidate = np.ones(len(project.store.tiles), bool)
        is_candidate[sample.order] = False
        tiles = project.store.images.extract_tiles(tiles)
        is_candidate[tiles] = True
        project.inputs.expect_tiles(tiles)
        return is_candidate

    def _get_pending_locations(self, unit_type: Unit) -> list[Location]:
        batches = [batch for batch in self.campaign.batches if batch.unit == unit_type]
        return [item for batch in batches for item in self.tracker.get_pending_locations(batch)]

    def _create_batch_rng(self, purpose: str) -> np.random.Generator:
        return create_rng(self.project.config.first_seed, purpose, len(self.campaign.batches) + 1)

    def _create_query_space[S: (PointQuerySpace, TileGroupQuerySpace)](
        self, space_class: type[S], pool_mask: BoolArray, is_available: BoolArray | None = None
    ) -> S:
        project, pool = self.project, np.flatnonzero(pool_mask)
        config, oracle = project.config, project.trainer.oracle
        return space_class(pool, project.store, oracle, config, config.first_seed, is_available)

    def _run_strategy(self, view: PoolView, budget: int) -> Selection:
        config, classes = self.project.config, self.project.trainer.oracle.classes
        name, round_count = self.strategy_name, config.budget.rounds
        return run_strategy(name, view, self.lazy_model, config, classes, budget, round_count, {})[
            0
        ]


class _PointSelector(BatchSelector):
    unit_type = "point"

    def select_batch(self, budget: int, random_budget: int) -> BatchSelection:
        project, mapper = self.project, self.project.coordinate_mapper
        if not len(self.tile_sample.order):
            return BatchSelection([], [], 0)
        answered = project.answered_indices
        answered = answered[project.pool_mask[answered // project.store.tile_size**2]]
        pending = mapper.find_point_indices(self._get_pending_locations("point"))
        used_units = np.union1d(answered, pending).tolist()

        # The random sample also covers tiles with masks, because it would otherwise be biased.
        sample_space = self._create_query_space(PointQuerySpace, self._eligible_mask)
        view = sample_space.create_view(used_units, random_budget, self._create_batch_rng("sample"))
        sampled_units = view.units[~view.is_labelled][:random_budget].tolist()
        sample = mapper.get_point_locations(sampled_units)

        budget -= len(sample)
        suggestions = self._select_points(used_units, sampled_units, budget) if budget else []
        suggestions += [Suggestion(location, _RANDOM_SAMPLE_NAME) for location in sample]
        # If tiles are upsampled, two of their pixels can have the same level-0 location.
        unique_suggestions = {suggestion.location: suggestion for suggestion in suggestions}
        return BatchSelection(list(unique_suggestions.values()), sample, len(sample))

    def _select_points(
        self, used_units: list[int], sampled_units: list[int], budget: int
    ) -> list[Suggestion]:
        store, mapper = self.project.store, self.project.coordinate_mapper
        tile_area = store.tile_size**2
        is_candidate = self._load_candidate_mask(np.array(used_units, np.intp) // tile_area)
        # The other random points are hidden, as their tiles would have to be encoded first.
        used_units = used_units + [u for u in sampled_units if is_candidate[u // tile_area]]
        is_available = is_candidate & ~store.tiles.done.to_numpy(bool)
        query_space = self._create_query_space(PointQuerySpace, self._eligible_mask, is_available)
        view = query_space.create_view(used_units, budget, self._create_batch_rng("offer"))
        indices, ranking = self._run_strategy(view, budget)
        locations = mapper.get_point_locations(view.units[np.array(indices, np.intp)].tolist())
        return [
            Suggestion(location, self.strategy_name, _get_scores(ranking, index))
            for location, index in zip(locations, indices, strict=True)
        ]


class _TileMasks(NamedTuple):
    """The boolean masks over the tile store that define the pool of one selection."""

    is_in_pool: BoolArray  # the population of the random sample; a superset of the next two
    is_available: BoolArray  # neither done nor pending
    is_always_visible: BoolArray  # passed to the strategy as labelled when it is unavailable


class _TileGroupSelector(BatchSelector):
    """Selects patients, tiles or patches."""

    @abstractmethod
    def _compute_tile_masks(self) -> _TileMasks: ...

    @abstractmethod
    def _get_location(self, tile: int) -> Location:
        """Return the location of the unit that contains `tile`."""

    @abstractmethod
    def _match_tiles(self, locations: Sequence[Location]) -> BoolArray:
        """Return a mask over the tile store of the units at `locations`."""

    @abstractmethod
    def _select_rois(self, tiles: IndexArray, scores: FloatArray | None) -> IndexArray:
        """Return the subset of a unit's `tiles` to export as ROIs, in rank order."""

    def select_batch(self, budget: int, random_budget: int) -> BatchSelection:
        masks = self._compute_tile_masks()
        sample = self._draw_sample(masks, random_budget)
        is_available = masks.is_available.copy()
        for suggestion in sample.suggestions:
            is_available[list(suggestion.candidate_tiles)] = False
        budget -= sample.sample_cost
        if not budget:
            return sample
        query_space, view = self._create_view(is_available, masks.is_always_visible, budget)
        units, ranking = self._run_strategy(view, budget)
        rng, suggestions = self._create_batch_rng("unranked boxes"), []
        for unit in units:
            rows = view.unit_of_row == unit
            tile_scores = None if ranking.tile_scores is None else ranking.tile_scores[rows]
            tiles, scores = view.tiles[rows], _get_scores(ranking, unit)
            rois = self._select_rois(tiles, tile_scores)
            unseen_tiles = rng.permutation(
                np.setdiff1d(query_space.get_tile_indices([unit]), tiles)
            )
            rois = np.concatenate([rois, unseen_tiles])[:_MAX_ROIS_PER_PATIENT]
            tiles = np.concatenate([tiles, unseen_tiles])
            suggestions.append(self._create_suggestion(tiles, self.strategy_name, scores, rois))
        return BatchSelection(suggestions + sample.suggestions, sample.sample, sample.sample_cost)

    def _create_view(
        self, is_available: BoolArray, is_always_visible: BoolArray, budget: int
    ) -> tuple[TileGroupQuerySpace, TilePoolView]:
        """Return the query space of the units with candidate tiles, and a view of those tiles."""
        space_class, order = TILE_GROUP_QUERY_SPACES[self.unit_type], self.tile_sample.order
        names = np.array(space_class.get_group_names(self.project.store.tiles), object)
        groups = 2 * pd.factorize(names)[0] + is_available
        order = order[is_available[order]]
        first_tiles = order[np.sort(np.unique(groups[order], return_index=True)[1])]
        pending_tiles = self.project.coordinate_mapper.find_overlapping_tiles(
            self._get_pending_locations("tile")
        )
        extra_tiles = [*first_tiles[: _MIN_CANDIDATES_PER_SELECTED_UNIT * budget], *pending_tiles]
        is_in_pool = is_available | is_always_visible
        is_candidate = is_in_pool & self._load_candidate_mask(np.array(extra_tiles, np.intp))
        is_in_pool &= np.isin(groups, groups[is_candidate])
        query_space = self._create_query_space(space_class, is_in_pool, is_available)
        view = query_space.create_view([], budget, self._create_batch_rng("offer"))
        rows = is_candidate[view.tiles]
        return query_space, replace(
            view, unit_of_row=view.unit_of_row[rows], tiles=view.tiles[rows]
        )

    def _draw_sample(self, masks: _TileMasks, budget: int) -> BatchSelection:
        if not budget:
            return BatchSelection([], [], 0)
        config, pool = self.project.config, np.flatnonzero(masks.is_in_pool)
        space_class = TILE_GROUP_QUERY_SPACES[self.unit_type]
        group_names = space_class.get_group_names(self.project.store.tiles.iloc[pool])
        unit_of_tile, names = pd.factorize(np.array(group_names, object))
        batches = [batch for batch in self.campaign.batches if batch.unit == self.unit_type]
        is_tile_sampled = self._match_tiles([item for batch in batches for item in batch.sample])
        is_sampled = np.bincount(unit_of_tile, is_tile_sampled[pool], len(names)) > 0
        is_available = masks.is_available[pool]
        sizes = np.bincount(unit_of_tile, is_available, len(names)).astype(np.intp)
        costs = sizes if config.budget.unit == "tile" else np.ones_like(sizes)
        units = draw_random_units(
            list(names), is_sampled, sizes > 0, costs, budget, config.first_seed
        )

        new_units = [unit for unit in units if sizes[unit]]
        rng, suggestions = self._create_batch_rng("boxes"), []
        for unit in new_units:
            tiles = pool[(unit_of_tile == unit) & is_available]
            # With equal scores, the ROIs are the first tiles of the random order.
            rois = self._select_rois(rng.permutation(tiles), np.zeros(len(tiles)))
            suggestions.append(self._create_suggestion(tiles, _RANDOM_SAMPLE_NAME, {}, rois))
        first_tiles = pool[np.unique(unit_of_tile, return_index=True)[1]]
        locations = [self._get_location(tile) for tile in first_tiles[units]]
        return BatchSelection(suggestions, locations, int(costs[new_units].sum()))

    def _create_suggestion(
        self, tiles: IndexArray, chosen_by: str, scores: dict[str, float], rois: IndexArray
    ) -> Suggestion:
        location = self._get_location(tiles[0])
        return Suggestion(location, chosen_by, scores, tuple(rois.tolist()), tuple(tiles.tolist()))

    def _to_tile_mask(self, tiles: IndexArray) -> BoolArray:
        mask = np.zeros(len(self.project.store.tiles), bool)
        mask[tiles[tiles != INVALID_INDEX]] = True
        return mask


class _PatchSelector(_TileGroupSelector):
    unit_type = "patch"

    def _compute_tile_masks(self) -> _TileMasks:
        project = self.project
        is_available = self._eligible_mask & ~self._match_tiles(
            self._get_pending_locations("patch")
        )
        is_available[project.answered_indices // project.store.tile_size**2] = False
        # Other unavailable patches are hidden, as strategies would treat them as non-targets.
        has_class = self._to_tile_mask(project.training_annotation.points.tiles)
        return _TileMasks(self._eligible_mask | has_class, is_available, has_class)

    def _get_location(self, tile: int) -> Location:
        tiles = self.project.store.tiles
        return Location(patient=tiles.patient.iat[tile], slide=tiles.slide.iat[tile])

    def _match_tiles(self, locations: Sequence[Location]) -> BoolArray:
        slides = [location.slide for location in locations]
        return self.project.store.tiles.slide.isin(slides).to_numpy()

    def _select_rois(self, tiles: IndexArray, scores: FloatArray | None) -> IndexArray:
        return tiles[:0]


class _RoiSelector(_TileGroupSelector):
    """Selects units that are annotated with polygons."""

    def _compute_tile_masks(self) -> _TileMasks:
        tiles, mapper = self.project.store.tiles, self.project.coordinate_mapper
        is_done = self.project.pool_mask & tiles.done.to_numpy(bool)
        batches = self.campaign.batches
        patients = [name for batch in batches for name in self.tracker.get_pending_patients(batch)]
        pending_tiles = mapper.find_tile_indices(self._get_pending_locations("tile"))
        is_pending = self._to_tile_mask(pending_tiles) | tiles.patient.isin(patients).to_numpy()
        is_in_pool = is_done | (self._eligible_mask & ~_is_narrow_edge_tile(tiles))
        # Pending tiles are passed as labelled, so that the strategy avoids similar tissue.
        return _TileMasks(is_in_pool, is_in_pool & ~is_done & ~is_pending, is_in_pool)

    def _select_rois(self, tiles: IndexArray, scores: FloatArray | None) -> IndexArray:
        """Return the `tiles` with the highest `scores`, or a representative subset if None."""
        if len(tiles) == 1:
            return tiles
        inputs = self.project.inputs
        tissue_fractions = self.project.store.tiles.tissue.to_numpy(float)[tiles]
        if scores is None and not self.project.uses_features:  # avoids encoding only for this
            scores = tissue_fractions
        if scores is not None:
            return tiles[np.argsort(-scores, kind="stable")[:_MAX_ROIS_PER_PATIENT]]
        features = normalize_rows(inputs.features.pooled.take(tiles).astype(np.float32))
        rows, kernel = np.arange(len(tiles)), create_gaussian_kernel(1)
        reference = sample_reference_indices(rows, np.random.default_rng(0))
        weights = tissue_fractions[reference]
        objective = FacilityLocation(features, rows, features[reference], weights, kernel)
        selected = objective.select_greedily(rows, np.ones_like(rows), _MAX_ROIS_PER_PATIENT)
        return tiles[[row for row, _ in selected]]


class _TileSelector(_RoiSelector):
    unit_type = "tile"

    def _get_location(self, tile: int) -> Location:
        return self.project.coordinate_mapper.get_tile_locations([tile])[0]

    def _match_tiles(self, locations: Sequence[Location]) -> BoolArray:
        return self._to_tile_mask(self.project.coordinate_mapper.find_tile_indices(locations))


class _PatientSelector(_RoiSelector):
    unit_type = "patient"

    def _get_location(self, tile: int) -> Location:
        return Location(patient=self.project.store.tiles.patient.iat[tile])

    def _match_tiles(self, locations: Sequence[Location]) -> BoolArray:
        patients = [location.patient for location in locations]
        return self.project.store.tiles.patient.isin(patients).to_numpy()


BATCH_SELECTORS: dict[str, type[BatchSelector]] = {
    "patient": _PatientSelector,
    "tile": _TileSelector,
    "point": _PointSelector,
    "patch": _PatchSelector,
}


def get_eligible_mask(project: Project, excluded_patients: Sequence[str]) -> BoolArray:
    """Return, for each tile, whether it is in the pool and its patient is not excluded."""
    return project.pool_mask & ~project.store.tiles.patient.isin(excluded_patients).to_numpy()


def draw_random_units(
    names: Sequence[str],
    is_sampled: BoolArray,
    is_available: BoolArray,
    costs: IndexArray,
    budget: int,
    seed: int,
) -> list[int]:
    """Return the next units in a fixed random order of the pool, up to a total cost of `budget`.

    An unavailable unit joins the sample at no cost. Skipping it would bias the sample towards the
    units that the strategy did not select, which are easier to classify.

    Args:
        names: The unit names. Their hashes define the order, so it is stable as the pool changes.
        is_sampled: Whether each unit is in the sample of an earlier batch.
        is_available: Whether each unit is neither annotated nor pending.
        costs: The cost of each unit.
        budget: The maximum total cost of the available units that are returned.
        seed: The seed of the order.
    """
    keys = pd.util.hash_array(np.array(names, object), hash_key=hash_values(seed)[:16])
    order = np.argsort(keys, kind="stable")
    order = order[~is_sampled[order]]
    cumulative_costs = np.cumsum(costs[order] * is_available[order])
    return list(order[cumulative_costs <= budget].tolist())


def _is_narrow_edge_tile(tiles: pd.DataFrame) -> BoolArray:
    """Return whether each tile's width or height is below half of the maximum on its slide."""
    sizes = tiles[["width", "height"]]
    max_sizes = sizes.groupby(tiles.slide).transform("max")
    return np.asarray((2 * sizes < max_sizes).any(axis=1))


def _get_scores(ranking: Ranking, unit: int) -> dict[str, float]:
    columns = {"score": ranking.scores, **ranking.parts}
    return {name: float(values[unit]) for name, values in columns.items()}
