"""Tests of `resolve`: precedence, presets, strategy names and error messages."""

import pytest

from pathal.benchmark.config.factories import create_strategy
from pathal.benchmark.config.loading import parse_override
from pathal.benchmark.execution.slurm import build_submitit_parameters
from pathal.benchmark.settings import resolve, resolve_demo_configs
from pathal.common.errors import StudyError


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("budget.stpe=3", "unknown key budget.stpe; the nearest is budget.step"),
        ("bugdet.rounds=3", "the nearest is budget.rounds"),
        ("per_seed=true", "the nearest is split.per_seed"),
        ("strategy.shal.alhpa=1", "the nearest is strategy.shal.alpha"),
        ("strategy.shla.alpha=1", "no strategy 'shla'; choose from random"),
        ("training.step=1", "the nearest is training.steps"),
        ("options.patient=1", "the nearest is options.patients"),
        ("budget.step=0", "positive integer"),
        ("strategies=openal", "openal is for openset, but the dataset's task is segmentation"),
        ("learner=resnet18", "resnet18 is for openset"),
        ("preset=openal-paper", "is for openset"),
        ("dataset=nope.py:Data", r"nope\.py: No such file"),
    ],
)
def test_resolve_error_includes_invalid_setting_name(text, message):
    with pytest.raises(StudyError, match=message):
        resolve(**parse_override(text))


def test_resolve_applies_precedence_and_resolves_paths_from_file(tmp_path):
    (file := tmp_path / "a.toml").write_text(
        'dataset = "ebhi-seg"\ndata = "here"\nseeds = 9\n[report]\ncohort = "test"'
    )
    config = resolve(file, seeds=3, preset="shal-paper")
    assert (config.data, config.seeds, config.report.cohort) == (tmp_path / "here", 3, "test")
    assert (config.learner, config.segmentation.true_mask_filter) == ("unetpp", True)
    assert config.segmentation.targets == ["Normal", "Serrated adenoma"]


def test_resolve_expands_all_to_compatible_strategies():
    slides, patches = (set(config.strategies) for config in resolve_demo_configs({}))
    assert {"shal", "largest"} <= slides - patches and {"openal", "lfosa"} <= patches - slides
    assert {"random", "entropy", "coreset", "cover"} <= slides & patches
    assert [config.strategies for config in resolve_demo_configs({"strategies": "shal"})] == [
        ["shal"]
    ]


def test_resolve_supports_strategy_variants_and_step_lists():
    config = resolve(
        strategy={"bold": {"base": "shal-no-fg", "alpha": 3}}, **parse_override("budget.step=4%,5%")
    )
    assert (config.budget.rounds, "bold" in config.strategies) == (3, True)
    assert (create_strategy(config, "bold").alpha, create_strategy(config, "bold").foreground) == (
        3,
        False,
    )


def test_resolve_applies_openal_preset_and_setting(tmp_path):
    with pytest.raises(StudyError, match="pathal pretrain"):
        resolve(dataset="nct-crc", preset="openal-paper")
    config = resolve(
        dataset="nct-crc",
        preset="openal-paper",
        encoder={"weights": "w.safetensors"},
        openset={"setting": "42%"},
    )
    assert config.openset.exclude == ["BACK", "DEB"]
    assert (config.training["epochs"], config.training["pretrained"]) == (100, False)


def test_submitit_parameters_reject_line_breaks():
    with pytest.raises(StudyError, match="line break"):
        build_submitit_parameters(resolve(slurm={"partition": "a\necho b"}))


def test_resolve_omits_tracking_password_from_error():
    with pytest.raises(StudyError, match="tracking") as raised:
        resolve(tracking="https://me:secret@localhost")
    assert "secret" not in str(raised.value)
