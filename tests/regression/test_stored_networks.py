"""Tests that network model files of format 1 load and reproduce their stored predictions.

Both samples use timm's `test_resnet` encoder and were written by `pathal train` 0.3.0. All but six
filters of each convolution were set to zero before training, so that the files compress well.
"""

import lzma
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
from PIL import Image

from pathal.cli.main import app

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


def run_prediction(sample_directory, input_name, output_directory):
    model_path = output_directory / "model.safetensors"
    model_path.write_bytes(
        lzma.decompress((sample_directory / "model.safetensors.xz").read_bytes())
    )
    arguments = ["predict", model_path, sample_directory / input_name, "--out", output_directory]
    arguments += ["--set", "runtime.precision=fp32", "--set", "runtime.threads=1"]
    app(list(map(str, arguments)), standalone_mode=False)


def test_stored_unetpp_predicts_expected_mask(tmp_path):
    sample_directory = STORED_DIRECTORY / "model-1-unetpp"
    run_prediction(sample_directory, "image.png", tmp_path)
    expected = np.asarray(Image.open(sample_directory / "expected.png"))
    assert {1, 2, 3} <= set(expected.ravel())
    assert (tifffile.imread(tmp_path / "image.predicted.tif") == expected).mean() > 0.998


def test_stored_resnet_predicts_expected_classes_and_probabilities(tmp_path):
    sample_directory = STORED_DIRECTORY / "model-1-resnet"
    run_prediction(sample_directory, "patches", tmp_path)
    expected = pd.read_csv(sample_directory / "expected.csv")
    actual = pd.read_csv(tmp_path / "classes.csv", usecols=expected.columns)
    pd.testing.assert_frame_equal(actual, expected, atol=2e-3)
