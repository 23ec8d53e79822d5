"""The supported strategies of scikit-activeml. Loading one requires the extra `rivals`."""

from functools import cache
from importlib.util import find_spec

from pathal.common.errors import StrategyError
from pathal.strategies.base import Strategy
lazy from pathal.strategies.skactiveml_adapter import create_adapter_class

# Class name -> summary for `pathal list`. These need only features, labels and models' outputs.
SUMMARIES = {
    "TypiClust": "The most typical member of each cluster that has no label.",
    "ProbCover": "The units with the most uncovered neighbors within a radius.",
    "DropQuery": "Clusters of the units whose class changes when features are dropped.",
    "Falcun": "Small margins, spread over the predicted probabilities.",
    "Clue": "The centers of k-means clusters, weighted by entropy.",
    "ContrastiveAL": "Predictions that differ from those of labelled neighbors.",
    "DiscriminativeAL": "The units that a classifier best tells from the labelled ones.",
    "ProbabilisticAL": "The largest expected gain in accuracy nearby.",
    "CostEmbeddingAL": "Uncertainty in an embedding of the costs of errors.",
    "Quire": "Informative and representative, by a kernel model.",
    "GreedySamplingX": "The farthest from all that is labelled, starting in the middle.",
    "CoreSet": "Greedy k-center.",
    "MaxHerding": "Greedy coverage with a kernel.",
    "Badge": "k-means++ seeding on gradient embeddings.",
    "QueryByCommittee": "The predictions on which a committee of models disagrees the most.",
    "GreedyBALD": "The highest mutual information, by a committee of models.",
    "BatchBALD": "The batch with the highest joint mutual information, by a committee.",
    "UncertaintySampling": "The least confident predictions.",
    "RandomSampling": "Uniformly at random.",
}


@cache
def load_strategy_class(name: str) -> type[Strategy]:
    """Return the adapter class for scikit-activeml's strategy `name`, such as "TypiClust"."""
    if name not in SUMMARIES:
        raise StrategyError(
            f"unsupported scikit-activeml strategy {name!r}: only those that need just features "
            f"and classifiers' predictions are supported; choose from {', '.join(SUMMARIES)}"
        )
    if not find_spec("skactiveml"):
        raise StrategyError(f"skactiveml:{name} needs the rivals extra: pip install '.[rivals]'")
    return create_adapter_class(name, SUMMARIES[name])
