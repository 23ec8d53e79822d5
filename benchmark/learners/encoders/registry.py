"""The pathology foundation models that have a short name. This module does not import torch."""

from dataclasses import dataclass, field
from typing import Any

_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_LAYER_SCALE = {"init_values": 1e-5}
_SWIGLU = {"mlp_layer": "SwiGLUPacked", "act_layer": "silu"}
_VIRCHOW = _LAYER_SCALE | _SWIGLU | {"mlp_ratio": 5.3375}


@dataclass(frozen=True)
class EncoderSpec:
    """The definition of a foundation model, according to its model card.

    Attributes:
        summary: A one-line description for listings.
        repository: The repository on the Hugging Face hub.
        architecture: The timm architecture, or "" for a model in the transformers format.
        arguments: Keyword arguments for `timm.create_model`.
        mean_and_std: The RGB normalization.
        pools_mean_token: Whether the embedding is the class token followed by the mean token.
        mpp: The resolution that the model is meant for, in µm per pixel. 0.5 is 20×.
    """

    summary: str
    repository: str
    architecture: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    mean_and_std: tuple[tuple[float, ...], tuple[float, ...]] = _IMAGENET
    pools_mean_token: bool = False
    mpp: float = 0.5


ENCODER_REGISTRY = {
    "uni": EncoderSpec(
        "UNI, a ViT-L/16 from the Mahmood Lab. Gated.",
        "MahmoodLab/UNI",
        "vit_large_patch16_224",
        _LAYER_SCALE,
    ),
    "uni2-h": EncoderSpec(
        "UNI2-h, a ViT-H/14 from the Mahmood Lab. Gated.",
        "MahmoodLab/UNI2-h",
        "vit_giant_patch14_224",
        _LAYER_SCALE
        | _SWIGLU
        | {"depth": 24, "num_heads": 24, "embed_dim": 1536, "mlp_ratio": 5.33334}
        | {"no_embed_class": True, "reg_tokens": 8},
    ),
    "virchow": EncoderSpec(
        "Virchow, a ViT-H/14 from Paige. Gated.",
        "paige-ai/Virchow",
        "vit_huge_patch14_224",
        _VIRCHOW,
        pools_mean_token=True,
    ),
    "virchow2": EncoderSpec(
        "Virchow2, a ViT-H/14 from Paige. Gated.",
        "paige-ai/Virchow2",
        "vit_huge_patch14_224",
        _VIRCHOW | {"reg_tokens": 4},
        pools_mean_token=True,
    ),
    "h-optimus-0": EncoderSpec(
        "H-optimus-0, a ViT-g/14 from Bioptimus. Gated.",
        "bioptimus/H-optimus-0",
        "vit_giant_patch14_reg4_dinov2",
        _LAYER_SCALE,
        ((0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)),
    ),
    "prov-gigapath": EncoderSpec(
        "Prov-GigaPath's tile encoder, a ViT-g/16 from Microsoft and Providence. Gated.",
        "prov-gigapath/prov-gigapath",
        "vit_giant_patch14_dinov2",
        {"patch_size": 16, "mlp_ratio": 5.33334},
    ),
    "phikon": EncoderSpec("Phikon, a ViT-B/16 from Owkin. Needs transformers.", "owkin/phikon"),
    "phikon-v2": EncoderSpec(
        "Phikon-v2, a ViT-L/16 from Owkin. Needs transformers.", "owkin/phikon-v2"
    ),
    "midnight": EncoderSpec(
        "Midnight-12k, a ViT-g/14 from kaiko.ai. Needs transformers.",
        "kaiko-ai/midnight",
        mean_and_std=((0.5, 0.5, 0.5), (0.5, 0.5, 0.5)),
        pools_mean_token=True,
    ),
}
ENCODER_SUMMARIES = {name: spec.summary for name, spec in ENCODER_REGISTRY.items()}


def find_encoder_spec(name: str) -> EncoderSpec | None:
    """Look up a short name or `hf-hub:REPOSITORY` in the registry, ignoring case and revision."""
    name = name.lower().partition("@")[0].replace("hf_hub:", "hf-hub:")
    for short_name, spec in ENCODER_REGISTRY.items():
        if name in (short_name, f"hf-hub:{spec.repository.lower()}"):
            return spec
    return None
