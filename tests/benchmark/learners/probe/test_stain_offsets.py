"""Tests of the probe's training on recolored copies, with a tiny encoder."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from files import save_image
from models import generate_class_ids
from tiny_encoders import RUNTIME, create_tiny_encoder

from pathal.benchmark.engine.tasks import MaskOracle, PatchOracle
from pathal.benchmark.engine.training import Trainer
from pathal.benchmark.learners.config import EncoderConfig
from pathal.benchmark.learners.contract import Inputs
from pathal.benchmark.learners.encoders.recolored_images import RecoloredImages
from pathal.benchmark.learners.probe.learner import Probe
from pathal.benchmark.learners.probe.stain_offsets import assign_offsets
from pathal.datasets import Catalog, Entry, Tiling
from pathal.datasets.tile_store import build_store

TRAIN_TILES, TEST_TILES = np.arange(40), np.arange(40, 56)


def create_inputs(directory, task):
    """Create inputs in which class 1 is darker and striped; test tiles have 1.5 times the stain."""
    rng, entries = np.random.default_rng(100), []
    densities = np.array([[0.2, 0.55, 0.3], [0.3, 0.83, 0.45]])
    stripes = np.where(np.arange(2, 34) % 8 < 4, 1.1, 0.9)[:, None]  # the same after a rotation
    for index in range(56):
        is_patch = task == "openset"
        mask = np.full((32, 32), index % 2) if is_patch else generate_class_ids(32, 32, index, 2)
        density = densities[mask] * stripes ** mask[..., None] * (1.5 if index in TEST_TILES else 1)
        pixels = 255 * np.exp(-density) + rng.normal(0, 2, (32, 32, 3))
        image = save_image(directory / f"{index}.png", pixels.astype(np.uint8))
        mask_path = save_image(directory / f"{index}-mask.png", mask.astype(np.uint8))
        entry = Entry(f"{index:02}", str(index), image)
        entries.append(
            replace(entry, label=str(index % 2))
            if is_patch
            else replace(entry, annotation=mask_path)
        )
    catalog = Catalog(entries, {"background": [0], "a": [1]}, Tiling(tile_size=32, min_tissue=0))
    store = build_store(catalog, task)
    oracle = PatchOracle(store, store.classes) if is_patch else MaskOracle(store, "ignore")
    encoder = EncoderConfig(**create_tiny_encoder(directory))
    return Inputs(task, store.images, TRAIN_TILES, encoder, RUNTIME), oracle


@pytest.mark.parametrize("task", ["segmentation", "openset"])
def test_probe_with_stain_copies_is_robust_to_higher_stain_density(tmp_path, monkeypatch, task):
    inputs, oracle = create_inputs(tmp_path, task)
    read_image, copied_hashes = RecoloredImages.__getitem__, set()

    def record_read(images, tile):
        copied_hashes.add(images.hashes[tile])
        return read_image(images, tile)

    def compute_test_loss(copy_count):
        trainer = Trainer(Probe(stain_copies=copy_count), inputs, 100)
        model = trainer.fit(oracle.get_training_labels(TRAIN_TILES), 1)
        logits, truth = model(model.load(TEST_TILES)), oracle.get_ground_truth(TEST_TILES)
        masks = np.stack([truth.mask(index, logits.shape[-1]) for index in range(len(truth))])
        return torch.nn.functional.cross_entropy(logits, torch.from_numpy(masks).long()).item()

    monkeypatch.setenv("PATHAL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(RecoloredImages, "__getitem__", record_read)
    loss_without_copies = compute_test_loss(0)
    assert not copied_hashes
    assert compute_test_loss(30) < 0.5 * loss_without_copies
    assert len(copied_hashes) == 30


def test_assign_offsets_uses_row_offset_then_falls_back_to_same_class():
    has_copy, classes = np.array([1, 0, 1, 1, 0, 0], bool), np.array([0, 0, 1, 1, 1, 2])
    offsets, rng = torch.tensor([[10], [20], [30]]), np.random.default_rng(100)
    draws = torch.cat([assign_offsets(offsets, has_copy, classes, rng) for _ in range(50)], 1)
    expected = [{10}, {10}, {20}, {30}, {20, 30}, {10, 20, 30}]
    assert list(map(set, draws.tolist())) == expected
