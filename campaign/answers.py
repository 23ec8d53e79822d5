"""Aggregation of the responses in a campaign's answers files to one label per question."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from pathal.benchmark.learners.labels import NO_LABEL
from pathal.campaign.consensus import (
    Agreement,
    Tie,
    compute_agreement,
    find_modes,
    select_final_responses,
    unify_annotator_names,
)
from pathal.campaign.coordinates import INVALID_INDEX, CoordinateMapper
from pathal.campaign.label_context import SAME_SCAN_HINT, LabelContexts
from pathal.campaign.responses import CANNOT_TELL, Response, ResponseReader
from pathal.campaign.state import Location
from pathal.common.cache import hash_files
from pathal.common.csv_io import TABLE_SUFFIXES
from pathal.common.errors import format_truncated_list
from pathal.datasets.base import Catalog
from pathal.datasets.file_search import find_files


@dataclass
class Answers:
    """The label of each answered question. Indices are flat pixel indices.

    Attributes:
        class_ids: An index into the choices, or NO_LABEL for "cannot tell" and for `ties`.
        ties: The questions that need a decision: those with equal votes, and those answered with
            the catch-all class before another class was added.
        outdated_count: The number of `ties` whose catch-all answer predates an added class.
        unscored_indices: While `outdated_count` is positive, all questions that were answered with
            fewer classes. Without their catch-all answers, they would hide false positives.
        answer_counts: The number of questions that each annotator answered.
        agreement: None unless several annotators answered the same question.
        warnings: Messages about excluded files and rows.
    """

    class_ids: dict[int, int] = field(default_factory=dict)
    ties: list[Tie] = field(default_factory=list)
    outdated_count: int = 0
    unscored_indices: list[int] = field(default_factory=list)
    answer_counts: Counter[str] = field(default_factory=Counter)
    agreement: Agreement | None = None
    warnings: list[str] = field(default_factory=list)


def read_answers(
    directory: Path,
    catalog: Catalog,
    choices: Sequence[str],
    mapper: CoordinateMapper,
    contexts: LabelContexts,
) -> Answers:
    """Read the responses under `directory` and in `catalog`, and aggregate them by plurality vote.

    Raises:
        DatasetError: If a file is unreadable, has invalid rows, or conflicts with another.
    """
    reader = ResponseReader(catalog, choices, contexts)
    responses = unify_annotator_names(reader.read_responses(directory))
    indexed = list(zip(mapper.find_point_indices(responses).tolist(), responses, strict=True))
    final_responses = select_final_responses(item for item in indexed if item[0] != INVALID_INDEX)
    answers = _count_votes(final_responses, catalog, choices)
    answers.warnings += reader.warnings
    unmatched = [response for index, response in indexed if index == INVALID_INDEX]
    outdated = [r for r in unmatched if not contexts.is_current_image(r.slide, r.image_hash)]
    if outside := [r for r in unmatched if contexts.is_current_image(r.slide, r.image_hash)]:
        reader.check_bounds(outside)
        answers.warnings.append(
            f"Answers excluded because they are outside all tissue tiles: {len(outside)}, the "
            f"first in {outside[0].source}."
        )
    if outdated:
        slides = format_truncated_list(sorted({response.slide for response in outdated}))
        answers.warnings.append(
            f"Answers excluded because they were given for another image: {len(outdated)}, on "
            f"{slides}. {SAME_SCAN_HINT}"
        )
    return answers


def _count_votes(
    final_responses: dict[int, list[Response]], catalog: Catalog, choices: Sequence[str]
) -> Answers:
    answers, votes = Answers(), {}
    patients = {entry.slide: entry.patient for entry in catalog.entries}
    class_names = dict(enumerate(choices)) | {NO_LABEL: CANNOT_TELL}
    catch_all_id = 0 if catalog.legend else len(choices) - 1  # "background" or "none of these"
    for index, responses in final_responses.items():
        answers.answer_counts.update({response.annotator for response in responses})
        votes[index] = [response.class_id for response in responses if not response.is_decision]
        counted_responses = [
            response for response in responses if response.is_decision
        ] or responses
        valid = [r for r in counted_responses if r.has_all_choices or r.class_id != catch_all_id]
        modes = find_modes(response.class_id for response in valid)
        is_outdated = False
        if not any(response.has_all_choices for response in counted_responses):
            answers.unscored_indices.append(index)
            is_outdated = len(valid) < len(counted_responses)
        answers.outdated_count += is_outdated
        answers.class_ids[index] = modes[0] if len(modes) == 1 and not is_outdated else NO_LABEL
        if is_outdated or len(modes) > 1:
            slide, x, y = (
                counted_responses[0].slide,
                int(counted_responses[0].x),
                int(counted_responses[0].y),
            )
            location = Location(patient=patients[slide], slide=slide, x=x, y=y)
            answers.ties.append(
                Tie(location, {r.annotator: class_names[r.class_id] for r in counted_responses})
            )
    if not answers.outdated_count:
        answers.unscored_indices = []
    answers.agreement = compute_agreement(votes)
    return answers


def find_misplaced_files(answers_directory: Path, directories: Iterable[Path]) -> list[Path]:
    """Return the answers files in or directly below `directories` that were not read.

    A file counts as read if `answers_directory` contains a file with the same content.
    """
    paths = {
        path.resolve()
        for directory in set(directories)
        for pattern in ("answers*", "*/answers*")
        for path in directory.glob(pattern, case_sensitive=False)
        if path.suffix.lower() in TABLE_SUFFIXES and path.is_file()
    }
    read_hashes = set(hash_files(find_files(answers_directory, TABLE_SUFFIXES)).values())
    return [path for path, value in hash_files(sorted(paths)).items() if value not in read_hashes]
