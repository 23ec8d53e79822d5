"""Downloads pretrained weights once, and loads networks from the resulting safetensors file."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from safetensors.torch import save_file
from torch import Tensor
lazy import timm

from pathal.benchmark.learners.config import EncoderConfig
from pathal.benchmark.learners.encoders import hub
from pathal.benchmark.learners.encoders.backends import (
    EncoderBackend,
    FastVitBackend,
    TimmBackend,
    TransformersBackend,
    check_strict_loading,
    create_timm_model,
    create_transformers_model,
)
from pathal.benchmark.learners.encoders.registry import ENCODER_REGISTRY, find_encoder_spec
from pathal.common.atomic_io import write_atomically
from pathal.common.cache import get_cache_directory, read_verified_metadata, write_checksum_file
from pathal.common.errors import StudyError
from pathal.common.hashing import hash_values

_ENCODER_WEIGHTS_KEY = "encoder.weights"

# timm logs a warning for each layer of a file that a headless encoder does not use.
logging.getLogger("timm").setLevel(logging.ERROR)


def fetch_weights(encoder: EncoderConfig, config_key: str = _ENCODER_WEIGHTS_KEY) -> Path:
    """Return `encoder.weights`, or else a cached safetensors file of the downloaded weights.

    Error messages name `config_key` as the setting for a local file.
    """
    if encoder.weights:
        if encoder.weights.suffix != ".safetensors" or not encoder.weights.is_file():
            raise StudyError(
                f"{encoder.weights}: {config_key} must be an existing .safetensors file"
            )
        return encoder.weights
    filename = f"{hash_values(encoder.name, encoder.options)}.safetensors"
    path = get_cache_directory("weights") / filename
    with FileLock(path.with_suffix(".lock")), torch.random.fork_rng([]):
        if not read_verified_metadata(path):
            save_weights(_download_model(encoder, config_key).state_dict(), path)
            write_checksum_file(path)
    return path


def save_weights(
    state_dict: dict[str, Tensor], path: Path, metadata: dict[str, str] | None = None
) -> None:
    """Write `state_dict` to the safetensors file `path`, atomically."""
    tensors = {name: tensor.cpu().contiguous() for name, tensor in state_dict.items()}
    with write_atomically(path) as temporary_path:
        save_file(tensors, temporary_path, metadata)


def create_backbone(
    encoder: EncoderConfig, pretrained: bool = True, config_key: str = _ENCODER_WEIGHTS_KEY
) -> Any:
    """Create the trainable timm model of `encoder`, without its classifier."""
    _check_encoder_name(encoder.name)
    if hub.is_transformers_format(encoder):
        raise StudyError(
            f"{encoder.name} is in the transformers format, which pathal supports only as a frozen "
            "encoder; to train an encoder, use a timm model"
        )
    if not pretrained:
        return create_timm_model(encoder)
    with load_timm_weights(encoder, config_key) as arguments:
        return create_timm_model(encoder, pretrained=True, **arguments)


def create_encoder_backend(encoder: EncoderConfig, size: int) -> EncoderBackend:
    """Load the pretrained `encoder` for images of about `size` pixels."""
    if hub.is_transformers_format(encoder):
        return TransformersBackend(load_network(encoder), encoder, size)
    backend_class = FastVitBackend if encoder.is_fast else TimmBackend
    return backend_class(load_network(encoder), size)


def load_network(encoder: EncoderConfig) -> Any:
    """Load the pretrained `encoder` without its classifier, at its original input size."""
    if not hub.is_transformers_format(encoder):
        return create_backbone(encoder)
    with _wrap_load_errors(encoder, _ENCODER_WEIGHTS_KEY) as path:
        return create_transformers_model(encoder, path)


@contextmanager
def load_timm_weights(
    encoder: EncoderConfig, config_key: str = _ENCODER_WEIGHTS_KEY
) -> Iterator[dict[str, Any]]:
    """Yield the `timm.create_model` arguments that load the weights file, and check its keys."""
    with _wrap_load_errors(encoder, config_key) as path, check_strict_loading():
        # If `source` were set, timm would prefer the hub's weights to the file.
        yield {"pretrained_cfg_overlay": {"file": str(path), "source": "", "custom_load": False}}


@contextmanager
def _wrap_load_errors(encoder: EncoderConfig, config_key: str) -> Iterator[Path]:
    """Yield the weights path of `encoder`, and re-raise errors in the block as `StudyError`."""
    path = fetch_weights(encoder, config_key)
    try:
        yield path
    except StudyError:
        raise
    except Exception as error:
        raise StudyError(
            f"{path}: does not load as {encoder.name}: {str(error)[:300]}\n"
            f"{config_key} must be a complete file of this architecture, with standard tensor names"
        ) from error


def _download_model(encoder: EncoderConfig, config_key: str) -> Any:
    _check_encoder_name(encoder.name)
    repository = hub.get_repository(encoder.name)
    try:
        if repository:  # detects an access error before a large network is built
            hub.download_json(repository, hub.MODEL_CONFIG_FILE)
        else:
            repository = getattr(timm.models.get_pretrained_cfg(encoder.name), "hf_hub_id", "")
        if repository:
            hub.repair_download(repository)
        if hub.is_transformers_format(encoder):
            return create_transformers_model(encoder, None)
        with check_strict_loading():
            return create_timm_model(encoder, pretrained=True)
    except StudyError:
        raise
    except Exception as error:
        hint = f"Or download them elsewhere as a .safetensors file, and add --set {config_key}=FILE"
        resource = f"the weights of {encoder.name}"
        raise hub.create_download_error(resource, repository, error, hint) from error


def _check_encoder_name(name: str) -> None:
    if not (find_encoder_spec(name) or timm.is_model(name) or hub.get_repository(name)):
        raise StudyError(
            f"unknown encoder {name!r}. Use a timm name, hf-hub:OWNER/MODEL, or one of "
            f"{', '.join(ENCODER_REGISTRY)}. For a weights file, name its architecture and add "
            "--set encoder.weights=FILE"
        )
