"""A learner and strategies that expose what the engine passes to them."""

from typing import ClassVar

import numpy as np
import torch

from pathal.benchmark.learners.contract import Learner, Model
from pathal.strategies import Ranking, Strategy


class CountingModel(Model):
    """Predicts class 1 everywhere, and records the tiles that it loads."""

    def __init__(self, class_count):
        super().__init__()
        self.total_effort = torch.nn.Parameter(torch.zeros(()))
        self.class_count, self.loaded_tiles = class_count, []

    def load(self, tiles):
        self.loaded_tiles += tiles.tolist()
        return tiles

    def forward(self, batch):
        return torch.eye(self.class_count)[[1] * len(batch)][..., None, None] * self.total_effort

    def embed(self, batch):
        return torch.ones(len(batch), 1)


class CountingLearner(Learner):
    """Adds `training.effort` to the model's only weight."""

    steps: int = 1
    diverges: bool = False

    def build(self, inputs, classes):
        return CountingModel(classes)

    def fit(self, model, training):
        model.total_effort.data += float("nan") if self.diverges else training.effort
        if training.validate and not self.diverges:
            training.validate(model)


class StatefulStrategy(Strategy):
    """Encodes its class state, instance state and `pool.memory` in the digits of its scores."""

    class_calls: ClassVar[list] = []
    _instance_calls: list = []

    def rank(self, pool):
        self.class_calls.append(1)
        self._instance_calls.append(1)
        pool.memory["rounds"] = np.append(pool.memory.get("rounds", []), pool.round)
        state = 100 * len(self.class_calls) + 10 * len(self._instance_calls)
        state += sum(pool.memory["rounds"])
        return Ranking.by_score(pool, state + np.random.rand(len(pool.costs)) / 2)  # noqa: NPY002


class NanStrategy(Strategy):
    def rank(self, pool):
        return Ranking.by_score(pool, np.full(len(pool.costs), np.nan))
