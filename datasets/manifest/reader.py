"""Parsing of `manifest.csv`, with checks for anything that could leak a patient across splits."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import get_close_matches
from itertools import pairwise
from pathlib import Path

from pathal.common.csv_io import CsvRow, parse_number, read_table
from pathal.common.errors import DatasetError, format_truncated_list
from pathal.common.identifiers import normalize_id, strip_invisible_characters
from pathal.datasets.base import RESERVED_COHORTS, SPLITS, Entry, LabelFile
from pathal.datasets.manifest.file_types import LABEL_SUFFIXES, identify_slide
from pathal.datasets.wsi.formats import describe_unsupported_format, get_slide_stem, split_scene
from pathal.datasets.wsi.slide import PLAUSIBLE_MPP_RANGE, is_plausible_mpp

COLUMNS = ("slide", "patient", "image", "annotation", "split", "cohort", "mpp")

_PATIENT_TERMS = ("patient", "case", "subject", "participant", "donor")
_COLUMN_SYNONYMS = {
    "slide": ["slide id", "slide name"],
    "patient": [
        *(term + suffix for term in _PATIENT_TERMS for suffix in ("", " id", "id", " number")),
        "pid",
    ],
    "annotation": ["annotations", "mask", "masks"],
    "split": ["set", "subset", "partition"],
}
_SLIDE_LABEL_HEADERS = ("label", "labels", "class", "category", "diagnosis", "grade", "target")
_SPLIT_SYNONYMS = {
    "train": "pool",
    "training": "pool",
    "val": "validation",
    "valid": "validation",
    "testing": "test",
    "auto": "",
}
_SCIENTIFIC_NOTATION = re.compile(r"\d([.,]\d+)?E\+\d+")
_MISSING_VALUES = ("n/a", "#n/a", "na", "nan", "null", "none", "-", "?", "#ref!", "#value!")


def read_manifest(path: Path) -> tuple[list[Entry], list[str], list[str]]:
    """Parse the manifest at `path`. A split declared in one row applies to the whole patient.

    Returns:
        The entries of the valid rows, error messages, and notes.

    Raises:
        DatasetError: If the file is unreadable or its columns are ambiguous.
    """
    rows = _read_rows(path)
    entries, errors = [], []
    for row in rows:
        try:
            entries.append(_parse_row(row, path.parent))
        except ValueError as error:
            errors.append(f"{path}, line {row.line_number}: {error}")
    entries, notes = _unify_patient_ids(entries)
    errors += [
        f"{path}: {error}" for error in (*_find_merged_cells(rows), *_find_conflicts(entries))
    ]
    if not rows:
        errors.append(f"{path}: lists no images")
    declaring_entries = {entry.patient: entry for entry in entries if entry.split}
    for index, entry in enumerate(entries):
        if source := declaring_entries.get(entry.patient):
            entries[index] = replace(entry, split=source.split, cohort=source.cohort)
    return entries, errors, notes


def replace_label_files(entry: Entry, files: Sequence[LabelFile]) -> Entry:
    """Return a copy of `entry` whose `label_files` are `files`."""
    if files and not files[0].class_name:
        return replace(entry, annotation=files[0].path, additional_annotations=tuple(files[1:]))
    return replace(entry, annotation=None, additional_annotations=tuple(files))


def parse_path(text: str, directory: Path) -> Path:
    """Return the normalized path `text`, which may use backslashes, relative to `directory`."""
    return Path(os.path.normpath(directory / text.replace("\\", "/")))


def _read_rows(path: Path) -> list[CsvRow]:
    """Read the rows of `path`, with synonymous headers renamed to the names in `COLUMNS`."""
    table = read_table(path, ["image"], DatasetError)
    non_empty_headers = [
        header for header in dict.fromkeys(table.columns) if any(row[header] for row in table.rows)
    ]
    with DatasetError.wrap_file_errors(path):
        headers = {column: _find_header(column, non_empty_headers) for column in COLUMNS}
        unused_headers = [header for header in non_empty_headers if header not in headers.values()]
        missing_columns = [column for column in COLUMNS if headers[column] not in table.columns]
        label_headers = [h for h in unused_headers if _is_slide_label_column(h, table.rows)]
        _check_unused_headers(
            [h for h in unused_headers if h not in label_headers], missing_columns
        )
        _check_patient_grouping(table.rows, headers["patient"], unused_headers)
    return [
        CsvRow(row.line_number, {column: row[header] for column, header in headers.items()})
        for row in table.rows
    ]


def _find_header(column: str, headers: list[str]) -> str:
    synonyms = [header for header in _COLUMN_SYNONYMS.get(column, []) if header in headers]
    if column in headers or not synonyms:
        return column
    if len(synonyms) > 1:
        raise ValueError(
            f"any of {format_truncated_list(synonyms)} could be the {column} column; rename one "
            f"to {column!r}"
        )
    return synonyms[0]


def _is_slide_label_column(header: str, rows: list[CsvRow]) -> bool:
    """Return whether the column `header` contains slide-level labels, which pathal ignores.

    Raises:
        ValueError: If the column contains label files instead.
    """
    if header not in _SLIDE_LABEL_HEADERS:
        return False
    values = {row[header].strip().casefold() for row in rows} - {""}
    if any(Path(value).suffix in LABEL_SUFFIXES for value in values):
        raise ValueError(f"the column {header!r} lists label files; rename it to 'annotation'")
    return not values <= {*SPLITS, *_SPLIT_SYNONYMS}


def _check_unused_headers(unused_headers: list[str], missing_columns: list[str]) -> None:
    """Raise ValueError if an unused header may be a misspelling or synonym of a missing column."""
    for header in unused_headers:
        if matches := get_close_matches(header, missing_columns, 1, cutoff=0.7):
            raise ValueError(f"rename the column {header!r} to {matches[0]!r}, or remove it")
    required_columns = [column for column in ("patient", "split") if column in missing_columns]
    if unused_headers and required_columns:
        names = format_truncated_list(
            repr(header) if header else "(no header)" for header in unused_headers
        )
        raise ValueError(
            f"there is no {' or '.join(required_columns)} column, and one of these unknown columns "
            f"may contain it: {names}. If so, rename it. If not, add an empty column named "
            f"{' and one named '.join(required_columns)}"
        )


def _check_patient_grouping(
    rows: list[CsvRow], patient_header: str, unused_headers: list[str]
) -> None:
    """Raise ValueError if one value of an unused patient or case column spans several patients."""
    for header in (name for name in unused_headers if name in _COLUMN_SYNONYMS["patient"]):
        patients_by_value = defaultdict(set)
        for row in rows:
            if row[header]:
                patients_by_value[normalize_id(row[header])].add(normalize_id(row[patient_header]))
        if any(len(patients) > 1 for patients in patients_by_value.values()):
            raise ValueError(
                f"the column {header!r} groups rows that {patient_header!r} separates; keep the "
                "one that identifies the patient, and remove or rename the other"
            )


def _parse_row(row: CsvRow, directory: Path) -> Entry:
    if not row["image"]:
        raise ValueError("the image cell is empty")
    image = parse_path(row["image"].strip(), directory)
    file, scene = split_scene(image)
    if message := describe_unsupported_format(file):
        raise ValueError(f"{file}: {message}")
    if not file.is_file():
        raise ValueError(f"no such image: {image}")
    split = strip_invisible_characters(row["split"]).lower()
    split = _SPLIT_SYNONYMS.get(split, split)
    if split and split not in SPLITS:
        raise ValueError(f"split {row['split']!r} is not one of {format_truncated_list(SPLITS)}")
    cohort = ""
    if split == "external":
        cohort = strip_invisible_characters(row["cohort"]) or "external"
    if cohort in RESERVED_COHORTS:
        raise ValueError(f"an external cohort cannot be named {cohort!r}")
    slide = row["slide"] or get_slide_stem(image)
    patient = _parse_patient(row["patient"]) or strip_invisible_characters(
        file.stem if scene else slide
    )
    entry = Entry(slide, patient, image, None, split, cohort, _parse_mpp(row["mpp"]))
    if strip_invisible_characters(row["annotation"]).casefold() == "negative":
        return replace(entry, negative=True)
    files = _parse_label_files(row["annotation"].strip(), directory)
    if not all(file.path.suffix.strip(".") or file.path.exists() for file in files):
        raise ValueError(
            f"annotation {row['annotation']!r} is not a file name. Write `negative` for a slide "
            "that has none of the classes, or leave the cell empty if it is not annotated yet"
        )
    return replace_label_files(entry, files)


def _parse_label_files(cell: str, directory: Path) -> list[LabelFile]:
    """Parse `cell` as one path, or as `PATH` and `CLASS: PATH` items separated by `|`.

    Relative paths are resolved against `directory`.
    """
    if cell and "|" not in cell and (path := parse_path(cell, directory)).is_file():
        return [LabelFile(path)]
    items = [item.strip().rpartition(": ") for item in cell.split("|") if item.strip()]
    return [LabelFile(parse_path(text.strip(), directory), name) for name, _, text in items]


def _parse_patient(cell: str) -> str:
    patient = strip_invisible_characters(cell)
    if _SCIENTIFIC_NOTATION.fullmatch(patient):
        raise ValueError(
            f"patient {patient} is a number that a spreadsheet has rounded; format the column as "
            "text, and enter the IDs again"
        )
    if patient.casefold() in _MISSING_VALUES:
        raise ValueError(f"{patient!r} is not a patient ID; give each unknown patient an ID")
    return patient


def _parse_mpp(cell: str) -> float | None:
    if not cell:
        return None
    mpp = parse_number(cell)
    if mpp is None or not is_plausible_mpp(mpp):
        min_mpp, max_mpp = PLAUSIBLE_MPP_RANGE
        raise ValueError(f"mpp {cell!r} is not a number from {min_mpp} to {max_mpp}")
    return mpp


def _unify_patient_ids(entries: list[Entry]) -> tuple[list[Entry], list[str]]:
    """Return `entries` with one canonical spelling per patient ID, and notes on merged IDs.

    This keeps all slides of a patient in the same split.
    """
    spellings: dict[str, set[str]] = defaultdict(set)
    for entry in entries:
        spellings[normalize_id(entry.patient)].add(entry.patient)
    # The longest spelling retains any leading zeros.
    canonical_ids = {key: max(sorted(ids), key=len) for key, ids in spellings.items()}
    groups = [" = ".join(sorted(ids)) for ids in spellings.values() if len(ids) > 1]
    notes = [f"Spellings taken as one patient: {format_truncated_list(groups)}."] if groups else []
    return [
        replace(entry, patient=canonical_ids[normalize_id(entry.patient)]) for entry in entries
    ], notes


def _find_merged_cells(rows: list[CsvRow]) -> Iterator[str]:
    """Yield an error for each pattern of blank cells in `rows` that indicates merged cells.

    A CSV export writes the value of a merged cell only in its first row.
    """
    line_numbers = [row.line_number for row in rows if not row["patient"]]
    if 0 < len(line_numbers) < len(rows):
        yield (
            f"no patient on line {format_truncated_list(line_numbers)}, though other rows have "
            "one. Merged cells are saved like this; write the patient in every row"
        )
    if _has_merged_split_cells(rows):
        yield (
            "each split is followed by rows with a blank split. Merged cells are saved like this; "
            "write the split in every row, or `auto` to have it assigned at random"
        )
    cohorts = {row["cohort"] for row in rows if row["split"].casefold() == "external"} - {""}
    assigned_patients = {normalize_id(row["patient"]) for row in rows if row["split"]} - {""}
    line_numbers = [
        row.line_number
        for row in rows
        if row["cohort"] in cohorts
        and not row["split"]
        and normalize_id(row["patient"]) not in assigned_patients
    ]
    if line_numbers:
        yield (
            f"line {format_truncated_list(line_numbers)} names an external cohort, but no split. "
            "Merged cells are saved like this; write `external` in every row of the cohort"
        )


def _has_merged_split_cells(rows: list[CsvRow]) -> bool:
    """Return whether the blank split cells in `rows` appear to result from merged cells.

    This is the case if most non-blank split cells start a block of several patients.
    """
    start_indices = [index for index, row in enumerate(rows) if row["split"]]
    splits = {rows[index]["split"].casefold() for index in start_indices}
    if start_indices[:1] != [0] or len(splits) < 2:
        return False
    blocks = [rows[start:end] for start, end in pairwise([*start_indices, len(rows)])]
    multi_patient_count = sum(
        len({row["patient"] or row["image"] for row in block}) > 1 for block in blocks
    )
    is_complete = bool(splits & {"pool", "train", "training"}) or len(splits) == len(blocks)
    return is_complete and multi_patient_count > 1 and 2 * multi_patient_count >= len(blocks)


def _find_conflicts(entries: list[Entry]) -> Iterator[str]:
    """Yield an error for each duplicate file or slide name in `entries`, and each split conflict.

    A split conflict is a patient who is assigned to more than one split.
    """
    slides_by_file: dict[str, list[str]] = defaultdict(list)
    splits_by_patient: dict[str, set[str]] = defaultdict(set)
    for entry in entries:
        slides_by_file[identify_slide(entry.image)].append(entry.slide)
        for file in entry.label_files:
            slides_by_file[str(file.path.resolve())].append(entry.slide)
        if entry.split:
            splits_by_patient[entry.patient].add(entry.cohort or entry.split)
    for name, slides in slides_by_file.items():
        if len(slides) > 1:
            yield f"{name} is listed more than once, for {format_truncated_list(slides)}"
    for slide, row_count in Counter(entry.slide for entry in entries).items():
        if row_count > 1:
            yield f"slide {slide} names {row_count} rows; make the slide column unique"
    for patient, splits in splits_by_patient.items():
        if len(splits) > 1:
            names = format_truncated_list(sorted(splits))
            yield f"patient {patient} is in more than one split: {names}"
