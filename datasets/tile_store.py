"""The tile store: indexed access to the pixels, labels and metadata of every tile of a dataset."""

import io
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pathal.common.cache import get_cache_directory, read_checksummed_json, write_checksummed_json
from pathal.common.errors import DatasetError, format_truncated_list
from pathal.common.hashing import hash_bytes, hash_values
from pathal.common.parallel import map_in_threads
from pathal.common.types import BoolArray, FloatArray, IndexArray, UInt8Array
from pathal.datasets.annotations import is_empty_label_file
from pathal.datasets.base import Catalog, Entry, Task, Tiling, UnannotatedPolicy
from pathal.datasets.deferred_tiles import DeferredTile, extract_deferred_tiles
from pathal.datasets.label_map import get_class_names
from pathal.datasets.tiling import list_modification_times, load_or_build_shards
from pathal.datasets.wsi.backend import DECODE_ERRORS
from pathal.datasets.wsi.image_ops import resize_image
from pathal.datasets.wsi.pillow_backend import decode_rgb, open_image
from pathal.datasets.wsi.slide import hash_slides
from pathal.datasets.wsi.tissue_detection import GRID_ELEMENTS_PER_TILE

NEGATIVE_SLIDE_HINT = (
    "For a slide that was reviewed and holds none of the classes, write `negative` in the "
    "manifest's annotation column."
)
_MAX_CODEC_NOISE = 2
_SPLIT_PRIORITY = ("external", "test", "validation", "pool", "")  # for retaining a duplicate


@dataclass(frozen=True)
class TileImages:
    """The images of all tiles, without labels, as passed to a learner.

    Attributes:
        size: Edge length of a tile in pixels.
        fingerprint: Hash of `size` and of every tile's content.
        hashes: For each tile, a hash of its content, which may order or seed a sample.
        valid_fractions: The fractions of each tile's height and width that are not padding, of
            shape (tiles, 2).
    """

    size: int
    fingerprint: str
    _byte_ranges: NDArray[Any]  # file, offset and length of each tile
    hashes: Sequence[str]
    valid_fractions: FloatArray
    _deferred_tiles: Sequence[DeferredTile | None]

    def __len__(self) -> int:
        return len(self._byte_ranges)

    def __getitem__(self, tile: int) -> UInt8Array:
        """Decode the tile with index `tile` to an RGB array of shape (size, size, 3).

        A deferred tile that is corrupt is white; `extract_tiles` identifies those.
        """
        file, offset, length = self._byte_ranges[tile]
        deferred = self._deferred_tiles[tile]
        with DatasetError.wrap_file_errors(Path(file)):
            content = (
                deferred.read_encoded_image() if deferred else _read_bytes(file, offset, length)
            )
            if deferred and not content:
                return np.full((self.size, self.size, 3), 255, np.uint8)
            pixels = decode_rgb(open_image(io.BytesIO(content)))
        return resize_image(pixels, self.size, self.size)

    def get_cache_keys(self, tiles: Iterable[int]) -> list[str]:
        """Return a cache key for each of `tiles`; equal keys imply equal pixels.

        The key of a deferred tile depends on modification times, so no result may depend on it.
        """
        pairs = ((self.hashes[tile], self._deferred_tiles[tile]) for tile in tiles)
        return [hash_values(key, deferred.key) if deferred else key for key, deferred in pairs]

    def select_tiles(self, tiles: IndexArray) -> TileImages:
        """Return the images of `tiles`, indexed from 0."""
        hashes = [self.hashes[tile] for tile in tiles]
        return TileImages(
            self.size,
            hash_values(self.size, hashes),
            self._byte_ranges[tiles],
            hashes,
            self.valid_fractions[tiles],
            [self._deferred_tiles[tile] for tile in tiles],
        )

    def extract_tiles(self, tiles: IndexArray) -> IndexArray:
        """Cache the deferred images among `tiles`, and return the `tiles` that are not corrupt."""
        deferred = {tile: item for tile in tiles.tolist() if (item := self._deferred_tiles[tile])}
        corrupt_keys = extract_deferred_tiles(deferred.values())
        corrupt_tiles = [tile for tile, item in deferred.items() if item.key in corrupt_keys]
        return tiles[~np.isin(tiles, corrupt_tiles)]


