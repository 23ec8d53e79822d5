"""Reduction of the annotators' responses to one label per question."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from pathal.benchmark.learners.labels import NO_LABEL
from pathal.campaign.responses import Response, check_no_errors
from pathal.campaign.state import Location
from pathal.common.identifiers import normalize_id

_DECISION_KEY = "(decision)"  # decisions replace each other, whoever made them


@dataclass(frozen=True)
class Tie:
    """A question whose `votes` are tied or outdated; it has no label until it is adjudicated."""

    location: Location
    votes: dict[str, str]  # annotator -> class name


@dataclass(frozen=True)
class Agreement:
    """Inter-annotator agreement on the questions to which several annotators assigned a class."""

    question_count: int
    fraction: float  # of agreeing annotator pairs, averaged over the questions
    kappa: float | None  # Fleiss' kappa; None if only one class was assigned


def unify_annotator_names(responses: Sequence[Response]) -> list[Response]:
    """Return `responses` with equivalent annotator names replaced by one canonical spelling.

    Names are equivalent if they differ only in case and punctuation, or if the labelling page
    recorded the same answer at the same millisecond under both, as after a corrected name.
    """
    names_by_key = defaultdict(set)
    for response in responses:
        name = response.annotator
        names_by_key["".join(filter(str.isalnum, normalize_id(name)))].add(name)
        if response.is_from_page and response.answered_at and response.answered_at.microsecond:
            names_by_key[f"{response.slide} {response.x} {response.y} {response.answered_at}"].add(
                name
            )
    groups: dict[str, set[str]] = {}
    for names in set(map(frozenset, names_by_key.values())):
        group = set(names).union(*(groups.get(name, ()) for name in names))
        groups |= dict.fromkeys(group, group)
    return [replace(response, annotator=min(groups[response.annotator])) for response in responses]


def select_final_responses(
    responses: Iterable[tuple[int, Response]],
) -> dict[int, list[Response]]:
    """Return each annotator's last response, and the last decision, for each question index.

    The result depends on the order of the rows within a file, but not on the order of the files.

    Raises:
        DatasetError: If an annotator's responses differ, and their order is unknown.
    """
    groups = defaultdict(list)
    for index, response in responses:
        groups[index, _DECISION_KEY if response.is_decision else response.annotator].append(
            response
        )
    final_responses, errors = defaultdict(list), []
    for (index, _), group in sorted(groups.items()):
        first, *others = _drop_superseded_responses(group)
        if other := next((other for other in others if other.class_id != first.class_id), None):
            errors.append(
                f"{first.source} and {other.source}: {first.annotator} gave different answers to "
                "one question, and no `answered_at` shows which is later. Delete the outdated "
                "answer or, if they are two people's, enter their names in a column `annotator`"
            )
        final_responses[index].append(first)
    check_no_errors(errors)
    return final_responses


def _drop_superseded_responses(responses: list[Response]) -> list[Response]:
    responses = [response for response in responses if response.has_all_choices] or responses
    last_time = max((r.answered_at for r in responses if r.answered_at), default=None)
    last_untimed_by_file = {r.path: r for r in responses if not r.answered_at}
    timed = [r for r in responses if r.answered_at and r.answered_at == last_time]
    return [*timed, *last_untimed_by_file.values()]


def find_modes(class_ids: Iterable[int]) -> list[int]:
    """Return the most frequent of `class_ids`, other than NO_LABEL."""
    counts = Counter(class_id for class_id in class_ids if class_id != NO_LABEL)
    return [class_id for class_id, count in counts.items() if count == max(counts.values())]


def compute_agreement(votes: Mapping[int, Sequence[int]]) -> Agreement | None:
    """Return the agreement of `votes`, or None if no question has two or more class votes."""
    fractions = []
    fraction_sums: dict[int, float] = defaultdict(float)
    for class_ids in votes.values():
        counts = Counter(class_id for class_id in class_ids if class_id != NO_LABEL)
        if (total := counts.total()) > 1:
            fractions.append(sum(n * (n - 1) for n in counts.values()) / (total * (total - 1)))
            for class_id, count in counts.items():
                fraction_sums[class_id] += count / total
    if not fractions:
        return None
    fraction = sum(fractions) / len(fractions)
    expected = sum((fraction_sum / len(fractions)) ** 2 for fraction_sum in fraction_sums.values())
    kappa = (fraction - expected) / (1 - expected) if len(fraction_sums) > 1 else None
    return Agreement(len(fractions), fraction, kappa)
