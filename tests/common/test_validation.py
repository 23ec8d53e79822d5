import pytest
from pydantic import ValidationError

from pathal.common.types import BaseConfig
from pathal.common.validation import format_validation_error


class Server(BaseConfig):
    port: int = 80


class Settings(BaseConfig):
    name: str
    sizes: list[int] = []
    server: Server = Server()


def format_errors(values, **options):
    with pytest.raises(ValidationError) as caught:
        Settings.model_validate(values)
    return format_validation_error(caught.value, Settings, **options).splitlines()


def test_format_validation_error_includes_each_key_and_value():
    assert format_errors({"sizes": [1, None], "port": 1}, prefix="app.") == [
        "app.name: Field required",
        "app.sizes.1 = None: Input should be a valid integer",
        "unknown key app.port; the nearest is app.server.port",
    ]


def test_format_validation_error_omits_secret_values():
    lines = format_errors({"server": {"port": "password"}}, secret_keys=["server"])
    assert lines[1].startswith("server.port: ") and "password" not in "".join(lines)


def test_format_validation_error_truncates_long_output():
    lines = format_errors({"name": "a", "sizes": ["x" * 10_000] * 25})
    assert lines[20:] == ["and 5 more errors"] and max(map(len, lines)) < 400
