"""A per-pixel colour classifier that needs no encoder, with the MC dropout that SHAL needs."""

import numpy as np
import torch
from torch import nn

from pathal.benchmark.learners.contract import Learner, Model


class LightModel(Model):
    def __init__(self, images, classes):
        super().__init__()
        self.images, self.head = images, nn.Conv2d(3, classes, 1)

    def load(self, tiles):
        pixels = torch.from_numpy(np.stack([self.images[tile][::8, ::8] for tile in tiles]))
        return pixels.permute(0, 3, 1, 2) / 64 - 2.5

    def forward(self, batch):
        return self.head(batch)

    def embed(self, batch):
        return batch.mean((2, 3))

    def sample(self, batch, passes, seed):
        keep_masks = (
            torch.rand(passes, 3, 1, 1, generator=torch.Generator().manual_seed(seed)) > 0.3
        )
        yield torch.stack([self(batch * channels).flatten(2) for channels in keep_masks], 1)


class Light(Learner):
    steps: int = 2

    def build(self, inputs, classes):
        return LightModel(inputs.images, classes)

    def fit(self, model, training):
        labels, optimizer = training.labels, torch.optim.SGD(model.parameters(), 0.5)
        batch = model.load(labels.tiles)
        targets = np.stack([labels.mask(i)[::8, ::8] for i in range(len(labels))])
        for step in range(self.steps):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(
                model(batch), torch.from_numpy(targets).long(), ignore_index=255
            )
            loss.backward()
            optimizer.step()
            training.log_loss(step + 1, loss)
