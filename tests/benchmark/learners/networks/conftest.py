import pytest
import torch
from files import write_dataset
from studies import make_settings

from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.settings import resolve


@pytest.fixture
def create_segmenter(tmp_path):
    """Return a factory of an experiment context and its untrained U-Net++ in eval mode."""

    def create_context_and_model(device="cpu", precision="fp32", **training):
        settings = make_settings(
            "folder",
            data=write_dataset(tmp_path),
            learner="unetpp",
            training=training,
            runtime={"device": device, "precision": precision, "threads": 1},
        )
        context = ExperimentContext(resolve(**settings))
        torch.manual_seed(0)
        return context, context.learner.build(context.inputs, 3).eval()

    return create_context_and_model
