"""Saves and restores the state of a training as named tensors, for safetensors files."""

import copy
import math
import time
from collections.abc import Mapping

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from pathal.benchmark.learners.contract import CheckpointStore

CHECKPOINT_INTERVAL_SECONDS = 60.0


class CheckpointTimer:
    """Limits how often checkpoints are saved."""

    def __init__(self) -> None:
        self._start_time = time.monotonic()

    def is_due(self) -> bool:
        """Return whether CHECKPOINT_INTERVAL_SECONDS have elapsed, and restart the timer if so."""
        is_due = time.monotonic() - self._start_time >= CHECKPOINT_INTERVAL_SECONDS
        if is_due:
            self._start_time = time.monotonic()
        return is_due


class TrainingState:
    """Tracks the step count and the best weights. It resumes from `store` and saves to it."""

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, store: CheckpointStore | None
    ) -> None:
        self._model, self._optimizer, self._store = model, optimizer, store
        self._timer, self._has_checkpoint = CheckpointTimer(), False
        self.completed_steps, self._best_score = 0, -math.inf
        self.best_weights: dict[str, Tensor] = {}
        if store and (content := store.last()):
            tensors = safetensors.torch.load(content)
            restore_checkpoint(model, optimizer, tensors)
            self.completed_steps, self._best_score = int(tensors["steps"]), float(tensors["score"])
            self.best_weights, self._has_checkpoint = _select_prefix("best", tensors), True

    def update_best_weights(self, score: float) -> None:
        """Copy the model's current weights if `score` exceeds all earlier scores."""
        if score > self._best_score:
            self.best_weights, self._best_score = copy.deepcopy(self._model.state_dict()), score

    def finish_step(self, is_last: bool) -> None:
        """Increment `completed_steps`, and save a checkpoint if the interval has elapsed.

        A training that has a checkpoint also saves its last step, because the fully supervised
        baseline consists of several trainings and may be interrupted in the next one.
        """
        self.completed_steps += 1
        if self._store and (self._timer.is_due() or (is_last and self._has_checkpoint)):
            tensors = create_checkpoint(self._model, self._optimizer)
            tensors |= _copy_with_prefix("best", self.best_weights)
            tensors["steps"] = torch.tensor(self.completed_steps)
            tensors["score"] = torch.tensor(self._best_score, dtype=torch.float64)
            self._store.save(safetensors.torch.save(tensors))
            self._has_checkpoint = True


def create_checkpoint(model: nn.Module, optimizer: Optimizer) -> dict[str, Tensor]:
    """Return CPU copies of the state of `model` and `optimizer`."""
    tensors = _copy_with_prefix("model", model.state_dict())
    for index, moments in optimizer.state_dict()["state"].items():
        tensors |= _copy_with_prefix(f"moments/{index}", moments)
    return tensors


def restore_checkpoint(
    model: nn.Module, optimizer: Optimizer, tensors: Mapping[str, Tensor]
) -> None:
    """Load a result of `create_checkpoint` into `model` and `optimizer`."""
    model.load_state_dict(_select_prefix("model", tensors))
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    state = optimizer.state_dict()
    for key, tensor in _select_prefix("moments", tensors).items():
        index, moment_name = key.split("/")
        if moment_name != "step":  # a fused optimizer requires the parameter's memory layout
            tensor = torch.empty_like(parameters[int(index)]).copy_(tensor)
        state["state"].setdefault(int(index), {})[moment_name] = tensor
    optimizer.load_state_dict(state)


def _copy_with_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {
        f"{prefix}/{key}": tensor.to("cpu", memory_format=torch.contiguous_format, copy=True)
        for key, tensor in tensors.items()
    }


def _select_prefix(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose keys start with `prefix/`, with that prefix removed."""
    start = f"{prefix}/"
    return {key.removeprefix(start): x for key, x in tensors.items() if key.startswith(start)}
