"""Tests that `predict` writes the same files in any process, and reports lost jobs' inputs."""

import numpy as np
import pytest
from files import write_dataset
from labs import CampaignDriver

from pathal.benchmark.execution import executor
from pathal.benchmark.execution.executor import group_items
from pathal.cli.campaign import predict, train
from pathal.common.errors import PathalError


@pytest.fixture(scope="module")
def predict_images(tmp_path_factory):
    directory = write_dataset(tmp_path_factory.mktemp("lab"), 3, annotated_patients=range(2))
    lab = CampaignDriver(directory, tmp_path_factory.getbasetemp())
    lab.run_suggest(1)
    train(directory, model := directory / "model.safetensors")
    overrides = [f"encoder.weights={lab.settings['encoder']['weights']}"]

    def predict_and_read_files(output_directory, **options):
        predict(model, [directory / "images"], output_directory, set_=overrides, **options)
        return {path.name: path.read_bytes() for path in output_directory.glob("[!.]*")}

    return predict_and_read_files


def test_predict_in_workers_matches_prediction_in_process(predict_images, tmp_path):
    expected = predict_images(tmp_path / "one", workers=1)
    assert len(expected) == 6 * 3 + 1
    assert predict_images(tmp_path / "two", workers=2) == expected


def test_predict_reports_and_resubmits_only_lost_slurm_task(predict_images, tmp_path, monkeypatch):
    job_counts = []

    def lose_second_task(config, jobs, on_progress):
        job_counts.append(len(jobs))
        return {index: job() for index, job in enumerate(jobs) if index != 1}

    monkeypatch.setattr(executor, "submit_and_wait", lose_second_task)
    with pytest.raises(PathalError, match=r"predict 1:\n.*p00-1\.png: its SLURM task was cancel"):
        predict_images(tmp_path / "slurm", slurm=True)
    for _ in range(2):
        assert predict_images(tmp_path / "slurm", slurm=True) == predict_images(tmp_path / "local")
    assert job_counts == [6, 1]


@pytest.mark.parametrize("item_count", [0, 1, 256, 257, 1000])
def test_group_items_partitions_items_evenly(item_count):
    groups = group_items(range(item_count))
    assert sorted(item for group in groups for item in group) == list(range(item_count))
    assert len(groups) == min(item_count, 256)
    assert not groups or np.ptp(list(map(len, groups))) <= 1
