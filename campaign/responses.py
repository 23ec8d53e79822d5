"""Parsing of the annotators' responses: rows of answers files, and points from QuPath."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from urllib.parse import unquote

from pathal.benchmark.learners.labels import NO_LABEL
from pathal.campaign.label_context import CHOICE_SEPARATOR, LabelContext, LabelContexts
from pathal.campaign.state import NON_TARGET_CLASS
from pathal.common.csv_io import TABLE_SUFFIXES, CsvRow, find_table, parse_number, read_table
from pathal.common.errors import DatasetError, StudyError, format_truncated_list
from pathal.common.identifiers import IdMatcher, strip_invisible_characters
from pathal.datasets.annotations import is_polygon_file
from pathal.datasets.annotations.readers import read_classified_points
from pathal.datasets.base import Catalog
from pathal.datasets.file_search import find_files
from pathal.datasets.label_map import IGNORED, SKIPPED, UNANNOTATED, LabelEncoder
from pathal.datasets.wsi.slide import Slide

CANNOT_TELL = "cannot tell"

_CANNOT_TELL_SYNONYMS = ("can't tell", "cant tell", "cannot_tell", "unsure", "?")
_NON_TARGET_SYNONYM = "none"
_UNNAMED_ANNOTATOR, _QUPATH_ANNOTATOR = "an unnamed annotator", "QuPath points"
_UNREADABLE_SUFFIXES = (".numbers", ".qpdata")
_OUTPUT_QUALIFIER = re.compile(r"(?i)\.(predicted|suggested)\b.*")
_COLUMN_SYNONYMS = {
    "label": "class",
    "answer": "class",
    "image": "slide",
    "patch": "slide",
    "file": "slide",
    "slide id": "slide",
    "reader": "annotator",
}
_AMBIGUOUS_NUMBER = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_MAX_REPORTED_ERRORS = 10


@dataclass(frozen=True)
class Response:
    """The class that one annotator assigned to a patch, or to a point in level-0 pixels."""

    slide: str
    x: float
    y: float
    class_id: int  # NO_LABEL for "cannot tell"
    annotator: str
    answered_at: datetime | None
    image_hash: str
    has_all_choices: bool  # whether the annotator was offered all of the current classes
    is_decision: bool  # overrides the votes
    is_from_page: bool
    path: Path
    source: str  # `path` and the position in it, for messages


class ResponseReader:
    """Reads responses, and validates them against a dataset's slides and classes.

    Attributes:
        warnings: Messages about the files and rows that `read_responses` skipped.
    """

    def __init__(self, catalog: Catalog, choices: Sequence[str], contexts: LabelContexts) -> None:
        self.warnings: list[str] = []
        self._errors: list[str] = []
        self._entries = {entry.slide: entry for entry in catalog.entries}
        self._choices, self._contexts = choices, contexts
        self._class_ids = _build_class_lookup(catalog, choices)
        self._has_coordinates = bool(catalog.legend)  # patches have none
        self._bounds: dict[str, tuple[int, int, int, int]] = {}
        self._is_complete_by_choices: dict[str, bool] = {}

    def read_responses(self, directory: Path) -> list[Response]:
        """Return the responses under `directory` and in the slides' annotation files.

        Raises:
            DatasetError: With one message for each invalid row or point.
        """
        responses: list[Response] = []
        for path in find_files(directory, (*TABLE_SUFFIXES, *_UNREADABLE_SUFFIXES)):
            if path.suffix.lower() in _UNREADABLE_SUFFIXES:
                self.warnings.append(f"Not read; export it as CSV or GeoJSON: {path}")
            elif not path.name.startswith("~") and path.stat().st_size:  # ~ marks a lock file
                responses += self._read_table_responses(path)
        for path in find_files(directory, (".geojson",), include_predictions=True):
            responses += self._read_point_responses(path, self._match_file_name(path))
        for entry in self._entries.values():
            for path in (file.path for file in entry.label_files if is_polygon_file(file.path)):
                responses += self._read_point_responses(path, entry.slide)
        check_no_errors(self._errors)
        return responses

    def check_bounds(self, responses: Sequence[Response]) -> None:
        """Raise DatasetError if any of `responses` is outside its slide's scanned area."""
        for response in responses:
            left, top, width, height = self._read_bounds(response.slide)
            if not (left <= response.x < left + width and top <= response.y < top + height):
                self._errors.append(
                    f"{response.source}: ({response.x:.0f}, {response.y:.0f}) is outside slide "
                    f"{response.slide}; expected level-0 pixels with x from {left} to "
                    f"{left + width - 1} and y from {top} to {top + height - 1}"
                )
        check_no_errors(self._errors)

    def _read_table_responses(self, path: Path) -> Iterator[Response]:
        columns = ["slide", *(["x", "y"] if self._has_coordinates else []), "class"]
        read = find_table if path.suffix.lower() == ".txt" else read_table
        table = read(path, columns, DatasetError, _COLUMN_SYNONYMS)
        if table is None:
            self.warnings.append(f"Not read, as it has no columns {', '.join(columns)}: {path}")
            return
        rows = [row for row in table.rows if row["class"]]  # the others are not answered yet
        reviewed_rows = [row for row in rows if not _is_unreviewed_prediction(row)]
        if prediction_count := len(rows) - len(reviewed_rows):
            self.warnings.append(
                f"Unreviewed predictions excluded from {path}: {prediction_count}. To make one an "
                "answer, enter your name in its column `annotator`."
            )
        for row in reviewed_rows:
            with self._collect_errors(source := f"{path}, line {row.line_number}"):
                yield self._parse_row(row, path, source)

    def _read_point_responses(self, path: Path, slide: str) -> Iterator[Response]:
        for number, (x, y, name) in enumerate(read_classified_points(path), 1):
            if self._class_ids.get(_normalize_class_name(name), NO_LABEL) is not None:
                cells = {"slide": slide, "x": f"{x:f}", "y": f"{y:f}", "class": name}
                cells |= {"annotator": _QUPATH_ANNOTATOR, "origin": "qupath"}
                with self._collect_errors(source := f"{path}, point {number}"):
                    yield self._parse_row(CsvRow(number, cells), path, source)

    def _match_file_name(self, path: Path) -> str:
        stem = _OUTPUT_QUALIFIER.sub("", path.stem)
        if slide := self._find_slide(stem) or self._find_slide(unquote(stem)):
            return slide
        raise DatasetError(f"{path}: the dataset has no slide {stem!r}; name it SLIDE.geojson")

    @contextmanager
    def _collect_errors(self, source: str) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            self._errors.append(f"{source}: {error}")

    def _parse_row(self, row: CsvRow, path: Path, source: str) -> Response:
        """Convert `row` to a response; raise ValueError if a field is invalid."""
        slide = self._find_slide(row["slide"])
        if slide is None:
            raise ValueError(
                f"the dataset has no slide {row['slide']!r}; correct or delete the row"
            )
        class_name = _normalize_class_name(row["class"])
        class_id = self._class_ids.get(class_name)
        if class_id is None:
            choices = format_truncated_list([*self._choices, CANNOT_TELL], 99)
            hint = ", or list it under `skip` in dataset.toml" if is_polygon_file(path) else ""
            raise ValueError(f"unknown class {row['class']!r}; expected one of {choices}{hint}")
        x, y = self._parse_position(row, slide) if self._has_coordinates else (0.0, 0.0)
        context = LabelContext(image_hash := row["image hash"].lower(), row["choices"])
        if not (is_from_page := all(context)):
            context = self._contexts.resolve_answer_context(slide, x, y, class_name, self._choices)
        return Response(
            slide=slide,
            x=x,
            y=y,
            class_id=class_id,
            annotator=strip_invisible_characters(row["annotator"]) or _UNNAMED_ANNOTATOR,
            answered_at=_parse_time(row["answered at"]),
            image_hash=image_hash or context.image_hash,
            has_all_choices=self._has_all_choices(context.choices),
            is_decision=_parse_decision(row["decision"]),
            is_from_page=is_from_page,
            path=path,
            source=source,
        )

    def _parse_position(self, row: CsvRow, slide: str) -> tuple[float, float]:
        """Return the level-0 (x, y) of `row`, converting QuPath coordinates by its `origin`."""
        x, y = _parse_coordinate(row, "x"), _parse_coordinate(row, "y")
        origin = row["origin"].casefold()
        if origin not in ("", "image", "qupath"):
            raise ValueError(f"origin is {row['origin']!r}; expected `qupath` or `image`")
        is_suggested = row["image hash"] or self._contexts.is_question(slide, x, y)
        if origin == "image" or (is_suggested and not origin):
            return x, y
        left, top = self._read_bounds(slide)[:2]
        if (left or top) and not origin:
            raise ValueError(
                f"the scanned area of {slide} starts at ({left}, {top}), so the origin of x and y "
                "is ambiguous. Add a column `origin`: `qupath` for the coordinates that QuPath "
                "shows, or `image` for level-0 pixels of the whole image"
            )
        return x + left, y + top

    def _read_bounds(self, slide_id: str) -> tuple[int, int, int, int]:
        if slide_id not in self._bounds:
            entry = self._entries[slide_id]
            with Slide(entry.image, entry.mpp) as slide:
                self._bounds[slide_id] = slide.bounds
        return self._bounds[slide_id]

    def _has_all_choices(self, choices: str) -> bool:
        """Return whether the joined `choices` include each current class, by any of its names."""
        if choices not in self._is_complete_by_choices:
            text = _normalize_class_name(f"{CHOICE_SEPARATOR}{choices}{CHOICE_SEPARATOR}")
            offered_ids = {
                class_id
                for name, class_id in self._class_ids.items()
                if f"{CHOICE_SEPARATOR}{name}{CHOICE_SEPARATOR}" in text
            }
            self._is_complete_by_choices[choices] = offered_ids >= set(range(len(self._choices)))
        return self._is_complete_by_choices[choices]

    def _find_slide(self, name: str) -> str | None:
        """Return the slide whose ID, or else whose unique file name, matches `name`; else None."""
        if name in self._entries:
            return name
        name = name.replace("\\", "/")
        slide_matcher, alias_matcher = self._matchers
        alias = alias_matcher.find_match(name) or ""
        return slide_matcher.find_match(name) or self._slides_by_alias.get(alias)

    @cached_property
    def _matchers(self) -> tuple[IdMatcher, IdMatcher]:
        """The matchers of slide IDs and of aliases.

        They are built lazily: most files use exact IDs, and indexing 100,000 patches is slow.
        """
        return IdMatcher(self._entries), IdMatcher(self._slides_by_alias)

    @cached_property
    def _slides_by_alias(self) -> dict[str, str]:
        pairs = {
            (alias, entry.slide)
            for entry in self._entries.values()
            for alias in (
                entry.image.name,
                entry.image.stem,
                entry.slide.removesuffix(entry.image.suffix),
            )
        }
        counts = Counter(alias for alias, _ in pairs)
        return {alias: slide for alias, slide in pairs if counts[alias] == 1}


