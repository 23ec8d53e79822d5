"""The oracle, metrics and default settings of segmentation and of open-set classification."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Protocol

import numpy as np

from pathal import datasets
from pathal.benchmark.config import registry
from pathal.benchmark.config.factories import create_dataset
from pathal.benchmark.config.schema import Config, check_class_names
from pathal.benchmark.learners.labels import NO_LABEL, Labels, MaskReader, PatchLabels, PixelLabels
from pathal.common.errors import StudyError
from pathal.common.rng import create_rng
from pathal.common.types import FloatArray, IndexArray
from pathal.datasets import Catalog
from pathal.datasets.label_map import BACKGROUND, get_class_names
from pathal.datasets.splits import add_external_cohort
from pathal.datasets.tile_store import TileStore

Score = tuple[str, str, float]  # class, metric, value


class Oracle(Protocol):
    """The interface of the simulated annotator, which returns the labels of requested tiles."""

    classes: tuple[str, ...]

    def get_training_labels(self, tiles: IndexArray) -> Labels:
        """Return the labels of `tiles` that a learner is trained on."""

    def get_ground_truth(self, tiles: IndexArray) -> Labels:
        """Return the labels of `tiles` that a model is scored against."""


class MaskOracle:
    """The `Oracle` for segmentation, which returns the masks of the tile store.

    Glass is background in the training labels. In the ground truth it is background only if
    `unannotated` is "background", and otherwise ignored.
    """

    def __init__(self, store: TileStore, unannotated: str) -> None:
        class_id = BACKGROUND if unannotated == "background" else NO_LABEL
        self.classes = store.classes
        self._training_masks = MaskReader(store, BACKGROUND, class_id)
        self._ground_truth_masks = MaskReader(store, class_id, class_id)

    def get_training_labels(self, tiles: IndexArray) -> PixelLabels:
        return self._create_labels(tiles, self._training_masks)

    def get_ground_truth(self, tiles: IndexArray) -> PixelLabels:
        return self._create_labels(tiles, self._ground_truth_masks)

    def _create_labels(self, tiles: IndexArray, masks: MaskReader) -> PixelLabels:
        return PixelLabels(tiles, len(self.classes), masks, np.ones(len(tiles), bool))


class PatchOracle:
    """The `Oracle` for open-set classification. A class outside `targets` maps to NO_LABEL."""

    def __init__(self, store: TileStore, targets: Sequence[str]) -> None:
        self.classes = tuple(targets)
        self._class_ids = np.full(len(store.tiles), NO_LABEL)
        for column, name in enumerate(store.classes):
            if name in targets:
                self._class_ids[store.counts[:, column] > 0] = targets.index(name)

    def get_training_labels(self, tiles: IndexArray) -> PatchLabels:
        return PatchLabels(tiles, len(self.classes), self._class_ids[tiles])

    def get_ground_truth(self, tiles: IndexArray) -> PatchLabels:
        return self.get_training_labels(tiles)


class Task(ABC):
    """The base class that defines a task's catalog preparation, oracle and metrics."""

    name: ClassVar[datasets.Task]
    primary_metric: ClassVar[str]  # maximised by validation and tuning
    unit_types: ClassVar[dict[str, str]]  # `budget.query` -> the type of the annotated unit
    defaults: ClassVar[dict[str, Any]]  # settings, which the dataset's defaults override
    demo_dataset: ClassVar[str]
    paper_strategy: ClassVar[str]  # the strategy that `pathal tune` tunes by default

    @abstractmethod
    def prepare_catalog(self, catalog: Catalog, config: Config) -> Catalog:
        """Filter or extend the dataset's `catalog` as `config` specifies."""

    @abstractmethod
    def create_oracle(self, store: TileStore, catalog: Catalog, config: Config) -> Oracle:
        """Create the oracle for the tiles of `store`."""

    @abstractmethod
    def get_target_classes(self, config: Config) -> tuple[str, ...]:
        """Return the names of the target classes that `config` specifies."""

    @abstractmethod
    def get_mc_sample_count(self, config: Config) -> int:
        """Return the number of MC dropout samples from which uncertainty is computed."""

    @abstractmethod
    def compute_scores(self, matrix: FloatArray, classes: Sequence[str]) -> Iterator[Score]:
        """Yield the metrics of a non-zero confusion `matrix` of shape (true, predicted).

        Means are taken over the classes that occur in the ground truth.
        """


class SegmentationTask(Task):
    """The semantic segmentation task, whose primary metric is the mean foreground Dice."""

    name = "segmentation"
    primary_metric = "dice"
    unit_types = {"patient": "patient", "tile": "tile", "point": "point"}
    defaults = {}
    demo_dataset = "synthetic-slides"
    paper_strategy = "shal"

    def prepare_catalog(self, catalog: Catalog, config: Config) -> Catalog:
        classes = get_class_names(catalog.legend)
        check_class_names("segmentation.targets", self.get_target_classes(config), classes)
        for name, external in config.external.items():
            overrides = {
                "dataset": external.dataset or name,
                "data": external.data,
                "options": external.options,
            }
            cohort = create_dataset(config.model_copy(update=overrides)).catalog()
            catalog = add_external_cohort(catalog, name, cohort, external.classes, external.merge)
        return catalog

    def create_oracle(self, store: TileStore, catalog: Catalog, config: Config) -> MaskOracle:
        return MaskOracle(store, catalog.unannotated)

    def get_target_classes(self, config: Config) -> tuple[str, ...]:
        return tuple(config.segmentation.targets)

    def get_mc_sample_count(self, config: Config) -> int:
        return config.passes

    def compute_scores(self, matrix: FloatArray, classes: Sequence[str]) -> Iterator[Score]:
        correct_counts, true_counts = np.diag(matrix), matrix.sum(1)
        size_sums = (true_counts + matrix.sum(0)).clip(1)
        dice, iou = 2 * correct_counts / size_sums, correct_counts / (size_sums - correct_counts)
        present = np.flatnonzero(true_counts)
        foreground = present[present != BACKGROUND]
        yield "all", "pixel_accuracy", float(correct_counts.sum() / true_counts.sum())
        yield "all", "dice_with_background", float(dice[present].mean())
        for metric, values in (("dice", dice), ("iou", iou)):
            yield from ((classes[index], metric, values[index]) for index in present.tolist())
            if len(foreground):
                yield "all", metric, float(values[foreground].mean())


