"""Reading of user-edited tables, and writing of CSV with spreadsheet formulas escaped."""

import csv
import io
import math
import re
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile, is_zipfile

lazy import chardet
lazy from python_calamine import CalamineError, CalamineWorkbook, CellError

from pathal.common.errors import PathalError, check_file_size, format_truncated_list
from pathal.common.identifiers import strip_invisible_characters

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *WORKBOOK_SUFFIXES)
MAX_TABLE_MEGABYTES = 100
_MAX_EXPANDED_MEGABYTES, _MAX_CELL_COUNT = 500, 10_000_000  # of a workbook, and of each sheet
_MAX_TITLE_ROWS = 100
# A few names cannot distinguish Windows-1252 from other code pages, so only it is a candidate.
_ENCODINGS = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
_LAST_CELL = re.compile(rb'dimension ref="\w+:([A-Z]+)(\d+)"')  # in the head of a sheet's XML
_DELIMITERS = ",;\t|"
_FORMULA_PREFIX = re.compile(r"'*[=+\-@\t\r]")

_Record = tuple[int, list[str]]  # a line number and cells


@dataclass(frozen=True)
class CsvRow:
    """A data row: its 1-based starting line in the file, and its cells by column name."""

    line_number: int
    cells: dict[str, str]

    def __getitem__(self, column: str) -> str:
        """Return the cell in `column`, or "" if the row has no such column."""
        return self.cells.get(column, "")


@dataclass(frozen=True)
class CsvTable:
    """A parsed CSV file with normalized column names: `Case_ID` becomes "case id"."""

    columns: list[str]
    rows: list[CsvRow]


def read_table(
    path: Path,
    required_columns: Collection[str],
    error_type: type[PathalError] = PathalError,
    synonyms: Mapping[str, str] | None = None,
) -> CsvTable:
    """Read a CSV file or a workbook, skipping title rows, blank rows and repeated headers.

    Args:
        path: A workbook, or text delimited by commas, semicolons, tabs or vertical bars.
        required_columns: Normalized column names. The first row with all of them is the header.
        error_type: The exception class to raise.
        synonyms: A mapping from alternative normalized names to column names.

    Raises:
        PathalError: An `error_type`, if the file is unreadable, too large or malformed.
    """
    if table := find_table(path, required_columns, error_type, synonyms):
        return table
    raise error_type(
        f"{path}: no header row with the columns {format_truncated_list(required_columns)}"
    )


def find_table(
    path: Path,
    required_columns: Collection[str],
    error_type: type[PathalError] = PathalError,
    synonyms: Mapping[str, str] | None = None,
) -> CsvTable | None:
    """Read `path` like `read_table`, but return None if it has no header row."""

    def find_header(records: Iterable[_Record]) -> tuple[_Record, list[str]] | None:
        for record in islice(records, _MAX_TITLE_ROWS):
            names = map(_normalize_column_name, record[1])
            columns = [(synonyms or {}).get(name, name) for name in names]
            if set(required_columns) <= set(columns):
                return record, columns
        return None

    with error_type.wrap_file_errors(path, CalamineError, BadZipFile, zlib.error):
        check_file_size(path, MAX_TABLE_MEGABYTES)
        if path.suffix.lower() in WORKBOOK_SUFFIXES:
            tables = [sheet for sheet in _read_sheets(path) if find_header(sheet)]
            if len(tables) > 1:
                raise ValueError("several sheets have the required columns; keep only one")
        else:
            text = _read_text(path)
            delimiters = (d for d in _DELIMITERS if find_header(_parse_records(text, d, False)))
            tables = [list(_parse_records(text, d, True)) for d in islice(delimiters, 1)]
    if not tables or not (match := find_header(tables[0])):
        return None
    (header_line, header), columns = match
    records = ((line, cells) for line, cells in tables[0] if line > header_line and cells != header)
    return _build_table(path, columns, records, error_type)


def _read_text(path: Path) -> str:
    content = path.read_bytes()
    result = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    if not result["encoding"] or "\0" in (text := content.decode(result["encoding"])):
        raise ValueError("contains a NUL character or other binary data; save it as CSV")
    return text


