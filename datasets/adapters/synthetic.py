"""Seeded H&E-like datasets for demos and tests. Results on them are not evidence."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import cv2
import numpy as np
import tifffile
from numpy.typing import NDArray
from PIL import Image
from pydantic import Field

from pathal.common.atomic_io import write_atomically
from pathal.common.cache import get_cache_directory, read_verified_metadata, write_checksum_file
from pathal.common.hashing import hash_values
from pathal.common.parallel import map_in_threads
from pathal.common.types import UInt8Array
from pathal.datasets.adapters.patches import PATCH_SPLIT_NOTE
from pathal.datasets.base import Catalog, Dataset, Entry, Task, Tiling
from pathal.datasets.wsi.image_ops import resize_image


@dataclass(frozen=True)
class StainProfile:
    """The stain intensities of a centre, and its scanner's blur and noise standard deviations."""

    haematoxylin: float = 1.0
    eosin: float = 1.0
    blur: float = 0.6
    noise: float = 2.0


_GENERATOR_VERSION = 1
_TILE_SIZE = 96
# Nuclear fraction, nuclear size (0 to 1), eosin intensity, fibre contrast, clear-space fraction.
_TEXTURES = {
    "tumor": (0.34, 0.9, 0.50, 0.05, 0.06),
    "stroma": (0.08, 0.3, 0.45, 0.45, 0.08),
    "mucosa": (0.24, 0.6, 0.38, 0.10, 0.24),
    "muscle": (0.06, 0.5, 0.72, 0.32, 0.03),
    "lymphocytes": (0.42, 0.1, 0.30, 0.10, 0.04),
    "necrosis": (0.14, 0.1, 0.62, 0.08, 0.14),
    "adipose": (0.02, 0.3, 0.35, 0.10, 0.70),
}
_PREVALENCES = (0.9, 0.9, 0.5, 0.4, 0.2, 0.12)  # probability that a slide has each of the first six
_STAIN_MATRIX = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11]], np.float32)  # (H and E, RGB)
_CENTRE_PROFILES = {
    "pale": StainProfile(haematoxylin=0.75, eosin=0.75),
    "dark": StainProfile(haematoxylin=1.3, eosin=1.2),
    "pink": StainProfile(haematoxylin=0.85, eosin=1.4),
    "soft": StainProfile(blur=2.0),
    "grainy": StainProfile(haematoxylin=1.1, noise=12),
}


class SyntheticDataset(Dataset):
    """Base class of datasets whose files are generated in the cache on first use.

    The default sizes keep the demo short. The default budgets double in each round, and span the
    part of the learning curve over which random selection improves.
    """

    synthetic = True

    seed: int = Field(0, ge=0)

    @property
    def folder(self) -> Path:
        options = self.model_dump(exclude={"root"})
        key = hash_values(_GENERATOR_VERSION, type(self).__name__, options)
        return get_cache_directory("synthetic") / key

    def _generate_missing_files(
        self, entries: list[Entry], write_entry: Callable[[Entry, np.random.Generator], None]
    ) -> None:
        """Call `write_entry`, with a fixed seed, for each entry with a missing or corrupt file."""

        def generate_entry(index: int) -> None:
            write_entry(entries[index], np.random.default_rng([self.seed, index]))
            for path in _list_entry_paths(entries[index]):
                write_checksum_file(path)

        missing_indices = [
            index
            for index, entry in enumerate(entries)
            if not all(map(read_verified_metadata, _list_entry_paths(entry)))
        ]
        list(map_in_threads(generate_entry, missing_indices, "Generating"))


def _list_entry_paths(entry: Entry) -> list[Path]:
    return [entry.image, *(file.path for file in entry.label_files)]


