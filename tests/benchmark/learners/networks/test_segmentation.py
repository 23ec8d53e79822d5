"""Tests of Monte Carlo dropout in the segmentation networks."""

import numpy as np
import pytest
import torch
from tiny_encoders import DEVICES

from pathal.benchmark.learners.device import use_torch_threads
from pathal.benchmark.learners.uncertainty import compute_uncertainty, create_dropout_masks


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_segmenter_sample_matches_separate_dropout_passes(create_segmenter, device):
    _, model = create_segmenter(device)
    batch = model.load(np.arange(2))
    decoder_output = model.net.decoder(model.net.encoder(model.normalize_images(batch)))
    passes = [
        model.net.segmentation_head(decoder_output * mask[:, None, None].to(device))
        for mask in create_dropout_masks(10, 16, 0.2, 7)
    ]
    actual = torch.cat(list(model.sample(batch, 10, 7)), 3)
    tolerance = 2e-2 if device == "cuda" else 1e-4
    assert torch.allclose(actual, torch.stack(passes, 1).flatten(3), atol=tolerance)


@pytest.mark.parametrize(
    "training",
    [{"dropout_before": "decoder"}, {"architecture": "fpn", "encoder": "resnet18.a1_in1k"}],
)
def test_segmenter_sample_does_not_update_batch_norm_statistics(create_segmenter, training):
    _, model = create_segmenter(**training)
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    assert (compute_uncertainty(model, np.arange(2), 4, 0).bald > 0).all()
    assert all(torch.equal(tensor, expected[name]) for name, tensor in model.state_dict().items())


def test_compute_uncertainty_is_independent_of_inference_thread_count(create_segmenter):
    _, model = create_segmenter()
    model.batch_size = 2
    with use_torch_threads(1):
        expected = compute_uncertainty(model, np.arange(7), 4, 0)
    model.inference_thread_count = 3
    with use_torch_threads(3):
        actual = compute_uncertainty(model, np.arange(7), 4, 0)
        assert torch.get_num_threads() == 3
    assert len(set(expected.bald)) == 7
    np.testing.assert_equal(vars(actual), vars(expected))
