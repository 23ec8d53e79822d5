"""Segmentation of a slide into tissue, glass and pen ink, from the image alone.

Color and texture are measured on a grid with `GRID_ELEMENTS_PER_TILE` square elements along each
tile edge. The appearance of glass is estimated per slide, because scanners tint it, dim it and add
noise. Each element is then classified by its texture and by its transmittance relative to glass.
"""

import math
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np
from numpy.typing import NDArray

from pathal.common.types import BoolArray, UInt8Array
from pathal.datasets.wsi.image_ops import iter_windows, resize_image
from pathal.datasets.wsi.slide import Slide, iter_blocks

# CLEAR is certainly glass. AMBIGUOUS may be fat, a lumen or a scratch: neither glass nor tissue.
CLEAR, TISSUE, INK, AMBIGUOUS = 0, 1, 2, 3
GRID_ELEMENTS_PER_TILE = 16
MAX_FILL_BRIGHTNESS = 12.0  # of black scanner fill, to which JPEG compression adds noise

_PIXELS_PER_ELEMENT = 4  # pixels read along each edge of a grid element
_MAX_SAMPLED_ELEMENTS = 1_000_000
_BLOCK_SIZE, _BLOCK_MARGIN = 1024, 64  # grid elements per block, and of context around it

_MIN_LINE_CONTRAST = 8  # gray levels below the surroundings
_MAX_LINE_WIDTH = 13  # pixels
_MAX_DUST_PIXELS, _MAX_DUST_MICRONS = 5, 14.0  # diameters; the larger applies

_UNSCANNED_BRIGHTNESS = 253  # scanners fill unscanned regions with pure white
_MAX_CAMERA_NOISE = 30  # roughness times element width, since averaging reduces noise
_MIN_GLASS_FRACTION = 0.02  # of the scanned elements

_MAX_INK_ROUGHNESS = 2  # in addition to the roughness of the glass
_MIN_STAIN_FRACTION = 0.15  # a color that covers this fraction of the textured area is a stain
_MIN_BLACK_INK_CONTRAST = 120  # gray levels by which a particle of black ink is darker
_INK_GROWTH_STEPS = 16  # grid elements by which a mark grows from its certain pixels
_MIN_TEXTURE_RADIUS = 4  # grid elements; the edges of a pen mark form a narrower textured band
_MAX_TEXTURED_INK_FRACTION = 0.5  # a mark's margin can cover a quarter of a narrow biopsy
_MIN_BRIGHTFIELD_BRIGHTNESS = 64  # of the darkest channel
_MIN_BRIGHTFIELD_FRACTION = 0.1  # of the elements that are not black

_DEFAULT_MPP = 0.5  # if the mpp is unknown; it affects only the sizes of gaps and dust
_FAT_CELL_RADIUS_MICRONS = 64
_MIN_BARE_GLASS_MM2 = 0.25  # a smaller clear region at the border may be a truncated lumen
_MIN_STAIN_CHROMA = 0.04  # difference in transmittance between two color channels


@dataclass(frozen=True)
class TissueMask:
    """A low-resolution label image from the origin of a slide's bounds to the end of the last tile.

    Attributes:
        labels: CLEAR, TISSUE, INK or AMBIGUOUS for each grid element, of shape (rows, columns).
        scale: Width of a grid element in level-0 pixels.
        valid_size: The number of columns and rows that lie inside the slide.
        glass_color: The RGB color of the slide's glass; white if it has none.
        resembles_artifacts: Whether the specimen itself looks like pen or black fill, as with a
            green stain or fluorescence. No pixel of such a slide may be erased.
    """

    labels: UInt8Array
    scale: float
    valid_size: tuple[int, int]
    glass_color: UInt8Array
    resembles_artifacts: bool

    def get_tile_labels(self, row: int, column: int) -> UInt8Array:
        """Return the labels of the grid elements of the tile at (`row`, `column`)."""
        size = GRID_ELEMENTS_PER_TILE
        return self.labels[row * size : (row + 1) * size, column * size : (column + 1) * size]


@dataclass(frozen=True)
class _GridFeatures:
    color: UInt8Array  # mean RGB
    roughness: UInt8Array  # maximum difference between a pixel and its local mean
    line_contrast: UInt8Array  # maximum contrast of thin dark structures, excluding dust

    def __getitem__(self, index: slice | tuple[slice, slice]) -> Self:
        return type(self)(self.color[index], self.roughness[index], self.line_contrast[index])


