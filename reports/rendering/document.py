"""Renders the content of a report through the HTML and LaTeX templates, and writes its files."""

import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from pathal.common.atomic_io import OutputDirectory
from pathal.common.errors import ReportError
from pathal.common.parallel import track_progress
from pathal.reports.rendering.figure import Plot
from pathal.reports.rendering.latex import RawLatex, escape_latex, lay_out_table
from pathal.reports.rendering.table import Table

HTML_FILE, LATEX_FILE = "index.html", "report.tex"
SUBDIRECTORIES = ("tables", "figures")

_MEDIA_TYPES = {
    "png": "image/png",
    "pdf": "application/pdf",
    "csv": "text/csv;charset=utf-8",
    "tex": "application/x-tex;charset=utf-8",
}

_JINJA_OPTIONS: dict[str, Any] = {
    "loader": jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
    "undefined": jinja2.StrictUndefined,
    "trim_blocks": True,
    "lstrip_blocks": True,
    "keep_trailing_newline": True,
}
_HTML_ENVIRONMENT = jinja2.Environment(autoescape=True, **_JINJA_OPTIONS)
_LATEX_ENVIRONMENT = jinja2.Environment(
    "<%", "%>", "<<", ">>", "<#", "#>", finalize=escape_latex, **_JINJA_OPTIONS
)
_LATEX_ENVIRONMENT.filters["raw"] = RawLatex


@dataclass(frozen=True)
class Section:
    """A titled group of tables and figures, which are collapsed in HTML unless `is_open`."""

    title: str
    items: Sequence[Table | Plot]
    is_open: bool = False


@dataclass(frozen=True)
class Document:
    """The content of a report. The templates read these attributes by name.

    Attributes:
        title: The main heading.
        subtitle: The line below the title.
        summary: The conclusions, one paragraph each.
        sections: The tables and figures, in display order. An empty section is omitted.
        methods: The paragraphs of the methods section.
        bullet_lists: Lists keyed by heading. An empty list is omitted.
        width_mm: The printed width of each figure, and the maximum width of each LaTeX table.
    """

    title: str
    subtitle: str
    summary: list[str]
    sections: list[Section]
    methods: list[str]
    bullet_lists: dict[str, list[str]]
    width_mm: float

    @property
    def items(self) -> list[Table | Plot]:
        """The tables and figures of all sections."""
        return [item for section in self.sections for item in section.items]

    def render_files(self) -> dict[str, bytes | str]:
        """Return the content of each report file, keyed by its relative path."""
        files: dict[str, bytes | str] = {}
        plots = [item for item in self.items if isinstance(item, Plot)]
        for plot in track_progress(plots, "Drawing figures", transient=True):
            contents = plot.render_files(self.width_mm)
            files |= {f"figures/{plot.name}.{key}": content for key, content in contents.items()}
        table_template = _LATEX_ENVIRONMENT.get_template("table.tex.jinja")
        for table in self.items:
            if isinstance(table, Table):
                files[f"tables/{table.name}.csv"] = table.to_csv()
                floats = lay_out_table(table, self.width_mm)
                for suffix, has_floats in ("", True), ("-tabular", False):
                    files[f"tables/{table.name}{suffix}.tex"] = table_template.render(
                        table=table, floats=floats, has_floats=has_floats
                    )
        data_urls = {name: _create_data_url(name, content) for name, content in files.items()}
        context = {"document": self, "data_urls": data_urls}
        files[LATEX_FILE] = _LATEX_ENVIRONMENT.get_template("report.tex.jinja").render(context)
        files[HTML_FILE] = _HTML_ENVIRONMENT.get_template("index.html.jinja").render(context)
        return files


def _create_data_url(file_name: str, content: bytes | str) -> str:
    encoded = base64.b64encode(content.encode() if isinstance(content, str) else content).decode()
    return f"data:{_MEDIA_TYPES[file_name.rpartition('.')[2]]};base64,{encoded}"


def write_report_files(files: Mapping[str, bytes | str], directory: Path) -> None:
    """Write `files` to `directory`, and remove the stale tables and figures of earlier reports."""
    output = OutputDirectory(directory)
    output.check_no_conflicts(files)
    with ReportError.wrap_file_errors(directory):
        for name, content in files.items():
            output.write_file(name, content)
        # Outside the subdirectories, pathal's files can belong to another command, such as `run`.
        for name in output.list_unmodified_outputs():
            if name not in files and Path(name).parts[0] in SUBDIRECTORIES:
                output.remove_file(name)
