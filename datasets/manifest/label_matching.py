"""Assignment of label files to a manifest's images, with class masks and suggestion files."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from pathlib import Path

from pathal.common.errors import DatasetError, format_truncated_list
from pathal.common.identifiers import IdMatcher
from pathal.datasets.annotations import is_empty_label_file, is_polygon_file
from pathal.datasets.annotations.masks import MASK_SUFFIXES, list_mask_values
from pathal.datasets.annotations.readers import (
    contains_polygon_file,
    find_format_error,
    read_classified_points,
)
from pathal.datasets.annotations.unsupported_formats import TEXT_TABLE_SUFFIXES
from pathal.datasets.base import Entry, LabelFile
from pathal.datasets.file_search import (
    LabelMatcher,
    find_files,
    is_prediction,
    select_nearest_labels,
    to_file_name,
)
from pathal.datasets.label_map import LabelEncoder
from pathal.datasets.manifest.file_types import (
    LABEL_SUFFIXES,
    find_candidate_files,
    has_label_name,
    is_mask_file,
)
from pathal.datasets.manifest.reader import replace_label_files
from pathal.datasets.wsi.formats import split_scene

ANSWERS_DIRECTORY = "answers"  # a campaign reads only the points of the GeoJSON files in it
UNUSED_FILE_PREFIXES = ("Not used", "Not read")  # of the notes from `describe_unused_files`

# Any text may follow `.suggested`, so that the files of several batches can share a directory.
_SUGGESTION_FILE_NAME = re.compile(r"(?i)(.+)\.suggested\b.*")
_MAX_FORMAT_ERRORS = 3
_CLASS_NAME = re.compile(r"[^\W\d].+")
# Other suffixes, such as .json and .xml, indicate annotations only with an image's name.
_ANNOTATION_ONLY_SUFFIXES = (".geojson", ".annotations", ".qpdata", ".ndpa")


def resolve_parent(path: Path) -> Path:
    """Resolve the parent directory of `path`, but keep its file name even if it is a symlink."""
    return path.parent.resolve() / path.name


def is_suggestion_file(path: Path) -> bool:
    """Return whether `path` is named like a polygon file that `pathal suggest` exports."""
    return is_polygon_file(path) and bool(_SUGGESTION_FILE_NAME.fullmatch(path.name))


def has_only_suggestion_files(entry: Entry) -> bool:
    """Return whether `entry` has labels and all of them are in suggestion files."""
    paths = [file.path for file in entry.label_files]
    return bool(paths) and not entry.negative and all(map(is_suggestion_file, paths))


class LabelAssignment:
    """Assigns each label file to at most one image.

    Attributes:
        files_by_image: The label files of each image that has any.
        errors_by_image: A message for each image whose label files are ambiguous.
        unmatched_paths: Label files that are assigned to no image.
        unsupported_paths: Label files in a format that pathal cannot read.
        prediction_paths: Predictions, which are never assigned by name.
        instance_mask_paths: CVAT's and Pascal VOC's masks of objects, which have no classes.
    """

    def __init__(
        self,
        slide_names: Mapping[Path, str],
        labels: Collection[Path],
        is_class_name: Callable[[str], bool] | None = None,
    ) -> None:
        """Assign each of `labels` to an image among the keys of `slide_names`.

        If `is_class_name` is None, the classes of binary masks are inferred from their paths.
        """
        self.files_by_image: dict[Path, list[LabelFile]] = defaultdict(list)
        self.errors_by_image: dict[Path, str] = {}
        self.unmatched_paths: list[Path] = []
        self.unsupported_paths: list[Path] = []
        self.prediction_paths: list[Path] = []
        self.instance_mask_paths: list[Path] = []
        self._labels, self._is_class_name = set(labels), is_class_name
        self._slide_names = slide_names
        self._image_by_slide = {to_file_name(name): image for image, name in slide_names.items()}
        self._slide_matcher = IdMatcher(self._image_by_slide)
        self._label_matcher = LabelMatcher(slide_names, self._image_by_slide)

        for label in sorted(labels):
            if not self._record_unreadable(label) and not _is_empty_suggestion_file(label):
                self._assign_label(label)
        self._infer_classes_from_directories()
        for image in self.files_by_image:
            self._discard_distant_labels(image)

    def add_unused_file(self, label: Path) -> None:
        """Record `label` in the category of unused files that applies to it."""
        if not self._record_unreadable(label):
            self.unmatched_paths.append(label)

    def describe_unused_files(self) -> list[str]:
        """Return a note for each non-empty category of unused files, and for unknown formats."""
        errors = {
            path: error
            for path in sorted(self.unmatched_paths)
            if is_polygon_file(path) and (error := find_format_error(path))
        }
        unmatched_paths = [path for path in self.unmatched_paths if path not in errors]
        categories = {
            "Not used, as they match no image; list them in the manifest": unmatched_paths,
            "Not read, as their format is unsupported; export GeoJSON": [
                *self.unsupported_paths,
                *errors,
            ],
            "Not used, as they mark objects and not classes": self.instance_mask_paths,
            "Predictions, which are labels only if the manifest lists them": self.prediction_paths,
        }
        return [
            f"{reason} ({len(paths)}): {format_truncated_list(path.name for path in sorted(paths))}"
            for reason, paths in categories.items()
            if paths
        ] + list(errors.values())[:_MAX_FORMAT_ERRORS]

    def _record_unreadable(self, label: Path) -> bool:
        """Return whether `label` is unusable as a label file, and record it in its category."""
        suffix = label.suffix.lower()
        if is_prediction(label):
            self.prediction_paths.append(label)
        elif "SegmentationObject" in label.parts:
            self.instance_mask_paths.append(label)
        elif suffix in TEXT_TABLE_SUFFIXES:
            if ANSWERS_DIRECTORY not in label.parts and self._label_matcher.match_name(label)[0]:
                self.unsupported_paths.append(label)
        elif suffix in MASK_SUFFIXES or (is_polygon_file(label) and contains_polygon_file(label)):
            return False
        else:
            self.unsupported_paths.append(label)
        return True

    def _match_images(self, label: Path) -> tuple[list[Path], str]:
        """Return the images that match `label`, and the qualifier in its name.

        A suggestion file is matched by its slide identifier if possible, and other files by path.
        """
        if match := _SUGGESTION_FILE_NAME.fullmatch(label.name):
            if slide := self._slide_matcher.find_match(match[1]):
                return [self._image_by_slide[slide]], ""
            label = label.with_name(f"{match[1]}.geojson")
        return self._label_matcher.match_path(label, self._labels)

    def _assign_label(self, label: Path) -> None:
        images, qualifier = self._match_images(label)
        is_class_mask = (
            not is_polygon_file(label)
            and _CLASS_NAME.fullmatch(qualifier)
            and (self._is_class_name is None or self._is_class_name(qualifier))
        )
        is_listed = any(image in self._slide_names for image in images)  # a scene may be omitted
        if not is_listed or (qualifier and not is_class_mask):
            self.unmatched_paths.append(label)
        elif len(images) > 1:
            if images[0] not in self.errors_by_image:
                candidates = format_truncated_list(images, 3)
                error = f"{label} could be for any of {candidates}; name it in the manifest"
                self.errors_by_image |= dict.fromkeys(images, error)
            self.unmatched_paths.append(label)
        else:
            has_class = qualifier and (self._is_class_name or _is_binary_mask(label))
            self.files_by_image[images[0]].append(LabelFile(label, qualifier if has_class else ""))

    def _infer_classes_from_directories(self) -> None:
        """Infer the class of each binary mask, such as `masks/tumor/a.png`, from its directory.

        If the classes are unknown, the name counts only if some image has masks both in that
        directory and in another, such as `masks/stroma/a.png`.
        """
        masks_by_image = {
            image: [f.path for f in files if not f.class_name and not is_polygon_file(f.path)]
            for image, files in self.files_by_image.items()
        }
        inferred_classes = {
            mask.parent.name for masks in masks_by_image.values() if masks[1:] for mask in masks
        }
        is_class_name = self._is_class_name or inferred_classes.__contains__
        for image, masks in masks_by_image.items():
            files = self.files_by_image[image]
            for mask in masks:
                name = mask.parent.name
                is_class_directory = is_class_name(name) and _CLASS_NAME.fullmatch(name)
                if is_class_directory and name not in image.parts and _is_binary_mask(mask):
                    files[files.index(LabelFile(mask))] = LabelFile(mask, name)

    def _discard_distant_labels(self, image: Path) -> None:
        """Keep only the label files whose directories best match `image`, separately per class.

        Multi-class files form one group, and suggestion files are always kept.
        """
        files_by_class = defaultdict(list)
        for file in self.files_by_image[image]:
            if not is_suggestion_file(file.path):
                files_by_class[file.class_name.casefold()].append(file)
        for files in files_by_class.values():
            nearest_paths = select_nearest_labels(image, [file.path for file in files])
            if len(nearest_paths) > 1:
                self.errors_by_image[image] = (
                    f"{image}: several label files match ({format_truncated_list(nearest_paths)}); "
                    "name the correct one in the manifest, or all of them separated by |"
                )
            for file in files:
                if file.path not in nearest_paths:
                    self.files_by_image[image].remove(file)
                    self.unmatched_paths.append(file.path)


def _is_empty_suggestion_file(path: Path) -> bool:
    with suppress(DatasetError):  # an invalid file is reported when its slide is read
        is_empty = is_suggestion_file(path) and is_empty_label_file(path)
        return is_empty and not read_classified_points(path)
    return False


def _is_binary_mask(path: Path) -> bool:
    with suppress(DatasetError):
        return len(list_mask_values(path) - {0}) <= 1
    return False


def attach_label_files(
    entries: list[Entry],
    dataset_directory: Path,
    annotation_directory: Path | None,
    encoder: LabelEncoder,
) -> tuple[list[Entry], list[str], list[str]]:
    """Add the label files that the manifest does not list to `entries`.

    Entries without labels receive the matching files in `annotation_directory`. Any entry receives
    its non-empty suggestion files from there, from `dataset_directory` or from beside its image.

    Returns:
        The updated entries, errors for ambiguous matches, and notes about unused files.
    """
    slide_names = {resolve_parent(entry.image): entry.slide for entry in entries}
    listed_paths = {file.path.resolve() for entry in entries for file in entry.label_files}
    listed_paths |= {split_scene(image)[0].resolve() for image in slide_names}
    answers_directory = (dataset_directory / ANSWERS_DIRECTORY).resolve()
    listed_paths |= set(find_files(answers_directory, (".geojson",), include_predictions=True))
    nearby_paths = _find_nearby_polygon_files(dataset_directory.resolve(), slide_names)
    nearby_paths = {path for path in nearby_paths if path.resolve() not in listed_paths}
    labels = set(filter(is_suggestion_file, nearby_paths))
    if annotation_directory:
        labels |= _find_unlisted_labels(annotation_directory.resolve(), slide_names, listed_paths)
    assignment = LabelAssignment(
        slide_names, labels, lambda name: encoder.encode_name(name) is not None
    )
    for path in nearby_paths - labels:
        assignment.add_unused_file(path)

    updated_entries, errors = [], []
    for entry in entries:
        image = resolve_parent(entry.image)
        files = assignment.files_by_image.get(image, [])
        if entry.label_files or entry.negative:
            assignment.unmatched_paths += [f.path for f in files if not is_suggestion_file(f.path)]
            files = [file for file in files if is_suggestion_file(file.path)]
        elif image in assignment.errors_by_image:
            errors.append(assignment.errors_by_image[image])
            files = []
        updated_entries.append(replace_label_files(entry, [*entry.label_files, *files]))
    return updated_entries, list(dict.fromkeys(errors)), assignment.describe_unused_files()


def _find_unlisted_labels(
    directory: Path, images: Collection[Path], listed_paths: set[Path]
) -> set[Path]:
    candidates = find_candidate_files(directory, LABEL_SUFFIXES)
    paths = {path for path in candidates if path.resolve() not in listed_paths}
    if not any(image.is_relative_to(directory) for image in images):
        return paths
    # The directory also contains images, and the manifest may omit some of them.
    matcher = LabelMatcher(images)
    return {
        path for path in paths if has_label_name(path, directory) or is_mask_file(path, matcher)
    }


def _find_nearby_polygon_files(directory: Path, images: Collection[Path]) -> set[Path]:
    """Return the likely annotation files below `directory` or beside one of `images`."""
    suffixes = LABEL_SUFFIXES - MASK_SUFFIXES
    paths = set(find_candidate_files(directory, suffixes))
    for parent in {image.parent for image in images}:
        if not parent.is_relative_to(directory):
            paths |= {path for path in parent.glob("[!.]*") if path.suffix.lower() in suffixes}
    matcher = LabelMatcher(images)
    return {
        path
        for path in paths
        if path.suffix.lower() in _ANNOTATION_ONLY_SUFFIXES or matcher.match_name(path)[0]
    }
