"""Creates the dataset, learner and strategies that a config names."""

from copy import deepcopy

from pathal import strategies
from pathal.benchmark.config import registry
from pathal.benchmark.config.schema import Config, validate_config
from pathal.datasets import Dataset
lazy from pathal.benchmark.learners.contract import Learner


def create_dataset(config: Config) -> Dataset:
    """Create `config.dataset` with `config.options`, rooted at `config.data`."""
    dataset_class: type[Dataset] = registry.load_class("dataset", config.dataset)
    return validate_config(dataset_class, config.options | {"root": config.data}, "options.")


def create_learner(config: Config) -> Learner:
    """Create `config.learner` with the parameters in `config.training`."""
    learner_class: type[Learner] = registry.load_class("learner", config.learner)
    return validate_config(learner_class, config.training, "training.")


def create_strategy(config: Config, name: str, reload: bool = False) -> strategies.Strategy:
    """Create the strategy `name` with the parameters in `config.strategy[name]`.

    With `reload`, a user's file is executed again, so that the class holds no earlier state.
    """
    parameters = deepcopy(config.strategy.get(name, {}))
    parameters.pop("base", None)
    base_name = config.get_strategy_base(name)
    _, ablation = strategies.BUILT_IN.get(base_name, ("", {}))
    strategy_class: type[strategies.Strategy] = registry.load_class("strategy", base_name, reload)
    return validate_config(strategy_class, ablation | parameters, f"strategy.{name}.")
