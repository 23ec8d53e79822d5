"""Draws example tiles with their labels, predictions and uncertainty maps."""

import math
from collections.abc import Mapping, Sequence
from itertools import batched, cycle, islice
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize, to_rgba_array
from matplotlib.figure import Figure
from matplotlib.patches import Patch, Rectangle
from matplotlib.transforms import ScaledTranslation

from pathal.common.types import UInt8Array
from pathal.reports.plotting import PALETTE
from pathal.reports.rendering.figure import (
    add_legend,
    create_panels,
    estimate_text_width,
    get_figure_width,
    wrap_text,
)

type Examples = Mapping[str, Any]  # The arrays of examples.npz or predictions.npz.
type _Column = tuple[str, UInt8Array]  # A title, and RGB images of shape (rows, size, size, 3).

_IGNORE_COLOR = "#CCCCCC"
_BOX_COLOR = "#00C000"  # Visible on both glass and dark H&E.
_BORDER_VALUE, _GAP_PIXELS = 128, 4
_MIN_TILE_INCHES, _MAX_TILE_INCHES = 0.6, 1.1
_OVERVIEW_INCHES = 1.6
_LABEL_BOX = {"facecolor": "white", "edgecolor": "none", "pad": 1}


def draw_predictions(examples: Examples, predictions: Sequence[tuple[str, UInt8Array]]) -> Figure:
    """Draw the tiles and the ground truth of `examples` beside each of the titled `predictions`."""
    classes, images = list(examples["classes"]), examples["images"]
    label_maps = [("truth", examples["truth"]), *predictions]
    columns = [("tile", images), *((title, _color_labels(x, classes)) for title, x in label_maps)]
    block_count = math.ceil(len(columns) / (get_figure_width() // _MIN_TILE_INCHES))
    column_count = math.ceil(len(columns) / block_count)
    size = min(get_figure_width() / column_count, _MAX_TILE_INCHES)
    figure, grid = create_panels(block_count, 1, block_count * (size * len(images) + 0.35))
    for axes, block in zip(grid.flat, batched(columns, column_count, strict=False), strict=True):
        _draw_image_grid(axes, block, size)
    _add_class_legend(figure, classes)
    return figure


def draw_selected_tiles(examples: Examples) -> Figure:
    """Draw the top-scoring tiles in `examples` with their labels, predictions and uncertainty.

    The slide overview is drawn above them if `examples` contains it.
    """
    classes = list(examples["classes"])
    truth, prediction = examples["truth"], examples["prediction"]
    errors = np.where(truth < len(classes), truth != prediction, 2)
    columns = [
        ("tile", examples["images"]),
        ("truth", _color_labels(truth, classes)),
        ("prediction", _color_labels(prediction, classes)),
        ("error", _convert_to_rgb(["white", "black", _IGNORE_COLOR])[errors]),
    ]
    scales = {"uncertainty": ScalarMappable(Normalize(0, np.log(len(classes))), "magma")}
    if len(examples["focus"]):
        scales["target"] = ScalarMappable(Normalize(0, 1), "viridis")
    for name, scale in scales.items():
        colors = scale.get_cmap()(scale.norm(examples[name].astype(float)), bytes=True)
        columns.append((name, np.asarray(colors)[..., :3]))
    size = min((get_figure_width() - 0.3) / len(columns), _MAX_TILE_INCHES)
    heights = [_OVERVIEW_INCHES] * ("overview" in examples) + [size * len(truth)]
    figure, grid = create_panels(len(heights), 1, sum(heights) + 0.75, height_ratios=heights)
    axes = grid.flat[-1]
    _draw_image_grid(axes, columns, size)
    labels = [f"{rank}: {score:.2f}" for rank, score in enumerate(examples["scores"], 1)]
    axes.set_yticks(np.arange(len(labels)) + 0.5, labels, rotation=90, va="center")
    for index, scale in enumerate(scales.values(), len(columns) - len(scales)):
        bounds = (index + 0.2, len(labels) + 0.05, 0.6, 0.1)
        bar_axes = axes.inset_axes(bounds, transform=axes.transData)
        ticks = [0, scale.get_clim()[1]]
        figure.colorbar(scale, bar_axes, orientation="horizontal", ticks=ticks, format="%.2g")
    if "overview" in examples:
        _draw_overview(grid.flat[0], examples)
    _add_class_legend(figure, classes)
    return figure


def draw_hardest_tiles(examples: Examples) -> Figure:
    """Draw the tiles in `examples` with the best mean rank, and plot their scores by round."""
    images, scores = examples["hardest_images"], examples["hardest_scores"]
    size = min((get_figure_width() - 0.6) / len(images), _MAX_TILE_INCHES)
    figure, grid = create_panels(2, 1, size + 1.9, height_ratios=[size, 1.2])
    image_axes, score_axes = grid.flat
    titles = [f"tile {number}" for number in range(1, len(images) + 1)]
    _draw_image_grid(image_axes, list(zip(titles, images[:, None], strict=True)), size)
    rounds = np.arange(1, scores.shape[1] + 1)
    lines = [
        score_axes.plot(rounds, tile_scores, color=color, marker=marker, markersize=3.5)[0]
        for tile_scores, color, marker in zip(scores, cycle(PALETTE), cycle("osD^vP"))
    ]
    score_axes.set(xlabel="round", ylabel="score")
    score_axes.locator_params("x", integer=True, min_n_ticks=1)
    add_legend(figure, lines, titles)
    return figure


def _draw_image_grid(axes: Axes, columns: Sequence[_Column], tile_inches: float) -> None:
    """Draw the images of `columns` as one mosaic on `axes`, with one data unit per image.

    A separate `Axes` for each image would be many times slower.
    """
    images = np.stack([images for _, images in columns], axis=1)
    for width, value in (1, _BORDER_VALUE), (_GAP_PIXELS, 255):
        padding = [(0, 0), (0, 0), (width, width), (width, width), (0, 0)]
        images = np.pad(images, padding, constant_values=value)
    row_count, column_count, size, *_ = images.shape
    mosaic = images.swapaxes(1, 2).reshape(row_count * size, column_count * size, 3)
    axes.imshow(mosaic, extent=(0, column_count, row_count, 0), interpolation="none")
    titles = [wrap_text(title, max(tile_inches, 0.75)) for title, _ in columns]
    is_crowded = max(map(estimate_text_width, titles)) > tile_inches + 0.05
    rotation: dict[str, Any] = {"rotation": 25, "ha": "center"} if is_crowded else {}
    axes.xaxis.tick_top()
    axes.set_xticks(np.arange(column_count) + 0.5, titles, **rotation)
    axes.set(yticks=[], frame_on=False)
    axes.tick_params(length=0, pad=1, grid_alpha=0)


def _draw_overview(axes: Axes, examples: Examples) -> None:
    """Draw the slide overview in `examples`, with a numbered box per top tile and a scale bar."""
    image = examples["overview"]
    axes.imshow(image, interpolation="none")
    axes.set(xticks=[], yticks=[])
    axes.spines[:].set(visible=True, color="grey", linewidth=0.5)
    for rank, (x, y, size) in enumerate(examples["overview_boxes"], 1):
        if not np.isnan(x):
            corner = (x - 0.5, y - 0.5)
            axes.add_patch(
                Rectangle(corner, size, size, fill=False, color=_BOX_COLOR, clip_on=False)
            )
            axes.annotate(
                str(rank), corner, (2, -2), textcoords="offset points", va="top", bbox=_LABEL_BOX
            )
    micrometres, slide_pixels = examples["overview_pixel_size"]
    pixel_size, unit = (micrometres, "µm") if micrometres > 0 else (slide_pixels, "px")
    max_length = image.shape[1] * pixel_size / 3
    power = 10 ** math.floor(math.log10(max_length))
    length = max(factor * power for factor in (1, 2, 5) if factor * power <= max_length)
    label = f"{length / 1000:g} mm" if unit == "µm" and length >= 1000 else f"{length:g} {unit}"
    fraction = length / pixel_size / image.shape[1]
    below_image = axes.transAxes + ScaledTranslation(0, -0.09, axes.figure.dpi_scale_trans)
    bar_style: dict[str, Any] = {"color": "black", "linewidth": 2, "solid_capstyle": "butt"}
    axes.plot([0, fraction], [0, 0], transform=below_image, clip_on=False, **bar_style)
    axes.text(fraction, 0, f" {label}", transform=below_image, va="center")


def _get_class_colors(classes: Sequence[str]) -> list[str]:
    """Return the color of each of `classes`, followed by the color of unlabelled pixels."""
    return ["white", *islice(cycle(PALETTE), len(classes) - 1), _IGNORE_COLOR]


def _color_labels(label_ids: UInt8Array, classes: Sequence[str]) -> UInt8Array:
    return _convert_to_rgb(_get_class_colors(classes)).take(label_ids, axis=0, mode="clip")


def _convert_to_rgb(colors: list[str]) -> UInt8Array:
    return np.rint(255 * to_rgba_array(colors)[:, :3]).astype(np.uint8)


def _add_class_legend(figure: Figure, classes: Sequence[str]) -> None:
    handles = [Patch(facecolor=color, edgecolor="grey") for color in _get_class_colors(classes)]
    add_legend(figure, handles, [*classes, "no label"])
