"""Formatting of the results of `suggest`, `train` and `predict` for the terminal."""

import csv
import io
from collections import Counter
from collections.abc import Iterator, Sequence

from pathal.common.errors import format_truncated_list
lazy from pathal.campaign.answers import Answers
lazy from pathal.campaign.evaluation import Evaluation
lazy from pathal.campaign.export import (
    LABELING_PAGE_FILE,
    SUGGESTIONS_FILE,
    TIES_FILE,
    TIES_PAGE_FILE,
)
lazy from pathal.campaign.state import Interval, Quality
lazy from pathal.campaign.suggest import SuggestResult
lazy from pathal.campaign.train import TrainResult
lazy from pathal.campaign.units import UNIT_TYPES
lazy from pathal.inference.patches import PatchPredictionResult
lazy from pathal.inference.slides import AREAS_FILE, SlidePredictionResult

_MAX_NOVEL_FRACTION = 0.5  # of a slide's tissue
_NEGLIGIBLE_GAIN = 0.01
_MEANINGFUL_GAIN = 0.05
# With a wider interval of the mean score, two models can agree on all labels by chance.
_MAX_INTERVAL_WIDTH = 0.3


def format_suggest_result(result: SuggestResult) -> str:
    """Format the campaign status, the evaluation metrics and the new batch in `result`."""
    lines = [*result.project.warnings, *_format_status(result)]
    lines += _format_annotators(result.project.answers)
    if result.project.ties:
        ties_page = result.output_directory / TIES_PAGE_FILE
        lines.append(f"Decide them in {ties_page}; {TIES_FILE} lists their votes.")
    if result.project.training_annotation:
        lines += _format_evaluation(result.evaluation)
    for number, path in result.export_result.archives.items():
        lines.append(f"Batch {number} is not finished; its files are now in {path}.")
    for path in result.export_result.modified_paths:
        lines.append(f"Not overwritten, because it was modified: {path}")
    if result.is_repeat:
        lines.append("Nothing changed, so this is the last batch again; --another gives a new one.")
    return "\n".join([*lines, *_format_batch(result)])


def format_train_result(result: TrainResult) -> str:
    """Format the label counts, the evaluation metrics and the area errors in `result`."""
    counts = result.project.training_annotation.format_counts(result.task == "openset")
    lines = [*result.project.warnings, *_format_annotators(result.project.answers)]
    lines += [f"Trained on {counts}.", *_format_evaluation(result.evaluation)]
    if errors := result.area_correction.errors:
        lines.append(
            "The error of each class's total area on these slides, with 95% intervals, from the "
            "random points:"
        )
        lines += _format_score_table([*errors.items()], "+.0%", "too few random points")
    return "\n".join(lines)


def format_slide_predictions(result: SlidePredictionResult) -> str:
    """Format the slide counts and warnings in `result`, excluding `result.errors`."""
    records, predicted_count = result.records, result.predicted_count
    lines = [f"Slides predicted: {predicted_count}. Up to date: {len(records) - predicted_count}."]
    warnings = {
        "No tissue was found on": [r.name for r in records if not any(r.pixels.values())],
        "Corrupt tiles were left blank on": [r.name for r in records if r.corrupt],
        "Skipped as masks (give a file by name to predict it)": [p.name for p in result.mask_paths],
        "Not overwritten, because they were modified": [p.name for p in result.modified_paths],
    }
    lines += [
        f"{text}: {format_truncated_list(names)}." for text, names in warnings.items() if names
    ]
    if novel := [r for r in records if (r.out_of_distribution or 0) > _MAX_NOVEL_FRACTION]:
        slides = format_truncated_list(f"{r.name} ({r.out_of_distribution:.0%})" for r in novel)
        lines.append(
            f"Most of the tissue is unlike the training tiles on: {slides}. Do not rely on these "
            "areas: add the slides to the campaign, answer a batch, and train again."
        )
    if records:
        directory = result.output_directory
        lines.append(f"Polygons, masks, overlays and {AREAS_FILE} are in {directory}.")
    return "\n".join(lines)


def format_patch_predictions(result: PatchPredictionResult) -> str:
    """Format the patch count and the table path in `result`, excluding `result.errors`."""
    if not result.patch_count:
        return "No patch could be predicted."
    return f"Patches predicted: {result.patch_count}. Their classes are in {result.table_path}."


def _format_annotators(answers: Answers) -> Iterator[str]:
    if len(answers.answer_counts) > 1:
        names = [f"{name} ({count})" for name, count in sorted(answers.answer_counts.items())]
        yield f"Annotators, each counted as another person: {format_truncated_list(names, 50)}."
    if agreement := answers.agreement:
        kappa = "" if agreement.kappa is None else f" (Fleiss' kappa {agreement.kappa:.2f})"
        yield (
            f"They agree {agreement.fraction:.0%} of the time{kappa} on the "
            f"{agreement.question_count} questions with several answers."
        )
    if tie_count := len(answers.ties) - answers.outdated_count:
        yield f"Ties, which are excluded until they are decided: {tie_count}."
    if answers.outdated_count:
        yield (
            'Answers "background" or "none of these" that predate a class, and are excluded until '
            f"they are decided: {answers.outdated_count}. Until then, no answer that predates it "
            "is scored."
        )


