"""Tests of `make gpu-check`, on the CPU with its smallest inputs."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from tiny_encoders import RUNTIME

from pathal.benchmark.learners.networks import base


@pytest.fixture
def gpu_check(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "perf")
    return importlib.import_module("gpu_check")


def run_on_cpu(gpu_check, report_path):
    settings = [f"--set=runtime.{key}={value}" for key, value in RUNTIME]
    return gpu_check.main([*settings, f"--out={report_path}"]), report_path.read_text()


def test_gpu_check_passes_every_check_on_cpu(gpu_check, tmp_path):
    exit_code, report = run_on_cpu(gpu_check, tmp_path / "report.md")
    assert exit_code == 0, report
    assert report.count("passed") == len(gpu_check.CHECKS)
    assert report.count("×") == len(gpu_check.TIMINGS)


def test_gpu_check_fails_if_augmentation_is_not_seeded(gpu_check, tmp_path, monkeypatch):
    augment, shared_rng = base.apply_stain_augmentation, np.random.default_rng(100)
    monkeypatch.setattr(base, "apply_stain_augmentation", lambda x, _: augment(x, shared_rng))
    name = "ResNet training, fp32"
    monkeypatch.setattr(gpu_check, "CHECKS", {name: gpu_check.CHECKS[name]})
    monkeypatch.setattr(gpu_check, "TIMINGS", {})
    exit_code, report = run_on_cpu(gpu_check, tmp_path / "report.md")
    assert exit_code == 1 and "FAILED" in report and "nan" not in report