def check_target_names(names: Sequence[str]) -> None:
    """Raise StudyError if a patch class in `names` is reserved or is a duplicate."""
    reserved = {NON_TARGET_CLASS, _NON_TARGET_SYNONYM, CANNOT_TELL, *_CANNOT_TELL_SYNONYMS}
    keys = [_normalize_class_name(name) for name in names]
    for name, key in zip(names, keys, strict=True):
        if key in reserved:
            raise StudyError(
                f"--classes: {name!r} is reserved, as the page always offers `{NON_TARGET_CLASS}` "
                f"and `{CANNOT_TELL}`; omit or rename it"
            )
        if keys.count(key) > 1:
            raise StudyError(f"--classes: {name!r} is repeated; letter case does not count")


def _build_class_lookup(catalog: Catalog, choices: Sequence[str]) -> dict[str, int | None]:
    """Map each normalized class name to its index in `choices`, NO_LABEL, or None if skipped."""
    class_ids: dict[str, int | None] = dict.fromkeys(
        [CANNOT_TELL, *_CANNOT_TELL_SYNONYMS], NO_LABEL
    )
    if catalog.legend:
        encoder = LabelEncoder(choices, catalog.legend)
        special_ids = {IGNORED: NO_LABEL, SKIPPED: None, UNANNOTATED: None}
        for name in {n for names in catalog.legend.values() for n in names if isinstance(n, str)}:
            if (class_id := encoder.encode_name(name)) is not None:
                class_ids[_normalize_class_name(name)] = special_ids.get(class_id, class_id)
    else:
        class_ids[_NON_TARGET_SYNONYM] = len(choices) - 1
    return class_ids | {_normalize_class_name(name): index for index, name in enumerate(choices)}


