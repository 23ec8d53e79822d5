"""Prediction of many slides into one output directory, skipping those that are up to date."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile

from filelock import BaseFileLock, FileLock

from pathal.benchmark.execution.executor import group_items
from pathal.common.atomic_io import OutputDirectory
from pathal.common.csv_io import format_csv
from pathal.common.errors import DatasetError, PathalError
from pathal.common.hashing import hash_values
from pathal.common.parallel import track_progress
from pathal.common.types import BaseConfig
from pathal.datasets.file_search import is_prediction, to_file_name
from pathal.datasets.manifest.dataset import CONFIG_NAME, find_manifest
from pathal.datasets.manifest.file_types import get_dicom_series
from pathal.datasets.manifest.generation import assign_slide_names
from pathal.datasets.manifest.label_matching import resolve_parent
from pathal.datasets.manifest.reader import read_manifest
from pathal.datasets.manifest.slide_search import find_images_and_labels
from pathal.datasets.wsi.formats import get_slide_stem, split_scene
from pathal.datasets.wsi.slide import IMAGE_SUFFIXES, Slide, hash_slides
from pathal.inference.jobs import (
    PredictorSource,
    create_executor,
    format_unfinished_error,
    get_predictor,
)
from pathal.inference.predictor import Predictor
from pathal.inference.resolution import check_resolution
from pathal.inference.sliding_window import SlidingWindowInferer
from pathal.inference.writers import SlidePrediction, write_geojson, write_mask, write_overlay

AREAS_FILE = "areas.csv"
_OUTPUT_VERSION = 2  # increment when the same model and slide would produce different files
_RECORD_DIRECTORY = ".predicted"
_MAX_NAME_DEPTH = 3  # number of parent directories that may be used to make a name unique
_WRITERS = {
    ".predicted.geojson": write_geojson,
    ".predicted.tif": write_mask,
    ".overlay.jpg": write_overlay,
}


@dataclass(frozen=True)
class SlideInput:
    """The image path, output name and resolution override of one slide to predict."""

    image: Path
    stem: str  # the output name, unless it collides with another slide's
    mpp: float | None  # overrides the resolution in the file


class PredictionRecord(BaseConfig):
    """The inputs and measurements of one slide's output files. The field names are stored keys."""

    name: str
    image: str  # absolute path
    content: str  # digest of the image
    series: str = ""  # the SeriesInstanceUID of a DICOM slide
    model: str = ""  # prefix of the model's checksum
    made_from: str = ""  # digest of all inputs; empty until every output file is written
    mpp: float | None = None
    aspect: float = 1
    pixels: dict[str, float] = {}  # level-0 pixel count per class
    tissue_fractions: dict[str, float] = {}  # by class
    out_of_distribution: float | None = None  # fraction of the tissue unlike the training tiles
    corrupt: int = 0  # number of unreadable windows


@dataclass(frozen=True)
class SlidePredictionResult:
    """The prediction records, skipped files and errors of one `predict_slides` call."""

    output_directory: Path
    records: list[PredictionRecord]  # of the slides that were predicted or were up to date
    predicted_count: int  # excludes the slides that were up to date
    modified_paths: list[Path]  # output files that the user has modified, which are preserved
    errors: list[str]  # one message per skipped input
    mask_paths: list[Path]  # images in the input directories that were skipped as masks