@dataclass(frozen=True)
class _GlassProfile:
    color: NDArray[np.float32]
    roughness: float  # caused by camera noise

    def compute_transmittance(self, features: _GridFeatures) -> NDArray[np.float32]:
        """Return the RGB transmittance relative to glass, of shape (3, rows, columns)."""
        channels = np.ascontiguousarray(features.color.transpose(2, 0, 1))
        return np.minimum(channels / self.color[:, None, None], 1, dtype=np.float32)

    def detect_texture(self, features: _GridFeatures) -> BoolArray:
        """Return the mask of the elements that are clearly rougher than ink on glass."""
        return features.roughness > 2 * (_MAX_INK_ROUGHNESS + self.roughness)


def segment_tissue(slide: Slide, tile_extent: float) -> TissueMask:
    """Classify the grid elements of `slide`, for tiles of width `tile_extent` level-0 pixels."""
    scale = tile_extent / GRID_ELEMENTS_PER_TILE
    element_microns = scale * (slide.known_mpp or _DEFAULT_MPP)
    lengths = (slide.bounds[2], slide.bounds[3] * slide.aspect)
    columns, rows = (
        math.ceil(length / tile_extent - 1e-6) * GRID_ELEMENTS_PER_TILE for length in lengths
    )
    features = _extract_grid_features(slide, columns, rows, scale, element_microns)
    sampled_rows = np.s_[:: 1 + rows * columns // _MAX_SAMPLED_ELEMENTS]
    sample = features[sampled_rows]
    glass = _estimate_glass_profile(sample, scale)
    has_ink_like_stain = _has_ink_like_stain(sample, glass)
    gap_radius = int(np.clip(_FAT_CELL_RADIUS_MICRONS / element_microns, 3, 12))
    labels = np.empty((rows, columns), np.uint8)
    for x, y, width, height in iter_windows(columns, rows, _BLOCK_SIZE):
        top, left = max(0, y - _BLOCK_MARGIN), max(0, x - _BLOCK_MARGIN)
        block = features[top : y + height + _BLOCK_MARGIN, left : x + width + _BLOCK_MARGIN]
        ink = _detect_ink(block, glass, has_ink_like_stain)
        block_labels = _classify_elements(block, glass, ink, gap_radius)[y - top :, x - left :]
        labels[y : y + height, x : x + width] = block_labels[:height, :width]
    valid_columns, valid_rows = (math.ceil(length / scale) for length in lengths)
    is_fluorescence = _is_dark_field(features[:valid_rows, :valid_columns][sampled_rows])
    resembles_artifacts = is_fluorescence or _is_ink_textured(sample, glass, labels[sampled_rows])
    glass_color = glass.color.astype(np.uint8)
    return TissueMask(labels, scale, (valid_columns, valid_rows), glass_color, resembles_artifacts)


def find_bare_glass(mask: TissueMask, mpp: float | None) -> BoolArray:
    """Return which grid elements of `mask` are glass outside the tissue, at resolution `mpp`.

    They form large clear regions that reach the slide's border, which excludes lumina.
    """
    columns, rows = mask.valid_size
    labels = mask.labels[:rows, :columns]
    is_open = (labels == CLEAR) | (labels == INK)  # a pen stroke can encircle the tissue
    _, region_ids = cv2.connectedComponents(is_open.view(np.uint8), connectivity=4)
    regions = np.asarray(region_ids, np.intp)
    element_mm2 = (mask.scale * (mpp or _DEFAULT_MPP) / 1000) ** 2
    is_large = np.bincount(regions.ravel()) * element_mm2 >= _MIN_BARE_GLASS_MM2
    border_ids = np.union1d(regions[[0, -1]], regions[:, [0, -1]])
    is_bare = np.zeros(mask.labels.shape, bool)
    is_bare[:rows, :columns] = np.isin(regions, border_ids[is_large[border_ids]]) & (
        labels == CLEAR
    )
    return is_bare


def dilate_mask(mask: BoolArray, radius: int) -> BoolArray:
    """Dilate `mask` with a disk of `radius`, ignoring pixels beyond the image border."""
    y, x = np.ogrid[-radius : radius + 1, -radius : radius + 1]
    disk = np.hypot(y, x) <= radius + 0.5
    return np.asarray(cv2.dilate(mask.view(np.uint8), disk.view(np.uint8))).view(bool)


def erode_mask(mask: BoolArray, radius: int) -> BoolArray:
    """Erode `mask` with a disk of `radius`, ignoring pixels beyond the image border."""
    return ~dilate_mask(~mask, radius)


def open_mask(mask: BoolArray, radius: int) -> BoolArray:
    """Apply morphological opening: remove the parts of `mask` narrower than a disk of `radius`."""
    return dilate_mask(erode_mask(mask, radius), radius)


def close_mask(mask: BoolArray, radius: int) -> BoolArray:
    """Apply morphological closing with a disk of `radius`, leaving gaps at the image border."""
    padded = np.pad(mask, radius)
    return erode_mask(dilate_mask(padded, radius), radius)[radius:-radius, radius:-radius]


def _extract_grid_features(
    slide: Slide, columns: int, rows: int, scale: float, element_microns: float
) -> _GridFeatures:
    """Compute the color, roughness and line contrast of each grid element of `slide`.

    An element is `scale` level-0 pixels, or `element_microns` µm, wide.
    """
    features = _GridFeatures(
        np.empty((rows, columns, 3), np.uint8),
        np.empty((rows, columns), np.uint8),
        np.empty((rows, columns), np.uint8),
    )
    size = _PIXELS_PER_ELEMENT
    max_dust_size = max(_MAX_DUST_PIXELS, _MAX_DUST_MICRONS * size / element_microns)
    tile_size = GRID_ELEMENTS_PER_TILE * size
    for x, y, pixels in iter_blocks(slide, columns * size, rows * size, scale / size, tile_size):
        block_rows, block_columns = pixels.shape[0] // size, pixels.shape[1] // size
        block = features[y // size :, x // size :][:block_rows, :block_columns]
        gray = np.asarray(cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY), np.uint8)
        block.color[:] = resize_image(pixels, block_columns, block_rows)
        block.roughness[:] = _apply_max_pool(np.asarray(cv2.absdiff(gray, cv2.blur(gray, (3, 3)))))
        block.line_contrast[:] = _apply_max_pool(_compute_line_contrast(gray, max_dust_size))
    return features


def _apply_max_pool(values: UInt8Array) -> UInt8Array:
    """Return the maximum of `values` within each grid element."""
    size = _PIXELS_PER_ELEMENT
    maxima = cv2.dilate(values, np.ones((size, size), np.uint8), anchor=(0, 0))
    return np.asarray(maxima[::size, ::size])


def _compute_line_contrast(gray: UInt8Array, max_dust_size: float) -> UInt8Array:
    """Return the black-hat response of connected components longer than `max_dust_size` pixels.

    Membranes, fibers and nuclei respond; shading and the border of the scanned area do not.
    """
    kernel = np.ones((_MAX_LINE_WIDTH, _MAX_LINE_WIDTH), np.uint8)
    contrast = cv2.morphologyEx(gray, cv2.MORPH_BLACKHAT, kernel)
    is_visible = (contrast >= _MIN_LINE_CONTRAST).view(np.uint8)
    _, component_ids, stats, _ = cv2.connectedComponentsWithStats(is_visible)
    is_long = stats[:, [cv2.CC_STAT_WIDTH, cv2.CC_STAT_HEIGHT]].max(1) > max_dust_size
    is_long[0] = False  # component 0 is the background
    return np.asarray(contrast * is_long.take(np.asarray(component_ids, np.int32)))


def _estimate_glass_profile(features: _GridFeatures, scale: float) -> _GlassProfile:
    """Estimate the color and roughness of glass from the brightest uniform, pale `features`.

    If there are too few such elements, the glass is assumed to be white.

    `scale` is the width of a grid element in level-0 pixels.
    """
    kernel = np.ones((1, 5), np.uint8)
    gradient = cv2.morphologyEx(np.ascontiguousarray(features.color), cv2.MORPH_GRADIENT, kernel)
    max_channel, min_channel = features.color.max(2), features.color.min(2)
    is_scanned = min_channel < _UNSCANNED_BRIGHTNESS
    is_pale = (max_channel > 120) & (min_channel > 0.72 * max_channel)
    # Faded tissue is also pale and uniform, but it is colored and rougher than camera noise.
    is_smooth = features.roughness <= 1 + _MAX_CAMERA_NOISE / scale
    is_achromatic = max_channel - min_channel <= 3
    is_candidate = is_scanned & is_pale & (is_smooth | is_achromatic) & (gradient.max(2) <= 4)
    if is_candidate.sum() <= _MIN_GLASS_FRACTION * is_scanned.sum():
        return _GlassProfile(np.full(3, 255, np.float32), roughness=0)
    is_glass = is_candidate & (min_channel >= np.quantile(min_channel[is_candidate], 0.95) - 6)
    color = np.median(features.color[is_glass], 0).astype(np.float32)
    return _GlassProfile(color, float(np.median(features.roughness[is_glass])))


def _has_ink_like_stain(features: _GridFeatures, glass: _GlassProfile) -> bool:
    """Return whether the tissue in `features` is blue or gray, as in immunohistochemistry."""
    is_textured = glass.detect_texture(features)
    is_ink_like = is_textured & _is_blue_or_gray(glass.compute_transmittance(features))
    return bool(is_ink_like.sum() > _MIN_STAIN_FRACTION * is_textured.sum())


def _is_ink_textured(features: _GridFeatures, glass: _GlassProfile, labels: UInt8Array) -> bool:
    """Return whether INK in `labels` exceeds `_MAX_TEXTURED_INK_FRACTION` of the textured area.

    This indicates a stain that resembles ink.
    """
    is_textured = open_mask(glass.detect_texture(features), _MIN_TEXTURE_RADIUS)
    ink_count = np.count_nonzero(is_textured & (labels == INK))
    return bool(ink_count > _MAX_TEXTURED_INK_FRACTION * is_textured.sum())


def _is_dark_field(features: _GridFeatures) -> bool:
    """Return whether `features` show a dark-field image, as in fluorescence.

    This is the case if fewer than `_MIN_BRIGHTFIELD_FRACTION` of the non-black elements are bright
    in all three channels.
    """
    is_lit = features.color.max(2) > MAX_FILL_BRIGHTNESS
    is_bright = features.color.min(2) >= _MIN_BRIGHTFIELD_BRIGHTNESS
    return bool(is_bright.sum() < _MIN_BRIGHTFIELD_FRACTION * is_lit.sum())


def _detect_ink(
    features: _GridFeatures, glass: _GlassProfile, has_ink_like_stain: bool
) -> BoolArray:
    """Return the mask of pen marks in `features`, detected by color and low roughness.

    Roughness distinguishes ink from blood and blue counterstain.
    """
    transmittance = glass.compute_transmittance(features)
    red, green, blue = transmittance
    is_smooth = features.roughness <= _MAX_INK_ROUGHNESS + glass.roughness
    is_blue_or_gray = _is_blue_or_gray(transmittance)
    is_red = (red > 0.75) & (red > np.maximum(green, blue) + 0.35) & (blue < green + 0.2)
    is_green = (green > red + 0.1) & (green > blue)
    is_achromatic = np.ptp(transmittance, 0) < 0.05 * (1 - transmittance.max(0))
    is_black = is_achromatic & (transmittance.max(0) < 0.15)
    ink = open_mask(is_smooth & (is_blue_or_gray | is_red), 2) | open_mask(is_green | is_black, 1)
    if not has_ink_like_stain:
        # Color alone then identifies ink, including translucent marks over textured tissue.
        is_deep_blue = (blue > 2.2 * red) & (green > 1.2 * red)
        ink |= open_mask(is_blue_or_gray & (is_smooth | is_deep_blue), 1)
        for _ in range(_INK_GROWTH_STEPS):
            ink |= dilate_mask(ink, 1) & is_blue_or_gray
        ink |= is_achromatic & (features.line_contrast > _MIN_BLACK_INK_CONTRAST)
    blurred_edge = dilate_mask(ink, 3) & (features.line_contrast == 0)
    return np.asarray(dilate_mask(ink, 1) | blurred_edge)


def _is_blue_or_gray(transmittance: NDArray[np.float32]) -> BoolArray:
    red, green, _ = transmittance
    max_channel = transmittance.max(0)
    is_blue = (green > red) & (max_channel > red + 0.1)
    is_gray = (max_channel < 0.6) & (np.ptp(transmittance, 0) < 0.02 + 0.1 * max_channel)
    return np.asarray(is_blue | is_gray)


def _classify_elements(
    features: _GridFeatures, glass: _GlassProfile, ink: BoolArray, gap_radius: int
) -> UInt8Array:
    """Label each grid element, treating holes of up to `gap_radius` elements as fat cells."""
    transmittance = glass.compute_transmittance(features)
    is_stained = transmittance.max(0) - transmittance.min(0) > _MIN_STAIN_CHROMA
    is_textured = features.line_contrast > 4 * glass.roughness
    foreground = (is_textured | open_mask(is_stained, 1)) & ~ink
    # Fat is white except for thin membranes, so the gaps between membranes are also tissue.
    dense_tissue = open_mask(foreground & (transmittance.min(0) < 0.85), 2)
    membranes = foreground & ~dilate_mask(dense_tissue | ink, 2)
    fat = open_mask(close_mask(membranes, gap_radius), 2)
    # An isolated gray line is usually a scratch or the edge of the coverslip.
    closed_foreground = close_mask(foreground, 2)
    tissue = open_mask(closed_foreground, 2) | close_mask(foreground & is_stained, 2) | fat
    ambiguous = close_mask(closed_foreground | fat, gap_radius) | dilate_mask(fat, gap_radius)
    labels = np.full(tissue.shape, CLEAR, np.uint8)
    labels[ambiguous] = AMBIGUOUS
    labels[tissue] = TISSUE
    labels[ink] = INK
    return labels
