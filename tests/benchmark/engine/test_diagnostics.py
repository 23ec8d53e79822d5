import numpy as np
import pandas as pd
import pytest
from files import write_dataset
from light_study import run_light_study
from PIL import Image
from synthetic_results import build_report

from pathal.reports.rendering.figure import Plot


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Return a directory with `data/` at 2 mpp, and `study/` on 32-pixel tiles at that mpp."""
    directory = tmp_path_factory.mktemp("diagnostics")
    manifest_path = write_dataset(directory / "data") / "manifest.csv"
    pd.read_csv(manifest_path).assign(mpp=2).to_csv(manifest_path, index=False)
    tiling = {"tile_size": 32, "mpp": 2}
    run_light_study(directory / "data", directory / "study", seeds=1, tiling=tiling)
    return directory


def test_diagnostics_overview_equals_slide_and_locates_top_tile(directory):
    examples = dict(np.load(directory / "study/diagnostics/shal/examples.npz"))
    overview, (x, y, size) = examples["overview"], examples["overview_boxes"][0].astype(int)
    paths = directory.glob(f"data/images/{examples['origin'][0]}-*.png")
    slides = [np.array(Image.open(path), float) for path in paths]
    errors = [np.abs(slide - overview).mean() for slide in slides if slide.shape == overview.shape]
    assert min(errors) < 2  # Tiles are stored as JPEG.
    tile = Image.fromarray(examples["images"][0]).resize((size, size))
    assert np.abs(overview[y : y + size, x : x + size] - np.array(tile, float)).mean() < 2
    assert examples["overview_pixel_size"] == pytest.approx([2, 1])


def test_report_draws_scale_bar_and_predictions_of_last_round(directory):
    items = build_report(directory / "study").items
    plots = {item.name: item for item in items if isinstance(item, Plot)}
    axes = plots["selected"].draw_figure().axes[0]
    bar_pixels = axes.lines[0].get_xdata()[1] * axes.images[0].get_array().shape[1]
    assert axes.texts[-1].get_text() == f" {2 * bar_pixels:.0f} µm"
    titles = [
        label.get_text() for label in plots["predictions"].draw_figure().axes[0].get_xticklabels()
    ]
    assert sorted(titles) == ["random", "shal", "tile", "truth"]
    first, second = (
        dict(np.load(directory / f"study/diagnostics/{name}/predictions.npz"))
        for name in ("random", "shal")
    )
    assert np.array_equal(first["images"], second["images"]) and first["origin"][2] == "3"
