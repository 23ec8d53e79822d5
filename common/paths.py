"""Path operations that support Windows, where paths on two drives have no common root."""

from collections.abc import Sequence
from pathlib import PurePath


def find_common_path[P: PurePath](paths: Sequence[P]) -> P:
    """Return the longest common ancestor of `paths`, or an empty path if they have none."""
    first = paths[0]
    try:
        return first.with_segments(first.parser.commonpath(paths))
    except ValueError:
        return first.with_segments()


def format_relative_path(path: PurePath, directory: PurePath) -> str:
    """Return `path` with forward slashes, relative to `directory` if they share a root."""
    try:
        return path.relative_to(directory, walk_up=True).as_posix()
    except ValueError:
        return path.as_posix()