def _format_status(result: SuggestResult) -> Iterator[str]:
    project, tracker, batches = result.project, result.tracker, result.previous_batches
    if project.store.task == "segmentation":
        tiles = project.store.tiles
        annotated = set(tiles.patient.iloc[project.training_annotation.mask_tiles])
        pending = {patient for batch in batches for patient in tracker.get_pending_patients(batch)}
        yield (
            f"Patients: {len(annotated)} annotated, {len(pending)} pending, "
            f"{len(result.excluded_patients)} excluded."
        )
        if partial := sorted(annotated & set(tiles.patient[~tiles.done].unique())):
            yield f"Partly annotated, and still candidates: {format_truncated_list(partial)}."
    if answer_count := len(project.answered_indices):
        counts = Counter(project.training_annotation.point_classes.tolist())
        by_class = [f"{name} {counts[index]}" for index, name in enumerate(project.answer_choices)]
        yield f"Answers: {answer_count}. Training labels: {', '.join(by_class)}."
    for number, batch in enumerate(batches, 1):
        unit_type = UNIT_TYPES[batch.unit]
        if not unit_type.is_patient and (count := len(tracker.get_pending_locations(batch))):
            yield f"Batch {number}: {count} of {len(batch.asked)} {unit_type.plural} pending."


def _format_batch(result: SuggestResult) -> Iterator[str]:
    batch, unit_type = result.batch, UNIT_TYPES[result.batch.unit]
    if not batch.asked:
        yield (
            f"No {batch.unit} is left to suggest within this budget; --release PATIENT makes a "
            "pending or excluded patient a candidate again."
        )
        return
    counts = Counter(row["chosen_by"] for row in csv.DictReader(io.StringIO(batch.table)))
    selectors = " and ".join(f"{name} ({count})" for name, count in counts.items())
    contents = f"{len(batch.asked)} {unit_type.plural}"
    if unit_type.is_patient:
        contents = format_truncated_list(batch.patients, 20)
    yield f"Batch {len(result.previous_batches) + 1}, by {selectors}: {contents}"
    yield f"Suggestions: {result.output_directory / SUGGESTIONS_FILE}"
    if not unit_type.has_rois:
        yield (
            f"Open {result.output_directory / LABELING_PAGE_FILE} in a browser, and put the file "
            f"that it saves into {result.directory / 'answers'}."
        )


def _format_evaluation(evaluation: Evaluation | None) -> Iterator[str]:
    if evaluation is None:
        yield (
            "The model's quality is not known yet. It requires more labels that no strategy "
            "selected: those of patients with the split `test`, or the random share of each batch."
        )
        return
    quality = evaluation.quality
    yield from _format_quality(quality)
    if evaluation.earlier_mean:
        yield f"The mean {quality.metric} on those same labels, by training labels:"
        yield from _format_score_table(
            [(evaluation.gain_since, evaluation.earlier_mean), (quality.learned_from, quality.mean)]
        )
    yield format_gain_summary(evaluation)
    if evaluation.test_quality:
        yield from _format_quality(evaluation.test_quality)


def _format_quality(quality: Quality) -> Iterator[str]:
    yield f"The model's {quality.metric}, with 95% intervals, on {quality.scored_on}:"
    yield from _format_score_table([*quality.by_class.items(), ("mean", quality.mean)])


def _format_score_table(
    rows: Sequence[tuple[str, Interval | None]],
    spec: str = ".2f",
    missing_text: str = "no evaluation labels",
) -> Iterator[str]:
    width = max(len(name) for name, _ in rows)
    for name, score in rows:
        text = score and f"{score.value:{spec}}  ({score.low:{spec}} to {score.high:{spec}})"
        yield f"  {name:<{width}}  {text or missing_text}"


def format_gain_summary(evaluation: Evaluation) -> str:
    """Return a sentence that classifies `evaluation.gain` as positive, negligible or unclear."""
    gain, mean = evaluation.gain, evaluation.quality.mean
    if gain is None:
        return "It takes another answered batch to tell whether more annotation helps."
    change = (
        f"since the model of {evaluation.gain_since}, the mean has changed by "
        f"{gain.value:+.2f} ({gain.low:+.2f} to {gain.high:+.2f})"
    )
    is_negligible = gain.value < _NEGLIGIBLE_GAIN and gain.high < _MEANINGFUL_GAIN
    if is_negligible and mean.high - mean.low < _MAX_INTERVAL_WIDTH:
        return f"More annotation has stopped helping: {change}."
    if gain.low > 0 and not is_negligible:
        return f"More annotation is still helping: {change}."
    return f"It is not clear yet whether more annotation helps: {change}."