@dataclass(frozen=True)
class TileStore:
    """The tiles of a segmentation dataset, or the patches of a classification dataset.

    Attributes:
        task: The task of the dataset.
        classes: Class names, in index order.
        tile_size: Edge length of a tile in pixels.
        tiles: One row per tile, with the columns unit, patient, slide, split, cohort, annotated,
            mm2, the content hashes and the byte range. For segmentation it also has the scalar
            fields of `tiling.Tile`, and `deferred`, a `DeferredTile` or None.
        counts: For segmentation, the pixel counts of each class, of glass and of unannotated
            tissue, of shape (tiles, classes + 2). For patches, one-hot rows of shape
            (tiles, classes).
        warnings: Messages for the user about the dataset.
        from_manifest: The value of `Catalog.from_manifest`.
    """

    task: Task
    classes: tuple[str, ...]
    tile_size: int
    tiles: pd.DataFrame
    counts: NDArray[np.int64]
    warnings: tuple[str, ...]
    from_manifest: bool = False

    @cached_property
    def images(self) -> TileImages:
        """The images of all tiles, which are decoded on access."""
        byte_ranges = self.tiles[["file", "offset", "image_bytes"]].to_numpy(object)
        size, hashes = self.tile_size, self.tiles.image_hash.tolist()
        # Patches have no height and width columns, because they are never padded.
        valid_sizes = self.tiles.reindex(columns=["height", "width"], fill_value=size)
        valid_fractions = valid_sizes.to_numpy(float) / size
        deferred = self.tiles.deferred.tolist()
        fingerprint = hash_values(size, hashes)
        return TileImages(size, fingerprint, byte_ranges, hashes, valid_fractions, deferred)

    @cached_property
    def bare_glass(self) -> BoolArray:
        """The mask of glass outside the tissue, of shape (tile, row, column), computed from images.

        `tiling.get_element_edges` gives the pixels of each row and column. Patches have none.
        """
        bits = np.frombuffer(bytes.fromhex("".join(self.tiles.bare_glass)), np.uint8)
        size = GRID_ELEMENTS_PER_TILE
        return np.unpackbits(bits).view(bool).reshape(-1, size, size)

    @cached_property
    def label_fingerprint(self) -> str:
        """Hash of the class names and of every tile's labels."""
        tiles = self.tiles
        return hash_values(self.classes, tiles.label_hash.tolist(), tiles.annotated.tolist())

    @cached_property
    def fingerprint(self) -> str:
        """Hash of every tile's pixels, labels, unit, patient, split, cohort and area."""
        metadata = self.tiles[["unit", "patient", "split", "cohort", "mm2"]].to_dict("list")
        return hash_values(self.images.fingerprint, self.label_fingerprint, metadata)

    @cached_property
    def _label_byte_ranges(self) -> NDArray[Any]:
        return self.tiles[["file", "offset", "image_bytes", "label_bytes"]].to_numpy(object)

    def read_label_ids(self, tile: int) -> UInt8Array:
        """Return the class index, IGNORED, GLASS or UNANNOTATED of each pixel of `tile`."""
        file, offset, image_length, length = self._label_byte_ranges[tile]
        content = zlib.decompress(_read_bytes(file, offset + image_length, length))
        return np.frombuffer(content, np.uint8).reshape(self.tile_size, self.tile_size)


def build_store(
    catalog: Catalog, task: Task, keep_unannotated: bool = False, defer_images: bool = False
) -> TileStore:
    """Build the tile store of `catalog`, tiling the slides that are not yet cached.

    Args:
        catalog: The images and their labels.
        task: "segmentation" tiles each image; "openset" treats each image as one patch.
        keep_unannotated: Whether to include images that have no labels.
        defer_images: Whether the tile images of large slides are extracted only on first use.

    Raises:
        DatasetError: If a file is invalid, slide names repeat, there are no tiles, or a manifest
            lists the same image under several patients.
    """
    name_counts = Counter(entry.slide for entry in catalog.entries)
    if repeated := [name for name, count in name_counts.items() if count > 1]:
        raise DatasetError(
            f"two images share each of these slide names: {format_truncated_list(repeated)}"
        )
    if task == "openset":
        store = _build_patch_store(catalog, keep_unannotated)
    else:
        store = _build_slide_store(catalog, keep_unannotated, defer_images)
    return _drop_duplicate_slides(replace(store, from_manifest=catalog.from_manifest))


