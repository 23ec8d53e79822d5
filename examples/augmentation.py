"""pathal run --learner unetpp --strategy random,examples/augmentation.py:Flips"""

import torch

from pathal.strategies import Ranking, Strategy


def compute_entropy(model, images):
    axes = [(), (2,), (3,), (2, 3)]
    probabilities = sum(model(images.flip(a)).flip(a).softmax(1) for a in axes) / len(axes)
    return torch.special.entr(probabilities).sum(1).mean((1, 2))


class Flips(Strategy):
    """Test-time augmentation: the entropy of the mean prediction over four flips."""

    queries = ("patient", "tile", "patch")

    def rank(self, pool):
        entropy = pool.evidence.map_batches(compute_entropy)
        return Ranking.by_score(pool, pool.top_mean(entropy, 20))
