"""The search for slides and label files in directories, shared by `init` and `predict`."""

from dataclasses import dataclass
from pathlib import Path

from pathal.common.errors import DatasetError, format_truncated_list
from pathal.datasets.file_search import LabelMatcher
from pathal.datasets.manifest.file_types import (
    LABEL_SUFFIXES,
    find_candidate_files,
    has_label_name,
    is_mask_file,
    is_scanned_image,
)
from pathal.datasets.wsi.formats import (
    INDEX_SUFFIXES,
    describe_unsupported_format,
    has_slide_content,
    has_tiff_signature,
    list_slide_files,
)
from pathal.datasets.wsi.slide import IMAGE_SUFFIXES


@dataclass(frozen=True)
class SearchResult:
    """The files that `find_images_and_labels` recognized."""

    images: list[Path]  # sorted
    labels: set[Path]
    errors: list[str]  # one message for each other file that may be a slide


def find_images_and_labels(
    image_directories: list[Path], annotation_directory: Path | None
) -> SearchResult:
    """Search `image_directories` and `annotation_directory` recursively for images and labels.

    Raises DatasetError if a directory does not exist or no supported image is found.
    """
    for directory in (*image_directories, annotation_directory):
        if directory and not directory.is_dir():
            raise DatasetError(f"{directory}: no such directory")
    roots = [directory.resolve() for directory in image_directories]
    images, labels, errors = set[Path](), set[Path](), dict[Path, str]()
    for root in roots:
        for path in find_candidate_files(root, None):
            if message := describe_unsupported_format(path):
                errors[path] = message
            elif path.suffix.lower() in IMAGE_SUFFIXES | LABEL_SUFFIXES:
                (labels if has_label_name(path, root) else images).add(path)
            elif has_slide_content(path):
                images.add(path)
            elif path.is_file() and has_tiff_signature(path):
                errors[path] = "a TIFF with an unknown suffix. If it is a slide, rename it to .tif"
    for index_file in [path for path in images if path.suffix.lower() in INDEX_SUFFIXES]:
        images.difference_update(list_slide_files(index_file)[1:])
    matcher = LabelMatcher(images)
    images |= {path for path in labels if is_scanned_image(path, matcher)}
    labels -= images  # also the images of a directory such as `GT/` that is itself a root
    if annotation_directory:
        annotation_root = annotation_directory.resolve()
        candidates = set(find_candidate_files(annotation_root, LABEL_SUFFIXES))
        contains_images = any(root.is_relative_to(annotation_root) for root in roots)
        labels |= candidates - images if contains_images else candidates
        images -= labels
    matcher = LabelMatcher(images)
    labels |= {path for path in images if is_mask_file(path, matcher)}
    messages = [f"{path}: {message}" for path, message in errors.items()]
    if not images - labels:
        summary = f"no slides or images ({' '.join(sorted(IMAGE_SUFFIXES))})"
        if masks := [path for path in sorted(labels) if path.suffix.lower() in IMAGE_SUFFIXES]:
            summary = (
                f"no slides or images, only masks ({format_truncated_list(masks, 3)}). If a "
                "directory such as GT/ holds slides, pass that directory itself"
            )
        raise DatasetError("\n".join([*messages, f"{image_directories[0]}: {summary}"]))
    return SearchResult(sorted(images - labels), labels, messages)