def is_reviewed(entry: Entry, policy: UnannotatedPolicy) -> bool:
    """Return whether `entry` counts as annotated even if none of its tiles contains a class."""
    if entry.negative:
        return True
    paths = (file.path for file in entry.label_files)
    return policy == "background" and not all(map(is_empty_label_file, paths))


def is_blank(pixels: UInt8Array) -> bool:
    """Return whether `pixels` has a single color. Equal blank images are not duplicates."""
    return bool(np.ptp(pixels, axis=(0, 1)).max() <= _MAX_CODEC_NOISE)


def format_duplicate_error(patient_by_slide: Mapping[str, str]) -> str:
    """Format the error message for identical slides that belong to different patients."""
    slides = format_truncated_list(
        f"{slide} (patient {patient})" for slide, patient in patient_by_slide.items()
    )
    return f"the same image is listed under several patients: {slides}. Remove all but one"


def find_duplicate_slides(
    tiles: pd.DataFrame, read_image: Callable[[int], UInt8Array]
) -> Iterator[dict[str, str]]:
    """Find identical slides of different patients, which would leak across a patient-level split.

    Args:
        tiles: The table `TileStore.tiles`.
        read_image: Returns the pixels of the tile with a given index.

    Yields:
        A mapping from slide to patient for each group of identical slides, held-out slides first.
    """
    # A deferred slide has only a few hashes, so slides of its tile count are compared by those.
    by_slide = tiles.groupby("slide").pixel_hash
    positions = [by_slide.transform("size"), by_slide.cumcount()]
    is_hashed = (tiles.pixel_hash != "").groupby(positions).transform("all")
    tiles = tiles.assign(pixel_hash=tiles.pixel_hash.where(is_hashed, "-"))
    is_repeated = tiles.pixel_hash.duplicated(keep=False)
    candidates = tiles[is_repeated.groupby(tiles.slide).transform("all")]
    slides = candidates.reset_index(names="tile").groupby("slide")
    first_tiles = slides[["tile", "patient", "split"]].first()
    for _, group in first_tiles.groupby(slides.pixel_hash.agg("".join)):
        if group.patient.nunique() > 1 and not is_blank(read_image(group.tile.iloc[0])):
            priorities = [_SPLIT_PRIORITY.index(split) for split in group.split]
            patients = group.patient.iloc[np.argsort(priorities, kind="stable")]
            yield {str(slide): patient for slide, patient in patients.items()}


def _build_slide_store(catalog: Catalog, keep_unannotated: bool, defer_images: bool) -> TileStore:
    classes = get_class_names(catalog.legend)
    rows: list[dict[str, Any]] = []
    warning_counts: Counter[str] = Counter()
    empty_slides, unannotated_slides, ambiguous_paths = [], [], []
    shards = load_or_build_shards(catalog, classes, defer_images)
    for entry, path, index in sorted(shards, key=lambda shard: shard[0].slide):
        warning_counts.update(index["remarks"])
        has_class = any(any(tile["counts"][: len(classes)]) for tile in index["tiles"])
        is_annotated = has_class or is_reviewed(entry, catalog.unannotated)
        if not index["tiles"]:
            empty_slides.append(entry.slide)
        elif not (is_annotated or keep_unannotated):
            unannotated_slides.append(entry.slide)
            if entry.label_files and catalog.unannotated == "background":
                ambiguous_paths.append(entry.label_files[0].path)
        else:
            metadata = {"unit": entry.patient, "patient": entry.patient, "slide": entry.slide}
            metadata |= {"split": entry.split, "cohort": entry.cohort, "file": str(path)}
            deferred_tiles = _list_deferred_tiles(entry, catalog.tiling, index["tiles"])
            rows += [
                tile | metadata | {"annotated": is_annotated, "deferred": deferred}
                for tile, deferred in zip(index["tiles"], deferred_tiles, strict=True)
            ]
    if ambiguous_paths:  # dropping a negative slide would hide the false positives on it
        raise DatasetError(
            f"{format_truncated_list(ambiguous_paths, 3)}: holds no annotation, so its slide may "
            f"be negative or not annotated yet. {NEGATIVE_SLIDE_HINT} To exclude the slide, "
            "remove its row."
        )
    warnings = [
        f"Label and image files: {warning}: {count}."
        for warning, count in sorted(warning_counts.items())
    ]
    warnings += [
        f"Left out, with no {missing} ({len(slides)}): {format_truncated_list(slides)}."
        for slides, missing in ((empty_slides, "tissue"), (unannotated_slides, "annotation"))
        if slides
    ]
    if not rows:
        raise DatasetError(" ".join(["No slide yields any tiles.", *warnings]))
    tiles = pd.DataFrame(rows)
    counts = np.array(tiles.pop("counts").tolist())
    size = catalog.tiling.tile_size
    return TileStore("segmentation", classes, size, tiles, counts, (*catalog.notes, *warnings))


