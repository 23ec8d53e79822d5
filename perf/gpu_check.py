"""Checks a GPU against the CPU on generated data, times it, and writes one report.

Usage: gpu_check.py [--set runtime.device=cpu] [--out REPORT.md]. On a CPU, inputs are minimal.
"""

import argparse
import os
import platform
import signal
import sys
import time
import traceback
from functools import partial
from importlib.metadata import version
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
import pandas as pd
import tifffile
from gpu_setup import Setup
from gpu_timing import time_encoding, time_scoring, time_training

from pathal.benchmark.learners.device import configure_runtime, describe_hardware
from pathal.benchmark.learners.encoders.features import FeatureExtractor
from pathal.benchmark.learners.networks import checkpoint
from pathal.benchmark.learners.uncertainty import compute_uncertainty
from pathal.benchmark.pretraining.train import PretrainingOptions, pretrain_encoder
from pathal.benchmark.run import run_study
from pathal.benchmark.settings import resolve
from pathal.cli.main import app
from pathal.common.errors import PathalError
from pathal.common.study_format import flatten_config

ROOT = Path(__file__).resolve().parents[1]
CPU, FP32 = {"device": "cpu", "precision": "fp32"}, {"precision": "fp32"}
NO_DROPOUT = {"dropout": 0, "learning_rate": 1e-4}  # each device has its own random generator


def compute_relative_error(actual, expected):
    return float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))


def compare_training(setup, learner, **training):
    """Return the relative error against the CPU of the logit change after four training steps."""
    if not learner.endswith(":Colours"):
        training |= {"size": min(setup.tile_size, 128), "batch_size": 8}

    def compute_logit_change(runtime):
        context, model, training_set = setup.create_training(
            learner, training=training | {"steps": 4}, runtime=runtime
        )
        tiles = training_set.labels.tiles[:8]
        [(_, before)] = model.predict_logits(tiles[: model.batch_size])
        assert before.device.type == context.config.runtime.device
        context.learner.fit(model, training_set)
        [(_, after)] = model.predict_logits(tiles[: model.batch_size])
        return (after - before).cpu()

    return compute_relative_error(compute_logit_change(FP32), compute_logit_change(CPU))


def compare_scores(setup):
    """Return the largest relative error against the CPU of U-Net++ entropy, BALD and embeddings."""

    def compute_scores(runtime):
        training = {"size": min(setup.tile_size, 128)}
        _, model, _ = setup.create_training("unetpp", training=training, runtime=runtime)
        tiles = np.arange(8)
        for layer in model.modules():
            layer.momentum = 1  # one pass then sets the statistics of each batch norm
        list(model.predict_logits(tiles))
        uncertainty = compute_uncertainty(model.eval(), tiles, 4, 0)
        return uncertainty.entropy, uncertainty.bald, model.compute_embeddings(tiles)

    return max(map(compute_relative_error, compute_scores(FP32), compute_scores(CPU), strict=True))


def compare_features(setup, runtime):
    """Return the largest relative error against the CPU of the encoder's outputs on `runtime`."""

    def compute_features(runtime):
        context, _, _ = setup.create_training("unetpp", runtime=runtime)
        config, size = context.config, setup.encoder["size"]
        extractor = FeatureExtractor(config.encoder, config.runtime, size)
        return [x.cpu() for x in extractor(context.inputs.images.load(np.arange(4), size))]

    actual, expected = compute_features(runtime), compute_features(CPU)
    return max(map(compute_relative_error, actual, expected, strict=True))


def compare_pretraining(setup):
    """Return the relative error against the CPU of the DINO losses over half an epoch."""

    def compute_losses(name, runtime):
        encoder = {"size": min(setup.tile_size, 96)}
        config = resolve(**setup.create_settings("unetpp", runtime=runtime, encoder=encoder))
        path = setup.directory / f"pretrain/{name}.safetensors"
        pretrain_encoder(config, PretrainingOptions(0.5, 4, 0.01, from_scratch=False), path)
        return pd.read_csv(path.with_suffix(".loss.csv")).loss.to_numpy()

    return compute_relative_error(compute_losses("device", FP32), compute_losses("cpu", CPU))


def compare_predictions(setup):
    """Train on the device, and compare the masks that `predict` writes with the CPU's in fp32.

    Returns:
        The differing pixels, as a fraction of those outside the most frequent class.
    """

    def run_command(*arguments, **settings):
        options = [f"--set={key}={value}" for key, value in flatten_config(settings).items()]
        app([*map(str, arguments), *options], standalone_mode=False)

    def predict_mask(name, runtime):
        output_directory, image_path = setup.directory / name, setup.directory / "data/0.jpg"
        run_command("predict", model_path, image_path, "--out", output_directory, runtime=runtime)
        return tifffile.imread(output_directory / "0.predicted.tif")

    model_path = setup.directory / "model.safetensors"
    training = {"steps": 20 if setup.is_tiny else 200, "size": min(setup.tile_size, 256)}
    settings = setup.create_settings("unetpp", training=training)
    runtime = settings["runtime"]
    arguments = "train", settings["data"], "--out", model_path, "--learner", "unetpp"
    run_command(*arguments, training=settings["training"], runtime=runtime)
    actual, expected = predict_mask("device", runtime), predict_mask("cpu", CPU)
    return (actual != expected).sum() / (expected.size - np.bincount(expected.ravel()).max())


