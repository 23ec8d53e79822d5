"""pathal run --strategy random,examples/loss_prediction.py:LossPrediction"""

import numpy as np
import torch
from torch import nn

from pathal.benchmark.learners.contract import Learner, Model
from pathal.strategies import Ranking, Strategy


class LossModel(Model):
    def __init__(self, images, classes):
        super().__init__()
        self.images, self.body = images, nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU())
        self.head, self.loss_head = nn.Conv2d(16, classes, 1), nn.Linear(16, 1)

    def load(self, tiles):
        return self.images.load(tiles, 32) / 64 - 2.5

    def forward(self, batch):
        return self.head(self.body(batch))

    def embed(self, batch):
        return self.body(batch).mean((2, 3))

    def predict_loss(self, batch):
        return self.loss_head(self.embed(batch))[:, 0]


class LossLearner(Learner):
    steps: int

    def build(self, inputs, classes):
        return LossModel(inputs.images, classes)

    def fit(self, model, training):
        labels, optimizer = training.labels, torch.optim.Adam(model.parameters(), 0.01)
        for indices in training.rng.integers(len(labels), size=(self.steps, 8)):
            batch = model.load(labels.tiles[indices])
            masks = torch.from_numpy(np.stack([labels.mask(i, 32) for i in indices])).long()
            losses = nn.functional.cross_entropy(
                model(batch), masks, ignore_index=255, reduction="none"
            ).mean((1, 2))
            order = torch.sub(*losses.detach().chunk(2)).sign()  # within pairs of tiles
            predicted = model.predict_loss(batch).chunk(2)
            ranking_loss = nn.functional.margin_ranking_loss(*predicted, order, margin=1)
            optimizer.zero_grad()
            (losses.mean() + ranking_loss).backward()
            optimizer.step()


class LossPrediction(Strategy):
    """The highest predicted loss (Yoo and Kweon, 2019)."""

    tasks = ("segmentation",)
    queries = ("patient", "tile")

    steps: int = 100

    def rank(self, pool):
        model = pool.evidence.train_model(LossLearner(steps=self.steps))
        losses = pool.evidence.map_batches(LossModel.predict_loss, model)
        return Ranking.by_score(pool, pool.top_mean(losses, 20))
