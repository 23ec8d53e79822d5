"""Tests of training and resuming the networks, on the CPU and on a GPU if one is available."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from files import write_dataset
from studies import make_settings, read_study_csv, read_table_bytes, run_small_study
from tiny_encoders import DEVICES

from pathal.benchmark.engine import training
from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.engine.model_cache import ModelCache
from pathal.benchmark.learners.contract import TrainingSet
from pathal.benchmark.learners.device import configure_runtime
from pathal.benchmark.learners.networks import base, checkpoint
from pathal.benchmark.settings import resolve
from pathal.benchmark.study.directory import Study


def test_fit_restores_weights_with_best_validation_score(create_segmenter):
    context, model = create_segmenter(steps=3, checkpoints=3, batch_size=2)
    validated_weights, scores = [], iter([0.1, 0.9, 0.5])

    def validate_model(model):
        validated_weights.append(model.net.segmentation_head[0].weight.detach().clone())
        return next(scores)

    labels = context.data.oracle.get_training_labels(np.arange(4))
    context.learner.fit(
        model.train(), TrainingSet(labels, np.random.default_rng(0), validate_model)
    )
    final_weight = model.net.segmentation_head[0].weight
    assert torch.equal(final_weight, validated_weights[1])
    assert not torch.equal(final_weight, validated_weights[2])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("task", "learner", "strategy"),
    [("folder", "unetpp", "shal"), ("openset", "resnet18", "lfosa")],
)
def test_network_study_learns_and_resumes_to_identical_tables(
    tmp_path, device, task, learner, strategy
):
    settings = {
        "learner": learner,
        "strategies": [strategy],
        "seeds": 1,
        "ceiling": False,
        "runtime": {"device": device, "threads": 1},
    }
    if task == "folder":
        settings |= {
            "data": write_dataset(tmp_path / "data"),
            "budget": {"rounds": 2},
            "training": {"steps": 20, "batch_size": 4, "checkpoints": 1, "learning_rate": 0.003},
        }
    else:
        settings |= {
            "budget": {"initial": 60, "rounds": 2},
            "training": {"steps": 30, "batch_size": 12, "learning_rate": 0.02},
        }
    directory = run_small_study(tmp_path / "study", task, **settings)
    final_score = read_study_csv(directory).query(
        "round == 2 and cohort == 'test' and `class` == 'all' and metric in ('dice', 'accuracy')"
    )
    assert final_score.value.item() > 0.6
    expected, study = read_table_bytes(directory), Study(directory)
    [first_round, _] = study.read_history(strategy, 0)
    study.get_run_path(strategy, 0).unlink()
    study.append_round(strategy, 0, first_round)
    assert read_table_bytes(run_small_study(directory, task, **settings)) == expected


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("task", "learner"), [("folder", "unetpp"), ("openset", "resnet18")])
def test_interrupted_training_resumes_to_identical_weights(
    tmp_path, monkeypatch, device, task, learner
):
    """Check resumption after an interrupt in the second (6-step) fit of the baseline model."""
    backbone = {"encoder": "test_resnet", "pretrained": False}
    settings = make_settings(
        task,
        learner=learner,
        training=backbone | {"steps": 2, "batch_size": 2, "checkpoints": 3},
        runtime={"device": device, "threads": 1},
        data=write_dataset(tmp_path / "data") if task == "folder" else None,
    )
    context = ExperimentContext(resolve(**settings))
    configure_runtime(context.config.runtime)
    learner_class, progress_values = type(context.learner), []
    get_lr_factor = learner_class.get_lr_factor

    def validate_model(model):
        """Return a mock validation score that is highest (0.9) at step 4 of the second fit."""
        return {3.5 / 6: 0.9, 5.5 / 6: 0.7}.get(progress_values[-1], 0.5)

    def train_baseline(cache_name, interrupted_step=None):
        def record_step(self, progress):
            progress_values.append(progress)
            if len(progress_values) == interrupted_step:
                raise KeyboardInterrupt
            return get_lr_factor(self, progress)

        monkeypatch.setattr(learner_class, "get_lr_factor", record_step)
        seed_context = context.get_seed_context(0)
        trainer = replace(seed_context.trainer, validate=validate_model)
        lazy_model = replace(seed_context, trainer=trainer).create_fully_supervised_model(
            context.create_full_query_space(0), ModelCache(tmp_path / cache_name)
        )
        return [tensor.cpu().numpy().tobytes() for tensor in lazy_model.model.state_dict().values()]

    monkeypatch.setattr(training, "_FULLY_SUPERVISED_STEP_MULTIPLIERS", (3,))
    expected = train_baseline("uninterrupted")
    assert len(progress_values) == 8
    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0)
    for cache_name, interrupted_step in [("before best step", 5), ("after best step", 8)]:
        progress_values.clear()
        with pytest.raises(KeyboardInterrupt):
            train_baseline(cache_name, interrupted_step)
        assert len(list((tmp_path / cache_name).glob("*/*.checkpoint"))) == 2
        progress_values[:] = [0.75]  # the last step of the first training
        assert train_baseline(cache_name) == expected
        assert len(progress_values) - 1 == 8 - (interrupted_step - 1)
        assert not list((tmp_path / cache_name).glob("*/*.checkpoint"))


def test_fit_schedules_learning_rate_of_every_parameter_group(create_segmenter, monkeypatch):
    context, model = create_segmenter(encoder="test_resnet", pretrained=False, steps=2, size=32)
    parts, rates = {model.net.encoder: 0.01, model.net.decoder: 0.2}, []
    optimizer = torch.optim.SGD([{"params": x.parameters(), "lr": lr} for x, lr in parts.items()])
    optimizer.register_step_pre_hook(
        lambda *_: rates.append([float(group["lr"]) for group in optimizer.param_groups])
    )
    monkeypatch.setattr(type(context.learner), "create_optimizer", lambda *_: optimizer)
    labels = context.data.oracle.get_training_labels(np.arange(4))
    context.learner.fit(model.train(), TrainingSet(labels, np.random.default_rng(0), None))
    np.testing.assert_allclose(rates, np.outer([0.853553, 0.146447], [0.01, 0.2]), rtol=1e-5)


@pytest.mark.parametrize(("preset", "expected_count"), [("default", 2), ("shal-paper", 0)])
def test_fit_applies_stain_augmentation_except_in_paper_preset(
    tmp_path, monkeypatch, preset, expected_count
):
    calls = []
    monkeypatch.setattr(base, "apply_stain_augmentation", lambda x, _: calls.append(x) or x.float())
    training = {"encoder": "test_resnet", "pretrained": False, "steps": 2, "size": 32}
    settings = make_settings("folder", data=write_dataset(tmp_path), training=training)
    context = ExperimentContext(resolve(**settings, learner="unetpp", preset=preset))
    labels = context.data.oracle.get_training_labels(np.arange(4))
    replace(context.get_seed_context(0).trainer, validate=None).fit(labels, 1)
    assert len(calls) == expected_count
