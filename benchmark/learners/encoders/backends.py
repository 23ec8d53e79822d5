"""Builds encoders with timm or transformers, and reads their layers through one interface."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
lazy import timm

from pathal.benchmark.learners.config import EncoderConfig
from pathal.benchmark.learners.encoders import hub
from pathal.benchmark.learners.encoders.registry import find_encoder_spec
from pathal.common.errors import StudyError, format_truncated_list

_OPTIONAL_MODULES = ("head", "fc_norm", "pooler")
_FAST_BLOCK_INDICES, _FAST_WINDOW_SIZE = [4, 5, 7, 9], 256
_PREFIX_TOKENS = ("cls_token", "reg_token")


class EncoderOutput(NamedTuple):
    """An encoder's pooled output, and its activations at up to four depths."""

    pooled: Tensor  # (tile, channel)
    class_tokens: list[Tensor]  # each (tile, channel); empty if the model has no class token
    feature_maps: list[Tensor]  # each (tile, channel, row, column)


class EncoderBackend(Protocol):
    """Maps normalized images of shape (tile, 3, input_size, input_size) to an `EncoderOutput`."""

    network: nn.Module
    input_size: int
    normalization: Mapping[str, Any]  # "mean" and "std"

    def __call__(self, images: Tensor) -> EncoderOutput: ...


def normalize_images(images: Tensor, normalization: Mapping[str, Any]) -> Tensor:
    """Standardize `images` in [0, 255] with the "mean" and "std" of `normalization`, in [0, 1]."""
    mean, std = (
        images.new_tensor(normalization[key], dtype=torch.float32) * 255 for key in ("mean", "std")
    )
    return (images - mean[:, None, None]) / std[:, None, None]


def create_timm_model(encoder: EncoderConfig, **overrides: Any) -> Any:
    """Create `encoder` without its classifier. `overrides` are passed to `timm.create_model`."""
    name = encoder.name
    arguments: dict[str, Any] = {}
    if spec := find_encoder_spec(encoder.name):
        mean, std = spec.mean_and_std
        source = {"source": "hf-hub", "hf_hub_id": hub.get_repository(name), "num_classes": 0}
        arguments = {"pretrained_cfg": source | {"mean": mean, "std": std}, "img_size": 224}
        name, arguments = spec.architecture, arguments | spec.arguments
    elif hub.get_repository(name) and "pretrained_cfg_overlay" in overrides:
        name = f"local-dir:{hub.fetch_config_file(encoder).parent}"
    arguments |= {"num_classes": 0} | encoder.options | overrides
    if isinstance(arguments.get("mlp_layer"), str):  # a config can hold only the class name
        arguments["mlp_layer"] = getattr(timm.layers, arguments["mlp_layer"])
    network: Any = timm.create_model(name, **arguments)
    if encoder.mean:
        network.pretrained_cfg |= {"mean": encoder.mean, "std": encoder.std}
    return network


class TimmBackend:
    """The `EncoderBackend` of a timm model."""

    def __init__(self, network: Any, size: int) -> None:
        if patch_size := getattr(getattr(network, "patch_embed", None), "patch_size", None):
            size = round_to_multiple(size, patch_size[0])
            if hasattr(network, "set_input_size"):
                network.set_input_size(img_size=(size, size))
        self.network, self.input_size, self.normalization = network, size, network.pretrained_cfg
        depth = len(network.feature_info)
        self._is_vit = hasattr(network, "blocks") and hasattr(network, "num_prefix_tokens")
        self._layer_indices = _select_block_indices(depth) if self._is_vit else min(depth, 4)

    def __call__(self, images: Tensor) -> EncoderOutput:
        options = {"return_prefix_tokens": True} if self._is_vit else {}
        last_output, stages = self.network.forward_intermediates(
            images, self._layer_indices, norm=True, **options
        )
        maps = [stage[0] if isinstance(stage, tuple) else stage for stage in stages]
        prefixes = [stage[1] for stage in stages if isinstance(stage, tuple)]
        class_tokens = [x[:, 0] for x in prefixes if x is not None and x.shape[1]]
        pooled = self.network.forward_head(last_output, pre_logits=True)
        if pooled.ndim > 2:  # the model's head does not pool
            pooled = torch.cat([*class_tokens[-1:], maps[-1].mean((2, 3))], 1)
        return EncoderOutput(pooled, class_tokens, maps)


