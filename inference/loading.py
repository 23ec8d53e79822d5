"""Construction of a predictor from a model file and the settings that the file withholds."""

from dataclasses import replace
from pathlib import Path

from pathal.benchmark.config import registry
from pathal.benchmark.config.factories import create_learner
from pathal.benchmark.config.loading import RawConfig, merge_configs, resolve_paths
from pathal.benchmark.config.schema import Config, validate_config
from pathal.benchmark.learners.contract import Learner
from pathal.benchmark.learners.device import configure_runtime, resolve_runtime
from pathal.common.errors import StudyError, format_truncated_list
from pathal.common.study_format import flatten_config
from pathal.datasets.base import Tiling
from pathal.inference.encoder_limits import check_encoder_size
from pathal.inference.model_file import (
    ModelMetadata,
    SavedModel,
    hash_encoder_configs,
    hash_encoder_network,
    hash_learner_source,
    hash_pretrained_weights,
    hash_setting_file,
    is_builtin_learner,
    is_portable,
    read_model,
)
from pathal.inference.predictor import Predictor

_OVERRIDABLE_KEYS = ("runtime", "workers", "slurm", "encoder.weights", "tiling.min_tissue")


def load_predictor(path: Path, overrides: RawConfig) -> Predictor:
    """Load the model file at `path`.

    Args:
        path: A file written by `pathal train`.
        overrides: Nested settings from `--set` and `--learner`.

    Raises:
        StudyError: If the file is invalid, or if `overrides` changes a fixed setting, omits a
            withheld one, or names code or weights that differ from those used in training.
    """
    saved_model, learner, config = read_checked_model(path, overrides)
    try:
        configure_runtime(config.runtime)
        return Predictor(saved_model, learner, config.encoder, config.runtime)
    except StudyError as error:
        raise StudyError(f"{path}: {error}") from error


def read_checked_model(path: Path, overrides: RawConfig) -> tuple[SavedModel, Learner, Config]:
    """Read and validate the model at `path` and resolve `runtime`, without building the network."""
    saved_model = read_model(path)
    metadata = saved_model.metadata
    try:
        _check_overrides(metadata, overrides)
        config = _build_config(metadata, overrides)
        check_encoder_size(config.encoder)
        learner = create_learner(config)
        _check_digests(metadata, learner, config)
        tiling = validate_config(Tiling, config.tiling, "tiling.")
        saved_model = replace(saved_model, metadata=metadata.model_copy(update={"tiling": tiling}))
        runtime = resolve_runtime(
            config.runtime,
            learner.needs_exclusive_device,
            on_slurm=config.slurm.enabled,
            slurm_has_gpu=config.slurm.reserves_gpu,
        )
        return saved_model, learner, config.model_copy(update={"runtime": runtime})
    except StudyError as error:
        raise StudyError(f"{path}: {error}") from error


def _check_overrides(metadata: ModelMetadata, overrides: RawConfig) -> None:
    keys = list(flatten_config(overrides))
    allowed_keys = [*_OVERRIDABLE_KEYS, *metadata.withheld]
    prefixes = ["learner", *allowed_keys]
    if fixed_keys := [key for key in keys if not any(_has_prefix(key, p) for p in prefixes)]:
        raise StudyError(
            f"{format_truncated_list(fixed_keys)} cannot be changed after training. "
            f"For predict, --set accepts {format_truncated_list(allowed_keys, 20)}"
        )
    is_custom_learner = metadata.learner_code or not is_builtin_learner(metadata.learner)
    if is_custom_learner and "learner" not in overrides:
        raise StudyError(
            f"the model was trained with the custom learner {metadata.learner}, and a model file "
            f"never runs code. Pass --learner FILE.py:{metadata.learner}"
        )
    if missing_keys := [p for p in metadata.withheld if not any(_has_prefix(k, p) for k in keys)]:
        options = " ".join(f"--set {key}=..." for key in missing_keys)
        raise StudyError(
            "a model file stores no local files, paths or credentials. Pass the values that were "
            f"used in training: {options}"
        )


def _has_prefix(dotted_key: str, prefix: str) -> bool:
    return dotted_key == prefix or dotted_key.startswith(f"{prefix}.")


def _build_config(metadata: ModelMetadata, overrides: RawConfig) -> Config:
    encoder = {"fast": False} | metadata.encoder  # format 1 has no `fast`
    stored: RawConfig = {"training": metadata.training, "encoder": encoder}
    if not is_portable("", stored) or "weights" in metadata.encoder:
        raise StudyError(
            "the stored settings reference files or code, which `pathal train` never writes"
        )
    stored |= {"tiling": metadata.tiling.model_dump(), "learner": metadata.learner}
    return validate_config(Config, merge_configs(stored, resolve_paths(overrides, Path.cwd())))


def _check_digests(metadata: ModelMetadata, learner: Learner, config: Config) -> None:
    """Raise StudyError if the learner, a withheld file or the weights differ from `metadata`."""
    identity = registry.get_short_name(config.learner), hash_learner_source(config.learner, learner)
    if identity != (metadata.learner, metadata.learner_code):
        raise StudyError(
            f"--learner {config.learner} is not {metadata.learner}, or its source file has changed "
            "since training. Pass the original file, or train again"
        )
    digests = {f"training.{key}": hash_setting_file(value) for key, value in learner}
    digests["encoder.weights"] = hash_encoder_configs(config.encoder)
    for key, expected_digest in metadata.withheld.items():
        if expected_digest and digests.get(key) != expected_digest:
            raise StudyError(
                f"{key} refers to files that differ from those used in training. Pass the "
                "original files, or train again"
            )
    # The file's digest is cheaper, and holds even if a library changes how it loads the file.
    if hash_pretrained_weights(learner, config.encoder) != metadata.weights and (
        hash_encoder_network(learner, config.encoder) != (metadata.network or metadata.weights)
    ):
        source = config.encoder.weights or f"those published as {config.encoder.name}"
        raise StudyError(
            f"the model was trained with encoder weights that differ from {source}. Pass the "
            "original weights with --set encoder.weights=FILE, or train again"
        )
