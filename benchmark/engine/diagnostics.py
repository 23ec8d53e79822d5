"""Writes the candidate scores and example tiles that the diagnostic figures of a report need."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from scipy import special

from pathal.benchmark.engine.context import SeedContext
from pathal.benchmark.engine.data import StudyData
from pathal.benchmark.engine.queries.base import PoolView
from pathal.benchmark.engine.queries.tiles import PatientQuerySpace, TilePoolView
from pathal.benchmark.engine.selection import Selection
from pathal.benchmark.engine.training import LazyModel
from pathal.benchmark.learners.labels import get_resize_indices
from pathal.common.atomic_io import OutputDirectory
from pathal.common.study_format import (
    EXAMPLES_FILE,
    PREDICTIONS_FILE,
    get_scores_filename,
    get_tile_scores_filename,
)
from pathal.common.types import IndexArray, UInt8Array
from pathal.datasets.tile_store import TileStore
from pathal.datasets.wsi.image_ops import resize_image

_TOP_TILE_COUNT = 4
_HARDEST_TILE_COUNT = 6
_PREDICTION_TILE_COUNT = 3
_THUMBNAIL_SIZE = 160
_OVERVIEW_SIZE = 640


def list_file_names(seed: int, rounds: Iterable[int], examples: bool) -> list[str]:
    """Return the diagnostics file names of `seed` for `rounds`, with examples if `examples`."""
    names = [EXAMPLES_FILE, PREDICTIONS_FILE] if examples else []
    for round_number in rounds:
        names.append(get_scores_filename(seed, round_number))
        if examples:
            names.append(get_tile_scores_filename(seed, round_number))
    return names


@dataclass(frozen=True)
class DiagnosticsWriter:
    """The `on_selection` callback of a `StrategySelector` that writes one run's diagnostics."""

    directory: Path
    data: StudyData
    seed_context: SeedContext
    writes_examples: bool  # applies only to segmentation

    def __call__(self, view: PoolView, lazy_model: LazyModel, selection: Selection) -> None:
        seed, tile_scores = lazy_model.trainer.seed, selection.ranking.tile_scores
        self._write_scores(view, selection, get_scores_filename(seed, lazy_model.round))
        has_patient_units = isinstance(self.seed_context.query_space, PatientQuerySpace)
        if not (self.writes_examples and has_patient_units) or tile_scores is None:
            return
        assert isinstance(view, TilePoolView)
        with self._output.stage_file(get_tile_scores_filename(seed, lazy_model.round)) as path:
            np.save(path, tile_scores)
        if lazy_model.round == len(self.seed_context.budget_schedule) - 1:
            arrays = self._collect_top_tiles(view, lazy_model, selection)
            arrays |= self._collect_hardest_tiles(view, lazy_model)
            with self._output.stage_file(EXAMPLES_FILE) as path:
                np.savez_compressed(path, allow_pickle=False, **arrays)

    def write_predictions(self, lazy_model: LazyModel) -> None:
        """Write the predictions of `lazy_model` on a fixed sample of held-out tiles."""
        held_out, store = self.seed_context.split.held_out, self.data.store
        tiles = held_out.get("test", held_out.get("validation", np.array([], int)))
        if not (self.writes_examples and store.task == "segmentation" and len(tiles)):
            return
        tiles = _select_diverse_tiles(store, tiles)
        arrays, _ = self._predict_tiles(lazy_model, tiles)
        origin = np.array(["", lazy_model.trainer.seed, lazy_model.round], str)
        with self._output.stage_file(PREDICTIONS_FILE) as path:
            np.savez_compressed(path, allow_pickle=False, origin=origin, **arrays)

    @cached_property
    def _output(self) -> OutputDirectory:
        return OutputDirectory(self.directory)

    def _write_scores(self, view: PoolView, selection: Selection, file_name: str) -> None:
        """Write each scored candidate's score and components to the Parquet file `file_name`."""
        ranking = selection.ranking
        rows = np.flatnonzero(~view.is_labelled & ~np.isnan(ranking.scores))
        names = self.seed_context.query_space.get_unit_names(view.units[rows].tolist())
        columns = {"score": ranking.scores, **ranking.parts}
        table = pd.DataFrame(
            {
                "unit": names,
                **{name: np.asarray(values)[rows] for name, values in columns.items()},
                "selected": np.isin(rows, selection.selected_indices),
            }
        )
        with self._output.stage_file(file_name) as path:
            table.to_parquet(path, index=False, use_dictionary=False)

    def _collect_top_tiles(
        self, view: TilePoolView, lazy_model: LazyModel, selection: Selection
    ) -> dict[str, np.ndarray]:
        """Return images and maps of the highest-scoring tiles of the first selected patient."""
        ranking, unit = selection.ranking, selection.selected_indices[0]
        assert ranking.tile_scores is not None
        rows = np.flatnonzero(view.unit_of_row == unit)
        top_rows = rows[np.argsort(-ranking.tile_scores[rows], kind="stable")[:_TOP_TILE_COUNT]]
        tiles = view.tiles[top_rows]
        arrays, probabilities = self._predict_tiles(lazy_model, tiles)
        is_focus_class = np.isin(self.data.oracle.classes, ranking.focus)
        [patient] = self.seed_context.query_space.get_unit_names([unit])
        return {
            **arrays,
            **_collect_overview(self.data.store, tiles),
            "uncertainty": special.entr(probabilities).sum(1).astype(np.float16),
            "target": probabilities[:, is_focus_class].sum(1).astype(np.float16),
            "scores": ranking.tile_scores[top_rows],
            "focus": np.array(ranking.focus, str),
            "origin": np.array([patient, lazy_model.trainer.seed, lazy_model.round], str),
        }

    def _predict_tiles(
        self, lazy_model: LazyModel, tiles: IndexArray
    ) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return the thumbnails, masks and predictions of `tiles`, and resized probabilities."""
        batches = lazy_model.model.predict_logits(tiles)
        probabilities = _resize_maps(
            torch.cat([logits.float().softmax(1).cpu() for _, logits in batches]).numpy()
        )
        ground_truth = self.data.oracle.get_ground_truth(tiles)
        arrays = {
            "images": self._load_thumbnails(tiles),
            "truth": _resize_maps(np.stack([ground_truth.mask(i) for i in range(len(tiles))])),
            "prediction": probabilities.argmax(1).astype(np.uint8),
            "classes": np.array(self.data.oracle.classes),
        }
        return arrays, probabilities

    def _collect_hardest_tiles(
        self, view: TilePoolView, lazy_model: LazyModel
    ) -> dict[str, np.ndarray]:
        """Return images and scores of the unlabelled tiles with the highest mean score rank."""
        rows = np.flatnonzero(~view.is_labelled[view.unit_of_row])
        seed, rounds = lazy_model.trainer.seed, range(1, lazy_model.round + 1)
        names = [get_tile_scores_filename(seed, round_number) for round_number in rounds]
        # The figure omits a round whose file is missing or corrupt.
        valid_names = filter(self._output.is_unmodified_output, names)
        scores = np.array([np.load(self.directory / name) for name in valid_names])[:, rows]
        mean_ranks = scores.argsort(1).argsort(1).mean(0)
        hardest_indices = np.argsort(-mean_ranks, kind="stable")[:_HARDEST_TILE_COUNT]
        return {
            "hardest_images": self._load_thumbnails(view.tiles[rows[hardest_indices]]),
            "hardest_scores": scores[:, hardest_indices].T,
        }

    def _load_thumbnails(self, tiles: IndexArray) -> UInt8Array:
        size = _THUMBNAIL_SIZE
        return np.stack([resize_image(self.data.store.images[tile], size, size) for tile in tiles])


def _resize_maps(maps: np.ndarray) -> np.ndarray:
    indices = get_resize_indices(maps.shape[-1], _THUMBNAIL_SIZE)
    return maps[..., indices, :][..., indices]


def _select_diverse_tiles(store: TileStore, tiles: IndexArray) -> IndexArray:
    """Return the `tiles` with the highest ground-truth class entropy, at most one per patient."""
    fractions = store.counts[tiles] / store.tile_size**2
    entropies = special.entr(fractions[:, : len(store.classes)]).sum(1)
    patients = store.tiles.patient.iloc[tiles[np.argsort(-entropies, kind="stable")]]
    return np.asarray(patients.drop_duplicates().index[:_PREDICTION_TILE_COUNT])


def _collect_overview(store: TileStore, top_tiles: IndexArray) -> dict[str, np.ndarray]:
    """Assemble a thumbnail of the slide of `top_tiles[0]` from its tiles; the rest is white.

    Returns:
        "overview", the RGB image; "overview_boxes", the left, top and size of each of `top_tiles`
        in that image, or NaN for a tile of another slide; and "overview_pixel_size", the width of
        one of its pixels in µm (NaN if unknown) and in level-0 pixels.
    """
    slide_tiles = store.tiles[store.tiles.slide == store.tiles.slide.iloc[top_tiles[0]]]
    extent, aspect, mm2 = slide_tiles[["extent", "aspect", "mm2"]].iloc[0]
    positions = slide_tiles[["x", "y"]].to_numpy() * [1, aspect]
    grid = np.rint((positions - positions.min(0)) / extent).astype(int)
    size = int(np.clip(_OVERVIEW_SIZE // (grid.max() + 1), 1, store.tile_size))
    width, height = (grid.max(0) + 1) * size
    overview = np.full((height, width, 3), 255, np.uint8)
    for tile, (x, y) in zip(slide_tiles.index, grid * size, strict=True):
        overview[y : y + size, x : x + size] = resize_image(store.images[tile], size, size)
    boxes = pd.DataFrame(grid * size, slide_tiles.index).assign(size=size).reindex(top_tiles)
    return {
        "overview": overview,
        "overview_boxes": boxes.to_numpy(float),
        "overview_pixel_size": np.array([1000 * np.sqrt(mm2), extent]) / size,
    }
