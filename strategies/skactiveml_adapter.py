"""An adapter that passes a `Pool` to a scikit-activeml strategy as the arrays X and y."""

from inspect import signature
from typing import Any, ClassVar, Self

import numpy as np
import skactiveml.pool
from pydantic import Field, create_model
from scipy.special import softmax
from skactiveml.base import SkactivemlClassifier
from skactiveml.classifier import SklearnClassifier
from sklearn.linear_model import LogisticRegression, Ridge
from threadpoolctl import threadpool_limits

from pathal.common.errors import StrategyError
from pathal.common.types import FloatArray, IndexArray
from pathal.strategies.base import Pool, Ranking, Strategy, normalize_rows

_CLASSIFIER_PARAMETERS = ("clf", "estimator")  # the names of the classifier in `query`
# Constructor parameters that the adapter sets or that take Python objects; users set the others.
_HIDDEN_PARAMETERS = {
    *("missing_label", "random_state", "classes", "n_classes", "base_regressor", "distance_func"),
    *("cluster_algo", "n_cluster_param_name", "clf_embedding_flag_name", "predict_dict"),
    *("sample_predictions_method_name", "sample_predictions_dict"),
}
# Without a metric, ProbabilisticAL requires a classifier that estimates local label frequencies.
_DEFAULT_OVERRIDES = {"ProbabilisticAL": {"metric": "rbf"}}
_MAX_CANDIDATES_OVERRIDES = {"Quire": 500}  # its run time is cubic in the candidate count


