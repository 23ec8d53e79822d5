"""Tests every Python name that the manual documents, as a user's program would call it."""

import shutil
import sys
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from torch import nn

from pathal import datasets, strategies
from pathal.benchmark.config.registry import get_registered_classes
from pathal.benchmark.learners.contract import Learner, Model
from pathal.benchmark.learners.encoders.features import TileEncoder
from pathal.benchmark.run import run_study
from pathal.benchmark.settings import resolve
from pathal.datasets import Catalog, Dataset, DatasetError, Entry, Tiling
from pathal.inference.study_models import save_study_model
from pathal.reports.build import report_folder, write_report
from pathal.reports.compare import write_comparison
from pathal.reports.options import ReportOptions
from pathal.strategies import Pool, Ranking, Strategy, Uncertainty

TILE_SIZE = 32


class MaskedImages(Dataset):
    layout = "DIR/N.png with DIR/N-mask.png"

    def catalog(self):
        image_paths = sorted(self.folder.glob("?.png"))
        if not image_paths:
            raise self.missing()
        entries = [Entry(p.stem, p.stem, p, p.with_stem(f"{p.stem}-mask")) for p in image_paths]
        return Catalog(entries, {"dark": [1], "light": [2]}, Tiling(tile_size=TILE_SIZE))


class LabelledPatches(Dataset):
    task = "openset"

    def catalog(self):
        paths = sorted(self.folder.glob("patch-*.png"))
        entries = [Entry(p.stem, p.stem, p, label="abc"[i % 3]) for i, p in enumerate(paths)]
        return Catalog(entries, tiling=Tiling(tile_size=TILE_SIZE))


class LinearModel(Model):
    def __init__(self, inputs, class_count, grid_size):
        super().__init__()
        self.inputs, self.grid_size, self.head = inputs, grid_size, nn.Conv2d(3, class_count, 1)

    def load(self, tiles):
        images = torch.from_numpy(np.stack([self.inputs.images[tile] for tile in tiles]))
        return nn.functional.adaptive_avg_pool2d(images.permute(0, 3, 1, 2) / 255, self.grid_size)

    def forward(self, batch):
        return self.head(batch)

    def embed(self, batch):
        return batch.mean((2, 3))

    def sample(self, batch, passes, seed):
        yield torch.stack([self(batch * (1 + i)).flatten(2) for i in range(passes)], 1)

    def last_layer(self, batch):
        return self(batch), batch


class PixelLearner(Learner):
    tasks = ("segmentation",)

    directory: str

    def build(self, inputs, classes):
        return LinearModel(inputs, classes, inputs.images.size)

    def fit(self, model, training):
        labels, inputs = training.labels, model.inputs
        index = training.rng.integers(len(labels))
        assert len(labels.tiles) == len(labels) and training.effort == 1
        assert labels.mask(index).shape == (TILE_SIZE, TILE_SIZE)
        assert set(np.unique(labels.mask(index, 8))) == {1, 2, 255}
        assert 0 <= training.validate(model) <= 1 and model.training
        assert training.snapshots.last() is None
        training.snapshots.save(b"state")
        assert training.snapshots.last() == b"state"

        save_file(inputs.features.reduction, path := f"{self.directory}/reduction.safetensors")
        pinned_inputs = replace(inputs, reduction=load_file(path))
        assert pinned_inputs.reduction_key == inputs.reduction_key
        encode = TileEncoder(inputs.encoder, inputs.runtime, inputs.images.size, load_file(path))
        assert encode(inputs.images[0][None]).context.shape[0] == 1


class SegmentationInspector(Strategy):
    tasks = ("segmentation",)
    queries = ("patient",)
    needs_labels = True
    needs_dropout = True
    uses_features = True
    search = {"top_k": [1, 2]}

    top_k: int = 1

    def rank(self, pool):
        assert isinstance(pool, Pool) and (pool.task, pool.query) == ("segmentation", "patient")
        assert pool.classes == ("background", "dark", "light") and pool.targets == ("dark",)
        assert (pool.round, pool.rounds, pool.budget, pool.memory) == (1, 2, 1, {})
        assert pool.sizes.tolist() == [2] * 4 and pool.costs.tolist() == [1] * 4
        assert (pool.labelled.sum(), pool.labelled_tiles.sum(), len(pool.candidates)) == (1, 2, 3)
        assert pool.labels.shape == (8, 3) and pool.unit_of_tile.shape == (8,)
        evidence, uncertainty = pool.evidence, pool.evidence.uncertainty()
        assert len(evidence.features()) == len(evidence.context()) == 8
        assert evidence.tokens(np.arange(3)).shape[:3] == (3, 2, 2)
        assert evidence.embeddings().shape == (8, 3) and evidence.gradients().shape == (8, 3, 3)
        [(tiles, probabilities)] = evidence.probabilities()
        assert (len(tiles), probabilities.shape) == (6, (6, 3, TILE_SIZE, TILE_SIZE))
        [(_, samples)] = evidence.sample_probabilities()
        assert samples.shape == (6, 10, 3, TILE_SIZE, TILE_SIZE)
        member = evidence.train_model(learner=None, member_index=1)
        assert evidence.map_batches(LinearModel.embed, model=member).shape == (8, 3)
        assert evidence.embeddings(member).shape == (8, 3)
        assert not np.allclose(next(evidence.probabilities(member))[1], probabilities)
        assert isinstance(uncertainty, Uncertainty)
        for name in ("entropy", "bald", "foreground_entropy", "foreground_bald"):
            assert getattr(uncertainty, name).shape == (8,)
        for name in ("class_share", "class_entropy", "residual"):
            assert getattr(uncertainty, name).shape == (8, 3)
        return Ranking.by_score(
            pool,
            pool.top_mean(uncertainty.entropy, self.top_k),
            parts={"bald": pool.unit_sum(uncertainty.bald)},
            tile_scores=uncertainty.entropy,
            focus=("dark",),
        )