def _read_sheets(path: Path) -> Iterator[list[_Record]]:
    """Yield the non-blank rows of each sheet, with their cells as text."""

    def format_value(value: object) -> str:
        if isinstance(value, CellError):
            return value.value
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    if is_zipfile(path):
        _check_expanded_size(path)
    with CalamineWorkbook.from_path(path) as workbook:
        for name in workbook.sheet_names:
            sheet = workbook.get_sheet_by_name(name, load_merged_cells=False)
            rows: list[list[Any]] = sheet.to_python(False, preserve_errors=True)
            records = (
                (number, _strip_cells(map(format_value, row)))
                for number, row in enumerate(rows, 1)
                if row.count("") < len(row)
            )
            yield [record for record in records if any(record[1])]


def _check_expanded_size(path: Path) -> None:
    """Raise ValueError if the workbook at `path` exceeds the expanded size or cell limit.

    The cell limit of calamine is insufficient, because it allows gigabytes of memory.
    """
    with ZipFile(path) as archive:
        parts = [part for part in archive.infolist() if part.filename.endswith(".xml")]
        if sum(part.file_size for part in parts) > _MAX_EXPANDED_MEGABYTES << 20:
            raise ValueError(f"expands to more than {_MAX_EXPANDED_MEGABYTES} MB; save it as CSV")
        for part in parts:
            with archive.open(part) as file:
                match = _LAST_CELL.search(file.read(4096))
            column, row = (match[1].decode(), int(match[2])) if match else ("A", 1)
            column_count = sum((ord(x) - 64) * 26**i for i, x in enumerate(reversed(column)))
            if column_count * row > _MAX_CELL_COUNT:
                raise ValueError(
                    f"a sheet extends to cell {column}{row}, which exceeds the limit of "
                    f"{_MAX_CELL_COUNT:,} cells; copy only the table into a new workbook"
                )


def _parse_records(text: str, delimiter: str, strict: bool) -> Iterator[_Record]:
    """Yield the non-blank records of `text`; if `strict`, raise ValueError for invalid quoting."""
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    line_number = 1
    try:
        for cells in map(_strip_cells, reader):
            if any(cells):
                yield line_number, cells
            line_number = reader.line_num + 1
    except csv.Error as error:
        if strict:
            raise ValueError(
                f'line {line_number} has an unclosed quote ("), or text after a closing one '
                f"({error}); close it at the end of the cell, or remove it"
            ) from error


def _strip_cells(cells: Iterable[str]) -> list[str]:
    return [cell.strip() if strip_invisible_characters(cell) else "" for cell in cells]


def _normalize_column_name(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", strip_invisible_characters(name).casefold()).strip()


def _build_table(
    path: Path,
    columns: list[str],
    records: Iterable[_Record],
    error_type: type[PathalError],
) -> CsvTable:
    for name in columns:
        if name and columns.count(name) > 1:
            raise error_type(f"{path}: two columns are named {name}; rename or remove one")
    rows = []
    for line_number, cells in records:
        if any(cells[len(columns) :]):
            raise error_type(
                f"{path}, line {line_number}: more cells than the {len(columns)} columns of the "
                "header; quote any cell that contains the delimiter"
            )
        rows.append(
            CsvRow(line_number, dict(zip(columns, map(unescape_cell, cells), strict=False)))
        )
    return CsvTable(columns, rows)


def parse_number(cell: str) -> float | None:
    """Parse `cell` with a decimal point or comma; return None unless it is a finite number."""
    try:
        number = float(strip_invisible_characters(cell).replace(",", "."))
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def format_csv(header: Sequence[str], rows: Iterable[Sequence[Any]]) -> str:
    """Return CSV text with floats at 8 significant digits, NaN empty and formulas escaped."""
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerows(map(_format_cell, row) for row in (header, *rows))
    return buffer.getvalue()


def _format_cell(value: Any) -> Any:
    if isinstance(value, float):
        return "" if math.isnan(value) else f"{value:.8g}"
    # A leading apostrophe prevents a spreadsheet from evaluating the text as a formula.
    return f"'{value}" if isinstance(value, str) and _FORMULA_PREFIX.match(value) else value


def unescape_cell(text: str) -> str:
    """Remove the apostrophe that `format_csv` puts before a formula character."""
    return text.removeprefix("'") if _FORMULA_PREFIX.match(text) else text
