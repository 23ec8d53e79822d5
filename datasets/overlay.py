"""Slide thumbnails with labels and tile boundaries drawn on them."""

from collections.abc import Sequence
from functools import cache
from typing import Protocol

import cv2
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from pathal.common.types import UInt8Array
from pathal.datasets.label_map import BACKGROUND, IGNORED, MAX_CLASSES
from pathal.datasets.wsi.image_ops import to_display_orientation
from pathal.datasets.wsi.slide import Slide, read_thumbnail

_MAX_THUMBNAIL_SIZE = 1400
_LEGEND_WIDTH, _LEGEND_ROW_HEIGHT = 190, 22
_OPACITY = 0.4
_BACKGROUND_COLOR, _IGNORED_COLOR = (190, 190, 190), (40, 40, 40)
# Okabe and Ito's yellow, blue, vermilion and green, which suit color-blind viewers too.
_FIRST_COLORS = ((240, 228, 66), (0, 114, 178), (213, 94, 0), (0, 158, 115))
_SLIDE_COLORS = ((255, 255, 255), (220, 140, 190), (110, 50, 150))  # glass, eosin, hematoxylin

type Color = tuple[int, int, int]
type TileBox = tuple[float, float, float]  # x, y and width in level-0 pixels, relative to bounds


class LabelSource(Protocol):
    """Annotations or predictions that can be read as label IDs at any scale."""

    def read_region(
        self, x: float, y: float, width: int, height: int, scale: float
    ) -> UInt8Array: ...


def draw_overlay(
    slide: Slide, labels: LabelSource, classes: Sequence[str], tile_boxes: Sequence[TileBox]
) -> Image.Image:
    """Return a thumbnail of `slide` with `labels` blended in, `tile_boxes` and a color legend."""
    left, top = slide.bounds[:2]
    slide_size = (slide.bounds[2], slide.bounds[3] * slide.aspect)
    scale = max(1, max(slide_size) / _MAX_THUMBNAIL_SIZE)
    width, height = (max(1, int(length / scale)) for length in slide_size)
    pixels = read_thumbnail(slide, width, height, scale)
    label_ids = labels.read_region(left, top, width, height, scale)
    class_names = {**dict(enumerate(classes)), IGNORED: "ignored"}
    legend: list[tuple[str, Color | None]] = [("tile", None)] if tile_boxes else []
    for label_id in np.flatnonzero(np.bincount(label_ids.ravel())).tolist():
        if label_id in class_names:
            mask, color = label_ids == label_id, get_class_color(label_id)
            pixels[mask] = pixels[mask] * (1 - _OPACITY) + np.multiply(color, _OPACITY)
            legend.append((class_names[label_id], color))

    thumbnail = Image.fromarray(pixels)
    draw = ImageDraw.Draw(thumbnail)
    for box in tile_boxes:
        x, y, size = np.multiply(box, (1, slide.aspect, 1)) / scale
        draw.rectangle((x, y, x + size, y + size), outline="black")
    oriented_pixels = to_display_orientation(np.asarray(thumbnail), slide.orientation)
    return _append_legend(Image.fromarray(oriented_pixels), legend)


def _append_legend(
    thumbnail: Image.Image, legend: Sequence[tuple[str, Color | None]]
) -> Image.Image:
    height = max(thumbnail.height, _LEGEND_ROW_HEIGHT * (len(legend) + 1))
    canvas = Image.new("RGB", (thumbnail.width + _LEGEND_WIDTH, height), "white")
    canvas.paste(thumbnail)
    draw, font = ImageDraw.Draw(canvas), ImageFont.load_default(14)
    for row, (name, color) in enumerate(legend):
        x, y = thumbnail.width + 8, 8 + row * _LEGEND_ROW_HEIGHT
        draw.rectangle((x, y, x + 14, y + 14), color, "black")
        draw.text((x + 20, y - 1), name, "black", font)
    return canvas


def get_class_color(label_id: int) -> Color:
    """Return the RGB display color of `label_id`; background and ignored pixels are gray."""
    if label_id in (BACKGROUND, IGNORED):
        return _BACKGROUND_COLOR if label_id == BACKGROUND else _IGNORED_COLOR
    palette = _create_palette()
    return palette[(label_id - 1) % len(palette)]


@cache
def _create_palette() -> list[Color]:
    """Return `_FIRST_COLORS`, extended by farthest-point sampling in CIELAB (Glasbey's method)."""
    used_colors = [_BACKGROUND_COLOR, _IGNORED_COLOR, *_SLIDE_COLORS, *_FIRST_COLORS]
    grid = np.indices((6, 6, 6)).reshape(3, -1).T * 51
    colors = np.concatenate([used_colors, grid]).astype(np.uint8)
    # The 8-bit conversion is bit-exact on every platform. It scales lightness by 2.55.
    lab = np.asarray(cv2.cvtColor(colors[None], cv2.COLOR_RGB2LAB))[0].astype(int) * (2, 5, 5)
    distances = ((lab[:, None] - lab) ** 2).sum(2)
    indices = list(range(len(used_colors)))
    while len(indices) < len(used_colors) + MAX_CLASSES:
        indices.append(int(distances[indices].min(0).argmax()))
    palette = colors[indices[len(used_colors) - len(_FIRST_COLORS) :]].tolist()
    return [(red, green, blue) for red, green, blue in palette]
