"""The commands that run, verify, export and tune studies, and pretrain encoders.

Typer derives command and option names from the function and parameter names.
"""

from pathlib import Path
from typing import Annotated

from typer import Option

from pathal.cli.options import (
    ConfigFile,
    Data,
    Dataset,
    Download,
    FirstSeed,
    Learner,
    Preset,
    Seeds,
    Set,
    Slurm,
    StudyDirectory,
    Workers,
    collect_overrides,
    resolve_options,
)
from pathal.common.errors import StudyError, format_truncated_list
lazy from pathal.benchmark.config.schema import Config
lazy from pathal.benchmark.execution.estimation import estimate_study
lazy from pathal.benchmark.export import export_study
lazy from pathal.benchmark.pretraining.train import PretrainingOptions, pretrain_encoder
lazy from pathal.benchmark.run import run_study
lazy from pathal.benchmark.settings import resolve_demo_configs
lazy from pathal.benchmark.study.agreement import Agreement, ScoreDifference
lazy from pathal.benchmark.study.directory import Study
lazy from pathal.benchmark.study.resume import check_study_directory
lazy from pathal.benchmark.tuning import tune_strategy
lazy from pathal.benchmark.verification import Mismatch, verify_study
lazy from pathal.inference.study_models import save_study_model

_MAX_LINE_LENGTH = 300  # of a CSV line in a verification error


def run(
    config: ConfigFile = None,
    dataset: Dataset = None,
    data: Data = None,
    learner: Learner = None,
    preset: Preset = None,
    strategy: Annotated[str | None, Option(help="all (the default), or a,b,my.py:Name.")] = None,
    seeds: Seeds = None,
    first_seed: FirstSeed = None,
    workers: Workers = None,
    set_: Set = None,
    out: Annotated[Path | None, Option(help="The study directory (default runs/DATASET).")] = None,
    replay: Annotated[Path | None, Option(help="Train on this study's selections.")] = None,
    download: Download = False,
    slurm: Slurm = False,
    keep_models: Annotated[
        bool, Option("--keep-models", help="Save each run's last model, for `predict`.")
    ] = False,
    dry_run: Annotated[bool, Option("--dry-run", help="Only estimate time and disk.")] = False,
) -> None:
    """Run a study and write its report. Repeat the command to resume or extend it."""
    study_config = resolve_options(locals())
    directory = out or _get_default_directory(study_config)
    if dry_run:
        print(estimate_study(study_config, directory))
    else:
        print(
            run_study(study_config, directory, save_model=save_study_model if keep_models else None)
        )


def demo(
    strategy: Annotated[str | None, Option(help="Each study runs the compatible ones.")] = None,
    learner: Learner = None,
    seeds: Seeds = None,
    first_seed: FirstSeed = None,
    workers: Workers = None,
    set_: Set = None,
) -> None:
    """Run both built-in synthetic studies, into runs/. They need no data."""
    overrides = collect_overrides(locals())
    configs = {_get_default_directory(config): config for config in resolve_demo_configs(overrides)}
    for directory in configs:
        check_study_directory(Study(directory))
    for directory, config in configs.items():
        print(run_study(config, directory), flush=True)


def verify(
    study: StudyDirectory,
    sample: Annotated[int | None, Option(min=1, help="Repeat this many runs, not all.")] = None,
    exact: Annotated[bool, Option("--exact", help="Require identical tables.")] = False,
    tolerance: Annotated[float, Option(min=0, help="The accepted change of a score.")] = 0.005,
    data: Data = None,
    workers: Workers = None,
    set_: Set = None,
) -> None:
    """Repeat a study with an empty cache, and compare its selections, curves and verdicts."""
    overrides = collect_overrides(locals())
    result = verify_study(study, sample, overrides, None if exact else tolerance)
    if result.mismatch:
        raise StudyError(f"NOT verified: {_format_mismatch(result.mismatch, result.changes)}")
    summary = f"repeated all {result.run_count} runs."
    if result.repeated_run_count < result.run_count:
        summary = f"repeated a sample of {result.repeated_run_count} from {result.run_count} runs."
    summary += _format_agreement(result.agreement) if result.agreement else " They are identical."
    if result.agreement and not result.agreement.is_accepted:
        raise StudyError(f"NOT verified: {summary}{_format_causes(result.changes)}")
    print(f"Verified: {summary}")
    for change in result.changes:
        print(f"  though {change}")


def export(
    study: StudyDirectory,
    out: Annotated[Path, Option(metavar="DIRECTORY", help="The directory to write.")],
    data: Data = None,
    set_: Set = None,
) -> None:
    """Write all that another machine needs to repeat a study, except the data."""
    result = export_study(study, out, collect_overrides(locals()))
    print(f"Exported to {out}. Its README.md has the commands that repeat the study.")
    if result.code_files:
        print(f"Your code is copied unchanged, so review it: {', '.join(result.code_files)}")
    if result.withheld_keys:
        print(f"Omitted, as they may hold a password: {', '.join(result.withheld_keys)}")


