"""The interfaces through which a model reads tiles, from the tile store or from memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch
from torch import Tensor

from pathal.benchmark.learners.encoders.pca import PcaProjection
from pathal.common.types import IndexArray, UInt8Array
from pathal.datasets.tile_store import TileImages
from pathal.datasets.wsi.image_ops import resize_image

type PcaFeatureName = Literal["context", "tokens"]
type FeatureName = Literal["pooled", "fine_colors", "coarse_colors"] | PcaFeatureName


class ImageSource(Protocol):
    """Square RGB tiles, addressed by tile index."""

    @property
    def size(self) -> int:
        """The edge length of a tile in pixels."""

    def __getitem__(self, tile: int) -> UInt8Array:
        """Return the image with index `tile`, as uint8 of shape (size, size, 3)."""

    def load(self, tiles: IndexArray, size: int, device: str = "cpu") -> Tensor:
        """Load a batch of images.

        Args:
            tiles: Tile indices, of shape (N,).
            size: The edge length that the images are resized to.
            device: The device of the result.

        Returns:
            A uint8 tensor of shape (N, 3, size, size), in the channels-last memory format.
        """


class FeatureSource(Protocol):
    """The features of a frozen encoder, addressed by tile index.

    The features of one tile are as follows. The last three exist for segmentation only.

    - `pooled`: float16 (channel,). The encoder's pooled output.
    - `context`: float16 (component,). The PCA of the class and mean tokens at four depths.
    - `tokens`: float16 (token, component). The PCA of the middle and the last layer's tokens.
    - `fine_colors`: uint8 (grid element, 8). Color features for each square of 4 x 4 pixels.
    - `coarse_colors`: uint8 (token, 7). Color features for each token.
    """

    @property
    def reduction(self) -> PcaProjection:
        """The PCA means and axes, in a mapping that `safetensors.torch.save_file` accepts."""

    @property
    def token_grid_size(self) -> int:
        """The edge length of a tile's token grid. It may be unknown until a tile is loaded."""

    def get_component_count(self, name: PcaFeatureName) -> int:
        """Return the number of principal components of feature `name`, without reading a tile."""

    def load(
        self,
        name: FeatureName,
        tiles: IndexArray,
        columns: IndexArray | None = None,
        device: str = "cpu",
    ) -> Tensor:
        """Load one feature for a batch of tiles.

        Args:
            name: The feature.
            tiles: Tile indices, of shape (N,).
            columns: Indices into the first axis of each tile's feature, of shape (N, K). By
                default, the whole feature is loaded.
            device: The device of the result.

        Returns:
            A tensor of shape (N, ...) in the feature's dtype, or (N, K, ...) with `columns`.
        """


@dataclass(frozen=True)
class ArrayImages:
    """An `ImageSource` for the NumPy images of a tile store or of a dictionary."""

    size: int
    _arrays: TileImages | Mapping[int, UInt8Array]

    def __len__(self) -> int:
        return len(self._arrays)

    def __getitem__(self, tile: int) -> UInt8Array:
        return self._arrays[int(tile)]

    def load(self, tiles: IndexArray, size: int, device: str = "cpu") -> Tensor:
        """Return `tiles`, resized to `size`, as uint8 of shape (N, 3, size, size) on `device`."""
        batch = torch.from_numpy(np.stack([resize_image(self[tile], size, size) for tile in tiles]))
        return copy_to_device(batch, device).permute(0, 3, 1, 2)


def copy_to_device(tensor: Tensor, device: str) -> Tensor:
    """Return `tensor` on `device`. A copy from the CPU to a CUDA device is asynchronous."""
    if device == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)
