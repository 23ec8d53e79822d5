"""Tests of batches of points, tiles and patches, and of partly annotated slides."""

import json

import numpy as np
import pytest
from files import (
    DATASET_TOML,
    create_feature,
    create_square_ring,
    create_textured_image,
    save_image,
    write_geojson,
)
from labs import create_patch_directory, load_campaign

from pathal.benchmark.learners.labels import NO_LABEL
from pathal.campaign.train import train_campaign
from pathal.common.errors import StudyError


def train_with_stored_settings(lab):
    return train_campaign(lab.directory, {"runtime": lab.settings["runtime"]})


def classify_rois(path, class_name, rois=slice(None)):
    """Set the class of `rois` and keep their names, as QuPath does."""
    document = json.loads(path.read_text())
    for roi in document["features"][rois]:
        roi["properties"]["classification"] = {"name": class_name}
    path.write_text(json.dumps(document))


@pytest.fixture
def single_slide_lab(tmp_path, create_lab):
    """Create a campaign on one slide of 4 x 2 full tiles and a column of 10-pixel-wide tiles."""
    save_image(tmp_path / "a.png", create_textured_image(266, 128, 100))
    (tmp_path / "polygons").mkdir()
    (tmp_path / "manifest.csv").write_text("image\na.png")
    dataset_toml = f'annotations = "polygons"\nunannotated = "background"\n{DATASET_TOML}'
    (tmp_path / "dataset.toml").write_text(dataset_toml)
    return create_lab(tmp_path)


def test_campaign_combines_points_tiles_and_masks_in_one_model(lab):
    with pytest.raises(StudyError, match="nothing is annotated"):
        train_campaign(lab.directory, lab.settings)
    first = lab.run_suggest(30, "point", random_share=None, strategies="margin")
    assert list(first)[:5] == ["rank", "patient", "slide", "x", "y"] and len(first) == 30
    assert "A study adds" not in lab.output_text
    lab.answer_points(first[:25])
    second = lab.run_suggest(20, "point", random_share=None, exclude=["p03"])
    assert "5 of 30 points pending" in lab.output_text
    assert (lab.output_directory / "batch-1/label.html").exists()
    assert second.chosen_by.value_counts().to_dict() == {"cover": 16, "random share": 4}
    assert not {"p00", "p03"} & set(second.patient)
    assert second.merge(first, on=["slide", "x", "y"]).empty
    lab.answer_points(second)
    lab.annotate_patients(["p01"])
    [roi] = lab.run_suggest(1, "tile").itertuples()
    assert roi.patient != "p01" and not (lab.output_directory / "label.html").exists()
    classify_rois(lab.output_directory / f"{roi.slide}.suggested.geojson", "Stroma")

    result = train_with_stored_settings(lab)
    assert result.config.encoder.size == 64 and len(result.labels.points) == 45
    assert lab.run_suggest(1, "point").size and lab.batches[-1].quality.mean.value > 0.5
    full_roi_count = (result.labels.counts[:, 2] >= 64 * 64).sum()
    assert full_roi_count == 1 and (result.labels.counts[:, 1] > 500).sum() >= 2


def test_campaign_reads_unannotated_tissue_as_background_only_in_reviewed_rois(single_slide_lab):
    lab = single_slide_lab
    roi, _ = lab.run_suggest(2, "tile").itertuples()
    write_geojson(
        lab.directory / "polygons/a.geojson",
        create_feature("Tumor", create_square_ring(roi.x + 8, roi.y + 8, 32)),
        create_feature("Stroma", create_square_ring(258, 8, 4)),
    )
    counts = train_with_stored_settings(lab).labels.counts.sum(0)
    assert counts.tolist() == [64 * 64 - 32 * 32, 32 * 32, 4 * 4]
    remaining = lab.run_suggest(20, "tile")
    assert len(remaining) == 6 and (remaining.x < 256).all()  # no edge tile and no pending ROI
    names = {path.name for path in lab.output_directory.glob("*.geojson")}
    assert names == {"a.suggested.geojson", "a.suggested-2.geojson"}


