"""Tests of learners that are specified by a function which builds a segmentation module."""

import numpy as np
import pytest
import torch
from files import write_dataset
from studies import make_settings, read_study_csv, run_small_study
from tiny_encoders import RUNTIME

from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.learners.uncertainty import create_dropout_masks
from pathal.benchmark.settings import resolve
from pathal.cli.main import app
from pathal.common.errors import StudyError

SOURCE = """
from torch import nn

def create_plain(n):
    return nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, n, 1), nn.Conv2d(n, n, 1))
def create_strided(n):
    return nn.Conv2d(3, n, 2, 2)
def create_identity(n):
    return nn.Identity()
def create_nothing(n):
    pass
def create_without_argument():
    pass
"""


@pytest.fixture
def get_settings(tmp_path):
    (tmp_path / "my.py").write_text(SOURCE)
    settings = {"data": write_dataset(tmp_path / "data"), "runtime": RUNTIME.model_dump()}
    return lambda name: settings | {"learner": f"{tmp_path}/my.py:{name}"}


def build_model(settings):
    context = ExperimentContext(resolve(**make_settings("folder", **settings)))
    return context.learner.build(context.inputs, 3)


def test_module_learner_learns_with_dropout_and_gradient_strategies(get_settings, tmp_path):
    directory = run_small_study(
        tmp_path / "study",
        "folder",
        **get_settings("create_plain"),
        strategies=["shal", "coreset", "badge"],
        training={"learning_rate": 0.05, "checkpoints": 1, "size": 32},
        budget={"rounds": 2},
        seeds=1,
        ceiling=False,
    )
    rows = read_study_csv(directory).query(
        "round == 2 and cohort == 'test' and `class` == 'all' and metric == 'dice'"
    )
    assert list(rows.learner) == ["create_plain"] * 3 and rows.value.min() > 0.8


@torch.no_grad()
def test_module_dropout_and_embedding_use_input_of_class_projection(get_settings):
    model = build_model(get_settings("create_plain"))
    batch = model.load(np.arange(2))
    features = model.net[:2](model.normalize_images(batch))
    masks = create_dropout_masks(5, 8, 0.2, 7)[..., None, None]
    expected = torch.stack([model.net[2:](features * mask) for mask in masks], 1).flatten(3)
    torch.testing.assert_close(torch.cat(list(model.sample(batch, 5, 7)), 3), expected)
    torch.testing.assert_close(model.embed(batch), features.mean((2, 3)))
    torch.testing.assert_close(model(batch), model.net[2:](features))
    assert not torch.allclose(model.train()(batch.repeat(9, 1, 1, 1))[::2], model.eval()(batch)[0])


def test_module_model_predicts_only_with_its_source_file(get_settings, tmp_path):
    settings, model_path = get_settings("create_plain"), tmp_path / "model.safetensors"
    train = ["train", settings["data"], "--out", model_path, "--set=training.steps=2"]
    predict = ["predict", model_path, tmp_path / "data/images/p00-0.png", "--out", tmp_path / "out"]

    def run_command(*arguments):
        app([*map(str, arguments), "--learner", settings["learner"]], standalone_mode=False)

    run_command(*train)
    run_command(*predict)
    assert (tmp_path / "out/p00-0.predicted.tif").is_file()
    (tmp_path / "my.py").write_text(SOURCE.replace("ReLU", "Tanh"))
    with pytest.raises(StudyError, match="source file has changed"):
        run_command(*predict)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("create_strided", r"returns \(1, 3, 32, 32\), not logits of shape \(1, 3, 64, 64\)"),
        ("create_identity", "calls no Conv2d"),
        ("create_nothing", "returns NoneType, not a torch.nn.Module"),
        ("create_without_argument", "takes 0 positional arguments"),
    ],
)
def test_module_learner_reports_name_of_invalid_function(get_settings, name, message):
    with pytest.raises(StudyError, match=rf"{name}\(3\) failed: .*{message}"):
        build_model(get_settings(name))
