"""Tile extraction, and the cache of extracted tiles.

The tile grid depends on the image alone, never on its labels. Tiles are cached in shards: one file
of encoded tiles per slide, or per patient for small images, with an index in its checksum file.
A campaign defers the images of large slides: the shard has only their index and labels, and
`deferred_tiles` extracts an image when it is needed.
"""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypedDict

import cv2
import imagecodecs
import numpy as np
from numpy.typing import NDArray

from pathal.common.atomic_io import write_atomically
from pathal.common.cache import get_cache_directory, read_verified_metadata, write_checksum_file
from pathal.common.errors import DatasetError
from pathal.common.hashing import hash_bytes, hash_values
from pathal.common.parallel import map_in_threads
from pathal.common.types import BoolArray, IndexArray, UInt8Array
from pathal.datasets.annotations import open_labels
from pathal.datasets.base import Catalog, Entry, Tiling
from pathal.datasets.label_map import GLASS, IGNORED, UNANNOTATED, LabelEncoder
from pathal.datasets.wsi.artifacts import erase_artifacts
from pathal.datasets.wsi.slide import (
    CorruptRegionError,
    Slide,
    hash_slides,
    identify_slides,
    is_large_slide,
    stat_slide_files,
)
from pathal.datasets.wsi.tissue_detection import (
    CLEAR,
    GRID_ELEMENTS_PER_TILE,
    INK,
    TISSUE,
    TissueMask,
    find_bare_glass,
    segment_tissue,
)

TILER_VERSION = 9  # increment it when the same input would give different tiles or index keys
MAX_CORRUPT_FRACTION = 0.05
MAX_GRID_TILES = 2_000_000
_PASSTHROUGH_SUFFIXES = (".png", ".jpg", ".jpeg")
_SMALL_IMAGE_BYTES = 250_000
_HASHED_TILE_COUNT = 3  # tiles of a deferred slide whose pixels are hashed, to find duplicates


@dataclass(frozen=True)
class Tile:
    """An extracted tile. The names of its scalar fields are keys of the cached index.

    Attributes:
        grid_row: The row in the slide's tile grid.
        grid_column: The column in the slide's tile grid.
        x: Left edge in level-0 pixels.
        y: Top edge in level-0 pixels.
        extent: Width in level-0 pixels.
        aspect: The slide's pixel aspect ratio; the tile is `extent / aspect` level-0 pixels high.
        width: The number of pixel columns that are not padding.
        height: The number of pixel rows that are not padding.
        mm2: Area in mm², or NaN if the slide's mpp is unknown.
        tissue: The fraction of the tile that is tissue.
        bare_glass: One bit for each grid element of `find_bare_glass`, as hexadecimal digits.
        pixel_hash: Equal for equal pixels, in whichever file format; empty if they were not read.
        encoded_image: The pixels as PNG or JPEG; empty if the image is deferred.
        encoded_labels: The label ID of each pixel, compressed with zlib.
        pixel_counts: The number of pixels with each label ID, of shape (256,).
    """

    grid_row: int
    grid_column: int
    x: float
    y: float
    extent: float
    aspect: float
    width: int
    height: int
    mm2: float
    tissue: float
    bare_glass: str
    pixel_hash: str
    encoded_image: bytes
    encoded_labels: bytes
    pixel_counts: NDArray[np.int64]


class ShardIndex(TypedDict):
    """The cached index of one image in a shard."""

    tiles: list[dict[str, Any]]  # one row per tile
    remarks: dict[str, int]  # warning -> number of occurrences


def detect_tissue(slide: Slide, tiling: Tiling) -> TissueMask:
    """Segment `slide` into tissue, glass and ink on the tile grid of `tiling`.

    Raises:
        DatasetError: If the grid exceeds `MAX_GRID_TILES`, or a required mpp is unknown.
    """
    extent = tiling.tile_size * slide.get_scale(tiling.mpp)
    if slide.bounds[2] * slide.bounds[3] * slide.aspect / extent**2 > MAX_GRID_TILES:
        raise DatasetError(
            f"{slide.path}: more than {MAX_GRID_TILES:,} tiles; increase tile_size or mpp"
        )
    return segment_tissue(slide, extent)


