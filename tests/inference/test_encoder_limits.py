"""Tests that a model file cannot make `predict` allocate an oversized encoder."""

import re
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
lazy import resource

import pytest

from pathal.common.errors import PathalError
from pathal.inference.loading import load_predictor
from pathal.inference.model_file import read_model, write_model

STORED_DIRECTORY = Path(__file__).parents[1] / "stored/model-1"
LOCAL_WEIGHTS = {"encoder": {"weights": STORED_DIRECTORY / "encoder.safetensors"}}


@contextmanager
def limit_memory_growth(megabytes):
    """Limit the memory of this process to its current size plus `megabytes`."""
    kilobytes = int(re.search(r"VmData:\s*(\d+)", Path("/proc/self/status").read_text())[1])
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, ((kilobytes << 10) + (megabytes << 20), limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, limits)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc and RLIMIT_DATA")
@pytest.mark.parametrize("overrides", [LOCAL_WEIGHTS, {}], ids=["local", "published"])
@pytest.mark.parametrize(
    "options",
    [
        {"depth": 10**6},
        {"layers": [99] * 3},
        {"depth": 8, "embed_dim": 6144},  # 14 GB
        {"img_size": 32_000},  # 6 GB
    ],
)
def test_load_predictor_rejects_oversized_encoder_under_memory_limit(tmp_path, options, overrides):
    model, path = read_model(STORED_DIRECTORY / "model.safetensors"), tmp_path / "m.safetensors"
    encoder = {"name": "vit_small_patch16_224", "options": options}
    metadata = model.metadata.model_copy(update={"encoder": encoder, "withheld": {}})
    write_model(path, replace(model, metadata=metadata))
    message = r"m\.safetensors: encoder\.options.* exceeds the limit"
    with limit_memory_growth(500), pytest.raises(PathalError, match=message):
        load_predictor(path, overrides)
