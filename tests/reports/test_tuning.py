import pandas as pd
import pytest

from pathal.common.errors import PathalError
from pathal.reports.tuning import TrialResult, write_tuning_report


def test_write_tuning_report_does_not_overwrite_modified_table(tmp_path):
    trials = [
        TrialResult(number, {"alpha": number / 2}, [0.5 + number / 10, 0.6], is_pruned=number == 2)
        for number in range(3)
    ]
    assert "alpha = 0.5" in write_tuning_report(tmp_path, trials, trials[1], is_synthetic=False)
    assert pd.read_csv(tmp_path / "trials.csv")["minus untuned"].tolist() == [0, 0.05, 0.1]
    (tmp_path / "trials.csv").write_text("my notes")
    with pytest.raises(PathalError, match=r"trials\.csv"):
        write_tuning_report(tmp_path, trials, trials[1], is_synthetic=False)
    assert (tmp_path / "trials.csv").read_text() == "my notes"
