"""Array type aliases, and the pydantic base class and field types of configurations."""

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, BeforeValidator, ConfigDict

FloatArray = NDArray[np.floating[Any]]
IndexArray = NDArray[np.intp]
BoolArray = NDArray[np.bool_]
UInt8Array = NDArray[np.uint8]


def parse_list(value: Any) -> Any:
    """Convert a comma-separated string or a single number to a list; return other values as is."""
    if isinstance(value, str):
        return [item.strip() for item in value.split(",") if item.strip()]
    return [value] if isinstance(value, int | float) else value


NameList = Annotated[list[str], BeforeValidator(parse_list)]


class BaseConfig(BaseModel):
    """An immutable pydantic model that rejects unknown keys and non-finite numbers."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)
