"""Tests of the `init` and `check` commands."""

import numpy as np
import pytest
from files import create_feature, create_flat_image, create_square_ring, save_image, write_geojson
from studies import read_study_csv

from pathal.cli.campaign import check, init
from pathal.datasets import DatasetError
from pathal.datasets.adapters.synthetic import write_pyramid


def test_check_reports_areas_and_errors_of_generated_manifest(tmp_path, capsys):
    (tmp_path / "slides").mkdir()
    for name in ("case7_a", "case7_b", "case8_a"):
        write_pyramid(tmp_path / f"slides/{name}.tif", create_flat_image(1100, 1100), 0.5)
    write_geojson(
        tmp_path / "drawn/CASE7_A.tif.geojson",
        create_feature("=CD8+", create_square_ring(0, 0, 100), create_square_ring(10, 10, 10)),
    )
    save_image(tmp_path / "drawn/case8_a_mask.png", np.full((110, 110), 3, np.uint8))
    init([tmp_path / "slides"], tmp_path / "drawn", r"case(\d+)", tmp_path)
    assert read_study_csv(tmp_path, "manifest.csv").patient.tolist() == ["7", "7", "8"]
    with pytest.raises(DatasetError, match="exists already"):
        init([tmp_path / "slides"], None, None, tmp_path)

    check(tmp_path, tmp_path / "out")
    assert "No annotation (1): case7_b" in capsys.readouterr().out
    assert read_study_csv(tmp_path / "out", "areas.csv").to_numpy().tolist() == [
        ["case7_a", "'=CD8+", 9900],
        ["case8_a", "class 3", 1100**2],
    ]
    assert len(list(tmp_path.glob("out/overlays/*.png"))) == 3

    write_pyramid(tmp_path / "slides/case7_a.tif", create_flat_image(1100, 1100), 1000)
    write_geojson(
        tmp_path / "drawn/CASE7_A.tif.geojson", create_feature("New", create_square_ring(0, 0, 9))
    )
    (tmp_path / "slides/case7_b.tif").unlink()
    (tmp_path / "slides/case8_a.tif").write_text("no image")
    with pytest.raises(DatasetError, match=r"(?s)found: 4.*case7_b.*claims 1000.*New.*case8_a"):
        check(tmp_path, tmp_path / "out")