class PredictionIndex:
    """The prediction records of `output` by slide name, restricted to `names` if it is given."""

    def __init__(self, output: OutputDirectory, names: Sequence[str] = ()) -> None:
        self._output = output
        self.records: dict[str, PredictionRecord] = {}
        directory = output.path / _RECORD_DIRECTORY
        paths = [directory / f"{hash_values(name)}.json" for name in names]
        for path in paths or sorted(directory.glob("[!.]*.json")):
            if output.is_unmodified_output(f"{_RECORD_DIRECTORY}/{path.name}"):
                # A record from another version fails validation, so its slide is predicted again.
                with suppress(ValueError):
                    record = PredictionRecord(**json.loads(path.read_bytes()))
                    self.records[record.name] = record

    def save_record(self, record: PredictionRecord) -> None:
        if record != self.records.get(record.name):
            file_name = f"{_RECORD_DIRECTORY}/{hash_values(record.name)}.json"
            self._output.write_file(file_name, json.dumps(record.model_dump()))
        self.records[record.name] = record

    def assign_names(self, stems: dict[Path, str]) -> dict[Path, str]:
        """Return a unique output name for each image in `stems`; recorded names never change.

        A new name is reserved by a record without `content`, so no concurrent call assigns it.
        """
        names = self._find_recorded_names(stems)
        used_names = {name.casefold() for name in self.records}
        candidates = {
            image: _list_name_candidates(image, stem)
            for image, stem in stems.items()
            if image not in names
        }
        counts = Counter(
            name for options in candidates.values() for name in set(map(str.casefold, options))
        )
        unique_names = {name for name, count in counts.items() if count == 1} - used_names
        for image, options in candidates.items():
            names[image] = next((n for n in options if n.casefold() in unique_names), options[-1])
            if names[image] not in self.records:
                self.save_record(PredictionRecord(name=names[image], image=str(image), content=""))
        return names

    def release_name(self, name: str) -> None:
        """Delete the reservation of `name`, unless its slide has started to write files."""
        if name in self.records and not self.records[name].content:
            self._output.remove_file(f"{_RECORD_DIRECTORY}/{hash_values(name)}.json")

    def _find_recorded_names(self, stems: dict[Path, str]) -> dict[Path, str]:
        """Match images to records by path, by DICOM series, or by file name and digest if moved."""
        names_by_path = {record.image: name for name, record in self.records.items()}
        moved_names = {
            (record.content, Path(record.image).name): name
            for name, record in self.records.items()
            if Path(record.image) not in stems and not split_scene(Path(record.image))[0].exists()
        }
        moved_file_names = {file_name for _, file_name in moved_names}
        names = {image: names_by_path[str(image)] for image in stems if str(image) in names_by_path}
        names_by_series = {
            record.series: name
            for name, record in self.records.items()
            if record.series and Path(record.image) not in stems
        }
        for image in stems:
            if image not in names and (name := names_by_series.get(get_dicom_series(image))):
                names[image] = name
            if image not in names and image.name in moved_file_names:
                with suppress(KeyError, PathalError):  # a different slide, or an unreadable one
                    names[image] = moved_names.pop((hash_slides([image])[image], image.name))
        return names

    def format_areas_csv(self) -> str:
        rows = []
        for name, record in sorted(self.records.items()):
            pixel_mm2 = ((record.mpp or float("nan")) / 1000) ** 2 * record.aspect
            rows += [
                [
                    *(
                        name,
                        class_name,
                        count * pixel_mm2,
                        round(count),
                        record.image,
                        record.model,
                    ),
                    *(record.tissue_fractions.get(class_name), record.out_of_distribution),
                ]
                for class_name, count in record.pixels.items()
            ]
        columns = ["slide", "class", "mm2", "pixels", "image", "model"]
        return format_csv([*columns, "tissue_fraction", "out_of_distribution"], rows)


def _list_name_candidates(image: Path, stem: str) -> list[str]:
    """Return output names for `image` in order of preference; the last is unique to its path."""
    parents = image.parts[1:-1]
    qualified = ["_".join([*parents[-depth:], stem]) for depth in range(1, _MAX_NAME_DEPTH + 1)]
    return [stem, *qualified, image.name, f"{stem}_{hash_values(str(image))[:8]}"]


