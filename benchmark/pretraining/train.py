"""Implements `pathal pretrain`, which trains an encoder on the pool's images without labels."""

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from sklearn.neighbors import KNeighborsClassifier
from torch import Tensor
from torch.utils.data import DataLoader

from pathal.benchmark.config.schema import Config
from pathal.benchmark.engine.data import assign_fixed_cohorts, load_catalog
from pathal.benchmark.engine.tasks import get_task
from pathal.benchmark.learners.config import EncoderConfig, Runtime
from pathal.benchmark.learners.device import configure_runtime, create_autocast, retain_freed_memory
from pathal.benchmark.learners.encoders.backends import normalize_images, round_to_multiple
from pathal.benchmark.learners.encoders.weights import create_backbone, save_weights
from pathal.benchmark.learners.networks.checkpoint import (
    CheckpointTimer,
    create_checkpoint,
    restore_checkpoint,
)
from pathal.benchmark.learners.sources import ArrayImages
from pathal.common.atomic_io import OutputDirectory
from pathal.common.csv_io import format_csv
from pathal.common.errors import StudyError
from pathal.common.hashing import hash_values
from pathal.common.parallel import get_cpu_count, track_progress
from pathal.common.rng import create_rng, derive_seed
from pathal.common.types import FloatArray, IndexArray
from pathal.datasets.tile_store import TileStore, build_store

_KNN_NEIGHBOR_COUNT, _MAX_KNN_TILES, _KNN_BATCH_SIZE = 20, 2000, 32


@dataclass(frozen=True)
class PretrainingOptions:
    """The options of `pathal pretrain`. `learning_rate` applies to a batch size of 256."""

    epochs: float
    batch_size: int
    learning_rate: float
    from_scratch: bool


def pretrain_encoder(config: Config, options: PretrainingOptions, output_path: Path) -> str:
    """Train `config.encoder` with DINO on the fixed split's pool, resuming from any checkpoint.

    Args:
        config: The study settings that select the dataset, split, encoder and runtime.
        options: The training options.
        output_path: The safetensors file for the teacher's backbone. The checkpoint and the loss
            table are written to the same directory.

    Returns:
        A printable summary of the loss and the k-NN accuracy.

    Raises:
        StudyError: If an output file belongs to another training, or the loss is not finite.
    """
    try:
        from pathal.benchmark.pretraining.dino import Dino, MultiCropDataset
    except ImportError as error:
        raise StudyError("pretrain needs the pretrain extra: pip install '.[pretrain]'") from error
    if output_path.suffix != ".safetensors":
        raise StudyError(f"{output_path}: --out must end in .safetensors")
    store = build_store(load_catalog(config), get_task(config).name)
    cohorts = assign_fixed_cohorts(store, config.split)
    seed, pool = config.first_seed, np.flatnonzero(cohorts == "pool")
    key = hash_values(
        asdict(options), config.encoder, seed, store.images.fingerprint, pool.tolist()
    )
    if state := _read_training_state(output_path, key):
        return _format_summary(output_path, state)
    checkpoint_path = output_path.with_suffix(".checkpoint")
    loss_filename = output_path.with_suffix(".loss.csv").name
    directory = OutputDirectory(output_path.parent)
    directory.check_no_conflicts([output_path.name, checkpoint_path.name, loss_filename])

    configure_runtime(config.runtime.model_copy(update={"threads": get_cpu_count()}))
    retain_freed_memory()
    torch.manual_seed(derive_seed(seed, "pretrain"))
    backbone, patch_size = _create_multi_size_backbone(config.encoder, not options.from_scratch)
    size = round_to_multiple(config.encoder.size or store.tile_size, patch_size)
    dino = Dino(backbone, config.runtime)

    def evaluate_teacher() -> float | None:
        return _compute_knn_accuracy(store, cohorts, config.runtime, dino.teacher[0], size)

    def save_tensors(tensors: dict[str, Tensor], path: Path) -> None:
        with directory.stage_file(path.name) as temporary_path:
            save_weights(tensors, temporary_path, {"pathal": json.dumps(state)})

    if state := _read_training_state(checkpoint_path, key):
        restore_checkpoint(dino, dino.optimizer, safetensors.torch.load_file(checkpoint_path))
    else:
        state = {"key": key, "losses": [], "before": evaluate_teacher()}

    plan, losses = _plan_batches(pool, options, seed), state["losses"]
    first_step = len(losses)
    loader = DataLoader(
        MultiCropDataset(store.images, size, patch_size, backbone.pretrained_cfg),
        batch_sampler=(batch.tolist() for batch in plan[first_step:]),
        num_workers=get_cpu_count() if config.runtime.device == "cuda" else 0,
    )
    peak_lr, timer = options.learning_rate * options.batch_size / 256, CheckpointTimer()
    batches = track_progress(iter(loader), "Pretraining", len(plan) - first_step)
    for step, views in enumerate(batches, first_step):
        torch.manual_seed(derive_seed(seed, "pretrain", step + 1))
        losses.append(dino.run_step(views, step, len(plan), peak_lr))
        if not math.isfinite(losses[-1]):
            raise StudyError(f"pretraining diverged at step {step + 1}; lower --learning-rate")
        if timer.is_due():
            save_tensors(create_checkpoint(dino, dino.optimizer), checkpoint_path)

    state["after"] = evaluate_teacher()
    directory.write_file(loss_filename, format_csv(["step", "loss"], enumerate(losses, 1)))
    save_tensors(dino.teacher[0].state_dict(), output_path)
    directory.remove_file(checkpoint_path.name)
    return _format_summary(output_path, state)


