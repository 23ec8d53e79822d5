"""Runs one round of a campaign: selects the next batch and exports it for the annotators."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import numpy as np

from pathal.benchmark.config.loading import RawConfig, merge_configs
from pathal.benchmark.config.schema import Config, Role, get_keys_with_role
from pathal.benchmark.engine.tasks import get_unit_type
from pathal.benchmark.learners.probe.learner import Probe
from pathal.benchmark.learners.probe.stain_offsets import load_recolored_copies
from pathal.campaign.evaluation import Evaluation
from pathal.campaign.export import (
    MAX_QUESTION_COUNT,
    SUGGESTIONS_FILE,
    ExportResult,
    FileContents,
    build_batch_files,
    build_tie_files,
    format_suggestions_csv,
    rewrite_batch_files,
    write_batch_files,
)
from pathal.campaign.pending import PendingTracker
from pathal.campaign.project import (
    Project,
    extract_persistent_settings,
    load_project,
    merge_stored_patch_settings,
    resolve_config,
)
from pathal.campaign.selection import BATCH_SELECTORS, get_eligible_mask
from pathal.campaign.state import (
    Batch,
    Campaign,
    check_no_missing_patients,
    get_recorded_patients,
    lock_state_file,
    resolve_patient_ids,
)
from pathal.campaign.tile_sample import TileSample, get_default_sample_size, sample_tiles
from pathal.campaign.train import build_evaluation_sets, evaluate_project
from pathal.campaign.units import UNIT_TYPES
from pathal.common.errors import StudyError
from pathal.common.hashing import hash_values
from pathal.common.types import IndexArray

_DEFAULT_RANDOM_FRACTION = 0.2
_DEFAULT_ROI_COUNT, _DEFAULT_QUESTION_COUNT = 10, 100
# The data and the strategy are hashed by content. `first_seed` is the seed of a campaign.
_UNHASHED_KEYS = {"data", *get_keys_with_role(Role.RUN_CONTROL)} - {"first_seed"}


@dataclass(frozen=True)
class SuggestRequest:
    """The options of `pathal suggest`."""

    count: int | None  # by default 10 patients or tiles, or 100 points or patches
    exclude: list[str]
    release: list[str]
    another: bool = False
    random_share: float | None = None  # by default 0.2, or 0 if the test patients suffice
    same_scans: list[str] = field(default_factory=list)
    sample_size: int | None = None  # candidate tiles or patches; the default depends on their size


@dataclass(frozen=True)
class SuggestResult:
    """The batch, evaluation and export result of one `pathal suggest` call."""

    project: Project
    directory: Path
    output_directory: Path
    batch: Batch  # `batch.asked` is empty if no candidate is left
    previous_batches: list[Batch]
    excluded_patients: list[str]
    tracker: PendingTracker
    evaluation: Evaluation | None
    export_result: ExportResult
    is_repeat: bool  # nothing changed, so `batch` is the last batch again
    next_tiles: IndexArray  # the tiles of `batch`, and the next batch's candidates


@dataclass(frozen=True)
class BatchRequest:
    """The size of a batch, the fraction of it that is random, and its candidate tile count."""

    count: int
    random_fraction: float
    sample_size: int


def suggest_batch(
    directory: Path,
    request: SuggestRequest,
    settings: RawConfig,
    output_directory: Path,
    state_path: Path,
) -> SuggestResult:
    """Select the next batch, export it to `output_directory` and record it in `state_path`.

    If no input has changed since the last batch, that batch is written again, unless
    `request.another` is set.

    Args:
        directory: Contains manifest.csv and dataset.toml, or patches.
        request: The batch size, and the patients to exclude or release.
        settings: Config overrides.
        output_directory: Receives suggestions.csv, and the labelling page or the ROIs.
        state_path: The campaign's state file, which is created or updated.

    Raises:
        PathalError: An input is invalid, or a user's file would be overwritten.
    """
    if not directory.is_dir():
        raise StudyError(f"{directory}: no such directory")
    with lock_state_file(state_path):
        campaign = Campaign.from_file(state_path)
        settings = merge_stored_patch_settings(settings, campaign.settings)
        if campaign.batches and (unit := campaign.batches[-1].unit) != "patch":
            settings = merge_configs({"budget": {"query": unit}}, settings)
        config = resolve_config(directory, settings)
        count = _resolve_count(request.count, config)
        project = load_project(directory, config, campaign, state_path, request.same_scans)
        store, mapper = project.store, project.coordinate_mapper
        batch_request = BatchRequest(
            count,
            _resolve_random_fraction(request, project, campaign),
            request.sample_size or get_default_sample_size(store.tile_size),
        )
        released_patients = _apply_exclusions(request, batch_request, project, campaign)
        check_no_missing_patients(campaign, _get_patients(project), state_path)
        tracker = PendingTracker(store.tiles, mapper, project.answered_indices, campaign.excluded)

        is_repeat = not request.another and _is_unchanged(batch_request, project, campaign)
        with project.trainer.manage_cache():
            if is_repeat:
                *previous_batches, batch = campaign.batches
                evaluation = evaluate_project(
                    project,
                    previous_batches,
                    lambda: project.trainer.train_model(project.training_annotation),
                )
            else:
                previous_batches = campaign.batches
                batch, evaluation = _create_batch(batch_request, project, campaign, tracker)
                batch.release_option = released_patients
                batch.settings = extract_persistent_settings(settings)

        batch.output_directory = str(output_directory.resolve())
        files: FileContents = {SUGGESTIONS_FILE: batch.table}
        if batch.asked:
            campaign.batches = [*previous_batches, batch]
            files = build_batch_files(campaign.batches, project)
        files = {**files, **build_tie_files(project)}
        write_files = rewrite_batch_files if is_repeat else write_batch_files
        export_result = write_files(output_directory, files, previous_batches, tracker)
        campaign.write_file(state_path)
    return SuggestResult(
        project=project,
        directory=directory,
        output_directory=output_directory,
        batch=batch,
        previous_batches=previous_batches,
        excluded_patients=campaign.excluded,
        tracker=tracker,
        evaluation=evaluation,
        export_result=export_result,
        is_repeat=is_repeat,
        next_tiles=_list_next_tiles(batch, batch_request, project, campaign),
    )


def prepare_next_batch(result: SuggestResult) -> None:
    """Cache the pixels and features of `result.next_tiles`. This step can be interrupted."""
    project = result.project
    tiles = project.store.images.extract_tiles(result.next_tiles)
    if project.uses_features and len(tiles):
        project.inputs.encode_tiles(tiles)
    learner = project.trainer.trainer.learner
    if isinstance(learner, Probe) and learner.stain_copies and len(tiles):
        labels = project.trainer.build_labels(project.training_annotation).drop_unlabelled_tiles()
        asked_tiles = np.intersect1d(_find_asked_tiles(result.batch, project), tiles)
        if len(labelled_tiles := np.union1d(labels.tiles, asked_tiles)):
            load_recolored_copies(project.inputs, labelled_tiles, learner.stain_copies)


def _list_next_tiles(
    batch: Batch, request: BatchRequest, project: Project, campaign: Campaign
) -> IndexArray:
    if not batch.asked:
        return np.zeros(0, np.intp)
    candidate_tiles = _sample_candidate_tiles(request, project, campaign).tiles
    return np.union1d(_find_asked_tiles(batch, project), candidate_tiles)


def _find_asked_tiles(batch: Batch, project: Project) -> IndexArray:
    mapper = project.coordinate_mapper
    if UNIT_TYPES[batch.unit].has_rois:
        return mapper.find_overlapping_tiles(batch.asked)
    return mapper.find_point_indices(batch.asked) // mapper.tile_size**2


def _sample_candidate_tiles(
    request: BatchRequest, project: Project, campaign: Campaign
) -> TileSample:
    tiles, seed = project.store.tiles, project.config.first_seed
    is_open = get_eligible_mask(project, campaign.excluded) & ~tiles.done.to_numpy(bool)
    return sample_tiles(tiles, is_open, request.sample_size, seed, campaign.tile_cursor)


def _resolve_count(count: int | None, config: Config) -> int:
    has_rois = UNIT_TYPES[get_unit_type(config)].has_rois
    count = count or (_DEFAULT_ROI_COUNT if has_rois else _DEFAULT_QUESTION_COUNT)
    if not has_rois and count > MAX_QUESTION_COUNT:
        raise StudyError(
            f"-n {count}: a labelling page takes at most {MAX_QUESTION_COUNT:,} questions"
        )
    return count


def _resolve_random_fraction(
    request: SuggestRequest, project: Project, campaign: Campaign
) -> float:
    if request.random_share is not None:
        return request.random_share
    is_needed = any(s.is_random_sample for s in build_evaluation_sets(project, campaign.batches))
    return _DEFAULT_RANDOM_FRACTION if is_needed else 0


def _apply_exclusions(
    request: SuggestRequest, batch_request: BatchRequest, project: Project, campaign: Campaign
) -> list[str]:
    """Apply --exclude and --release to `campaign`, and return the released patients."""
    patients = _get_patients(project)
    released = resolve_patient_ids(request.release, patients | get_recorded_patients(campaign))
    excluded = resolve_patient_ids(request.exclude, patients)
    campaign.exclude_patients(excluded)
    # A repeated command must not release its patients from the batch that it created.
    is_repeat = not request.another and _is_unchanged(batch_request, project, campaign)
    if not (is_repeat and set(released) <= set(campaign.batches[-1].release_option)):
        campaign.release_patients(released)
        campaign.exclude_patients(excluded)
    return released


def _get_patients(project: Project) -> set[str]:
    return {entry.patient for entry in project.catalog.entries}


def _is_unchanged(request: BatchRequest, project: Project, campaign: Campaign) -> bool:
    batches = campaign.batches
    return bool(batches) and batches[-1].key == _hash_batch_inputs(request, project, campaign)


def _hash_batch_inputs(request: BatchRequest, project: Project, campaign: Campaign) -> str:
    """Hash the inputs that determine the next batch, except for the previous batches."""
    provenance = project.provenance
    config = {
        key: value for key, value in provenance["config"].items() if key not in _UNHASHED_KEYS
    }
    config["encoder"] = config["encoder"] | {"weights": None}
    config["runtime"] = config["runtime"] | {"threads": None}
    return hash_values(
        config,
        provenance["fingerprints"],
        provenance["strategies"],
        request.count,
        request.random_fraction,
        request.sample_size,
        campaign.excluded,
        sorted(patient for batch in campaign.batches for patient in batch.released),
    )


def _create_batch(
    request: BatchRequest, project: Project, campaign: Campaign, tracker: PendingTracker
) -> tuple[Batch, Evaluation | None]:
    """Select a new batch for `request`, and evaluate the model used for the selection."""
    config, tiles = project.config, project.store.tiles
    selector_class = BATCH_SELECTORS[get_unit_type(config)]
    unit = selector_class.unit_type
    lazy_model = project.trainer.create_selection_model(project.training_annotation)
    # The part of the random budget that the last batch could not spend carries over.
    remainders = [batch.sample_owed for batch in campaign.batches if batch.unit == unit]
    random_credit = request.random_fraction * request.count + sum(remainders[-1:])
    random_budget = min(int(random_credit + 1e-9), request.count)
    strategy_name = config.strategies[0]
    if not lazy_model.round and not UNIT_TYPES[unit].has_rois:  # the initial set, as in a study
        strategy_name = config.budget.first
        if strategy_name == "random":
            random_budget = request.count

    tile_sample = _sample_candidate_tiles(request, project, campaign)
    selector = selector_class(project, campaign, tracker, lazy_model, strategy_name, tile_sample)
    selection = selector.select_batch(request.count, random_budget)
    # Patches are never scored on test patients, so the missing non-target class has no effect.
    evaluation = evaluate_project(project, campaign.batches, lambda: lazy_model.model)

    locations = [suggestion.location for suggestion in selection.suggestions]
    patients = list(dict.fromkeys(location.patient for location in locations))
    rois = [tile for suggestion in selection.suggestions for tile in suggestion.boxes]
    asked = project.coordinate_mapper.get_tile_locations(rois) if rois else locations
    batch = Batch(
        date=datetime.now(UTC).isoformat(timespec="seconds"),
        key=_hash_batch_inputs(request, project, campaign),
        patients=patients,
        trained_on=sorted(set(tiles.patient.iloc[project.training_annotation.tiles])),
        provenance=project.provenance,
        unit=unit,
        asked=project.label_contexts.add_image_hashes(asked),
        outlined=tracker.count_labelled_pixels(patients) if UNIT_TYPES[unit].is_patient else {},
        sample=project.label_contexts.add_image_hashes(selection.sample),
        sample_owed=max(0, np.round(random_credit - selection.sample_cost, 6)),
        table=format_suggestions_csv(unit, selection.suggestions, tiles),
        quality=evaluation.quality if evaluation else None,
        choices=list(project.answer_choices),
        tile_size=project.store.tile_size,
        tile_cursor=tile_sample.next_cursor
        if random_budget < request.count
        else campaign.tile_cursor,
    )
    return batch, evaluation