class OpenSetTask(Task):
    """The open-set patch classification task, whose pool also contains non-target patches."""

    name = "openset"
    primary_metric = "accuracy"
    unit_types = {"patient": "patch"}
    defaults = {"budget": {"initial": "1%", "step": "5%", "rounds": 8}, "encoder": {"size": 224}}
    demo_dataset = "synthetic-patches"
    paper_strategy = "openal"

    def prepare_catalog(self, catalog: Catalog, config: Config) -> Catalog:
        if config.external:
            raise StudyError("external cohorts are for segmentation; this is a dataset of patches")
        settings = config.openset
        all_classes = sorted({entry.label for entry in catalog.entries})
        check_class_names("openset.exclude", settings.exclude, all_classes)
        classes = [name for name in all_classes if name not in settings.exclude]
        check_class_names("openset.limit", settings.limit, classes)
        check_class_names("openset.targets", settings.targets, classes)
        dropped_indices: set[int] = set()
        for name, max_count in settings.limit.items():
            indices = [
                index
                for index, entry in enumerate(catalog.entries)
                if entry.label == name and entry.split in ("", "pool")
            ]
            shuffled_indices = create_rng(0, f"limit {name}").permutation(indices)
            dropped_indices.update(shuffled_indices[max_count:].tolist())
        entries = [
            entry
            for index, entry in enumerate(catalog.entries)
            if entry.label in classes and index not in dropped_indices
        ]
        return replace(catalog, entries=entries)

    def create_oracle(self, store: TileStore, catalog: Catalog, config: Config) -> PatchOracle:
        targets = self.get_target_classes(config)
        if len(targets) < 2 or len({*targets} - {"all"}) < len(targets):
            raise StudyError(f"set openset.targets to two or more of {', '.join(store.classes)}")
        return PatchOracle(store, targets)

    def get_target_classes(self, config: Config) -> tuple[str, ...]:
        return tuple(config.openset.targets)

    def get_mc_sample_count(self, config: Config) -> int:
        return 1

    def compute_scores(self, matrix: FloatArray, classes: Sequence[str]) -> Iterator[Score]:
        correct_counts, true_counts = np.diag(matrix), matrix.sum(1)
        present = np.flatnonzero(true_counts)
        accuracies = correct_counts[present] / true_counts[present]
        yield "all", "accuracy", float(correct_counts.sum() / true_counts.sum())
        yield "all", "balanced_accuracy", float(accuracies.mean())
        for index, accuracy in zip(present.tolist(), accuracies, strict=True):
            yield classes[index], "accuracy", accuracy


TASKS: dict[str, Task] = {task.name: task for task in (SegmentationTask(), OpenSetTask())}


def get_task(config: Config) -> Task:
    """Return the task of `config.dataset`."""
    return TASKS[registry.load_class("dataset", config.dataset).task]


def get_unit_type(config: Config) -> str:
    """Return the type of the annotated unit: "patient", "tile", "point" or "patch"."""
    return get_task(config).unit_types[config.budget.query]


def compute_yield_scores(
    one_hot: FloatArray, selection_history: Sequence[list[int]], classes: Sequence[str]
) -> Iterator[Score]:
    """Yield the precision and recall with which a run has selected target patches.

    Args:
        one_hot: The true classes of the pool, shape (patches, classes); zero for non-targets.
        selection_history: The selected patches of each round so far.
        classes: The names of the target classes.
    """
    initial_patches, last_patches = selection_history[0], selection_history[-1]
    labelled_patches = [patch for patches in selection_history for patch in patches]
    pool_counts, labelled_counts = one_hot.sum(0), one_hot[labelled_patches].sum(0)
    if last_patches:
        yield "all", "precision", float(one_hot[last_patches].sum() / len(last_patches))
    if pool_counts.any():
        yield "all", "recall", float(labelled_counts.sum() / pool_counts.sum())
        yield "all", "target_ratio", float(pool_counts.sum() / len(one_hot))
    for name, labelled_count, pool_count in zip(classes, labelled_counts, pool_counts, strict=True):
        if pool_count:
            yield name, "recall", labelled_count / pool_count
        if labelled_counts.any():
            yield name, "share", labelled_count / labelled_counts.sum()
    # The recall if every patch after the initial set had been a target.
    max_count = one_hot[initial_patches].sum() + len(labelled_patches) - len(initial_patches)
    yield "all", "recall_ceiling", min(1.0, float(max_count / max(pool_counts.sum(), 1)))
