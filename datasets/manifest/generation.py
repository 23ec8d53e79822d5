"""Generation of `manifest.csv` and `dataset.toml` from directories of images and label files."""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import tomli_w

from pathal.common.atomic_io import write_text_atomically
from pathal.common.csv_io import format_csv
from pathal.common.errors import DatasetError, format_truncated_list
from pathal.common.parallel import map_in_threads
from pathal.common.paths import format_relative_path
from pathal.datasets.annotations import is_polygon_file
from pathal.datasets.annotations.color_tables import read_class_colors
from pathal.datasets.annotations.masks import MASK_SUFFIXES, list_mask_values
from pathal.datasets.annotations.readers import read_polygon_file
from pathal.datasets.base import MIN_TILE_SIZE, LabelFile
from pathal.datasets.file_search import LabelMatcher
from pathal.datasets.label_map import MAX_CLASSES, guess_reserved_class, normalize_class_name
from pathal.datasets.manifest.dataset import CONFIG_NAME, find_manifest
from pathal.datasets.manifest.file_types import (
    get_dicom_series,
    identify_slide,
)
from pathal.datasets.manifest.label_matching import LabelAssignment, resolve_parent
from pathal.datasets.manifest.reader import COLUMNS
from pathal.datasets.manifest.slide_search import find_images_and_labels
from pathal.datasets.wsi.formats import get_slide_stem, list_scenes, split_scene
from pathal.datasets.wsi.slide import Slide

_TCGA_PATIENT = re.compile(r"TCGA-\w\w-\w{4}")
_MAX_PRETILED_SIZE = 1024  # equal square images up to this size are treated as tiles


@dataclass(frozen=True)
class GeneratedManifest:
    """The paths that `write_manifest` wrote, and notes on what the user should review."""

    manifest_path: Path
    config_path: Path
    notes: list[str]


@dataclass
class _ImageMetadata:
    mpp: float | None = None
    size: tuple[int, int] = (0, 0)
    label_values: set[str | int] = field(default_factory=set)  # annotation names and mask values
    class_colors: dict[str, str] = field(default_factory=dict)  # from the masks' color tables
    error: str = ""


def write_manifest(
    image_directories: list[Path],
    annotation_directory: Path | None,
    patient_pattern: str | None,
    output_directory: Path,
) -> GeneratedManifest:
    """Write `manifest.csv` and `dataset.toml` to `output_directory`, never overwriting either.

    Args:
        image_directories: The directories to search recursively for images and label files.
        annotation_directory: An additional directory of label files.
        patient_pattern: A regular expression that extracts the patient from an image's name or
            path. By default the patient is the TCGA barcode, or else the slide name.
        output_directory: The directory of both files. The paths in them are relative to it.

    Raises:
        DatasetError: If either file exists, there are no images, or `patient_pattern` fails.
    """
    manifest_path, config_path = find_manifest(output_directory), output_directory / CONFIG_NAME
    if conflicts := [p for p in (manifest_path, config_path) if p.exists(follow_symlinks=False)]:
        raise DatasetError(f"{conflicts[0]} exists already; move it away, or pass another --out")
    search_result = find_images_and_labels(image_directories, annotation_directory)
    slide_names = assign_slide_names(search_result.images, output_directory)
    assignment = LabelAssignment(slide_names, search_result.labels)
    label_files = {
        image: [] if image in assignment.errors_by_image else assignment.files_by_image[image]
        for image in slide_names
    }
    rows = [
        {
            "slide": slide,
            "patient": _extract_patient(image, patient_pattern, output_directory)
            or _remove_scene_number(slide, image),
            "image": _to_relative_path(image, output_directory),
            "annotation": _format_label_files(label_files[image], output_directory),
        }
        for image, slide in slide_names.items()
    ]
    metadata = list(
        map_in_threads(lambda item: _read_metadata(*item), list(label_files.items()), "Reading")
    )
    label_values = {value for item in metadata for value in item.label_values}
    search_directory = (annotation_directory or image_directories[0]).resolve()
    config_text = _format_config(
        metadata, label_values, _to_relative_path(search_directory, output_directory)
    )
    cells = [[row.get(column, "") for column in COLUMNS] for row in rows]
    with DatasetError.wrap_file_errors(output_directory):
        write_text_atomically(manifest_path, format_csv(COLUMNS, cells))
        write_text_atomically(config_path, config_text)
    notes = [
        *_describe_rows(rows, metadata, label_values),
        *(f"Left out: {error}" for error in search_result.errors),
        *_describe_images(slide_names),
        *dict.fromkeys(assignment.errors_by_image.values()),
        *assignment.describe_unused_files(),
    ]
    return GeneratedManifest(manifest_path, config_path, notes)


