"""pathal run --learner examples/learner.py:Colours --strategy random,entropy"""

import numpy as np
import torch
from torch import nn

from pathal.benchmark.learners.contract import Learner, Model


class ColourModel(Model):
    def __init__(self, images, classes):
        super().__init__()
        self.images, self.head = images, nn.Conv2d(3, classes, 1)

    def load(self, tiles):
        pixels = torch.from_numpy(np.stack([self.images[tile] for tile in tiles]))
        return pixels.permute(0, 3, 1, 2) / 64 - 2.5

    def forward(self, batch):
        return self.head(batch)

    def embed(self, batch):
        return batch.mean((2, 3))


class Colours(Learner):
    """Classifies each pixel by its colour alone."""

    tasks = ("segmentation",)
    runs_on_device = True

    steps: int = 50

    def build(self, inputs, classes):
        return ColourModel(inputs.images, classes)

    def fit(self, model, training):
        labels, optimizer = training.labels, torch.optim.Adam(model.parameters(), 0.1)
        for _ in range(round(self.steps * training.effort)):
            indices = training.rng.integers(len(labels), size=4)
            masks = torch.from_numpy(np.stack([labels.mask(i) for i in indices])).long()
            logits = model(model.load(labels.tiles[indices]))
            optimizer.zero_grad()
            losses = nn.functional.cross_entropy(
                logits, masks.to(logits.device), ignore_index=255, reduction="none"
            )
            losses.mean().backward()
            optimizer.step()
