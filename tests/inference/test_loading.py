"""Tests of the settings that a predictor reads from a model file."""

from pathlib import Path

import pytest

from pathal.inference.loading import _build_config
from pathal.inference.model_file import read_model

FORMAT_1_PATH = Path(__file__).parents[1] / "stored/model-1/model.safetensors"


@pytest.mark.parametrize(("stored", "expected"), [({}, False), ({"fast": True}, True)])
def test_build_config_disables_fast_encoder_unless_stored_in_model_file(stored, expected):
    metadata = read_model(FORMAT_1_PATH).metadata
    encoder = metadata.encoder | {"name": "vit_small_patch16_224.dino", "options": {}} | stored
    config = _build_config(metadata.model_copy(update={"encoder": encoder}), {})
    assert config.encoder.is_fast == expected
