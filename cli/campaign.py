"""The commands of an annotation campaign, from the manifest to predictions.

Typer derives command and option names from the function and parameter names.
"""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from pathal.cli.options import Learner, Set, Slurm, Workers, collect_overrides
from pathal.common.errors import DatasetError, PathalError
lazy from pathal.campaign.suggest import SuggestRequest, prepare_next_batch, suggest_batch
lazy from pathal.campaign.train import train_campaign
lazy from pathal.cli.messages import (
    format_patch_predictions,
    format_slide_predictions,
    format_suggest_result,
    format_train_result,
)
lazy from pathal.datasets.manifest.generation import write_manifest
lazy from pathal.datasets.manifest.validation import validate_dataset
lazy from pathal.datasets.wsi.slide import PLAUSIBLE_MPP_RANGE, is_plausible_mpp
lazy from pathal.inference.export import export_model
lazy from pathal.inference.jobs import open_model
lazy from pathal.inference.model_file import check_model_replaceable, write_model
lazy from pathal.inference.patches import predict_patches
lazy from pathal.inference.slides import predict_slides

_MAX_PRINTED_ERRORS = 50

StateFile = Annotated[Path | None, Option(help="The state file (default DIR/campaign.json).")]
SameScan = Annotated[
    list[str] | None,
    Option(metavar="SLIDE|all", help="Keep the labels of a slide whose file was only converted."),
]


class Query(StrEnum):
    """The choices of --query."""

    patient = "patient"
    tile = "tile"
    point = "point"


def init(
    slides: Annotated[list[Path], Argument(metavar="SLIDES_DIR...", help="Searched recursively.")],
    annotations: Annotated[
        Path | None, Option(help="The annotations' directory, if it is separate.")
    ] = None,
    patient: Annotated[
        str | None, Option(metavar="REGEX", help="Extracts the patient ID from a path.")
    ] = None,
    out: Annotated[Path | None, Option(help="Default: the first SLIDES_DIR.")] = None,
) -> None:
    """Generate manifest.csv and dataset.toml for your slides."""
    out = out or slides[0]
    result = write_manifest(slides, annotations, patient, out)
    next_step = f"Read {result.manifest_path} and {result.config_path}, then: pathal check {out}"
    print(*result.notes, next_step, sep="\n")


def check(
    directory: Annotated[
        Path, Argument(metavar="DIR", help="Contains manifest.csv and dataset.toml.")
    ],
    out: Annotated[Path, Option(help="The directory for overlays and areas.csv.")] = Path(
        "runs/check"
    ),
) -> None:
    """Validate your slides and annotations, and draw an overlay of each slide's labels."""
    report = validate_dataset(directory, out)
    summary = "\n".join([*report.notes, f"Overlays and areas.csv: {out}"])
    if report.errors:
        error_list = "".join(f"\n- {error}" for error in report.errors)
        raise DatasetError(f"problems found: {len(report.errors)}{error_list}\n{summary}")
    print(f"No problems found.\n{summary}")


