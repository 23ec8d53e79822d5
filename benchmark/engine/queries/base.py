"""The base classes of query spaces and pool views, and the functions that all unit types share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd

from pathal.benchmark.engine.tasks import Score
from pathal.benchmark.engine.training import LazyModel
from pathal.benchmark.learners.labels import Labels
from pathal.common.rng import create_rng
from pathal.common.types import BoolArray, FloatArray, IndexArray
from pathal.strategies.base import Evidence


@dataclass(frozen=True)
class PoolView(ABC):
    """The labelled and unlabelled units of one selection, in the order passed to a strategy.

    A unit consists of rows: a patient's tiles, or one tile, patch or point.
    """

    units: IndexArray  # each unit's index in the query space
    costs: IndexArray
    is_labelled: BoolArray  # for each unit
    unit_of_row: IndexArray  # indices into `units`

    @abstractmethod
    def get_row_labels(self, labels: Labels) -> FloatArray:
        """Return the class fractions in `labels`, shape (rows, classes); zero if unlabelled."""

    @abstractmethod
    def create_evidence(
        self, lazy_model: LazyModel, mc_sample_count: int, pass_count: int
    ) -> Evidence:
        """Create the `pool.evidence` of these rows.

        Args:
            lazy_model: The current model.
            mc_sample_count: The number of dropout passes that `uncertainty` averages for a tile.
            pass_count: The number of dropout passes that `sample_probabilities` returns.
        """


class QuerySpace(ABC):
    """The annotatable units of one seed's pool, each with an index and a persistent name.

    Subclasses are constructed from `(pool, store, oracle, config, seed, is_available)`. `pool`
    holds indices into the tile store. `is_available` is an optional mask over the tile store: only
    tiles that are true in it can be selected.
    """

    unit_type: ClassVar[str]
    has_masks: ClassVar[bool] = False  # whether a unit's label is a mask, and not one class
    total_cost: int  # of the whole pool

    @abstractmethod
    def create_view(
        self, labelled_units: Sequence[int], budget: int, rng: np.random.Generator
    ) -> PoolView:
        """Create the `PoolView` for a selection within `budget`, marking `labelled_units`."""

    @abstractmethod
    def compute_cost(self, units: Sequence[int]) -> int:
        """Return the total cost of `units`, in `budget.unit`."""

    @abstractmethod
    def get_tile_indices(self, units: Sequence[int]) -> IndexArray:
        """Return the sorted store indices of the tiles of `units`."""

    @abstractmethod
    def compute_area_mm2(self, units: Sequence[int]) -> float:
        """Return the area of `units` in mm², or NaN if it is unknown or the units are points."""

    @abstractmethod
    def get_unit_names(self, units: Sequence[int]) -> list[str]:
        """Return the name of each of `units`."""

    @abstractmethod
    def get_unit_indices(self, names: Sequence[str]) -> list[int]:
        """Return the unit index of each of `names`. Raise KeyError for a name not in the pool."""

    @abstractmethod
    def get_labels(self, units: Sequence[int]) -> Labels:
        """Return the oracle's training labels for `units`."""

    @abstractmethod
    def compute_query_scores(self, selection_history: Sequence[list[int]]) -> list[Score]:
        """Return the annotation cost or target precision and recall of `selection_history`.

        Strategies cannot access these metrics.
        """


def format_tile_names(tiles: pd.DataFrame) -> list[str]:
    """Return `SLIDE@X,Y` for each row of `tiles`, with the tile's corner in level-0 pixels."""
    corners = zip(tiles.slide, tiles.x, tiles.y, strict=True)
    return [f"{slide}@{round(x)},{round(y)}" for slide, x, y in corners]


def count_viewed_tiles(tiles: pd.DataFrame, indices: IndexArray) -> list[Score]:
    """Return the `tiles_seen` and `patients_seen` metrics for the rows `indices` of `tiles`."""
    patient_count = tiles.patient.iloc[indices].nunique()
    return [
        ("all", "tiles_seen", float(len(indices))),
        ("all", "patients_seen", float(patient_count)),
    ]


def add_label_noise(
    class_ids: IndexArray, item_ids: IndexArray, choices: IndexArray, rate: float, seed: int
) -> IndexArray:
    """Replace each of `class_ids` by another of `choices` with probability `rate`.

    Each draw is seeded by the item's id, so all strategies receive the same label for an item.
    """
    if not rate:
        return class_ids
    noisy_ids = class_ids.copy()
    for index, item_id in enumerate(item_ids.tolist()):
        rng, wrong_ids = create_rng(seed, "noise", item_id), choices[choices != class_ids[index]]
        if rng.random() < rate and len(wrong_ids):
            noisy_ids[index] = rng.choice(wrong_ids)
    return noisy_ids
