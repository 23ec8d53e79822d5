"""Conversion of a trained model to the contents of a model file."""

from datetime import date
from typing import Any

import numpy as np
import pandas as pd

from pathal.benchmark.config import registry
from pathal.benchmark.config.factories import create_learner
from pathal.benchmark.config.schema import Config
from pathal.benchmark.learners.contract import Inputs, Learner, Model
from pathal.benchmark.learners.networks.base import BackboneLearner
from pathal.common.errors import StudyError
from pathal.datasets.base import Task, Tiling
from pathal.inference.model_file import (
    ModelMetadata,
    SavedModel,
    hash_encoder_configs,
    hash_encoder_network,
    hash_learner_source,
    hash_pretrained_weights,
    hash_setting_file,
    is_portable,
)
from pathal.inference.novelty import fit_novelty_reference
from pathal.inference.predictor import Predictor, get_logit_offsets
from pathal.inference.resolution import compute_mpp_range

_LOGIT_TOLERANCE = 0.1  # relative to the mean absolute logit; bf16 rounding varies with batch size


def export_model(
    model: Model,
    inputs: Inputs,
    config: Config,
    *,
    task: Task,
    classes: tuple[str, ...],
    tiling: Tiling,
    training_tiles: pd.DataFrame,
    quality: dict[str, Any],
    provenance: dict[str, Any],
    logit_offsets: tuple[float, ...] = (),
) -> SavedModel:
    """Collect the weights of `model` and the portable part of `config`, for `write_model`.

    Args:
        model: The trained model.
        inputs: The inputs that `model` was built on.
        config: The config that `model` was trained with.
        task: The task of `model`.
        classes: The class names, in the order of the logits.
        tiling: The tile size and resolution of the training tiles.
        training_tiles: The rows of `TileStore.tiles` that have training labels.
        quality: The evaluation scores; empty if there are none.
        provenance: The full provenance. Its paths, servers and patient IDs are not exported.
        logit_offsets: The value that prediction adds to each class's logits; empty for none.

    Raises:
        StudyError: If a custom learner's model predicts differently after it is reloaded.
    """
    learner = create_learner(config)
    if isinstance(learner, BackboneLearner):  # its state_dict replaces the initial weights
        learner = learner.model_copy(update={"pretrained": False, "weights": None})
    training, withheld = _partition_settings(learner.model_dump(), "training.")
    non_default = {f"training.{key}" for key in learner.model_dump(exclude_defaults=True)}
    withheld = {key: digest for key, digest in withheld.items() if digest or key in non_default}
    encoder: dict[str, Any] = {}
    if learner.uses_features:
        options, withheld_options = _partition_settings(config.encoder.options, "encoder.options.")
        encoder = config.encoder.model_dump(exclude={"weights"}) | {"options": options}
        withheld |= withheld_options
        if config.encoder.weights:
            withheld["encoder.weights"] = hash_encoder_configs(config.encoder)
    metadata = ModelMetadata(
        task=task,
        classes=classes,
        tiling=tiling,
        learner=registry.get_short_name(config.learner),
        learner_code=hash_learner_source(config.learner, learner),
        training=training,
        encoder=encoder,
        weights=hash_pretrained_weights(learner, config.encoder),
        network=hash_encoder_network(learner, config.encoder),
        withheld=withheld,
        erases_artifacts=True,
        applies_icc_profiles=True,
        slide_mpp_range=compute_mpp_range(training_tiles) if task == "segmentation" else None,
        logit_offsets=logit_offsets,
        quality=quality,
        provenance={
            "date": date.today().isoformat(),
            "versions": provenance["environments"][-1]["versions"],
            "sizes": provenance["facts"]["sizes"],
            "fingerprints": provenance["fingerprints"],
        },
    )
    pca = inputs.features.reduction if learner.uses_features else {}
    detects_novelty = learner.uses_features and task == "segmentation"
    novelty = fit_novelty_reference(inputs.features, training_tiles) if detects_novelty else {}
    saved_model = SavedModel(metadata, model.state_dict(), pca, novelty=novelty)
    if metadata.learner_code:
        _check_round_trip(model, inputs, saved_model, learner)
    return saved_model


def _partition_settings(
    settings: dict[str, Any], prefix: str
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the portable `settings`, and the file digests of the rest keyed by `prefix` + key."""
    portable = {key: value for key, value in settings.items() if is_portable(key, value)}
    withheld_keys = [key for key in settings if key not in portable]
    return portable, {prefix + key: hash_setting_file(settings[key]) for key in withheld_keys}


def _check_round_trip(
    model: Model, inputs: Inputs, saved_model: SavedModel, learner: Learner
) -> None:
    """Raise StudyError if `saved_model` does not reproduce the logits of `model` on one tile."""
    tile_index = len(inputs.images) // 2
    _, expected = next(model.predict_logits(np.array([tile_index])))
    expected = expected + get_logit_offsets(saved_model.metadata).to(expected.device)
    message = (
        f"the model of {saved_model.metadata.learner} cannot be saved, because its predictions "
        "would differ after reloading. It must store all learned values in its state_dict, and "
        "read tiles from `inputs` in `load`, not in `build`"
    )
    predictor = Predictor(saved_model, learner, inputs.encoder, inputs.runtime)
    try:
        ((_, actual),) = predictor.predict_logits([(tile_index, inputs.images[tile_index])])
    except LookupError as error:
        raise StudyError(message) from error
    if (actual - expected[0]).abs().mean() > _LOGIT_TOLERANCE * expected.abs().mean():
        raise StudyError(message)
