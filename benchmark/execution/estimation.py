"""Implements `pathal run --dry-run`, which extrapolates time and disk use from a sample."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from tqdm import tqdm

from pathal.benchmark.config.factories import create_dataset, create_learner
from pathal.benchmark.config.schema import Config
from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.engine.data import load_catalog, load_data
from pathal.benchmark.engine.selection import compute_budget_schedule
from pathal.benchmark.engine.tasks import get_unit_type
from pathal.benchmark.execution.runs import get_worker_count
from pathal.benchmark.learners.contract import Model
from pathal.benchmark.learners.device import configure_runtime, list_visible_gpus
from pathal.benchmark.learners.encoders.feature_cache import is_raw_token_cache_enabled
from pathal.benchmark.learners.encoders.features import FeatureExtractor, to_float16_array
from pathal.benchmark.learners.encoders.weights import fetch_weights
from pathal.benchmark.learners.uncertainty import compute_uncertainty
from pathal.benchmark.study.directory import Study
from pathal.common.parallel import get_cpu_count
from pathal.common.study_format import FULLY_SUPERVISED
from pathal.datasets import Catalog, Entry
from pathal.datasets.splits import compute_split_sizes
from pathal.datasets.tile_store import TileStore, build_store
from pathal.datasets.wsi.formats import split_scene

_SAMPLE_BYTES, _MAX_SAMPLE_IMAGES, _SAMPLE_TILE_COUNT, _SAMPLE_SECONDS = 10 << 20, 96, 8, 6
# The fully supervised baseline trains with step multipliers 1 and 3, and rarely reaches 9.
_FULLY_SUPERVISED_COST_FACTOR = 4


@dataclass(frozen=True)
class RoundSize:
    """The cumulative budget and the expected training and scoring tile counts of one round."""

    budget: int
    training_tile_count: float
    scored_tile_count: float  # that the round's model scores for the next selection


@dataclass(frozen=True)
class TimingProfile:
    """Costs measured on a sample of the images, and extrapolated to the whole dataset."""

    sample_image_count: int
    device: str
    tile_count: float
    tile_size: int
    cache_bytes: float
    preparation_seconds: float
    estimate_training_seconds: Callable[[int], float]  # from the number of labelled tiles
    prediction_seconds_per_tile: float
    scoring_seconds_per_tile: float
    bytes_per_model: int


def estimate_study(config: Config, directory: Path) -> str:
    """Return a printable estimate of the time and disk space that the study in `directory` needs.

    Finished runs are not counted, and nothing is written to `directory`.
    """
    catalog, planned_runs = load_catalog(config), config.list_runs()
    runs = Study(directory).filter_unfinished(planned_runs)
    profile = _measure_profile(config, catalog)
    pool_patient_count, patient_count = _count_patients(config, catalog)
    pool_tile_count = profile.tile_count * pool_patient_count / patient_count
    rounds = compute_round_sizes(config, pool_patient_count, pool_tile_count, profile.tile_size)

    strategy_seeds = [seed for name, seed in runs if name != FULLY_SUPERVISED]
    strategy_run_count, seed_count = len(strategy_seeds), len(set(strategy_seeds))
    baseline_count = len(runs) - strategy_run_count
    # The strategies of a seed share their first model, except in a replay.
    first_model_count = strategy_run_count if config.replay else seed_count
    training_count = first_model_count + strategy_run_count * (len(rounds) - 1) + baseline_count

    held_out_tile_count = profile.tile_count - pool_tile_count
    evaluation_seconds = held_out_tile_count * profile.prediction_seconds_per_tile
    round_seconds = np.add(_estimate_round_seconds(config, rounds, profile), evaluation_seconds)
    pool_seconds = profile.estimate_training_seconds(round(pool_tile_count))
    seconds = first_model_count * round_seconds[0] + strategy_run_count * round_seconds[1:].sum()
    seconds += baseline_count * (_FULLY_SUPERVISED_COST_FACTOR * pool_seconds + evaluation_seconds)

    if config.slurm.enabled:
        concurrency = config.slurm.at_once
    else:
        concurrency = get_worker_count(config, create_learner(config).needs_exclusive_device)
    concurrency = max(1, min(concurrency, len(runs)))
    model_bytes = profile.bytes_per_model * (seed_count + 2 * concurrency)
    budgets = ", ".join(str(size.budget) for size in rounds)
    return (
        f"Runs:       {len(runs)} to do of {len(planned_runs)}\n"
        f"Trainings:  {training_count}, at budgets {budgets}\n"
        f"Tiles:      about {profile.tile_count:,.0f}, from {profile.sample_image_count} of "
        f"{len(catalog.entries)} images\n"
        f"Disk:       about {tqdm.format_sizeof(profile.cache_bytes, 'B')} of cache, "
        f"{tqdm.format_sizeof(model_bytes, 'B')} of models\n"
        f"Preparing:  about {tqdm.format_interval(profile.preparation_seconds)}, unless cached\n"
        f"Running:    about {tqdm.format_interval(seconds / concurrency)}, {concurrency} at once, "
        f"as measured on this machine's {profile.device}"
    )


def compute_round_sizes(
    config: Config, patient_count: int, tile_count: float, tile_size: int
) -> list[RoundSize]:
    """Return each round's size for a pool of `patient_count` patients and `tile_count` tiles."""
    budget, unit_type = config.budget, get_unit_type(config)

    def estimate_hit_tiles(point_count: int) -> float:
        """Return the expected number of tiles that contain any of `point_count` random points."""
        return float(tile_count * (1 - (1 - 1 / max(tile_count, 1)) ** point_count))

    if unit_type == "point":
        return [
            RoundSize(cost, estimate_hit_tiles(cost), estimate_hit_tiles(cost + budget.candidates))
            for cost in compute_budget_schedule(budget, round(tile_count) * tile_size**2)
        ]
    counts_patients = unit_type == "patient" and budget.unit == "unit"
    total = patient_count if counts_patients else max(1, round(tile_count))
    return [
        RoundSize(cost, tile_count * cost / total, tile_count * (total - cost) / total)
        for cost in compute_budget_schedule(budget, total)
    ]