def assign_slide_names(images: list[Path], base_directory: Path) -> dict[Path, str]:
    """Map one path of each distinct slide in `images` to a unique name.

    The name is the file's stem, or the directory name of a DICOM series. If that is not unique, it
    is the path relative to `base_directory`. Each scene of a file is a slide, such as `a.ome#2`.
    """
    paths_by_slide = defaultdict(list)
    for file in images:
        for image in list_scenes(file) or [file]:
            paths_by_slide[identify_slide(image)].append(image)
    names = {}
    for paths in paths_by_slide.values():
        image = max(paths, key=lambda path: (not path.is_symlink(), _get_file_size(path)))
        is_dicom_series = len(paths) > 1 and get_dicom_series(image)
        names[image] = image.parent.name if is_dicom_series else get_slide_stem(image)
    name_counts = Counter(name.casefold() for name in names.values())
    return {
        image: _to_relative_path(image, base_directory)
        if name_counts[name.casefold()] > 1
        else name
        for image, name in names.items()
    }


def _remove_scene_number(slide: str, image: Path) -> str:
    return slide.rpartition("#")[0] if split_scene(image)[1] else slide


def _get_file_size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0  # `path` may be a broken symlink


def _to_relative_path(path: Path, base_directory: Path) -> str:
    return format_relative_path(resolve_parent(path), base_directory.resolve())


def _extract_patient(image: Path, pattern: str | None, base_directory: Path) -> str | None:
    if pattern is None:
        barcode = _TCGA_PATIENT.match(image.stem)
        return barcode[0] if barcode else None
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise DatasetError(f"--patient {pattern}: {error}") from error
    match = regex.search(image.stem) or regex.search(_to_relative_path(image, base_directory))
    if not match:
        raise DatasetError(f"{image}: --patient {pattern} matches neither its name nor its path")
    return match[match.lastindex or 0]


def _format_label_files(files: list[LabelFile], base_directory: Path) -> str:
    return " | ".join(
        (f"{file.class_name}: " if file.class_name else "")
        + _to_relative_path(file.path, base_directory)
        for file in files
    )


def _read_metadata(image: Path, label_files: list[LabelFile]) -> _ImageMetadata:
    metadata = _ImageMetadata()
    try:
        with Slide(image) as slide:
            metadata.mpp, metadata.size = slide.known_mpp, slide.size
        for file in label_files:
            if file.class_name:
                metadata.label_values |= {file.class_name, 0}
            elif is_polygon_file(file.path):
                annotations = read_polygon_file(file.path)
                metadata.label_values |= {shape.names[-1] for shape in annotations.shapes}
                metadata.label_values |= {name for _, _, name in annotations.points}
            elif class_colors := read_class_colors(file.path):
                metadata.class_colors |= class_colors
                metadata.label_values |= {*class_colors, 0}
            else:
                metadata.label_values |= list_mask_values(file.path)
    except DatasetError as error:
        metadata.error = str(error)
    return metadata


