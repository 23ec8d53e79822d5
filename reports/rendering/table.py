"""A table whose cells hold both display text and the unrounded values."""

import io
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from pathal.common.csv_io import format_csv


@dataclass(frozen=True)
class Cell:
    """One table cell. The CSV file has `value` instead of `text`, and `extra_values` as columns."""

    text: str
    value: float | None = None
    extra_values: Mapping[str, float] = field(default_factory=dict)
    is_bold: bool = False
    is_underlined: bool = False

    def split_text(self) -> tuple[str, str]:
        """Split `text` into the value and its interval, which is "" or starts with "±" or "("."""
        value, *intervals = re.split(r" (?=[±(])", self.text, maxsplit=1)
        return value, "".join(intervals)


@dataclass(frozen=True)
class Row:
    """One table row, with one label per label column. A group starts with a horizontal rule."""

    labels: tuple[str, ...]
    cells: list[Cell]
    starts_group: bool = False
    is_heading: bool = False  # Only in `Table.group_rows`: the label spans all columns.


@dataclass(frozen=True)
class Table:
    """A captioned table. `name` is the stem of its file names, and `footnote` goes below it."""

    name: str
    title: str
    caption: str
    columns: list[str]
    rows: list[Row]
    label_columns: tuple[str, ...] = ("strategy",)
    has_rotated_header: bool = False
    footnote: str = ""

    def to_csv(self) -> str:
        """Return the table as CSV text, with unrounded values and a column per extra value."""
        header, extra_keys = list(self.label_columns), []
        for index, column in enumerate(self.columns):
            keys = dict.fromkeys(key for row in self.rows for key in row.cells[index].extra_values)
            header += [column, *(f"{column} {key}" for key in keys)]
            extra_keys.append(keys)
        records = []
        for row in self.rows:
            record: list[Any] = list(row.labels)
            for cell, keys in zip(row.cells, extra_keys, strict=True):
                record.append(cell.text if cell.value is None else cell.value)
                record += [cell.extra_values.get(key, "") for key in keys]
            records.append(record)
        return format_csv(header, records)

    def to_text(self) -> str:
        """Return the table as aligned plain text for a terminal."""
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for column in (*self.label_columns, *self.columns):
            table.add_column(Text(column))
        for row in self.rows:
            table.add_row(*map(Text, row.labels), *(Text(cell.text) for cell in row.cells))
        buffer = io.StringIO()
        Console(file=buffer, width=10_000, color_system=None).print(table)  # Prevents truncation.
        return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())

    def group_rows(self) -> Iterator[Row]:
        """Yield rows with one label each; a row's other labels become a heading above its group."""
        previous_heading = ""
        for index, row in enumerate(self.rows):
            heading = ", ".join(row.labels[:-1])
            if heading != previous_heading:
                yield Row((heading,), [], starts_group=index > 0, is_heading=True)
            yield Row(row.labels[-1:], row.cells, row.starts_group and index > 0)
            previous_heading = heading

    def select_columns(self, columns: slice) -> Table:
        """Return a table with the label columns and the data columns in the slice `columns`."""
        rows = [replace(row, cells=row.cells[columns]) for row in self.rows]
        return replace(self, columns=self.columns[columns], rows=rows)
