"""The patch classifier of the OpenAL paper."""

import math
from functools import partial
from typing import Any

import torch
from pydantic import Field
from torch import Tensor, nn

from pathal.benchmark.learners.contract import ModelInputs
from pathal.benchmark.learners.device import create_autocast
from pathal.benchmark.learners.encoders.weights import create_backbone
from pathal.benchmark.learners.labels import Labels
from pathal.benchmark.learners.losses import compute_cross_entropy
from pathal.benchmark.learners.networks.base import (
    WEIGHTS_KEY,
    BackboneLearner,
    LossFunction,
    Network,
)


class Classifier(Network):
    """A timm backbone with a linear head."""

    def __init__(self, inputs: ModelInputs, backbone: Any, size: int, class_count: int) -> None:
        super().__init__(inputs, size, backbone.pretrained_cfg)
        # The attribute names are `state_dict` keys of saved models.
        self.body, self.head = backbone, nn.Linear(backbone.head_hidden_size, class_count)

    def embed(self, batch: Tensor) -> Tensor:
        with create_autocast(self.runtime):
            pooled: Tensor = self.body(self.normalize_images(batch))
        return pooled.float()

    def forward(self, batch: Tensor) -> Tensor:
        logits: Tensor = self.head(self.embed(batch))
        return logits[..., None, None]


class ResNet(BackboneLearner):
    """ResNet-18 on pixels, retrained in each round with SGD."""

    tasks = ("openset",)

    encoder: str = "resnet18.a1_in1k"
    steps: int = Field(2000, ge=1)
    batch_size: int = Field(128, ge=2)
    learning_rate: float = Field(0.01, gt=0)
    weight_decay: float = Field(5e-4, ge=0)
    momentum: float = Field(0.9, gt=0, lt=1)
    checkpoints: int = Field(1, ge=1)
    decay: bool = True  # cosine decay of the learning rate

    def build(self, inputs: ModelInputs, classes: int) -> Classifier:
        backbone = create_backbone(self.backbone_config, self.pretrained, WEIGHTS_KEY)
        size = self.size or inputs.images.size
        return Classifier(inputs, backbone, size, classes).move_to_device()

    def create_optimizer(self, model: Network) -> torch.optim.Optimizer:
        return torch.optim.SGD(
            model.parameters(),
            self.learning_rate,
            self.momentum,
            weight_decay=self.weight_decay,
            fused=True,
        )

    def create_loss(self, labels: Labels, device: str) -> LossFunction:
        return partial(compute_cross_entropy, weights=torch.ones(labels.class_count, device=device))

    def get_lr_factor(self, progress: float) -> float:
        return (1 + math.cos(math.pi * progress)) / 2 if self.decay else 1
