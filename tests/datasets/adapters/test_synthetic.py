"""Tests of the file cache of the synthetic datasets."""

import pytest

from pathal.datasets.adapters.synthetic import SyntheticPatches, SyntheticSlides

CORRUPTIONS = {
    "missing": lambda path: path.unlink(),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[:200]),
    "zeroed": lambda path: path.write_bytes(bytes(path.stat().st_size)),
}
SLIDES = SyntheticSlides(patients=3, patients_per_centre=0, widest=3, seed=612)
PATCHES = SyntheticPatches(per_class=5, seed=612)


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize(
    ("dataset", "attribute"), [(SLIDES, "image"), (SLIDES, "annotation"), (PATCHES, "image")]
)
def test_catalog_regenerates_only_corrupt_files(
    tmp_path, monkeypatch, dataset, attribute, corruption
):
    monkeypatch.setenv("PATHAL_CACHE", str(tmp_path))
    valid_path, corrupt_path = (
        getattr(entry, attribute) for entry in dataset.catalog().entries[:2]
    )
    content, modified_time = corrupt_path.read_bytes(), valid_path.stat().st_mtime_ns
    CORRUPTIONS[corruption](corrupt_path)
    dataset.catalog()
    assert corrupt_path.read_bytes() == content
    assert valid_path.stat().st_mtime_ns == modified_time
