"""Converts a campaign's annotations to labels and trains on them with the benchmark's trainer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.engine.model_cache import CacheEntry, ModelCache
from pathal.benchmark.engine.queries.glass import add_glass_points
from pathal.benchmark.engine.tasks import Oracle
from pathal.benchmark.engine.training import LazyModel, Trainer
from pathal.benchmark.learners.contract import Model
from pathal.benchmark.learners.labels import NO_LABEL, Labels, PatchLabels, PixelLabels
from pathal.campaign.annotations import Annotations, has_glass
from pathal.campaign.coordinates import CoordinateMapper
from pathal.campaign.inputs import CampaignInputs
from pathal.campaign.state import NON_TARGET_CLASS, Batch
from pathal.common.cache import get_cache_directory
from pathal.common.hashing import hash_values
from pathal.common.types import BoolArray, IndexArray
from pathal.datasets.tile_store import TileStore


@dataclass(frozen=True)
class CampaignTrainer:
    """Trains a campaign's models, with resumable checkpoints in `cache`.

    With `warm_start`, each batch that added labels is one round of training, as in a study.
    Otherwise the model is trained once on all labels, as in a study's first round.
    """

    trainer: Trainer
    oracle: Oracle
    classes: tuple[str, ...]  # the model's; NON_TARGET_CLASS is the last, if any answer uses it
    store: TileStore
    is_only_glass: BoolArray  # for each tile, whether its mask has glass and no label
    batches: Sequence[Batch]
    mapper: CoordinateMapper
    cache: ModelCache
    context_key: str  # identifies all that a model depends on, except its training labels
    _warm_start_entries: set[CacheEntry] = field(default_factory=set)

    def build_labels(self, annotations: Annotations) -> Labels:
        """Convert `annotations` to training labels, with nearby glass labelled as background."""
        slides = self.store.tiles.slide
        is_on_mask_slide = slides.isin(slides.iloc[annotations.mask_tiles].unique()).to_numpy()
        glass_tiles = np.flatnonzero(is_on_mask_slide & self.is_only_glass)
        labels = self.oracle.get_training_labels(np.union1d(annotations.mask_tiles, glass_tiles))
        if isinstance(labels, PixelLabels):
            labels = labels.replace_points(annotations.points, annotations.point_classes)
            return add_glass_points(labels, self.store)
        return PatchLabels(annotations.points.tiles, len(self.classes), annotations.point_classes)

    def train_model(self, annotations: Annotations, from_scratch: bool = False) -> Model:
        """Train a model on `annotations`. `from_scratch` overrides the learner's `warm_start`."""
        return self._create_lazy_model(annotations, self.build_labels, from_scratch).model

    def create_selection_model(self, annotations: Annotations) -> LazyModel:
        """Return the lazy model of `annotations` for strategies, without the non-target class."""
        lazy_model = self._create_lazy_model(annotations, self._build_target_labels, False)
        has_labels = bool(lazy_model.labels.drop_unlabelled_tiles())
        return replace(lazy_model, round=max(len(self.batches), 1) if has_labels else 0)

    @contextmanager
    def manage_cache(self) -> Iterator[None]:
        """Clean up `cache` on exit, except after an interrupt, so that training can resume."""
        try:
            yield
        except Exception:
            self._clean_up_cache()
            raise
        self._clean_up_cache()

    def _clean_up_cache(self) -> None:
        """Delete the cached models, except the warm-start checkpoints of a built-in learner."""
        # A user's learner can depend on code and files that `context_key` does not cover.
        is_built_in = type(self.trainer.learner).__module__.startswith("pathal.benchmark.")
        self.cache.clean_up(keep_entries=self._warm_start_entries if is_built_in else ())

    def _build_target_labels(self, annotations: Annotations) -> Labels:
        labels, target_count = self.build_labels(annotations), len(self.oracle.classes)
        if not isinstance(labels, PatchLabels):
            return labels
        class_ids = np.where(labels.class_ids < target_count, labels.class_ids, NO_LABEL)
        return PatchLabels(labels.tiles, target_count, class_ids)

    def _create_lazy_model(
        self,
        annotations: Annotations,
        build_labels: Callable[[Annotations], Labels],
        from_scratch: bool,
    ) -> LazyModel:
        uses_warm_start = self.trainer.learner.warm_start and not from_scratch
        history = self._reconstruct_history(annotations) if uses_warm_start else [annotations]
        labels = [build_labels(round_annotations) for round_annotations in history]
        keys = list(map(self._hash_labels, history, labels, strict=True))
        if uses_warm_start:
            self._warm_start_entries.update(
                self.trainer.get_cache_entry(keys[: index + 1], self.cache)
                for index in range(len(keys))
            )
        return self.trainer.create_lazy_model(keys, lambda number: labels[number - 1], self.cache)

    def _reconstruct_history(self, annotations: Annotations) -> list[Annotations]:
        """Return the cumulative annotations of each round, ending with `annotations`."""
        history = [annotations]
        for batch in reversed(self.batches):
            previous = history[-1].exclude_batch(batch, self.store.tiles, self.mapper)
            if 0 < len(previous) < len(history[-1]):
                history.append(previous)
        return history[::-1]

    def _hash_labels(self, annotations: Annotations, labels: Labels) -> str:
        return hash_values(
            self.context_key,
            labels.class_count,
            _hash_masks(self.store, labels.tiles),
            annotations.mask_tiles.tolist(),
            annotations.points.to_flat_indices(self.store.tile_size).tolist(),
            annotations.point_classes.tolist(),
        )


def create_campaign_trainer(
    context: ExperimentContext,
    inputs: CampaignInputs,
    annotations: Annotations,
    batches: Sequence[Batch],
    mapper: CoordinateMapper,
    provenance: dict[str, Any],
    state_path: Path,
) -> CampaignTrainer:
    """Create the trainer of a campaign.

    Args:
        context: The campaign's config, data and learner.
        inputs: The inputs of `context`.
        annotations: All annotations, of the pool and of the test patients.
        batches: The batches suggested so far.
        mapper: Maps the locations of `batches` to tiles.
        provenance: The campaign's provenance, whose fingerprints identify code and weights.
        state_path: The campaign's state file. Each has its own directory in the cache.
    """
    config, store, oracle = context.config, context.data.store, context.data.oracle
    seed_context = context.get_seed_context(config.first_seed)
    classes = oracle.classes
    if len(classes) in annotations.point_classes:
        classes = (*classes, NON_TARGET_CLASS)
    is_only_glass = has_glass(store)
    is_only_glass[annotations.mask_tiles] = False
    is_only_glass[np.setdiff1d(inputs.full_pool, inputs.pool)] = False  # avoids encoding them
    context_key = hash_values(
        config.model_dump(mode="json", include={"learner", "training", "encoder", "runtime"}),
        # These two cover all labels, and would invalidate the models of earlier rounds.
        provenance["fingerprints"] | {"data": None, "answers": None},
        classes,
        store.images.fingerprint,
        inputs.pool.tolist(),
        _hash_masks(store, seed_context.split.held_out.get("validation", np.zeros(0, np.intp))),
    )
    cache = ModelCache(get_cache_directory("campaigns") / hash_values(state_path.resolve()))
    return CampaignTrainer(
        seed_context.trainer,
        oracle,
        classes,
        store,
        is_only_glass,
        batches,
        mapper,
        cache,
        context_key,
    )


def _hash_masks(store: TileStore, tiles: IndexArray) -> str:
    rows = store.tiles.iloc[tiles]
    return hash_values(tiles.tolist(), rows.label_hash.tolist(), rows.annotated.tolist())
