"""Formatting of the component listing that `pathal list` prints."""

from typing import Any

from pathal import strategies
from pathal.benchmark.config import registry
from pathal.benchmark.config.presets import PRESETS
from pathal.benchmark.learners.encoders.registry import ENCODER_SUMMARIES
from pathal.strategies import skactiveml_registry


def format_listing() -> str:
    """Return one line for each strategy, dataset, learner, encoder and preset, in sections."""
    sections = {
        "Strategies": _format_components("strategy"),
        "Strategies of scikit-activeml, with the extra `rivals`": [
            f"{registry.SKACTIVEML_PREFIX + name:36}{summary}"
            for name, summary in skactiveml_registry.SUMMARIES.items()
        ],
        "Datasets": _format_components("dataset"),
        "Learners": _format_components("learner"),
        "Encoders, for --set encoder.name=NAME": [
            f"{name:36}{summary}" for name, summary in ENCODER_SUMMARIES.items()
        ],
        "Presets": [f"{name:22}{task or 'both'}" for name, (task, _) in PRESETS.items()],
    }
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items())


def _format_components(component_type: str) -> list[str]:
    return [
        _format_component(name, registry.load_class(component_type, name))
        for name in registry.get_registered_classes(component_type)
    ]


def _format_component(name: str, component_class: Any) -> str:
    tasks = getattr(component_class, "tasks", None) or (component_class.task,)
    summary = (component_class.__doc__ or "").partition("\n")[0]
    _, overrides = strategies.BUILT_IN.get(name, ("", {}))
    if overrides:
        summary = f"Ablation: {', '.join(f'{key} = {value}' for key, value in overrides.items())}."
    return f"{name:22}{tasks[0] if len(tasks) == 1 else 'both':14}{summary}"
