"""Recursive file search, and the matching of label files to images by name and directory."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from pathal.common.atomic_io import OUTPUT_MANIFEST_NAME, OutputDirectory
from pathal.common.errors import DatasetError, format_truncated_list
from pathal.datasets.wsi.formats import is_zarr_directory, list_scenes, split_scene
from pathal.datasets.wsi.slide import IMAGE_SUFFIXES

_WORD_SEPARATOR = re.compile(r"[-_. ]+")
_LABEL_WORD = re.compile(r"(?i)(mask|label|anno|annotation|gt|groundtruth|seg|segmentation)s?")
_FILLER_WORDS = {"labelled", "labeled", "ome", *(suffix[1:] for suffix in IMAGE_SUFFIXES)}
_COMPRESSED_NAME = re.compile(r"(?i)(.+)\.(geojson|json|xml|annotations)\.(gz|zip)")


def find_files(
    directory: Path,
    suffixes: Collection[str] | None = IMAGE_SUFFIXES,
    include_predictions: bool = False,
) -> list[Path]:
    """Return the sorted paths below `directory` that have one of the lowercase `suffixes`.

    If `suffixes` is None, all files are returned. A Zarr directory counts as one file.
    Hidden files, such as macOS's `._name.png`, and pathal's unmodified output files are skipped.
    Predicted masks and polygons are returned only if `include_predictions` is true.
    """
    paths = []
    outputs: list[OutputDirectory] = []
    for parent, names in _walk_directory(directory):
        outputs = [output for output in outputs if parent.is_relative_to(output.path)]
        if OUTPUT_MANIFEST_NAME in names:
            outputs.append(OutputDirectory(parent))
        paths += [
            path
            for path in (parent / name for name in names if not name.startswith("."))
            if (suffixes is None or path.suffix.lower() in suffixes)
            and (include_predictions if is_prediction(path) else not _is_output(path, outputs))
        ]
    return sorted(paths, key=str)


def _walk_directory(directory: Path) -> Iterator[tuple[Path, list[str]]]:
    """Yield (path, file names) for `directory` and each subdirectory, following symlinks.

    A directory that is the target of several symlinks is yielded only once.
    """
    root = directory.resolve()
    link_targets: set[Path] = set()

    def visit_directory(path: Path) -> bool:
        if not path.is_symlink():
            return not link_targets or path.resolve() not in link_targets
        target = path.resolve()
        is_visited = any(target.is_relative_to(visited) for visited in (root, *link_targets))
        if is_visited or root.is_relative_to(target):
            return False
        link_targets.add(target)
        return True

    for parent, subdirectories, names in os.walk(directory, followlinks=True):
        if is_zarr_directory(Path(parent), names):
            subdirectories.clear()
            yield Path(parent).parent, [Path(parent).name]
            continue
        # Skip the overlays of `pathal check`, even in a copy without the output manifest.
        excluded = {"overlays"} if "areas.csv" in names else set()
        visible = sorted(name for name in subdirectories if name[0] != "." and name not in excluded)
        subdirectories[:] = [name for name in visible if visit_directory(Path(parent, name))]
        yield Path(parent), names


def _is_output(path: Path, outputs: list[OutputDirectory]) -> bool:
    return any(
        output.is_unmodified_output(path.relative_to(output.path).as_posix()) for output in outputs
    )


def is_prediction(path: Path) -> bool:
    """Return whether `path` is named like an output of `pathal predict`."""
    return ".predicted" in path.name.casefold()


def has_label_word(path: Path) -> bool:
    """Return whether the stem of `path` contains a word such as "mask" or "gt"."""
    return any(map(_LABEL_WORD.fullmatch, _WORD_SEPARATOR.split(path.stem)))


def to_file_name(slide: str) -> str:
    """Percent-encode the identifier `slide` as a unique file name that is valid on any platform."""
    return re.sub(r'^\.|[\x00-\x1f%/\\:*?"<>|]', lambda match: f"%{ord(match[0]):02X}", slide)


class LabelMatcher:
    """Finds the images that a label file belongs to, first by file name and then by directory."""

    def __init__(self, images: Iterable[Path], aliases: Mapping[str, Path] | None = None) -> None:
        """Index `images` by file name, and by any of `aliases` that is not already a file name."""
        self._images_by_name: dict[str, list[Path]] = defaultdict(list)
        for image, names in _list_image_names(images).items():
            for name in set(map(_normalize_name, names)):
                self._images_by_name[name].append(image)
        for alias, image in (aliases or {}).items():
            self._images_by_name.setdefault(_normalize_name(alias), [image])
        self._directory_indices: dict[tuple[Path, int], _DirectoryIndex] = {}

    def match_name(self, label: Path) -> tuple[list[Path], str]:
        """Return all images that `label` is named after, and the qualifier in its name.

        The qualifier is the rest of the name without filler words: "tumor" in `a_tumor_mask.png`.
        """
        compressed = _COMPRESSED_NAME.fullmatch(label.name)
        for name, remainder in _iter_name_splits(compressed[1] if compressed else label.stem):
            images = self._images_by_name.get(_normalize_name(name))
            if images and images != [label]:
                words = _WORD_SEPARATOR.split(remainder)
                qualifiers = [word for word in words if word and not _is_filler_word(word)]
                return images, remainder if qualifiers == words else "_".join(qualifiers)
        return [], ""

    def match_path(self, label: Path, labels: Collection[Path]) -> tuple[list[Path], str]:
        """Return `match_name(label)`, restricted to the images whose directories match best.

        `labels` is the set of all label files, which are never treated as images.
        """
        images, qualifier = self.match_name(label)
        if len(images) > 1:
            key = (images[0], len(images))
            if key not in self._directory_indices:
                self._directory_indices[key] = _DirectoryIndex(images)
            images = self._directory_indices[key].find_nearest_images(label)
        if images and _has_closer_image(label, images[0], labels):
            return [], qualifier
        return images, qualifier


def _list_image_names(images: Iterable[Path]) -> dict[Path, list[str]]:
    """Map each of `images` to the names by which a label file may refer to it.

    All scenes of a file have its name, even those that are not in `images`, so it is ambiguous.
    """
    names: dict[Path, list[str]] = {}
    for image in images:
        file, scene = split_scene(image)
        file_names = [file.name, file.stem, re.sub(r"(?i)\.ome$", "", file.stem)]
        if scene is None:
            names[image] = file_names
        elif image not in names:
            for path, scene_name in (list_scenes(file) or {image: ""}).items():
                number = path.name.removeprefix(file.name)
                endings = ("", number, f" {number}", f" - {scene_name}")  # the last is QuPath's
                names[path] = [name + ending for name in file_names for ending in endings]
    return names


class _DirectoryIndex:
    """Indexes same-name images by directory name, since there may be thousands of `CASE/HE.png`."""

    def __init__(self, images: list[Path]) -> None:
        self._directories = {image: set(image.parent.parts) for image in images}
        self._images_by_directory: dict[str, list[Path]] = defaultdict(list)
        for image, directories in self._directories.items():
            for directory in directories:
                self._images_by_directory[directory].append(image)
        self._cache: dict[frozenset[str], list[Path]] = {}

    def find_nearest_images(self, label: Path) -> list[Path]:
        """Return the images that share the most directory names with `label`.

        Among those, only the images with the fewest directory names are returned.
        """
        names = [name for name in label.parent.parts if name in self._images_by_directory]
        if (shared := frozenset(names)) not in self._cache:
            groups = (self._images_by_directory[name] for name in names)
            scores = {
                image: (len(self._directories[image] & shared), -len(self._directories[image]))
                for image in min(groups, key=len, default=self._directories)
            }
            best_score = max(scores.values())
            self._cache[shared] = [image for image in scores if scores[image] == best_score]
        return self._cache[shared]


def _iter_name_splits(stem: str) -> Iterator[tuple[str, str]]:
    """Yield each split of `stem` into an image name and a remainder, longest image name first."""
    yield stem, ""
    separators = list(_WORD_SEPARATOR.finditer(stem))
    for separator in reversed(separators):
        yield stem[: separator.start()], stem[separator.end() :]
    if separators and _is_filler_word(stem[: separators[0].start()]):
        yield stem[separators[0].end() :], ""


def _is_filler_word(word: str) -> bool:
    return word.casefold() in _FILLER_WORDS or bool(_LABEL_WORD.fullmatch(word))


def _normalize_name(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _has_closer_image(label: Path, image: Path, labels: Collection[Path]) -> bool:
    """Return whether a same-name file, possibly unlisted, matches `label` better than `image`.

    `labels/caseA/HE.png` does not belong to `slides/caseB/HE.png` if `slides/caseA/HE.png` exists.
    """
    parts = image.parts
    candidates = (
        Path(*parts[:index], directory, *parts[index + 1 :])
        for directory in set(label.parent.parts) - set(parts)
        for index, part in enumerate(parts[:-1])
        if part not in label.parent.parts
    )
    return any(path not in labels and path.is_file() for path in candidates)


def select_nearest_labels(image: Path, labels: Sequence[Path]) -> list[Path]:
    """Return the paths in `labels` that share the most directory names with `image`."""
    counts = {label: len({*label.parent.parts} & {*image.parent.parts}) for label in labels}
    max_count = max(counts.values())
    return [label for label in labels if counts[label] == max_count]


def match_labels(
    images: Iterable[Path], labels: Iterable[Path], aliases: Mapping[str, Path] | None = None
) -> dict[Path, Path]:
    """Map each image that has a label file to that file, for datasets with a fixed layout.

    Args:
        images: The image paths.
        labels: The candidate label files. Those that match no image are ignored.
        aliases: Name prefixes of label files, each with its image. If it is None, a label file
            must have its image's name, apart from filler words such as `_mask`.

    Raises:
        DatasetError: If a label file matches several images equally well, or the reverse.
    """
    matcher, label_set = LabelMatcher(images, aliases), set(labels)
    candidates = defaultdict(list)
    for label in sorted(label_set):
        matches, qualifier = matcher.match_path(label, label_set)
        if not matches or (qualifier and aliases is None):
            continue
        if len(matches) > 1:
            raise DatasetError(f"{label}: several images match: {format_truncated_list(matches)}")
        candidates[matches[0]].append(label)
    label_by_image = {}
    for image, paths in candidates.items():
        if len(nearest := select_nearest_labels(image, paths)) > 1:
            raise DatasetError(
                f"{image}: several label files match: {format_truncated_list(nearest)}"
            )
        label_by_image[image] = nearest[0]
    return label_by_image
