"""The U-Net++ of the SHAL paper, and the other architectures of segmentation-models-pytorch."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, Literal

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional
lazy import segmentation_models_pytorch as smp
lazy import timm

from pathal.benchmark.learners.contract import ModelInputs
from pathal.benchmark.learners.device import create_autocast
from pathal.benchmark.learners.encoders.weights import load_timm_weights
from pathal.benchmark.learners.labels import Labels
from pathal.benchmark.learners.losses import (
    compute_dice_focal_loss,
    compute_effective_number_weights,
)
from pathal.benchmark.learners.networks.base import (
    WEIGHTS_KEY,
    BackboneLearner,
    LossFunction,
    Network,
    NetworkLearner,
)
from pathal.benchmark.learners.networks.layers import replace_decoder_blocks
from pathal.benchmark.learners.sources import copy_to_device
from pathal.benchmark.learners.uncertainty import create_dropout_masks
from pathal.common.errors import StudyError

_ENCODER_STRIDE = 32
_MIN_INPUT_SIZES = {"pan": 128}  # PAN downsamples its deepest feature map three more times
_WARMUP_FRACTION = 0.05
_VALUES_PER_CHUNK = {"cpu": 1 << 20, "gpu": 1 << 28}  # on a CPU, a chunk fits in the cache
_PIXELS_PER_CHUNK = 4096  # on a CPU


class Segmenter(Network):
    """An smp network with channel dropout before its head or before its decoder."""

    def __init__(
        self, inputs: ModelInputs, net: Any, size: int, dropout: float, drop_before_decoder: bool
    ) -> None:
        super().__init__(inputs, size, net.encoder.model.pretrained_cfg)
        self.net = net  # the attribute name is a `state_dict` key of saved models
        self._dropout, self._drop_before_decoder = dropout, drop_before_decoder

    def forward(self, batch: Tensor) -> Tensor:
        with create_autocast(self.runtime):
            stages, *tokens = self._encode_images(batch)
            if self._drop_before_decoder:
                decoder_output = self.net.decoder(list(map(self._apply_dropout, stages)), *tokens)
            else:
                decoder_output = self._apply_dropout(self.net.decoder(stages, *tokens))
            logits: Tensor = self.net.segmentation_head(decoder_output)
            return logits

    def embed(self, batch: Tensor) -> Tensor:
        with create_autocast(self.runtime):
            last_stage: Tensor = self._encode_images(batch)[0][-1]
        return last_stage.float().mean((2, 3))

    def last_layer(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        with create_autocast(self.runtime):
            decoder_output = self.net.decoder(*self._encode_images(batch))
            return self.net.segmentation_head(decoder_output), decoder_output

    def sample(self, batch: Tensor, passes: int, seed: int) -> Iterator[Tensor]:
        """Yield the logits of `passes` dropout passes. The layers before dropout run only once."""
        head = self.net.segmentation_head
        with create_autocast(self.runtime):
            stages, *tokens = self._encode_images(batch)
            if self._drop_before_decoder:
                stage_masks = [
                    self._create_masks(passes, x, seed + i) for i, x in enumerate(stages)
                ]
                logits = []
                for masks in zip(*stage_masks, strict=True):
                    masked_stages = [x * mask for x, mask in zip(stages, masks, strict=True)]
                    logits.append(head(self.net.decoder(masked_stages, *tokens)))
                return split_into_chunks(logits)
            decoder_output = self.net.decoder(stages, *tokens)
            head_masks = self._create_masks(passes, decoder_output, seed)
            if not isinstance(head, nn.Sequential):  # DPT's head is not linear
                return split_into_chunks([head(decoder_output * mask) for mask in head_masks])
        return self._sample_linear_head(decoder_output, head_masks.flatten(1))

    def _sample_linear_head(self, decoder_output: Tensor, masks: Tensor) -> Iterator[Tensor]:
        """Yield each pass as a sum of per-channel logits, weighted by `masks` (pass, channel)."""
        head = self.net.segmentation_head[0]
        tile_count, channel_count, height, width = decoder_output.shape
        # The weight has shape (channel, class, tap).
        weight = head.weight.transpose(0, 1).flatten(2).to(decoder_output.dtype)
        class_count, padding = head.out_channels, head.padding[0]
        padded = functional.pad(decoder_output.contiguous(), (padding,) * 4)
        values_per_row = tile_count * max(channel_count, len(masks)) * class_count * width
        rows_per_chunk = max(1, _VALUES_PER_CHUNK[self.runtime.device_kind] // values_per_row)
        for top in range(0, height, rows_per_chunk):
            # Unlike a convolution, these products store each class's pixels contiguously.
            windows = padded[:, :, top : top + rows_per_chunk + 2 * padding]
            windows = windows.unfold(2, min(rows_per_chunk, height - top), 1).unfold(3, width, 1)
            terms = weight @ windows.reshape(tile_count, channel_count, weight.shape[2], -1)
            chunk = (masks @ terms.flatten(2)).unflatten(2, (class_count, -1))
            yield chunk.float().add_(head.bias[:, None])

    def _encode_images(self, batch: Tensor) -> tuple[Any, ...]:
        """Return the decoder's arguments: the stages' maps and, for DPT, their class tokens."""
        outputs = self.net.encoder(self.normalize_images(batch))
        return outputs if isinstance(outputs, tuple) else (outputs,)

    def _apply_dropout(self, maps: Tensor) -> Tensor:
        return functional.dropout2d(maps, self._dropout, self.training) if maps.numel() else maps

    def _create_masks(self, pass_count: int, maps: Tensor, seed: int) -> Tensor:
        masks = create_dropout_masks(pass_count, maps.shape[1], self._dropout, seed)
        return copy_to_device(masks, self.runtime.device).to(maps.dtype)[..., None, None]


def split_into_chunks(logits_by_pass: list[Tensor]) -> Iterator[Tensor]:
    """Yield each pass's logits (tile, class, row, column) in the format of `Model.sample`."""
    logits = torch.stack(logits_by_pass, 1).flatten(3)
    gpu_pixel_count = _VALUES_PER_CHUNK["gpu"] // logits[..., 0].numel()
    yield from logits.split(_PIXELS_PER_CHUNK if logits.is_cpu else gpu_pixel_count, 3)