def tune(
    config: ConfigFile = None,
    dataset: Dataset = None,
    data: Data = None,
    learner: Learner = None,
    preset: Preset = None,
    strategy: Annotated[
        str | None, Option(help="The strategy to tune (default shal or openal).")
    ] = None,
    trials: Annotated[int, Option(min=1, help="The total count, earlier trials included.")] = 20,
    param: Annotated[list[str] | None, Option(help="NAME, NAME=LOW:HIGH or NAME=A,B,C.")] = None,
    seeds: Seeds = None,
    first_seed: FirstSeed = None,
    workers: Workers = None,
    set_: Set = None,
    out: Annotated[Path | None, Option(help="Default runs/DATASET-tuning.")] = None,
    download: Download = False,
    slurm: Slurm = False,
) -> None:
    """Tune a strategy's parameters on the validation set, and write a config for `run`."""
    study_config = resolve_options(locals())
    directory = out or _get_default_directory(study_config, "-tuning")
    print(tune_strategy(study_config, directory, trials, param or []))


def pretrain(
    out: Annotated[Path, Option(metavar="WEIGHTS", help="The .safetensors file to write.")],
    config: ConfigFile = None,
    dataset: Dataset = None,
    data: Data = None,
    set_: Set = None,
    download: Download = False,
    epochs: Annotated[float, Option(min=0.001, help="Passes over the pool.")] = 100,
    batch_size: Annotated[int, Option(min=2, help="Images per step.")] = 64,
    learning_rate: Annotated[float, Option(min=0, help="At a batch size of 256.")] = 5e-4,
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Start from random weights.")
    ] = False,
) -> None:
    """Train the encoder with DINO on the pool's images. Repeat the command to resume."""
    study_config = resolve_options(locals())
    options = PretrainingOptions(epochs, batch_size, learning_rate, from_scratch)
    print(pretrain_encoder(study_config, options, out))


def _get_default_directory(config: Config, suffix: str = "") -> Path:
    """Return runs/DATASET-LEARNER-PRESET plus `suffix`, without the default learner and preset."""
    names = [config.dataset, config.learner, config.preset]
    parts = [name.rpartition(":")[2] for name in names if name not in ("probe", "default")]
    return Path("runs", "-".join(parts) + suffix)


def _format_mismatch(mismatch: Mismatch, changes: list[str]) -> str:
    stored, computed = (
        "(no line)" if line is None else line[:_MAX_LINE_LENGTH]
        for line in (mismatch.stored_line, mismatch.computed_line)
    )
    difference = f"\n  stored:   {stored}\n  computed: {computed}"
    match mismatch.kind:
        case "stale_table":
            return (
                f"{mismatch.path} differs from the run files; it was edited or is out of date."
                f"{difference}\nMove it away, and repeat the study's `pathal run` command to "
                "write it again."
            )
        case "data":
            return f"the data changed, or {mismatch.path} was edited.{difference}"
        case "rerun":
            return (
                f"in {mismatch.path.name}, the rerun differs.{difference}{_format_causes(changes)}"
            )


def _format_causes(changes: list[str]) -> str:
    causes = changes or ["nothing in study.json; the run files may have been edited"]
    return "\n  ".join(["\nWhat changed:", *causes])


def _format_agreement(agreement: Agreement) -> str:
    def format_difference(difference: ScoreDifference, subject: str, tolerance: float) -> str:
        location = f", in {difference.location}" if difference.value > tolerance else ""
        return f"{subject} by at most {difference.value:.2g} (tolerance {tolerance:g}){location}"

    selections = f"agree in all {agreement.round_count} rounds"
    if rounds := agreement.differing_rounds:
        selections = (
            f"DIFFER in {len(rounds)} of {agreement.round_count} rounds, first in {rounds[0]}"
        )
    curves = [
        "agree" if agreement.do_curves_agree else "DIFFER",
        format_difference(
            agreement.overall_difference, "overall scores differ", agreement.tolerance
        ),
        format_difference(
            agreement.detail_difference, "those of a class or patient", agreement.detail_tolerance
        ),
    ]
    verdicts = (
        "agree for every strategy" if agreement.verdicts else "none, as no strategy has a control"
    )
    if changed := agreement.changed_verdicts:
        changes = (f"{name} was '{old}' and is now '{new}'" for name, (old, new) in changed.items())
        verdicts = f"DIFFER: {format_truncated_list(changes)}"
    return (
        f"\n  Selections: {selections}\n  Curves:     {'; '.join(curves)}\n  Verdicts:   {verdicts}"
    )


COMMANDS = (run, demo, verify, export, tune, pretrain)