def compare_study(setup, name, **overrides):
    """Run or resume the study `name`, and count its tables that differ from the reference run."""

    def read_tables(name, **overrides):
        run_study(_resolve_study(setup, **overrides), setup.directory / name, report=False)
        paths = [setup.directory / name / table for table in ("results.csv", "selections.csv")]
        return [path.read_bytes() for path in paths]

    tables = zip(read_tables(name, **overrides), read_tables("study"), strict=True)
    return sum(actual != expected for actual, expected in tables)


def compare_killed_study(setup):
    """Kill a study in round 2, resume it, and count the tables that differ from the reference."""
    process = get_context("spawn").Process(target=_run_study_until_killed, args=[setup])
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL
    assert list(setup.directory.glob("killed/models/**/*round-2*/*.checkpoint"))
    return compare_study(setup, "killed")


def _resolve_study(setup, **overrides):
    settings = {
        "strategies": "random,shal",
        "seeds": 1,
        "workers": 1,
        "ceiling": False,
        "budget": {"initial": 2, "step": 2, "rounds": 2},
        "training": {"steps": 6, "checkpoints": 2, "size": min(setup.tile_size, 256)},
    }
    return resolve(**setup.create_settings("unetpp", **settings | overrides))


def _run_study_until_killed(setup):
    saved_steps = iter(range(6 + 2))

    def is_checkpoint_due(_):
        if next(saved_steps, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)
        return True

    with patch.object(checkpoint.CheckpointTimer, "is_due", is_checkpoint_due):
        run_study(_resolve_study(setup), setup.directory / "killed", report=False)


# Description -> (a function of the setup that returns an error, the largest error that passes).
CHECKS = {
    "U-Net++ training, fp32": (partial(compare_training, learner="unetpp", **NO_DROPOUT), 0.1),
    "ResNet training, fp32": (
        partial(compare_training, learner="resnet18", learning_rate=1e-3),
        0.1,
    ),
    "A user's module, fp32": (
        partial(compare_training, learner=f"{ROOT}/examples/network.py:create_unet", **NO_DROPOUT),
        0.1,
    ),
    "A user's learner": (
        partial(compare_training, learner=f"{ROOT}/examples/learner.py:Colours"),
        1e-3,
    ),
    "U-Net++ scores, fp32": (compare_scores, 1e-3),
    "Encoder, fp32": (partial(compare_features, runtime=FP32), 1e-4),
    "Encoder": (partial(compare_features, runtime={}), 0.03),
    "`pretrain`, fp32": (compare_pretraining, 1e-3),
    "`train` and `predict`": (compare_predictions, 0.03),
    "Tables from two workers": (partial(compare_study, name="workers", workers=2), 0),
    "Tables after a kill": (compare_killed_study, 0),
}
TIMINGS = {
    "U-Net++, a step": partial(time_training, learner="unetpp"),
    "ResNet-18, a step": partial(time_training, learner="resnet18"),
    "SHAL's scores, a tile": time_scoring,
    "ViT-S features, a tile": time_encoding,
}


def run_check(setup, description):
    """Run the check `description`; return whether it passed without error, and its report row."""
    measure_error, limit = CHECKS[description]
    try:
        error = measure_error(setup)
    except Exception:
        traceback.print_exc()
        error = np.nan
    has_passed = error <= limit
    verdict = "passed" if has_passed else "FAILED"
    return has_passed, f"| {description} | {error:.2g} | {limit:g} | {verdict} |"


def generate_report(setup):
    """Yield the lines of a Markdown report, as each is measured."""
    start_time = time.monotonic()
    versions = [f"{name} {version(name)}" for name in ("torch", "timm")]
    environment = [
        *describe_hardware(setup.runtime).values(),
        f"Python {platform.python_version()}",
    ]
    yield from ("# GPU check", "", ", ".join([*environment, *versions, str(setup.runtime)]))
    yield from ("", "| Check | Error | Limit | Result |", "|---|---|---|---|")
    yield from (run_check(setup, description)[1] for description in CHECKS)
    yield from ("", "| Work | pathal | Plain loop | Ratio |", "|---|---|---|---|")
    for description, measure_times in TIMINGS.items():
        seconds, plain_seconds = measure_times(setup)
        cells = f"{seconds * 1e3:.3g} ms | {plain_seconds * 1e3:.3g} ms"
        yield f"| {description} | {cells} | {plain_seconds / seconds:.2f}× |"
    yield from ("", f"The check took {time.monotonic() - start_time:.0f} s.")


def main(arguments=None):
    """Write the report, and return 1 if a check failed."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--set", action="append", default=[], metavar="runtime.KEY=VALUE")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-check.md")
    options = parser.parse_args(arguments)
    settings = dict(text.removeprefix("runtime.").split("=") for text in options.set)
    runtime = resolve(learner="unetpp", runtime={"device": "cuda"} | settings).runtime
    configure_runtime(runtime)
    options.out.parent.mkdir(parents=True, exist_ok=True)
    with (
        TemporaryDirectory(prefix="pathal-gpu-check") as directory,
        patch.dict(os.environ, PATHAL_CACHE=f"{directory}/cache"),
        options.out.open("w", encoding="utf-8") as report,
    ):
        setup = Setup(Path(directory), runtime)
        setup.write_inputs()
        for line in generate_report(setup):
            print(line, flush=True)
            print(line, file=report, flush=True)
    print(f"The report is in {options.out}.")
    return int("FAILED" in options.out.read_text(encoding="utf-8"))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except PathalError as error:
        sys.exit(f"error: {error}")
