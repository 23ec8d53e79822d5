"""Tests of DINO pretraining, on the CPU and on a GPU if one is available."""

import pytest
import torch
from safetensors.torch import load_file
from studies import make_settings, read_study_csv, run_small_study
from tiny_encoders import DEVICES

from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.learners.networks import checkpoint
from pathal.benchmark.pretraining.train import PretrainingOptions, pretrain_encoder
from pathal.benchmark.settings import resolve
from pathal.common.errors import PathalError, StudyError


@pytest.mark.parametrize("device", DEVICES)
def test_pretrain_encoder_reads_only_the_pool_resumes_exactly_and_writes_usable_weights(
    tmp_path, monkeypatch, device
):
    from pathal.benchmark.pretraining.dino import Dino, MultiCropDataset

    encoder = {"name": "vit_tiny_patch16_224", "size": 32, "options": {"depth": 4}}
    config = resolve(**make_settings("openset", encoder=encoder, runtime={"device": device}))
    options = PretrainingOptions(epochs=0.25, batch_size=8, learning_rate=0.01, from_scratch=True)
    loaded_tiles, load_views = set(), MultiCropDataset.__getitem__

    def record_tile(self, index):
        loaded_tiles.add(index[0])
        return load_views(self, index)

    monkeypatch.setattr(MultiCropDataset, "__getitem__", record_tile)
    reference_path = tmp_path / "reference.safetensors"
    assert "k-NN accuracy" in pretrain_encoder(config, options, reference_path)
    assert loaded_tiles <= {*ExperimentContext(config).inputs.pool.tolist()}
    assert loaded_tiles or device == "cuda"  # on a GPU, worker processes load the tiles

    steps, run_step = [], Dino.run_step

    def interrupt_third_step(self, views, step, *arguments):
        steps.append(step)
        if len(steps) == 3:
            raise KeyboardInterrupt
        return run_step(self, views, step, *arguments)

    monkeypatch.setattr(Dino, "run_step", interrupt_third_step)
    monkeypatch.setattr(checkpoint, "CHECKPOINT_INTERVAL_SECONDS", 0)
    resumed_path = tmp_path / "resumed.safetensors"
    with pytest.raises(KeyboardInterrupt):
        pretrain_encoder(config, options, resumed_path)
    pretrain_encoder(config, options, resumed_path)
    assert steps == [0, 1, 2, 2, 3]
    torch.testing.assert_close(load_file(resumed_path), load_file(reference_path), rtol=0, atol=0)

    with pytest.raises(StudyError, match="other data or settings"):
        pretrain_encoder(config, PretrainingOptions(1, 8, 0.01, True), reference_path)
    encoder |= {"weights": reference_path}
    assert len(
        read_study_csv(run_small_study(tmp_path / "study", "openset", encoder=encoder, seeds=1))
    )


@pytest.mark.parametrize("filename", ["dino.safetensors", "dino.loss.csv", "dino.checkpoint"])
def test_pretrain_encoder_does_not_overwrite_user_files(tmp_path, filename):
    (tmp_path / filename).write_text("user content")
    config = resolve(**make_settings("openset"))
    options = PretrainingOptions(epochs=0.01, batch_size=2, learning_rate=0.01, from_scratch=True)
    with pytest.raises(PathalError, match=filename):
        pretrain_encoder(config, options, tmp_path / "dino.safetensors")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user content"]
