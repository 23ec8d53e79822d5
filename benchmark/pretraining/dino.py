"""DINO (Caron et al., 2021), built from the components of lightly."""

import copy
import random
import warnings
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import torch
from lightly.loss import DINOLoss
from lightly.models.modules import DINOProjectionHead
from lightly.models.utils import update_momentum
from lightly.transforms.dino_transform import DINOTransform
from lightly.utils.scheduler import cosine_schedule
from PIL import Image
from torch import Tensor, nn

from pathal.benchmark.learners.config import Runtime
from pathal.benchmark.learners.device import create_autocast
from pathal.benchmark.learners.networks.layers import DeterministicResizing
from pathal.datasets.tile_store import TileImages

_PROTOTYPE_COUNT, _LOCAL_VIEW_COUNT, _LOCAL_VIEW_SCALE = 4096, 4, 96 / 224
_WARMUP_FRACTION, _FROZEN_PROTOTYPE_FRACTION = 0.1, 0.01  # fractions of all steps


class MultiCropDataset(torch.utils.data.Dataset[list[Tensor]]):
    """A dataset that returns the augmented global and local DINO views of each tile.

    It is indexed by (tile, seed), so that the views depend on neither workers nor interruptions.
    """

    def __init__(
        self, images: TileImages, size: int, patch_size: int, normalization: Mapping[str, Any]
    ) -> None:
        self._images = images
        self._transform = DINOTransform(
            global_crop_size=size,
            local_crop_size=max(1, round(size * _LOCAL_VIEW_SCALE / patch_size)) * patch_size,
            n_local_views=_LOCAL_VIEW_COUNT,
            vf_prob=0.5,  # tissue has no canonical orientation
            rr_prob=0.5,
            normalize={key: list(normalization[key]) for key in ("mean", "std")},
        )

    def __getitem__(self, index: tuple[int, int]) -> list[Tensor]:
        tile, seed = index
        torch.default_generator.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002 (lightly uses the global generator)
        return cast(list[Tensor], self._transform(Image.fromarray(self._images[tile])))


class Dino(nn.Module):
    """The student and teacher networks of `backbone`, with their loss and optimizer."""

    def __init__(self, backbone: Any, runtime: Runtime) -> None:
        super().__init__()

        def create_head() -> Any:
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                return DINOProjectionHead(
                    backbone.head_hidden_size, 1024, 256, _PROTOTYPE_COUNT, freeze_last_layer=1
                )

        self._head, self._runtime = create_head(), runtime
        self.student = nn.Sequential(backbone, self._head)
        self.teacher = nn.Sequential(copy.deepcopy(backbone), create_head()).requires_grad_(False)
        self.teacher.load_state_dict(self.student.state_dict())
        self.criterion = DINOLoss(_PROTOTYPE_COUNT)
        self.to(runtime.device)
        parameters = [p for p in self.student.parameters() if p.requires_grad]
        groups = [
            {"params": [p for p in parameters if p.dim() > 1], "weight_decay": 0.04},
            {"params": [p for p in parameters if p.dim() <= 1], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, fused=True)

    def run_step(self, views: list[Tensor], step: int, step_count: int, peak_lr: float) -> float:
        """Train on a batch of two global views followed by local views, and return the loss."""
        views = [view.to(self._runtime.device, non_blocking=True) for view in views]
        learning_rate = cosine_schedule(step, step_count, peak_lr, peak_lr / 100)
        for group in self.optimizer.param_groups:
            group["lr"] = learning_rate * min(1, (step + 1) / (_WARMUP_FRACTION * step_count))
        global_views, local_views = torch.cat(views[:2]), torch.cat(views[2:])
        with create_autocast(self._runtime), DeterministicResizing():
            teacher_outputs = self.teacher(global_views).float().chunk(2)
            student_logits = torch.cat([self.student(global_views), self.student(local_views)])
            student_outputs = student_logits.float().chunk(len(views))
        loss = self.criterion(list(teacher_outputs), list(student_outputs))
        self.optimizer.zero_grad()
        loss.backward()
        self._head.cancel_last_layer_gradients(int(step >= _FROZEN_PROTOTYPE_FRACTION * step_count))
        nn.utils.clip_grad_norm_(self.student.parameters(), 3.0)
        self.optimizer.step()
        # A short training needs a lower teacher momentum than the paper's 0.996.
        initial_momentum = min(0.996, max(0.5, 1 - 10 / step_count))
        momentum = cosine_schedule(step, step_count, initial_momentum, 1)
        update_momentum(self.student, self.teacher, momentum)
        return float(loss.detach())
