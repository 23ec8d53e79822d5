"""Tests of the replacement layers, against the layers that they replace."""

import copy

import numpy as np
import pytest
import segmentation_models_pytorch as smp
import torch
from torch import nn

from pathal.benchmark.learners.networks.layers import (
    UpBlock,
    fuse_batch_norms,
    replace_decoder_blocks,
)


def list_batch_norms(network):
    return [module for module in network.modules() if isinstance(module, nn.BatchNorm2d)]


def test_up_block_matches_smp_outputs_and_gradients(create_segmenter):
    _, model = create_segmenter(encoder="test_resnet", pretrained=False)
    reference = smp.UnetPlusPlus("tu-test_resnet", encoder_weights=None, classes=3)
    reference.load_state_dict(model.net.state_dict())
    images, results = torch.randn(2, 3, 64, 32, dtype=torch.float64), []
    for network in (model.net, reference):
        logits = network.double().train()(images)
        logits.square().mean().backward()
        results.append(
            {"logits": logits} | {name: p.grad for name, p in network.named_parameters()}
        )
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("is_training", [True, False])
def test_slow_depthwise_layers_use_fp32_only_in_cpu_bf16_training(
    create_segmenter, monkeypatch, is_training
):
    _, model = create_segmenter(precision="bf16")
    conv2d, fp32_layers = nn.functional.conv2d, set()

    def record_fp32_layer(maps, weight, *arguments, **options):
        output = conv2d(maps, weight, *arguments, **options)
        if output.dtype == torch.float32:
            fp32_layers.add((weight.shape[1], weight.shape[2], arguments[1][0]))
        return output

    monkeypatch.setattr(nn.functional, "conv2d", record_fp32_layer)
    assert model.train(is_training)(model.load(np.arange(2))).dtype == torch.bfloat16
    # Each tuple is (channels per group, kernel size, stride).
    assert fp32_layers == ({(1, 3, 2), (1, 5, 1), (1, 5, 2)} if is_training else set())


@pytest.mark.parametrize("encoder", ["efficientnet_lite0", "resnet10t"])
@torch.no_grad()
def test_fuse_batch_norms_preserves_logits(encoder):
    torch.manual_seed(100)
    network = smp.UnetPlusPlus(f"tu-{encoder}", encoder_weights=None, decoder_channels=[8] * 5)
    replace_decoder_blocks(network.decoder)
    images = torch.randn(2, 3, 64, 96)
    for norm in list_batch_norms(network):
        norm.momentum = 1
        norm.weight.uniform_(0.5, 1.5), norm.bias.normal_(0, 0.3)
    network(images)  # sets the running statistics
    fused = copy.deepcopy(network.eval())
    fuse_batch_norms(fused)
    assert len(list_batch_norms(fused)) < len(list_batch_norms(network)) / 2
    up_blocks = [module for module in fused.modules() if isinstance(module, UpBlock)]
    assert up_blocks and not any(list_batch_norms(block.conv2) for block in up_blocks)
    assert torch.allclose(fused(images), network(images), atol=5e-3)
