"""Exceptions for invalid user input. The CLI prints their messages without a traceback."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path


class PathalError(Exception):
    """The base class of errors whose message is written for the user."""

    @classmethod
    @contextmanager
    def wrap_file_errors(cls, path: Path, *extra_types: type[Exception]) -> Iterator[None]:
        """Re-raise `OSError`, `ValueError` and `extra_types` as `cls`, prefixed with `path`."""
        caught_types: tuple[type[Exception], ...] = (OSError, ValueError, *extra_types)
        try:
            yield
        except UnicodeDecodeError as error:
            raise cls(f"{path}: not UTF-8 text; save it as UTF-8") from error
        except caught_types as error:
            raise cls(f"{path}: {getattr(error, 'strerror', None) or error}") from error


class DatasetError(PathalError):
    """An image, annotation, manifest or dataset configuration is invalid."""


class StudyError(PathalError):
    """A configuration, study directory or campaign is invalid."""


class StrategyError(PathalError):
    """A strategy is incompatible with the study, or returned an invalid ranking."""


class ReportError(PathalError):
    """An input file or option of a report is invalid."""


def check_file_size(path: Path, max_megabytes: int) -> None:
    """Raise `ValueError` if `path` exceeds `max_megabytes`; call it inside `wrap_file_errors`."""
    if path.stat().st_size > max_megabytes << 20:
        raise ValueError(f"larger than the limit of {max_megabytes} MB")


def format_truncated_list(items: Iterable[object], max_items: int = 8) -> str:
    """Join the first `max_items` of `items` with commas, and append "..." if there are more."""
    strings = [str(item) for item in islice(items, max_items + 1)]
    return ", ".join(strings[:max_items]) + (", ..." if len(strings) > max_items else "")
