"""The `[encoder]` and `[runtime]` sections of a config. This module does not import torch."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from pathal.common.types import BaseConfig, parse_list

_DEFAULT_ENCODER = "vit_small_patch16_224.dino"
_Mean = Annotated[float, Field(ge=0, le=1)]
_Std = Annotated[float, Field(gt=0, le=1)]


class EncoderConfig(BaseConfig):
    """Identifies a pretrained encoder and its preprocessing.

    Attributes:
        name: A timm name, a key of `ENCODER_REGISTRY`, or `hf-hub:OWNER/MODEL`.
        fast: Whether the default encoder runs only its first blocks, on windows of a large tile.
            It has no effect with another `name` or with `options`.
        weights: A local safetensors file that replaces the downloaded weights.
        size: The input size in pixels. The default is the tile size.
        options: Keyword arguments for `timm.create_model` or for a transformers config.
        token_dims: The number of principal components that are stored for each token.
        mean: The RGB mean in [0, 1], if the weights need another one than `name` implies.
        std: The RGB standard deviation that goes with `mean`.
    """

    name: str = _DEFAULT_ENCODER
    fast: bool = True
    weights: Path | None = None
    size: int | None = Field(None, ge=32, le=2048)
    options: dict[str, Any] = {}
    token_dims: int = Field(64, ge=1, le=4096)
    mean: Annotated[tuple[_Mean, _Mean, _Mean], BeforeValidator(parse_list)] | None = None
    std: Annotated[tuple[_Std, _Std, _Std], BeforeValidator(parse_list)] | None = None

    @property
    def is_fast(self) -> bool:
        """Whether `fast` is set, `name` is the default encoder and `options` is empty."""
        return self.fast and self.name == _DEFAULT_ENCODER and not self.options

    @model_validator(mode="after")
    def _check_normalization(self) -> Self:
        if (self.mean is None) != (self.std is None):
            raise ValueError("encoder.mean and encoder.std must be set together")
        return self


class Runtime(BaseConfig):
    """The device, precision and thread count of a run. `resolve_runtime` replaces "auto"."""

    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    threads: int | None = Field(None, ge=1, le=1024)

    @property
    def device_kind(self) -> Literal["cpu", "gpu"]:
        """The kind of the resolved `device`: "cpu" for the CPU, and "gpu" otherwise."""
        return "cpu" if self.device == "cpu" else "gpu"
