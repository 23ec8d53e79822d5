"""Atomic file writes, and output directories that never overwrite the user's files."""

import json
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

lazy from filelock import FileLock

from pathal.common.errors import PathalError, format_truncated_list
from pathal.common.hashing import hash_file

OUTPUT_MANIFEST_NAME = ".pathal-files"
_DIGEST_LENGTH = 32  # hexadecimal digits of each SHA-256 in an output manifest


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` if the block raises no exception."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}{path.suffix}")
    try:
        yield temporary_path
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def write_text_atomically(path: Path, text: str) -> None:
    """Atomically write `text` to `path` as UTF-8, without newline translation."""
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(text.encode())


def format_conflict_message(paths: Iterable[Path]) -> str:
    """Return the error message for existing `paths` that pathal must not overwrite."""
    return (
        f"{format_truncated_list(paths, 3)}: not written by pathal, or modified since, so it is "
        "not overwritten. Move it away, or pass another --out"
    )


class OutputDirectory:
    """A directory in which only unmodified files that pathal wrote are overwritten or deleted.

    A hidden output manifest has one JSON line with the name and digest of each file. The line is
    appended before the file is renamed into place, so a killed process leaves no unlisted file.
    Several processes may share the directory. If they run on several hosts, it needs `is_shared`,
    because appending is not atomic on NFS. Every `name` is a POSIX path relative to `path`.
    """

    def __init__(self, path: Path, is_shared: bool = False) -> None:
        self.path = path
        self._lock = FileLock(path / f"{OUTPUT_MANIFEST_NAME}.lock") if is_shared else nullcontext()
        self._manifest_path = path / OUTPUT_MANIFEST_NAME
        self._digests: dict[str, set[str]] = defaultdict(set)
        self._manifest_size = 0  # bytes read so far
        self._read_manifest()

    def is_unmodified_output(self, name: str) -> bool:
        """Return whether `name` is a regular file whose digest is in the output manifest."""
        path = self.path / name
        if not path.is_file(follow_symlinks=False) or not self._get_digests(name):
            return False
        # The file is hashed first, because another process may replace it at any time.
        return hash_file(path)[:_DIGEST_LENGTH] in self._get_digests(name)

    def list_unmodified_outputs(self) -> list[str]:
        """Return the sorted names of the files that match the output manifest."""
        return list(filter(self.is_unmodified_output, sorted(self._digests)))

    def find_conflicts(self, names: Iterable[str]) -> list[Path]:
        """Return the paths of the `names` that exist and are not unmodified outputs."""
        return [
            self.path / name
            for name in dict.fromkeys(names)
            if (self.path / name).exists(follow_symlinks=False)
            and not self.is_unmodified_output(name)
        ]

    def check_no_conflicts(self, names: Iterable[str]) -> None:
        """Raise `PathalError` if writing `names` would overwrite a user's file."""
        if conflicts := self.find_conflicts(names):
            raise PathalError(format_conflict_message(conflicts))

    @contextmanager
    def stage_file(self, name: str) -> Iterator[Path]:
        """Yield a temporary path that becomes the output `name` if the block succeeds."""
        self.check_no_conflicts([name])
        with write_atomically(self.path / name) as temporary_path:
            yield temporary_path
            self._add_to_manifest(name, temporary_path)

    def write_file(self, name: str, content: bytes | str) -> None:
        """Atomically write `content` to the output `name`, encoding a string as UTF-8."""
        with self.stage_file(name) as temporary_path:
            temporary_path.write_bytes(_to_bytes(content))

    def adopt_identical_file(self, name: str, content: bytes | str) -> None:
        """Add `name` to the output manifest if it is a regular file that equals `content`."""
        path = self.path / name
        if path.is_file(follow_symlinks=False) and path.read_bytes() == _to_bytes(content):
            self._add_to_manifest(name, path)

    def remove_file(self, name: str) -> None:
        """Delete `name` if it is an unmodified output."""
        if self.is_unmodified_output(name):
            (self.path / name).unlink()

    def replace_all_files(self, files: Mapping[str, bytes | str]) -> None:
        """Write `files` and delete all other unmodified outputs; change nothing on a conflict."""
        self.check_no_conflicts(files)
        for name, content in files.items():
            self.write_file(name, content)
        for name in self._digests.keys() - files.keys():
            self.remove_file(name)

    def _get_digests(self, name: str) -> set[str]:
        self._read_manifest()
        return self._digests.get(name, set())

    def _read_manifest(self) -> None:
        """Parse the output manifest lines that any process has appended since the last call."""
        try:
            with self._manifest_path.open("rb") as manifest:
                offset = manifest.seek(self._manifest_size)
                content = manifest.read()
        except FileNotFoundError, NotADirectoryError:
            return
        for line in content.splitlines():
            with suppress(ValueError, TypeError):  # skip a partially written line
                name, digest = json.loads(line)
                if (self.path / name).resolve().is_relative_to(self.path.resolve()):
                    self._digests[name].add(digest)
        # An incomplete last line is read again, because its writer may still be running.
        is_complete = content.endswith(b'"]')
        self._manifest_size = offset + (len(content) if is_complete else content.rfind(b"\n") + 1)

    def _add_to_manifest(self, name: str, content_path: Path) -> None:
        digest = hash_file(content_path)[:_DIGEST_LENGTH]
        if digest not in self._digests[name]:
            # Buffering makes a short write continue or raise, before the file is renamed.
            with self._lock, self._manifest_path.open("ab") as manifest:
                manifest.write(b"\n" + json.dumps([name, digest]).encode())
            self._digests[name].add(digest)


def _to_bytes(content: bytes | str) -> bytes:
    return content.encode() if isinstance(content, str) else content
