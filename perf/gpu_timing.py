"""Times training, scoring and encoding on a device, beside plain smp and timm loops.

Both use the same precision, memory format, optimizer and deterministic kernels. The plain
loops get a batch that is already on the device, while pathal also reads and augments its tiles.
Each function returns the seconds of pathal and of the plain loop.
"""

import time
from dataclasses import replace

import numpy as np
import segmentation_models_pytorch as smp
import timm
import torch
from gpu_setup import CLASS_COUNT, ENCODER_NAME
from torch.nn import functional

from pathal.benchmark.learners.device import create_autocast
from pathal.benchmark.learners.encoders.features import FeatureExtractor
from pathal.benchmark.learners.uncertainty import compute_uncertainty

_PASS_COUNT = 10


def _read_clock(setup):
    torch.get_device_module(setup.runtime.device).synchronize()
    return time.perf_counter()


def _time_calls(setup, function, call_count):
    """Return the mean seconds per call of `function` after a warm-up; a CPU times one call."""
    call_count = 1 if setup.is_tiny else call_count
    function()
    start_time = _read_clock(setup)
    for _ in range(call_count):
        function()
    return (_read_clock(setup) - start_time) / call_count


def _create_plain_network(setup, context):
    learner, class_count = context.learner, len(context.data.oracle.classes)
    if context.config.learner == "unetpp":
        network = smp.UnetPlusPlus(
            f"tu-{learner.encoder}", encoder_weights=None, classes=CLASS_COUNT
        )
    else:
        network = timm.create_model(learner.encoder, num_classes=class_count)
    return network.to(setup.runtime.device, memory_format=torch.channels_last)


def time_training(setup, learner, **training):
    """Time a training step of `learner` at its default batch size, excluding warm-up steps."""
    first_step, last_step = (1, 2) if setup.is_tiny else (5, 105)
    training |= {"steps": last_step, "size": setup.tile_size}
    if learner == "resnet18" and not setup.is_tiny:
        training["size"] = 224
    context, model, training_set = setup.create_training(learner, training=training)
    times = []

    def record_time(step, loss):
        if step in (first_step, last_step):
            times.append(_read_clock(setup))

    context.learner.fit(model, replace(training_set, log_loss=record_time))

    labels, network = training_set.labels, _create_plain_network(setup, context)
    indices = np.arange(context.learner.batch_size) % len(labels)
    images = model.normalize_images(model.load(labels.tiles[indices]))
    masks = np.stack([labels.mask(index, model.size) for index in indices])
    masks = torch.from_numpy(masks).long().to(images.device)
    optimizer = context.learner.create_optimizer(network)
    compute_dice_loss = smp.losses.DiceLoss("multiclass")

    def run_plain_step():
        with create_autocast(setup.runtime):
            logits = network(images).float()
        if learner == "unetpp":
            losses = functional.cross_entropy(logits, masks, reduction="none")
            loss = ((1 - (-losses).exp()) ** 2 * losses).mean() + compute_dice_loss(logits, masks)
        else:
            loss = functional.cross_entropy(logits, masks.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    run_plain_step()
    return (times[1] - times[0]) / (last_step - first_step), _time_calls(setup, run_plain_step, 40)


@torch.no_grad()
def time_scoring(setup):
    """Time the entropy and BALD of one tile, from ten dropout passes of U-Net++."""
    context, model, _ = setup.create_training("unetpp")
    tiles = np.resize(context.inputs.pool, 2 if setup.is_tiny else 16 * model.batch_size)
    network = _create_plain_network(setup, context).eval()
    images = model.eval().normalize_images(model.load(tiles[: model.batch_size]))

    def run_plain_pass():
        with create_autocast(setup.runtime):
            maps = functional.dropout2d(network.decoder(network.encoder(images)), 0.2)
            return network.segmentation_head(maps).float().softmax(1)

    def score_plain_batch():
        passes = torch.stack([run_plain_pass() for _ in range(_PASS_COUNT)])
        entropy = torch.special.entr(passes.mean(0)).sum(1)
        bald = entropy - torch.special.entr(passes).sum(2).mean(0)
        return entropy.mean((1, 2)), bald.mean((1, 2))

    seconds = _time_calls(setup, lambda: compute_uncertainty(model, tiles, _PASS_COUNT, 0), 2)
    return seconds / len(tiles), _time_calls(setup, score_plain_batch, 3) / len(images)


@torch.no_grad()
def time_encoding(setup):
    """Time ViT-S encoding per tile. Both implementations start from a batch on the device."""
    context, _, _ = setup.create_training("unetpp")
    size = setup.tile_size
    extractor = FeatureExtractor(context.config.encoder, setup.runtime, size)
    tiles = np.resize(context.inputs.pool, extractor.batch_size)
    images = context.inputs.images.load(tiles, size, setup.runtime.device)
    dtype = torch.bfloat16 if setup.runtime.precision == "bf16" else torch.float32
    network = timm.create_model(ENCODER_NAME, img_size=size, **setup.encoder["options"])
    network.eval().to(images.device, dtype)
    functions = (
        lambda: extractor.encode_batch(images),
        lambda: network.forward_features((images / 255).to(dtype)),
    )
    return tuple(_time_calls(setup, function, 20) / len(tiles) for function in functions)
