"""Times SHAL's scores and U-Net++ training, with equal weights, precision and layout."""

import numpy as np
from inputs import write_dataset
from timing import Comparison, create_tolerance_check, measure_time

PASSES, BATCH, CLASSES, DROPOUT = 10, 4, 11, 0.2
TILE_SIZE, SCORED_TILES, STEPS, LEARNING_RATE = 512, 2, 2, 1e-4
TOLERANCES = {"fp32": 0.005, "bf16": 0.2}  # of what training changes


def _create_context(directory, **training):
    from pathal.benchmark.engine.context import ExperimentContext
    from pathal.benchmark.learners.device import configure_runtime
    from pathal.benchmark.settings import resolve

    training = {"batch_size": BATCH, "dropout": DROPOUT} | training
    split = {"validation": 0, "test": 0}
    config = resolve(
        dataset="folder", data=directory, learner="unetpp", split=split, training=training
    )
    configure_runtime(config.runtime)
    return ExperimentContext(config)


def _create_training_set(context, tiles):
    from pathal.benchmark.learners.contract import TrainingSet

    return TrainingSet(
        context.data.oracle.get_training_labels(np.arange(tiles)),
        np.random.default_rng(0),
        None,
    )


def prepare_network(directory):
    """Write U-Net++ weights after 30 training steps, as untrained outputs are mostly noise."""
    import torch

    from pathal.benchmark.learners.encoders.weights import save_weights

    write_dataset(directory, slide_count=1, tiles_per_side=4, tile_size=TILE_SIZE, polygon_count=30)
    context = _create_context(directory, steps=30, size=128)
    torch.manual_seed(0)
    model = context.learner.build(context.inputs, CLASSES)
    context.learner.fit(model, _create_training_set(context, 16))
    save_weights(model.net.state_dict(), directory / "network.safetensors")


def _load_weights(directory):
    from safetensors.torch import load_file

    return load_file(directory / "network.safetensors")


def _build_pathal_model(context):
    model = context.learner.build(context.inputs, CLASSES)
    model.net.load_state_dict(_load_weights(context.config.data))
    return model


def _build_smp_model(directory):
    """Build U-Net++ with smp, and load the weights in `directory`."""
    import segmentation_models_pytorch as smp
    import torch

    net = smp.UnetPlusPlus("tu-efficientnet_b2.ra_in1k", encoder_weights=None, classes=CLASSES)
    net.load_state_dict(_load_weights(directory))
    return net.to(memory_format=torch.channels_last)


def _normalize_images(images):
    import torch

    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[:, :, None, None]
    return ((images / 255 - mean) / std).contiguous(memory_format=torch.channels_last)


def measure_pathal_scoring(directory):
    from pathal.benchmark.learners.uncertainty import compute_uncertainty

    model = _build_pathal_model(_create_context(directory)).eval()
    tiles = np.arange(
        max(SCORED_TILES, 2 * model.inference_thread_count)
    )  # so that no core is left idle
    seconds, uncertainty = measure_time(
        lambda: compute_uncertainty(model, tiles, PASSES, 0), len(tiles)
    )
    return seconds, np.stack([uncertainty.foreground_entropy, uncertainty.foreground_bald], 1)[
        :SCORED_TILES
    ]


def _measure_mc_dropout(directory, net):
    """Time `PASSES` forward passes per tile with pathal's dropout masks."""
    import torch

    from pathal.benchmark.learners.device import create_autocast
    from pathal.benchmark.learners.uncertainty import create_dropout_masks

    context = _create_context(directory)
    masks = create_dropout_masks(PASSES, 16, DROPOUT, 0)[..., None, None]
    tiles = context.inputs.images.load(np.arange(SCORED_TILES), TILE_SIZE)

    @torch.no_grad()
    def score_tile(image):
        with create_autocast(context.config.runtime):
            decoder_outputs = (net.decoder(net.encoder(image)) for _ in masks)
            pairs = zip(decoder_outputs, masks, strict=True)
            logits = [
                net.segmentation_head(decoder_output * mask.to(decoder_output))
                for decoder_output, mask in pairs
            ]
        log_p = torch.cat(logits).float().log_softmax(1)
        passes = log_p.exp()
        p = passes.mean(0)
        entropy, weight = -(p * p.clamp(min=1e-30).log()).sum(0), 1 - p[0]
        bald = entropy + (passes * log_p).sum(1).mean(0)
        return [float((weight * entropy).mean()), float((weight * bald).mean())]

    measurements = [
        measure_time(lambda x=x: score_tile(x), repeats=1)
        for x in _normalize_images(tiles).split(1)
    ]
    return min(seconds for seconds, _ in measurements), [scores for _, scores in measurements]


def measure_plain_scoring(directory):
    return _measure_mc_dropout(directory, _build_smp_model(directory).eval())