def predict_slides(
    model: PredictorSource,
    input_paths: Sequence[Path],
    output_directory: Path,
    mpp: float | None = None,
) -> SlidePredictionResult:
    """Write polygons, a mask and an overlay for each slide, and areas.csv for all of them.

    A slide that fails is skipped and reported in the result.

    Args:
        model: A segmentation model. The settings of a `ModelReference` decide where it runs.
        input_paths: Slide files, directories of slides, or dataset directories with a manifest.
        output_directory: May be shared with earlier and concurrent calls.
        mpp: Micrometres per pixel, overriding the resolution in the slide files.
    """
    output = OutputDirectory(output_directory, is_shared=True)
    output.check_no_conflicts([AREAS_FILE])
    slides, errors, mask_paths = find_slides(input_paths, mpp)
    with _get_index_lock(output_directory):
        index = PredictionIndex(output)
        names = index.assign_names({slide.image: slide.stem for slide in slides})
    records, pending = {}, []
    for slide in track_progress(slides, "Checking slides", transient=True):
        name = names[slide.image]
        with _collect_error(slide, errors):
            if _is_up_to_date(model, slide, name, output, index):
                records[name] = index.records[name]
            else:
                pending.append((name, slide))
    jobs = [SlideJob(model, group, output_directory.absolute()) for group in group_items(pending)]
    try:
        with (
            create_executor(model, len(jobs)) as executor,
            track_progress(pending, "Slides") as progress_bar,
        ):

            def show_progress(job_count: int) -> None:
                progress_bar.update(len(pending) * job_count // len(jobs) - progress_bar.n)

            results = executor.execute_jobs(jobs, show_progress)
    finally:
        _write_areas(output_directory)
    up_to_date_count = len(records)
    for job_index, job in enumerate(jobs):
        unfinished = [format_unfinished_error(slide.image) for _, slide in job.slides]
        job_records, job_errors = results.get(job_index, ({}, unfinished))
        records |= job_records
        errors += job_errors
    modified_paths = output.find_conflicts(
        file_name for name in records for file_name in _get_file_names(name)
    )
    return SlidePredictionResult(
        output_directory,
        [records[names[slide.image]] for slide in slides if names[slide.image] in records],
        len(records) - up_to_date_count,
        modified_paths,
        errors,
        mask_paths,
    )


@dataclass(frozen=True)
class SlideJob:
    """Predicts `slides`, each with its output name, and returns their records and errors."""

    model: PredictorSource
    slides: Sequence[tuple[str, SlideInput]]
    output_directory: Path

    def __str__(self) -> str:
        return f"the prediction of {self.slides[0][1].image}"

    def __call__(self) -> tuple[dict[str, PredictionRecord], list[str]]:
        predictor, errors = get_predictor(self.model), list[str]()
        output = OutputDirectory(self.output_directory, is_shared=True)
        index, records = PredictionIndex(output, [name for name, _ in self.slides]), {}
        for name, slide in self.slides:
            with _collect_error(slide, errors):
                _update_slide_outputs(predictor, slide, name, output, index)
                records[name] = index.records[name]
            index.release_name(name)
        return records, errors


@contextmanager
def _collect_error(slide: SlideInput, errors: list[str]) -> Iterator[None]:
    """Append an exception's message to `errors`, so that the remaining slides continue."""
    try:
        yield
    except PathalError as error:
        errors.append(str(error))
    except Exception as error:
        errors.append(f"{slide.image}: {type(error).__name__}: {error}")


def find_slides(
    input_paths: Sequence[Path], mpp: float | None
) -> tuple[list[SlideInput], list[str], list[Path]]:
    """Return the distinct slides in `input_paths`, errors for unreadable ones, and the masks."""
    images, errors, labels = [], [], set[Path]()
    slides: dict[Path, SlideInput] = {}
    for path in input_paths:
        try:
            if (path / CONFIG_NAME).is_file() and (manifest_path := find_manifest(path)).is_file():
                slides |= _read_manifest_slides(manifest_path, mpp)
            elif path.is_dir():
                result = find_images_and_labels([path], None)
                images += result.images
                errors += result.errors
                labels |= result.labels
            elif split_scene(path)[0].exists():
                images.append(resolve_parent(path.absolute()))
            else:
                errors.append(f"{path}: no such file or directory")
        except DatasetError as error:
            errors.append(str(error))
    for image, name in assign_slide_names(list(dict.fromkeys(images)), Path.cwd()).items():
        # A DICOM series is named after its directory.
        stem = name if name == image.parent.name else get_slide_stem(image)
        slides.setdefault(image, SlideInput(image, stem, mpp))
    masks = [
        path
        for path in sorted(labels.difference(images))
        if path.suffix.lower() in IMAGE_SUFFIXES and not is_prediction(path)
    ]
    return list(slides.values()), errors, masks


def _read_manifest_slides(manifest_path: Path, mpp: float | None) -> dict[Path, SlideInput]:
    entries, errors, _ = read_manifest(manifest_path)
    if errors:
        raise DatasetError("\n".join(errors))
    slides = [
        SlideInput(resolve_parent(entry.image.absolute()), entry.slide, entry.mpp or mpp)
        for entry in entries
    ]
    return {slide.image: slide for slide in slides}


def _hash_inputs(model: PredictorSource, content: str, mpp: float | None) -> str:
    return hash_values(_OUTPUT_VERSION, model.checksum, model.tiling, content, mpp)


def _is_up_to_date(
    model: PredictorSource,
    slide: SlideInput,
    name: str,
    output: OutputDirectory,
    index: PredictionIndex,
) -> bool:
    """Return whether the outputs of `slide` exist and are current, and update its recorded path."""
    if not (record := index.records[name]).made_from:
        return False
    if record.made_from != _hash_inputs(model, hash_slides([slide.image])[slide.image], slide.mpp):
        return False
    index.save_record(record.model_copy(update={"image": str(slide.image)}))
    return all((output.path / file_name).exists() for file_name in _get_file_names(name))


def _update_slide_outputs(
    predictor: Predictor,
    slide_input: SlideInput,
    name: str,
    output: OutputDirectory,
    index: PredictionIndex,
) -> None:
    """Predict `slide_input`, write its missing or outdated files, and update `index`."""
    image, mpp = slide_input.image, slide_input.mpp
    content, series = hash_slides([image])[image], get_dicom_series(image)
    record = PredictionRecord(name=name, image=str(image), content=content, series=series)
    inputs_digest = _hash_inputs(predictor, content, mpp)
    writers = dict(zip(_get_file_names(name), _WRITERS.values(), strict=True))
    if (previous := index.records.get(name)) and previous.made_from == inputs_digest:
        writers = {file: writers[file] for file in writers if not (output.path / file).exists()}
        if not writers:  # a requeued task has written them
            return
    output.check_no_conflicts(writers)
    output.path.mkdir(parents=True, exist_ok=True)
    # The system's temporary directory may be backed by memory, so the output directory is used.
    with (
        Slide(image, mpp, predictor.applies_icc_profiles) as slide,
        TemporaryFile(dir=output.path) as temporary_file,
    ):
        check_resolution(slide, predictor.tiling.mpp, predictor.slide_mpp_range, bool(mpp))
        inferer = SlidingWindowInferer(predictor, slide)
        class_map = inferer.predict_class_map(temporary_file)
        prediction = SlidePrediction(slide, predictor.classes, class_map, inferer.scale)
        if len(writers) == len(_WRITERS):
            # Mark the slide incomplete: an interruption would leave files from two predictions.
            index.save_record(record)
        for file_name, writer in writers.items():
            with output.stage_file(file_name) as temporary_path:
                writer(prediction, temporary_path)
    measurements = {
        "model": predictor.checksum[:8],
        "made_from": inputs_digest,
        "mpp": slide.known_mpp,
        "aspect": slide.aspect,
        "pixels": prediction.compute_areas(),
        "tissue_fractions": prediction.compute_tissue_fractions(inferer.glass_pixel_count),
        "out_of_distribution": inferer.compute_novel_fraction(),
        "corrupt": len(inferer.corrupt_windows),
    }
    index.save_record(record.model_copy(update=measurements))


def _get_file_names(slide_name: str) -> list[str]:
    return [to_file_name(slide_name) + suffix for suffix in _WRITERS]


def _write_areas(output_directory: Path) -> None:
    """Write areas.csv from freshly read records, which include those of concurrent processes."""
    with _get_index_lock(output_directory):
        output = OutputDirectory(output_directory, is_shared=True)
        if (index := PredictionIndex(output)).records:
            output.write_file(AREAS_FILE, index.format_areas_csv())


def _get_index_lock(output_directory: Path) -> BaseFileLock:
    return FileLock(output_directory / _RECORD_DIRECTORY / "areas.lock")
