"""Measures how closely a repeated study agrees with the original."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from pathal.benchmark.study.directory import Run, Study
from pathal.common.study_format import FULLY_SUPERVISED, RoundRecord, list_patient_scores
lazy from pathal.reports.comparison import create_comparison
lazy from pathal.reports.results import read_results

_DETAIL_TOLERANCE_FACTOR = 10  # a rare class or one patient has few pixels
_VERDICTS = {1: "better", 0: "no evidence", -1: "worse"}
_COST_TOLERANCE = 1e-6  # costs follow from the selected units, up to rounding

type _Scores = dict[tuple[str, ...], float]


@dataclass(frozen=True, order=True)
class ScoreDifference:
    """The absolute difference of one score, which is infinite if only one study has it."""

    value: float = 0
    location: str = ""


@dataclass(frozen=True)
class Agreement:
    """The differences between two studies.

    Attributes:
        tolerance: The largest accepted difference of a cohort's score over all classes.
        round_count: The number of compared rounds.
        differing_rounds: The rounds that selected another set of units, or at another cost.
        overall_difference: The largest difference of a cohort's score over all classes.
        detail_difference: The largest difference of one class's or one patient's score.
        verdicts: Each strategy's verdict against the control, in the original and the repeat.
    """

    tolerance: float
    round_count: int
    differing_rounds: list[str]
    overall_difference: ScoreDifference
    detail_difference: ScoreDifference
    verdicts: dict[str, tuple[str, str]]

    @property
    def detail_tolerance(self) -> float:
        """The largest accepted difference of one class's or one patient's score."""
        return _DETAIL_TOLERANCE_FACTOR * self.tolerance

    @property
    def do_curves_agree(self) -> bool:
        """Whether `overall_difference` and `detail_difference` are within their tolerances."""
        return (
            self.overall_difference.value <= self.tolerance
            and self.detail_difference.value <= self.detail_tolerance
        )

    @property
    def changed_verdicts(self) -> dict[str, tuple[str, str]]:
        """The entries of `verdicts` that differ between the original and the repeated study."""
        return {name: pair for name, pair in self.verdicts.items() if pair[0] != pair[1]}

    @property
    def is_accepted(self) -> bool:
        """Whether the selections, the curves and the verdicts all agree."""
        return self.do_curves_agree and not self.differing_rounds and not self.changed_verdicts


def compare_studies(
    original: Study, repeat: Study, runs: Sequence[Run], tolerance: float
) -> Agreement:
    """Compare the rounds of `runs`, and the verdicts that follow from each study's results.csv."""
    round_count, differing_rounds = 0, []
    overall_difference = detail_difference = ScoreDifference()
    has_patient_scores = original.read_metadata().has_patient_scores
    for name, seed in runs:
        histories = original.read_history(name, seed), repeat.read_history(name, seed)
        for round_number, (old, new) in enumerate(zip_longest(*histories), 1):
            round_count += 1
            label = f"{name}, seed {seed}, round {round_number}"
            if not (old and new and _is_same_selection(old, new)):
                differing_rounds.append(label)
            if not (old and new):
                continue
            scores = _get_overall_scores(old), _get_overall_scores(new)
            overall_difference = max([overall_difference, *_subtract_scores(label, *scores)])
            details = (_get_detail_scores(record, has_patient_scores) for record in (old, new))
            detail_difference = max([detail_difference, *_subtract_scores(label, *details)])
    old_verdicts, new_verdicts = _compute_verdicts(original), _compute_verdicts(repeat)
    verdicts = {name: (old, new_verdicts.get(name, "none")) for name, old in old_verdicts.items()}
    return Agreement(
        tolerance, round_count, differing_rounds, overall_difference, detail_difference, verdicts
    )


def _is_same_selection(old: RoundRecord, new: RoundRecord) -> bool:
    def get_costs(record: RoundRecord) -> _Scores:
        totals = record["budget"], record["units"], record["tiles"], record["mm2"] or 0
        costs: _Scores = {(str(index),): total for index, total in enumerate(totals)}
        return costs | {tuple(row[:3]): row[3] for row in record["scores"] if row[0] == "query"}

    differences = _subtract_scores("", get_costs(old), get_costs(new))
    has_same_costs = all(difference.value < _COST_TOLERANCE for difference in differences)
    return has_same_costs and old["picks"].keys() == new["picks"].keys()


def _get_overall_scores(record: RoundRecord) -> _Scores:
    return {tuple(x[:3]): x[3] for x in record["scores"] if x[0] != "query" and x[1] == "all"}


def _get_detail_scores(record: RoundRecord, includes_patients: bool) -> _Scores:
    rows = [row for row in record["scores"] if row[0] != "query" and row[1] != "all"]
    rows += list_patient_scores(record) if includes_patients else []
    return {tuple(row[:3]): row[3] for row in rows}


def _subtract_scores(label: str, old: _Scores, new: _Scores) -> Iterator[ScoreDifference]:
    for key in old.keys() | new.keys():
        difference = abs(old.get(key, math.nan) - new.get(key, math.nan))
        value = math.inf if math.isnan(difference) else difference
        yield ScoreDifference(value, f"{label}: {' '.join(key)}")


def _compute_verdicts(study: Study) -> dict[str, str]:
    if not any(run[0] != FULLY_SUPERVISED and study.is_finished(*run) for run in study.list_runs()):
        return {}
    comparison = create_comparison(read_results(study.directory))
    return {name: _VERDICTS[value.sign] for name, value in comparison.control_differences.items()}
