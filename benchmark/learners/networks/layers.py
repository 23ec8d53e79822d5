"""Equivalent replacements for layers and operators, which are faster or deterministic."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils import fuse_conv_bn_eval
from torch.overrides import TorchFunctionMode


class UpBlock(nn.Module):
    """A faster decoder block for smp's U-Net++, with the same weights and outputs.

    smp upsamples the coarse map by pixel repetition, concatenates the skip connection, and applies
    a 3 x 3 convolution. A 3 x 3 window of repeated pixels contains only 2 x 2 distinct ones. The
    coarse map's term is therefore a transposed convolution, with 4 multiplications per output
    instead of 9, and the upsampled map is never materialized.
    """

    def __init__(self, block: Any) -> None:
        super().__init__()
        self.conv1, self.conv2 = block.conv1, block.conv2

    def forward(self, coarse: Tensor, skip: Tensor | None = None) -> Tensor:
        convolution, norm, activation = self.conv1
        channel_count = coarse.shape[1]
        kernel = _to_transposed_kernel(convolution.weight[:, :channel_count])
        maps = functional.conv_transpose2d(coarse, kernel, stride=2, padding=1)
        if skip is not None and skip.shape[1]:
            maps += functional.conv2d(skip, convolution.weight[:, channel_count:], padding=1)
        output: Tensor = self.conv2(activation(norm(maps)))
        return output


def _to_transposed_kernel(weight: Tensor) -> Tensor:
    """Convert the 3 x 3 kernel `weight` to the 4 x 4 kernel of a transposed convolution.

    On each axis, the taps (a, b, c) become (c, c + b, b + a, a).
    """
    taps = weight.transpose(0, 1).contiguous(memory_format=torch.channels_last).flip(2, 3)
    return functional.avg_pool2d(taps, 2, stride=1, padding=1, divisor_override=1)


def replace_decoder_blocks(decoder: Any) -> None:
    """Replace the blocks of an smp U-Net++ decoder with `UpBlock`s, in place."""
    for name, block in decoder.blocks.items():
        if not block.is_empty and block.conv1[0].in_channels:
            decoder.blocks[name] = UpBlock(block)


class _Float32TrainingConv2d(nn.Conv2d):
    def forward(self, maps: Tensor) -> Tensor:
        if not self.training:
            return super().forward(maps)
        with torch.autocast("cpu", enabled=False):
            return super().forward(maps.float()).to(maps.dtype)


def disable_depthwise_autocast(network: nn.Module) -> None:
    """Make the depthwise convolutions of `network` that are slow in CPU bf16 train in fp32.

    oneDNN has fast bf16 depthwise gradients only for a 3 x 3 kernel with a stride of 1.
    """
    for layer in network.modules():
        if type(layer) is not nn.Conv2d or not 1 < layer.groups == layer.in_channels:
            continue
        if (layer.kernel_size, layer.stride) != ((3, 3), (1, 1)):
            layer.__class__ = _Float32TrainingConv2d


class DeterministicResizing(TorchFunctionMode):
    """Computes adaptive pooling and bicubic, area or antialiased resizing as matrix products.

    The backward passes of these operators have no deterministic CUDA kernels. PSPNet and UPerNet
    pool adaptively, and a ViT resizes its position embedding. Torch itself replaces plain bilinear
    resizing. The mode is used on every device, so that CPU tests cover the GPU's code path.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        options = kwargs or {}
        if func is functional.adaptive_avg_pool2d:
            is_replaced = args[1] not in (1, (1, 1), [1, 1])  # torch computes these as a mean
        else:
            is_smooth = options.get("antialias") or options.get("mode") in ("bicubic", "area")
            is_replaced = func is functional.interpolate and bool(is_smooth)
        if is_replaced and args[0].requires_grad and args[0].dim() == 4:
            return _resize_with_matrices(lambda maps: func(maps, *args[1:], **options), args[0])
        return func(*args, **options)


def _resize_with_matrices(resize: Callable[[Tensor], Tensor], maps: Tensor) -> Tensor:
    """Apply the linear, separable function `resize` to `maps` as two matrix products.

    The matrices are obtained by resizing one-hot rows and one-hot columns.
    """
    height, width = maps.shape[2:]
    with torch.autocast(maps.device.type, enabled=False):
        rows = torch.eye(height, device=maps.device)[None, :, :, None].repeat(1, 1, 1, width)
        columns = torch.eye(width, device=maps.device)[None, :, None].repeat(1, 1, height, 1)
        y_matrix, x_matrix = resize(rows)[0, :, :, 0], resize(columns)[0, :, 0]
        return (y_matrix.T @ maps.float() @ x_matrix).to(maps.dtype)


def _get_class_path(cls: type) -> str:
    return f"{cls.__module__}.{cls.__name__}"


# For each block class, the convolutions whose output is consumed only by a batch norm. The classes
# of timm are identified by path, because importing timm takes seconds.
_EFFICIENTNET_BLOCKS = "timm.models._efficientnet_blocks"
_FUSIBLE_LAYERS = {
    f"{_EFFICIENTNET_BLOCKS}.DepthwiseSeparableConv": {"conv_dw": "bn1", "conv_pw": "bn2"},
    f"{_EFFICIENTNET_BLOCKS}.InvertedResidual": {
        "conv_pw": "bn1",
        "conv_dw": "bn2",
        "conv_pwl": "bn3",
    },
    "timm.models.resnet.BasicBlock": {"conv1": "bn1", "conv2": "bn2"},
    _get_class_path(UpBlock): {"conv2.0": "conv2.1"},
}


@torch.no_grad()
def fuse_batch_norms(network: nn.Module) -> None:
    """Fuse batch norms into the preceding convolutions, in place, for inference only.

    This changes the `state_dict`, so the weights must be loaded first.
    """
    for block in list(network.modules()):
        for conv_name, norm_name in _FUSIBLE_LAYERS.get(_get_class_path(type(block)), {}).items():
            convolution, norm = block.get_submodule(conv_name), block.get_submodule(norm_name)
            if type(convolution) is nn.Conv2d and isinstance(norm, nn.BatchNorm2d):
                block.set_submodule(conv_name, fuse_conv_bn_eval(convolution, norm))
                # Some of timm's batch norms include the activation.
                block.set_submodule(norm_name, getattr(norm, "act", nn.Identity()))
