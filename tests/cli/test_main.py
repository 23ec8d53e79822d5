import subprocess
import sys

import pytest
from studies import run_pathal
from typer.main import get_command

from pathal.cli.main import app


def test_app_registers_every_command():
    expected = (
        "run demo verify export tune pretrain report compare init check suggest train predict list"
    )
    assert list(get_command(app).commands) == expected.split()


@pytest.mark.parametrize(
    ("module", "library"),
    [("reports.build", "torch"), ("datasets.manifest.validation", "torch"), ("cli.main", "numpy")],
)
def test_module_import_defers_heavy_dependencies(module, library):
    code = f"import sys, pathal.{module}; print({library!r} in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "absent.toml"], "absent.toml: No such file"),
        (["run", "--set", "sedes=3"], "the nearest is seeds"),
        (["report", "absent"], "results.csv: No such file"),
        (["check", "."], "manifest.csv: no such file"),
    ],
)
def test_main_prints_error_without_traceback(tmp_path, arguments, message):
    process = run_pathal(*arguments, cwd=tmp_path)
    assert process.returncode == 1
    assert message in process.stderr and "Traceback" not in process.stderr
