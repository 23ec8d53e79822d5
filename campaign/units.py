"""The properties of each unit type that a campaign can suggest."""

from dataclasses import dataclass


@dataclass(frozen=True)
class UnitType:
    """The plural name, CSV columns and annotation mode of one unit type."""

    plural: str
    location_columns: tuple[str, ...]  # the fields of `Location` that suggestions.csv lists
    has_rois: bool = False  # annotated with polygons in ROIs, and not on the labelling page
    is_patient: bool = False  # pending as a whole, until the patient has more labels


UNIT_TYPES = {
    "patient": UnitType("patients", ("patient",), has_rois=True, is_patient=True),
    "tile": UnitType("tiles", ("patient", "slide", "x", "y", "side"), has_rois=True),
    "point": UnitType("points", ("patient", "slide", "x", "y")),
    "patch": UnitType("patches", ("patient", "slide")),
}
