"""The cache directory, checksummed files, and memoized file hashes."""

import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import platformdirs

from pathal.common.atomic_io import write_atomically
from pathal.common.errors import PathalError
from pathal.common.hashing import hash_bytes, hash_file, hash_values
from pathal.common.parallel import map_in_threads
from pathal.common.paths import find_common_path

_EMPTY_CACHE_VARIABLE = "PATHAL_EMPTY_CACHE"  # an environment variable, which workers inherit
_DOWNLOAD_DIRECTORY_NAME = "weights"


def get_cache_directory(name: str) -> Path:
    """Return the subdirectory `name` of the cache, creating it if necessary."""
    root = os.environ.get("PATHAL_CACHE") or platformdirs.user_cache_dir("pathal")
    if name != _DOWNLOAD_DIRECTORY_NAME:
        root = os.environ.get(_EMPTY_CACHE_VARIABLE, root)
    directory = Path(root) / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory.resolve()


@contextmanager
def use_empty_cache() -> Iterator[None]:
    """Redirect the cache to a temporary directory, in this process and in new subprocesses.

    Downloaded weights stay available, so no network is needed, but are hashed on every use.
    """
    previous_value = os.environ.get(_EMPTY_CACHE_VARIABLE)
    with TemporaryDirectory(dir=get_cache_directory("recomputed")) as temporary_directory:
        os.environ[_EMPTY_CACHE_VARIABLE] = temporary_directory
        try:
            yield
        finally:
            del os.environ[_EMPTY_CACHE_VARIABLE]
            if previous_value:
                os.environ[_EMPTY_CACHE_VARIABLE] = previous_value


def write_checksummed_bytes(path: Path, content: bytes) -> None:
    """Atomically write `content` to `path`, preceded by a line with its SHA-256."""
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        file.write(f"{hash_bytes(content)}\n".encode())
        file.write(content)


def read_checksummed_bytes(path: Path) -> bytes | None:
    """Return the content of a checksummed file, or None if `path` is missing or corrupt."""
    try:
        checksum, _, content = path.read_bytes().partition(b"\n")
    except FileNotFoundError, IsADirectoryError:
        return None
    return content if checksum == hash_bytes(content).encode() else None


def write_checksummed_json(path: Path, data: dict[str, Any]) -> None:
    """Write `data` to `path` as a checksummed JSON file."""
    write_checksummed_bytes(path, json.dumps(data).encode())


def read_checksummed_json(path: Path) -> dict[str, Any]:
    """Return the data of a checksummed JSON file, or {} if `path` is missing or corrupt."""
    return dict(json.loads(read_checksummed_bytes(path) or "{}"))


def write_checksum_file(path: Path, **metadata: Any) -> None:
    """Write a sidecar file with the checksum and stat signature of `path`, and `metadata`."""
    integrity = {"stamp": get_stat_signature(path), "digest": _hash_components([path])}
    write_checksummed_json(_get_sidecar_path(path), metadata | integrity)


def read_verified_metadata(path: Path) -> dict[str, Any]:
    """Return the sidecar metadata of `path`, or {} if either file is missing or corrupt.

    `path` is hashed again only if its stat signature changed, or inside `use_empty_cache`.
    """
    metadata = read_checksummed_json(_get_sidecar_path(path))
    if not metadata or not path.is_file():
        return {}
    signature = get_stat_signature(path)
    is_trusted = signature == metadata["stamp"] and _EMPTY_CACHE_VARIABLE not in os.environ
    if not is_trusted and _hash_components([path]) != metadata["digest"]:
        return {}
    if signature != metadata["stamp"]:
        write_checksummed_json(_get_sidecar_path(path), metadata | {"stamp": signature})
    return metadata


def hash_files(
    paths: Sequence[Path], list_components: Callable[[Path], list[Path]] = lambda path: [path]
) -> dict[Path, str]:
    """Return the content hash of each of `paths`, memoized on disk by stat signature.

    For a multi-file format, `list_components` returns all the files that one path consists of.
    """
    if not paths:
        return {}
    memo_path = get_cache_directory("digests") / hash_values(find_common_path(paths))
    hashes: dict[str, str] = read_checksummed_json(memo_path)
    signatures = {path: " ".join(map(get_stat_signature, list_components(path))) for path in paths}
    if new_paths := [path for path, signature in signatures.items() if signature not in hashes]:
        new_hashes = map_in_threads(
            lambda path: _hash_components(list_components(path)), new_paths, "Hashing files"
        )
        hashes.update(zip((signatures[path] for path in new_paths), new_hashes, strict=True))
        write_checksummed_json(memo_path, hashes)
    return {path: hashes[signature] for path, signature in signatures.items()}


def get_stat_signature(path: Path) -> str:
    """Return the inode, size and timestamps of `path` as a string that any write changes."""
    with PathalError.wrap_file_errors(path):
        stat = path.stat()
    return f"{stat.st_ino}:{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}"


def _get_sidecar_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.seal")


def _hash_components(paths: Sequence[Path]) -> str:
    hashes = []
    for path in paths:
        with PathalError.wrap_file_errors(path):
            hashes.append(hash_file(path))
    return hash_values(hashes)
