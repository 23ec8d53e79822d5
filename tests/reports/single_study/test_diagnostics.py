import numpy as np
import pandas as pd
import pytest
from synthetic_results import build_report, get_item_names, write_offset_study

from pathal.common.errors import ReportError

DIAGNOSTIC_PLOTS = {"bald", "hardest", "selected"}


@pytest.fixture
def study_directory(tmp_path):
    """Create a directory with the diagnostics of SHAL's seed 3, and no results."""
    (directory := tmp_path / "diagnostics/shal").mkdir(parents=True)
    pd.DataFrame({"bald": [0.1, 0.3]}).to_parquet(directory / "seed-3-round-1.parquet")
    (directory / "seed-0-round-1 (1).parquet").write_text("an unrelated copy")
    np.savez(directory / "examples.npz", origin=["p", "3", "1"], focus=[])
    return tmp_path


@pytest.mark.parametrize(
    ("strategies", "seed_count", "expected"),
    [
        (["random", "shal"], 4, DIAGNOSTIC_PLOTS),
        (["random", "shal"], 3, set()),
        (["random"], 4, set()),
    ],
)
def test_diagnostic_plots_require_run_in_results(study_directory, strategies, seed_count, expected):
    write_offset_study(study_directory, dict.fromkeys(strategies, 0), seed_count)
    assert get_item_names(build_report(study_directory)) & DIAGNOSTIC_PLOTS == expected


@pytest.mark.parametrize("name", ["seed-3-round-1.parquet", "examples.npz"])
def test_diagnostic_plots_raise_on_truncated_file(study_directory, name):
    path = study_directory / "diagnostics/shal" / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(ReportError, match=f"{name} is corrupt"):
        build_report(write_offset_study(study_directory, {"shal": 0}, seed_count=4))
