"""Tests of patch classification."""

import numpy as np
import pandas as pd
from files import save_image
from models import create_predictor, render_image

from pathal.common.atomic_io import OutputDirectory
from pathal.inference.patches import predict_patches


def test_predict_patches_classifies_valid_images_and_reports_invalid_images(tmp_path):
    directory = tmp_path / "patches"
    for name, class_id in (("a/1.png", 1), ("b/1.png", 2), ("c.jpg", 0)):
        save_image(directory / name, render_image(np.full((50, 70), class_id)))
    (directory / "b/0.png").write_text("no image")
    save_image(directory / "slide.png", np.zeros((10, 2000, 3), np.uint8))
    errors = predict_patches(create_predictor("openset"), [directory], tmp_path / "out").errors
    classes = pd.read_csv(tmp_path / "out/classes.csv").set_index("slide")["class"].to_dict()
    assert classes == {"a/1.png": "tumor", "b/1.png": "stroma", "c.jpg": "background"}
    assert len(errors) == 2 and "0.png" in errors[0] and "too large" in errors[1]


def test_predict_patches_keeps_rows_of_earlier_and_concurrent_calls(tmp_path):
    for name, class_id in (("a/1.png", 1), ("b/1.png", 2), ("c/=2.png", 0)):
        save_image(tmp_path / name, render_image(np.full((64, 64), class_id)))
    output_directory, predictor = tmp_path / "out", create_predictor("openset")
    old_table = "slide,class,probability\nold.png,tumor,0.9\n1.png,stroma,0.5\n"
    OutputDirectory(output_directory).write_file("classes.csv", old_table)
    predict_patches(predictor, [tmp_path / "a"], output_directory)

    def predict_after_other_call(tiles):
        predict_patches(create_predictor("openset"), [tmp_path / "c"], output_directory)
        return type(predictor).predict_logits(predictor, tiles)

    predictor.predict_logits = predict_after_other_call
    for _ in range(2):
        predict_patches(predictor, [tmp_path / "b"], output_directory)
    table = pd.read_csv(output_directory / "classes.csv")
    assert table[["slide", "class"]].to_numpy().tolist() == [
        ["old.png", "tumor"],
        ["1.png", "tumor"],
        ["'=2.png", "background"],
        ["b/1.png", "stroma"],
    ]
    assert table.predicted_class.equals(table["class"]) and table.annotator.isna().all()
