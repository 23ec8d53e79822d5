"""Trains the models of studies and campaigns, with seeding, warm starts and checkpoints."""

import json
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import cached_property

import safetensors.torch
from torch import Tensor

from pathal.benchmark.engine.loss_curve import LossRecorder
from pathal.benchmark.engine.model_cache import CacheEntry, ModelCache
from pathal.benchmark.engine.random_state import preserve_random_state, seed_global_generators
from pathal.benchmark.learners.contract import Inputs, Learner, Model, TrainingSet, build_model
from pathal.benchmark.learners.labels import Labels
from pathal.common.errors import StudyError
from pathal.common.hashing import hash_values
from pathal.common.rng import create_rng, derive_seed

_FULLY_SUPERVISED_STEP_MULTIPLIERS = (3, 9)
_UNVALIDATED_STEP_MULTIPLIER = 3
_CHECKPOINT_SUFFIX = ".checkpoint"

type _Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Trainer:
    """Trains `learner` with the random streams of `seed`."""

    learner: Learner
    inputs: Inputs
    seed: int
    validate: Callable[[Model], float] | None = None  # the primary metric on validation
    cache: CacheEntry | None = None  # receives the checkpoints of the model in training
    member_index: int = 0  # each member of an ensemble has its own random streams
    # The result of the last training, on its device, for the next round's warm start.
    _last_weights: dict[CacheEntry, _Weights] = field(default_factory=dict, repr=False)

    def create_lazy_model(
        self, label_keys: Sequence[object], get_labels: Callable[[int], Labels], cache: ModelCache
    ) -> LazyModel:
        """Return the model of round `len(label_keys)`.

        With `learner.warm_start`, its training starts from the model of the previous round, which
        is trained first unless it is cached.

        Args:
            label_keys: For each round, a JSON value that identifies all labels up to that round.
            get_labels: Returns all labels up to a round, counted from 1.
            cache: Stores the weights and the checkpoints.
        """
        round_number = len(label_keys)
        entry = self.get_cache_entry(label_keys, cache)
        trainer, labels = replace(self, cache=entry), get_labels(round_number)

        def train_model() -> Model:
            if not self.learner.warm_start:
                return trainer.fit(labels, round_number)
            weights = None
            if round_number > 1:
                previous = self.create_lazy_model(label_keys[:-1], get_labels, cache)
                weights = self._last_weights.get(previous.cache) or previous.model.state_dict()
            model = trainer.fit(labels, round_number, weights)
            self._last_weights.clear()
            self._last_weights[entry] = deepcopy(model.state_dict())  # a strategy can edit `model`
            return model

        return LazyModel(trainer, labels, round_number, entry, train_model)

    def get_cache_entry(self, label_keys: Sequence[object], cache: ModelCache) -> CacheEntry:
        """Return the entry in which `create_lazy_model` stores the model of `label_keys`."""
        dependencies = label_keys if self.learner.warm_start else label_keys[-1:]
        return cache.get_entry(self.seed, len(label_keys), dependencies)

    def fit(
        self,
        labels: Labels,
        round_number: int,
        initial_weights: _Weights | None = None,
        step_multiplier: float = 1,
        temperature: float = 1,
    ) -> Model:
        """Build a model and train it on `labels`, resuming from a checkpoint in `self.cache`.

        Args:
            labels: The training labels. If no tile has a label, the model stays untrained.
            round_number: Selects the random streams of initialisation and training.
            initial_weights: A `state_dict` to start from.
            step_multiplier: Multiplies the number of training steps.
            temperature: Divides the logits in the loss.

        Returns:
            The model in eval mode.

        Raises:
            StudyError: A weight is not finite after training.
        """
        member = f" member {self.member_index}" if self.member_index else ""
        seed_global_generators(derive_seed(self.seed, "initialise" + member, round_number))
        model = build_model(self.learner, self.inputs, labels.class_count)
        if initial_weights:
            model.load_state_dict(initial_weights)
        if labels := labels.drop_unlabelled_tiles():
            recorder = LossRecorder()
            rng = create_rng(self.seed, "train" + member, round_number)
            key = self.hash_training(labels, round_number, step_multiplier, temperature)
            store = _CheckpointFile(self.cache, key + _CHECKPOINT_SUFFIX) if self.cache else None
            training = TrainingSet(
                labels, rng, self.validate, step_multiplier, temperature, store, recorder.log_loss
            )
            self.learner.fit(model.train(), training)
            model.loss_curve = recorder.compute_curve()
        if not all(weights.isfinite().all() for weights in model.parameters()):
            raise StudyError("training diverged: a weight is not finite; lower the learning rate")
        return model.eval()

    def hash_training(
        self, labels: Labels, round_number: int, step_multiplier: float, temperature: float
    ) -> str:
        """Hash the learner, `member_index` and the arguments, to identify a training in `cache`."""
        learner_class = type(self.learner)
        learner = learner_class.__module__, learner_class.__qualname__, self.learner.model_dump()
        options = float(step_multiplier), float(temperature), labels.class_count
        return hash_values(learner, self.member_index, round_number, *options)

    def fit_to_convergence(self, labels: Labels) -> Model:
        """Train on `labels` with step multipliers 1, 3 and 9, and return the best model.

        Training stops at the first multiplier that does not improve the validation score.

        Without a validation cohort, train once with 3 times the steps.
        """
        if not self.validate:
            return self.fit(labels, 1, step_multiplier=_UNVALIDATED_STEP_MULTIPLIER)
        best_model = self.fit(labels, 1)
        best_score = self.validate(best_model)
        for step_multiplier in _FULLY_SUPERVISED_STEP_MULTIPLIERS:
            model = self.fit(labels, 1, step_multiplier=step_multiplier)
            if (score := self.validate(model)) <= best_score:
                break
            best_model, best_score = model, score
        return best_model


