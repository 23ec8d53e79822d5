"""Selection strategies: the base classes, and one module for each method."""

from typing import Any

from pathal.common.errors import StrategyError
from pathal.strategies.base import Pool, Ranking, Strategy, Uncertainty

__all__ = ["BUILT_IN", "Pool", "Ranking", "Strategy", "StrategyError", "Uncertainty"]

# name -> ("module:Class" in this package, the parameter overrides that define an ablation)
BUILT_IN: dict[str, tuple[str, dict[str, Any]]] = {
    "random": ("baselines:Random", {}),
    "largest": ("baselines:Largest", {}),
    "entropy": ("uncertainty:Entropy", {}),
    "margin": ("uncertainty:Margin", {}),
    "certainty": ("uncertainty:Certainty", {}),
    "bald": ("uncertainty:Bald", {}),
    "coreset": ("coreset:Coreset", {}),
    "shal": ("shal:Shal", {}),
    "shal-no-fg": ("shal:Shal", {"foreground": False}),
    "shal-no-stage": ("shal:Shal", {"blend": 0.5}),
    "shal-no-class": ("shal:Shal", {"alpha": 0.0}),
    "openal": ("openal:OpenAl", {}),
    "openal-no-sw": ("openal:OpenAl", {"non_target_term": False}),
    "openal-no-st": ("openal:OpenAl", {"target_term": False}),
    "openal-no-miss": ("openal:OpenAl", {"candidates": 1.0}),
    "openal-only-miss": ("openal:OpenAl", {"target_term": False, "non_target_term": False}),
    "lfosa": ("lfosa:Lfosa", {}),
    "eaoa": ("eaoa:Eaoa", {}),
    "ra": ("representative_annotation:RepresentativeAnnotation", {}),
    "detector": ("detector:Detector", {}),
    "clasp": ("clasp:Clasp", {}),
    "maxherding": ("maxherding:MaxHerding", {}),
    "badge": ("badge:Badge", {}),
    "cover": ("cover:Cover", {}),
    "cover-no-uncertainty": ("cover:Cover", {"uncertainty": False}),
    "cover-no-rarity": ("cover:Cover", {"rarity": False}),
    "cover-no-coverage": ("cover:Cover", {"width": 0.0}),
}