def _format_config(
    metadata: list[_ImageMetadata], label_values: Collection[str | int], annotation_directory: str
) -> str:
    """Return the text of `dataset.toml`, with defaults from `metadata` and `label_values`."""
    edge_lengths = {length for item in metadata for length in item.size}
    is_pretiled = (
        len(edge_lengths) == 1 and MIN_TILE_SIZE <= min(edge_lengths) <= _MAX_PRETILED_SIZE
    )
    mpp_line = 'mpp = "auto"  # 1.0 µm, or 0.5 for a foundation model; without it, the native one'
    lines = [
        f"tile_size = {min(edge_lengths) if is_pretiled else 512}",
        mpp_line if not is_pretiled and any(item.mpp for item in metadata) else f"# {mpp_line}",
        'unannotated = "ignore"  # or "background", if all foreground is annotated',
        "# Searched by file name for slides without an annotation in the manifest:",
        tomli_w.dumps({"annotations": annotation_directory}),
        "[classes]  # class = its names in annotation files, or its values in masks",
    ]
    if 0 in label_values:
        lines.append("# background = [0]  # without this line, 0 in a mask means unannotated")
    class_colors = sorted({pair for item in metadata for pair in item.class_colors.items()})
    for class_name, names in _infer_label_map(label_values).items():
        values = names + [color for name, color in class_colors if name in names]
        key = tomli_w.dumps({class_name: 0}).removesuffix(" = 0\n")
        lines.append(f"{key} = {json.dumps(values, ensure_ascii=False)}")
    return "\n".join(lines) + "\n"


def _infer_label_map(label_values: Collection[str | int]) -> dict[str, list[str | int]]:
    spellings = sorted(value for value in label_values if isinstance(value, str))
    names = {normalize_class_name(name): name for name in reversed(spellings)}
    mask_values = sorted(value for value in label_values if isinstance(value, int) and value)
    classes: dict[str, list[str | int]] = {}
    reserved_classes: dict[str, list[str | int]] = defaultdict(list)
    for normalized_name, name in sorted(names.items()):
        if reserved_class := guess_reserved_class(name):
            reserved_classes[reserved_class].append(name)
        elif normalized_name != "background":
            classes[name] = [name]
    if mask_values == [255]:  # binary masks
        classes["foreground"] = [255]
    elif len(mask_values) >= MAX_CLASSES:  # instance IDs
        classes["foreground"] = [f"1..{max(mask_values[-1], 2**16 - 1)}"]
    else:
        classes |= {f"class {value}": [value] for value in mask_values}
    return (classes or {"tumor": ["Tumor"]}) | reserved_classes


def _describe_images(images: Collection[Path]) -> list[str]:
    """Return notes that list the `images` that are scenes or whose names suggest masks."""
    matcher = LabelMatcher(images)
    categories = {
        "Scenes, each listed as a slide": [image for image in images if split_scene(image)[1]],
        "Named after another image; if they are masks, move them to a directory named masks": [
            image
            for image in images
            if image.suffix.lower() in MASK_SUFFIXES - {".jpg", ".jpeg"}
            and matcher.match_name(image)[0]
        ],
    }
    return [
        f"{text} ({len(paths)}): {format_truncated_list(path.name for path in paths)}"
        for text, paths in categories.items()
        if paths
    ]


def _describe_rows(
    rows: list[dict[str, str]], metadata: list[_ImageMetadata], label_values: set[str | int]
) -> list[str]:
    annotated_count = sum(bool(row["annotation"]) for row in rows)
    notes = [f"Images: {len(rows)}, of which {annotated_count} have an annotation file."]
    notes += [item.error for item in metadata if item.error]
    if any(row["patient"] == row["slide"] for row in rows):
        notes.append("Each slide is its own patient; edit `patient` if a patient has several.")
    slides = [row["slide"] for row, item in zip(rows, metadata, strict=True) if not item.mpp]
    if 0 < len(slides) < len(rows):
        names = format_truncated_list(slides)
        notes.append(f"Fill in `mpp` for these, whose files have no plausible resolution: {names}")
    value_count = sum(isinstance(value, int) for value in label_values - {0})
    if value_count >= MAX_CLASSES:
        notes.append(f"The masks have {value_count} values, listed as instances of one class.")
    for name in sorted(map(str, label_values)):
        if reserved_class := guess_reserved_class(name):
            notes.append(f"{name} is listed under `{reserved_class}`, not as a class.")
    return notes