def _estimate_round_seconds(
    config: Config, rounds: list[RoundSize], profile: TimingProfile
) -> list[float]:
    """Return each round's training plus scoring seconds; replays and last rounds only train."""
    seconds = [profile.estimate_training_seconds(round(r.training_tile_count)) for r in rounds]
    if not config.replay:
        seconds_per_tile = profile.scoring_seconds_per_tile
        if get_unit_type(config) == "point":
            seconds_per_tile = profile.prediction_seconds_per_tile
        for index, size in enumerate(rounds[:-1]):
            seconds[index] += size.scored_tile_count * seconds_per_tile
    return seconds


def _count_patients(config: Config, catalog: Catalog) -> tuple[int, int]:
    """Return the pool's patient count and the total patient count of `catalog`."""
    patient_splits: dict[str, str] = {}
    for entry in catalog.entries:  # one entry can state the split of its whole patient
        patient_splits[entry.patient] = patient_splits.get(entry.patient) or entry.split
    splits, split_config = list(patient_splits.values()), config.split
    sizes = compute_split_sizes(
        splits, split_config.validation, split_config.test, fill_declared=catalog.from_manifest
    )
    return sizes["pool"] + splits.count("pool"), len(splits)


def _measure_profile(config: Config, catalog: Catalog) -> TimingProfile:
    """Time tiling, feature extraction and training on a sample, in a temporary cache."""
    entries, config = _sample_entries(catalog.entries), _create_profiling_config(config)
    scale = _sum_image_bytes(catalog.entries) / _sum_image_bytes(entries)
    catalog, task = replace(catalog, entries=entries), create_dataset(config).task
    with _use_temporary_cache() as cache_directory:
        configure_runtime(config.runtime)
        store, tiling_seconds = _time_call(lambda: build_store(catalog, task))
        tile_count, seconds = len(store.tiles) * scale, tiling_seconds * scale
        cache_bytes = _sum_file_bytes(cache_directory / "tiles") * scale
        sample_store = _sample_tiles(store)
        context = ExperimentContext(config, load_data(config, catalog, sample_store))
        context.check_learner_support()
        if context.uses_features:
            context.inputs.features  # noqa: B018 (fills the feature cache)
        learner_costs = _measure_learner(context)
        if context.uses_features:
            encoding_seconds, raw_token_bytes = _measure_encoder(context)
            row_bytes = _sum_file_bytes(cache_directory / "rows") / len(sample_store.tiles)
            input_size = config.encoder.size or store.tile_size
            if task == "segmentation" and not is_raw_token_cache_enabled(tile_count, input_size):
                row_bytes -= raw_token_bytes  # only the small sample cached them
            seconds += encoding_seconds * tile_count
            cache_bytes += row_bytes * tile_count
    device = config.runtime.device
    return TimingProfile(
        len(entries), device, tile_count, store.tile_size, cache_bytes, seconds, *learner_costs
    )


