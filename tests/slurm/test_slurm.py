"""Tests on a real three-node SLURM cluster, which tests/slurm/loopback.sh starts."""

import os
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from files import save_image, write_dataset
from PIL import Image
from studies import (
    PATHAL_EXECUTABLE,
    read_table_bytes,
    run_pathal,
    run_small_study,
    write_config_file,
)
from tiny_encoders import create_tiny_encoder

from pathal.benchmark.study.directory import Study

pytestmark = pytest.mark.skipif(
    "PATHAL_TEST_SLURM" not in os.environ, reason="needs a SLURM: make slurm-test"
)
# This learner logs each step, and blocks in step 4 while the file `hold` exists.
WATCHED_LEARNER = """
import os, time
from pathlib import Path

from pathal.benchmark.learners.networks import checkpoint
from pathal.benchmark.learners.networks.segmentation import UnetPlusPlus

checkpoint.CHECKPOINT_INTERVAL_SECONDS = 0

class Watched(UnetPlusPlus):
    def get_lr_factor(self, progress):
        step, directory = round(progress * self.steps + 0.5), Path(os.environ["WATCHED_IN"])
        with (directory / "steps").open("a") as file:
            print(step, os.environ.get("SLURM_CPUS_PER_TASK"), file=file)
        while step == 4 and (directory / "hold").exists():
            time.sleep(0.05)
        return super().get_lr_factor(progress)
"""
# In a SLURM task, this learner logs its node and blocks while the file `hold` exists: in the
# second round of a run, or between encoding a slide and writing its files.
BLOCKING_LEARNER = """
import os, time
from itertools import count
from pathlib import Path

from pathal.benchmark.learners.probe.learner import Probe

fit_counter = count()

def block_task(is_due):
    directory = Path(os.environ["WATCHED_IN"])
    if is_due and (node := os.environ.get("SLURMD_NODENAME")):
        with (directory / "nodes").open("a") as file:
            print(node, file=file)
        while (directory / "hold").exists():
            time.sleep(0.05)

class Blocking(Probe):
    def build(self, inputs, classes):
        model = super().build(inputs, classes)
        if not len(inputs.pool):
            model.register_forward_hook(lambda *_: block_task(True))
        return model

    def fit(self, model, training):
        block_task(next(fit_counter) == 1)
        super().fit(model, training)
"""


def start_process(*command):
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def wait_until(is_ready, process):
    while not is_ready():
        assert process.poll() is None, process.communicate()
        time.sleep(0.05)


def query_queue(field):
    command = ["squeue", "--me", "--name=pathal", "--noheader", f"--format={field}"]
    return subprocess.check_output(command, text=True).split()


def send_timeout_signal(task):
    subprocess.run(["scancel", "--signal=USR2", task], check=True)


def run_with_node_failure(directory, *arguments):
    """Run pathal with `arguments`, kill node2 mid-task, then restart it and return stdout."""
    (nodes := directory / "nodes").write_text("")
    (directory / "hold").touch()
    options = ["--slurm", "--set", "slurm.extra.exclusive=true"]  # one task on each node
    process = start_process(PATHAL_EXECUTABLE, *arguments, *options)
    wait_until(lambda: len(set(nodes.read_text().split())) == 3, process)
    cluster_directory = Path(os.environ["SLURM_CONF"]).parent
    os.kill(int((cluster_directory / "node2.namespace").read_text()), signal.SIGKILL)
    (directory / "hold").unlink()
    stdout, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert "down" in subprocess.check_output(["sinfo", "-h", "-n", "node2", "-o", "%T"], text=True)
    subprocess.run(["setsid", "--fork", cluster_directory / "start-node", "node2"], check=True)
    return stdout


def read_visible_files(directory):
    return {path.name: path.read_bytes() for path in directory.glob("[!.]*")}


def test_study_and_prediction_match_local_bytes_after_node_failure(tmp_path, monkeypatch):
    (tmp_path / "blocking.py").write_text(BLOCKING_LEARNER)
    monkeypatch.setenv("WATCHED_IN", str(tmp_path))
    data, learner = write_dataset(tmp_path / "data"), f"{tmp_path}/blocking.py:Blocking"
    for path in data.glob("images/p0[012]-0.png"):  # only large files are tiled in a job array
        os.truncate(path, 16_000_000)
    encoder = create_tiny_encoder(tmp_path)
    encoder["weights"] = str(encoder["weights"])
    overrides = {"strategies": ["random"], "seeds": 3, "ceiling": False, "encoder": encoder}
    config = write_config_file(tmp_path, "lab", data=str(data), learner=learner, **overrides)
    study, local_study = tmp_path / "study", tmp_path / "local-study"

    monkeypatch.setenv("PATHAL_CACHE", str(tmp_path / "cluster-cache"))
    stdout = run_with_node_failure(tmp_path, "run", config, "--keep-models", "--out", study)
    assert stdout.count("Submitted 3 tasks") == 2  # the tiling and the runs
    image = np.tile(np.asarray(Image.open(data / "images/p11-1.png"))[:, :64], (4, 4, 1))
    for index in range(3):
        save_image(tmp_path / f"slides/{index}.png", np.roll(image, 9 * index, 0))
    model = study / "runs/random/seed-0.safetensors"
    predict_arguments = ["predict", model, tmp_path / "slides", "--learner", learner]
    predict_arguments += ["--set", f"encoder.weights={encoder['weights']}", "--out"]
    run_with_node_failure(tmp_path, *predict_arguments, tmp_path / "out")

    monkeypatch.setenv("PATHAL_CACHE", str(tmp_path / "local-cache"))
    run_pathal("run", config, "--out", local_study, check=True)
    run_pathal(*predict_arguments, tmp_path / "local", check=True)
    assert read_table_bytes(study) == read_table_bytes(local_study)
    assert len(expected := read_visible_files(tmp_path / "local")) == 10
    assert read_visible_files(tmp_path / "out") == expected


