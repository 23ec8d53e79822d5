"""Rendering of the labelling page, a self-contained offline file with questions and crops."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field

import jinja2

from pathal.campaign.crops import Crops
from pathal.campaign.responses import CANNOT_TELL
from pathal.common.hashing import hash_values


@dataclass(frozen=True)
class Question:
    """A point or a patch to label. The page's scripts read these field names."""

    slide: str
    x: int
    y: int
    image_hash: str
    votes: Mapping[str, str] = field(default_factory=dict)  # of a tie: annotator -> class name


def render_labeling_page(
    title: str,
    identity: Sequence[object],
    questions: Sequence[Question],
    crops: Mapping[str, Crops],
    choices: Sequence[str],
) -> str:
    """Return the HTML of a page that offers `choices` for each of `questions`.

    The questions are shuffled, and the page reveals neither predictions nor the random sample.

    Args:
        title: The page's heading, which also names the answers file.
        identity: JSON values that distinguish this page from others with the same points and
            choices. The browser stores answers under a hash of all three.
        questions: The questions. The answer to one that has votes is marked as a decision.
        crops: The images, by slide.
        choices: The class names, in the order of their keys.
    """
    points = [{"slide": question.slide, "x": question.x, "y": question.y} for question in questions]
    order = sorted(range(len(points)), key=lambda index: hash_values(points[index]))
    batch = {
        "id": hash_values(*identity, points, choices),
        "title": title,
        "choices": list(choices),
        "cannotTell": CANNOT_TELL,
        "questions": [asdict(questions[index]) for index in order],
        "crops": crops,
    }
    loader = jinja2.PackageLoader("pathal.campaign")
    environment = jinja2.Environment(loader=loader, autoescape=True)
    return environment.get_template("label.html").render(batch=batch)
