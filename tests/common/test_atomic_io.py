import pytest

from pathal.common.atomic_io import OUTPUT_MANIFEST_NAME, OutputDirectory
from pathal.common.errors import PathalError


def read_files(directory):
    paths = (path for path in directory.iterdir() if path.name != OUTPUT_MANIFEST_NAME)
    return {path.name: path.read_text() for path in paths}


def test_replace_all_files_preserves_user_files(tmp_path):
    OutputDirectory(tmp_path).replace_all_files({"current": "1", "stale": "1", "edited": "1"})
    (tmp_path / "edited").write_text("edit")
    (tmp_path / "unlisted").write_text("user data")
    OutputDirectory(tmp_path).replace_all_files({"current": "2"})
    expected = {"current": "2", "edited": "edit", "unlisted": "user data"}
    assert read_files(tmp_path) == expected
    for name in ("edited", "unlisted"):
        with pytest.raises(PathalError, match=f"{name}: not written by pathal"):
            OutputDirectory(tmp_path).replace_all_files({"current": "3", name: "3"})
    assert read_files(tmp_path) == expected


def test_replace_all_files_deletes_nothing_through_symlink(tmp_path):
    OutputDirectory(tmp_path / "out").write_file("models/a", "1")
    (tmp_path / "out/models").rename(tmp_path / "external")
    (tmp_path / "out/models").symlink_to(tmp_path / "external")
    OutputDirectory(tmp_path / "out").replace_all_files({})
    assert read_files(tmp_path / "external") == {"a": "1"}


def test_output_directory_skips_truncated_manifest_line(tmp_path):
    OutputDirectory(tmp_path).write_file("a", "1")
    with (tmp_path / OUTPUT_MANIFEST_NAME).open("a") as manifest:
        manifest.write('\n["b", "12')
    OutputDirectory(tmp_path).write_file("c", "1")
    assert OutputDirectory(tmp_path).list_unmodified_outputs() == ["a", "c"]


def test_adopt_identical_file_lists_only_regular_files_with_equal_content(tmp_path):
    (tmp_path / "equal").write_text("1")
    (tmp_path / "different").write_text("2")
    (tmp_path / "symlink").symlink_to(tmp_path / "equal")
    names = ["equal", "different", "symlink", "missing"]
    for name in names:
        OutputDirectory(tmp_path).adopt_identical_file(name, "1")
    conflicts = OutputDirectory(tmp_path).find_conflicts(names)
    assert [path.name for path in conflicts] == ["different", "symlink"]


def test_output_directory_recognizes_files_of_concurrent_writer(tmp_path):
    first, second = OutputDirectory(tmp_path), OutputDirectory(tmp_path)
    for index, output in enumerate([first, second, first, second]):
        output.write_file("a", str(index))
    assert read_files(tmp_path) == {"a": "3"} and not first.find_conflicts(["a"])


def test_output_directory_keeps_old_file_after_short_manifest_write(tmp_path):
    resource = pytest.importorskip("resource")
    OutputDirectory(tmp_path).write_file("a", "1")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    max_size = (tmp_path / OUTPUT_MANIFEST_NAME).stat().st_size + 10
    with pytest.raises(OSError, match="too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (max_size, limits[1]))
        try:
            OutputDirectory(tmp_path).write_file("a", "2")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_files(tmp_path) == {"a": "1"}
    OutputDirectory(tmp_path).write_file("a", "3")
