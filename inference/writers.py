"""Writers that save a slide's class map as GeoJSON, as a TIFF mask and as a JPEG overlay."""

import json
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import numpy as np
import shapely
import tifffile

from pathal.common.parallel import track_progress
from pathal.common.types import IndexArray, UInt8Array
from pathal.datasets.annotations.geojson import format_plane
from pathal.datasets.annotations.masks import CLASSES_KEY
from pathal.datasets.label_map import BACKGROUND, UNANNOTATED
from pathal.datasets.overlay import draw_overlay, get_class_color
from pathal.datasets.wsi.slide import Slide
from pathal.inference.polygonize import polygonize_class_map, repair_polygons
from pathal.inference.sliding_window import ClassMap

_MASK_TILE_SIZE = 512
_PYRAMID_FACTOR = 4
_BIGTIFF_PIXEL_THRESHOLD = 3 << 30  # a larger mask could exceed classic TIFF's 4 GB limit


@dataclass(frozen=True)
class SlidePrediction:
    """A class map together with the slide that defines its coordinates."""

    slide: Slide
    classes: Sequence[str]
    class_map: ClassMap
    scale: float  # width of one map pixel, in level-0 pixels

    def read_region(self, x: float, y: float, width: int, height: int, scale: float) -> UInt8Array:
        """Return class IDs from level-0 position (`x`, `y`), in square pixels of width `scale`."""
        left, top = self.slide.bounds[:2]
        rows = _get_sample_indices((y - top) * self.slide.aspect, height, scale, self.scale)
        columns = _get_sample_indices(x - left, width, scale, self.scale)
        return self.class_map.read_pixels(rows, columns)

    def compute_areas(self) -> dict[str, float]:
        """Return the area of each class, in level-0 pixels."""
        return {
            name: float(count) * self.scale**2 / self.slide.aspect
            for name, count in zip(self.classes, self.class_map.pixel_counts, strict=False)
        }

    def compute_tissue_fractions(self, glass_pixel_count: int) -> dict[str, float]:
        """Return each class's fraction of the predicted pixels minus `glass_pixel_count`."""
        counts = self.class_map.pixel_counts[: len(self.classes)].copy()
        counts[BACKGROUND] -= glass_pixel_count
        fractions = (counts / max(1, int(counts.sum()))).tolist()
        return dict(zip(self.classes, fractions, strict=True)) if counts.any() else {}


def _get_sample_indices(start: float, count: int, step: float, map_step: float) -> IndexArray:
    """Return the map indices at the centres of `count` pixels of size `step` from `start`."""
    return ((start + (np.arange(count) + 0.5) * step) / map_step).astype(np.intp)


def write_geojson(prediction: SlidePrediction, path: Path) -> None:
    """Write QuPath annotations, in level-0 pixels relative to the origin of the slide's bounds."""
    class_map, (width, height) = prediction.class_map, prediction.slide.bounds[2:]
    scales = np.array([width / class_map.width, height / class_map.height])
    progress_label = f"Polygonizing {prediction.slide.path.name}"
    plane = json.dumps(format_plane(prediction.slide.focus_plane))
    geometry_end = "}" if plane == "{}" else f", {plane[1:]}"
    with path.open("w", encoding="utf-8") as file:
        file.write('{"type": "FeatureCollection", "features": [')
        separator = "\n"
        for class_id, polygons in polygonize_class_map(class_map, progress_label):
            scaled = shapely.transform(polygons, lambda points: (points * scales).round(2))
            label = {"name": prediction.classes[class_id], "color": get_class_color(class_id)}
            properties = json.dumps({"objectType": "annotation", "classification": label})
            for geometry in shapely.to_geojson(repair_polygons(scaled)):
                file.write(f'{separator}{{"type": "Feature", "geometry": {geometry[:-1]}')
                file.write(f'{geometry_end}, "properties": {properties}}}')
                separator = ",\n"
        file.write("\n]}\n")


def write_mask(prediction: SlidePrediction, path: Path) -> None:
    """Write a pyramidal palette TIFF with the same width-to-height ratio as the slide's bounds."""
    class_map, slide, class_count = prediction.class_map, prediction.slide, len(prediction.classes)
    size = np.array([class_map.width, max(1, round(class_map.height / slide.aspect))])
    palette = np.full((256, 3), 255, np.uint16)
    palette[:class_count] = [get_class_color(class_id) for class_id in range(class_count)]
    level_count = 1 + max(0, math.ceil(math.log(size.max() / _MASK_TILE_SIZE, _PYRAMID_FACTOR)))
    with tifffile.TiffWriter(path, bigtiff=bool(size.prod() > _BIGTIFF_PIXEL_THRESHOLD)) as file:
        for level in range(level_count):
            factor = _PYRAMID_FACTOR**level
            width, height = np.maximum(1, size // factor).tolist()
            steps = (factor, factor * class_map.height / size[1])
            mpp = (slide.known_mpp or 0) * prediction.scale * factor
            file.write(
                _compress_tiles(class_map, width, height, steps),
                shape=(height, width),
                dtype=np.uint8,
                tile=(_MASK_TILE_SIZE, _MASK_TILE_SIZE),
                compression="zlib",
                photometric="palette",
                colormap=palette.T * 257,
                subfiletype=int(level > 0),
                resolution=(1e4 / mpp, 1e4 / mpp / slide.aspect) if mpp else None,
                resolutionunit="CENTIMETER" if mpp else None,
                description=None if level else json.dumps({CLASSES_KEY: list(prediction.classes)}),
                metadata=None,
            )


def _compress_tiles(
    class_map: ClassMap, width: int, height: int, steps: tuple[float, float]
) -> Iterator[bytes]:
    """Yield the tiles of a mask level, whose pixels are `steps` map pixels wide and high."""
    size, (step_x, step_y) = _MASK_TILE_SIZE, steps
    blank_tile = zlib.compress(bytes([UNANNOTATED]) * size**2)
    origins = list(product(range(0, height, size), range(0, width, size)))
    for top, left in track_progress(origins, "Writing the mask", transient=True):
        rows = _get_sample_indices(top * step_y, size, step_y, 1)
        tile = class_map.read_pixels(rows, _get_sample_indices(left * step_x, size, step_x, 1))
        yield blank_tile if tile.min() == UNANNOTATED else zlib.compress(tile.tobytes(), 2)


def write_overlay(prediction: SlidePrediction, path: Path) -> None:
    """Write a JPEG thumbnail of the slide with the predicted classes drawn on it."""
    image = draw_overlay(prediction.slide, prediction, prediction.classes, [])
    image.save(path, "JPEG", quality=90)
