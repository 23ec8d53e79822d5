import hashlib

import numpy as np
import pytest
from damage import CORRUPTIONS

from pathal.common.cache import hash_files, read_checksummed_bytes, write_checksummed_bytes


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_read_checksummed_bytes_returns_none_after_corruption(tmp_path, corruption):
    path, content = tmp_path / "file", b"\nline 1\nline 2" * 50
    write_checksummed_bytes(path, content)
    assert read_checksummed_bytes(path) == content
    CORRUPTIONS[corruption](path, np.random.default_rng(100))
    assert read_checksummed_bytes(path) is None


def test_hash_files_includes_every_component(tmp_path):
    header, data = tmp_path / "header", tmp_path / "data"
    header.write_bytes(b"header")
    for content in (b"1", b"22"):
        data.write_bytes(content)
        first, second = (hashlib.sha256(part).hexdigest() for part in (b"header", content))
        expected = hashlib.sha256(f'[["{first}", "{second}"]]'.encode()).hexdigest()[:20]
        assert hash_files([header], lambda path: [path, data]) == {header: expected}
