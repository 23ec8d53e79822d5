import json

from files import create_feature, create_square_ring

from pathal.datasets.annotations.geojson import format_suggestion_geojson


def test_parse_geojson_accepts_collection_list_feature_and_derived_class(read_label_text):
    ring = create_square_ring(10, 10, 20)
    feature = create_feature("Tumor", ring)
    derived = create_feature(None, ring, classification={"names": ["Tumor"]})
    collection = {"type": "FeatureCollection", "features": [feature]}
    for document in (collection, [feature], feature, derived):
        assert read_label_text("a.geojson", json.dumps(document))[1] == {1: 400}


def test_parse_geojson_reads_multipolygons_and_counts_skipped_objects(read_label_text):
    parts = [create_square_ring(0, 0, 10)], [create_square_ring(50, 50, 10)]
    features = [
        create_feature("Tumor", *parts, kind="MultiPolygon"),
        create_feature(None, create_square_ring(100, 100, 10)),
        create_feature("Tumor", create_square_ring(200, 200, 10), objectType="cell"),
        create_feature("Tumor", 5, 5, kind="Point"),
        create_feature("Tumor", [0, 0], [9, 9], kind="LineString"),
    ]
    _, areas, warning_counts = read_label_text("a.geojson", json.dumps(features))
    assert areas == {1: 200}
    assert warning_counts == {
        "skipped unclassified objects": 1,
        "skipped cells and detections": 1,
        "skipped points and lines": 1,
        "classified points, which only a campaign reads": 1,
    }


def test_parse_geojson_reads_child_objects_and_skips_root(read_label_text):
    tumor = create_feature("Tumor", create_square_ring(9, 9, 50))
    stroma = create_feature("Stroma", create_square_ring(0, 0, 200), childObjects=[tumor])
    root = {"type": "Feature", "properties": {"objectType": "root", "childObjects": [stroma]}}
    for document in (stroma, root, [root | {"geometry": None}]):
        assert read_label_text("a.geojson", json.dumps(document))[1:] == ({1: 2500, 2: 37_500}, {})


def test_parse_geojson_reads_suggested_region_only_if_classified(read_label_text):
    squares = [(x, 0, 10) for x in (0, 20, 40)]
    document = json.loads(format_suggestion_geojson(squares, (0, 0, 400, 400)))
    first, second, _ = (feature["properties"] for feature in document["features"])
    first["classification"] = {"name": "Tumor"}
    second["classification"] = {"names": ["pathal suggestion", "Stroma"]}
    _, areas, warning_counts = read_label_text("a.geojson", json.dumps(document))
    assert areas == {1: 100, 2: 100}
    assert warning_counts == {"skipped regions that pathal suggested": 1}