class FastVitBackend(TimmBackend):
    """The `EncoderBackend` of `encoder.fast`: a timm ViT without its last blocks.

    The cost of attention is quadratic in the number of tokens, so a large image is split into
    windows. Their tokens are reassembled, and their class tokens are averaged.
    """

    def __init__(self, network: Any, size: int) -> None:
        self._windows_per_axis = max(1, round(size / _FAST_WINDOW_SIZE))
        network.blocks = network.blocks[: _FAST_BLOCK_INDICES[-1] + 1]
        super().__init__(network, size // self._windows_per_axis)
        self.input_size *= self._windows_per_axis
        self._layer_indices = _FAST_BLOCK_INDICES

    def __call__(self, images: Tensor) -> EncoderOutput:
        count = self._windows_per_axis
        grid = images.unflatten(3, (count, -1)).unflatten(2, (count, -1))
        output = super().__call__(grid.permute(0, 2, 4, 1, 3, 5).flatten(0, 2))

        def average_windows(values: Tensor) -> Tensor:
            return values.reshape(len(images), count**2, -1).float().mean(1)

        def join_windows(maps: Tensor) -> Tensor:
            grid = maps.reshape(-1, count, count, *maps.shape[1:]).permute(0, 1, 4, 2, 5, 3)
            return grid.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)

        # Tokens are taken from the second and the fourth map, here those of blocks 6 and 8.
        maps = [join_windows(output.feature_maps[index]) for index in (0, 1, 3, 2)]
        return EncoderOutput(
            average_windows(output.pooled),
            list(map(average_windows, output.class_tokens)),
            maps,
        )


def load_transformers_architecture(encoder: EncoderConfig) -> tuple[Any, Any]:
    """Return the model class and the config of `encoder`. No remote code is run."""
    try:
        transformers = import_module("transformers")
    except ImportError as error:
        raise StudyError(
            f"{encoder.name} needs the transformers extra: pip install '.[transformers]'"
        ) from error
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(
        hub.fetch_config_file(encoder), trust_remote_code=False, **encoder.options
    )
    return transformers.MODEL_MAPPING[type(config)], config


def create_transformers_model(encoder: EncoderConfig, weights_path: Path | None) -> Any:
    """Create `encoder` with the weights in `weights_path`, or with the hub's if it is None."""
    model_class, config = load_transformers_architecture(encoder)
    if weights_path:
        repo_id, arguments = None, {"state_dict": load_file(weights_path)}
    else:
        arguments = hub.parse_repository(hub.get_repository(encoder.name))
        repo_id = arguments.pop("repo_id")
    network, keys = model_class.from_pretrained(
        repo_id, config=config, dtype="float32", output_loading_info=True, **arguments
    )
    _check_state_dict_keys(network, keys["missing_keys"], keys["unexpected_keys"])
    if isinstance(getattr(getattr(network, "pooler", None), "dense", None), nn.Module):
        network.pooler = None  # a ViT's pooler is rarely trained, so the class token is used
    return network


class TransformersBackend:
    """The `EncoderBackend` of a Hugging Face transformers model."""

    def __init__(self, network: Any, encoder: EncoderConfig, size: int) -> None:
        self.network = getattr(network, "vision_model", network)  # CLIP also has a text model
        self._patch_size = getattr(self.network.config, "patch_size", 1)
        self.input_size = round_to_multiple(size, self._patch_size)
        self.normalization = _get_transformers_normalization(encoder)

    def __call__(self, images: Tensor) -> EncoderOutput:
        options = {"interpolate_pos_encoding": True} if self._patch_size > 1 else {}
        output = self.network(pixel_values=images, output_hidden_states=True, **options)
        stages = output.get("reshaped_hidden_states", output.hidden_states)
        if stages[-1].ndim == 4:  # a convolutional network or a Swin transformer
            return EncoderOutput(output.pooler_output.flatten(1), [], list(stages[-4:]))
        blocks, grid_size = stages[1:], self.input_size // self._patch_size
        normalize = getattr(self.network, "layernorm", _normalize_tokens)
        layers = [normalize(blocks[index]) for index in _select_block_indices(len(blocks))[:-1]]
        layers.append(output.last_hidden_state)
        maps = [x[:, -(grid_size**2) :].mT.unflatten(2, (grid_size, grid_size)) for x in layers]
        class_tokens = [x[:, 0] for x in layers if x.shape[1] > grid_size**2]
        return EncoderOutput(output.get("pooler_output", layers[-1][:, 0]), class_tokens, maps)


