"""A lazily drawn figure with its caption, and the layout of its panels and legend."""

import io
import math
import textwrap
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
import seaborn as sns
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_MM_PER_INCH, _DPI = 25.4, 200
_FONT_SIZE = 8  # In points, of all text, at the printed width.
_CHARACTER_INCHES, _LINE_INCHES = 0.056, 0.17  # The mean width and the line height of that text.
_LEGEND_HANDLE_CHARACTERS = 8
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "png": {"pil_kwargs": {"compress_level": 3}},
    "pdf": {"metadata": {"CreationDate": None}},
}
_FONT_SIZE_KEYS = (
    "font.size", "axes.labelsize", "axes.titlesize", "xtick.labelsize", "ytick.labelsize",
    "legend.fontsize", "figure.titlesize", "figure.labelsize",
)  # fmt: skip
_RC_PARAMS: dict[Any, Any] = {
    **sns.axes_style("ticks"),
    **sns.plotting_context("paper"),
    **dict.fromkeys(_FONT_SIZE_KEYS, _FONT_SIZE),
    # Matplotlib bundles both fonts. The first resembles Times, and is quicker to embed in a PDF.
    "font.family": ["STIXGeneral", "DejaVu Sans"],
    "lines.linewidth": 1.1,
    "axes.linewidth": 0.8,
    "axes.titley": 1.0,  # Skips the slow search for a position that overlaps no label.
    "axes.titlepad": 4,
    "axes.formatter.useoffset": False,
    "text.parse_math": False,
    "pdf.fonttype": 42,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.color": "#E8E8E8",
    "axes.axisbelow": True,
    "xtick.major.size": 2.5,
    "ytick.major.size": 2.5,
    "legend.frameon": False,
}


@dataclass(frozen=True)
class Plot:
    """A captioned figure. `name` is the stem of its file names."""

    name: str
    title: str
    caption: str
    draw_figure: Callable[[], Figure]

    def render_files(self, width_mm: float) -> dict[str, bytes]:
        """Draw the figure and return deterministic file contents, keyed by "png" and "pdf"."""
        size: dict[Any, Any] = {"figure.figsize": (width_mm / _MM_PER_INCH, 1)}
        with mpl.rc_context(_RC_PARAMS | size), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Glyph .* missing")  # Non-Latin class names.
            figure, files = self.draw_figure(), {}
            # Run the slow layout once; `savefig` would repeat it, with an extra draw, per file.
            if engine := figure.get_layout_engine():
                engine.execute(figure)
            figure.set_layout_engine(None)
            for extension, save_options in _SAVE_OPTIONS.items():
                buffer = io.BytesIO()
                figure.savefig(buffer, format=extension, dpi=_DPI, **save_options)
                files[extension] = buffer.getvalue()
        return files


def get_figure_width() -> float:
    """Return the width in inches of the figure that `Plot.render_files` is drawing."""
    return float(mpl.rcParams["figure.figsize"][0])


def wrap_text(text: str, width_inches: float) -> str:
    """Break `text` into lines that fit `width_inches`."""
    return textwrap.fill(text, max(1, int(width_inches / _CHARACTER_INCHES)))


def estimate_text_width(text: str) -> float:
    """Return the approximate width in inches of the longest line of `text`."""
    return max(map(len, text.splitlines()), default=0) * _CHARACTER_INCHES


def create_figure(height: float) -> Figure:
    """Create an empty figure with the configured width and a `height` in inches."""
    return Figure((get_figure_width(), height), dpi=_DPI, layout="constrained")


def create_panels(
    row_count: int, column_count: int, height: float, **subplot_kwargs: Any
) -> tuple[Figure, Any]:
    """Return a figure of `height` inches and its `row_count` by `column_count` array of axes."""
    figure = create_figure(height)
    return figure, figure.subplots(row_count, column_count, squeeze=False, **subplot_kwargs)


def create_wrapped_panels(
    panel_count: int, min_width: float, row_height: float, **subplot_kwargs: Any
) -> tuple[Figure, list[Axes]]:
    """Create a figure with `panel_count` axes, in the fewest rows that `min_width` allows."""
    row_count = math.ceil(panel_count / max(1, get_figure_width() // min_width))
    column_count, height = math.ceil(panel_count / row_count), 0.1 + row_height * row_count
    figure, grid = create_panels(row_count, column_count, height, **subplot_kwargs)
    for unused_axes in grid.flat[panel_count:]:
        unused_axes.remove()
    return figure, list(grid.flat[:panel_count])


def add_legend(figure: Figure, handles: Sequence[Artist], labels: Sequence[str]) -> None:
    """Add a legend below the panels, enlarging `figure` so that the panels keep their height."""
    if not labels:
        return
    width, handle_width = get_figure_width(), _LEGEND_HANDLE_CHARACTERS * _CHARACTER_INCHES
    labels = [wrap_text(label, width - handle_width) for label in labels]
    widths = np.array([estimate_text_width(label) + handle_width for label in labels])
    for row_count in range(1, len(labels) + 1):
        column_count = math.ceil(len(labels) / row_count)
        if sum(map(max, np.array_split(widths, column_count))) <= width:
            break
    line_count = row_count + sum(label.count("\n") for label in labels)
    figure.set_figheight(figure.get_figheight() + line_count * _LINE_INCHES)
    spacing = {"handlelength": 2.2, "handletextpad": 0.5, "columnspacing": 1.2, "borderpad": 0}
    figure.legend(handles, labels, loc="outside lower center", ncols=column_count, **spacing)
