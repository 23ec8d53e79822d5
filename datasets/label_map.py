"""Mapping from the class names, mask values and colors in label files to label IDs.

A label ID is a class index, or one of the reserved IDs IGNORED, GLASS and UNANNOTATED.
"""

import json
import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from pathal.common.errors import DatasetError, format_truncated_list
from pathal.common.types import UInt8Array

# class -> its names in annotation files, or its mask values, "low..high" ranges, "#rrggbb" colors
LabelMap = Mapping[str, Sequence[str | int]]

BACKGROUND = 0
MAX_CLASSES = 64
SKIPPED = 252  # treated as if it were absent from the label file; never stored
IGNORED = 253  # excluded from training and evaluation
GLASS = 254  # neither annotated nor tissue
UNANNOTATED = 255
_RESERVED_IDS = {"ignore": IGNORED, "erase": UNANNOTATED, "skip": SKIPPED}


def get_class_names(label_map: LabelMap) -> tuple[str, ...]:
    """Return the class names of `label_map`, starting with "background" even if it is unlisted.

    Raises:
        DatasetError: If there are no foreground classes or too many, or one is named "all".
    """
    reserved_names = {"background", *_RESERVED_IDS}
    foreground = [name for name in label_map if normalize_class_name(name) not in reserved_names]
    if not 0 < len(foreground) < MAX_CLASSES:
        raise DatasetError(f"[classes] must name 1 to {MAX_CLASSES - 1} classes besides background")
    if "all" in foreground:
        raise DatasetError("[classes] cannot name a class `all`: results use it for the mean")
    return ("background", *foreground)


class LabelEncoder:
    """Converts the class names and mask values of label files to label IDs.

    Args:
        classes: The study's class names, in index order.
        label_map: The names and values that represent each class in the label files.

    Raises:
        DatasetError: If `label_map` has a key that is not in `classes`, or maps one name or value
            to two classes.
    """

    def __init__(self, classes: Sequence[str], label_map: LabelMap) -> None:
        class_ids = {normalize_class_name(name): index for index, name in enumerate(classes)}
        class_ids |= _RESERVED_IDS
        if unknown := [name for name in label_map if normalize_class_name(name) not in class_ids]:
            raise DatasetError(
                f"no class {format_truncated_list(unknown)} in this study; "
                f"it has {format_truncated_list(classes, 99)}"
            )
        alias_ids: dict[str, int] = {}
        for name, aliases in label_map.items():
            label_id = class_ids[normalize_class_name(name)]
            for alias in aliases:
                if alias_ids.setdefault(normalize_class_name(str(alias)), label_id) != label_id:
                    raise DatasetError(f"[classes] maps {alias!r} to two classes")
        self._label_ids = class_ids | alias_ids
        self._ranges = [
            (int(match[1]), int(match[2]), label_id)
            for alias, label_id in alias_ids.items()
            if (match := re.fullmatch(r"(\d+)\.\.(\d+)", alias))
        ]
        self.has_colors = any(re.fullmatch("#[0-9a-f]{6}", alias) for alias in alias_ids)

    @property
    def zero_label_id(self) -> int:
        """BACKGROUND if the label map assigns the value 0 or black to it, otherwise UNANNOTATED."""
        return BACKGROUND if self.encode_value(0, is_color=True) == BACKGROUND else UNANNOTATED

    def encode_name(self, name: str) -> int | None:
        """Return the label ID of `name`, ignoring case and spacing, or None if it is unknown."""
        return self._label_ids.get(normalize_class_name(name))

    def encode_value(self, value: int, is_color: bool) -> int | None:
        """Return the label ID of a mask value or a 0xRRGGBB color, or None if it is unknown.

        The value 0 is UNANNOTATED unless the label map lists it.
        """
        label_id = self._label_ids.get(_format_value(value, is_color))
        if label_id is None and is_color:
            index = color_to_index(value)
            return None if index is None else self.encode_value(index, is_color=False)
        if label_id is None:
            range_ids = (range_id for low, high, range_id in self._ranges if low <= value <= high)
            label_id = next(range_ids, UNANNOTATED if value == 0 else None)
        return UNANNOTATED if label_id == SKIPPED else label_id

    def encode_mask(self, mask: NDArray[np.integer], is_color: bool) -> UInt8Array:
        """Apply `encode_value` to every element of `mask`.

        Raises:
            ValueError: If `mask` contains values that the label map does not list.
        """
        use_lookup_table = mask.dtype.itemsize <= 2 and mask.dtype.kind == "u"
        values = np.flatnonzero(np.bincount(mask.ravel())) if use_lookup_table else np.unique(mask)
        label_ids = {value: self.encode_value(value, is_color) for value in values.tolist()}
        if unknown := [value for value, label_id in label_ids.items() if label_id is None]:
            names = format_truncated_list(_format_value(value, is_color) for value in unknown)
            raise ValueError(f"mask values that no class has: {names}; add them to [classes]")
        encoded_values = np.array(list(label_ids.values()), np.uint8)
        if not use_lookup_table:
            return encoded_values[np.searchsorted(values, mask)]
        lookup_table = np.zeros(values[-1] + 1, np.uint8)
        lookup_table[values] = encoded_values
        return np.asarray(lookup_table.take(mask))


def color_to_index(color: int) -> int | None:
    """Return the red channel of a 0xRRGGBB `color` that is gray or pure red, otherwise None."""
    red, green, blue = color >> 16, color >> 8 & 0xFF, color & 0xFF
    return red if green == blue and green in (0, red) else None


def guess_reserved_class(name: str) -> str | None:
    """Return "skip", "ignore" or "erase" if annotation tools conventionally use `name` for it."""
    name = normalize_class_name(name)
    if name == "region*":  # QuPath's bounding region around the annotated part of a slide
        return "skip"
    if name.endswith("*") or name in ("ignore", "ignored"):  # QuPath marks ignored classes with *
        return "ignore"
    return "erase" if name in ("exclusion", "exclusions", "exclude", "excluded") else None


def create_unknown_classes_error(names: Iterable[str]) -> ValueError:
    """Create an error that shows the TOML lines that would add `names` to [classes]."""
    lines = [
        f"\n  {_quote_name(guess_reserved_class(name) or name)} = [{_quote_name(name)}]"
        for name in sorted(names)
    ]
    return ValueError(
        "classes that the dataset does not list. Add each name to a class, or to `ignore`, "
        f"`erase` or `skip`, under [classes]:{''.join(lines)}"
    )


def _quote_name(name: str) -> str:
    return json.dumps(name, ensure_ascii=False)


def _format_value(value: int, is_color: bool) -> str:
    return f"#{value:06x}" if is_color else str(value)


def normalize_class_name(name: str) -> str:
    """Case-fold `name` and normalize its whitespace, since QuPath rewrites `A:b` as `A: b`."""
    return ":".join(" ".join(part.split()) for part in name.split(":")).casefold()
