"""Extracts and caches single tile images of large slides, when a campaign first needs them."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pathal.common.cache import get_cache_directory, read_checksummed_bytes, write_checksummed_bytes
from pathal.common.parallel import map_in_threads
from pathal.datasets.base import Entry, Tiling
from pathal.datasets.tiling import check_all_tiles, detect_tissue, extract_tile_image
from pathal.datasets.wsi.slide import CorruptRegionError, Slide


@dataclass(frozen=True, slots=True)
class DeferredTile:
    """The position of a tile whose image is not in its shard."""

    entry: Entry
    tiling: Tiling
    row: int
    column: int
    key: str  # determines the pixels

    @property
    def cache_path(self) -> Path:
        """The path of the cached JPEG image, whose content is empty if the tile is corrupt."""
        return get_cache_directory("tiles") / f"{self.key}.tile"

    def read_encoded_image(self) -> bytes:
        """Return the JPEG bytes, extracting them on a cache miss; b"" if the tile is corrupt."""
        while (content := read_checksummed_bytes(self.cache_path)) is None:
            _extract_slide_tiles([self])
        return content


def extract_deferred_tiles(tiles: Iterable[DeferredTile]) -> set[str]:
    """Cache the images of `tiles`, opening each slide once. Return the keys of corrupt tiles."""
    missing_tiles, corrupt_keys = defaultdict(list), set()
    for tile in tiles:
        content = read_checksummed_bytes(tile.cache_path)
        if content is None:
            missing_tiles[tile.entry.slide].append(tile)
        elif not content:
            corrupt_keys.add(tile.key)
    groups = list(missing_tiles.values())
    return corrupt_keys.union(*map_in_threads(_extract_slide_tiles, groups, "Extracting tiles"))


def _extract_slide_tiles(tiles: Sequence[DeferredTile]) -> set[str]:
    """Extract and cache `tiles`, which belong to one slide; return the keys of corrupt tiles."""
    entry, tiling = tiles[0].entry, tiles[0].tiling
    corrupt_keys: set[str] = set()
    with Slide(entry.image, entry.mpp) as slide:
        tissue_mask = detect_tissue(slide, tiling)
        for tile in tiles:
            content = b""
            with suppress(CorruptRegionError):
                _, content = extract_tile_image(slide, tissue_mask, tiling, tile.row, tile.column)
            if not content and not corrupt_keys:
                check_all_tiles(slide, tissue_mask, tiling)
            write_checksummed_bytes(tile.cache_path, content)
            if not content:
                corrupt_keys.add(tile.key)
    return corrupt_keys
