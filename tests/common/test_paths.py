"""Tests of path operations on one drive and across drives."""

from pathlib import PureWindowsPath

import pytest

from pathal.common.paths import find_common_path, format_relative_path


@pytest.mark.parametrize(
    ("directory", "expected"), [("D:/lab", "../slides/a.svs"), ("C:/lab", "D:/slides/a.svs")]
)
def test_format_relative_path_is_absolute_only_across_drives(directory, expected):
    path, directory = PureWindowsPath(r"D:\slides\a.svs"), PureWindowsPath(directory)
    assert format_relative_path(path, directory) == expected


@pytest.mark.parametrize(
    ("other", "expected"),
    [("d:/x/b/1.png", ["a/1.png", "b/1.png"]), ("C:/x/a/1.png", ["D:/x/a/1.png", "C:/x/a/1.png"])],
)
def test_find_common_path_yields_distinct_relative_paths(other, expected):
    paths = [PureWindowsPath("D:/x/a/1.png"), PureWindowsPath(other)]
    assert [format_relative_path(path, find_common_path(paths)) for path in paths] == expected
