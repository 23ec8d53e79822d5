"""Parsing of TOML within limits of size and nesting depth."""

import re
import tomllib
from pathlib import Path
from typing import Any

from pathal.common.errors import check_file_size

_MAX_MEGABYTES, _MAX_DEPTH = 10, 32
_DEPTH_MESSAGE = f"its tables or arrays are nested more than {_MAX_DEPTH} deep"
# tomllib needs memory that is quadratic in the length of a dotted key, so this is checked first.
_KEY_PART = r"""(?:[\w-]++|"(?:\\.|[^"\\\n])*+"|'[^'\n]*+')"""
_LONG_DOTTED_KEY = re.compile(rf"(?m)^[ \t\[]*+(?:{_KEY_PART}[ \t]*+\.[ \t]*+){{{_MAX_DEPTH}}}")


def read_toml(path: Path) -> dict[str, Any]:
    """Parse the TOML file at `path`; raise OSError or ValueError if it is unreadable or invalid."""
    check_file_size(path, _MAX_MEGABYTES)
    return parse_toml(path.read_text(encoding="utf-8-sig"))


def parse_toml(text: str) -> dict[str, Any]:
    """Parse `text`, and raise ValueError if it is invalid or too deeply nested."""
    if _LONG_DOTTED_KEY.search(text):
        raise ValueError(_DEPTH_MESSAGE)
    try:
        document = tomllib.loads(text)
    except RecursionError:
        raise ValueError(_DEPTH_MESSAGE) from None
    check_depth(document)
    return document


def check_depth(value: object, depth: int = 0) -> None:
    """Raise ValueError if `depth` plus the nesting depth of `value` exceeds `_MAX_DEPTH`."""
    if depth > _MAX_DEPTH:
        raise ValueError(_DEPTH_MESSAGE)
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            check_depth(child, depth + 1)