class DetectorInspector(Strategy):
    def rank(self, pool):
        assert pool.evidence.detector_logits(0.5).shape == (len(pool.costs), 3)
        detector = pool.evidence.train_model(non_target_class=True, temperature=0.5)
        assert next(pool.evidence.probabilities(detector))[1].shape[1] == 3
        return Ranking.of_picks(pool, dict.fromkeys(pool.rng.permutation(pool.candidates), 7.0))


@pytest.fixture
def base_settings(tmp_path):
    rng = np.random.default_rng(100)
    mask = np.repeat([0, 1, 2, 2], 8).astype(np.uint8)[:, None].repeat(64, 1)
    for index in range(6):
        Image.fromarray(rng.integers(90, 200, (32, 64, 3), np.uint8)).save(
            tmp_path / f"{index}.png"
        )
        Image.fromarray(mask).save(tmp_path / f"{index}-mask.png")
    for index in range(30):
        patch = rng.integers(90, 200, (32, 32, 3), np.uint8)
        Image.fromarray(patch).save(tmp_path / f"patch-{index:02}.png")
    return {
        "data": tmp_path,
        "seeds": 1,
        "first_seed": 100,
        "workers": 1,
        "ceiling": False,
        "tracking": {"enabled": False},
    }


def test_segmentation_study_uses_documented_names(base_settings, tmp_path):
    config = resolve(
        dataset=f"{__file__}:MaskedImages",
        learner=f"{__file__}:PixelLearner",
        training={"directory": str(tmp_path)},
        strategies=["random", f"{__file__}:SegmentationInspector"],
        segmentation={"targets": ["dark"]},
        split={"validation": 1, "test": 1},
        budget={"initial": 1, "step": 1, "rounds": 2},
        **base_settings,
    )
    run_study(config, study := tmp_path / "study", report=False)
    options = ReportOptions(against="SegmentationInspector")
    assert "SegmentationInspector" in write_report(study, options=options)
    assert report_folder(study) == study / "report"
    assert "SegmentationInspector" in write_comparison([study], tmp_path / "paper", options)
    assert (tmp_path / "reduction.safetensors").exists()


@pytest.fixture
def installed_plugin(tmp_path, monkeypatch):
    (metadata_directory := tmp_path / "site/plugin-1.dist-info").mkdir(parents=True)
    (metadata_directory / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(
        "[pathal.strategy]\nplugin = inspector_plugin:DetectorInspector\n"
    )
    shutil.copy(__file__, tmp_path / "site/inspector_plugin.py")
    monkeypatch.syspath_prepend(tmp_path / "site")
    get_registered_classes.cache_clear()
    yield
    get_registered_classes.cache_clear()
    sys.modules.pop("inspector_plugin", None)


@pytest.mark.usefixtures("installed_plugin")
def test_open_set_study_loads_strategy_from_entry_point(base_settings, tmp_path):
    config = resolve(
        dataset=f"{__file__}:LabelledPatches",
        strategies=["plugin"],
        openset={"targets": ["a", "b"]},
        encoder={"size": TILE_SIZE},
        budget={"initial": 12, "step": 2, "rounds": 2},
        **base_settings,
    )
    run_study(config, tmp_path / "study", report=False, save_model=save_study_model)
    assert (tmp_path / "study/runs/plugin/seed-100.safetensors").is_file()
    selections = pd.read_csv(tmp_path / "study/selections.csv")
    assert selections.query("round == 2").score.tolist() == [7, 7]


def test_missing_dataset_error_includes_expected_layout(tmp_path):
    with pytest.raises(DatasetError, match=r"DIR/N\.png with"):
        MaskedImages(root=tmp_path).catalog()


def test_packages_export_documented_names():
    assert {"BUILT_IN", "StrategyError", "Uncertainty"} <= set(strategies.__all__)
    assert {"BUILT_IN", "DatasetError", "Task"} <= set(datasets.__all__)
