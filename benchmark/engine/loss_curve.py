"""Records the loss of each training step without synchronizing with the device."""

import numpy as np
import torch
from torch import Tensor

_POINT_COUNT = 10


class LossRecorder:
    """Buffers each step's loss on the training device until `compute_curve` is called."""

    def __init__(self) -> None:
        self._steps: list[int] = []
        self._losses = torch.empty(0)

    def log_loss(self, step: int, loss: Tensor | float) -> None:
        """Record a copy of the scalar `loss` for `step`, so the caller may reuse its tensor."""
        count, loss = len(self._steps), torch.as_tensor(loss)
        if count == len(self._losses):  # many small tensors would fragment the heap
            free_space = torch.empty(max(count, 256), device=loss.device)
            self._losses = torch.cat([self._losses, free_space]) if count else free_space
        self._losses[count] = loss.detach()
        self._steps.append(step)

    def compute_curve(self) -> list[tuple[int, float]]:
        """Return (last step, mean loss) for up to 10 step windows, omitting non-finite means."""
        losses = self._losses.cpu().numpy()
        windows = filter(len, np.array_split(np.arange(len(self._steps)), _POINT_COUNT))
        points = [(int(self._steps[rows[-1]]), float(losses[rows].mean())) for rows in windows]
        return [(step, loss) for step, loss in points if np.isfinite(loss)]
