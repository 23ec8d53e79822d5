"""An append-only disk cache of arrays whose rows are identified by string keys.

A cache directory contains a `*.rows` file of raw rows for each array, an `index` with each row's
key and CRC-32, and a checksummed `layout` with the arrays' dtypes and row shapes and the files'
stat signatures after the last write. Rows are only appended, so a process can read while another
writes.
"""

import math
import mmap
import weakref
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import ExitStack, suppress
from functools import lru_cache
from itertools import batched
from pathlib import Path
from typing import Any, Self

import numpy as np
from filelock import BaseFileLock, FileLock, Timeout
from numpy.typing import NDArray

from pathal.common.cache import (
    get_cache_directory,
    get_stat_signature,
    read_checksummed_json,
    write_checksummed_json,
)
from pathal.common.errors import PathalError
from pathal.common.hashing import hash_values
from pathal.common.parallel import get_cpu_count, map_with_prefetch, track_progress
from pathal.common.types import BoolArray, IndexArray

NamedArrays = Mapping[str, NDArray[Any]]
_Layout = dict[str, tuple[str, Sequence[int]]]  # array name -> (dtype, row shape)

_MAX_KEY_BYTES = 20
_MIN_CHUNK_BATCHES, _MAX_CHUNK_COUNT = 4, 128  # each claimed chunk holds a file descriptor
# An empty key marks a corrupt row.
_INDEX_DTYPE = np.dtype([("key", f"S{_MAX_KEY_BYTES}"), ("checksum", "<u4")])


def get_or_compute_rows(
    key: str,
    row_keys: Sequence[str],
    batch_size: int,
    compute: Callable[[IndexArray], NamedArrays],
    description: str,
    thread_count: int | None = None,
) -> dict[str, RowArray]:
    """Return cached arrays, computing missing and corrupt rows. An interrupted call resumes.

    Processes that request the same rows share the work: each claims one chunk of whole batches at
    a time, so the batches are those of a single process. The claims of a killed process expire.

    Args:
        key: The name of the cache. With a row's key, it must determine the row's content.
        row_keys: One key for each row, such as the hash of a tile.
        batch_size: The maximum number of rows in one call of `compute`.
        compute: Maps indices into `row_keys` to arrays with one row for each index.
        description: The label of the progress bar.
        thread_count: The number of concurrent calls of `compute`; by default the CPU count.

    Returns:
        The arrays by name, each with one row for each of `row_keys`.
    """
    store, row_keys = ArrayStore(key), _shorten_keys(row_keys)
    indices = {row_key: index for index, row_key in enumerate(row_keys)}
    batch_count = math.ceil(len(indices) / batch_size)
    chunk_size = batch_size * max(_MIN_CHUNK_BATCHES, math.ceil(batch_count / _MAX_CHUNK_COUNT))
    all_chunks = list(batched(indices, chunk_size, strict=False))
    while missing := indices.keys() - store.list_valid_keys():
        chunks = [chunk for chunk in all_chunks if not missing.isdisjoint(chunk)]
        with ExitStack() as locks:
            claimed = (indices[row_key] for row_key in _claim_rows(store, chunks, locks))
            results = map_with_prefetch(
                lambda batch: (batch, compute(np.array(batch))),
                batched(claimed, batch_size, strict=False),
                thread_count or get_cpu_count(),
            )
            total = math.ceil(len(missing) / batch_size)
            for batch, arrays in track_progress(results, description, total):
                store.append_rows([row_keys[index] for index in batch], arrays)
        with store.get_chunk_lock(chunks[0]):  # waits for a process that still computes it
            pass
    return store.open_rows(row_keys)


def _claim_rows(
    store: ArrayStore, chunks: Iterable[Sequence[str]], locks: ExitStack
) -> Iterator[str]:
    """Lock each of `chunks` that is free, add the lock to `locks`, and yield its missing keys."""
    for chunk in chunks:
        with suppress(Timeout):
            locks.enter_context(store.get_chunk_lock(chunk).acquire(blocking=False))
            valid_keys = store.list_valid_keys()
            yield from (row_key for row_key in chunk if row_key not in valid_keys)


