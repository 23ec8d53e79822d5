"""Records the image hash and the class choices under which each label was assigned."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from pathal.campaign.state import Campaign, Location
from pathal.common.errors import StudyError, format_truncated_list
from pathal.common.hashing import hash_values
from pathal.common.identifiers import IdMatcher, normalize_id
from pathal.datasets.base import Catalog
from pathal.datasets.label_map import get_class_names
from pathal.datasets.manifest.reader import replace_label_files
from pathal.datasets.tile_store import TileStore
from pathal.datasets.wsi.slide import compute_image_hashes, hash_slides

CHOICE_SEPARATOR = "|"
SAME_SCAN_HINT = (
    "If a file was only converted or anonymized, run once with `--same-scan SLIDE`, or with "
    "`--same-scan all`."
)


class LabelContext(NamedTuple):
    """The image and the classes that an annotator was shown. An empty field is unknown."""

    image_hash: str = ""
    choices: str = ""  # the class names, joined by CHOICE_SEPARATOR


class LabelContexts:
    """Compares the contexts of labels with the current images, and records new ones in `campaign`.

    The labelling page writes the context into each row. An answer without one has the context of
    the batch that asked for it, and any other label has the context in which it was first read.

    Attributes:
        image_hashes: The hash of each slide's current image file.
    """

    def __init__(self, catalog: Catalog, campaign: Campaign) -> None:
        entries, self._campaign = catalog.entries, campaign
        label_paths = [file.path for entry in entries for file in entry.label_files]
        self._file_hashes = hash_slides(label_paths)
        hashes = compute_image_hashes([entry.image for entry in entries])
        self.image_hashes = {entry.slide: hashes[entry.image] for entry in entries}
        self._file_choices: dict[str, set[str]] = defaultdict(set)  # by slide
        self._questions = {
            (item.slide, float(item.x), float(item.y)): LabelContext(
                item.image_hash, CHOICE_SEPARATOR.join(batch.choices)
            )
            for batch in campaign.batches
            for item in batch.asked
            if not item.side
        }
        self._recorded = {
            key: LabelContext(image_hash, choices)
            for choices, image_hashes in campaign.label_contexts.items()
            for key, image_hash in image_hashes.items()
        }

    def declare_same_scans(self, slides: Collection[str]) -> None:
        """Record that all labels of `slides`, or of "all" slides, apply to their current images."""
        if not slides:
            return
        matcher = IdMatcher(self.image_hashes)
        if unknown := [name for name in slides if name != "all" and not matcher.find_match(name)]:
            raise StudyError(f"--same-scan: no slide {format_truncated_list(unknown)}")
        matches = {matcher.find_match(name) for name in slides}
        hashes = {h for s, h in self.image_hashes.items() if s in matches or None in matches}
        self._campaign.same_scans = sorted({*self._campaign.same_scans, *hashes})

    def is_current_image(self, slide: str, image_hash: str) -> bool:
        """Return whether a label for the image `image_hash` applies to the image of `slide`."""
        current_hash = self.image_hashes.get(slide)
        return image_hash in ("", current_hash) or current_hash in self._campaign.same_scans

    def add_image_hashes(self, locations: Sequence[Location]) -> list[Location]:
        """Return `locations` with the hashes of their current images."""
        return [
            location.model_copy(update={"image_hash": self.image_hashes.get(location.slide, "")})
            for location in locations
        ]

    def is_question(self, slide: str, x: float, y: float) -> bool:
        """Return whether a batch asked about the level-0 point (`x`, `y`) of `slide`."""
        return (slide, x, y) in self._questions

    def resolve_answer_context(
        self, slide: str, x: float, y: float, class_name: str, choices: Sequence[str]
    ) -> LabelContext:
        """Return the context of an answer that has none; `choices` are the current classes."""
        image_hash, asked_choices = self._questions.get((slide, x, y), LabelContext())
        default = LabelContext(
            image_hash or self.image_hashes[slide], asked_choices or CHOICE_SEPARATOR.join(choices)
        )
        return self._get_or_record_context(default, normalize_id(slide), x, y, class_name)

    def drop_outdated_label_files(self, catalog: Catalog) -> Catalog:
        """Return `catalog` without the label files that predate a change of their slide's image."""
        entries, outdated_paths = [], []
        choices = CHOICE_SEPARATOR.join(get_class_names(catalog.legend) if catalog.legend else ())
        for entry in catalog.entries:
            default, files = LabelContext(self.image_hashes[entry.slide], choices), []
            for file in entry.label_files:
                key = normalize_id(entry.slide), self._file_hashes[file.path]
                context = self._get_or_record_context(default, *key)
                if self.is_current_image(entry.slide, context.image_hash):
                    files.append(file)
                    self._file_choices[entry.slide].update(context.choices.split(CHOICE_SEPARATOR))
                else:
                    outdated_paths.append(file.path)
            entries.append(replace_label_files(entry, files))
        if not outdated_paths:
            return catalog
        warning = (
            f"Annotation files excluded because their slide's image has changed "
            f"({len(outdated_paths)}): {format_truncated_list(outdated_paths, 3)}. {SAME_SCAN_HINT}"
        )
        return replace(catalog, entries=entries, notes=(*catalog.notes, warning))

    def find_slides_predating_a_class(self, store: TileStore) -> list[str]:
        """Return the slides whose label files are unchanged since before a class was added.

        A class that occurs in such files was only renamed or remapped, and does not count.
        """
        outdated_slides: set[str] = set()
        for class_id, name in enumerate(store.classes):
            parts = set(name.split(CHOICE_SEPARATOR))
            slides = {s for s, known in self._file_choices.items() if parts - known}
            if not store.counts[store.tiles.slide.isin(slides), class_id].any():
                outdated_slides |= slides
        return sorted(outdated_slides)

    def _get_or_record_context(self, default: LabelContext, *label: object) -> LabelContext:
        key = hash_values(*label)[:16]
        context = self._recorded.setdefault(key, default)
        self._campaign.label_contexts.setdefault(context.choices, {})[key] = context.image_hash
        return context