def _create_profiling_config(config: Config) -> Config:
    """Return `config` without held-out splits, and with weights as paths into the real cache."""
    update: dict[str, object] = {
        "split": config.split.model_copy(update={"validation": 0, "test": 0}),
        "encoder": config.encoder.model_copy(update={"weights": fetch_weights(config.encoder)}),
    }
    if "weights" in config.training:
        weights = create_learner(config).fetch_pretrained_weights(config.encoder)
        update["training"] = config.training | {"weights": weights}
    if config.runtime.device == "cuda" and not list_visible_gpus():  # a cluster's login node
        update["runtime"] = config.runtime.model_copy(update={"device": "cpu", "precision": "fp32"})
    return config.model_copy(update=update)


def _sample_entries(entries: list[Entry]) -> list[Entry]:
    """Return an evenly spaced sample of `entries`, plus one entry of each patch class."""
    count = _SAMPLE_BYTES * len(entries) // _sum_image_bytes(entries)
    spaced = np.linspace(0, len(entries) - 1, np.clip(count, 2, _MAX_SAMPLE_IMAGES)).astype(int)
    indices = {*spaced.tolist(), *{entry.label: i for i, entry in enumerate(entries)}.values()}
    return [replace(entries[index], split="pool", cohort="") for index in sorted(indices)]


def _sample_tiles(store: TileStore) -> TileStore:
    """Return `store` reduced to its first tiles and the tile with most pixels of each class."""
    keep_mask = np.arange(len(store.tiles)) < _SAMPLE_TILE_COUNT
    keep_mask[store.counts[:, : len(store.classes)].argmax(0)] = True
    return replace(store, tiles=store.tiles[keep_mask], counts=store.counts[keep_mask])


def _measure_encoder(context: ExperimentContext) -> tuple[float, int]:
    """Return the encoding seconds per tile on all cores, and the bytes of a tile's raw tokens."""
    encoder, runtime, images = context.config.encoder, context.config.runtime, context.inputs.images
    size = encoder.size or images.size
    extractor = FeatureExtractor(encoder, runtime, size)
    batch = images.load(np.arange(len(context.data.store.images))[:4], size)
    tokens = to_float16_array(extractor(batch)[2])  # also serves as the warm-up
    seconds = _time_call(lambda: extractor(batch)[0].cpu())[1] / len(batch)
    if runtime.device == "cpu":
        seconds *= (runtime.threads or 1) / get_cpu_count()
    return seconds, tokens[0].nbytes


def _measure_learner(
    context: ExperimentContext,
) -> tuple[Callable[[int], float], float, float, int]:
    """Measure the learner's training, prediction and scoring time and its model size.

    The results are the last four fields of a `TimingProfile`.
    """
    seed_context, learner = context.get_seed_context(0), context.learner
    labels = context.data.oracle.get_training_labels(seed_context.split.pool)
    full_step_count = learner.count_steps(len(labels))

    def time_training(step_count: int) -> tuple[Model, float]:
        multiplier = step_count / full_step_count
        return _time_call(lambda: seed_context.trainer.fit(labels, 1, step_multiplier=multiplier))

    time_training(1)  # warm-up
    # Two training lengths separate the cost per step from the fixed cost.
    _, fixed_seconds = time_training(1)
    extra_steps = int(np.clip(_SAMPLE_SECONDS / fixed_seconds, 2, max(2, full_step_count)))
    model, total_seconds = time_training(1 + extra_steps)
    step_seconds = max(total_seconds - fixed_seconds, 0) / extra_steps
    tiles = seed_context.split.pool[: max(_SAMPLE_TILE_COUNT, model.batch_size)]
    mc_sample_count = context.data.task.get_mc_sample_count(context.config)
    return (
        lambda tile_count: fixed_seconds + step_seconds * learner.count_steps(tile_count),
        _time_call(lambda: list(model.predict_logits(tiles)))[1] / len(tiles),
        _time_call(lambda: compute_uncertainty(model, tiles, mc_sample_count, 0))[1] / len(tiles),
        sum(tensor.nbytes for tensor in model.state_dict().values()),
    )


def _sum_file_bytes(directory: Path) -> int:
    return sum(path.stat().st_size for path in directory.rglob("*.*"))


def _sum_image_bytes(entries: list[Entry]) -> int:
    return sum(file.stat().st_size for file in {split_scene(entry.image)[0] for entry in entries})


def _time_call[T](function: Callable[[], T]) -> tuple[T, float]:
    start_time = time.perf_counter()
    return function(), time.perf_counter() - start_time


@contextmanager
def _use_temporary_cache() -> Iterator[Path]:
    previous_cache = os.environ.get("PATHAL_CACHE", "")
    with TemporaryDirectory(prefix="pathal-estimate") as directory:
        os.environ["PATHAL_CACHE"] = directory
        try:
            yield Path(directory)
        finally:
            os.environ["PATHAL_CACHE"] = previous_cache
