"""The commands that write reports of studies."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option
lazy from pydantic import ValidationError

from pathal.cli.options import StudyDirectory
from pathal.common.errors import ReportError
lazy from pathal.benchmark.config.loading import merge_configs, parse_override, read_config_file
lazy from pathal.common.validation import format_validation_error
lazy from pathal.reports.build import write_report
lazy from pathal.reports.compare import write_comparison
lazy from pathal.reports.options import ReportOptions

Strategies = Annotated[
    str | None, Option(help="Show only a,b,c, in this order (default: all, best first).")
]
Against = Annotated[
    str | None, Option(metavar="STRATEGY", help="The baseline of the tests (default random).")
]
Names = Annotated[list[str] | None, Option(metavar="STRATEGY=NAME", help="A display name.")]
Colors = Annotated[
    list[str] | None,
    Option("--colour", "--color", metavar="STRATEGY=COLOUR", help="Such as cover=#D55E00."),
]
Cohort = Annotated[str | None, Option(help="test, validation or an external cohort's name.")]
Budget = Annotated[
    int | None, Option(metavar="N", help="The budget of one-round tables (default: the last).")
]
Metric = Annotated[str | None, Option(help="dice, iou, accuracy, balanced_accuracy, ...")]
Decimals = Annotated[int | None, Option(help="The decimals of a score (default 3).")]
Errorbar = Annotated[
    str | None, Option(metavar="ci|sd|none", help="What follows ± after a mean (default ci).")
]
Width = Annotated[
    str | None, Option(metavar="lncs|ieee|MILLIMETRES", help="The printed width (default lncs).")
]
ReportConfigFile = Annotated[
    Path | None, Option(metavar="FILE.toml", help="Read its [report] table; options override it.")
]
ReportSet = Annotated[
    list[str] | None, Option("--set", metavar="report.KEY=VALUE", help="Any [report] key.")
]


def report(
    study: StudyDirectory,
    strategy: Strategies = None,
    against: Against = None,
    name: Names = None,
    colour: Colors = None,
    cohort: Cohort = None,
    threshold: Annotated[
        list[float] | None, Option(help="A target score for the efficiency table.")
    ] = None,
    budget: Budget = None,
    metric: Metric = None,
    decimals: Decimals = None,
    errorbar: Errorbar = None,
    width: Width = None,
    config: ReportConfigFile = None,
    set_: ReportSet = None,
) -> None:
    """Regenerate a study's report. It needs only results.csv or results.csv.gz."""
    options = _resolve_report_options(locals())
    print(write_report(study, options=options))


def compare(
    studies: Annotated[
        list[Path], Argument(metavar="STUDY...", help="Directories that `run` wrote.")
    ],
    out: Annotated[Path, Option(help="The output directory of the report.")],
    strategy: Strategies = None,
    against: Against = None,
    name: Names = None,
    colour: Colors = None,
    cohort: Cohort = None,
    label: Annotated[
        list[str] | None,
        Option(help="A name for each study, in order (default: the settings that differ)."),
    ] = None,
    budget: Budget = None,
    metric: Metric = None,
    decimals: Decimals = None,
    errorbar: Errorbar = None,
    width: Width = None,
    config: ReportConfigFile = None,
    set_: ReportSet = None,
) -> None:
    """Write one report over several studies: datasets, learners, encoders or queries."""
    options = _resolve_report_options(locals())
    print(write_comparison(studies, out, options, label or ()))


def _resolve_report_options(options: dict[str, Any]) -> ReportOptions:
    """Merge the --config file, the named `options` and --set, in increasing precedence."""
    values = {
        "strategies": options["strategy"],
        "against": options["against"],
        "names": _parse_strategy_assignments("--name", options["name"]),
        "colours": _parse_strategy_assignments("--colour", options["colour"]),
        "cohort": options["cohort"],
        "thresholds": options.get("threshold"),
    }
    values = {key: value for key, value in values.items() if value}
    for key in ("budget", "metric", "decimals", "errorbar", "width"):
        if options[key] is not None:
            values[key] = options[key]
    if options["strategy"] == "all":
        values["strategies"] = []
    overrides = merge_configs(*map(parse_override, options["set_"] or []))
    if overrides.keys() - {"report"}:
        raise ReportError("--set takes only report.KEY=VALUE here; other keys need `pathal run`")
    file_config = read_config_file(path) if (path := options["config"]) else {}
    if path and "report" not in file_config:
        raise ReportError(f"{path}: no [report] table; put the report's keys below one")
    config = merge_configs(file_config, {"report": values} if values else {}, overrides)
    try:
        return ReportOptions.model_validate(config.get("report", {}))
    except ValidationError as error:
        raise ReportError(format_validation_error(error, ReportOptions, "report.")) from error


def _parse_strategy_assignments(option_name: str, assignments: list[str] | None) -> dict[str, str]:
    values = {}
    for text in assignments or []:
        strategy, _, value = map(str.strip, text.partition("="))
        if not (strategy and value):
            raise ReportError(f"{option_name} {text}: expected STRATEGY={option_name[2:].upper()}")
        values[strategy] = value
    return values


COMMANDS = (report, compare)
