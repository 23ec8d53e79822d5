"""The `[report]` settings, which select what a report shows and how it is formatted."""

from collections.abc import Collection
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, field_validator
lazy from matplotlib.colors import is_color_like

from pathal.common.errors import ReportError, format_truncated_list
from pathal.common.study_format import flatten_config
from pathal.common.types import BaseConfig, NameList, parse_list

_COLUMN_WIDTHS_MM = {"lncs": 122.0, "ieee": 88.5}
_MIN_WIDTH_MM, _MAX_WIDTH_MM = 80, 300


class ReportOptions(BaseConfig):
    """The options of `write_report` and `write_comparison`.

    A strategy may be given as `Name` or as `file.py:Name`.

    Attributes:
        thresholds: The scores in the efficiency table; by default, round numbers in the range
            of the learning curves.
        cohort: The cohort to report on: "test", "validation" or the name of an external cohort.
        strategies: The strategies to include, in order; by default all, sorted best first.
        against: The control that the other strategies are tested against; by default "random".
        names: The display name of each strategy.
        colours: The Matplotlib color of each strategy.
        budget: The budget of the tables and figures that show one round; by default the last.
        metric: The score, such as "iou"; by default "dice" or "accuracy".
        decimals: The number of decimals of a score.
        errorbar: What follows ± after a mean: "ci" for the margin of its 95% interval, "sd" for
            the standard deviation over seeds, or "none". A paired difference always has "ci".
        width: The printed width of tables and figures, in millimetres, or "lncs" or "ieee".
    """

    thresholds: Annotated[list[float], BeforeValidator(parse_list)] = []
    cohort: str = "test"
    strategies: NameList = []
    against: str | None = None
    names: dict[str, str] = {}
    colours: dict[str, str] = {}
    budget: int | None = Field(None, gt=0)
    metric: str | None = None
    decimals: int = Field(3, ge=1, le=6)
    errorbar: Literal["ci", "sd", "none"] = "ci"
    width: float | str = "lncs"

    @field_validator("width")
    @classmethod
    def _parse_width(cls, width: float | str) -> float | str:
        if (name := str(width).lower()) in _COLUMN_WIDTHS_MM:
            return name
        with suppress(ValueError):
            if _MIN_WIDTH_MM <= float(width) <= _MAX_WIDTH_MM:
                return float(width)
        raise ValueError(
            f"expected {', '.join(_COLUMN_WIDTHS_MM)} or {_MIN_WIDTH_MM} to {_MAX_WIDTH_MM} "
            f"millimetres, got {width!r}"
        )

    @field_validator("strategies")
    @classmethod
    def _normalize_strategies(cls, strategies: list[str]) -> list[str]:
        return list(dict.fromkeys(map(_strip_file_prefix, strategies)))

    @field_validator("against")
    @classmethod
    def _normalize_control(cls, against: str | None) -> str | None:
        return _strip_file_prefix(against) if against else None

    @field_validator("names", "colours", mode="before")
    @classmethod
    def _normalize_keys(cls, mapping: Any) -> Any:
        if not isinstance(mapping, dict):
            return mapping
        # TOML parses a strategy name that contains a dot as a nested table.
        return {_strip_file_prefix(key): value for key, value in flatten_config(mapping).items()}

    @field_validator("colours")
    @classmethod
    def _check_colors(cls, colors: dict[str, str]) -> dict[str, str]:
        for color in colors.values():
            if not is_color_like(color):
                raise ValueError(f"invalid colour {color!r}; expected one such as #0072B2 or teal")
        return colors

    @property
    def width_mm(self) -> float:
        """The value of `width` in millimetres, with "lncs" and "ieee" resolved to column widths."""
        return _COLUMN_WIDTHS_MM[self.width] if isinstance(self.width, str) else self.width

    @property
    def score_format(self) -> str:
        """The format specification of a score."""
        return f".{self.decimals}f"

    def get_display_name(self, strategy: str) -> str:
        """Return the name that the report prints for `strategy`."""
        return self.names.get(strategy) or strategy

    def find_unknown_strategies(self, strategies: Collection[str]) -> list[str]:
        """Return the strategy names in these options that are not in `strategies`."""
        names = [*self.strategies, *self.names, *self.colours]
        if self.against:
            names.append(self.against)
        return [name for name in dict.fromkeys(names) if name not in strategies]

    def check_names(self, strategies: Collection[str], cohorts: Collection[str]) -> None:
        """Raise `ReportError` if these options name anything outside `strategies` or `cohorts`."""
        if unknown_names := self.find_unknown_strategies(strategies):
            raise ReportError(
                f"unknown strategy in the report settings: {format_truncated_list(unknown_names)}; "
                f"choose from {format_truncated_list(strategies, 40)}"
            )
        if self.cohort != "test" and self.cohort not in cohorts:
            raise ReportError(
                f"there is no cohort {self.cohort} to report on; "
                f"choose from {format_truncated_list(cohorts, 40)}"
            )

    def restrict_to_strategies(self, strategies: Collection[str]) -> ReportOptions:
        """Return a copy whose `strategies` and `against` fields are restricted to `strategies`."""
        update = {
            "strategies": [name for name in self.strategies if name in strategies],
            "against": self.against if self.against in strategies else None,
        }
        return self.model_copy(update=update)

    def apply_overrides(self, overrides: ReportOptions) -> ReportOptions:
        """Return a copy with the fields set in `overrides`, merging `names` and `colours`."""
        update = overrides.model_dump(exclude_unset=True)
        update["names"] = self.names | overrides.names
        update["colours"] = self.colours | overrides.colours
        return self.model_copy(update=update)


def _strip_file_prefix(strategy: str) -> str:
    """Convert `file.py:Name` to `Name`, which is the strategy's name in results.csv."""
    return strategy.rpartition(":")[2]
