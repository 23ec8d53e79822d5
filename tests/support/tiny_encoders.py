"""Small encoders with random weights, and the runtimes that tests run them on."""

import pytest
import timm
import torch
from safetensors.torch import save_file

from pathal.benchmark.learners.config import Runtime

RUNTIME = Runtime(device="cpu", precision="fp32", threads=1)
TINY_VIT_OPTIONS = {"depth": 4, "embed_dim": 24, "num_heads": 2}
REQUIRES_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
DEVICES = ["cpu", pytest.param("cuda", marks=REQUIRES_GPU)]


def create_tiny_encoder(directory, name="vit_small_patch16_224", options=TINY_VIT_OPTIONS):
    """Save random weights in `directory`, and return the `[encoder]` settings that load them."""
    torch.manual_seed(100)
    model = timm.create_model(name, num_classes=0, **options)
    save_file(model.state_dict(), weights_path := directory / f"{name}.safetensors")
    return {"name": name, "options": options, "weights": weights_path}
