"""Label masks: images with one value or color per pixel, at any resolution relative to a slide."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import ExifTags

from pathal.common.errors import DatasetError
from pathal.common.types import IndexArray, UInt8Array
from pathal.datasets.annotations.mask_quantization import quantize_mask
from pathal.datasets.base import LabelFile
from pathal.datasets.label_map import (
    IGNORED,
    MAX_CLASSES,
    SKIPPED,
    UNANNOTATED,
    LabelEncoder,
    color_to_index,
    create_unknown_classes_error,
)
from pathal.datasets.wsi.image_ops import (
    UPRIGHT,
    iter_windows,
    to_display_orientation,
    to_stored_orientation,
)
from pathal.datasets.wsi.pillow_backend import open_image
from pathal.datasets.wsi.slide import Slide
from pathal.datasets.wsi.tiff_backend import TiledPage, list_tiled_pages

MASK_SUFFIXES = frozenset({".png", ".tif", ".tiff", ".bmp", ".gif", ".jpg", ".jpeg"})
# A mask that pathal wrote stores the class name of each value as a JSON list: in a PNG text chunk
# with this key, or under this key in a TIFF's JSON description.
CLASSES_KEY = "pathal classes"
BLOCK_SIZE = 2048

_MIN_TRANSPOSING_ORIENTATION = 5  # EXIF orientations 5 to 8 swap width and height
_JPEG_MESSAGE = "JPEG compression corrupts labels; export the mask as PNG or lossless TIFF"


class MaskFile:
    """The raw values of a mask file. A tiled TIFF is read on demand; other files are decoded.

    Args:
        path: The mask file.
        exit_stack: Closes the file.
        use_colors: Whether to read a palette image as colors instead of indices, and gray RGB as
            colors instead of values.

    Attributes:
        class_names: The class name of each value if the file has `CLASSES_KEY`, otherwise empty.

    Raises:
        ValueError: If the file is JPEG-compressed, floating-point or a stack of masks.
    """

    def __init__(self, path: Path, exit_stack: ExitStack, use_colors: bool = False) -> None:
        self.path, self._use_colors = path, use_colors
        self.class_names: list[str] = []
        self._page: TiledPage | None = None
        if path.suffix.lower() in (".tif", ".tiff"):
            self._open_tiff(exit_stack.enter_context(tifffile.TiffFile(path)))
        if self._page is None:
            self._values = self._decode_image()

    @property
    def size(self) -> tuple[int, int]:
        """Width and height in pixels."""
        return self._page.size if self._page else (self._values.shape[1], self._values.shape[0])

    @property
    def is_tiled(self) -> bool:
        """Whether the file is a tiled TIFF."""
        return self._page is not None

    def read_region(self, x: int, y: int, width: int, height: int) -> NDArray[Any]:
        """Return raw values of shape (height, width, channels), with transparent pixels as 0."""
        if self._page is None:
            return self._values[y : y + height, x : x + width]
        with DatasetError.wrap_file_errors(self.path, RuntimeError):
            values = self._page.read_region(x, y, width, height)
        # One region cannot distinguish opaque black from the value 0, so alpha only masks pixels.
        return values[..., :-1] * (values[..., -1:] > 0) if _has_alpha(values) else values

    def iter_blocks(self) -> Iterator[NDArray[Any]]:
        """Yield the raw values of the whole mask, in blocks of at most `BLOCK_SIZE` per axis."""
        for window in iter_windows(*self.size, BLOCK_SIZE):
            yield self.read_region(*window)

    def pack_channels(self, values: NDArray[Any]) -> tuple[NDArray[Any], bool]:
        """Return `values` as one integer per pixel, and whether those are 0xRRGGBB colors."""
        rgb = values[..., :3]
        if rgb.shape[2] == 3 and (self._use_colors or (rgb != rgb[..., :1]).any()):
            return rgb @ np.array([1 << 16, 1 << 8, 1]), True
        return values[..., 0], False

    def find_unique_values(self) -> set[tuple[int, bool]]:
        """Return each (value, is_color) pair that occurs in the mask."""
        return {
            (int(value), is_color)
            for values, is_color in map(self.pack_channels, self.iter_blocks())
            for value in np.unique_values(values)
        }

    def quantize(self) -> bool:
        """Quantize blurred edge pixels to the adjacent classes; return whether the mask changed."""
        quantized = None if self._page else quantize_mask(self._values)
        if quantized is not None:
            self._values = quantized
        return quantized is not None

    def undo_orientation(self, orientation: int) -> None:
        """Convert the mask from the EXIF display `orientation` to the stored pixel order."""
        if self._page:
            raise ValueError("the image has an EXIF rotation; save its mask as PNG")
        self._values = to_stored_orientation(self._values, orientation)

    def _open_tiff(self, file: tifffile.TiffFile) -> None:
        first_page = file.pages.first
        if first_page.compression == tifffile.COMPRESSION.JPEG:
            raise ValueError(_JPEG_MESSAGE)
        if len(file.pages) > 1 and file.pages[1].shape == first_page.shape:
            raise ValueError("a stack of several masks; save each class as IMAGE_CLASS.png")
        with suppress(ValueError, KeyError, TypeError):  # the description is from another tool
            self.class_names = json.loads(first_page.description)[CLASSES_KEY]
        if first_page.is_tiled and (pages := list_tiled_pages(file)):
            self._page = TiledPage(pages[0], fill_value=0)

    def _decode_image(self) -> NDArray[Any]:
        with open_image(self.path) as image:
            if image.format == "JPEG":
                raise ValueError(_JPEG_MESSAGE)
            if image.mode == "F":
                raise ValueError("floating-point values; save the mask as integers")
            if CLASSES_KEY in image.info:
                self.class_names = json.loads(image.info[CLASSES_KEY])
            expand_palette = image.mode == "P" and self._use_colors and not self.class_names
            values = np.atleast_3d(np.asarray(image.convert("RGBA") if expand_palette else image))
            orientation = image.getexif().get(ExifTags.Base.Orientation, UPRIGHT)
        values = to_display_orientation(values, orientation)
        if values.dtype == bool:
            return values.astype(np.uint8)
        return _remove_alpha(values) if _has_alpha(values) else values


class MaskLabels:
    """A mask file, aligned with a slide and read as label IDs.

    Attributes:
        is_binary: Whether the mask marks the single class `LabelFile.class_name`. Its zero pixels
            then read as SKIPPED.
        warning_counts: The number of occurrences of each warning about the file.

    Raises:
        ValueError: If the mask names an unknown class, or its size does not match the slide.
    """

    def __init__(
        self, label_file: LabelFile, encoder: LabelEncoder, slide: Slide, exit_stack: ExitStack
    ) -> None:
        self.warning_counts: Counter[str] = Counter()
        self.is_binary = bool(label_file.class_name)
        use_colors = encoder.has_colors and not self.is_binary
        self._file = file = MaskFile(label_file.path, exit_stack, use_colors)
        self._encoder, self._aspect = encoder, slide.aspect
        names = [label_file.class_name] if self.is_binary else file.class_names
        if unknown := [name for name in names if encoder.encode_name(name) is None]:
            raise create_unknown_classes_error(unknown)
        self._named_label_ids = np.array([*map(encoder.encode_name, names), UNANNOTATED], np.uint8)
        if self._has_unexpected_values() and file.quantize():
            self.warning_counts["masks whose blurred edges were sharpened"] += 1
        if _is_in_display_orientation(file, slide):
            file.undo_orientation(slide.orientation)
            self.warning_counts["masks turned to follow the image's EXIF rotation"] += 1
        left, top, *covered_size = _find_covered_bounds(file, slide)
        self._origin = (left, top)
        self._downsamples = np.divide(covered_size, file.size)  # along x and y

    def read_region(self, x: float, y: float, width: int, height: int, scale: float) -> UInt8Array:
        """Return label IDs of shape (height, width); the arguments match `Slide.read_region`.

        Pixel centers are sampled by nearest neighbor. Pixels outside the mask are IGNORED.
        """
        centers_x = x + (np.arange(width) + 0.5) * scale
        centers_y = y + (np.arange(height) + 0.5) * scale / self._aspect
        output_columns, mask_columns = self._to_mask_indices(centers_x, axis=0)
        output_rows, mask_rows = self._to_mask_indices(centers_y, axis=1)
        label_ids = np.full((height, width), IGNORED, np.uint8)
        step = max(1, int(BLOCK_SIZE * self._downsamples[0] / scale))
        for left, top, _, _ in iter_windows(len(mask_columns), len(mask_rows), step):
            rows, columns = mask_rows[top : top + step], mask_columns[left : left + step]
            values = self._file.read_region(
                columns[0], rows[0], columns[-1] - columns[0] + 1, rows[-1] - rows[0] + 1
            )
            samples = values.take(rows - rows[0], 0).take(columns - columns[0], 1)
            output = label_ids[output_rows[top] :, output_columns[left] :]
            output[: len(rows), : len(columns)] = self._encode_values(samples)
        return label_ids

    def compute_areas(self) -> dict[int, float]:
        """Return the area of each label ID in level-0 pixels."""
        counts = np.zeros(256)
        for values in self._file.iter_blocks():
            counts += np.bincount(self._encode_values(values).ravel(), minlength=256)
        areas = counts * self._downsamples.prod()
        return {int(label_id): areas[label_id] for label_id in np.flatnonzero(counts)}

    def _to_mask_indices(self, positions: NDArray[Any], axis: int) -> tuple[IndexArray, IndexArray]:
        """Return the indices of the level-0 `positions` inside the mask, and their mask pixels."""
        pixels = np.floor((positions - self._origin[axis]) / self._downsamples[axis]).astype(int)
        valid_indices = np.flatnonzero((pixels >= 0) & (pixels < self._file.size[axis]))
        return valid_indices, pixels[valid_indices]

    def _has_unexpected_values(self) -> bool:
        """Return whether the mask has unexpected values, which may indicate blurred edges.

        These are values that [classes] does not list or, in a binary mask, more than two distinct
        values. The result is False for tiled masks and masks with embedded class names.
        """
        if self._file.is_tiled or self._file.class_names:
            return False
        values = self._file.find_unique_values()
        if self.is_binary:
            return len(values) > 2
        return any(self._encoder.encode_value(*value) is None for value in values)

    def _encode_values(self, values: NDArray[Any]) -> UInt8Array:
        if self.is_binary:
            return np.where(values.any(2), self._named_label_ids[0], np.uint8(SKIPPED))
        if self._file.class_names:
            return np.asarray(self._named_label_ids.take(values[..., 0], mode="clip"))
        with DatasetError.wrap_file_errors(self._file.path):
            return self._encoder.encode_mask(*self._file.pack_channels(values))


def list_mask_values(path: Path) -> set[str | int]:
    """Return the values, colors or class names in the mask at `path`, in [classes] notation."""
    with ExitStack() as exit_stack, DatasetError.wrap_file_errors(path):
        file = MaskFile(path, exit_stack)
        file.quantize()
        values = file.find_unique_values()
    if file.class_names:
        return {file.class_names[value] for value, _ in values if value < len(file.class_names)}
    return {_format_color(value) if is_color else value for value, is_color in values}


def _format_color(color: int) -> str | int:
    """Return the index that a gray or dark pure red `color` encodes, otherwise "#rrggbb"."""
    index = color_to_index(color)
    is_gray = index == color & 0xFF
    return index if index is not None and (is_gray or index < MAX_CLASSES) else f"#{color:06x}"


def _has_alpha(values: NDArray[Any]) -> bool:
    return values.shape[2] in (2, 4)


def _remove_alpha(values: NDArray[Any]) -> NDArray[Any]:
    """Return `values` without the alpha channel, with transparent pixels set to 0.

    If alpha varies and all visible pixels are black, the alpha channel is returned instead.
    """
    colors, alpha = values[..., :-1], values[..., -1:]
    if alpha.min() == alpha.max():
        is_blank = not alpha.any() and (colors == colors[0, 0]).all()
        return np.zeros_like(colors) if is_blank else colors
    if not (colors * (alpha > 0)).any():
        return alpha
    return np.asarray(colors * (alpha > alpha.max() // 2))


def _has_same_aspect_ratio(mask_size: tuple[int, int], image_size: tuple[int, ...]) -> bool:
    width, height = mask_size
    return abs(image_size[1] * width / image_size[0] - height) <= 1 + height / width


def _is_in_display_orientation(file: MaskFile, slide: Slide) -> bool:
    """Return whether the mask `file` is assumed to have the EXIF display orientation of `slide`.

    If the orientation swaps width and height, the aspect ratio of `file` must also match.
    """
    if slide.orientation >= _MIN_TRANSPOSING_ORIENTATION:
        return _has_same_aspect_ratio(file.size, slide.size[::-1])
    return slide.orientation != UPRIGHT


def _find_covered_bounds(file: MaskFile, slide: Slide) -> tuple[int, int, int, int]:
    """Return the level-0 (x, y, width, height) of the area of `slide` that `file` covers.

    This is either the scanned area or the whole slide.
    """
    candidates = list(dict.fromkeys([slide.bounds, (0, 0, *slide.size)]))
    matches = [bounds for bounds in candidates if bounds[2:] == file.size] or [
        bounds for bounds in candidates if _has_same_aspect_ratio(file.size, bounds[2:])
    ]
    sizes = " or ".join(f"{width} x {height}" for _, _, width, height in candidates)
    if not matches:
        raise ValueError(f"its size {file.size} is not in proportion to the image's {sizes}")
    if len(matches) > 1 and not file.class_names:
        raise ValueError(
            f"its size {file.size} fits both the scanned area and the whole slide ({sizes}); "
            "save it at the full size of the one that it covers"
        )
    return matches[0]
