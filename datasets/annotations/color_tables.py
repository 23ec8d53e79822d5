"""Parsing of the class color tables in CVAT's mask exports."""

import re
from pathlib import Path

from pathal.common.errors import DatasetError

_RGB = r"(?P<red>\d{1,3})[, ]+(?P<green>\d{1,3})[, ]+(?P<blue>\d{1,3})"
_LINE_PATTERNS = {  # of the formats "Segmentation mask" or Pascal VOC, and CamVid or Cityscapes
    "labelmap.txt": re.compile(rf"(?P<name>[^#:][^:]*):{_RGB}(:.*)?"),
    "label_colors.txt": re.compile(rf"{_RGB}\s+(?P<name>.+)"),
}
_MAX_MASK_DEPTH = 4  # directories between a mask and its color table


def read_class_colors(mask: Path) -> dict[str, str]:
    """Return the "#rrggbb" color of each class in the table of `mask`, or {} if it has none.

    Black, which marks unpainted pixels, is excluded.

    Raises:
        DatasetError: If the table is unreadable.
    """
    for directory in mask.parents[:_MAX_MASK_DEPTH]:
        for name, pattern in _LINE_PATTERNS.items():
            if (path := directory / name).is_file():
                with DatasetError.wrap_file_errors(path):
                    lines = path.read_text(encoding="utf-8-sig").splitlines()
                    colors = {
                        match["name"]: bytes(map(int, match.group("red", "green", "blue")))
                        for line in lines
                        if (match := pattern.fullmatch(line.strip()))
                    }
                return {key: f"#{color.hex()}" for key, color in colors.items() if any(color)}
    return {}
