"""Adapts a user's segmentation `nn.Module`, such as one from smp or MONAI, to a learner."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from pathal.benchmark.learners.contract import ModelInputs
from pathal.benchmark.learners.device import create_autocast
from pathal.benchmark.learners.networks.base import Network
from pathal.benchmark.learners.networks.segmentation import SegmentationLearner, split_into_chunks
from pathal.benchmark.learners.uncertainty import create_dropout_masks
from pathal.common.errors import StudyError

_IMAGENET_NORMALIZATION = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


class ModuleSegmenter(Network):
    """Wraps the segmentation module `net`, and applies channel dropout before its head.

    The head is the last convolution that the module calls, not counting those that only refine
    class scores. Its input also provides the embeddings.
    """

    def __init__(
        self, inputs: ModelInputs, net: nn.Module, size: int, class_count: int, dropout: float
    ) -> None:
        super().__init__(inputs, size, _IMAGENET_NORMALIZATION)
        self.net, self._dropout = net, dropout  # `net` is a `state_dict` key of saved models
        self.inference_thread_count = 1  # each call registers a hook on the shared head
        self.to(self.runtime.device).eval()
        self._head_name, self._head_channel_count = self._find_head(class_count)

    def forward(self, batch: Tensor) -> Tensor:
        dropout = partial(functional.dropout2d, p=self._dropout, training=self.training)
        return self._run_with_hook(batch, dropout)[0]

    def embed(self, batch: Tensor) -> Tensor:
        return self.last_layer(batch)[1].float().mean((2, 3))

    def last_layer(self, batch: Tensor) -> tuple[Tensor, Tensor]:
        return self._run_with_hook(batch, lambda maps: maps)

    def sample(self, batch: Tensor, passes: int, seed: int) -> Iterator[Tensor]:
        def run_pass(mask: Tensor) -> Tensor:
            return self._run_with_hook(batch, lambda maps: maps * mask.to(maps.dtype))[0]

        masks = create_dropout_masks(passes, self._head_channel_count, self._dropout, seed)
        return split_into_chunks(list(map(run_pass, masks.to(batch.device)[..., None, None])))

    def _run_module(self, batch: Tensor) -> Any:
        with create_autocast(self.runtime):
            # A module that calls `view` may fail in the channels-last memory format.
            return self.net(self.normalize_images(batch).contiguous())

    def _run_with_hook(
        self, batch: Tensor, transform: Callable[[Tensor], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the logits with `transform` applied to the head's input, and that input."""
        head_inputs = []

        def transform_input(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
            head_inputs.append(arguments[0])
            return transform(arguments[0]), *arguments[1:]

        with self.net.get_submodule(self._head_name).register_forward_pre_hook(transform_input):
            return self._run_module(batch), head_inputs[-1]

    @torch.no_grad()
    def _find_head(self, class_count: int) -> tuple[str, int]:
        """Run the module on one image. Return its head's name and input channel count."""
        calls: list[tuple[str, int]] = []
        image = torch.zeros(1, 3, self.size, self.size, device=self.runtime.device)
        with ExitStack() as hooks:
            for name, layer in self.net.named_modules():
                if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                    call = name, layer.in_channels
                    hook = layer.register_forward_pre_hook(lambda *_, call=call: calls.append(call))
                    hooks.enter_context(hook)
            output = self._run_module(image)
        expected_shape = 1, class_count, self.size, self.size
        actual = tuple(output.shape) if isinstance(output, Tensor) else type(output).__name__
        if actual != expected_shape:
            raise ValueError(f"its module returns {actual}, not logits of shape {expected_shape}")
        if not calls:
            raise ValueError("its module calls no Conv2d or ConvTranspose2d")
        return max(reversed(calls), key=lambda call: call[1] != class_count)


class ModuleLearner(SegmentationLearner):
    """The training of `unetpp`, for the module that `create_module(class_count)` returns."""

    create_module: ClassVar[Callable[[int], object]]

    def build(self, inputs: ModelInputs, classes: int) -> ModuleSegmenter:
        try:
            net = type(self).create_module(classes)
            if not isinstance(net, nn.Module):
                raise TypeError(f"it returns {type(net).__name__}, not a torch.nn.Module")
            return ModuleSegmenter(inputs, net, self.get_input_size(inputs), classes, self.dropout)
        except Exception as error:
            call = f"{type(self).__name__}({classes})"
            raise StudyError(f"learner {call} failed: {type(error).__name__}: {error}") from error


@cache
def create_learner_class(function: Callable[[int], object], name: str, module_name: str) -> type:
    """Return a `ModuleLearner` for `function`, as the class `name` of the module `module_name`."""
    namespace = {"__module__": module_name, "create_module": staticmethod(function)}
    return type(name, (ModuleLearner,), namespace)
