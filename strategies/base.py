"""The public strategy interface: `Strategy.rank` maps a `Pool` to a `Ranking`.

In shapes, U is the number of units, T of tiles, C of classes and D of feature channels.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np

from pathal.common.types import BaseConfig, BoolArray, FloatArray, IndexArray


@dataclass(frozen=True)
class Uncertainty:
    """Uncertainty statistics, averaged over each tile's pixels and zero for labelled tiles.

    p is the mean prediction of the MC dropout samples, and H is the entropy of p in nats.

    Attributes:
        entropy: H, shape (T,).
        bald: H minus the mean entropy of the samples, shape (T,). Zero for points and patches,
            which are predicted without dropout.
        foreground_entropy: `entropy` with each pixel weighted by 1 - p(background), shape (T,).
        foreground_bald: `bald` with the same pixel weights, shape (T,).
        class_share: p, shape (T, C).
        class_entropy: p * H, shape (T, C).
        residual: p minus the one-hot predicted class, shape (T, C).
    """

    entropy: FloatArray
    bald: FloatArray
    foreground_entropy: FloatArray
    foreground_bald: FloatArray
    class_share: FloatArray
    class_entropy: FloatArray
    residual: FloatArray


class Evidence(Protocol):
    """Features and model outputs for the pool's tiles, computed on demand.

    `features`, `context` and `tokens` come from the frozen encoder and need no labels. The other
    methods use the model of the current round, or a `model` that `train_model` returned.
    """

    def features(self) -> FloatArray:
        """Return the encoder's pooled output for each tile; for points, the same as `context`.

        Returns:
            L2-normalized vectors, shape (T, D).
        """

    def context(self) -> FloatArray:
        """Return up to 48 principal components of the encoder's outputs at four depths.

        For points, return the local feature vector of each point instead.

        Returns:
            L2-normalized vectors, shape (T, D).
        """

    def tokens(self, tiles: IndexArray) -> FloatArray:
        """Return the encoder's local features for a batch of tiles.

        Args:
            tiles: Tile indices in the pool, shape (N,).

        Returns:
            Token grids, shape (N, rows, columns, D).

        Raises:
            StrategyError: If the task is not segmentation.
        """

    def embeddings(self, model: Any = None) -> FloatArray:
        """Return the model's embedding of each tile.

        Returns:
            Unnormalized vectors, shape (T, D).
        """

    def gradients(self) -> FloatArray:
        """Return the loss gradient of the last layer's weights, with predictions as the labels.

        Returns:
            The pixel mean of the outer product of (p minus the one-hot predicted class) and the
            last layer's input, shape (T, C, D). Zero for labelled tiles.
        """

    def uncertainty(self) -> Uncertainty:
        """Return each tile's entropy, BALD and class statistics from MC dropout.

        Returns:
            Arrays of shape (T,) and (T, C); see `Uncertainty`.
        """

    def probabilities(self, model: Any = None) -> Iterator[tuple[IndexArray, FloatArray]]:
        """Iterate over the model's predictions for the unlabelled tiles, in batches.

        Yields:
            Tile indices, shape (N,), and class probabilities, shape (N, C, rows, columns).
        """

    def sample_probabilities(self) -> Iterator[tuple[IndexArray, FloatArray]]:
        """Iterate over the MC dropout predictions for the unlabelled tiles, in batches.

        Yields:
            Tile indices, shape (N,), and probabilities, shape (N, passes, C, rows, columns). A
            model that does not implement `sample` has one pass.
        """

    def map_batches(self, function: Callable[[Any, Any], Any], model: Any = None) -> FloatArray:
        """Apply `function(model, batch)` to the unlabelled tiles, in eval mode without gradients.

        Args:
            function: Takes the model and a result of its `load`, and returns a tensor or an array
                of shape (N, ...). If the units are points, it returns square maps of shape
                (N, ..., rows, columns), which are read at each point.
            model: A result of `train_model`; by default the current model.

        Returns:
            The results as float32, shape (T, ...). Zero for labelled tiles.

        Raises:
            StrategyError: If `function` returns another shape.
        """

    def train_model(
        self,
        learner: Any = None,
        member_index: int = 0,
        *,
        non_target_class: bool = False,
        temperature: float = 1,
    ) -> Any:
        """Train an auxiliary model from scratch on the current labels, or load it from cache.

        The model serves selection only, and is never scored. With the default arguments, the
        result is the current model.

        Args:
            learner: A `Learner` instance; by default the study's learner.
            member_index: Selects the random streams, so that an ensemble's members differ.
            non_target_class: Whether all non-targets of an open set form an additional class.
            temperature: The softmax temperature of the training loss.

        Returns:
            A `Model` in eval mode, for `map_batches`, `probabilities` and `embeddings`.

        Raises:
            StrategyError: If `learner` or `non_target_class` does not fit the task.
        """

    def detector_logits(self, temperature: float) -> FloatArray:
        """Return the logits of `train_model(non_target_class=True, temperature=temperature)`.

        Args:
            temperature: The softmax temperature of the training loss.

        Returns:
            Logits, shape (T, C + 1). The last column is the non-target class.

        Raises:
            StrategyError: If the task is not open-set classification.
        """


@dataclass(frozen=True)
class Pool:
    """The units, labels, budget and evidence that `Strategy.rank` receives.

    A unit is the item that is annotated: a patient, tile, point or patch. If the units are points,
    each "tile" is one pixel, and every round has new candidates. Units and tiles are indexed in a
    seeded random order, so an index carries no information and a stable sort breaks ties randomly.

    Attributes:
        task: "segmentation" or "openset".
        classes: The C class names. Background is first in segmentation; an open set lists only
            its target classes.
        targets: The names of the classes that the user or the dataset prioritizes.
        unit_of_tile: The unit index of each tile, shape (T,).
        costs: The cost of each unit in budget units, shape (U,).
        labelled: Whether each unit is labelled, shape (U,).
        labels: The annotated pixel fraction of each class, shape (T, C). Zero for unlabelled
            tiles and for non-targets.
        budget: The maximum total cost of this selection.
        round: The 1-based round of the current model, or 0 if nothing is labelled.
        rounds: The total number of rounds.
        rng: The random number generator of this seed and round.
        evidence: Features and model outputs.
        query: The unit type: "patient", "tile", "point" or "patch".
        memory: The only state that persists between rounds. It is stored as JSON, so arrays are
            restored as lists.
    """

    task: str
    classes: tuple[str, ...]
    targets: tuple[str, ...]
    unit_of_tile: IndexArray
    costs: IndexArray
    labelled: BoolArray
    labels: FloatArray
    budget: int
    round: int
    rounds: int
    rng: np.random.Generator
    evidence: Evidence
    query: str = "patient"
    memory: dict[str, Any] = field(default_factory=dict)

    @cached_property
    def candidates(self) -> IndexArray:
        """The indices of the unlabelled units, in ascending order."""
        return np.flatnonzero(~self.labelled)

    @cached_property
    def labelled_tiles(self) -> BoolArray:
        """Whether each tile belongs to a labelled unit, shape (T,)."""
        return self.labelled[self.unit_of_tile]

    @cached_property
    def sizes(self) -> IndexArray:
        """The tile count of each unit, shape (U,)."""
        return np.bincount(self.unit_of_tile, minlength=len(self.costs))

    def unit_sum(self, tile_values: FloatArray) -> FloatArray:
        """Sum `tile_values` over the tiles of each unit.

        Args:
            tile_values: Shape (T, ...).

        Returns:
            The sums, shape (U, ...).
        """
        order = np.argsort(self.unit_of_tile, kind="stable")
        if len(order) == len(self.costs):
            return tile_values[order]
        return np.add.reduceat(tile_values[order], self.sizes.cumsum() - self.sizes)

    def top_mean(self, tile_values: FloatArray, k: int, by: FloatArray | None = None) -> FloatArray:
        """Average `tile_values` over the `k` highest-ranked tiles of each unit.

        Args:
            tile_values: Shape (T,).
            k: The number of tiles to average. A unit with fewer tiles averages all of them.
            by: The values that rank the tiles, shape (T,); by default `tile_values`.

        Returns:
            The means, shape (U,).
        """
        order = np.lexsort((-(tile_values if by is None else by), self.unit_of_tile))
        units = self.unit_of_tile[order]
        is_top = np.arange(len(order)) - (self.sizes.cumsum() - self.sizes)[units] < k
        return np.bincount(units[is_top], tile_values[order][is_top]) / np.minimum(self.sizes, k)


@dataclass(frozen=True)
class Ranking:
    """The order and scores of units that `Strategy.rank` returns.

    The loop selects units in `order`, skipping any whose cost exceeds the remaining budget.

    Attributes:
        order: Distinct indices of unlabelled units, best first, enough to exhaust the budget.
        scores: The score of each unit, or NaN if it has none, shape (U,).
        parts: Named components of the scores for the report, each of shape (U,).
        tile_scores: The score of each tile, shape (T,), if the strategy scores tiles.
        focus: The names of the classes that the score favors.
    """

    order: IndexArray
    scores: FloatArray
    parts: Mapping[str, FloatArray] = field(default_factory=dict)
    tile_scores: FloatArray | None = None
    focus: tuple[str, ...] = ()

    @classmethod
    def by_score(cls, pool: Pool, scores: FloatArray, **details: Any) -> Ranking:
        """Rank all candidates by descending score.

        Args:
            pool: The pool passed to `Strategy.rank`.
            scores: The score of each unit, shape (U,). Those of labelled units are ignored.
            **details: `parts`, `tile_scores` and `focus`.

        Returns:
            A ranking in which ties are ordered by unit index.
        """
        order = np.argsort(-scores[pool.candidates], kind="stable")
        return cls(pool.candidates[order], scores, **details)

    @classmethod
    def of_picks(cls, pool: Pool, picks: Mapping[int, float], **details: Any) -> Ranking:
        """Rank units in the order in which a sequential method selected them.

        Args:
            pool: The pool passed to `Strategy.rank`.
            picks: A mapping from unit index to score, in selection order.
            **details: `parts`, `tile_scores` and `focus`.

        Returns:
            A ranking of only those units. All other units have the score NaN.
        """
        order, scores = np.fromiter(picks, np.intp), np.full(len(pool.costs), np.nan)
        scores[order] = list(picks.values())
        return cls(order, scores, **details)


class Strategy(BaseConfig, ABC):
    """The base class of selection strategies.

    A subclass implements `rank`. Its pydantic fields are its parameters, which a configuration
    sets under `[strategy.NAME]`. Instances are immutable; state belongs in `Pool.memory`.

    Attributes:
        tasks: The tasks that the strategy supports.
        queries: The unit types that the strategy supports.
        needs_labels: Whether `rank` requires at least one labelled unit.
        needs_dropout: Whether `rank` requires MC dropout passes that differ from each other.
        uses_features: Whether to compute the encoder's features once, before the runs start.
        search: The search space of `pathal tune`: a (low, high) range or a list of choices for
            each parameter. The first parameter is tuned by default.
    """

    tasks: ClassVar[tuple[str, ...]] = ("segmentation", "openset")
    queries: ClassVar[tuple[str, ...]] = ("patient", "tile", "point", "patch")
    needs_labels: ClassVar[bool] = True
    needs_dropout: ClassVar[bool] = False
    uses_features: ClassVar[bool] = False
    search: ClassVar[dict[str, tuple[float, float] | list[Any]]] = {}

    @abstractmethod
    def rank(self, pool: Pool) -> Ranking:
        """Rank the unlabelled units of `pool` for annotation.

        Args:
            pool: The units, their labels so far, and the evidence. Use only `pool.rng` for
                random draws, so that runs are reproducible.

        Returns:
            A ranking, usually from `Ranking.by_score` or `Ranking.of_picks`.

        Raises:
            StrategyError: If the strategy cannot be applied to this study.
        """


def normalize_rows(vectors: FloatArray) -> FloatArray:
    """Scale each row of `vectors` to unit L2 norm; zero rows stay zero."""
    norms = np.sqrt(np.einsum("ij,ij->i", vectors, vectors))
    return np.asarray(vectors / norms.clip(1e-12)[:, None])
