"""Tests of reading public slides, annotation files and datasets from other projects."""

from collections import Counter
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import openslide
import pytest
from files import DATASET_TOML, build_test_store

from pathal.datasets import DatasetError
from pathal.datasets.adapters.ebhi import EbhiSeg
from pathal.datasets.adapters.patches import Kather2016, NctCrc
from pathal.datasets.annotations import read_polygon_file
from pathal.datasets.annotations.polygons import PolygonAnnotations, PolygonLabels, encode_polygons
from pathal.datasets.label_map import LabelEncoder, get_class_names
from pathal.datasets.tile_store import build_store
from pathal.datasets.wsi.slide import Slide


@pytest.mark.parametrize(
    ("name", "expected_classes", "expected_warning"),
    [
        ("qupath/dlup-qupath05.geojson", set(), "unclassified"),
        ("qupath/histoqc-holed.geojson", set(), "unclassified"),
        ("qupath/histoqc-old-list.json", {"Tumor", "Invborder"}, ""),
        ("qupath/luna-old-cells.geojson", set(), "cells"),
        ("qupath/wsidicom-polyline.json", set(), "lines"),
        ("asap/CMU-1_detection.xml", {"benign", "malignant"}, ""),
        ("asap/CMU-1_segmentation.xml", {"benign", "malignant"}, ""),
        ("aperio/CMU-1-JP2K-33005.xml", {"Necrosis", "Fold"}, "unclassified"),
        ("aperio/slideseg-example.xml", {"BALT hyperplasia", "airspace enlargment"}, ""),
    ],
)
def test_real_annotations_rasterize_within_one_percent_of_polygon_area(
    real_data_directory, name, expected_classes, expected_warning
):
    annotations = read_polygon_file(real_data_directory / "annotations" / name)
    assert {shape.names[-1] for shape in annotations.shapes} == expected_classes
    assert expected_warning in " ".join(annotations.warning_counts)
    label_map = {"any": list(expected_classes)}
    encoder = LabelEncoder(get_class_names(label_map), label_map)
    slide = SimpleNamespace(
        bounds=(0, 0, 300_000, 300_000), aspect=1, orientation=1, focus_plane=None
    )
    for shape in annotations.shapes:
        polygons = encode_polygons(PolygonAnnotations([shape]), encoder, slide)
        labels = PolygonLabels(polygons, slide, Counter())
        left, top, right, bottom = shape.polygon.bounds
        scale = max(right - left, bottom - top) / 990
        pixel_count = (labels.read_region(left, top, 1000, 1000, scale) == 1).sum()
        assert pixel_count * scale**2 == pytest.approx(shape.polygon.area, rel=0.01)


def test_polygon_areas_match_imagescope_area_attributes(real_data_directory):
    path = real_data_directory / "annotations/aperio/slideseg-example.xml"
    regions = ElementTree.parse(path).iter("Region")
    expected_area = sum(abs(float(region.get("Area"))) for region in regions)
    area = sum(shape.polygon.area for shape in read_polygon_file(path).shapes)
    assert area == pytest.approx(expected_area, rel=0.01)


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "tcga-cr-7395-01a-01-ts1.svs"])
def test_aperio_pixels_match_openslide(real_data_directory, name):
    path = real_data_directory / "slides" / name
    expected = openslide.OpenSlide(path).read_region((900, 1100), 0, (700, 700))
    with Slide(path) as slide:
        pixels = slide.read_region(900, 1100, 700, 700, 1)
    assert np.abs(pixels - np.asarray(expected, int)[..., :3]).max() <= 1


def test_build_store_tiles_real_slides_or_reports_cause(real_data_directory, tmp_path):
    def count_tiles(name, mpp=""):
        manifest = f"image,mpp\n{real_data_directory}/slides/{name},{mpp}"
        return len(build_test_store(tmp_path, manifest, f"mpp = 1.0\n{DATASET_TOML}").tiles)

    assert 150 < count_tiles("CMU-1-Small-Region.svs") < 230  # the grid has 432
    assert count_tiles("tcga-cr-7395-01a-01-ts1.svs", 2) > 100
    for name, mpp, cause in [
        ("tcga-cr-7395-01a-01-ts1.svs", "", "does not state"),
        ("panimg-valid_tiff.tif", "", "claims 1000"),
        ("panimg-valid_tiff.tif", 1, "no tissue"),
    ]:
        with pytest.raises(DatasetError, match=cause):
            count_tiles(name, mpp)


def test_build_store_loads_public_datasets(real_data_directory):
    ebhi = build_store(EbhiSeg(root=real_data_directory / "ebhi-seg").catalog(), "segmentation")
    assert (len(ebhi.tiles), ebhi.tiles.patient.nunique(), len(ebhi.classes)) == (2226, 340, 7)
    kather = build_store(Kather2016(root=real_data_directory / "kather2016").catalog(), "openset")
    assert kather.counts.sum(0).tolist() == [625] * 8
    nct = build_store(NctCrc(root=real_data_directory / "nct-crc-sample").catalog(), "openset")
    assert nct.tiles.split.value_counts().to_dict() == {"test": 32, "": 15}
    assert {nct.images[tile].shape for tile in range(47)} == {(224, 224, 3)}
