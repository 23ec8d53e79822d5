"""Trains a model on all of a campaign's annotations and evaluates it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pathal.benchmark.config.loading import RawConfig
from pathal.benchmark.config.schema import Config
from pathal.benchmark.learners.contract import Inputs, Model
from pathal.benchmark.learners.labels import Labels
from pathal.campaign.annotations import Annotations
from pathal.campaign.area_correction import AreaCorrection, fit_area_correction
from pathal.campaign.evaluation import (
    Evaluation,
    EvaluationSet,
    build_random_set,
    build_test_set,
    evaluate_model,
    get_earlier_annotation,
    is_test_set_sufficient,
)
from pathal.campaign.project import (
    Project,
    load_project,
    merge_stored_model_settings,
    resolve_config,
)
from pathal.campaign.selection import get_eligible_mask
from pathal.campaign.state import Batch, Campaign, lock_state_file
from pathal.common.errors import StudyError
from pathal.datasets.base import Task, Tiling


@dataclass(frozen=True)
class TrainResult:
    """The model that `pathal train` fitted, its evaluation and the data for its model file."""

    config: Config
    task: Task
    classes: tuple[str, ...]  # the model's outputs
    tiling: Tiling
    inputs: Inputs  # with the campaign's frozen PCA
    labels: Labels
    model: Model  # its logits lack `area_correction.logit_offsets`
    area_correction: AreaCorrection
    quality: dict[str, Any]  # the scores of `evaluation`, and the area errors, if they are known
    provenance: dict[str, Any]
    project: Project
    evaluation: Evaluation | None

    @property
    def training_tiles(self) -> pd.DataFrame:
        """The rows of `TileStore.tiles` that have training labels."""
        return self.project.store.tiles.iloc[self.labels.drop_unlabelled_tiles().tiles]


def train_campaign(
    directory: Path,
    settings: RawConfig,
    state_path: Path | None = None,
    same_scans: Collection[str] = (),
) -> TrainResult:
    """Train and evaluate a model on the annotations in `directory`.

    Args:
        directory: Contains manifest.csv and dataset.toml, or patches.
        settings: Overrides the model settings that are stored with the last batch.
        state_path: The campaign's state file; by default `directory`/campaign.json.
        same_scans: Slides whose image file has changed, but shows the same scan.

    Raises:
        PathalError: An input is invalid, or the pool has no annotations.
    """
    state_path = state_path or directory / "campaign.json"
    if not directory.is_dir():
        raise StudyError(f"{directory}: no such directory")
    with lock_state_file(state_path):
        campaign = Campaign.from_file(state_path)
        config = resolve_config(directory, merge_stored_model_settings(settings, campaign.settings))
        project = load_project(directory, config, campaign, state_path, same_scans)
        if campaign.label_contexts or campaign.same_scans:
            campaign.write_file(state_path)
    trainer, annotations = project.trainer, project.training_annotation
    if not annotations:
        message = (
            f"{directory}: nothing is annotated or answered yet, except for any test patients. "
            f"Start with `pathal suggest`, and put the answers into {directory / 'answers'}"
        )
        raise StudyError("\n".join([message, *project.warnings]))
    with trainer.manage_cache():
        model = trainer.train_model(annotations)
        evaluation = evaluate_project(project, campaign.batches, lambda: model)
        area_correction = _correct_areas(model, project, campaign)
    quality = evaluation.quality.model_dump() if evaluation else {}
    if errors := area_correction.errors:
        quality["area_errors"] = {name: e and e.model_dump() for name, e in errors.items()}
    return TrainResult(
        config=project.config,
        task=project.store.task,
        classes=trainer.classes,
        tiling=project.catalog.tiling,
        inputs=trainer.trainer.inputs,
        labels=trainer.build_labels(annotations),
        model=model,
        area_correction=area_correction,
        quality=quality,
        provenance=project.provenance,
        project=project,
        evaluation=evaluation,
    )


def _correct_areas(model: Model, project: Project, campaign: Campaign) -> AreaCorrection:
    if project.store.task != "segmentation":
        return AreaCorrection()
    training, mapper = project.training_annotation, project.coordinate_mapper
    scorable = _select_scorable_annotations(project, training)
    sample = build_random_set(scorable, campaign.batches, project.store.tiles, mapper).annotations
    pool = project.inputs.pool
    tiles = pool[get_eligible_mask(project, campaign.excluded)[pool]]
    return fit_area_correction(model, project.trainer, training, scorable, sample, tiles)


def _select_scorable_annotations(project: Project, annotations: Annotations) -> Annotations:
    indices = annotations.points.to_flat_indices(project.store.tile_size)
    keep_points = ~np.isin(indices, project.answers.unscored_indices)
    return annotations.select_items(np.ones(len(annotations.mask_tiles), bool), keep_points)


def build_evaluation_sets(project: Project, batches: Sequence[Batch]) -> list[EvaluationSet]:
    """Return the random sample and the test set, or only the test set if it is sufficient."""
    tiles, mapper = project.store.tiles, project.coordinate_mapper
    training = project.training_annotation
    random_set = build_random_set(
        _select_scorable_annotations(project, training), batches, tiles, mapper
    )
    test = _select_scorable_annotations(project, project.test_annotation)
    test_set = build_test_set(test, batches, tiles, mapper)
    if is_test_set_sufficient(test_set, random_set, project.trainer, training):
        return [test_set]
    return [random_set, test_set]


def evaluate_project(
    project: Project, batches: Sequence[Batch], get_model: Callable[[], Model]
) -> Evaluation | None:
    """Evaluate the model that `get_model` returns; return None if there are too few labels."""
    trainer, training = project.trainer, project.training_annotation
    tiles, mapper = project.store.tiles, project.coordinate_mapper
    earlier = get_earlier_annotation(training, batches, tiles, mapper)
    evaluation = None
    for evaluation_set in build_evaluation_sets(project, batches):
        if evaluation is None:
            evaluation = evaluate_model(trainer, training, earlier, evaluation_set, get_model)
        elif test := evaluate_model(trainer, training, None, evaluation_set, get_model):
            evaluation = replace(evaluation, test_quality=test.quality)
    return evaluation
