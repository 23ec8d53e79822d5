"""Tests of patient batches, the state file and the output directory."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
from files import (
    DATASET_TOML,
    PURPLE,
    create_feature,
    create_flat_image,
    create_square_ring,
    read_labels,
    save_image,
    write_geojson,
    write_leica_slide,
)
from labs import CLASSES, load_campaign

from pathal.benchmark.learners.encoders import feature_cache
from pathal.benchmark.learners.encoders.features import FeatureExtractor
from pathal.campaign.state import Campaign
from pathal.campaign.suggest import SuggestRequest, suggest_batch
from pathal.common.errors import PathalError, StudyError
from pathal.datasets import tiling

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def list_roi_patients(lab):
    return {file.name[:3] for file in lab.output_directory.glob("*.geojson")}


def test_suggest_runs_three_rounds_from_unlabelled_pool(lab, monkeypatch):
    suggested = lab.suggest_patients()
    assert (
        lab.suggest_patients() == suggested
        and len(lab.batches) == 1
        and "Nothing changed" in lab.output_text
    )
    tiled_patients, extract_tiles = [], tiling.extract_tiles
    monkeypatch.setattr(
        tiling,
        "extract_tiles",
        lambda entry, *args: tiled_patients.append(entry.patient) or extract_tiles(entry, *args),
    )
    for strategy in ("cover", "shal"):
        lab.annotate_patients(suggested[-3:-1])  # one stays pending
        table = lab.run_suggest(strategies=strategy)
        suggested += table.patient.tolist()
    assert len(set(suggested)) == 9 and "p00" not in suggested
    assert set(tiled_patients) <= set(suggested)
    assert [len(batch.trained_on) for batch in lab.batches] == [0, 2, 4]
    assert table["rank"].tolist() == [1, 2, 3]
    assert {"entropy", "bald", "target", "tissue_pixels"} <= set(table)
    assert list_roi_patients(lab) == {
        suggested[2],
        suggested[5],
        *suggested[6:],
    }  # including pending ones
    assert suggested[5] in (lab.output_directory / "batch-2/suggestions.csv").read_text()


def test_suggest_applies_exclude_and_release(lab):
    first = lab.suggest_patients(12, exclude=["p05"])
    assert len(first) == 12 and "p05" not in first
    assert lab.suggest_patients(12, another=True) == []
    for _ in range(3):  # repeating the command changes nothing
        assert sorted(lab.suggest_patients(release=["p05", "p07"])) == ["p05", "p07"]
        assert len(lab.batches) == 2
    with pytest.raises(StudyError, match="no patient p99"):
        lab.suggest_patients(exclude=["p99"])
    with pytest.raises(StudyError, match="needs an annotated patient"):
        lab.suggest_patients(strategies="shal")


@pytest.mark.parametrize(
    "overrides",
    [{"segmentation": {"targets": "tumor"}}, {"passes": 3}, {"encoder": {"size": 32}}],
    ids=["targets", "passes", "size"],
)
def test_suggest_creates_new_batch_after_setting_changes(lab, overrides):
    lab.run_suggest()
    lab.run_suggest(workers=3)
    assert "Nothing changed" in lab.output_text
    lab.run_suggest(**overrides)
    assert "Nothing changed" not in lab.output_text and len(lab.batches) == 2


def test_suggest_detects_reformatted_and_missing_patient_ids(lab):
    manifest = lab.directory / "manifest.csv"
    manifest.write_text(manifest.read_text().replace(",p0", ",00").replace(",p1", ",01"))
    pending = [int(name) for name in lab.suggest_patients(exclude=["007"])]
    manifest.write_text(manifest.read_text().replace(",00", ",").replace(",01", ",1"))
    remaining = [int(name) for name in lab.suggest_patients(13)]
    assert sorted([*remaining, *pending, 7]) == list(range(1, 14))
    assert "is now" in lab.output_text

    manifest.write_text(manifest.read_text().replace(",7,", ",seven,"))
    with pytest.raises(StudyError, match=r"no longer in the dataset: 7\..*--release 7"):
        lab.run_suggest()
    assert lab.suggest_patients(release=["7"], exclude=["seven"]) == []


def test_suggest_ignores_empty_label_files_and_unmodified_rois(lab):
    first = lab.suggest_patients()
    for file in lab.output_directory.glob("*.geojson"):
        shutil.copy(file, lab.directory / "masks" / file.name.replace(".suggested", ""))
    other_patient = next(f"p{n:02}" for n in range(1, 14) if f"p{n:02}" not in first)
    write_geojson(lab.directory / f"masks/{other_patient}-0.geojson")
    (lab.directory / f"masks/{other_patient}-1.png").touch()
    assert lab.suggest_patients() == first and lab.batches[-1].trained_on == []


def test_suggest_preserves_modified_output_files(lab, tmp_path_factory):
    lab.output_directory = tmp_path_factory.mktemp("out")
    first = lab.suggest_patients()
    edited_path = write_geojson(
        next(lab.output_directory.glob("*.geojson")),
        create_feature("Tumor", create_square_ring(0, 0, 9)),
    )
    table_path = lab.output_directory / "suggestions.csv"
    table_path.write_text(table_path.read_text() + "ask about the first one\n")
    original_contents = {file: file.read_bytes() for file in lab.output_directory.glob("[!.]*")}
    lab.run_suggest()
    assert lab.output_text.count("because it was modified") == 2
    with pytest.raises(PathalError, match=r"suggestions\.csv.*another --out"):
        lab.run_suggest(another=True)
    assert {
        file: file.read_bytes() for file in lab.output_directory.glob("[!.]*")
    } == original_contents
    assert len(lab.batches) == 1

    table_path.rename(lab.output_directory / "renamed.csv")
    lab.annotate_patients(first)
    second = lab.suggest_patients()
    assert edited_path.read_bytes() == original_contents[edited_path] and list_roi_patients(
        lab
    ) == {edited_path.name[:3], *second}


@pytest.mark.parametrize("offset", [None, (1000, 600)])
def test_suggested_rois_and_points_keep_slide_coordinates(tmp_path, create_lab, offset):
    pixels = create_flat_image(256, 192, (245,) * 3)
    pixels[64:128, 128:192] = PURPLE
    if offset:
        image = write_leica_slide(tmp_path / "a.scn", pixels, offset, (1400, 900))
    else:
        image = save_image(tmp_path / "a.png", pixels)
    (tmp_path / "manifest.csv").write_text(f"image\n{image.name}")
    (tmp_path / "dataset.toml").write_text(DATASET_TOML)
    lab, (x, y) = create_lab(tmp_path), offset or (0, 0)
    points = lab.run_suggest(30, "point")
    assert (points.x - x).between(128, 191).all() and (points.y - y).between(64, 127).all()
    assert lab.suggest_patients() == ["a"]
    [roi] = json.loads((tmp_path / "out/a.suggested.geojson").read_text())["features"]
    assert shapely.geometry.shape(roi["geometry"]).bounds == (128, 64, 192, 128)
    polygon_path = write_geojson(
        tmp_path / "polygon.json", create_feature("Tumor", *roi["geometry"]["coordinates"])
    )
    rows, columns = np.nonzero(read_labels(polygon_path, image)[0] == 1)
    assert (columns.min() - x, rows.min() - y, len(rows)) == (128, 64, 64 * 64)


def test_suggest_encodes_only_new_slide(lab, monkeypatch, tmp_path_factory):
    monkeypatch.setenv("PATHAL_CACHE", str(tmp_path_factory.mktemp("cache")))
    monkeypatch.setattr(feature_cache, "_MAX_RAW_TOKEN_CACHE_PIXELS", 0)  # as for a large dataset
    lab.run_suggest()
    noise = np.random.default_rng(100).integers(-20, 20, (64, 128, 3))
    save_image(
        lab.directory / "images/new.png", (create_flat_image(128, 64) + noise).astype(np.uint8)
    )
    with (lab.directory / "manifest.csv").open("a") as manifest:
        manifest.write("\nnew,new,images/new.png,")
    batch_sizes, encode_batch = [], FeatureExtractor.encode_batch
    monkeypatch.setattr(
        FeatureExtractor,
        "encode_batch",
        lambda encoder, batch: batch_sizes.append(len(batch)) or encode_batch(encoder, batch),
    )
    second = lab.suggest_patients()
    assert sum(batch_sizes) == 2
    (lab.directory / ".campaign.json.reduction").write_bytes(b"corrupt")
    assert len({*second, *lab.suggest_patients(another=True)}) == 6


@pytest.mark.parametrize(
    "content", ["", "{}", '{"format": 2, "batches": [{', '{"format": 9}', "[]"]
)
def test_suggest_rejects_and_preserves_corrupt_state_file(lab, content):
    lab.state_path.write_text(content)
    with pytest.raises(StudyError, match=r"campaign\.json: .*(backup|upgrade)"):
        lab.run_suggest()
    assert lab.state_path.read_text() == content


@pytest.mark.parametrize("version", [1, 2, 3])
def test_suggest_resumes_stored_campaign(lab, version):
    shutil.copy(STORED_DIRECTORY / f"campaign-{version}.json", lab.state_path)
    stored = Campaign.from_file(lab.state_path)
    unavailable = {*stored.batches[0].patients, *stored.excluded}
    remaining = lab.suggest_patients(13)
    assert len(remaining) == 9 and not unavailable & set(remaining)
    assert lab.batches[:-1] == stored.batches
    assert (stored.batches[0].choices, stored.batches[0].tile_size) == ([*CLASSES], 64)


def test_suggest_rejects_strategy_unsupported_by_learner(lab):
    del lab.settings["training"]
    learner = f"{Path(__file__).parents[2]}/examples/learner.py:Colours"
    with pytest.raises(StudyError, match="Colours has no dropout passes for shal"):
        lab.run_suggest(learner=learner, strategies="shal")
    assert len(lab.run_suggest(learner=learner, strategies="cover")) == 3


def test_suggest_defaults_to_query_type_of_previous_batch(lab):
    lab.run_suggest(2, "point")
    request = SuggestRequest(3, [], [])
    suggest_batch(lab.directory, request, lab.settings, lab.output_directory, lab.state_path)
    assert [batch.unit for batch in lab.batches] == ["point", "point"]


@pytest.mark.parametrize(
    ("count", "classes", "message"),
    [
        (3, "a,None of these", "reserved"),
        (3, "a,cannot tell", "reserved"),
        (3, "a,b,A", "repeated"),
        (3001, "a,b", "at most 3,000"),
    ],
)
def test_suggest_rejects_invalid_options_before_reading_images(
    tmp_path, create_lab, count, classes, message
):
    with pytest.raises(StudyError, match=message):
        create_lab(tmp_path).run_suggest(count, openset={"targets": classes})


def test_suggest_reports_final_answers_in_output_directory(lab):
    lab.run_suggest(2, "point")
    lab.write_answers("answers-AB.csv", "slide,x,y,class", "p01-0,20,5,tumor")
    path = Path(shutil.copy(lab.directory / "answers/answers-AB.csv", lab.output_directory))
    assert not any("moved into" in warning for warning in load_campaign(lab).warnings)
    path.write_text(path.read_text() + "\np01-0,20,60,stroma")
    assert any(str(path) in warning for warning in load_campaign(lab).warnings)
