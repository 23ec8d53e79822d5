"""The probe's settings, training loop and optimizer."""

import math
from collections.abc import Sequence

import torch
from pydantic import Field
from torch import Tensor
from torch.optim.adam import adam

from pathal.benchmark.learners.contract import Learner, ModelInputs, TrainingSet
from pathal.benchmark.learners.probe.patch_head import PatchHead
from pathal.benchmark.learners.probe.pixel_head import PixelHead


class Probe(Learner):
    """A small head on a frozen encoder's features: a training takes a fraction of a second."""

    uses_features = True

    steps: int = Field(120, ge=1)
    batch_size: int = Field(64, ge=1)
    tokens_per_tile: int = Field(8, ge=1)
    context_dims: int | None = Field(None, ge=1)
    hidden: int = Field(24, ge=0, le=4096)
    learning_rate: float = Field(0.02, gt=0)
    weight_decay: float = Field(0.5, ge=0)
    dropout: float = Field(0.1, ge=0, lt=1)
    stain_copies: int = Field(96, ge=0)

    def build(self, inputs: ModelInputs, classes: int) -> PatchHead | PixelHead:
        if inputs.task == "openset":
            return PatchHead(inputs, classes, self.context_dims, self.dropout, self.stain_copies)
        return PixelHead(
            inputs,
            classes,
            self.context_dims,
            self.hidden,
            self.dropout,
            self.tokens_per_tile,
            self.stain_copies,
        )

    def fit(self, model: PatchHead | PixelHead, training: TrainingSet) -> None:
        step_count = math.ceil(self.steps * training.effort)
        if isinstance(model, PatchHead):
            model.fit_weights(training, step_count, self.weight_decay)
            return
        parameters = list(model.parameters())
        optimizer = Adam(parameters, self.weight_decay * model.compute_l2_coefficient(training))
        for step, loss in enumerate(model.generate_losses(training, step_count, self.batch_size)):
            learning_rate = self.learning_rate * min(1, 2 * (1 - step / step_count))
            optimizer.step(torch.autograd.grad(loss, parameters), learning_rate)
            training.log_loss(step + 1, loss)


class Adam:
    """Adam with an L2 penalty on the weight matrices, but not on the biases.

    It calls the fused kernel directly, because a step of `torch.optim.Adam` takes three times as
    long for a head this small, and its first use imports the compiler, which takes a second.
    """

    def __init__(self, parameters: Sequence[Tensor], l2_coefficient: float) -> None:
        self._parameters, self._l2_coefficient = list(parameters), l2_coefficient
        self._first_moments = [torch.zeros_like(parameter) for parameter in parameters]
        self._second_moments = [torch.zeros_like(parameter) for parameter in parameters]
        self._step_counts = [torch.zeros(()) for _ in parameters]

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor], learning_rate: float) -> None:
        """Update the parameters in place from `gradients`, which are in the same order."""
        penalized_gradients = [
            gradient.add(parameter, alpha=self._l2_coefficient) if parameter.dim() > 1 else gradient
            for parameter, gradient in zip(self._parameters, gradients, strict=True)
        ]
        adam(
            self._parameters,
            # The fused kernel requires the same memory layout as the parameters.
            [gradient.contiguous() for gradient in penalized_gradients],
            self._first_moments,
            self._second_moments,
            [],
            self._step_counts,
            fused=True,
            amsgrad=False,
            beta1=0.9,
            beta2=0.99,
            lr=learning_rate,
            weight_decay=0,
            eps=1e-8,
            maximize=False,
        )
