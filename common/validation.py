"""Formatting of pydantic validation errors as messages that name the key and its value."""

import reprlib
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

_MAX_ERROR_COUNT = 20
_VALUE_FORMATTER = reprlib.Repr(maxstring=200, maxother=200, maxlist=20)


def format_validation_error(
    error: ValidationError,
    model: type[BaseModel],
    prefix: str = "",
    secret_keys: Collection[str] = (),
) -> str:
    """Format `error` with one line for each invalid or unknown key.

    Args:
        error: The exception that validating `model` raised.
        model: The pydantic model, whose keys are suggested in place of unknown ones.
        prefix: Text to put before every dotted key, such as "report.".
        secret_keys: Top-level keys whose values are omitted, because they may hold a password.
    """
    lines = [
        _format_unknown_key(details, model, prefix)
        if details["type"] == "extra_forbidden"
        else _format_invalid_value(details, prefix, secret_keys)
        for details in error.errors()[:_MAX_ERROR_COUNT]
    ]
    if error.error_count() > _MAX_ERROR_COUNT:
        lines.append(f"and {error.error_count() - _MAX_ERROR_COUNT} more errors")
    return "\n".join(lines)


def _format_invalid_value(details: ErrorDetails, prefix: str, secret_keys: Collection[str]) -> str:
    location, value = details["loc"], details["input"]
    subject = (prefix + ".".join(map(str, location))).removesuffix(".")
    # For a missing key or a failed model validator, the input is the entire enclosing table.
    if location and location[0] not in secret_keys and not isinstance(value, dict):
        subject += f" = {_VALUE_FORMATTER.repr(value)}"
    message = details["msg"].removeprefix("Value error, ")
    return f"{subject}: {message}" if subject else message


def _format_unknown_key(details: ErrorDetails, model: type[BaseModel], prefix: str) -> str:
    location, value = list(map(str, details["loc"])), details["input"]
    while isinstance(value, dict) and value:
        name, value = next(iter(value.items()))
        location.append(name)
    key, valid_keys = ".".join(location), list(_iterate_dotted_keys(model))
    same_name_keys = [other for other in valid_keys if other.rpartition(".")[2] == location[-1]]
    matches = get_close_matches(key.lower(), same_name_keys or valid_keys, n=1, cutoff=0)
    hint = f"the nearest is {prefix}{matches[0]}" if matches else "this table takes no keys"
    return f"unknown key {prefix}{key}; {hint}"


def _iterate_dotted_keys(model: type[BaseModel]) -> Iterator[str]:
    """Yield the dotted key of each leaf field; NAME stands for the key of a mapping of models."""
    for name, field in model.model_fields.items():
        value_type = (get_args(field.annotation) or [None])[-1]
        nested_keys = [
            f"{name}.{infix}{key}"
            for infix, nested_type in (("", field.annotation), ("NAME.", value_type))
            if isinstance(nested_type, type) and issubclass(nested_type, BaseModel)
            for key in _iterate_dotted_keys(nested_type)
        ]
        yield from nested_keys or [name]
