from pathlib import Path

import pytest

from pathal.benchmark.study.agreement import Agreement, ScoreDifference
from pathal.benchmark.verification import Mismatch, VerificationResult
from pathal.cli import benchmark
from pathal.common.errors import StudyError


def test_verify_prints_run_counts_and_changes(monkeypatch, capsys):
    result = VerificationResult(4, 2, changes=["torch was 1 and is now 2"])
    monkeypatch.setattr(benchmark, "verify_study", lambda *_: result)
    benchmark.verify(Path("study"), exact=True)
    expected = "Verified: repeated a sample of 2 from 4 runs. They are identical.\n  though torch was 1 and is now 2\n"
    assert capsys.readouterr().out == expected


@pytest.mark.parametrize(
    ("kind", "message"),
    [("stale_table", "Move it away"), ("data", "the data changed"), ("rerun", "changed:\n  seeds")],
)
def test_verify_raises_with_first_mismatch(monkeypatch, kind, message):
    result = VerificationResult(4, 4, Mismatch(kind, Path("table.csv"), "a,1", None), ["seeds"])
    monkeypatch.setattr(benchmark, "verify_study", lambda *_: result)
    with pytest.raises(StudyError, match=r"(?s)NOT verified.*table\.csv.*a,1.*no line") as caught:
        benchmark.verify(Path("study"))
    assert message in str(caught.value)


def test_verify_error_reports_selection_curve_and_verdict_agreement(monkeypatch):
    differences = ScoreDifference(0.02, "shal, seed 1"), ScoreDifference(0.003, "other")
    agreement = Agreement(0.001, 12, ["shal, round 2"], *differences, {"shal": ("worse", "worse")})
    result = VerificationResult(4, 4, changes=["cpu"], agreement=agreement)
    monkeypatch.setattr(benchmark, "verify_study", lambda *_: result)
    with pytest.raises(StudyError) as caught:
        benchmark.verify(Path("study"))
    assert str(caught.value).splitlines() == [
        "NOT verified: repeated all 4 runs.",
        "  Selections: DIFFER in 1 of 12 rounds, first in shal, round 2",
        "  Curves:     DIFFER; overall scores differ by at most 0.02 (tolerance 0.001), in shal, seed 1; those of a class or patient by at most 0.003 (tolerance 0.01)",
        "  Verdicts:   agree for every strategy",
        "What changed:",
        "  cpu",
    ]