def suggest(
    directory: Annotated[
        Path, Argument(metavar="DIR", help="Contains manifest.csv and dataset.toml, or patches.")
    ],
    out: Annotated[
        Path, Option(help="The directory for suggestions.csv, and the labelling page or regions.")
    ],
    count: Annotated[
        int | None, Option("-n", min=1, help="The batch size (default 10; 100 points or patches).")
    ] = None,
    query: Annotated[
        Query | None, Option(help="The unit to annotate (default: the last batch's, or patient).")
    ] = None,
    classes: Annotated[
        str | None, Option(metavar="A,B,C", help="The target classes of patches; needed once.")
    ] = None,
    strategy: Annotated[str, Option(help="A name from `pathal list`, or my.py:Name.")] = "cover",
    learner: Learner = None,
    set_: Set = None,
    random_share: Annotated[
        float | None,
        Option(min=0, max=1, help="The fraction sampled at random for evaluation (default 0.2)."),
    ] = None,
    sample_size: Annotated[
        int | None, Option(min=1, help="The candidate tiles per batch (default 256 of 512 pixels).")
    ] = None,
    prepare: Annotated[
        bool, Option(help="Encode the next batch's candidates after writing this batch.")
    ] = True,
    exclude: Annotated[list[str] | None, Option(help="Never suggest this patient.")] = None,
    release: Annotated[
        list[str] | None, Option(help="Make this pending or excluded patient a candidate again.")
    ] = None,
    another: Annotated[
        bool, Option("--another", help="Select a new batch even if nothing changed.")
    ] = False,
    campaign: StateFile = None,
    same_scan: SameScan = None,
) -> None:
    """Select the patients, tiles, points or patches to annotate next."""
    overrides = collect_overrides(locals())
    if query:
        overrides["budget"] = overrides.get("budget", {}) | {"query": query.value}
    if classes:
        overrides["openset"] = overrides.get("openset", {}) | {"targets": classes}
    request = SuggestRequest(
        count, exclude or [], release or [], another, random_share, same_scan or [], sample_size
    )
    state_path = campaign or directory / "campaign.json"
    result = suggest_batch(directory, request, overrides, out, state_path)
    print(format_suggest_result(result), flush=True)
    if prepare and len(result.next_tiles):
        counts = f"{len(result.next_tiles):,} of {len(result.project.store.tiles):,} tiles"
        print(f"You can start. Preparing {counts} for the next batch; Ctrl+C is safe.", flush=True)
        prepare_next_batch(result)


def train(
    directory: Annotated[Path, Argument(metavar="DIR", help="The campaign's directory.")],
    out: Annotated[Path, Option(metavar="MODEL.safetensors", help="The file to write.")],
    learner: Learner = None,
    set_: Set = None,
    campaign: StateFile = None,
    same_scan: SameScan = None,
) -> None:
    """Train a model on all annotations, and print its scores."""
    overrides = collect_overrides(locals())
    check_model_replaceable(out)
    result = train_campaign(directory, overrides, campaign, same_scan or [])
    saved_model = export_model(
        result.model,
        result.inputs,
        result.config,
        task=result.task,
        classes=result.classes,
        tiling=result.tiling,
        training_tiles=result.training_tiles,
        quality=result.quality,
        provenance=result.provenance,
        logit_offsets=result.area_correction.logit_offsets,
    )
    write_model(out, saved_model)
    print(format_train_result(result))
    print(f"The model is in {out}. `pathal predict` applies it.")


def predict(
    model: Annotated[
        Path, Argument(metavar="MODEL.safetensors", help="A file that `train` wrote.")
    ],
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_DIRECTORY...")],
    out: Annotated[Path, Option(help="The output directory of the predictions.")],
    mpp: Annotated[
        float | None, Option(help="µm per pixel; overrides the images' metadata.")
    ] = None,
    learner: Annotated[str | None, Option(help="my.py:Name, for a custom learner's model.")] = None,
    set_: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="Such as encoder.weights or runtime.device."),
    ] = None,
    workers: Workers = None,
    slurm: Slurm = False,
) -> None:
    """Segment slides, or classify patches, with a trained model."""
    overrides = collect_overrides(locals())
    if mpp is not None and not is_plausible_mpp(mpp):
        min_mpp, max_mpp = PLAUSIBLE_MPP_RANGE
        raise PathalError(f"--mpp {mpp:g}: expected µm per pixel, from {min_mpp:g} to {max_mpp:g}")
    if out.exists() and not out.is_dir():
        raise PathalError(f"{out}: is a file; --out must be a directory")
    reference = open_model(model, overrides)
    if reference.task == "segmentation":
        slide_result = predict_slides(reference, images, out, mpp)
        summary, errors = format_slide_predictions(slide_result), slide_result.errors
    elif mpp is None:
        patch_result = predict_patches(reference, images, out)
        summary, errors = format_patch_predictions(patch_result), patch_result.errors
    else:
        raise PathalError(f"{model}: classifies whole patches at any scale; omit --mpp")
    print(summary)
    if errors:
        lines = [f"could not predict {len(errors)}:", *errors[:_MAX_PRINTED_ERRORS]]
        raise PathalError("\n".join(lines))


COMMANDS = (init, check, suggest, train, predict)
