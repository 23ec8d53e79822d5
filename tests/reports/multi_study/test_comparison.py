import pytest
from synthetic_results import write_offset_study

from pathal.reports.multi_study.comparison import generate_study_labels
from pathal.reports.results import read_results


@pytest.mark.parametrize(
    ("study_kwargs", "expected"),
    [
        ([{"dataset": "x"}, {"dataset": "y"}], ["x", "y"]),
        ([{}, {"config": {"oracle": {"noise": 0.1}}}], ["no noise", "noise 0.1"]),
        ([{}, {"config": {"budget": {"first": "cover"}}}], ["random first", "cover first"]),
        (
            [{"dataset": "x", "facts": {"unit": "point"}}, {"dataset": "y"}],
            ["x, points", "y, patients"],
        ),
        (
            [{"facts": {"learner": "probe"}, "config": {"encoder": {"name": n}}} for n in "uv"],
            ["u", "v"],
        ),
        (
            [{"config": {"workers": n, "training": {"steps": n}}} for n in (5, 9)],
            ["training.steps=5", "training.steps=9"],
        ),
        ([{}, {}], ["s0", "s1"]),
    ],
)
def test_generate_study_labels_uses_differing_settings(tmp_path, study_kwargs, expected):
    studies = [
        read_results(write_offset_study(tmp_path / f"s{index}", {"random": 0}, 1, **kwargs))
        for index, kwargs in enumerate(study_kwargs)
    ]
    assert generate_study_labels(studies) == expected
