"""Tests of the matching of label files in datasets with a fixed layout."""

from pathlib import Path

import pytest

from pathal.datasets import DatasetError
from pathal.datasets.file_search import match_labels


@pytest.mark.parametrize("name", ["A1.png", "a1_mask.png", "A1-labelled.png", "A1.svs.geojson.gz"])
def test_match_labels_ignores_case_suffixes_and_stop_words(name):
    image, label = Path("slides/A1.svs"), Path("labels", name)
    other_labels = [Path("labels/A1_thumbnail.png"), Path("labels/A11.png")]
    assert match_labels([image], [label, *other_labels]) == {image: label}


def test_match_labels_accepts_any_text_after_alias():
    image, label = Path("TCGA-01.0a1b.svs"), Path("TCGA-01 reviewed.xml")
    assert match_labels([image], [label], {"TCGA-01": image}) == {image: label}


def test_match_labels_prefers_nearest_directory():
    images = [Path("a/image/t.png"), Path("b/image/t.png")]
    labels = [Path("a/mask/t.png"), Path("b/mask/t.png")]
    assert match_labels(images, labels[::-1]) == dict(zip(images, labels, strict=True))


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        (["a/t.svs", "b/t.svs"], ["t.xml"], "several images match"),
        (["t.svs"], ["a/t.xml", "b/t.xml"], "several label files match"),
    ],
)
def test_match_labels_raises_on_ambiguous_match(images, labels, message):
    with pytest.raises(DatasetError, match=message):
        match_labels(map(Path, images), map(Path, labels))
