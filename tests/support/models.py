"""A nearest-colour model, whose predictions can be computed analytically."""

import numpy as np
import torch
from files import PINK, PURPLE
from scipy import ndimage
from tiny_encoders import RUNTIME

from pathal.benchmark.learners.config import EncoderConfig
from pathal.benchmark.learners.contract import Learner, Model
from pathal.inference.model_file import ModelMetadata, SavedModel
from pathal.inference.predictor import Predictor

CLASSES = ("background", "tumor", "stroma")
CLASS_COLORS = np.array([(245, 245, 245), PURPLE, PINK], np.uint8)


class NearestColorModel(Model):
    batch_size = 3

    def __init__(self, images, context_weight):
        super().__init__()
        self.images, self.context_weight = images, context_weight

    def load(self, tiles):
        return torch.from_numpy(np.stack([self.images[tile] for tile in tiles]))

    def forward(self, batch):
        logits = -(batch[:, None] - torch.tensor(CLASS_COLORS).float()[:, None, None]).abs().sum(-1)
        return logits + self.context_weight * logits.mean((2, 3), keepdim=True)

    def embed(self, batch):
        return batch.float().mean((1, 2))


class NearestColorLearner(Learner):
    context_weight: float = 0  # weight of the tile's mean logits in each pixel's logits

    def build(self, inputs, classes):
        return NearestColorModel(inputs.images, self.context_weight)

    def fit(self, model, training):
        pass


def create_predictor(
    task="segmentation", context_weight=0, checksum="a" * 20, classes=CLASSES, **tiling
):
    metadata = ModelMetadata(
        task=task, classes=classes, tiling={"tile_size": 64} | tiling, learner="NearestColor",
        learner_code="", training={}, encoder={}, weights="", withheld={}, quality={}, provenance={},
    )  # fmt: skip
    learner = NearestColorLearner(context_weight=context_weight)
    return Predictor(SavedModel(metadata, {}, {}, checksum), learner, EncoderConfig(), RUNTIME)


def render_image(class_ids, seed=100):
    """Return an RGB image of `class_ids`, with uniform noise on all classes except background."""
    noise = np.random.default_rng(seed).integers(-9, 10, (*class_ids.shape, 1))
    return (CLASS_COLORS[class_ids] + noise * (class_ids > 0)[..., None]).astype(np.uint8)


def generate_class_ids(height, width, seed, class_count=3, sigma=6):
    """Return a random class map of smooth regions, whose size grows with `sigma`."""
    noise = np.random.default_rng(seed).normal(size=(class_count, height, width))
    return ndimage.gaussian_filter(noise, (0, sigma, sigma)).argmax(0).astype(np.uint8)
