"""Tests of the backend of `encoder.fast`."""

import copy
from itertools import product

import timm
import torch

from pathal.benchmark.learners.encoders.backends import FastVitBackend


@torch.no_grad()
def test_fast_backend_equals_timm_on_each_window():
    torch.manual_seed(100)
    network = timm.create_model(
        "vit_small_patch16_224", img_size=256, num_classes=0, embed_dim=12, num_heads=2
    )
    images = torch.randn(2, 3, 512, 512)
    output = FastVitBackend(copy.deepcopy(network).eval(), 512)(images)
    class_tokens = []
    for row, column in product(range(2), repeat=2):
        window = images[:, :, 256 * row :, 256 * column :][:, :, :256, :256]
        (expected, _), (_, class_token) = network.eval().get_intermediate_layers(
            window, [7, 9], reshape=True, return_prefix_tokens=True, norm=True
        )
        actual = output.feature_maps[-1][:, :, 16 * row :, 16 * column :][:, :, :16, :16]
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)
        class_tokens.append(class_token[:, 0])
    torch.testing.assert_close(output.pooled, torch.stack(class_tokens).mean(0), atol=1e-4, rtol=0)
