"""An on-disk cache of model weights, checkpoints and outputs, which runs share."""

import re
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import BaseFileLock, FileLock

from pathal.common.cache import read_checksummed_bytes, write_checksummed_bytes
from pathal.common.hashing import hash_values

_ENTRY_NAME = re.compile(r"seed-\d+-round-(?P<round>\d+)-[0-9a-f]{20}")


@dataclass(frozen=True)
class CacheEntry:
    """The checksummed files of one model. A file without a valid checksum is never deleted."""

    directory: Path

    def get_or_compute(self, name: str, compute: Callable[[], bytes]) -> bytes:
        """Read the file `name`, or write the result of `compute` if it is missing or corrupt."""
        with self._lock:
            content = self.read_file(name)
            if content is None:
                content = compute()
                self.write_file(name, content)
            return content

    def read_file(self, name: str) -> bytes | None:
        """Return the content of the file `name`, or None if it is missing or corrupt."""
        with self._lock:
            return read_checksummed_bytes(self.directory / name)

    def write_file(self, name: str, content: bytes) -> None:
        """Atomically write `content` and its checksum to the file `name`."""
        with self._lock:
            write_checksummed_bytes(self.directory / name, content)

    def remove_files(self, pattern: str) -> None:
        """Delete the checksummed files that match the glob `pattern`."""
        with self._lock:
            for path in self.directory.glob(pattern):
                if path.is_file() and read_checksummed_bytes(path) is not None:
                    path.unlink()

    def discard(self) -> None:
        """Delete all checksummed files, and the directory if it is then empty."""
        with self._lock:
            self.remove_files("*")
            with suppress(OSError):
                self.directory.rmdir()

    @property
    def _lock(self) -> BaseFileLock:
        return FileLock(self.directory.with_suffix(".lock"), is_singleton=True)


@dataclass(frozen=True)
class ModelCache:
    """A directory with one `CacheEntry` per model."""

    directory: Path

    def get_entry(self, seed: int, round_number: int, label_keys: Sequence[object]) -> CacheEntry:
        """Return the entry of the model whose training labels `label_keys` identify."""
        name = f"seed-{seed}-round-{round_number}-{hash_values(*label_keys)}"
        return CacheEntry(self.directory / name)

    def is_empty(self) -> bool:
        """Return whether all entry directories of the cache are empty."""
        return not any(self.directory.glob("*/*"))

    def discard(self, keep_first: bool = False, keep_entries: Collection[CacheEntry] = ()) -> None:
        """Discard all entries except `keep_entries` and, with `keep_first`, those of round 1."""
        for path in self.directory.glob("*"):
            match = _ENTRY_NAME.fullmatch(path.name)
            if not match or path.is_symlink() or (keep_first and match["round"] == "1"):
                continue
            if (entry := CacheEntry(path)) not in keep_entries:
                entry.discard()

    def clean_up(self, keep_first: bool = False, keep_entries: Collection[CacheEntry] = ()) -> None:
        """Call `discard` and delete the lock files. No run may be in progress.

        A study passes `keep_first`, because a strategy that is added later starts from the models
        of round 1.
        """
        self.discard(keep_first, keep_entries)
        for path in self.directory.glob("*.lock"):
            if _ENTRY_NAME.fullmatch(path.stem) and not path.stat().st_size:
                path.unlink()
