"""Tests of device selection, with torch's hardware queries mocked to return real GPUs' values."""

import os
import subprocess
import sys
import time
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from light_learner import Light

from pathal.benchmark.execution.executor import WorkerPool
from pathal.benchmark.execution.runs import get_worker_count
from pathal.benchmark.learners.config import Runtime
from pathal.benchmark.learners.contract import build_model
from pathal.benchmark.learners.device import configure_device, configure_runtime, list_visible_gpus
from pathal.benchmark.settings import resolve
from pathal.common.errors import StudyError

CAPABILITIES = {"V100": (7, 0), "T4": (7, 5), "L40": (8, 9), "H100": (9, 0)}


@pytest.fixture
def mock_gpus(monkeypatch):
    def install_mocks(*names, driver_works=True):
        mocks = {
            "device_count": lambda: len(names),
            "is_available": lambda: driver_works,
            "get_device_name": lambda index=0: names[index],
            "get_device_capability": lambda index=0: CAPABILITIES[names[index]],
            "get_arch_list": lambda: ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_120", "compute_120"],
            "is_bf16_supported": lambda including_emulation: CAPABILITIES[names[0]] >= (8, 0),
        }
        for name, function in mocks.items():
            monkeypatch.setattr(torch.cuda, name, function)

    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return install_mocks


@pytest.mark.parametrize(("gpu", "precision"), [("T4", "fp32"), ("L40", "bf16"), ("H100", "bf16")])
def test_resolve_runtime_selects_gpu_and_supported_precision(mock_gpus, gpu, precision):
    mock_gpus(gpu)
    assert resolve().runtime == Runtime(device="cuda", precision=precision, threads=1)


@pytest.mark.parametrize(
    ("gpus", "driver_works", "cause"),
    [(["H100", "V100"], True, r"no kernels for the V100 \(.* 7\.0\)"), (["T4"], False, "driver")],
)
def test_resolve_runtime_rejects_unusable_gpu_unless_cpu_is_requested(
    mock_gpus, gpus, driver_works, cause
):
    mock_gpus(*gpus, driver_works=driver_works)
    with pytest.raises(StudyError, match=f"{cause}.*docs/cluster.md.*runtime.device=cpu"):
        resolve()
    assert resolve(runtime={"device": "cpu"}).runtime.device == "cpu"


def test_configure_runtime_checks_the_gpu_of_a_slurm_node(mock_gpus):
    mock_gpus()
    runtime = resolve(slurm={"enabled": True, "gpus": 1}).runtime
    with pytest.raises(StudyError, match="no CUDA device"):
        configure_runtime(runtime)
    mock_gpus("T4")
    with pytest.raises(StudyError, match="T4 has no bf16"):
        configure_runtime(runtime)


def test_worker_count_for_networks_equals_visible_gpu_count(mock_gpus, monkeypatch):
    mock_gpus("T4", "T4", "T4")
    assert list_visible_gpus() == ["0", "1", "2"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,GPU-8932f937,2")
    assert list_visible_gpus() == ["5", "GPU-8932f937", "2"]
    assert get_worker_count(resolve(learner="unetpp"), needs_exclusive_device=True) == 3


def test_worker_pool_assigns_one_gpu_to_each_worker(tmp_path):
    def record_gpu(name):
        (tmp_path / name).write_text(f"{os.getpid()} {os.environ['CUDA_VISIBLE_DEVICES']}")
        time.sleep(0.1)

    pool = WorkerPool(2, ["5", "2"], {})
    try:
        pool.run_jobs([partial(record_gpu, name) for name in "abcde"], lambda _: None)
    finally:
        pool.shutdown(kill_workers=True)
    assignments = [path.read_text().split() for path in tmp_path.iterdir()]
    assert len(assignments) == 5 and sorted(dict(assignments).values()) == ["2", "5"]


def test_device_module_import_sets_cublas_and_telemetry_variables_before_loading_torch():
    names = ["CUBLAS_WORKSPACE_CONFIG", "HF_HUB_DISABLE_TELEMETRY", "MLFLOW_DISABLE_TELEMETRY"]
    code = (
        "import os, sys, pathal.benchmark.learners.device\n"
        f"print(*map(os.getenv, {names}), 'torch' in sys.modules)"
    )
    environment = {name: value for name, value in os.environ.items() if name not in names}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split() == [":4096:8", "1", "true", "False"]


@pytest.mark.parametrize(("precision", "allows_tf32"), [("fp32", False), ("bf16", True)])
def test_configure_device_disables_tf32_in_fp32(mock_gpus, monkeypatch, precision, allows_tf32):
    mock_gpus("H100")
    monkeypatch.setattr(torch, "use_deterministic_algorithms", lambda mode: None)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", True)
    configure_device(Runtime(device="cuda", precision=precision))
    assert torch.backends.cudnn.allow_tf32 == allows_tf32


def test_resolve_runtime_uses_apple_gpu_only_on_request(mock_gpus, monkeypatch):
    mock_gpus()
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    with pytest.raises(StudyError, match="no Apple GPU"):
        resolve(runtime={"device": "mps"})
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    assert resolve().runtime.device == "cpu"
    runtime = resolve(runtime={"device": "mps"}).runtime
    assert runtime == Runtime(device="mps", precision="fp32", threads=1)


@pytest.mark.parametrize(("runs_on_device", "expected"), [(False, "cpu"), (True, "meta")])
def test_build_model_moves_model_and_batches_only_on_request(monkeypatch, runs_on_device, expected):
    monkeypatch.setattr(Light, "runs_on_device", runs_on_device)
    images, runtime = np.zeros((2, 8, 8, 3), np.uint8), Runtime.model_construct(device="meta")
    model = build_model(Light(), SimpleNamespace(images=images, runtime=runtime), 3)
    assert model(model.load(np.arange(2))).device.type == expected