def _plan_batches(pool: IndexArray, options: PretrainingOptions, seed: int) -> IndexArray:
    """Return each sample's tile index and augmentation seed, of shape (step, batch_size, 2)."""
    rng = create_rng(seed, "pretrain")
    step_count = math.ceil(options.epochs * len(pool) / options.batch_size)
    sample_count = step_count * options.batch_size
    tiles = np.concatenate([rng.permutation(pool) for _ in range(sample_count // len(pool) + 1)])
    samples = np.column_stack([tiles, rng.integers(2**31, size=len(tiles))])
    return samples[:sample_count].reshape(step_count, -1, 2)


def _create_multi_size_backbone(encoder: EncoderConfig, pretrained: bool) -> tuple[Any, int]:
    """Return a backbone of `encoder` with dynamic input size, and its patch size."""
    backbone = create_backbone(encoder, pretrained)
    if not hasattr(backbone, "dynamic_img_size"):
        return backbone, 16
    options = encoder.options | {"dynamic_img_size": True}
    dynamic_backbone = create_backbone(encoder.model_copy(update={"options": options}), False)
    dynamic_backbone.load_state_dict(backbone.state_dict())
    return dynamic_backbone, backbone.patch_embed.patch_size[0]


def _read_training_state(path: Path, key: str) -> dict[str, Any]:
    """Return the training state stored in `path`, or {} if the file does not exist.

    Raise a `StudyError` if the stored key differs from `key`.
    """
    if not path.exists():
        return {}
    try:
        with safetensors.safe_open(path, "pt") as file:
            state: dict[str, Any] = json.loads((file.metadata() or {}).get("pathal", "{}"))
    except safetensors.SafetensorError, OSError, ValueError:
        state = {}
    if state.get("key") != key:
        raise StudyError(f"{path} is from other data or settings; pass another --out")
    return state


@torch.no_grad()
def _compute_knn_accuracy(
    store: TileStore, cohorts: np.ndarray, runtime: Runtime, backbone: Any, size: int
) -> float | None:
    """Return the validation accuracy of a k-NN classifier of pool patches, or None for tiles.

    The accuracy is a diagnostic only: no label affects the training.
    """
    pool_tiles, validation_tiles = (
        create_rng(0, "knn").permutation(np.flatnonzero(cohorts == name))[:_MAX_KNN_TILES]
        for name in ("pool", "validation")
    )
    if store.task != "openset" or not len(validation_tiles):
        return None
    images = ArrayImages(store.tile_size, store.images)

    def compute_embeddings(tiles: IndexArray) -> FloatArray:
        embeddings, batches = [], np.array_split(tiles, -(-len(tiles) // _KNN_BATCH_SIZE))
        for batch_tiles in track_progress(batches, "Evaluating features", transient=True):
            batch = images.load(batch_tiles, size, runtime.device)
            with create_autocast(runtime):
                pooled = backbone(normalize_images(batch, backbone.pretrained_cfg))
            embeddings.append(pooled.float().cpu())
        return torch.cat(embeddings).numpy()

    backbone.eval()
    classes = store.counts.argmax(1)
    knn = KNeighborsClassifier(min(_KNN_NEIGHBOR_COUNT, len(pool_tiles)), metric="cosine")
    knn.fit(compute_embeddings(pool_tiles), classes[pool_tiles])
    accuracy = float(knn.score(compute_embeddings(validation_tiles), classes[validation_tiles]))
    backbone.train()
    return accuracy


def _format_summary(output_path: Path, state: dict[str, Any]) -> str:
    losses = state["losses"]
    window = max(1, len(losses) // 10)
    lines = [
        f"Loss: {np.mean(losses[:window]):.3f} in the first tenth of {len(losses)} steps, "
        f"{np.mean(losses[-window:]):.3f} in the last."
    ]
    if state["before"] is not None:
        lines.append(
            f"k-NN accuracy on validation: {state['before']:.3f} before, {state['after']:.3f} "
            "after."
        )
    return "\n".join([*lines, f"Use it with: --set encoder.weights={output_path}"])