@dataclass(frozen=True)
class LazyModel:
    """The model of one round, which is loaded from `cache` or trained on first access."""

    trainer: Trainer
    labels: Labels
    round: int  # from 1; 0 if nothing is labelled
    cache: CacheEntry
    train_model: Callable[[], Model]
    file_name: str = "weights.safetensors"

    @property
    def _loss_file_name(self) -> str:
        return f"{self.file_name}.losses.json"

    def read_loss_curve(self) -> list[tuple[int, float]]:
        """Return the model's cached (step, loss) curve, or [] if none is cached."""
        return list(map(tuple, json.loads(self.cache.read_file(self._loss_file_name) or "[]")))

    @cached_property
    def model(self) -> Model:
        """The trained model in eval mode."""
        model: Model | None = None

        def train_and_serialize_model() -> bytes:
            nonlocal model
            model = self.train_model()
            self.cache.write_file(self._loss_file_name, json.dumps(model.loss_curve).encode())
            return safetensors.torch.save(
                {key: value.cpu().contiguous().clone() for key, value in model.state_dict().items()}
            )

        # Later random draws must be the same after a cache hit and after a cache miss.
        with preserve_random_state():
            content = self.cache.get_or_compute(self.file_name, train_and_serialize_model)
            if model is not None:
                self.cache.remove_files(f"*{_CHECKPOINT_SUFFIX}")
                return model
            model = build_model(self.trainer.learner, self.trainer.inputs, self.labels.class_count)
        model.load_state_dict(safetensors.torch.load(content))
        return model.eval()


@dataclass(frozen=True)
class _CheckpointFile:
    """Implements `CheckpointStore` with one file of a cache entry."""

    cache: CacheEntry
    name: str

    def last(self) -> bytes | None:
        return self.cache.read_file(self.name)

    def save(self, content: bytes) -> None:
        self.cache.write_file(self.name, content)
