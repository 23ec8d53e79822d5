"""Presets, which override a dataset's defaults and are overridden by the user's settings."""

from typing import Any

# Preset name -> (the task that it requires, its settings).
PRESETS: dict[str, tuple[str | None, dict[str, Any]]] = {
    "default": (None, {}),
    "shal-paper": (
        "segmentation",
        {
            "learner": "unetpp",
            "strategies": "random,entropy,bald,coreset,shal,shal-no-fg,shal-no-stage,shal-no-class",
            "segmentation": {"unannotated": "background", "true_mask_filter": True},
            "training": {"warm_start": True},
            "report": {"cohort": "validation"},
        },
    ),
    "openal-paper": (
        "openset",
        {
            "learner": "resnet18",
            "strategies": "random,entropy,certainty,coreset,ra,lfosa,openal,openal-no-sw,"
            "openal-no-st,openal-no-miss,openal-only-miss",
        },
    ),
}

# (preset, learner) -> the `[training]` settings that apply to that learner only.
PRESET_TRAINING: dict[tuple[str, str], dict[str, Any]] = {
    ("shal-paper", "unetpp"): {"stain_augmentation": False},
    ("openal-paper", "resnet18"): {
        "epochs": 100,
        "pretrained": False,
        "decay": False,
        "stain_augmentation": False,
    },
}

# The default budget of each non-default `budget.query`. A dataset's `variants` override it.
QUERY_DEFAULTS: dict[str, dict[str, Any]] = {
    "tile": {"budget": {"initial": "2%", "step": ["2%", "2%", "4%", "5%", "10%", "10%", "15%"]}},
    "point": {
        "budget": {"initial": 20, "step": [20, 30, 30, 50, 50, 100, 100, 150, 150, 150, 150]}
    },
}