class SyntheticSlides(SyntheticDataset):
    """Built in: small pyramidal slides, partly annotated, with five external cohorts."""

    defaults: ClassVar[dict[str, Any]] = {
        "split": {"validation": 0.125, "test": 0.25},
        "budget": {"initial": 2, "step": [2, 4, 8], "rounds": 4},
    }

    patients: int = Field(64, ge=3, le=100_000)
    patients_per_centre: int = Field(2, ge=0, le=10_000)
    widest: int = Field(4, ge=3, le=64)  # upper bound of the random slide size, in tiles

    def catalog(self) -> Catalog:
        cohorts = {f"P{index:03}": "" for index in range(self.patients)}
        for centre in _CENTRE_PROFILES:
            cohorts |= {f"{centre}{index}": centre for index in range(self.patients_per_centre)}
        directory, entries = self.folder, []
        for name, cohort in cohorts.items():
            image, mask = directory / f"{name}.tif", directory / f"{name}.png"
            entries.append(Entry(name, name, image, mask, "external" if cohort else "", cohort))
        self._generate_missing_files(entries, self._write_slide)
        class_names = list(_TEXTURES)[: len(_PREVALENCES)]
        label_map = {name: [value] for value, name in enumerate(class_names, 1)}
        return Catalog(entries, label_map, Tiling(tile_size=_TILE_SIZE, mpp=1.0), "background")

    def _write_slide(self, entry: Entry, rng: np.random.Generator) -> None:
        """Write the partial mask (1 µm per pixel) and the slide (0.5 µm per pixel) of `entry`."""
        tile_counts = rng.integers(3, self.widest + 1) + rng.integers(2, size=2)
        shape = tuple((tile_counts * _TILE_SIZE).tolist())
        has_class = rng.random(len(_PREVALENCES)) < _PREVALENCES
        has_class[1] |= not has_class.any()
        class_scores = [
            generate_smooth_noise(rng, shape, 130, 130)
            + (rng.normal(prevalence, 0.3) if is_present else -99)
            for prevalence, is_present in zip(_PREVALENCES, has_class, strict=True)
        ]
        y, x = np.ogrid[-1 : 1 : shape[0] * 1j, -1 : 1 : shape[1] * 1j]
        is_tissue = np.hypot(y, x) + 0.1 * generate_smooth_noise(rng, shape, 90, 90) < 0.9
        label_ids = ((np.argmax(class_scores, 0) + 1) * is_tissue).astype(np.uint8)
        coverage = generate_smooth_noise(rng, shape, 160, 160)
        is_annotated = coverage >= np.quantile(coverage[is_tissue], rng.uniform(0.05, 0.3))
        with write_atomically(entry.label_files[0].path) as temporary_path:
            Image.fromarray(label_ids * is_annotated).save(temporary_path)
        profile = _CENTRE_PROFILES.get(entry.cohort, StainProfile())
        pixels = render_tissue(label_ids.repeat(2, 0).repeat(2, 1), profile, rng)
        with write_atomically(entry.image) as temporary_path:
            write_pyramid(temporary_path, pixels, mpp=0.5)


class SyntheticPatches(SyntheticDataset):
    """Built in: patches of seven tissue classes, three of them targets."""

    task: ClassVar[Task] = "openset"
    defaults: ClassVar[dict[str, Any]] = {
        "split": {"validation": 0.1, "test": 0.2},
        "budget": {"initial": "2%", "step": ["2%", "4%", "8%"], "rounds": 4},
        "openset": {"targets": ["tumor", "mucosa", "lymphocytes"]},
        "encoder": {"size": _TILE_SIZE},
    }

    per_class: int = Field(80, ge=5, le=100_000)

    def catalog(self) -> Catalog:
        directory = self.folder
        labels = {
            f"{label}/{index:04}.jpg": label
            for label in _TEXTURES
            for index in range(self.per_class)
        }
        entries = [
            Entry(name, name, directory / name, label=label) for name, label in labels.items()
        ]
        self._generate_missing_files(entries, self._write_patch)
        tiling = Tiling(tile_size=_TILE_SIZE, mpp=0.5)
        return Catalog(entries, tiling=tiling, notes=(PATCH_SPLIT_NOTE,))

    def _write_patch(self, entry: Entry, rng: np.random.Generator) -> None:
        primary_id = list(_TEXTURES).index(entry.label) + 1
        secondary_id = rng.integers(len(_TEXTURES) + 1)
        is_secondary = generate_smooth_noise(rng, (_TILE_SIZE, _TILE_SIZE), 48, 48) > 0.8
        pixels = render_tissue(
            np.where(is_secondary, secondary_id, primary_id), StainProfile(), rng
        )
        with write_atomically(entry.image) as temporary_path:
            Image.fromarray(pixels).save(temporary_path, quality=92)