def measure_baal_scoring(directory):
    from baal.bayesian.caching_utils import MCCachingModule

    return _measure_mc_dropout(
        directory, MCCachingModule(_build_smp_model(directory).eval()).parent_module.eval()
    )


def _measure_training(context, net, run_training):
    """Return the seconds per step of `run_training`, and its change to the logits of two tiles."""
    import torch

    start, tiles = _load_weights(context.config.data), context.inputs.images.load(np.arange(2), 128)

    @torch.no_grad()
    def predict_logits():
        return net(_normalize_images(tiles)).numpy()

    def train_from_initial_weights():
        net.load_state_dict(start)
        run_training()

    before = predict_logits()
    seconds, _ = measure_time(train_from_initial_weights, STEPS, repeats=2)
    return seconds, (predict_logits() - before, TOLERANCES[context.config.runtime.precision])


def measure_pathal_training(directory):
    context = _create_context(directory, steps=STEPS, learning_rate=LEARNING_RATE)
    model = _build_pathal_model(context).train()
    return _measure_training(
        context, model.net, lambda: context.learner.fit(model, _create_training_set(context, 8))
    )


def measure_plain_training(directory):
    """Time a loop with smp's network and Dice loss, and a focal loss from cross-entropy.

    It trains on pathal's preloaded, augmented batches, so that both compute the same updates.
    """
    import torch
    from segmentation_models_pytorch.losses import DiceLoss
    from torch.nn import functional

    from pathal.benchmark.learners.device import create_autocast
    from pathal.benchmark.learners.labels import NO_LABEL
    from pathal.benchmark.learners.losses import compute_effective_number_weights
    from pathal.benchmark.learners.networks.data import generate_batches, plan_steps
    from pathal.benchmark.learners.stain import apply_stain_augmentation

    context, net, batches = _create_context(directory), _build_smp_model(directory).train(), []
    training = _create_training_set(context, 8)
    steps, inputs = plan_steps(training.rng, 8, STEPS, BATCH), context.inputs
    for step, images, masks in generate_batches(
        steps, inputs.images, training.labels, TILE_SIZE, inputs.runtime
    ):
        images = _normalize_images(
            apply_stain_augmentation(images, np.random.default_rng(step.seed))
        )
        present_class_count = len(masks[masks != NO_LABEL].unique())
        batches.append((step, images, masks.long(), present_class_count))
    dice = DiceLoss("multiclass", ignore_index=NO_LABEL)
    weights = compute_effective_number_weights(training.labels.counts)

    def compute_focal_loss(logits, masks):
        cross_entropy = functional.cross_entropy(
            logits, masks, ignore_index=NO_LABEL, reduction="none"
        )
        weight = weights[masks.clamp(max=CLASSES - 1)] * (masks != NO_LABEL)
        return (weight * (1 - (-cross_entropy).exp()) ** 2 * cross_entropy).sum() / weight.sum()

    def run_training():
        optimizer = torch.optim.AdamW(net.parameters(), weight_decay=1e-2)
        for step, images, masks, present_class_count in batches:
            lr_factor = context.learner.get_lr_factor((step.number - 0.5) / STEPS)
            optimizer.param_groups[0]["lr"] = LEARNING_RATE * lr_factor
            torch.manual_seed(step.seed)
            with create_autocast(context.config.runtime):
                decoder_output = functional.dropout2d(net.decoder(net.encoder(images)), DROPOUT)
                logits = net.segmentation_head(decoder_output).float()
            optimizer.zero_grad()
            # smp averages Dice over all classes, and pathal over those that are present.
            (
                dice(logits, masks) * CLASSES / present_class_count
                + compute_focal_loss(logits, masks)
            ).backward()
            optimizer.step()

    return _measure_training(context, net, run_training)


def are_updates_close(actual, expected):
    """Return whether the logit changes in `actual` and `expected` agree in relative norm.

    A norm is used because rounding flips the sign of Adam's updates on tiny gradients.
    """
    (change, tolerance), (baseline_change, _) = actual, expected
    return bool(
        np.linalg.norm(change - baseline_change) < tolerance * np.linalg.norm(baseline_change)
    )


SCORES, TRAINING = "SHAL scores, a tile", "U-Net++, a training step"
COMPARISONS = [
    Comparison(
        "scores-baal",
        SCORES,
        measure_pathal_scoring,
        "baal",
        measure_baal_scoring,
        7,
        create_tolerance_check(0.03),
        prepare_network,
    ),
    Comparison(
        "scores-plain",
        SCORES,
        measure_pathal_scoring,
        "ten passes",
        measure_plain_scoring,
        None,
        create_tolerance_check(0.03),
        prepare_network,
    ),
    Comparison(
        "training",
        TRAINING,
        measure_pathal_training,
        "a plain smp loop",
        measure_plain_training,
        2,
        are_updates_close,
        prepare_network,
    ),
]
