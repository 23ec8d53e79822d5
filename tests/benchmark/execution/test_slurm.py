"""Tests of the submitted job script and environment, with shell scripts as SLURM's commands."""

import os

import pytest

from pathal.benchmark.execution import slurm
from pathal.benchmark.settings import resolve
from pathal.common.errors import StudyError

FAKE_COMMANDS = {
    "srun": "",
    "sbatch": 'cp "$1" script; env >environment; echo Submitted batch job 7 on cluster far',
    # The job is listed twice, and only on its own cluster.
    "squeue": 'echo >>queries; case "$*" in *--clusters=far*) [ $(wc -l <queries) -le 2 ] && echo 7;; esac; true',
}


@pytest.fixture
def submit_jobs(tmp_path, monkeypatch):
    for name, text in FAKE_COMMANDS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(slurm, "_POLL_INTERVAL_SECONDS", 0)

    def submit_and_read_script(**settings):
        config = resolve(slurm={"enabled": True} | settings, runtime={"threads": 3})
        assert slurm.submit_and_wait(config, [os.getpid] * 2, lambda _: None) == {}
        return (tmp_path / "script").read_text()

    return submit_and_read_script


@pytest.mark.parametrize(
    ("settings", "present", "absent"),
    [
        ({}, ["--mem=16G\n", "--cpus-per-task=3\n", "--cpus-per-task=3 "], ["--gpus", "False"]),
        ({"extra": {"exclusive": True, "contiguous": False}}, ["--exclusive\n"], ["--contig"]),
        ({"extra": {"nice": 1, "exclusive": "user"}}, ["--nice=1\n", "--exclusive=user"], []),
        ({"memory_gb": 0}, [], ["--mem"]),
        ({"extra": {"mem": False, "wckey": False}}, [], ["--mem", "--wckey"]),
        ({"extra": {"mem_per_cpu": "2G"}}, ["--mem-per-cpu=2G"], ["--mem="]),
        ({"extra": {"cpus-per-task": 8}}, ["--cpus-per-task=8 "], ["--cpus-per-task=3"]),
        ({"gpus": 1, "extra": {"cpus-per-gpu": 8}}, ["--gpus-per-node=1"], ["--cpus-per-task"]),
        ({"extra": {"comment": "a b; $HOME"}}, ["--comment='a b; $HOME'\n"], []),
    ],
)
def test_job_script_has_requested_options(submit_jobs, settings, present, absent):
    script = submit_jobs(**settings)
    assert [text for text in present + absent if text in script] == present


@pytest.mark.parametrize("name", ["array", "wrap", "p", "a b"])
def test_submit_rejects_reserved_or_invalid_option(submit_jobs, name):
    with pytest.raises(StudyError, match=name):
        submit_jobs(extra={name: "1"})


@pytest.mark.parametrize(
    ("extra", "device"),
    [
        ({"gres": "gpu:a100:1"}, "cuda"),
        ({"gres": "tmp:10G,gpu"}, "cuda"),
        ({"gres": "shard:2"}, "cuda"),
        ({"gpus": 1}, "cuda"),
        ({"gpus_per_task": "a100:1"}, "cuda"),
        ({"tres-per-task": "cpu=2,gres/gpu=1"}, "cuda"),
        ({}, "cpu"),
        ({"gres": "tmp:10G", "gres-flags": "enforce-binding"}, "cpu"),
        ({"gres": "gpu:0", "gpus": False, "gpus-per-node": 0}, "cpu"),
        ({"gres": "gpumem:10g", "comment": "gpu"}, "cpu"),
    ],
)
def test_resolve_selects_cuda_if_gpu_is_reserved(extra, device):
    assert resolve(slurm={"enabled": True, "extra": extra}).runtime.device == device


def test_submit_waits_for_jobs_on_other_cluster(submit_jobs, tmp_path):
    assert "--clusters=far" in submit_jobs(extra={"clusters": "far"})
    assert (tmp_path / "queries").read_text() == "\n" * 3


def test_submit_unsets_allocation_variables_of_parent_job(submit_jobs, tmp_path, monkeypatch):
    job_variables = [
        "SLURM_JOB_ID",
        "SLURM_MEM_PER_CPU",
        "SRUN_CPUS_PER_TASK",
        "CUDA_VISIBLE_DEVICES",
    ]
    user_variables = ["SLURM_CONF", "SBATCH_ACCOUNT"]
    for name in job_variables + user_variables:
        monkeypatch.setenv(name, "1")
    submit_jobs()
    environment_lines = (tmp_path / "environment").read_text().splitlines()
    assert [
        name for name in job_variables + user_variables if f"{name}=1" in environment_lines
    ] == user_variables
    assert all(os.environ[name] == "1" for name in job_variables + user_variables)


@pytest.mark.parametrize(
    ("settings", "hidden", "inherited"),
    [
        ({}, "TIMELIMIT MEM_PER_CPU NO_REQUEUE ARRAY_INX SIGNAL OUTPUT WAIT", "PARTITION QOS GPUS"),
        ({"partition": "a", "account": "b"}, "PARTITION ACCOUNT MEM_PER_NODE", "QOS"),
        ({"memory_gb": 0, "gpus": 1}, "GPUS GPUS_PER_NODE", "MEM_PER_NODE MEM_PER_CPU"),
        (
            {"extra": {"qos": "a", "exclusive": False, "cluster": "far"}},
            "QOS EXCLUSIVE CLUSTERS",
            "",
        ),
    ],
)
def test_submit_unsets_sbatch_variables_that_override_settings(
    submit_jobs, tmp_path, monkeypatch, settings, hidden, inherited
):
    names = f"{hidden} {inherited}".split()
    for name in names:
        monkeypatch.setenv(f"SBATCH_{name}", "1")
    submit_jobs(**settings)
    lines = (tmp_path / "environment").read_text().splitlines()
    assert [name for name in names if f"SBATCH_{name}=1" in lines] == inherited.split()
    assert bool((tmp_path / "queries").read_text() == "\n" * 3) == ("CLUSTERS" in hidden)