def _normalize_class_name(name: str) -> str:
    return strip_invisible_characters(name).casefold().replace("’", "'")


def _parse_coordinate(row: CsvRow, axis: str) -> float:
    if _AMBIGUOUS_NUMBER.fullmatch(row[axis]):
        raise ValueError(
            f"{axis} is {row[axis]}, where the separator may be a decimal or a thousands "
            "separator; write an integer pixel coordinate without either"
        )
    coordinate = parse_number(row[axis])
    if coordinate is None:
        raise ValueError(f"{axis} is {row[axis]!r}; expected a pixel coordinate")
    return coordinate


def _parse_time(cell: str) -> datetime | None:
    """Parse `cell` as an ISO 8601 timestamp, by default in UTC; return None if it is empty."""
    if not cell:
        return None
    try:
        time = datetime.fromisoformat(cell.upper())
    except ValueError:
        raise ValueError(
            f"answered_at is {cell!r}; expected ISO 8601, such as 2027-01-31T14:05:00Z"
        ) from None
    return time.replace(tzinfo=time.tzinfo or UTC)


def _parse_decision(cell: str) -> bool:
    if cell.casefold() not in ("", "no", "yes"):
        raise ValueError(f"decision is {cell!r}; expected `yes`, `no` or an empty cell")
    return cell.casefold() == "yes"


def _is_unreviewed_prediction(row: CsvRow) -> bool:
    """Return whether `row` is a prediction with an unchanged class and no `annotator`."""
    is_prediction = row["probability"] or row["predicted class"]
    predicted_class = _normalize_class_name(row["predicted class"] or row["class"])
    is_corrected = _normalize_class_name(row["class"]) != predicted_class
    return bool(is_prediction) and not is_corrected and not row["annotator"]


def check_no_errors(errors: list[str]) -> None:
    """Raise a DatasetError that lists up to `_MAX_REPORTED_ERRORS` of `errors`, if any exist."""
    if (omitted_count := len(errors) - _MAX_REPORTED_ERRORS) > 0:
        errors = [*errors[:_MAX_REPORTED_ERRORS], f"... and {omitted_count} more lines"]
    if errors:
        raise DatasetError("\n".join(errors))
