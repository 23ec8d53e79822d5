"""Tests small studies and campaigns against the results stored for `RESULTS_VERSION`.

After an intended change of results, raise `RESULTS_VERSION` and regenerate the stored results:

    python tests/regression/test_results.py

Inputs are built with integer arithmetic and saved uncompressed, so their bytes and content hashes
are the same on every machine. Computation is in fp32 on one CPU thread.
"""

import json
import os
import shutil
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy
import tifffile
from PIL import Image

from pathal.benchmark.run import run_study
from pathal.benchmark.settings import resolve
from pathal.benchmark.study.provenance import RESULTS_VERSION
from pathal.cli.main import app

EXPECTED_DIRECTORY = Path(__file__).with_name(f"expected-{RESULTS_VERSION}")
HINT = (
    f"results differ from those of RESULTS_VERSION {RESULTS_VERSION}. If that is intended, raise it "
    "in benchmark/study/provenance.py and run: python tests/regression/test_results.py"
)
RELATIVE_TOLERANCE, ABSOLUTE_TOLERANCE = 2e-3, 2e-3

SEED = 100
TILE_SIZE = 64
CLASS_NAMES = ("background", "tumor", "stroma", "mucosa")
CLASS_COLORS = np.array([(245, 245, 245), (150, 80, 165), (205, 130, 185), (175, 110, 190)])
PATCH_COLORS = dict(zip(CLASS_NAMES[1:], CLASS_COLORS[1:], strict=True)) | {"fat": (200, 150, 160)}
RUNTIME = {"device": "cpu", "precision": "fp32", "threads": 1}
ENCODER = {
    "name": "vit_small_patch16_224",
    "options": {"depth": 4, "embed_dim": 24, "num_heads": 2},
    "size": TILE_SIZE,
}
NETWORK = {
    "encoder": "test_resnet",
    "pretrained": False,
    "checkpoints": 2,
    "stain_augmentation": False,
}


def save_image(path, array):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(array.clip(0, 255).astype(np.uint8)).save(path)


def add_noise(pixels, rng):
    """Add a random stain shift for the whole image, and independent noise for each pixel."""
    return pixels + rng.integers(-14, 15, 3) + rng.integers(-20, 21, (*pixels.shape[:2], 1))


