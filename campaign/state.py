"""The state file of a campaign, campaign.json: its batches, their inputs and their scores.

The field names of the models in this module are stored keys.
"""

import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, Final, Literal

from filelock import FileLock
from pydantic import BaseModel, ConfigDict, ValidationError

from pathal.common.atomic_io import write_text_atomically
from pathal.common.errors import StudyError, check_file_size, format_truncated_list
from pathal.common.identifiers import IdMatcher
from pathal.common.validation import format_validation_error

FORMAT: Final = 3
NON_TARGET_CLASS = "none of these"
_MAX_MEGABYTES = 500

Unit = Literal["patient", "tile", "point", "patch"]


class Location(BaseModel):
    """A patient, a patch, a point or a square ROI. Coordinates are level-0 pixels."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    patient: str
    slide: str = ""
    x: int = 0
    y: int = 0
    side: int = 0  # edge length of an ROI; 0 for other locations
    outlined: int = 0  # labelled pixel count of an ROI when it was suggested
    image_hash: str = ""  # of the slide when it was suggested; added in format 3


class Interval(BaseModel):
    """A point estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float


class Quality(BaseModel):
    """The evaluation scores of one model."""

    metric: str
    mean: Interval
    by_class: dict[str, Interval | None]  # None for a class without evaluation labels
    learned_from: str
    scored_on: str


class Batch(BaseModel):
    """The suggestions of one `pathal suggest` call, and the inputs that determined them."""

    model_config = ConfigDict(extra="forbid")

    date: str
    key: str  # digest of the inputs
    patients: list[str]  # in rank order
    released: list[str] = []  # the `patients` that are no longer pending
    trained_on: list[str]
    provenance: dict[str, Any]  # same structure as in study.json
    # The following fields were added in format 2.
    unit: Unit = "patient"
    asked: list[Location] = []  # points, patches or ROIs, in rank order
    outlined: dict[str, int] = {}  # labelled pixel count of each patient when it was suggested
    sample: list[Location] = []  # the random sample; its labelled units are not in `asked`
    sample_owed: float = 0  # random budget that was below the cost of a unit and is carried over
    release_option: list[str] = []  # the values of --release
    settings: dict[str, Any] = {}  # the command's settings that define the model
    table: str = ""  # contents of suggestions.csv
    quality: Quality | None = None  # of the model that selected this batch
    # The following fields were added in format 3.
    choices: list[str] = []  # the classes that the annotators were offered
    tile_size: int = 0  # defines the pixels that `Location.outlined` counts; 0 if unknown
    output_directory: str = ""
    tile_cursor: float = 0  # the `cursor` of `sample_tiles` for the next batch's candidates


class Campaign(BaseModel):
    """The contents of campaign.json."""

    model_config = ConfigDict(extra="forbid")

    format: Literal[1, 2, 3]
    excluded: list[str] = []
    batches: list[Batch] = []
    # The following fields were added in format 3.
    label_contexts: dict[str, dict[str, str]] = {}  # choices -> label key -> image hash
    same_scans: list[str] = []  # hashes of images to which all labels of their slide apply

    @classmethod
    def from_file(cls, path: Path) -> Campaign:
        """Read the state at `path`, or return an empty campaign if `path` does not exist.

        Raises:
            StudyError: If the file is unreadable, is corrupt or has a newer format.
        """
        if not path.exists():
            return cls(format=FORMAT)
        with StudyError.wrap_file_errors(path):
            check_file_size(path, _MAX_MEGABYTES)
            content = path.read_bytes()
        try:
            campaign = cls.model_validate(json.loads(content))
        except ValidationError as error:
            first_error = error.errors()[0]
            if first_error["loc"] == ("format",) and isinstance(first_error["input"], int):
                raise StudyError(
                    f"{path}: has format {first_error['input']}, and this version reads formats "
                    f"up to {FORMAT}; upgrade pathal"
                ) from error
            cause = format_validation_error(error, cls).splitlines()[0]
            raise _create_corrupt_state_error(path, cause) from error
        except (ValueError, RecursionError) as error:
            raise _create_corrupt_state_error(path, "invalid JSON") from error
        if campaign.format < FORMAT:
            for batch in campaign.batches:
                _migrate_batch(batch)
        return campaign

    def write_file(self, path: Path) -> None:
        """Write the state to `path` atomically, in the current format."""
        state = self.model_copy(update={"format": FORMAT})
        write_text_atomically(path, state.model_dump_json(indent=1, exclude_defaults=True) + "\n")

    def release_patients(self, patients: list[str]) -> None:
        """Mark `patients` as neither excluded nor pending."""
        self.excluded = sorted(set(self.excluded) - set(patients))
        for batch in self.batches:
            batch.released = sorted({*batch.released, *patients} & set(batch.patients))

    def exclude_patients(self, patients: list[str]) -> None:
        self.excluded = sorted({*self.excluded, *patients})

    @property
    def tile_cursor(self) -> float:
        """The `cursor` argument of `sample_tiles` for the next batch's candidates, in [0, 1)."""
        return self.batches[-1].tile_cursor if self.batches else 0

    @property
    def settings(self) -> dict[str, Any]:
        """The model settings of the last batch."""
        return self.batches[-1].settings if self.batches else {}


