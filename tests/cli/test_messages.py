"""Tests of the messages of the campaign commands."""

import pytest

from pathal.campaign.evaluation import Evaluation
from pathal.campaign.state import Interval, Quality
from pathal.cli.messages import format_gain_summary


@pytest.mark.parametrize(
    ("gain", "width", "expected"),
    [
        ((0.0, -0.02, 0.02), 0.1, "stopped helping"),
        ((0.0, 0.0, 0.0), 0.6, "not clear"),
        ((0.0, -0.1, 0.1), 0.1, "not clear"),
        ((0.06, 0.02, 0.1), 0.1, "still helping"),
    ],
)
def test_format_gain_summary_classifies_gain_interval(gain, width, expected):
    mean = Interval(value=0.6, low=0.6 - width / 2, high=0.6 + width / 2)
    quality = Quality(metric="Dice", mean=mean, by_class={}, learned_from="", scored_on="")
    value, low, high = gain
    evaluation = Evaluation(quality, Interval(value=value, low=low, high=high))
    assert expected in format_gain_summary(evaluation)
