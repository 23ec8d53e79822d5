"""Tests that the files in examples/ run as documented."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from files import (
    PINK,
    PURPLE,
    create_feature,
    create_flat_image,
    create_square_ring,
    save_image,
    write_dataset,
    write_geojson,
)
from studies import read_study_csv, run_pathal, run_small_study

from pathal.benchmark.run import run_study
from pathal.benchmark.settings import resolve
from pathal.datasets import DatasetError
from pathal.datasets.adapters.synthetic import write_pyramid

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"


def test_docs_quote_or_link_every_example():
    docs = "".join(page.read_text() for page in ROOT.glob("docs/*.md"))
    unlinked = [file for file in EXAMPLES.glob("*.*") if f"](../examples/{file.name})" not in docs]
    assert [file.name for file in unlinked if file.read_text() not in docs] == []


def test_run_command_loads_example_strategy_dataset_and_learner(tmp_path):
    process = run_pathal(
        "run", "--dataset", "examples/dataset.py:Biopsies", "--data", write_dataset(tmp_path / "data"),
        "--learner", "examples/learner.py:Colours", "--strategy", "random,examples/strategy.py:Margin",
        "--seeds", 2, "--workers", 2, "--set", "strategy.Margin.top_k=5", "--set", "budget.initial=2",
        "--set", "tracking.enabled=false", "--out", tmp_path / "study", cwd=ROOT,
    )  # fmt: skip
    assert process.returncode == 0, process.stderr
    rows = read_study_csv(tmp_path / "study").query(
        "strategy == 'Margin' and cohort == 'test' and metric == 'dice' and round == 2"
    )
    assert {*rows.dataset, *rows.learner} == {"Biopsies", "Colours"}
    assert rows[rows["class"] == "all"].value.min() > 0.9


def test_method_examples_run_in_study(tmp_path):
    names = ("augmentation.py:Flips", "ensemble.py:Ensemble", "loss_prediction.py:LossPrediction")
    directory = run_small_study(
        tmp_path / "study", "lab", data=write_dataset(tmp_path / "data"), seeds=1, first_seed=100,
        learner=f"{EXAMPLES}/learner.py:Colours", training={"steps": 2}, ceiling=False,
        strategies=["entropy", *(f"{EXAMPLES}/{name}" for name in names)],
        strategy={"LossPrediction": {"steps": 5}},
    )  # fmt: skip
    selections = read_study_csv(directory, "selections.csv").query("round > 1")
    scores = selections.astype({"score": float}).groupby("strategy").score.agg(list)
    assert scores.map(set).map(len).tolist() == [4] * 4
    # A model of single pixels is equivariant to flips, so augmentation cannot change its entropy.
    assert scores["Flips"] == pytest.approx(scores["entropy"], abs=1e-4)


def test_study_example_prints_summary_and_results(tmp_path):
    process = subprocess.run(
        [sys.executable, EXAMPLES / "study.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    assert "no evidence" in process.stdout and "mlflow ui" in process.stdout
    assert re.search(r"^45 +0\.\d+ +0\.\d+$", process.stdout, re.MULTILINE)


def write_official_layouts(data):
    rng = np.random.default_rng(0)

    def create_unique_image():
        """Return an image with random noise, as duplicate images are excluded."""
        base_image = np.vstack(
            [create_flat_image(256, 128, PURPLE), create_flat_image(256, 128, PINK)]
        )
        return base_image - rng.integers(12, size=base_image.shape, dtype=np.uint8)

    regions = [
        create_feature("Tumor", create_square_ring(0, 0, 128)),
        create_feature("Stroma", create_square_ring(0, 128, 128)),
        create_feature("Lymph", create_square_ring(128, 0, 128)),
    ]
    for number in range(9):
        barcode = f"TCGA-AA-{3500 + number % 8}-01Z-00-DX{1 + number // 8}"
        (directory := data / f"tcga-crc/uuid-{number}").mkdir(parents=True)
        write_pyramid(
            directory / f"{barcode}.0a1b-{number}.svs", create_unique_image(), 0.5, (1, 2)
        )
        write_geojson(data / f"tcga-crc/annotations/{barcode}.geojson", *regions)
    for centre in ("wns", "lmu"):  # slides with annotations
        write_geojson(data / centre / "s1.geojson", *regions[:2])
        write_pyramid(data / centre / "s1.tif", create_unique_image(), 0.5, (1, 2))
    label_ids = np.repeat([1, 1, 3, 9], 64).astype(np.uint8)[:, None].repeat(256, 1)
    for centre in ("charite", "kameda", "ukk"):  # exported tiles
        name = f"{centre}_case_01 [d=2.16945,x=19525,y=58575,w=6508,h=6508]"
        save_image(data / centre / f"{centre}_case_01/image/{name}.png", create_unique_image())
        save_image(data / centre / f"{centre}_case_01/mask/{name}-labelled.png", label_ids)
    for part, masks in (("train", "Annotation"), ("valid", "Annotations")):
        save_image(data / f"crag/{part}/Images/1.png", create_unique_image())
        save_image(data / f"crag/{part}/{masks}/1.png", (label_ids == 1) * np.uint8(7))


def test_shal_example_runs_on_official_dataset_layouts(tmp_path):
    file = shutil.copy(EXAMPLES / "shal.toml", tmp_path)
    overrides = {
        "seeds": 1, "strategies": "random,shal", "ceiling": False, "workers": 1, "tiling": {"tile_size": 64},
        "budget": {"initial": 2, "step": 2, "rounds": 2}, "training": {"steps": 2, "batch_size": 2, "checkpoints": 1},
        "tracking": {"enabled": False}, "runtime": {"threads": 1},
    }  # fmt: skip
    with pytest.raises(DatasetError, match=r"(?s)Expected layout: DIR/\*\*/TCGA.*portal\.gdc"):
        run_study(resolve(file, **overrides), tmp_path / "study")
    write_official_layouts(tmp_path / "data")
    run_study(resolve(file, **overrides), study_directory := tmp_path / "study")

    assert read_study_csv(study_directory, "data.csv").patient.str.startswith("TCGA").sum() == 9
    classes = (
        read_study_csv(study_directory)
        .query("metric == 'dice'")
        .groupby("cohort")["class"]
        .agg(set)
    )
    assert classes["crag"] == {"all", "background", "gland"}
    assert classes["ukk"] - classes["kameda"] == {"debris"}
    table = read_study_csv(study_directory, "report/tables/generalization.csv").set_index(
        "strategy"
    )
    centres = ["charite", "kameda", "lmu", "ukk", "wns"]
    assert [c for c in table if "margin" not in c] == [
        "test",
        *centres,
        "external mean",
        "test on shared classes",
        "gap",
        "test as crag",
        "crag",
        "gap to crag",
    ]
    html = (study_directory / "report/index.html").read_text()
    assert "Label leak, as in SHAL" in html and "preset shal-paper" in html