def get_cached_row_mask(key: str, row_keys: Sequence[str]) -> BoolArray:
    """Return, for each of `row_keys`, whether the cache `key` has a valid row."""
    valid_keys = ArrayStore(key).list_valid_keys()
    return np.array([row_key in valid_keys for row_key in _shorten_keys(row_keys)], bool)


class RowArray:
    """An in-memory array that is read by row index."""

    def __init__(self, array: NDArray[Any]) -> None:
        self._array = array
        self.shape: tuple[int, ...] = array.shape

    def take(self, rows: IndexArray, columns: IndexArray | None = None) -> NDArray[Any]:
        """Return `array[rows]`, or `array[rows[:, None], columns]` if `columns` is passed."""
        if columns is None:
            return np.asarray(self._array.take(rows, 0))
        flattened = self._array.reshape(-1, *self.shape[2:])
        return np.asarray(flattened.take(rows[:, None] * self.shape[1] + columns, 0))


class MappedRowArray(RowArray):
    """A file-backed `RowArray`, memory-mapped for each read so that no pages stay resident."""

    def __init__(
        self, path: Path, dtype: str, row_shape: Sequence[int], file_indices: IndexArray
    ) -> None:
        self.shape = (len(file_indices), *row_shape)
        self._path, self._dtype, self._file_indices = path, dtype, file_indices
        self._file_shape = (int(file_indices.max()) + 1, *row_shape)
        self._file = path.open("rb")  # stays open, so reads succeed after the cache is deleted
        weakref.finalize(self, self._file.close)

    def take(self, rows: IndexArray, columns: IndexArray | None = None) -> NDArray[Any]:
        byte_count = _count_bytes(self._dtype, self._file_shape)
        with PathalError.wrap_file_errors(self._path):
            buffer = mmap.mmap(self._file.fileno(), byte_count, access=mmap.ACCESS_READ)
        array = np.frombuffer(buffer, self._dtype).reshape(self._file_shape)
        return RowArray(array).take(self._file_indices[rows], columns)

    def __deepcopy__(self, memo: object) -> Self:
        return self


