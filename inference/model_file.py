"""The model file: tensors and JSON metadata in one safetensors file, under one checksum.

The file contains no paths, credentials, code or pretrained encoder weights. It records their
digests, so that they can be verified when the user supplies them again.
"""

import inspect
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import safetensors
import safetensors.torch
import torch
from pydantic import Field, ValidationError, model_validator
from torch import Tensor

from pathal.benchmark.config import registry
from pathal.benchmark.learners.config import EncoderConfig
from pathal.benchmark.learners.contract import Learner
from pathal.benchmark.learners.encoders.hub import list_local_config_files
from pathal.benchmark.learners.encoders.weights import fetch_weights, load_network
from pathal.common.atomic_io import format_conflict_message, write_atomically
from pathal.common.cache import hash_files
from pathal.common.credentials import is_secret_setting
from pathal.common.errors import StudyError
from pathal.common.hashing import hash_bytes, hash_values
from pathal.common.types import BaseConfig
from pathal.datasets.base import Task, Tiling

FORMAT = 2
_HEADER_KEY = "pathal model"
_RECOVERY_HINT = "copy the file again, or recreate it with `pathal train`"
_PORTABLE_TEXT = re.compile(r"(hf[-_]hub:[\w.-]+/)?[\w .,+@-]*")
_LOADING_KEY = re.compile(r"(?i)(^|_)(path|file|dir|url|uri)$|remote_code")


class ModelMetadata(BaseConfig):
    """The JSON metadata of a model file. The field names are stored keys.

    The default of a field that format 1 lacks must select the behavior of format 1.
    """

    task: Task
    classes: tuple[str, ...] = Field(min_length=1, max_length=10_000)
    tiling: Tiling
    learner: str  # name of a built-in learner, or class name of a custom one
    learner_code: str  # digest of a custom learner's source file; empty for a built-in learner
    training: dict[str, Any]
    encoder: dict[str, Any]  # empty if the learner uses no encoder features
    weights: str  # digest of the pretrained weights that the model needs besides this file
    network: str = ""  # digest of the encoder as loaded; if empty, `weights` stands for it
    withheld: dict[str, str]  # settings that must be passed again -> digest of the file they name
    quality: dict[str, Any]
    provenance: dict[str, Any]
    erases_artifacts: bool = False  # whether pen, black fill and padding are painted as glass
    applies_icc_profiles: bool = False  # whether pixels are converted to sRGB
    slide_mpp_range: tuple[float, float] | None = None  # of the slides with training labels
    logit_offsets: tuple[float, ...] = ()  # added to each class's logits, to correct areas

    @model_validator(mode="after")
    def _check_offset_count(self) -> Self:
        if len(self.logit_offsets) not in (0, len(self.classes)):
            raise ValueError("logit_offsets must be empty, or have one value for each class")
        return self


@dataclass(frozen=True)
class SavedModel:
    """The metadata, weights, PCA and novelty reference that a model file stores."""

    metadata: ModelMetadata
    state_dict: Mapping[str, Tensor]
    pca: Mapping[str, Tensor]
    checksum: str = ""  # set by `read_model`
    novelty: Mapping[str, Tensor] = field(default_factory=dict)  # a `NoveltyReference`


def write_model(path: Path, model: SavedModel) -> None:
    """Write `model` to `path` atomically, overwriting only an unmodified model file."""
    groups = {"model": model.state_dict, "reduction": model.pca, "novelty": model.novelty}
    tensors = {
        # safetensors rejects tensors that share memory, hence the clone.
        f"{prefix}/{name}": tensor.detach().cpu().contiguous().clone()
        for prefix, group in groups.items()
        for name, tensor in group.items()
    }
    metadata = model.metadata.model_dump(mode="json")
    checksum = _compute_checksum(metadata, tensors)
    header = json.dumps({"format": FORMAT, "checksum": checksum, "description": metadata})
    check_model_replaceable(path)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(safetensors.torch.save(tensors, {_HEADER_KEY: header}))


def check_model_replaceable(path: Path) -> None:
    """Raise StudyError unless `path` ends in .safetensors and is absent or a valid model file."""
    if path.suffix != ".safetensors":
        raise StudyError(f"{path}: --out must name a file that ends in .safetensors")
    if path.exists(follow_symlinks=False):
        try:
            read_model(path)
        except StudyError as error:
            raise StudyError(format_conflict_message([path])) from error


