"""SHA-256 hashes of bytes, files and JSON values.

The outputs are stored in users' files and determine sample orders, so they must never change.
"""

import hashlib
import json
from collections.abc import Buffer
from pathlib import Path


def hash_bytes(content: Buffer) -> str:
    """Return the SHA-256 of `content` as 64 hexadecimal digits."""
    return hashlib.sha256(content).hexdigest()


def hash_file(path: Path) -> str:
    """Return the SHA-256 of the file at `path` as 64 hexadecimal digits."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_values(*values: object) -> str:
    """Return the first 20 hexadecimal digits of the SHA-256 of `values` serialized as JSON."""
    return hash_bytes(json.dumps(values, sort_keys=True, default=str).encode())[:20]
