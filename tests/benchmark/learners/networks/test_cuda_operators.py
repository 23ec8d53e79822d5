"""Checks on the CPU that training uses only operators with deterministic CUDA kernels."""

import re

import numpy as np
import pytest
import torch
from files import write_dataset
from segmentation_models_pytorch import MODEL_ARCHITECTURES_MAPPING
from studies import make_settings
from tiny_encoders import RUNTIME, TINY_VIT_OPTIONS, create_tiny_encoder
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.learners.networks.layers import DeterministicResizing
from pathal.benchmark.learners.uncertainty import compute_uncertainty
from pathal.benchmark.pretraining.train import PretrainingOptions, pretrain_encoder
from pathal.benchmark.settings import resolve
from pathal.common.errors import StudyError

# The operators that the documentation of torch.use_deterministic_algorithms lists. Plain bilinear
# resizing is omitted because torch replaces it, which the last test verifies.
NONDETERMINISTIC_OPERATORS = re.compile(
    r"_?(adaptive_(avg|max)_pool.d|avg_pool3d|fractional_max_pool.d|reflection_pad.d"
    r"|grid_sampler_.d|ctc_loss|embedding_bag(_dense)?"
    r"|upsample_(linear1d|bicubic2d|trilinear3d|\w+_aa))_backward"
    r"|max_unpool.d|nll_loss2d_forward|put_?|histc|bincount|median|scatter_reduce"
)


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))

    def list_nondeterministic_operators(self):
        assert any(name.endswith("_backward") for name in self.names)
        return sorted(filter(NONDETERMINISTIC_OPERATORS.fullmatch, self.names))


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"))


def create_context(task, training, **overrides):
    training = {"steps": 1, "batch_size": 2, "pretrained": False} | training
    settings = make_settings(task, training=training, runtime=RUNTIME.model_dump(), **overrides)
    return ExperimentContext(resolve(**settings))


def train_deterministically(context):
    """Train for one step, and assert that no nondeterministic operator ran."""
    seed_context = context.get_seed_context(0)
    labels = context.data.oracle.get_training_labels(seed_context.split.pool[:12])
    with OperatorRecorder() as recorder:
        model = seed_context.trainer.fit(labels, 1)
    assert recorder.list_nondeterministic_operators() == []
    return model


@pytest.mark.parametrize("architecture", MODEL_ARCHITECTURES_MAPPING)
def test_smp_architecture_trains_deterministically_and_scores_tiles(data_directory, architecture):
    training = {"architecture": architecture}
    if architecture != "unetplusplus":
        training["encoder"] = "test_resnet"
    context = create_context("folder", training, learner="unetpp", data=data_directory)
    model = train_deterministically(context)
    assert (compute_uncertainty(model, np.arange(1), 2, 0).entropy > 0).all()
    assert np.isfinite(model.compute_embeddings(np.arange(1))).all()


def test_dpt_loads_vit_weights_at_another_size(data_directory, tmp_path):
    training = {
        "architecture": "dpt",
        "encoder": "test_vit",
        "weights": create_tiny_encoder(tmp_path, "test_vit", {})["weights"],
        "pretrained": True,
        "dropout_before": "decoder",
    }
    context = create_context("folder", training, learner="unetpp", data=data_directory)
    assert (
        compute_uncertainty(train_deterministically(context), np.arange(1), 2, 0).bald > 0
    ).all()


def test_unetplusplus_rejects_vit_encoder(data_directory):
    training = {"encoder": "test_vit"}
    context = create_context("folder", training, learner="unetpp", data=data_directory)
    with pytest.raises(StudyError, match="unetplusplus cannot be built on test_vit"):
        context.learner.build(context.inputs, 3)


def test_resnet_trains_deterministically():
    train_deterministically(create_context("openset", {}, learner="resnet18"))


def test_default_vit_pretrains_deterministically(tmp_path):
    encoder = {"size": 64, "options": TINY_VIT_OPTIONS}
    config = resolve(**make_settings("openset", encoder=encoder, runtime=RUNTIME.model_dump()))
    options = PretrainingOptions(0.001, 2, 0.01, from_scratch=True)
    with OperatorRecorder() as recorder:
        pretrain_encoder(config, options, tmp_path / "w.safetensors")
    assert "_upsample_bicubic2d_aa" in recorder.names
    assert recorder.list_nondeterministic_operators() == []


@pytest.mark.parametrize(
    "resize",
    [
        lambda x: functional.adaptive_avg_pool2d(x, (3, 6)),
        lambda x: functional.interpolate(x, (4, 3), mode="bicubic", antialias=True),
        lambda x: functional.interpolate(x, scale_factor=2, mode="bicubic", align_corners=True),
        lambda x: functional.interpolate(x, 2, mode="area"),
    ],
)
def test_deterministic_resizing_matches_values_and_gradients_of_replaced_operator(resize):
    maps = torch.randn(2, 3, 7, 5, generator=torch.Generator().manual_seed(100)).requires_grad_()

    def compute_value_and_gradient():
        resized = resize(maps)
        return resized, torch.autograd.grad(resized.sin().sum(), maps)

    with OperatorRecorder() as reference_recorder:
        expected = compute_value_and_gradient()
    with OperatorRecorder() as recorder, DeterministicResizing():
        torch.testing.assert_close(compute_value_and_gradient(), expected)
    assert reference_recorder.list_nondeterministic_operators()
    assert not any(map(NONDETERMINISTIC_OPERATORS.fullmatch, recorder.names))


def test_torch_replaces_bilinear_resizing_on_non_cpu_devices(monkeypatch):
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    maps = torch.zeros(1, 1, 4, 4, device="meta", requires_grad=True)
    with OperatorRecorder() as recorder:
        functional.interpolate(maps, 8, mode="bilinear").sum().backward()
    assert recorder.names and not [name for name in recorder.names if "upsample" in name]
