"""Size limits on a model file's `encoder.options`, checked before the network is allocated."""

import re

import torch

from pathal.benchmark.learners.config import EncoderConfig
from pathal.benchmark.learners.encoders import hub
from pathal.benchmark.learners.encoders.backends import (
    create_timm_model,
    load_transformers_architecture,
)
from pathal.benchmark.learners.encoders.weights import fetch_weights
from pathal.common.errors import StudyError

_LAYER_COUNT_KEY = re.compile(r"depth|layers|blocks")
_MAX_LAYER_COUNT, _MAX_OPTION_VALUE = 200, 32_768
_MAX_GROWTH_FACTOR = 2  # options such as `img_size` add parameters to published weights


def check_encoder_size(encoder: EncoderConfig) -> None:
    """Raise StudyError if `encoder.options` imply far more parameters than the weights contain."""
    if not encoder.options:
        return
    _check_option_size("encoder.options", encoder.options)  # even empty layers take memory
    if encoder.weights:
        limit = fetch_weights(encoder).stat().st_size  # a parameter takes at least a byte
    else:
        limit = _count_parameters(encoder.model_copy(update={"options": {}}))
    limit *= _MAX_GROWTH_FACTOR
    if (count := _count_parameters(encoder)) > limit:
        raise StudyError(
            f"encoder.options describe {count:,} parameters, which exceeds the limit of {limit:,} "
            f"for the weights of {encoder.weights or encoder.name}. Pass the original weights with "
            "--set encoder.weights=FILE, or train again"
        )


def _check_option_size(key: str, value: object) -> float:
    """Return the sum of the numbers in the option `value`; raise StudyError above its limit."""
    if isinstance(value, dict):
        for name, item in value.items():
            _check_option_size(f"{key}.{name}", item)
    if isinstance(value, list):
        total = sum(_check_option_size(key, item) for item in value)
    else:
        total = abs(value) if isinstance(value, int | float) else 0
    limit = _MAX_LAYER_COUNT if _LAYER_COUNT_KEY.search(key) else _MAX_OPTION_VALUE
    if total > limit:
        raise StudyError(f"{key} amounts to {total:,}, which exceeds the limit of {limit:,}")
    return total


def _count_parameters(encoder: EncoderConfig) -> int:
    """Build `encoder` on the meta device, which allocates no tensors, and count its parameters."""
    try:
        with torch.device("meta"):
            if hub.is_transformers_format(encoder):
                model_class, config = load_transformers_architecture(encoder)
                network = model_class(config)
            else:  # an overlay selects the config file beside local weights
                network = create_timm_model(encoder, pretrained_cfg_overlay={})
    except StudyError:
        raise
    except Exception as error:
        raise StudyError(f"cannot build {encoder.name} with encoder.options: {error}") from error
    return sum(parameter.numel() for parameter in network.parameters())
