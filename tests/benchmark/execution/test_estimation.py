"""Tests that the counts of `--dry-run` equal those of the executed study."""

import pytest
from files import write_dataset
from studies import make_settings
from tiny_encoders import create_tiny_encoder

from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.execution.estimation import compute_round_sizes, estimate_study
from pathal.benchmark.settings import resolve


@pytest.mark.parametrize(
    "budget",
    [
        {"query": "patient", "initial": "50%", "step": 100},
        {"query": "tile", "initial": 10, "step": 5},
        {"query": "point", "initial": 500, "step": 500},
    ],
)
def test_estimate_study_reports_actual_budgets(tmp_path, budget):
    """Check the estimated budgets when the split adds test patients to the declared one."""
    overrides = {
        "budget": budget,
        "strategies": ["random"],
        "encoder": create_tiny_encoder(tmp_path),
    }
    config = resolve(
        **make_settings("lab", data=write_dataset(tmp_path, splits=["test"]), **overrides)
    )
    budgets = ", ".join(map(str, ExperimentContext(config).get_seed_context(0).budget_schedule))
    assert f"at budgets {budgets}\n" in estimate_study(config, tmp_path / "study")


def test_compute_round_sizes_counts_tiles_of_selected_units():
    def get_first_round_size(**budget):
        size = compute_round_sizes(
            resolve(budget=budget), patient_count=10, tile_count=100, tile_size=8
        )[0]
        return size.budget, size.training_tile_count, size.scored_tile_count

    assert get_first_round_size(query="patient", initial=2) == (2, 20, 80)
    assert get_first_round_size(query="patient", unit="tile", initial=30) == (30, 30, 70)
    assert get_first_round_size(query="tile", initial="30%") == (30, 30, 70)
    # Two points share a tile with probability 0.01, and 100 points hit 1 - 1/e of the tiles.
    expected = pytest.approx((2, 1.99, 63.4), abs=0.01)
    assert get_first_round_size(query="point", initial=2, candidates=98) == expected


def test_estimate_study_counts_trainings_and_writes_nothing(tmp_path):
    text = estimate_study(resolve(**make_settings("segmentation")), tmp_path / "study")
    # Per seed: the first model, the fully supervised model, and two rounds of three strategies.
    assert "8 to do of 8" in text and "Trainings:  16, at budgets 3, 6, 9" in text
    assert not list(tmp_path.iterdir())