def read_model(path: Path) -> SavedModel:
    """Read the model file at `path` and verify its checksum.

    Raises:
        StudyError: If the file is missing, is corrupt, is not a model file or has a newer format.
    """
    if not path.is_file():
        raise StudyError(f"{path}: no such file; expected a model file written by `pathal train`")
    try:
        with StudyError.wrap_file_errors(path), safetensors.safe_open(path, "pt") as file:
            header = _parse_header(file.metadata() or {})
            tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
    except safetensors.SafetensorError as error:
        message = f"{path}: corrupt, or not a model file ({error}); {_RECOVERY_HINT}"
        raise StudyError(message) from error
    if header.get("checksum") != _compute_checksum(header.get("description"), tensors):
        raise StudyError(f"{path}: corrupt (checksum mismatch); {_RECOVERY_HINT}")
    try:
        metadata = ModelMetadata.model_validate(header["description"])
    except (KeyError, ValidationError) as error:
        raise StudyError(f"{path}: invalid model metadata; {_RECOVERY_HINT}") from error
    state_dict, pca = _select_tensors("model/", tensors), _select_tensors("reduction/", tensors)
    novelty = _select_tensors("novelty/", tensors)
    return SavedModel(metadata, state_dict, pca, header["checksum"], novelty)


def _parse_header(file_metadata: Mapping[str, str]) -> dict[str, Any]:
    if _HEADER_KEY not in file_metadata:
        raise ValueError("a safetensors file, but not a model that `pathal train` wrote")
    try:
        header = dict(json.loads(file_metadata[_HEADER_KEY]))
        is_newer = header["format"] > FORMAT
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise ValueError(f"corrupt (unparsable header); {_RECOVERY_HINT}") from error
    if is_newer:
        raise ValueError(
            f"written by a newer pathal, in format {header['format']}. This version reads formats "
            f"up to {FORMAT}; upgrade pathal"
        )
    return header


def _select_tensors(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}


def _compute_checksum(metadata: object, tensors: Mapping[str, Tensor]) -> str:
    signatures = {
        name: [str(tensor.dtype), list(tensor.shape), _hash_tensor(tensor)]
        for name, tensor in tensors.items()
    }
    return hash_values(metadata, signatures)


def _hash_tensor(tensor: Tensor) -> str:
    return hash_bytes(tensor.reshape(-1).view(torch.uint8).numpy().data)


def is_portable(key: str, value: Any) -> bool:
    """Return whether the setting `key = value` is free of paths, credentials and code to load."""
    if value is None:
        return True
    if isinstance(value, list | tuple | set | frozenset):
        return all(is_portable(key, item) for item in value)
    if isinstance(value, dict):
        return all(is_portable(str(name), item) for name, item in value.items())
    if is_secret_setting(key, value) or _LOADING_KEY.search(key):
        return False
    if isinstance(value, str):
        return bool(_PORTABLE_TEXT.fullmatch(value))
    return isinstance(value, int | float)


def is_builtin_learner(name: str) -> bool:
    """Return whether `name` is registered to a learner class inside the pathal package."""
    return registry.get_registered_classes("learner").get(name, "").startswith("pathal.")


def hash_learner_source(name: str, learner: Learner) -> str:
    """Hash the source file of `learner`, ignoring line endings; return "" if `name` is built in."""
    if is_builtin_learner(name):
        return ""
    lines = Path(inspect.getfile(type(learner))).read_bytes().splitlines()
    return hash_values([line.hex() for line in lines])


def hash_setting_file(value: object) -> str:
    """Hash the file at path `value`; return "" if `value` is not the path of a file."""
    return hash_files([value])[value] if isinstance(value, Path) and value.is_file() else ""


def hash_pretrained_weights(learner: Learner, encoder: EncoderConfig) -> str:
    """Hash the pretrained weights of `learner`; return "" if it has none.

    For safetensors, tensor names and order are ignored, as they vary with library versions.
    """
    path = learner.fetch_pretrained_weights(encoder)
    if path is None or path.suffix != ".safetensors":
        return hash_setting_file(path)
    with (
        StudyError.wrap_file_errors(path, safetensors.SafetensorError),
        safetensors.safe_open(path, "pt") as file,
    ):
        return hash_values(sorted(_hash_tensor(file.get_tensor(key)) for key in file.offset_keys()))


def hash_encoder_network(learner: Learner, encoder: EncoderConfig) -> str:
    """Hash the loaded tensors of `encoder`; return "" if `learner` does not use its weights.

    Files of one network can differ: they may hold a classifier, or tensors that loading splits.
    """
    path = learner.fetch_pretrained_weights(encoder)
    if not learner.uses_features or path != fetch_weights(encoder):
        return ""
    with torch.random.fork_rng([]):
        tensors = load_network(encoder).state_dict().values()
    return hash_values(sorted(map(_hash_tensor, tensors)))


def hash_encoder_configs(encoder: EncoderConfig) -> str:
    """Hash the JSON architecture files next to local encoder weights; return "" if none exist."""
    digests = hash_files(list_local_config_files(encoder))
    return hash_values(*digests.values()) if digests else ""