def _list_deferred_tiles(
    entry: Entry, tiling: Tiling, rows: Sequence[Mapping[str, Any]]
) -> Sequence[DeferredTile | None]:
    if rows[0]["image_bytes"]:
        return [None] * len(rows)
    times = list_modification_times(entry)
    return [
        DeferredTile(
            entry,
            tiling,
            row["grid_row"],
            row["grid_column"],
            hash_values(row["image_hash"], times),
        )
        for row in rows
    ]


def _build_patch_store(catalog: Catalog, keep_unannotated: bool) -> TileStore:
    """Build a store that reads the patches of `catalog` from their source files, uncached."""
    entries = [entry for entry in catalog.entries if entry.label or keep_unannotated]
    if not entries:
        raise DatasetError("No patch has a class.")
    size = catalog.tiling.tile_size
    classes = tuple(sorted({entry.label for entry in entries} - {""}))
    hashes = hash_slides([entry.image for entry in entries])
    pixel_hashes = _hash_patch_pixels(hashes)
    tiles = pd.DataFrame(
        {
            "unit": entry.slide,
            "slide": entry.slide,
            "patient": entry.patient,
            "split": entry.split,
            "cohort": entry.cohort,
            "file": str(entry.image),
            "image_hash": hashes[entry.image],
            "pixel_hash": pixel_hashes[entry.image],
            "label_hash": entry.label,
        }
        for entry in entries
    )
    mm2 = (size * (catalog.tiling.mpp or np.nan) / 1000) ** 2
    tiles = tiles.assign(offset=0, image_bytes=-1, deferred=None, bare_glass="")
    tiles = tiles.assign(mm2=mm2, annotated=tiles.label_hash != "")
    counts = tiles.label_hash.to_numpy(str)[:, None] == np.array(classes, str)
    return TileStore("openset", classes, size, tiles, counts.astype(np.int64), catalog.notes)


def _hash_patch_pixels(file_hashes: dict[Path, str]) -> dict[Path, str]:
    """Return a hash of the decoded pixels of each path in `file_hashes`.

    If all paths have the same suffix, `file_hashes` is returned and nothing is decoded.
    """
    if len({path.suffix.lower() for path in file_hashes}) == 1:
        return file_hashes

    def hash_pixels(path: Path) -> str:
        with DatasetError.wrap_file_errors(path, *DECODE_ERRORS), open_image(path) as image:
            return hash_bytes(decode_rgb(image).tobytes())

    memo_path = get_cache_directory("digests") / hash_values("pixels", min(file_hashes))
    memo: dict[str, str] = read_checksummed_json(memo_path)
    if new_paths := {key: path for path, key in file_hashes.items() if key not in memo}:
        new_hashes = map_in_threads(hash_pixels, list(new_paths.values()), "Hashing patches")
        memo.update(zip(new_paths, new_hashes, strict=True))
        write_checksummed_json(memo_path, memo)
    return {path: memo[key] for path, key in file_hashes.items()}


def _drop_duplicate_slides(store: TileStore) -> TileStore:
    """Return `store` with only one slide of each group of duplicates.

    Raises DatasetError instead if there are duplicates and `store.from_manifest` is true.
    """
    groups = list(find_duplicate_slides(store.tiles, store.images.__getitem__))
    if not groups:
        return store
    if store.from_manifest:
        raise DatasetError("\n".join(map(format_duplicate_error, groups)))
    dropped = [slide for group in groups for slide in list(group)[1:]]
    keep_mask = ~store.tiles.slide.isin(dropped).to_numpy()
    warning = (
        f"Left out, as copies of another patient's image ({len(dropped)}): "
        f"{format_truncated_list(dropped)}."
    )
    tiles, counts = store.tiles[keep_mask].reset_index(drop=True), store.counts[keep_mask]
    return replace(store, tiles=tiles, counts=counts, warnings=(*store.warnings, warning))


def _read_bytes(path: str, offset: int, length: int) -> bytes:
    with Path(path).open("rb") as file:
        file.seek(offset)
        return file.read(length)