def write_slides(directory, mask_directory_name, patient_count=14):
    """Write a `folder` dataset whose `dataset.toml` reads labels from `masks`."""
    rng, lines = np.random.default_rng(SEED), ["slide,patient,image"]
    for index in range(patient_count):
        name = f"p{index:02}"
        block_labels = rng.choice([1, 1, 2, 2, 2, 3], (4, 2 * rng.integers(1, 4)))
        mask = block_labels.repeat(TILE_SIZE // 2, 0).repeat(TILE_SIZE // 2, 1)
        mask[:, :8] = 0
        pixels = np.where(mask[..., None], add_noise(CLASS_COLORS[mask], rng), CLASS_COLORS[0])
        save_image(directory / f"images/{name}.bmp", pixels)
        save_image(directory / mask_directory_name / f"{name}.bmp", mask)
        lines.append(f"{name},{name},images/{name}.bmp")
    (directory / "masks").mkdir(exist_ok=True)
    (directory / "manifest.csv").write_text("\n".join(lines))
    classes = "".join(f"{name} = [{value}]\n" for value, name in enumerate(CLASS_NAMES) if value)
    (directory / "dataset.toml").write_text(
        f'tile_size = {TILE_SIZE}\nannotations = "masks"\n[classes]\n{classes}'
    )
    return directory


def write_patches(directory, patches_per_class=20):
    rng = np.random.default_rng(SEED)
    for name, color in PATCH_COLORS.items():
        for index in range(patches_per_class):
            pixels = add_noise(np.full((32, 32, 3), color), rng)
            save_image(directory / name / f"{index:02}.bmp", pixels)
    return directory


def write_encoder_weights(directory):
    """Write random weights for `ENCODER` that do not depend on torch's initialization."""
    import timm

    model = timm.create_model(ENCODER["name"], num_classes=0, **ENCODER["options"])
    rng, weights = np.random.default_rng(SEED), {}
    for name, tensor in sorted(model.state_dict().items()):
        offset = 1 if "norm" in name and name.endswith("weight") else 0
        weights[name] = (offset + rng.integers(-64, 65, tensor.shape) / 1024).astype(np.float32)
    safetensors.numpy.save_file(weights, directory / "encoder.safetensors")
    return directory / "encoder.safetensors"


def run_command(*arguments):
    app([str(argument) for argument in arguments], standalone_mode=False)


def to_set_options(settings, prefix=""):
    """Convert nested settings to the command line's `--set` options."""
    options = []
    for key, value in settings.items():
        if isinstance(value, dict):
            options += to_set_options(value, f"{prefix}{key}.")
        else:
            options += ["--set", f"{prefix}{key}={json.dumps(value, default=str)}"]
    return options


def run_small_study(directory, **settings):
    """Run a study with one seed, and return its selections and class-averaged scores."""
    if "openset" in settings:
        dataset = {"dataset": "class-folders", "data": write_patches(directory / "data")}
    else:
        dataset = {"dataset": "folder", "data": write_slides(directory / "data", "masks")}
    config = resolve(
        **dataset,
        **settings,
        encoder=ENCODER | {"weights": write_encoder_weights(directory)},
        runtime=RUNTIME,
        seeds=1,
        first_seed=SEED,
        workers=1,
        passes=4,
        tracking={"enabled": False},
    )
    run_study(config, directory / "study", report=False)
    results = pd.read_csv(directory / "study/results.csv").query("`class` == 'all'")
    selections = pd.read_csv(directory / "study/selections.csv")
    return {
        "results": results[["strategy", "round", "budget", "cohort", "metric", "value"]],
        "selections": selections.drop(columns="seed"),
    }


def annotate_batch(dataset_directory, batch_directory, query):
    """Label the suggestions in `batch_directory` from the masks in `ground_truth`."""
    suggestions = pd.read_csv(batch_directory / "suggestions.csv")

    def get_class_name(slide, x, y):
        with Image.open(dataset_directory / f"ground_truth/{slide}.bmp") as mask:
            return CLASS_NAMES[mask.getpixel((x, y))]

    if query == "patient":
        for patient in suggestions.patient:
            shutil.copy(
                dataset_directory / f"ground_truth/{patient}.bmp", dataset_directory / "masks"
            )
    elif query == "tile":
        for path in batch_directory.glob("*.geojson"):
            collection, slide = json.loads(path.read_text()), path.name.partition(".")[0]
            for feature in collection["features"]:
                x, y = np.mean(feature["geometry"]["coordinates"][0][:4], 0).astype(int).tolist()
                feature["properties"]["classification"] = {"name": get_class_name(slide, x, y)}
            (dataset_directory / "masks" / path.name).write_text(json.dumps(collection))
    else:
        if query == "point":
            answers = suggestions[["slide", "x", "y"]]
            class_names = [get_class_name(*row) for row in answers.itertuples(index=False)]
        else:
            answers = suggestions[["slide"]]
            class_names = answers.slide.str.split("/").str[0].replace("fat", "none of these")
        (dataset_directory / "answers").mkdir(exist_ok=True)
        path = dataset_directory / f"answers/{batch_directory.name}.csv"
        answers.assign(**{"class": class_names}).to_csv(path, index=False)


def run_small_campaign(directory, query, count, strategy="cover", batch_count=2, **settings):
    """Suggest and annotate batches, then train and predict. Return suggestions and predictions."""
    dataset_directory = directory / "data"
    if query == "patch":
        write_patches(dataset_directory)
        query_options = ["--classes", ",".join(CLASS_NAMES[1:])]
    else:
        write_slides(dataset_directory, "ground_truth")
        query_options = ["--query", query]
    encoder = {"weights": write_encoder_weights(directory)}
    options = to_set_options({"encoder": ENCODER | encoder, "runtime": RUNTIME} | settings)
    batches = []
    for index in range(1, batch_count + 1):
        batch_directory = directory / f"batch-{index}"
        run_command(
            "suggest", dataset_directory, "--out", batch_directory, "-n", count,
            "--strategy", strategy, *query_options, *options,
        )  # fmt: skip
        batches.append(pd.read_csv(batch_directory / "suggestions.csv").assign(batch=index))
        annotate_batch(dataset_directory, batch_directory, query)

    model_path, output_directory = directory / "model.safetensors", directory / "predictions"
    options = to_set_options({"runtime": RUNTIME})
    run_command("train", dataset_directory, "--out", model_path, *options)
    if "learner" not in settings:
        options += to_set_options({"encoder": encoder})
    images = dataset_directory / ("mucosa" if query == "patch" else "images/p13.bmp")
    run_command("predict", model_path, images, "--out", output_directory, *options)
    if query == "patch":
        predictions = pd.read_csv(output_directory / "classes.csv").iloc[:, :3]
    else:
        mask = tifffile.imread(output_directory / "p13.predicted.tif")
        predictions = pd.DataFrame(
            {name: (mask == value).reshape(2, -1).mean(1) for value, name in enumerate(CLASS_NAMES)}
        )
    return {"suggestions": pd.concat(batches, ignore_index=True), "predictions": predictions}


PROBE = {"steps": 30}
OPEN_SET = {"targets": CLASS_NAMES[1:]}
SCENARIOS = {
    "study-patient": partial(
        run_small_study,
        training=PROBE,
        budget={"initial": 2, "step": 2, "rounds": 3},
        strategies="random,largest,entropy,bald,coreset,shal,clasp,cover",
    ),
    "study-tile": partial(
        run_small_study,
        training=PROBE,
        budget={"query": "tile", "initial": 4, "step": 4, "rounds": 2},
        strategies="margin,maxherding,badge,cover",
    ),
    "study-point": partial(
        run_small_study,
        training=PROBE,
        budget={"query": "point", "initial": 15, "step": 6, "rounds": 2, "candidates": 100},
        oracle={"noise": 0.1},
        strategies="margin,coreset,badge,cover",
    ),
    "study-patch": partial(
        run_small_study,
        training=PROBE,
        openset=OPEN_SET,
        budget={"initial": 12, "step": 6, "rounds": 2},
        strategies="certainty,openal,lfosa,ra,detector,cover",
    ),
    # At a higher learning rate, AdamW amplifies the rounding differences between CPUs.
    "study-unetpp": partial(
        run_small_study,
        learner="unetpp",
        training=NETWORK | {"steps": 4, "batch_size": 2, "learning_rate": 1e-4},
        budget={"initial": 2, "step": 1, "rounds": 2},
        strategies="shal",
        ceiling=False,
    ),
    "study-resnet": partial(
        run_small_study,
        learner="resnet18",
        training=NETWORK | {"steps": 6, "batch_size": 8},
        openset=OPEN_SET,
        budget={"initial": 12, "step": 4, "rounds": 2},
        strategies="entropy",
        ceiling=False,
    ),
    "campaign-point": partial(
        run_small_campaign, query="point", count=15, training=PROBE, budget={"candidates": 100}
    ),
    "campaign-patient": partial(run_small_campaign, query="patient", count=3, training=PROBE),
    "campaign-tile": partial(run_small_campaign, query="tile", count=6, training=PROBE),
    "campaign-patch": partial(run_small_campaign, query="patch", count=12, training=PROBE),
}


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_scenario_matches_stored_results(scenario, tmp_path, monkeypatch):
    monkeypatch.setenv("PATHAL_CACHE", str(tmp_path / "cache"))
    for name, actual in SCENARIOS[scenario](tmp_path).items():
        path = EXPECTED_DIRECTORY / scenario / f"{name}.csv"
        assert path.is_file(), f"{path} is missing; run: python tests/regression/test_results.py"
        try:
            pd.testing.assert_frame_equal(
                actual.reset_index(drop=True),
                pd.read_csv(path),
                check_dtype=False,
                rtol=RELATIVE_TOLERANCE,
                atol=ABSOLUTE_TOLERANCE,
            )
        except AssertionError as error:
            pytest.fail(f"{scenario}/{name}: {HINT}\n{error}", pytrace=False)


def write_expected_results():
    """Write missing scenario results for `RESULTS_VERSION`; delete other versions' results."""
    for scenario, run_scenario in SCENARIOS.items():
        if (EXPECTED_DIRECTORY / scenario).exists():
            print(f"{scenario}: already stored for RESULTS_VERSION {RESULTS_VERSION}")
            continue
        with TemporaryDirectory() as directory:
            os.environ["PATHAL_CACHE"] = f"{directory}/cache"
            tables = run_scenario(Path(directory))
        (EXPECTED_DIRECTORY / scenario).mkdir(parents=True)
        for name, table in tables.items():
            table.to_csv(EXPECTED_DIRECTORY / scenario / f"{name}.csv", index=False)
    for directory in EXPECTED_DIRECTORY.parent.glob("expected-*"):
        if directory != EXPECTED_DIRECTORY:
            shutil.rmtree(directory)


if __name__ == "__main__":
    write_expected_results()