class ArrayStore:
    """The row, index and layout files of one cache, accessed under an inter-process lock."""

    def __init__(self, key: str) -> None:
        self.directory = get_cache_directory(f"rows/{key}")
        self._index_path, self._layout_path = self.directory / "index", self.directory / "layout"
        self._lock = FileLock(self.directory / "files.lock")

    def get_chunk_lock(self, row_keys: Sequence[str]) -> BaseFileLock:
        """Return the lock to hold while computing the rows of `row_keys`."""
        return FileLock(self.directory / f"{hash_values(row_keys)}.lock")

    def list_valid_keys(self) -> Set[str]:
        """Return the keys of the rows that are not corrupt."""
        with self._lock:
            self._verify_files()
            return self._read_row_indices().keys()

    def open_rows(self, row_keys: Sequence[str]) -> dict[str, RowArray]:
        """Return a view of each array with the rows of `row_keys`, in that order."""
        with self._lock:
            layout, index_by_key = self._verify_files(), self._read_row_indices()
            if not index_by_key.keys() >= set(row_keys):
                raise PathalError(f"{self.directory}: modified while in use; repeat the command")
            file_indices = np.array([index_by_key[row_key] for row_key in row_keys])
            return {
                name: MappedRowArray(self._get_array_path(name), dtype, row_shape, file_indices)
                for name, (dtype, row_shape) in layout.items()
            }

    def append_rows(self, row_keys: Sequence[str], arrays: NamedArrays) -> None:
        """Append one row of each of `arrays` for each of `row_keys`."""
        arrays = dict(sorted(arrays.items()))  # the checksum depends on the order of the arrays
        entries = [
            (key, _compute_row_checksum(key.encode(), (a[i].tobytes() for a in arrays.values())))
            for i, key in enumerate(row_keys)
        ]
        with self._lock:
            self._verify_files()
            with self._index_path.open("ab") as index_file:
                row_count = index_file.tell() // _INDEX_DTYPE.itemsize
                for name, array in arrays.items():
                    with self._get_array_path(name).open("ab") as file:
                        file.truncate(row_count * array[0].nbytes)
                        file.write(array.tobytes())
                index_file.write(np.array(entries, _INDEX_DTYPE).tobytes())
            self._write_layout({name: (a.dtype.str, a.shape[1:]) for name, a in arrays.items()})

    def _verify_files(self) -> _Layout:
        """Return the layout, after checking every row if a stat signature changed.

        If no row is valid, delete the files and return {}.
        """
        metadata = read_checksummed_json(self._layout_path)
        layout: _Layout = metadata.get("layout", {})
        if layout and all(path.is_file() for path in self._list_paths(layout)):
            if metadata["stamps"] == self._get_stat_signatures(layout):
                return layout
            if self._invalidate_corrupt_rows(layout):
                self._write_layout(layout)
                return layout
        for path in [self._index_path, *self.directory.glob("*.rows")]:
            path.unlink(missing_ok=True)
        return {}

    def _invalidate_corrupt_rows(self, layout: _Layout) -> int:
        """Clear the key of each row that fails its checksum, and return the valid row count."""
        entries = np.fromfile(self._index_path, _INDEX_DTYPE)
        row_sizes = [_count_bytes(dtype, row_shape) for dtype, row_shape in layout.values()]
        with ExitStack() as stack:
            files = [stack.enter_context(self._get_array_path(name).open("rb")) for name in layout]
            for entry in track_progress(entries, "Checking the cache"):
                row = [file.read(size) for file, size in zip(files, row_sizes, strict=True)]
                if entry["checksum"] != _compute_row_checksum(entry["key"], row):
                    entry["key"] = b""
        self._index_path.write_bytes(entries.tobytes())
        return int((entries["key"] != b"").sum())

    def _read_row_indices(self) -> Mapping[str, int]:
        return _parse_index(self._index_path.read_bytes()) if self._index_path.exists() else {}

    def _write_layout(self, layout: _Layout) -> None:
        metadata = {"layout": layout, "stamps": self._get_stat_signatures(layout)}
        write_checksummed_json(self._layout_path, metadata)

    def _get_stat_signatures(self, layout: _Layout) -> list[str]:
        return [get_stat_signature(path) for path in self._list_paths(layout)]

    def _list_paths(self, layout: _Layout) -> list[Path]:
        return [self._index_path, *map(self._get_array_path, layout)]

    def _get_array_path(self, name: str) -> Path:
        return self.directory / f"{name}.rows"


@lru_cache(maxsize=4)  # each training of the probe opens a few rows of the same large caches
def _parse_index(content: bytes) -> Mapping[str, int]:
    entries = np.frombuffer(content, _INDEX_DTYPE, len(content) // _INDEX_DTYPE.itemsize)
    return {key.decode(): index for index, key in enumerate(entries["key"].tolist()) if key}


def _shorten_keys(row_keys: Sequence[str]) -> list[str]:
    """Replace each key that is empty or longer than `_MAX_KEY_BYTES` by its hash."""
    return [
        key if 0 < len(key.encode()) <= _MAX_KEY_BYTES else hash_values(key) for key in row_keys
    ]


def _count_bytes(dtype: str, shape: Sequence[int]) -> int:
    return np.dtype(dtype).itemsize * math.prod(shape)


def _compute_row_checksum(row_key: bytes, chunks: Iterable[bytes]) -> int:
    checksum = zlib.crc32(b"row " + row_key)
    for chunk in chunks:
        checksum = zlib.crc32(chunk, checksum)
    return checksum