def test_slurm_run_matches_local_run_after_cancel_and_preemption(tmp_path):
    overrides = {
        "seeds": 1,
        "ceiling": False,
        "strategies": ["random", "shal"],
        "training": {"steps": 1000},
    }
    study_directory = tmp_path / "it's a study"
    command = [
        "run",
        write_config_file(tmp_path, "segmentation", **overrides),
        "--slurm",
        "--out",
        study_directory,
    ]
    process = start_process(PATHAL_EXECUTABLE, *command)
    wait_until(
        lambda: all(
            Study(study_directory).read_history(name, 0) for name in overrides["strategies"]
        ),
        process,
    )
    [array] = set(query_queue("%F"))
    subprocess.run(["scancel", f"{array}_0"], check=True)
    send_timeout_signal(f"{array}_1")
    assert not Study(study_directory).is_finished("shal", 0)

    assert "unfinished runs: random seed 0." in process.communicate()[1]
    assert Study(study_directory).is_finished("shal", 0)
    second_process = run_pathal(*command)
    assert "Submitted 1 tasks" in second_process.stdout and second_process.returncode == 0, (
        second_process.stderr
    )
    assert read_table_bytes(study_directory) == read_table_bytes(
        run_small_study(tmp_path / "local", **overrides)
    )


def test_slurm_task_resumes_training_from_checkpoint(tmp_path, monkeypatch):
    (tmp_path / "watched.py").write_text(WATCHED_LEARNER)
    (tmp_path / "hold").touch()
    monkeypatch.setenv("WATCHED_IN", str(tmp_path))
    overrides = {
        "data": str(write_dataset(tmp_path / "data")),
        "learner": f"{tmp_path}/watched.py:Watched",
        "training": {"encoder": "test_resnet", "pretrained": False, "steps": 6, "checkpoints": 2},
        "runtime": {"threads": 2},
        "budget": {"rounds": 1},
        "strategies": ["random"],
        "seeds": 1,
        "ceiling": False,
    }
    steps, study_directory = tmp_path / "steps", tmp_path / "study"
    outer_job = ["srun", "--job-name=outer", "--cpus-per-task=1", "--mem-per-cpu=4G"]
    command = [
        "run",
        write_config_file(tmp_path, "lab", **overrides),
        "--slurm",
        "--out",
        study_directory,
    ]
    process = start_process(*outer_job, PATHAL_EXECUTABLE, *command)
    wait_until(lambda: steps.exists() and "4 " in steps.read_text(), process)
    send_timeout_signal(*query_queue("%i"))
    wait_until(lambda: steps.read_text().count("\n") > 4, process)
    (tmp_path / "hold").unlink()

    stderr = process.communicate()[1]
    assert process.returncode == 0, stderr
    assert steps.read_text().splitlines() == [f"{step} 2" for step in (1, 2, 3, 4, 4, 5, 6)]
    local = run_small_study(tmp_path / "local", "lab", **overrides)
    assert read_table_bytes(study_directory) == read_table_bytes(local)
    [resumed], [uninterrupted] = (
        Study(directory).models_directory.glob("*/*weights.safetensors")
        for directory in (study_directory, local)
    )
    assert resumed.read_bytes() == uninterrupted.read_bytes()


def test_slurm_task_receives_extra_options_and_requires_reserved_gpu(tmp_path):
    extra = {"gres": "gpu:a100:1", "exclusive": True, "mem-per-cpu": "2G"}
    overrides = {"strategies": ["random"], "seeds": 1, "ceiling": False, "slurm": {"extra": extra}}
    config = write_config_file(tmp_path, "openset", **overrides)
    process = start_process(
        PATHAL_EXECUTABLE, "run", config, "--slurm", "--out", tmp_path / "study"
    )
    wait_until(lambda: query_queue("%i"), process)
    job = subprocess.check_output(["scontrol", "show", "job", *query_queue("%i")], text=True)
    assert all(text in job for text in ("gpu:a100:1", "OverSubscribe=NO", "MinMemoryCPU=2G")), job
    stdout, stderr = process.communicate()
    assert "to run on cuda" in stdout
    if not torch.cuda.device_count():  # otherwise the task may find a real GPU
        assert "random seed 0 stopped: runtime.device is cuda" in stderr
        assert "Traceback" not in stderr