def compute_tissue_fractions(mask: TissueMask) -> NDArray[np.float64]:
    """Return the tissue fraction of each tile in `mask`, as an array of shape (rows, columns).

    For an image that is smaller than a tile, the fraction is relative to the image's area.
    """
    size = GRID_ELEMENTS_PER_TILE
    rows, columns = (length // size for length in mask.labels.shape)
    is_tissue = (mask.labels == TISSUE).reshape(rows, size, columns, size)
    element_count = math.prod(min(length, size) for length in mask.valid_size)
    return np.asarray(is_tissue.sum((1, 3)) / element_count)


def get_element_edges(tile_size: int) -> IndexArray:
    """Return the first pixel of each grid element along a tile's axis, followed by `tile_size`."""
    return -(-np.arange(GRID_ELEMENTS_PER_TILE + 1) * tile_size // GRID_ELEMENTS_PER_TILE)


def extract_tiles(
    entry: Entry,
    tiling: Tiling,
    encoder: LabelEncoder,
    warning_counts: Counter[str],
    defer_images: bool = False,
) -> Iterator[Tile]:
    """Yield the tiles of `entry` whose tissue fraction is at least `tiling.min_tissue`.

    Warnings about the label files and about skipped corrupt tiles are added to `warning_counts`.
    `defer_images` applies only to a pyramid, in which single tiles are cheap to read later.

    Raises:
        DatasetError: If the image or a label file is invalid, or too many tiles are corrupt.
    """
    size = tiling.tile_size
    with Slide(entry.image, entry.mpp) as slide, open_labels(entry, encoder, slide) as labels:
        warning_counts.update(labels.warning_counts)
        tissue_mask, scale = detect_tissue(slide, tiling), slide.get_scale(tiling.mpp)
        extent = size * scale
        mm2 = (extent * (slide.known_mpp or np.nan) / 1000) ** 2
        positions = np.argwhere(compute_tissue_fractions(tissue_mask) >= tiling.min_tissue)
        bare_glass = replace(
            tissue_mask, labels=find_bare_glass(tissue_mask, slide.known_mpp).view(np.uint8)
        )
        is_deferred = defer_images and len(slide.downsamples) > 1
        hash_stride = math.ceil(len(positions) / _HASHED_TILE_COUNT) if is_deferred else 1
        corrupt_count = 0
        for index, (row, column) in enumerate(positions.tolist()):
            pixel_hash, encoded_image = "", b""
            try:
                if index % hash_stride == 0:
                    pixel_hash, encoded_image = extract_tile_image(
                        slide, tissue_mask, tiling, row, column
                    )
            except CorruptRegionError as error:
                if is_deferred and not corrupt_count:
                    check_all_tiles(slide, tissue_mask, tiling)
                corrupt_count += 1
                check_corrupt_tile_count(slide, corrupt_count, len(positions), error)
                warning_counts["skipped corrupt tiles"] += 1
                continue
            x, y = _get_tile_origin(slide, extent, row, column)
            tissue_labels = tissue_mask.get_tile_labels(row, column)
            width, height = _get_valid_size(slide, x, y, size, scale)
            label_ids = labels.read_region(x, y, size, size, scale)
            _replace_labels(label_ids, tissue_labels == CLEAR, range(UNANNOTATED, 256), GLASS)
            if not tissue_mask.resembles_artifacts:  # the class of erased tissue cannot be learned
                _replace_labels(label_ids, tissue_labels == INK, range(1, IGNORED), IGNORED)
            label_ids[height:] = label_ids[:, width:] = IGNORED
            yield Tile(
                *(row, column, x, y, extent, slide.aspect, width, height, mm2),
                tissue=float(np.mean(tissue_labels == TISSUE)),
                bare_glass=np.packbits(bare_glass.get_tile_labels(row, column)).tobytes().hex(),
                pixel_hash=pixel_hash,
                encoded_image=b"" if is_deferred else encoded_image,
                encoded_labels=zlib.compress(label_ids.tobytes(), 1),
                pixel_counts=cv2.calcHist([label_ids], [0], None, [256], [0, 256])
                .ravel()
                .astype(np.int64),
            )


def extract_tile_image(
    slide: Slide, tissue_mask: TissueMask, tiling: Tiling, row: int, column: int
) -> tuple[str, bytes]:
    """Return the `pixel_hash` and the `encoded_image` of the tile at (`row`, `column`).

    Raises:
        CorruptRegionError: If the tile cannot be decoded.
    """
    size, scale = tiling.tile_size, slide.get_scale(tiling.mpp)
    x, y = _get_tile_origin(slide, size * scale, row, column)
    width, height = _get_valid_size(slide, x, y, size, scale)
    pixels = slide.read_region(x, y, size, size, scale)
    origin = row * size, column * size
    erased, is_artifact = erase_artifacts(pixels, tissue_mask, scale, origin, (height, width))
    encoded_image = _encode_tile_image(slide, erased, scale, is_modified=bool(is_artifact.any()))
    return hash_bytes(pixels.tobytes())[:20], encoded_image


def check_all_tiles(slide: Slide, tissue_mask: TissueMask, tiling: Tiling) -> None:
    """Read every tissue tile of `slide`, and raise DatasetError if too many are corrupt."""
    positions = np.argwhere(compute_tissue_fractions(tissue_mask) >= tiling.min_tissue).tolist()
    size, scale, corrupt_count = tiling.tile_size, slide.get_scale(tiling.mpp), 0
    for row, column in positions:
        try:
            slide.read_region(
                *_get_tile_origin(slide, size * scale, row, column), size, size, scale
            )
        except CorruptRegionError as error:
            corrupt_count += 1
            check_corrupt_tile_count(slide, corrupt_count, len(positions), error)


def check_corrupt_tile_count(
    slide: Slide, corrupt_count: int, tile_count: int, error: CorruptRegionError
) -> None:
    """Raise DatasetError if `corrupt_count` exceeds 1 and `MAX_CORRUPT_FRACTION` of the tiles."""
    if corrupt_count > max(1, MAX_CORRUPT_FRACTION * tile_count):
        raise DatasetError(
            f"{slide.path}: over {MAX_CORRUPT_FRACTION:.0%} of its tiles are corrupt "
            f"({error}); copy or export it again"
        ) from error


def load_or_build_shards(
    catalog: Catalog, classes: Sequence[str], defer_images: bool
) -> Iterator[tuple[Entry, Path, ShardIndex]]:
    """Yield each entry with its shard path and index, building missing or corrupt shards first.

    With `defer_images`, large slides are neither hashed in full nor read at the tiles' resolution.

    Raises:
        DatasetError: With one message for each shard that could not be built.
    """
    shards, deferred_hashes = _list_shards(catalog, classes, defer_images)
    metadata = {path: read_verified_metadata(path) for path, _ in shards}
    missing = [(path, group) for path, group in shards if not metadata[path]]
    results = map_in_threads(
        lambda shard: _write_shard(*shard, catalog, classes, deferred_hashes), missing, "Tiling"
    )
    if errors := [message for message in results if message]:
        raise DatasetError("\n".join(errors))
    for path, group in shards:
        indexes = (metadata[path] or read_verified_metadata(path))["indexes"]
        yield from ((entry, path, index) for entry, index in zip(group, indexes, strict=True))


def list_untiled_entries(catalog: Catalog, classes: Sequence[str]) -> list[Entry]:
    """Return the entries of `catalog` whose shard, with its images, is missing or corrupt."""
    shards, _ = _list_shards(catalog, classes, defer_images=False)
    return [entry for path, group in shards if not read_verified_metadata(path) for entry in group]


def _list_shards(
    catalog: Catalog, classes: Sequence[str], defer_images: bool
) -> tuple[list[tuple[Path, list[Entry]]], dict[Path, str]]:
    """Return the path and the entries of each shard, and the hash of each deferred image."""
    entries = catalog.entries
    label_paths = [file.path for entry in entries for file in entry.label_files]
    images = [entry.image for entry in entries]
    hashes = (identify_slides if defer_images else hash_slides)(images) | hash_slides(label_paths)
    large_images = set(filter(is_large_slide, images)) if defer_images else set()
    directory = get_cache_directory("tiles")
    groups: dict[tuple[str, str], list[Entry]] = defaultdict(list)
    for entry in entries:
        is_small = sum(stat.st_size for stat in stat_slide_files(entry.image)) < _SMALL_IMAGE_BYTES
        is_small &= entry.image not in large_images
        groups[entry.patient, "" if is_small else entry.slide].append(entry)

    def get_shard_path(group: list[Entry]) -> Path:
        inputs = [
            (
                hashes[entry.image],
                list_modification_times(entry) if entry.image in large_images else None,
                [(hashes[file.path], file.class_name) for file in entry.label_files],
                entry.negative,
                entry.mpp,
                entry.legend or catalog.legend,
            )
            for entry in group
        ]
        return directory / f"{hash_values(TILER_VERSION, catalog.tiling, classes, inputs)}.tiles"

    shards = [(get_shard_path(group), group) for group in groups.values()]
    return shards, {image: hashes[image] for image in large_images}


def list_modification_times(entry: Entry) -> list[int]:
    """Return the modification times, in nanoseconds, of the files of `entry.image`.

    A cache key needs these in addition to the hash from `identify_slides`.
    """
    return [stat.st_mtime_ns for stat in stat_slide_files(entry.image)]


def _write_shard(
    path: Path,
    entries: list[Entry],
    catalog: Catalog,
    classes: Sequence[str],
    deferred_hashes: Mapping[Path, str],
) -> str | None:
    """Write the tiles of `entries` to the shard at `path`; return None on success.

    A DatasetError is returned as its message, so that the other shards are still written.
    """
    counted_ids = [*range(len(classes)), GLASS, UNANNOTATED]
    indexes = []
    try:
        with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
            for entry in entries:
                warning_counts: Counter[str] = Counter()
                rows = []
                encoder = LabelEncoder(classes, entry.legend or catalog.legend)
                is_deferred = entry.image in deferred_hashes
                source = TILER_VERSION, deferred_hashes.get(entry.image), entry.mpp, catalog.tiling
                source_hash = hash_values(*source)
                for tile in extract_tiles(
                    entry, catalog.tiling, encoder, warning_counts, is_deferred
                ):
                    rows.append(_create_index_row(tile, file.tell(), counted_ids, source_hash))
                    file.write(tile.encoded_image + tile.encoded_labels)
                indexes.append(ShardIndex(tiles=rows, remarks=warning_counts))
    except DatasetError as error:
        return str(error)
    write_checksum_file(path, indexes=indexes)
    return None


def _create_index_row(
    tile: Tile, offset: int, counted_ids: list[int], source_hash: str
) -> dict[str, Any]:
    """Return the scalar fields of `tile`, with the length and hash of its image and its labels.

    The hash of a deferred image is derived from `source_hash`, which covers its slide and tiling.
    """
    row = dict(vars(tile))
    for prefix, field in (("image", "encoded_image"), ("label", "encoded_labels")):
        content = row.pop(field)
        row |= {f"{prefix}_bytes": len(content), f"{prefix}_hash": hash_bytes(content)[:20]}
    if not tile.encoded_image:
        row["image_hash"] = hash_values(source_hash, tile.grid_row, tile.grid_column)
    counts = row.pop("pixel_counts")[counted_ids].tolist()
    return row | {"offset": offset, "counts": counts}


def _get_tile_origin(slide: Slide, extent: float, row: int, column: int) -> tuple[float, float]:
    return slide.bounds[0] + column * extent, slide.bounds[1] + row * extent / slide.aspect


def _get_valid_size(slide: Slide, x: float, y: float, size: int, scale: float) -> tuple[int, int]:
    """Return the width and height of the tile at (`x`, `y`), excluding padding."""
    left, top, width, height = slide.bounds
    columns = round((left + width - x) / scale)
    rows = round((top + height - y) * slide.aspect / scale)
    return min(size, max(1, columns)), min(size, max(1, rows))


def _replace_labels(label_ids: UInt8Array, grid: BoolArray, old_ids: range, new_id: int) -> None:
    """Replace `old_ids` in `label_ids` by `new_id`, in the grid elements where `grid` is true."""
    if grid.any():
        lengths = np.diff(get_element_edges(len(label_ids)))
        is_selected = grid.repeat(lengths, 1).repeat(lengths, 0)
        np.putmask(
            label_ids,
            (label_ids >= old_ids.start) & (label_ids < old_ids.stop) & is_selected,
            new_id,
        )


def _encode_tile_image(slide: Slide, pixels: UInt8Array, scale: float, is_modified: bool) -> bytes:
    """Encode `pixels` as JPEG, or without further loss if `slide` is exactly one tile."""
    is_single_tile = slide.size == pixels.shape[:2] and scale == slide.aspect == 1
    if is_single_tile and not is_modified and slide.path.suffix.lower() in _PASSTHROUGH_SUFFIXES:
        return slide.path.read_bytes()
    if is_single_tile:
        return bytes(imagecodecs.png_encode(pixels, level=1))
    return bytes(imagecodecs.jpeg8_encode(pixels, level=95, subsampling="444"))
