import pytest
from synthetic_results import write_paper_study

from pathal.reports.rendering.figure import Plot


@pytest.fixture(scope="session")
def paper_study(tmp_path_factory):
    return write_paper_study(tmp_path_factory.mktemp("paper"))


@pytest.fixture
def stub_figure_rendering(monkeypatch):
    """Stub out figure rendering, which dominates a report's run time."""
    monkeypatch.setattr(Plot, "render_files", lambda *_: {"png": b"png", "pdf": b"pdf"})
