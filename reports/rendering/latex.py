"""Escapes text for LaTeX, and lays out tables to fit a column without scaling their 8 pt font."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import chain, zip_longest

from pathal.reports.rendering.table import Cell, Row, Table

_LATEX_ESCAPES = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}",
    "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", '"': r"\textquotedbl{}",
    "[": "{[}", "]": "{]}", "*": "{*}", "`": r"\textasciigrave{}",
    "≥": r"$\geq$", "≤": r"$\leq$", "−": "$-$", "\n": " ", "\r": " ", "\t": " ",
    "α": r"$\alpha$", "β": r"$\beta$", "γ": r"$\gamma$", "δ": r"$\delta$", "κ": r"$\kappa$",
    "λ": r"$\lambda$", "μ": "µ", "Δ": r"$\Delta$",
}  # fmt: skip
# The characters that pdfLaTeX typesets with the T1 encoding: Latin letters and common symbols.
_T1_CHARACTER = re.compile(r"[ -~¡-ÿĀ-ĥĨ-ķĹ-ľŁ-ňŊ-ťŨ-ž–—‘’“”]")

# Lengths are in points. Glyph widths are upper bounds for Computer Modern and Times at 8 pt.
_POINTS_PER_MM = 72.27 / 25.4
_GLYPH_WIDTHS = {
    character: width
    for characters, width in {
        ".,:;il!|": 2.4, " -fj": 2.9, "()rst": 3.4, "cez": 3.8, "0123456789ago/*": 4.3,
        "bdhknpquvxy": 4.8, "MW—ÆŒ": 8.8,
    }.items()
    for character in characters
}  # fmt: skip
_DEFAULT_GLYPH_WIDTH, _CODE_POINT_WIDTH = 7.1, 50.0
_BOLD_FACTOR = 1.16
_COLUMN_GAP = 6  # Twice the template's \tabcolsep.
_LINE_HEIGHT = 10
_MAX_FLOAT_LINES = 42  # An LNCS page also has room for a caption.
_MAX_TEXT_FRACTION = 0.3  # Of the width, for one line of a label, a column title or a cell.


class RawLatex(str):
    """A string that is not escaped, such as a generated file name."""


def escape_latex(value: object) -> str:
    """Escape `value` as LaTeX text, replacing characters outside T1 with their code points."""
    if isinstance(value, RawLatex):
        return value
    return re.sub("-(?=-)", "-{}", "".join(map(_escape_character, str(value))))


@cache
def _escape_character(char: str) -> str:
    return _LATEX_ESCAPES.get(char) or (
        char if _T1_CHARACTER.match(char) else f"(U+{ord(char):04X})"
    )


@dataclass(frozen=True)
class Tabular:
    """One `tabular` environment. Each `Row` is one printed line, with one label."""

    header: list[Row]
    body: list[Row]

    @property
    def line_count(self) -> int:
        """The height of the tabular in text lines, including horizontal rules and their spacing."""
        return len(self.header) + len(self.body) + sum(row.starts_group for row in self.body) + 2


def lay_out_table(table: Table, width_mm: float) -> list[list[Tabular]]:
    """Split `table` into floats that fit a page, each of tabulars at most `width_mm` wide.

    Columns that do not fit continue in another tabular. Intervals go on a line below their values
    if that gives fewer tabulars.
    """
    width = width_mm * _POINTS_PER_MM
    layouts = [_Layout(table, width, is_stacked) for is_stacked in (False, True)]
    layout = min(layouts, key=lambda layout: len(layout.split_columns()))
    floats: list[list[Tabular]] = [[]]
    for tabular in chain.from_iterable(map(layout.create_tabulars, layout.split_columns())):
        line_count = sum(part.line_count for part in (*floats[-1], tabular))
        if floats[-1] and line_count > _MAX_FLOAT_LINES:
            floats.append([])
        floats[-1].append(tabular)
    return floats


class _Layout:
    """The lines of every label, column title and cell of `table`, and the width of each column."""

    def __init__(self, table: Table, width: float, is_stacked: bool) -> None:
        self._table, self._width, self._is_stacked = table, width, is_stacked
        self._max_text_width = width * _MAX_TEXT_FRACTION
        self._rows = [self._wrap_row(row) for row in table.group_rows()]
        lines = [line for lines in self._rows for line in lines if not line.is_heading]
        labels = [table.label_columns[-1], *(line.labels[0] for line in lines)]
        self._label_width = max(map(_measure_text, labels))
        self._titles: list[list[str]] = []
        self._column_widths: list[float] = []
        for index, title in enumerate(table.columns):
            cell_width = max((_measure_cell(line.cells[index]) for line in lines), default=0)
            if table.has_rotated_header:
                title_lines, title_width = [title], float(_LINE_HEIGHT)
            else:
                word_width = max(map(_measure_text, title.split()), default=0)
                limit = min(max(cell_width, word_width), self._max_text_width)
                title_lines = _wrap_text(title, limit)
                title_width = max(map(_measure_text, title_lines))
            self._titles.append(title_lines)
            self._column_widths.append(max(cell_width, title_width) + _COLUMN_GAP)

    def split_columns(self) -> list[slice]:
        """Split the columns into the fewest similarly sized groups that fit beside the labels."""
        column_count = len(self._column_widths)
        group_count = len(self._pack_columns(column_count))
        sizes = range(max(1, math.ceil(column_count / group_count)), column_count + 2)
        return next(
            groups for size in sizes if len(groups := self._pack_columns(size)) == group_count
        )

    def create_tabulars(self, columns: slice) -> Iterator[Tabular]:
        """Yield the tabulars of `columns`, repeating the header and group heading in each."""
        titles = [[self._table.label_columns[-1]], *self._titles[columns]]
        aligned_lines = list(zip_longest(*(lines[::-1] for lines in titles), fillvalue=""))[::-1]
        header = [Row((label,), list(map(Cell, texts))) for label, *texts in aligned_lines]
        body: list[Row] = []
        heading: list[Row] = []
        for lines in self._rows:
            if lines[0].is_heading:
                heading = lines
            line_count = Tabular(header, body + lines).line_count + 2 * lines[0].is_heading
            if body and line_count > _MAX_FLOAT_LINES:
                yield Tabular(header, body)
                body = [] if lines is heading else list(heading)
            selected_lines = (replace(line, cells=line.cells[columns]) for line in lines)
            body += [line for line in selected_lines if _has_text(line)]
        yield Tabular(header, body)

    def _pack_columns(self, max_size: int) -> list[slice]:
        groups, start = [], 0
        for index in range(1, len(self._column_widths)):
            width = self._label_width + sum(self._column_widths[start : index + 1])
            if width > self._width or index - start >= max_size:
                groups.append(slice(start, index))
                start = index
        return [*groups, slice(start, None)]

    def _wrap_row(self, row: Row) -> list[Row]:
        labels = _wrap_text(row.labels[0], self._width if row.is_heading else self._max_text_width)
        lines = zip_longest(map(Cell, labels), *map(self._wrap_cell, row.cells), fillvalue=Cell(""))
        return [
            Row((label.text,), cells, row.starts_group and not index, row.is_heading)
            for index, (label, *cells) in enumerate(lines)
        ]

    def _wrap_cell(self, cell: Cell) -> Iterator[Cell]:
        text, interval = cell.split_text() if self._is_stacked else (cell.text, "")
        # A value with its interval is wrapped only if the two would not fit beside a label.
        limit = self._max_text_width * (2 if text == cell.text and cell.split_text()[1] else 1)
        yield from (replace(cell, text=line) for line in _wrap_text(text, limit))
        if interval:
            yield from map(Cell, _wrap_text(interval.replace("± ", "±"), limit))


def _has_text(row: Row) -> bool:
    return bool(row.labels[0] or any(cell.text for cell in row.cells))


def _measure_cell(cell: Cell) -> float:
    return _measure_text(cell.text) * (_BOLD_FACTOR if cell.is_bold else 1)


def _measure_text(text: str) -> float:
    return sum(map(_measure_character, text))


@cache
def _measure_character(char: str) -> float:
    if _escape_character(char).startswith("(U+"):
        return _CODE_POINT_WIDTH
    return _GLYPH_WIDTHS.get(char, _DEFAULT_GLYPH_WIDTH)


def _wrap_text(text: str, max_width: float) -> list[str]:
    """Wrap `text` to `max_width` points, splitting a word only if it exceeds `max_width`."""
    lines = [""]
    for word in text.split():
        if _measure_text(line := f"{lines[-1]} {word}".lstrip()) <= max_width:
            lines[-1] = line
            continue
        lines += [""] if lines[-1] else []
        for char in word:
            if lines[-1] and _measure_text(lines[-1] + char) > max_width:
                lines.append("")
            lines[-1] += char
    return lines
