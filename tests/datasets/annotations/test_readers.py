import gzip
import json
import zipfile

import pytest
from files import create_feature, create_square_ring, read_labels, write_geojson

from pathal.datasets import DatasetError
from pathal.datasets.annotations import geojson, readers


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        (
            "a.xml",
            '<!DOCTYPE a [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]><Annotations>&b;</Annotations>',
            "entities",
        ),
        ("a.xml", "<Annotations><Annot", "line 1"),
        ("a.xml", "<svg/>", "neither"),
        ("a.geojson", '{"features": [', "line 1"),
        ("a.geojson", '{"features": [3]}', "not a QuPath"),
        ("a.json", '{"version": "5", "shapes": []}', "LabelMe"),
        ("a.json", '{"images": [], "annotations": [], "categories": []}', "COCO"),
        ("a.json", '[{"annotation": {"elements": []}}]', "Digital Slide Archive"),
        ("a.json", '{"a.png123": {"filename": "a.png", "regions": []}}', "VGG"),
        ("a.xml", "<annotations><ndpviewstate/></annotations>", "NDP.view"),
        ("a.qpdata", "data", "QuPath data file"),
        ("a.geojson.gz", "plain", "gzip"),
        ("a.zip", "plain", "zip"),
        (
            "a.geojson",
            json.dumps(create_feature("Tumor", create_square_ring(0, 0, 1e30))),
            "coordinate",
        ),
    ],
)
def test_open_labels_reports_path_and_cause_of_invalid_file(read_label_text, name, text, cause):
    with pytest.raises(DatasetError, match=f"{name}.*{cause}"):
        read_label_text(name, text)


def test_open_labels_reads_empty_file_as_unannotated(tmp_path, slide_path, read_label_text):
    assert read_label_text("a.geojson", "")[1] == read_label_text("a.png", "")[1] == {}
    assert read_labels(write_geojson(tmp_path / "b.geojson"), slide_path)[1] == {}


def test_read_polygon_file_decompresses_archives_up_to_limit(tmp_path, slide_path, monkeypatch):
    text = json.dumps(create_feature("Tumor", create_square_ring(0, 0, 50))) + " " * (2 << 20)
    (tmp_path / "a.geojson.gz").write_bytes(gzip.compress(text.encode()))
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.geojson", text)
        archive.writestr("__MACOSX/._a.geojson", "resource fork")
    for name in ("a.geojson.gz", "a.zip"):
        assert read_labels(tmp_path / name, slide_path)[1] == {1: 2500}
    monkeypatch.setattr(readers, "MAX_POLYGON_FILE_MEGABYTES", 1)
    for name in ("a.geojson.gz", "a.zip"):
        with pytest.raises(DatasetError, match="decompresses to more"):
            read_labels(tmp_path / name, slide_path)


def test_read_polygon_file_rejects_extreme_expansion_before_parsing(tmp_path, monkeypatch):
    content = b"[" + b"[]," * 2_000_000  # truncated, so that parsing it gives another error
    (tmp_path / "a.geojson.gz").write_bytes(gzip.compress(content))
    with pytest.raises(DatasetError, match=r"a\.geojson\.gz: .* 200 times its size"):
        readers.read_polygon_file(tmp_path / "a.geojson.gz")
    (tmp_path / "a.geojson").write_bytes(content)
    monkeypatch.setattr(geojson, "_MAX_CONTAINER_COUNT", 2_000_000)
    with pytest.raises(DatasetError, match=r"a\.geojson: .* 2,000,000 vertices"):
        readers.read_polygon_file(tmp_path / "a.geojson")
