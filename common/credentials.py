"""Recognizes settings that may hold a credential, so that shared files can omit them."""

import re
from typing import Any

_SECRET_KEY = re.compile(
    r"(?i)passw|secret|credential|authoriz|(^|[_-]|api|access)(token|key|auth|pass|pwd)$"
)
# A URL with user information or a signed query, or a connection string.
_SECRET_VALUE = re.compile(r"(?i)://\S*[@?]|(password|pwd|token)\s*=")


def is_secret_setting(key: str, value: Any) -> bool:
    """Return whether `key` or `value` matches a pattern of passwords, tokens or signed URLs."""
    if value is None or isinstance(value, bool):
        return False
    has_secret_value = not isinstance(value, dict) and _SECRET_VALUE.search(str(value))
    return bool(_SECRET_KEY.search(key) or has_secret_value)