def round_to_multiple(size: int, patch_size: int) -> int:
    """Round `size` to the nearest positive multiple of `patch_size`."""
    return max(1, round(size / patch_size)) * patch_size


def _select_block_indices(depth: int) -> list[int]:
    """Return the index of the last block in each quarter of a transformer of `depth` blocks."""
    return sorted({-(-depth * quarter // 4) - 1 for quarter in (1, 2, 3, 4)})


def _normalize_tokens(tokens: Tensor) -> Tensor:
    return nn.functional.layer_norm(tokens, tokens.shape[-1:])


def _get_transformers_normalization(encoder: EncoderConfig) -> Mapping[str, Any]:
    if encoder.mean:
        return {"mean": encoder.mean, "std": encoder.std}
    if spec := find_encoder_spec(encoder.name):
        return dict(zip(("mean", "std"), spec.mean_and_std, strict=True))
    hint = "Set its normalization with encoder.mean and encoder.std"
    try:
        config = hub.read_config(encoder, hub.PREPROCESSOR_CONFIG_FILE)
    except StudyError as error:
        raise StudyError(f"{error}\n{hint} if it has no such file") from error
    if not config.get("do_normalize", True):
        return {"mean": (0, 0, 0), "std": (1, 1, 1)}
    if not {"image_mean", "image_std"} <= config.keys():
        raise StudyError(
            f"the {hub.PREPROCESSOR_CONFIG_FILE} of {encoder.name} lacks image_mean or image_std. "
            f"{hint}"
        )
    return {"mean": config["image_mean"], "std": config["image_std"]}


@contextmanager
def check_strict_loading() -> Iterator[None]:
    """Raise ValueError unless the network built in the block loads a matching state dict.

    Without this check, timm leaves a layer randomly initialized if the file lacks its weights.
    """
    load_results: list[tuple[nn.Module, Any]] = []
    hooked_modules: set[nn.Module] = set()
    with ExitStack() as hooks:

        def record_load(module: nn.Module, incompatible_keys: Any) -> None:
            load_results.append((module, incompatible_keys))

        def register_load_hook(parent: nn.Module, name: str, child: nn.Module) -> None:
            if parent not in hooked_modules:
                hooked_modules.add(parent)
                hooks.enter_context(parent.register_load_state_dict_post_hook(record_load))

        hooks.enter_context(register_module_module_registration_hook(register_load_hook))
        yield
    if not load_results:
        raise ValueError("no weights were loaded")
    network, keys = load_results[-1]  # the root module's hook runs after its children's
    _check_state_dict_keys(network, keys.missing_keys, keys.unexpected_keys)


def _check_state_dict_keys(
    network: nn.Module, missing_keys: Iterable[str], unexpected_keys: Iterable[str]
) -> None:
    """Raise ValueError if `missing_keys` or `unexpected_keys` concern a required module.

    The file may have additional top-level modules, such as a classifier.
    """
    classifier = getattr(network, "pretrained_cfg", {}).get("classifier") or ()
    classifiers = [classifier] if isinstance(classifier, str) else classifier
    optional = {*_OPTIONAL_MODULES, *map(_get_root_name, classifiers)}
    required = {*map(_get_root_name, network.state_dict()), *_PREFIX_TOKENS} - optional
    if missing := sorted(key for key in missing_keys if _get_root_name(key) not in optional):
        raise ValueError(
            f"it lacks {len(missing)} of the network's tensors "
            f"({format_truncated_list(missing, 3)})"
        )
    if unexpected := sorted(key for key in unexpected_keys if _get_root_name(key) in required):
        raise ValueError(
            f"it has {len(unexpected)} unexpected tensors ({format_truncated_list(unexpected, 3)})"
        )


def _get_root_name(key: str) -> str:
    return key.partition(".")[0]
