"""The base classes and the training loop of the learners that train a network on images."""

import math
from abc import abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from pathal.benchmark.learners.config import EncoderConfig
from pathal.benchmark.learners.contract import Learner, Model, ModelInputs, TrainingSet
from pathal.benchmark.learners.device import retain_freed_memory
from pathal.benchmark.learners.encoders.weights import fetch_weights
from pathal.benchmark.learners.labels import Labels
from pathal.benchmark.learners.networks.checkpoint import TrainingState
from pathal.benchmark.learners.networks.data import apply_color_jitter, generate_batches, plan_steps
from pathal.benchmark.learners.networks.layers import (
    DeterministicResizing,
    disable_depthwise_autocast,
)
from pathal.benchmark.learners.stain import apply_stain_augmentation
from pathal.common.errors import StudyError
from pathal.common.parallel import track_progress
from pathal.common.types import IndexArray

WEIGHTS_KEY = "training.weights"
_PIXELS_PER_BATCH = {"cpu": 512**2, "gpu": 16 * 512**2}
_MAX_INFERENCE_THREADS = 8  # each holds the activations of one batch

type LossFunction = Callable[[Tensor, Tensor], Tensor]


class Network(Model):
    """A model whose batch is a tensor of RGB images in [0, 255], of shape (tile, 3, size, size)."""

    def __init__(self, inputs: ModelInputs, size: int, normalization: Mapping[str, Any]) -> None:
        super().__init__()
        self.images, self.runtime, self.size = inputs.images, inputs.runtime, size
        statistics = torch.tensor([normalization["mean"], normalization["std"]]).float() * 255
        self._mean_and_std = nn.Buffer(statistics, persistent=False)
        self.batch_size = max(1, _PIXELS_PER_BATCH[self.runtime.device_kind] // size**2)
        thread_count = self.runtime.threads or 1
        if self.runtime.device_kind == "gpu":
            self.prefetch_count = thread_count
        else:  # one batch per core avoids synchronization between the cores
            self.prefetch_count = 1
            cores_per_batch = math.ceil(thread_count / _MAX_INFERENCE_THREADS)
            self.inference_thread_count = thread_count // cores_per_batch
        retain_freed_memory()

    def load(self, tiles: IndexArray) -> Tensor:
        return self.images.load(tiles, self.size, self.runtime.device)

    def normalize_images(self, batch: Tensor) -> Tensor:
        """Standardize `batch` with the backbone's mean and standard deviation."""
        mean, std = self._mean_and_std[..., None, None].unbind()
        return (batch - mean) / std

    def move_to_device(self) -> Self:
        """Move the weights to the runtime's device, in the channels-last memory format."""
        if self.runtime.device == "cpu" and self.runtime.precision == "bf16":
            disable_depthwise_autocast(self)
        self.to(self.runtime.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        return self


class NetworkLearner(Learner):
    """Trains a `Network` with augmentation, resumable checkpoints and selection on validation.

    Attributes:
        size: The edge length that tiles are resized to.
        steps: The number of optimizer steps.
        epochs: The number of epochs. If set, it overrides `steps`.
        checkpoints: The number of validations. The weights with the best score are the result.
        stain_augmentation: Whether the stain augmentation replaces the weaker color jitter.
    """

    needs_exclusive_device = True

    size: int | None = Field(None, ge=32, le=4096)
    steps: int = Field(ge=1)
    epochs: int | None = Field(None, ge=1)
    batch_size: int = Field(ge=1)
    learning_rate: float = Field(gt=0)
    weight_decay: float = Field(ge=0)
    checkpoints: int = Field(ge=1)
    stain_augmentation: bool = True

    @abstractmethod
    def create_optimizer(self, model: Network) -> torch.optim.Optimizer:
        """Return an optimizer for `model`, with the peak learning rate of each parameter group."""

    @abstractmethod
    def create_loss(self, labels: Labels, device: str) -> LossFunction:
        """Return a loss function of logits and one-hot targets on `device`."""

    @abstractmethod
    def get_lr_factor(self, progress: float) -> float:
        """Return the learning-rate multiplier at `progress`, which runs from 0 to 1."""

    def count_steps(self, tile_count: int) -> int:
        return self.epochs * -(-tile_count // self.batch_size) if self.epochs else self.steps

    def fit(self, model: Network, training: TrainingSet) -> None:
        labels = training.labels
        step_count = math.ceil(self.count_steps(len(labels)) * training.effort)
        validation_steps = {
            math.ceil(step_count * (i + 1) / self.checkpoints) for i in range(self.checkpoints)
        }
        optimizer = self.create_optimizer(model)
        state = TrainingState(model, optimizer, training.snapshots)
        peak_rates = [group["lr"] for group in optimizer.param_groups]
        run_step = self._create_step_function(model, optimizer, training)
        augment = apply_stain_augmentation if self.stain_augmentation else apply_color_jitter
        steps = plan_steps(training.rng, len(labels), step_count, self.batch_size)
        steps = steps[state.completed_steps :]
        batches = generate_batches(steps, model.images, labels, model.size, model.runtime)
        for step, images, masks in track_progress(batches, "Training", len(steps), transient=True):
            lr_factor = self.get_lr_factor((step.number - 0.5) / step_count)
            for group, peak_rate in zip(optimizer.param_groups, peak_rates, strict=True):
                group["lr"] = peak_rate * lr_factor
            torch.manual_seed(step.seed)
            loss = run_step(augment(images, np.random.default_rng(step.seed)), masks)
            training.log_loss(step.number, loss)
            if step.number in validation_steps:
                if not loss.isfinite():
                    raise StudyError(
                        f"training diverged (loss {loss.item()} at step {step.number}); "
                        "lower training.learning_rate"
                    )
                if training.validate and len(validation_steps) > 1:
                    state.update_best_weights(training.validate(model.eval()))
                    model.train()
            state.finish_step(is_last=step.number == step_count)
        if state.best_weights:
            model.load_state_dict(state.best_weights)

    def _create_step_function(
        self, model: Network, optimizer: torch.optim.Optimizer, training: TrainingSet
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """Return a function that trains on images and masks, and returns the loss."""
        device, temperature = model.runtime.device, training.temperature
        compute_loss = self.create_loss(training.labels, device)
        classes = torch.arange(training.labels.class_count, device=device)[:, None, None]

        def run_step(images: Tensor, masks: Tensor) -> Tensor:
            with DeterministicResizing():
                logits = model(images)
            loss = compute_loss(logits / temperature, (masks[:, None] == classes).float())
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            return loss.detach()

        return run_step


class BackboneLearner(NetworkLearner):
    """A `NetworkLearner` whose network contains a timm backbone.

    Attributes:
        encoder: The timm name of the backbone.
        weights: A local safetensors file for the backbone.
        pretrained: Whether the backbone starts from pretrained weights.
    """

    encoder: str
    weights: Path | None = None
    pretrained: bool = True

    @property
    def backbone_config(self) -> EncoderConfig:
        return EncoderConfig(name=self.encoder, weights=self.weights)

    def fetch_pretrained_weights(self, encoder: EncoderConfig) -> Path | None:
        return fetch_weights(self.backbone_config, WEIGHTS_KEY) if self.pretrained else None
