"""Converts the records of runs to MLflow's metrics, without any I/O."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from pathal.common.hashing import hash_values
from pathal.common.study_format import RoundRecord
from pathal.reports.statistics import compute_aulc

_MAX_KEY_LENGTH = 250

type History = Sequence[RoundRecord]


class MetricPoint(NamedTuple):
    """One value of a metric. `time` is in seconds since the epoch, or None if it is unknown."""

    key: str
    value: float
    step: int = 0
    time: float | None = None


def escape_key(name: str, allowed_characters: str = "") -> str:
    """Replace each character of `name` that MLflow may reject by `_HEX_`.

    The mapping is injective unless `allowed_characters`, which are left unescaped, include `_`.
    """
    return "".join(
        char if char.isalnum() or char in f"- {allowed_characters}" else f"_{ord(char):x}_"
        for char in name
    )


def shorten_key(key: str) -> str:
    """Replace the end of `key` by a hash if it exceeds MLflow's limit."""
    if len(key) <= _MAX_KEY_LENGTH:
        return key
    suffix = f"_{hash_values(key)}"
    return key[: _MAX_KEY_LENGTH - len(suffix)] + suffix


def get_area_key(cohort: str) -> str:
    """Return the key of the area under the learning curve on `cohort`."""
    return f"{escape_key(cohort)}/area"


def get_time_range(histories: Sequence[History]) -> tuple[float | None, float | None]:
    """Return the earliest start and the latest end of the rounds in `histories`."""
    times = [time for history in histories for item in history for time in item.get("times", ())]
    return min(times, default=None), max(times, default=None)


def compute_areas(history: History, metric: str) -> dict[str, float]:
    """Return the area under the curve of `metric` for each cohort that every round scored."""
    curves = defaultdict(list)
    for record in history:
        for cohort, class_name, name, value in record["scores"]:
            if (class_name, name) == ("all", metric) and cohort != "query":
                curves[cohort].append(value)
    budgets = [record["budget"] for record in history]
    return {
        cohort: float(compute_aulc(curve, budgets))
        for cohort, curve in curves.items()
        if len(curve) == len(budgets)
    }


def list_run_points(history: History, skipped_count: int) -> list[MetricPoint]:
    """Return the metrics of the rounds in `history` after the first `skipped_count`."""
    points, step_offset = [], 0
    for number, record in enumerate(history, 1):
        losses, (_, time) = record.get("losses", []), get_time_range([[record]])
        if number > skipped_count:
            points += [MetricPoint(*item, number, time) for item in _get_values(record).items()]
            points += [
                MetricPoint("train/loss_by_step", loss, step_offset + step, time)
                for step, loss in losses
            ]
        step_offset += losses[-1][0] if losses else 0
    return points


def list_mean_points(histories: Sequence[History]) -> list[MetricPoint]:
    """Average each round's metrics. As in the report, a shorter run keeps its last values."""
    points = []
    for number in range(1, max(map(len, histories), default=0) + 1):
        records = [history[:number][-1] for history in histories]
        values = defaultdict(list)
        for record in records:
            for key, value in _get_values(record).items():
                values[key].append(value)
        _, time = get_time_range([records])
        points += [MetricPoint(key, fmean(items), number, time) for key, items in values.items()]
    return points


def _get_values(record: RoundRecord) -> dict[str, float]:
    values: dict[str, float] = {key: record[key] for key in ("budget", "units", "tiles")}
    for cohort, class_name, metric, value in record["scores"]:
        suffix = "" if class_name == "all" else f"/{escape_key(class_name)}"
        values[f"{escape_key(cohort)}/{metric}{suffix}"] = value
    if losses := record.get("losses"):
        values["train/loss"] = losses[-1][1]
    if times := record.get("times"):
        values["seconds"] = times[1] - times[0]
    return values
