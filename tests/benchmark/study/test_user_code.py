"""Tests that resuming a study raises an error after a user's module is edited."""

import shutil
import sys
import uuid
from pathlib import Path

import pytest
from files import write_dataset
from light_study import LIGHT_LEARNER, run_light_study
from studies import read_table_bytes, run_small_study
from tiny_encoders import create_tiny_encoder

from pathal.benchmark.study.directory import Study
from pathal.benchmark.study.provenance import describe_source
from pathal.benchmark.study.user_code import find_user_modules
from pathal.common.errors import StudyError

STRATEGY_TEMPLATE = """
import importlib, sys
from pathal.strategies import Ranking, Strategy
{module_code}

class Mine(Strategy):
    def rank(self, pool):
        {method_code}
        return Ranking.by_score(pool, pool.sizes * SIGN)
"""
ADD_PATH = "sys.path.append('{directory}')"
# Import style -> (code at module level, code in the method).
IMPORT_STYLES = {
    "top-level": (f"{ADD_PATH}; from {{lib}}.sign import SIGN", ""),
    "in-method": (ADD_PATH, "from {lib}.sign import SIGN"),
    "lazy": (f"{ADD_PATH}; lazy from {{lib}}.sign import SIGN", ""),
    "relative": (f"{ADD_PATH}; from {{lib}}.inner.relay import SIGN", ""),
    "submodule": (ADD_PATH, "from {lib} import sign; SIGN = sign.SIGN"),
    "late-path": ("", f"{ADD_PATH}; from {{lib}}.sign import SIGN"),
    "importlib": (ADD_PATH, "SIGN = importlib.import_module('{lib}.sign').SIGN"),
}


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture
def helper_path(tmp_path, monkeypatch):
    """Yield the path of the module `sign` in a new package, then restore `sys.modules`."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    package = tmp_path / "libraries" / f"lib_{uuid.uuid4().hex}"
    (package / "inner").mkdir(parents=True)
    (package / "__init__.py").touch()
    (package / "sign.py").write_text("SIGN = 1.0")
    (package / "inner/relay.py").write_text("from ..sign import SIGN")
    original_modules = sys.modules.copy()
    yield package / "sign.py"
    for name in [name for name in sys.modules if name.startswith(package.name)]:
        del sys.modules[name]
    sys.modules.update(original_modules)


@pytest.fixture
def write_strategy(helper_path, tmp_path):
    def write_file(import_style):
        package = helper_path.parent
        module_code, method_code = (
            code.format(lib=package.name, directory=package.parent)
            for code in IMPORT_STYLES[import_style]
        )
        source = STRATEGY_TEMPLATE.format(module_code=module_code, method_code=method_code)
        (tmp_path / "mine.py").write_text(source)
        return f"{tmp_path}/mine.py:Mine"

    return write_file


def call_after_round(monkeypatch, round_count, callback):
    """Call `callback` once `round_count` rounds have been saved."""
    calls, append_round = [], Study.append_round

    def append_and_count(*arguments):
        append_round(*arguments)
        calls.append(arguments)
        if len(calls) == round_count:
            callback()

    monkeypatch.setattr(Study, "append_round", append_and_count)


@pytest.mark.parametrize("import_style", IMPORT_STYLES)
def test_run_study_rejects_edited_helper_module(
    data_directory, write_strategy, helper_path, tmp_path, import_style
):
    strategy, directory = write_strategy(import_style), tmp_path / "study"

    def run_and_read_tables():
        run_light_study(data_directory, directory, strategies=[strategy], seeds=1)
        return read_table_bytes(directory)

    original_tables = run_and_read_tables()
    helper_path.write_text('"""A docstring."""\n\nSIGN = (1.0)  # a comment')
    assert run_and_read_tables() == original_tables
    helper_path.write_text("SIGN = -1.0")
    with pytest.raises(StudyError, match=r"module lib_\w+\.sign.*delete runs/Mine"):
        run_and_read_tables()
    shutil.rmtree(directory / "runs/Mine")
    assert run_and_read_tables()[1] != original_tables[1]  # the old module was unloaded


def test_run_study_preserves_built_in_runs_after_helper_edit(
    data_directory, write_strategy, helper_path, tmp_path
):
    settings = {"data": data_directory, "encoder": create_tiny_encoder(tmp_path), "seeds": 1}
    settings |= {"strategies": [write_strategy("top-level"), "random"], "ceiling": False}
    directory = run_small_study(tmp_path / "study", "lab", **settings)
    helper_path.write_text("SIGN = -1.0")
    with pytest.raises(StudyError, match="delete runs/Mine to redo"):
        run_small_study(directory, "lab", **settings)
    shutil.rmtree(directory / "runs/Mine")
    run_small_study(directory, "lab", **settings)
    assert Study(directory).list_runs() == [("Mine", 0), ("random", 0)]


@pytest.mark.parametrize(
    ("import_style", "edited_file"),
    [("in-method", "helper"), ("importlib", "helper"), ("in-method", "strategy")],
)
def test_run_study_stops_on_edit_during_run(
    data_directory, write_strategy, helper_path, tmp_path, monkeypatch, import_style, edited_file
):
    strategies, directory = [write_strategy(import_style)], tmp_path / "study"
    reference = run_light_study(data_directory, tmp_path / "reference", strategies=strategies)
    path = helper_path if edited_file == "helper" else tmp_path / "mine.py"
    original_source = path.read_text()
    edited_source = original_source.replace("= 1.0", "= -1.0").replace("* SIGN", "* -SIGN")
    call_after_round(monkeypatch, 2, lambda: path.write_text(edited_source))
    with pytest.raises(StudyError, match="changed while the study was running"):
        run_light_study(data_directory, directory, strategies=strategies)
    assert len(Study(directory).read_history("Mine", 0)) == 2
    path.write_text(original_source)
    run_light_study(data_directory, directory, strategies=strategies)
    assert read_table_bytes(directory) == read_table_bytes(reference)


def test_run_study_discards_models_of_edited_learner(data_directory, tmp_path, monkeypatch):
    path = Path(shutil.copy(LIGHT_LEARNER.rpartition(":")[0], tmp_path))
    edited_source = path.read_text().replace("0.5)", "0.2)")
    call_after_round(monkeypatch, 1, lambda: path.write_text(edited_source))
    for _ in range(2):
        with pytest.raises(StudyError, match="the learner changed: file"):
            run_light_study(data_directory, tmp_path / "study", learner=f"{path}:Light")
    assert not list(tmp_path.glob("study/models/*/*/*"))


def test_run_study_retrains_first_model_after_learner_helper_edit(
    data_directory, helper_path, tmp_path
):
    package, path = helper_path.parent, tmp_path / "learner.py"
    source = Path(LIGHT_LEARNER.rpartition(":")[0]).read_text().replace("0.5)", "0.5 * SIGN)")
    sys.path.append(str(package.parent))
    path.write_text(f"from {package.name}.sign import SIGN\n{source}")
    settings = {"learner": f"{path}:Light", "strategies": "random", "seeds": 1}
    directory = run_light_study(data_directory, tmp_path / "study", **settings)
    original_tables = read_table_bytes(directory)
    helper_path.write_text("SIGN = 0.25")
    with pytest.raises(StudyError, match=r"\.sign changed \(delete runs/random"):
        run_light_study(data_directory, directory, **settings)
    shutil.rmtree(directory / "runs/random")
    expected = read_table_bytes(run_light_study(data_directory, tmp_path / "new", **settings))
    run_light_study(data_directory, directory, **settings)
    assert read_table_bytes(directory) == expected != original_tables


def test_run_study_rejects_edited_initial_strategy(
    data_directory, write_strategy, helper_path, tmp_path
):
    strategy, path = write_strategy("in-method"), tmp_path / "mine.py"
    path.write_text(path.read_text().replace("    def", "    needs_labels = False\n    def"))
    settings = {"strategies": "random", "seeds": 1, "budget": {"first": strategy}}
    run_light_study(data_directory, tmp_path / "study", **settings)
    helper_path.write_text("SIGN = -1.0")
    path.write_text(path.read_text().replace("* SIGN", "* -SIGN"))
    with pytest.raises(StudyError, match=r"(?s)initial strategy changed: file.*\.sign changed"):
        run_light_study(data_directory, tmp_path / "study", **settings)


def test_find_user_modules_includes_installed_plugin_but_no_other_library():
    packages = {name.partition(".")[0] for name in find_user_modules({"filelock"})}
    assert {"filelock", "studies"} <= packages
    assert not packages & {"pathal", "numpy", "json", "__main__"}


def test_describe_source_includes_skactiveml_version():
    library = pytest.importorskip("skactiveml")
    assert library.__version__ in describe_source("strategy", "skactiveml:TypiClust").values()
