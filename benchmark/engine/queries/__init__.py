"""The query spaces, by unit type: which units can be annotated, their labels and their cost."""

from pathal.benchmark.engine.queries.points import PointQuerySpace
from pathal.benchmark.engine.queries.tiles import (
    PatchQuerySpace,
    PatientQuerySpace,
    TileGroupQuerySpace,
    TileQuerySpace,
)

TILE_GROUP_QUERY_SPACES: dict[str, type[TileGroupQuerySpace]] = {
    space.unit_type: space for space in (PatientQuerySpace, TileQuerySpace, PatchQuerySpace)
}
QUERY_SPACES: dict[str, type[TileGroupQuerySpace | PointQuerySpace]] = {
    **TILE_GROUP_QUERY_SPACES,
    PointQuerySpace.unit_type: PointQuerySpace,
}
