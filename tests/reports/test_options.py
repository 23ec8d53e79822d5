import re

import pandas as pd
import pytest
from synthetic_results import write_offset_study
from typer.testing import CliRunner

from pathal.cli.main import app
from pathal.common.errors import ReportError


def test_cli_options_override_config_file_and_saved_settings(tmp_path, stub_figure_rendering):
    saved_options = {"names": {"a": "saved a", "b": "saved b", "c": "saved c"}, "against": "absent"}
    saved_options["budget"] = 40
    offsets = {"random": 0, "a": 0.03, "b": 0.02, "c": 0.01}
    write_offset_study(tmp_path, offsets, config={"report": saved_options})
    config_path = tmp_path / "options.toml"
    config_path.write_text('[report.names]\na = "file a"\nb = "file b"')
    arguments = [str(tmp_path), "--config", str(config_path), "--name", "a=flag a"]
    output = CliRunner().invoke(app, ["report", *arguments], catch_exceptions=False).output
    assert re.search("(?s)flag a.*file b.*saved c", output) and "name absent, which" in output
    assert "report.budget is ignored" in output
    arguments += [
        "--budget",
        "50",
        "--out",
        str(tmp_path / "out"),
        "--against",
        "b",
        "--strategy",
        "c,a",
    ]
    CliRunner().invoke(app, ["compare", *arguments], catch_exceptions=False)
    table = pd.read_csv(tmp_path / "out/tables/differences.csv")
    assert table.strategy.tolist() == ["saved c", "flag a"] and {*table.against} == {"file b"}
    assert table.difference.tolist() == pytest.approx([-0.01, 0.01], abs=0.003)


@pytest.mark.parametrize(
    ("arguments", "pattern"),
    [
        (["--against", "shall"], "shall.*choose from a, random"),
        (["--cohort", "lmu"], "no cohort lmu.*choose from test"),
        (["--colour", "a=reddish"], "report.colours.*reddish"),
        (["--name", "a"], "expected STRATEGY=NAME"),
        (["--set", "report.color=red"], r"report\.color\b.*colours"),
        (["--budget", "40"], "no budget 40; choose from 10, 30, 50"),
        (["--metric", "iou"], "no metric iou; choose from dice"),
        (["--width", "12"], "report.width.*lncs, ieee or 80 to 300 millimetres"),
        (["--width", "nan"], "report.width"),
        (["--decimals", "0"], "report.decimals"),
        (["--errorbar", "se"], "report.errorbar.*sd"),
        (["--set", "seeds=3"], "only report.KEY"),
    ],
)
def test_report_command_rejects_invalid_option(tmp_path, arguments, pattern):
    write_offset_study(tmp_path, {"random": 0, "a": 0}, seed_count=1)
    with pytest.raises(ReportError, match=pattern):
        CliRunner().invoke(app, ["report", str(tmp_path), *arguments], catch_exceptions=False)
