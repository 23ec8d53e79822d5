"""Normalization and matching of patient and slide IDs that users enter."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

_DASHES = re.compile("[\u2010-\u2015\u2212]")
_ZERO_DECIMALS = re.compile(r"^(\d+)[.,]0+$")
_LEADING_ZEROS = re.compile(r"(?<!\d)(?<!\d\.)0+(?=\d)")


def strip_invisible_characters(text: str) -> str:
    """Remove Unicode format characters from `text`, normalize to NFC and collapse whitespace."""
    if not text.isascii():
        text = "".join(character for character in text if unicodedata.category(character) != "Cf")
    return " ".join(unicodedata.normalize("NFC", text).split())


def normalize_id(text: str) -> str:
    """Return a key that ignores case, dash variants, leading zeros and zero decimals.

    `007`, `7` and `7.0` have the same key, and so do `Case-07` and `case-7`.
    """
    key = unicodedata.normalize("NFKC", strip_invisible_characters(text))
    key = _DASHES.sub("-", key.casefold().removeprefix("'"))
    return _LEADING_ZEROS.sub("", _ZERO_DECIMALS.sub(r"\1", key))


class IdMatcher:
    """An index of a dataset's IDs by their normalized keys."""

    def __init__(self, ids: Iterable[str]) -> None:
        self._ids_by_key: dict[str, set[str]] = defaultdict(set)
        for identifier in ids:
            self._ids_by_key[normalize_id(identifier)].add(identifier)

    def find_match(self, text: str) -> str | None:
        """Return the ID equal to `text`, else the only ID with the same key, else None."""
        matches = self._ids_by_key.get(normalize_id(text), set())
        if text in matches:
            return text
        return next(iter(matches)) if len(matches) == 1 else None