class SegmentationLearner(NetworkLearner):
    """Trains with Dice and focal loss, AdamW, and a cosine schedule after a warm-up."""

    tasks = ("segmentation",)

    warm_start: bool = True
    steps: int = Field(4000, ge=1)
    batch_size: int = Field(4, ge=2)
    learning_rate: float = Field(1e-3, gt=0)
    weight_decay: float = Field(1e-2, ge=0)
    checkpoints: int = Field(5, ge=1)
    dropout: float = Field(0.2, ge=0, lt=1)

    def get_input_size(self, inputs: ModelInputs) -> int:
        """Return `size` or else the tile size, rounded up to a multiple of the encoder's stride."""
        return math.ceil((self.size or inputs.images.size) / _ENCODER_STRIDE) * _ENCODER_STRIDE

    def create_optimizer(self, model: Network) -> torch.optim.Optimizer:
        return torch.optim.AdamW(
            model.parameters(), self.learning_rate, weight_decay=self.weight_decay, fused=True
        )

    def create_loss(self, labels: Labels, device: str) -> LossFunction:
        weights = compute_effective_number_weights(labels.counts).to(device)
        return partial(compute_dice_focal_loss, weights=weights)

    def get_lr_factor(self, progress: float) -> float:
        return min(progress / _WARMUP_FRACTION, (1 + math.cos(math.pi * progress)) / 2)


class UnetPlusPlus(SegmentationLearner, BackboneLearner):
    """U-Net++ on an ImageNet EfficientNet-B2, with Dice and focal loss."""

    architecture: str = "unetplusplus"
    encoder: str = "efficientnet_b2.ra_in1k"
    dropout_before: Literal["head", "decoder"] = "head"

    def build(self, inputs: ModelInputs, classes: int) -> Segmenter:
        size = max(self.get_input_size(inputs), _MIN_INPUT_SIZES.get(self.architecture, 0))
        net = self._create_network(classes, size)
        if self.architecture == "unetplusplus":
            replace_decoder_blocks(net.decoder)
        model = Segmenter(inputs, net, size, self.dropout, self.dropout_before == "decoder")
        return model.move_to_device()

    def _create_network(self, class_count: int, size: int) -> Any:
        if self.architecture not in smp.MODEL_ARCHITECTURES_MAPPING:
            raise StudyError(
                f"unknown training.architecture {self.architecture!r}; choose from "
                f"{', '.join(smp.MODEL_ARCHITECTURES_MAPPING)}"
            )
        options = self._get_dpt_options(size) if self.architecture == "dpt" else {}
        create_model = partial(
            smp.create_model,
            self.architecture,
            f"tu-{self.encoder}",
            classes=class_count,
            **options,
        )
        try:
            if not self.pretrained:
                return create_model(encoder_weights=None)  # False would load the weights too
            with load_timm_weights(self.backbone_config, WEIGHTS_KEY) as arguments:
                return create_model(encoder_weights=True, **arguments)
        except (RuntimeError, TypeError, ValueError) as error:
            raise StudyError(
                f"{self.architecture} cannot be built on {self.encoder}: {error}\n"
                "Choose another training.encoder or training.architecture"
            ) from error

    def _get_dpt_options(self, size: int) -> dict[str, Any]:
        """Return DPT arguments that remove timm's classifier and set a ViT's input to `size`."""
        if getattr(timm.models.get_pretrained_cfg(self.encoder), "fixed_input_size", False):
            return {"num_classes": 0, "img_size": size}
        return {"num_classes": 0, "decoder_readout": "ignore"}  # the encoder has no class token
