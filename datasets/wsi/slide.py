"""One reader for whole-slide and non-pyramidal images. Coordinates are stored level-0 pixels."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Self

import numpy as np
import openslide
import tifffile

from pathal.common.cache import hash_files
from pathal.common.errors import DatasetError
from pathal.common.hashing import hash_bytes, hash_values
from pathal.common.parallel import track_progress
from pathal.common.types import UInt8Array
from pathal.datasets.wsi.backend import DECODE_ERRORS, SlideBackend
from pathal.datasets.wsi.color_profile import get_srgb_converter
from pathal.datasets.wsi.dicom import has_dicom_signature
from pathal.datasets.wsi.formats import (
    PLAIN_SUFFIXES,
    SCANNER_SUFFIXES,
    TIFF_SUFFIXES,
    describe_unsupported_format,
    has_tiff_signature,
    list_slide_files,
    split_scene,
)
from pathal.datasets.wsi.image_ops import iter_windows, resize_image
from pathal.datasets.wsi.ome import TiffImage, list_tiff_scenes
from pathal.datasets.wsi.openslide_backend import open_openslide_backend
from pathal.datasets.wsi.pillow_backend import open_pillow_backend
from pathal.datasets.wsi.tiff_backend import open_tiff_backend, read_pixel_size

IMAGE_SUFFIXES = SCANNER_SUFFIXES | TIFF_SUFFIXES | PLAIN_SUFFIXES
MAX_SLIDE_SIZE = 1_000_000  # level-0 pixels along either axis
PLAUSIBLE_MPP_RANGE = (0.05, 20.0)
MAX_UPSAMPLING = 2.5  # admits a 20x scan at the resolution of 40x, for any scanner

_MIN_LARGE_SLIDE_BYTES = 16_000_000
_HASHED_BLOCK_COUNT, _HASHED_BLOCK_BYTES = 32, 65_536  # per file of a large slide
_DOWNSAMPLE_TOLERANCE = 1.1
_ASPECT_TOLERANCE = 0.01  # scanners calibrate each axis separately, so the two differ slightly
_BLOCK_SIZE = 2048  # level pixels per read, along each axis
# This color is detected as tissue, so the tiler reads a corrupt tile and counts it if it fails.
_CORRUPT_REGION_COLOR = (200, 130, 190)


class CorruptRegionError(Exception):
    """A region of a slide cannot be decoded. Other regions may still be readable."""


class Slide:
    """An open image file, for use as a context manager.

    Args:
        path: The image file. One of several scenes is selected by its number, as in `a.tif#2`.
        mpp: Overrides the file's microns per pixel along both axes.
        apply_icc_profile: Whether to convert pixels from the file's ICC profile to sRGB.

    Attributes:
        size: Width and height of level 0.
        bounds: The scanned (x, y, width, height).
        downsamples: The downsampling factor of each level.
        mpp: Width of a level-0 pixel in µm, or None if unknown. It may be implausible.
        aspect: Height of a pixel divided by its width.
        orientation: The EXIF orientation, which is reported but never applied.
        focus_plane: The index of the plane that is read, if the image is a z-stack.

    Raises:
        DatasetError: If the file is unreadable or exceeds a size limit.
    """

    def __init__(
        self, path: Path, mpp: float | None = None, apply_icc_profile: bool = True
    ) -> None:
        with ExitStack() as exit_stack, DatasetError.wrap_file_errors(path, *DECODE_ERRORS):
            backend = _open_backend(*split_scene(path), exit_stack)
            self._converter = get_srgb_converter(backend.icc_profile if apply_icc_profile else None)
            self.size = backend.levels[0].size
            if max(self.size) > MAX_SLIDE_SIZE:
                raise ValueError(
                    f"its size {self.size} exceeds the limit of {MAX_SLIDE_SIZE:,} pixels per axis"
                )
            self._exit_stack = exit_stack.pop_all()
        self.path, self.orientation = path, backend.orientation
        self.focus_plane = backend.focus_plane
        self.bounds = backend.bounds or (0, 0, *self.size)
        self._levels = list(backend.levels)
        self.downsamples = tuple(level.downsample for level in self._levels)
        self.mpp, self.aspect = mpp, 1.0
        if not mpp and backend.pixel_size:
            self.mpp, mpp_y = backend.pixel_size
            is_square = math.isclose(self.mpp, mpp_y, rel_tol=_ASPECT_TOLERANCE)
            if not is_plausible_mpp(mpp_y):
                self.mpp = mpp_y
            elif is_plausible_mpp(self.mpp) and not is_square:
                self.aspect = mpp_y / self.mpp

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._exit_stack.close()
        self._levels.clear()  # releases the decoded pixels

    @property
    def known_mpp(self) -> float | None:
        """The value of `mpp` if it is within `PLAUSIBLE_MPP_RANGE`, otherwise None."""
        return self.mpp if self.mpp and is_plausible_mpp(self.mpp) else None

    def get_scale(self, mpp: float | None) -> float:
        """Return the width in level-0 pixels of one pixel at `mpp`, or 1 if `mpp` is None.

        Raises:
            DatasetError: If the slide's mpp is required but is missing or implausible.
        """
        if mpp is None:
            return 1.0
        if self.known_mpp is None:
            cause = f"claims {self.mpp:g} µm per pixel" if self.mpp else "does not state its scale"
            raise DatasetError(f"{self.path}: {cause}; set the correct mpp in the manifest")
        return mpp / self.known_mpp

    def select_level(self, scale: float) -> int:
        """Return the index of the coarsest level that resolves `scale` along both axes."""
        limit = scale * _DOWNSAMPLE_TOLERANCE / max(1, self.aspect)
        indices = (index for index, factor in enumerate(self.downsamples) if factor <= limit)
        return max(indices, default=0)

    def read_region(self, x: float, y: float, width: int, height: int, scale: float) -> UInt8Array:
        """Read a region, resampled so that its pixels are physically square.

        Args:
            x: Left edge in level-0 pixels.
            y: Top edge in level-0 pixels.
            width: Output width in pixels.
            height: Output height in pixels.
            scale: Width of an output pixel in level-0 pixels. Its height is `scale / aspect`.

        Returns:
            RGB array of shape (height, width, 3).

        Raises:
            CorruptRegionError: If the region cannot be decoded.
        """
        level = self._levels[self.select_level(scale)]
        box = (x, y, width * scale, height * scale / self.aspect)
        left, top, level_width, level_height = (round(value / level.downsample) for value in box)
        try:
            pixels = level.read_region(left, top, max(level_width, 1), max(level_height, 1))
        except DECODE_ERRORS as error:
            raise CorruptRegionError(str(error)) from error
        pixels = resize_image(pixels, width, height)
        return self._converter.convert_pixels(pixels) if self._converter else pixels


def is_plausible_mpp(mpp: float) -> bool:
    """Return whether `mpp` is within `PLAUSIBLE_MPP_RANGE`."""
    return PLAUSIBLE_MPP_RANGE[0] <= mpp <= PLAUSIBLE_MPP_RANGE[1]


def hash_slides(paths: Sequence[Path]) -> dict[Path, str]:
    """Return the content hash of each path, which covers all files of a multi-file slide."""
    scenes = {path: split_scene(path) for path in paths}
    hashes = hash_files([file for file, _ in scenes.values()], list_slide_files)
    return {
        path: hashes[file] if scene is None else hash_values(hashes[file], scene)
        for path, (file, scene) in scenes.items()
    }


def stat_slide_files(path: Path) -> list[os.stat_result]:
    """Return the `os.stat_result` of each file from which the slide at `path` is read."""
    with DatasetError.wrap_file_errors(path):
        return [file.stat() for file in list_slide_files(split_scene(path)[0])]


def is_large_slide(path: Path) -> bool:
    """Return whether the files of the slide at `path` total at least `_MIN_LARGE_SLIDE_BYTES`."""
    return sum(stat.st_size for stat in stat_slide_files(path)) >= _MIN_LARGE_SLIDE_BYTES


def identify_slides(paths: Sequence[Path]) -> dict[Path, str]:
    """Return `hash_slides(paths)`, but hash only the sizes and sampled blocks of large slides.

    This distinguishes scans, but can miss an edit that preserves the size. A cache key therefore
    needs the modification times too.
    """
    hashes = {}
    for path in filter(is_large_slide, paths):
        file, scene = split_scene(path)
        with DatasetError.wrap_file_errors(path):
            hashes[path] = hash_values([*map(_hash_file_blocks, list_slide_files(file))], scene)
    return hashes | hash_slides([path for path in paths if path not in hashes])


def compute_image_hashes(paths: Sequence[Path]) -> dict[Path, str]:
    """Return the `image_hash` column value that identifies each of `paths` in a table."""
    # The letter prevents a spreadsheet from converting the hash to a number.
    return {path: f"h{value[:12]}" for path, value in identify_slides(paths).items()}


def _hash_file_blocks(path: Path) -> str:
    size, blocks = path.stat().st_size, []
    last_offset = max(0, size - _HASHED_BLOCK_BYTES)
    with path.open("rb") as file:
        for index in range(_HASHED_BLOCK_COUNT):
            file.seek(index * last_offset // (_HASHED_BLOCK_COUNT - 1))
            blocks.append(file.read(_HASHED_BLOCK_BYTES))
    return hash_values(size, hash_bytes(b"".join(blocks)))


def iter_blocks(
    slide: Slide, width: int, height: int, scale: float, retry_size: int
) -> Iterator[tuple[int, int, UInt8Array]]:
    """Read a downsampled image of `slide` in blocks, so that memory use is bounded.

    Args:
        slide: The slide. The image starts at the origin of its bounds.
        width: Image width in output pixels.
        height: Image height in output pixels.
        scale: Width of an output pixel in level-0 pixels.
        retry_size: A block that fails to decode is read again in squares of this size, so that
            only the corrupt squares are lost. The block size is a multiple of it.

    Yields:
        The x and y offsets of each block in the image, and its RGB pixels.
    """
    left, top = slide.bounds[:2]

    def read_block(x: int, y: int, columns: int, rows: int, retry: bool) -> UInt8Array:
        try:
            return slide.read_region(
                left + x * scale, top + y * scale / slide.aspect, columns, rows, scale
            )
        except CorruptRegionError:
            block = np.full((rows, columns, 3), _CORRUPT_REGION_COLOR, np.uint8)
        if retry:
            for dx, dy, square_width, square_height in iter_windows(columns, rows, retry_size):
                square = read_block(x + dx, y + dy, square_width, square_height, retry=False)
                block[dy : dy + retry_size, dx : dx + retry_size] = square
        return block

    level_scale = max(1, scale / slide.downsamples[slide.select_level(scale)])
    block_size = max(1, int(_BLOCK_SIZE / level_scale / retry_size)) * retry_size
    windows = list(iter_windows(width, height, block_size))
    description = f"Reading {slide.path.name}"
    for x, y, columns, rows in track_progress(windows, description, transient=True):
        yield x, y, read_block(x, y, columns, rows, retry=block_size > retry_size)


def read_thumbnail(slide: Slide, width: int, height: int, scale: float) -> UInt8Array:
    """Read an RGB image from the origin of `slide.bounds`, downsampled by the factor `scale`."""
    thumbnail = np.empty((height, width, 3), np.uint8)
    for x, y, block in iter_blocks(slide, width, height, scale, retry_size=4):
        thumbnail[y : y + block.shape[0], x : x + block.shape[1]] = block
    return thumbnail


def _open_backend(path: Path, scene: int | None, exit_stack: ExitStack) -> SlideBackend:
    """Open `path` with the first backend that supports it: TIFF, OpenSlide, then Pillow."""
    if message := describe_unsupported_format(path):
        raise ValueError(message)
    path.open("rb").close()  # raises the OSError, which format detection would suppress
    vendor = openslide.OpenSlide.detect_format(path)
    image = None
    if has_tiff_signature(path) and vendor in (None, "generic-tiff"):
        image = _select_scene(exit_stack.enter_context(tifffile.TiffFile(path)), scene)
        if backend := open_tiff_backend(image):
            return backend
    elif not vendor and (path.suffix.lower() in SCANNER_SUFFIXES or has_dicom_signature(path)):
        raise ValueError(_describe_incomplete_slide(path))  # Pillow would read at most a preview
    if scene is not None:
        raise ValueError("a scene can be selected only in an RGB or grayscale OME-TIFF")
    backend = open_openslide_backend(path, exit_stack) if vendor else open_pillow_backend(path)
    if image is None:
        return backend
    return replace(backend, pixel_size=image.pixel_size or read_pixel_size(image.series.keyframe))


def _select_scene(file: tifffile.TiffFile, scene: int | None) -> TiffImage:
    scenes = list_tiff_scenes(file)
    if scene is None and len(scenes) == 1:
        return scenes[0]
    if scene is None or not 1 <= scene <= len(scenes):
        raise ValueError(
            f"each scene is a slide, and it has {len(scenes)}; name one in the manifest, from "
            f"{file.filename}#1 to {file.filename}#{len(scenes)}"
        )
    return scenes[scene - 1]


def _describe_incomplete_slide(path: Path) -> str:
    if path.suffix.lower() == ".mrxs":
        return (
            f"only a preview; the slide's directory {path.stem}/ with Slidedat.ini is missing. "
            "Copy it next to this file, whose suffix must be in lowercase"
        )
    return "not a whole slide that OpenSlide can read; copy or export it again"