def generate_smooth_noise(
    rng: np.random.Generator, shape: tuple[int, ...], scale_x: float, scale_y: float
) -> NDArray[np.float32]:
    """Return unit-variance noise with features of about `scale_x` by `scale_y` pixels."""
    grid_shape = (int(shape[0] / scale_y) + 3, int(shape[1] / scale_x) + 3)
    grid = rng.standard_normal(grid_shape, np.float32)
    noise = cv2.resize(grid, shape[::-1], interpolation=cv2.INTER_CUBIC)
    return np.asarray(noise / 0.86, np.float32)


def render_tissue(
    label_ids: NDArray[np.integer], profile: StainProfile, rng: np.random.Generator
) -> UInt8Array:
    """Render `label_ids` (H, W) as an H&E image (H, W, 3), with random per-patient variation.

    Label 0 is glass, and labels from 1 are the classes of `_TEXTURES`.
    """

    def sample_noise(scale_x: float, scale_y: float) -> NDArray[np.float32]:
        return generate_smooth_noise(rng, label_ids.shape, scale_x, scale_y)

    textures = np.array(list(_TEXTURES.values())) * rng.lognormal(0, 0.22, (len(_TEXTURES), 5))
    # Convert area fractions to noise thresholds with the logistic approximation of the normal CDF.
    textures[:, [0, 4]] = np.log(1 / textures[:, [0, 4]].clip(0.01, 0.9) - 1) / 1.7
    lookup_table = np.vstack([[9, 0, 0, 0, -9], textures]).astype(np.float32)
    nuclear_threshold, nuclear_size, eosin, fibre_contrast, clear_threshold = (
        column[label_ids] for column in lookup_table.T
    )
    nuclear_size = nuclear_size.clip(0, 1)
    large_nuclei = np.sqrt(nuclear_size) * sample_noise(12, 12)
    nuclei = large_nuclei + np.sqrt(1 - nuclear_size) * sample_noise(5, 5)
    density = ((clear_threshold - sample_noise(24, 24)) * 4).clip(0, 1)
    fibres = sample_noise(*rng.permutation([40, 4]))
    intensities = rng.lognormal(0, 0.12, 2) * (profile.haematoxylin, profile.eosin)
    concentrations = [
        (((nuclei - nuclear_threshold) * 3).clip(0, 1) * 1.3 + 0.15) * density,
        (eosin * (1 + fibre_contrast * fibres)).clip(0) * density,
    ]
    absorption = (_STAIN_MATRIX * intensities[:, None]).astype(np.float32)
    transmitted = 244 * np.exp(-np.dstack(concentrations) @ absorption)
    pixels = cv2.GaussianBlur(transmitted, (0, 0), profile.blur)
    pixels += profile.noise * rng.standard_normal((*label_ids.shape, 1), np.float32)
    return np.asarray(pixels.clip(0, 255), np.uint8)


def write_pyramid(
    path: Path, pixels: UInt8Array, mpp: float, factors: tuple[int, ...] = (1, 2, 8)
) -> None:
    """Write a JPEG-tiled TIFF with one level for each of the downsampling `factors`.

    OpenSlide requires the levels to be top-level pages and the resolution unit to be centimetres.
    """
    with tifffile.TiffWriter(path) as writer:
        for factor in factors:
            writer.write(
                resize_image(pixels, pixels.shape[1] // factor, pixels.shape[0] // factor),
                tile=(256, 256),
                compression="jpeg",
                photometric="rgb",
                subfiletype=int(factor > 1),
                resolution=(1e4 / mpp / factor,) * 2,
                resolutionunit="CENTIMETER",
                metadata=None,
            )