def _migrate_batch(batch: Batch) -> None:
    """Set `tile_size` and `choices` of a format 1 or 2 `batch` from its provenance."""
    facts = batch.provenance.get("facts", {})
    batch.tile_size = facts.get("tiling", {}).get("tile_size", 0)
    batch.choices = list(facts.get("classes", []))
    if batch.choices and batch.unit == "patch":
        batch.choices.append(NON_TARGET_CLASS)


def lock_state_file(path: Path) -> FileLock:
    """Return the file lock that serializes updates of the state file at `path`."""
    return FileLock(path.with_name(f".{path.name}.lock"))


def _create_corrupt_state_error(path: Path, cause: str) -> StudyError:
    return StudyError(
        f"{path}: corrupt, or not a campaign state file ({cause}). Restore it from a backup, or "
        "move it away to start a new one. A new state file retains the annotations and answers, "
        "but loses the random sample and the lists of pending and excluded patients."
    )


def update_id_spellings(
    campaign: Campaign, patients: Collection[str], slides: Collection[str]
) -> list[str]:
    """Rewrite the IDs in `campaign` to their spelling in `patients` and `slides` (007 to 7).

    Returns:
        A warning that lists the changed IDs, or an empty list if none changed.
    """
    patient_matcher, slide_matcher = IdMatcher(patients), IdMatcher(slides)
    changes: set[str] = set()

    def update_id(old_id: str, matcher: IdMatcher = patient_matcher) -> str:
        new_id = matcher.find_match(old_id) or old_id
        if new_id != old_id:
            changes.add(f"{old_id} is now {new_id}")
        return new_id

    def update_location(location: Location) -> Location:
        patient, slide = update_id(location.patient), update_id(location.slide, slide_matcher)
        return location.model_copy(update={"patient": patient, "slide": slide})

    campaign.excluded = sorted(set(map(update_id, campaign.excluded)))
    for batch in campaign.batches:
        for ids in (batch.patients, batch.released, batch.trained_on, batch.release_option):
            ids[:] = map(update_id, ids)
        for locations in (batch.asked, batch.sample):
            locations[:] = map(update_location, locations)
        batch.outlined = {update_id(patient): count for patient, count in batch.outlined.items()}
    if not changes:
        return []
    return [f"IDs whose spelling has changed: {format_truncated_list(sorted(changes))}."]


def resolve_patient_ids(requested_ids: list[str], patients: Collection[str]) -> list[str]:
    """Return `requested_ids` as spelled in `patients`; raise StudyError for an unknown ID."""
    if not requested_ids:
        return []
    matcher = IdMatcher(patients)
    if unknown_ids := [name for name in requested_ids if matcher.find_match(name) is None]:
        raise StudyError(f"the manifest has no patient {format_truncated_list(unknown_ids)}")
    return [matcher.find_match(name) or name for name in requested_ids]


def get_recorded_patients(campaign: Campaign) -> set[str]:
    """Return every patient that `campaign` has excluded, suggested or released."""
    return set(campaign.excluded).union(*(b.patients + b.release_option for b in campaign.batches))


def check_no_missing_patients(
    campaign: Campaign, patients: Collection[str], state_path: Path
) -> None:
    """Raise StudyError if an excluded or pending patient is not in `patients`.

    Such a patient may have been renamed, and would then be suggested under the new ID.
    """
    pending: set[str] = set()
    for batch in campaign.batches:
        pending -= set(batch.trained_on)
        pending |= set(batch.patients) - set(batch.released)
    if missing := sorted((pending | set(campaign.excluded)) - set(patients)):
        options = " ".join(f"--release {patient}" for patient in missing[:8])
        raise StudyError(
            f"{state_path}: these excluded or suggested patients are no longer in the dataset: "
            f"{format_truncated_list(missing)}. Restore their IDs, or run once with `{options}` to "
            "remove them from the state. To keep a renamed patient excluded, also --exclude the "
            "new ID."
        )