class SkactivemlAdapter(Strategy):
    """A strategy that represents each unit by its tiles' mean feature and mean prediction.

    Attributes:
        library_class: The strategy class of scikit-activeml.
        max_candidates: The sample size for larger pools; several methods need quadratic memory.
    """

    uses_features = True
    library_class: ClassVar[Any]

    max_candidates: int = Field(4000, ge=1)

    def rank(self, pool: Pool) -> Ranking:
        features = normalize_rows(pool.unit_sum(pool.evidence.context()).astype(np.float64))
        labels = _compute_unit_labels(pool)
        model_arguments = self._create_model_arguments(pool, features)
        selected: dict[int, float] = {}
        budget = pool.budget
        # The library ignores costs, so request batches of the expected affordable size repeatedly.
        while len(candidates := np.flatnonzero(np.isnan(labels) & (pool.costs <= budget))):
            batch_size = int(np.clip(budget // pool.costs[candidates].mean(), 1, len(candidates)))
            sample = pool.rng.permutation(candidates)[: max(self.max_candidates, 2 * batch_size)]
            units = np.concatenate([np.flatnonzero(~np.isnan(labels)), sample])
            method = self._create_method(len(pool.classes), int(pool.rng.integers(2**31)))
            indices = _run_query(
                method, features[units], labels[units], batch_size, model_arguments
            )
            for unit in units[indices].tolist():
                if unit not in selected and pool.costs[unit] <= budget:
                    # The score is the reciprocal rank, as utilities change with each selection.
                    selected[unit] = 1 / (len(selected) + 1)
                    labels[unit] = len(pool.classes)
                    budget -= int(pool.costs[unit])
        return Ranking.of_picks(pool, selected)

    def _create_model_arguments(self, pool: Pool, features: FloatArray) -> dict[str, Any]:
        """Return the keyword arguments that pass a model to `library_class.query`."""
        parameters = signature(self.library_class.query).parameters
        if "discriminator" in parameters:  # it classifies units as labelled or unlabelled
            return {"discriminator": SklearnClassifier(LogisticRegression())}
        if "ensemble" in parameters:
            committee = [
                PrecomputedClassifier(features[pool.candidates], _predict_with_member(pool, index))
                for index in range(self.model_dump()["members"])
            ]
            return {"ensemble": committee, "fit_ensemble": False}
        for name in _CLASSIFIER_PARAMETERS:
            if name in parameters:
                probabilities = _average_over_candidates(
                    pool, pool.evidence.uncertainty().class_share
                )
                classifier = PrecomputedClassifier(features[pool.candidates], probabilities)
                return {name: classifier, f"fit_{name}": False}
        return {}

    def _create_method(self, class_count: int, seed: int) -> Any:
        arguments = self.model_dump(exclude={"max_candidates", "members"})
        # Clue and DropQuery do not pass `random_state` to k-means.
        cluster_arguments = {"random_state": seed} | (arguments.get("cluster_algo_dict") or {})
        adapter_arguments = {
            "random_state": seed,
            "cluster_algo_dict": cluster_arguments,
            "n_classes": class_count,
            "classes": np.arange(class_count + 1),
        }
        parameters = signature(self.library_class).parameters
        arguments |= {key: value for key, value in adapter_arguments.items() if key in parameters}
        return self.library_class(**arguments)


class PrecomputedClassifier(SkactivemlClassifier):  # type: ignore[misc]
    """A classifier that looks up the study model's `probabilities` by the rows of `features`.

    For other vectors, such as DropQuery's with features dropped, it uses a ridge regression on the
    log-probabilities, because the study's model cannot be applied to feature vectors.
    """

    def __init__(self, features: FloatArray, probabilities: FloatArray) -> None:
        super().__init__(classes=np.arange(probabilities.shape[1]))
        self.features, self.probabilities = features, probabilities
        self.classes_ = self.classes
        self._index_by_row = {row.tobytes(): index for index, row in enumerate(features)}
        self._surrogate = Ridge(alpha=1e-3).fit(features, np.log(probabilities.clip(1e-12)))

    def fit(self, X: FloatArray, y: FloatArray, sample_weight: Any = None) -> Self:
        return self  # the study's model is already trained

    def predict_proba(self, X: FloatArray) -> FloatArray:
        indices = np.array([self._index_by_row.get(row.tobytes(), -1) for row in X])
        estimates = softmax(self._surrogate.predict(X), axis=1)
        return np.asarray(np.where(indices[:, None] >= 0, self.probabilities[indices], estimates))

    def predict(self, X: FloatArray) -> IndexArray:
        return np.asarray(self.predict_proba(X).argmax(1))


def create_adapter_class(name: str, summary: str) -> type[SkactivemlAdapter]:
    """Create a strategy class whose fields are the parameters of `skactiveml.pool.<name>`."""
    library_class = getattr(skactiveml.pool, name)
    defaults = {key: value.default for key, value in signature(library_class).parameters.items()}
    defaults |= _DEFAULT_OVERRIDES.get(name, {})
    fields: dict[str, Any] = {
        key: (Any, default) for key, default in defaults.items() if key not in _HIDDEN_PARAMETERS
    }
    if name in _MAX_CANDIDATES_OVERRIDES:
        fields["max_candidates"] = (int, Field(_MAX_CANDIDATES_OVERRIDES[name], ge=1))
    query_parameters = signature(library_class.query).parameters
    if "ensemble" in query_parameters:
        fields["members"] = (int, Field(5, ge=2))
    adapter_class = create_model(
        name, __base__=SkactivemlAdapter, __module__=__name__, __doc__=summary, **fields
    )
    adapter_class.library_class = library_class
    adapter_class.needs_labels = any(
        key in query_parameters for key in (*_CLASSIFIER_PARAMETERS, "discriminator", "ensemble")
    )
    return adapter_class


def _compute_unit_labels(pool: Pool) -> FloatArray:
    """Return each unit's majority class, the extra class C if it has none, or NaN if unlabelled."""
    fractions = pool.unit_sum(pool.labels)
    labels = np.where(fractions.any(1), fractions.argmax(1), len(pool.classes))
    return np.where(pool.labelled, labels, np.nan)


def _predict_with_member(pool: Pool, member_index: int) -> FloatArray:
    """Return each candidate's mean class probabilities from the model `member_index`."""
    model = pool.evidence.train_model(member_index=member_index)
    tile_probabilities = np.zeros((len(pool.unit_of_tile), len(pool.classes)))
    for tiles, probabilities in pool.evidence.probabilities(model):
        tile_probabilities[tiles] = probabilities.mean((2, 3))
    return _average_over_candidates(pool, tile_probabilities)


def _average_over_candidates(pool: Pool, tile_probabilities: FloatArray) -> FloatArray:
    """Average `tile_probabilities` per candidate, and append a zero column for class C."""
    sums = pool.unit_sum(tile_probabilities)[pool.candidates]
    sums = np.pad(sums.astype(np.float64), [(0, 0), (0, 1)])
    return np.asarray(sums / sums.sum(1, keepdims=True))


def _run_query(
    method: Any,
    features: FloatArray,
    labels: FloatArray,
    batch_size: int,
    model_arguments: dict[str, Any],
) -> IndexArray:
    try:
        with threadpool_limits(1, "openmp"):  # multithreaded k-means is nondeterministic
            return np.asarray(
                method.query(features, labels, batch_size=batch_size, **model_arguments)
            )
    except Exception as error:  # the library validates its parameters only in `query`
        raise StrategyError(
            f"scikit-activeml's {type(method).__name__} failed: {error}\n"
            "Check its parameters against the library's documentation, or omit the strategy."
        ) from error