@pytest.mark.parametrize("query", ["patient", "tile"])
def test_reviewed_region_is_independent_of_tile_size(single_slide_lab, query):
    lab = single_slide_lab
    lab.run_suggest(1, query)
    roi = lab.batches[0].asked[0]
    polygon = create_feature("Tumor", create_square_ring(roi.x + 8, roi.y + 8, 32))
    write_geojson(lab.directory / "polygons/a.geojson", polygon)
    for tile_size in (48, 128):
        project = load_campaign(lab, tiling={"tile_size": tile_size})
        labels = project.trainer.build_labels(project.training_annotation)
        masks = np.array([labels.mask(index) for index in range(len(labels))])
        expected = [64 * 64 - 32 * 32, 32 * 32, 0]
        assert labels.counts.sum(0).tolist() == [np.sum(masks == c) for c in range(3)] == expected


def test_campaign_ignores_unannotated_tissue_if_annotations_predate_a_class(
    single_slide_lab,
):
    lab, polygon = single_slide_lab, create_feature("Tumor", create_square_ring(8, 8, 32))
    config_path, path = lab.directory / "dataset.toml", lab.directory / "polygons/a.geojson"

    def count_background_pixels():
        project = load_campaign(lab)
        return project.trainer.build_labels(project.training_annotation).counts[:, 0].sum()

    write_geojson(path, polygon)
    assert count_background_pixels() == 266 * 128 - 32 * 32
    config_path.write_text(config_path.read_text().replace("tumor =", "tumour ="))
    assert count_background_pixels() == 266 * 128 - 32 * 32
    config_path.write_text(config_path.read_text() + "fat = []")
    assert count_background_pixels() == 0
    write_geojson(path, polygon, create_feature("fat", create_square_ring(70, 8, 8)))
    assert count_background_pixels() == 266 * 128 - 32 * 32 - 8 * 8


def test_campaign_treats_slide_annotated_before_any_batch_as_complete(single_slide_lab):
    lab, polygon = single_slide_lab, create_feature("Tumor", create_square_ring(8, 8, 32))
    write_geojson(lab.directory / "polygons/a.geojson", polygon)
    labels = train_campaign(lab.directory, lab.settings).labels
    assert labels.counts.sum(0).tolist() == [266 * 128 - 32 * 32, 32 * 32, 0]
    assert lab.suggest_patients() == []


@pytest.mark.parametrize("unannotated", ["ignore", "background"])
def test_suggest_keeps_partly_annotated_patient_as_candidate(single_slide_lab, unannotated):
    lab, settings = single_slide_lab, {"segmentation": {"unannotated": unannotated}}
    assert lab.run_suggest(**settings).tiles.tolist() == [8]
    classify_rois(lab.output_directory / "a.suggested.geojson", "Tumor", slice(3))
    assert lab.run_suggest(**settings).tiles.tolist() == [5]
    labels = train_with_stored_settings(lab).labels
    masks = np.array([labels.mask(index) for index in range(len(labels))])
    assert (masks != NO_LABEL).sum() == (masks == 1).sum() == 3 * 64 * 64
    assert lab.suggest_patients(another=True, **settings) == []  # the patient is pending again


def test_random_budget_accumulates_over_small_batches(lab):
    random_counts = []
    for _ in range(4):
        table = lab.run_suggest(2, random_share=0.25, another=True)
        random_counts.append(int((table.chosen_by == "random share").sum()))
    assert random_counts == [0, 1, 0, 1]


def test_patch_campaign_avoids_non_targets_and_learns_their_class(tmp_path, create_lab):
    lab = create_lab(create_patch_directory(tmp_path))
    with pytest.raises(StudyError, match="--classes"):
        lab.run_suggest()
    all_patches = []
    for number, settings in enumerate([{"openset": {"targets": "purple,pink"}}, {}]):
        patches = lab.run_suggest(15, random_share=None, **settings).slide.tolist()
        parts = [patch.split("/") for patch in patches]
        lines = [f"{name},{color.replace('green', 'None of these')}" for color, name in parts]
        lab.write_answers(f"{number}.csv", "slide,class", *lines)
        all_patches += patches
    assert len(set(all_patches)) == 30 and len(lab.batches[1].sample) >= 3
    assert sum(patch.startswith("green") for patch in all_patches[15:27]) <= 2
    result = train_with_stored_settings(lab)
    assert result.classes == ("purple", "pink", "none of these") and len(result.labels) == 30
    assert result.quality["metric"] == "accuracy" and result.quality["mean"]["value"] > 0.8
    assert "not for new patients" in result.quality["scored_on"]
