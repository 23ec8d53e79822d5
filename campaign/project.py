"""Loading of a campaign's directory: its config, tiles, annotations and answers."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from pathal.benchmark.config.factories import create_dataset
from pathal.benchmark.config.loading import RawConfig, merge_configs, resolve_paths
from pathal.benchmark.config.schema import Config, Role, get_keys_with_role
from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.engine.data import load_catalog, load_data
from pathal.benchmark.engine.tasks import get_task
from pathal.benchmark.learners.device import configure_runtime
from pathal.benchmark.learners.labels import NO_LABEL, Points
from pathal.benchmark.settings import resolve
from pathal.benchmark.study.provenance import collect_provenance
from pathal.campaign.annotations import Annotations, add_review_status
from pathal.campaign.answers import Answers, find_misplaced_files, read_answers
from pathal.campaign.consensus import Tie
from pathal.campaign.coordinates import CoordinateMapper
from pathal.campaign.inputs import CampaignInputs, create_campaign_inputs, hash_pca
from pathal.campaign.label_context import LabelContexts
from pathal.campaign.responses import check_target_names
from pathal.campaign.state import NON_TARGET_CLASS, Campaign, update_id_spellings
from pathal.campaign.trainer import CampaignTrainer, create_campaign_trainer
from pathal.common.errors import DatasetError, StudyError, format_truncated_list
from pathal.common.hashing import hash_values
from pathal.common.types import BoolArray, IndexArray
from pathal.datasets.adapters.patches import ClassFolders, build_custom_patch_catalog
from pathal.datasets.base import Catalog, Entry
from pathal.datasets.file_search import find_files
from pathal.datasets.manifest.dataset import find_manifest
from pathal.datasets.manifest.label_matching import ANSWERS_DIRECTORY
from pathal.datasets.manifest.reader import replace_label_files
from pathal.datasets.tile_store import TileStore, build_store
from pathal.datasets.wsi.slide import IMAGE_SUFFIXES

_DEFAULT_SETTINGS = {"strategies": "cover", "split": {"validation": 0, "test": 0}}


@dataclass(frozen=True)
class Project:
    """A campaign's dataset and labels, loaded and ready for selection and training."""

    config: Config
    catalog: Catalog
    store: TileStore  # `store.tiles` has the additional columns of `add_review_status`
    coordinate_mapper: CoordinateMapper
    pool_mask: BoolArray  # per tile
    answer_choices: tuple[str, ...]  # excludes "cannot tell"
    answers: Answers
    label_contexts: LabelContexts
    training_annotation: Annotations  # on the pool
    test_annotation: Annotations  # on the test patients
    inputs: CampaignInputs
    uses_features: bool  # whether the learner or a strategy reads `inputs.features`
    trainer: CampaignTrainer
    provenance: dict[str, Any]
    warnings: list[str]

    @property
    def answered_indices(self) -> IndexArray:
        """The flat pixel indices of all answers, including those without a class."""
        return np.fromiter(self.answers.class_ids, np.intp)

    @property
    def image_hashes(self) -> dict[str, str]:
        """The hash of each slide's image file, which the labelling page writes into its rows."""
        return self.label_contexts.image_hashes

    @property
    def ties(self) -> list[Tie]:
        """The questions that need a decision."""
        return self.answers.ties


def load_project(
    directory: Path,
    config: Config,
    campaign: Campaign,
    state_path: Path,
    same_scans: Collection[str] = (),
) -> Project:
    """Load the images, annotations and answers in `directory`.

    Args:
        directory: Contains either manifest.csv and dataset.toml, or patch images.
        config: The result of `resolve_config`.
        campaign: The campaign's state. It is updated in place with the dataset's spelling of
            IDs, and with the contexts of new labels.
        state_path: The path of the state file. The frozen PCA is stored next to it.
        same_scans: Slides whose image file has changed, but shows the same scan.
    """
    configure_runtime(config.runtime)
    is_patch_task = get_task(config).name == "openset"
    catalog = _list_patches(config) if is_patch_task else _list_slides(config)
    warnings = []
    if campaign.batches or campaign.excluded:
        patients, slides = {e.patient for e in catalog.entries}, {e.slide for e in catalog.entries}
        warnings += update_id_spellings(campaign, patients, slides)
    contexts = LabelContexts(catalog, campaign)
    contexts.declare_same_scans(same_scans)
    catalog = contexts.drop_outdated_label_files(catalog)
    store = build_store(catalog, get_task(config).name, keep_unannotated=True, defer_images=True)
    if is_patch_task:
        store = _add_patch_geometry(store)
    mapper = CoordinateMapper(store.tiles, store.tile_size, contexts.is_current_image)
    if not is_patch_task:
        outdated_slides = []
        if catalog.unannotated == "background":
            outdated_slides = contexts.find_slides_predating_a_class(store)
        if outdated_slides:
            warnings.append(
                "Unannotated tissue is not background on slides whose annotations predate a class "
                f"({len(outdated_slides)}): {format_truncated_list(outdated_slides)}. Outline that "
                "class, or draw a `background` rectangle over a slide that has none of it."
            )
        store = add_review_status(store, catalog, campaign.batches, mapper, outdated_slides)
        mapper = CoordinateMapper(store.tiles, store.tile_size, contexts.is_current_image)
    context = ExperimentContext(config, load_data(config, catalog, store))
    classes, answers_directory = context.data.oracle.classes, directory / ANSWERS_DIRECTORY
    choices = (*classes, NON_TARGET_CLASS) if is_patch_task else classes
    answers = read_answers(answers_directory, catalog, choices, mapper, contexts)
    outputs = [Path(batch.output_directory) for batch in campaign.batches if batch.output_directory]
    warnings += [
        f"Not read until it is moved into {answers_directory}: {path}"
        for path in find_misplaced_files(answers_directory, [directory, *outputs])
    ]

    context.inputs = inputs = create_campaign_inputs(context, state_path)
    context.check_learner_support()
    split = context.get_seed_context(config.first_seed).split
    pool_mask = np.isin(np.arange(len(store.tiles)), split.pool)
    test_mask = (store.tiles.split == "test").to_numpy(copy=True)
    test_mask[split.held_out.get("test", [])] = True
    annotations = _collect_annotations(store, answers.class_ids)
    is_readable = np.zeros(len(store.tiles), bool)
    is_readable[store.images.extract_tiles(annotations.tiles)] = True
    if corrupt_slides := sorted(
        set(store.tiles.slide.iloc[annotations.tiles[~is_readable[annotations.tiles]]])
    ):
        warnings.append(
            "Labels excluded because their tiles are corrupt; copy or export these slides again: "
            f"{format_truncated_list(corrupt_slides)}."
        )
    annotations = annotations.select_tiles(is_readable)
    inputs.expect_tiles(annotations.tiles)
    has_feature_model = context.learner.uses_features and len(annotations) > 0
    provenance = collect_provenance(context)
    provenance["fingerprints"] |= {
        "answers": hash_values(answers.class_ids),
        "reduction": hash_pca(inputs.features.reduction if has_feature_model else {})[:20],
    }
    return Project(
        config=config,
        catalog=catalog,
        store=store,
        coordinate_mapper=mapper,
        pool_mask=pool_mask,
        answer_choices=choices,
        answers=answers,
        label_contexts=contexts,
        training_annotation=annotations.select_tiles(pool_mask),
        test_annotation=annotations.select_tiles(test_mask),
        inputs=inputs,
        uses_features=context.uses_features,
        trainer=create_campaign_trainer(
            context, inputs, annotations, campaign.batches, mapper, provenance, state_path
        ),
        provenance=provenance,
        warnings=[*dict.fromkeys(store.warnings), *warnings, *answers.warnings],
    )


def _collect_annotations(store: TileStore, answers: dict[int, int]) -> Annotations:
    class_ids = {index: class_id for index, class_id in answers.items() if class_id != NO_LABEL}
    points = Points.from_flat_indices(np.fromiter(class_ids, np.intp), store.tile_size)
    mask_tiles = np.flatnonzero(store.tiles.has_labels)
    return Annotations(mask_tiles, points, np.fromiter(class_ids.values(), np.intp))


def extract_persistent_settings(settings: RawConfig) -> RawConfig:
    """Return the `settings` that a batch stores for later commands, with absolute paths."""
    persistent = _select_settings(settings, Role.CAMPAIGN_MODEL)
    return resolve_paths(persistent | _select_settings(settings, Role.CAMPAIGN_PATCHES), Path.cwd())


def merge_stored_patch_settings(settings: RawConfig, stored: RawConfig) -> RawConfig:
    """Merge `settings` over the `stored` patch settings, as patches have no dataset.toml."""
    return merge_configs(_select_settings(stored, Role.CAMPAIGN_PATCHES), settings)


def merge_stored_model_settings(settings: RawConfig, stored: RawConfig) -> RawConfig:
    """Merge `settings` over `stored`, dropping the stored `training` if the learner changes."""
    stored_learner = stored.get("learner", Config().learner)
    if settings.get("learner", stored_learner) != stored_learner:
        stored = {key: value for key, value in stored.items() if key != "training"}
    return merge_configs(stored, settings)


def _select_settings(settings: RawConfig, role: Role) -> RawConfig:
    return {key: settings[key] for key in get_keys_with_role(role) if key in settings}


def resolve_config(directory: Path, settings: RawConfig) -> Config:
    """Resolve `settings` to a `Config`; a `directory` without a manifest is a patch dataset."""
    dataset, manifest_path = "folder", find_manifest(directory)
    if directory.is_dir() and not manifest_path.exists() and "dataset" not in settings:
        dataset = "class-folders"
        if not settings.get("openset", {}).get("targets"):
            raise StudyError(
                f"{manifest_path}: no such file. For slides, generate it with `pathal init`. "
                "For a directory of patches, run `pathal suggest` with --classes A,B,C"
            )
        settings = merge_configs(settings, {"budget": {"query": "patient"}})  # whole patches
    elif "targets" in settings.get("openset", {}):
        raise StudyError(
            "--classes applies only to a directory of patches; for slides, use dataset.toml"
        )
    source = {"dataset": dataset, "data": directory}
    config = resolve(**merge_configs(_DEFAULT_SETTINGS, source, settings))
    if len(config.strategies) > 1 or config.segmentation.true_mask_filter:
        raise StudyError("a campaign accepts one strategy, and no segmentation.true_mask_filter")
    check_target_names(config.openset.targets)
    return config


def _list_slides(config: Config) -> Catalog:
    """List the manifest's slides, ignoring listed label files that do not exist yet."""
    catalog = load_catalog(config)
    label_paths = {file.path for entry in catalog.entries for file in entry.label_files}
    if missing := {path for path in label_paths if not path.exists()}:
        entries = [
            replace_label_files(entry, [f for f in entry.label_files if f.path not in missing])
            for entry in catalog.entries
        ]
        warning = (
            f"Annotation files that are listed but do not exist yet ({len(missing)}): "
            f"{format_truncated_list(sorted(missing), 3)}"
        )
        catalog = replace(catalog, entries=entries, notes=(*catalog.notes, warning))
    return catalog


def _list_patches(config: Config) -> Catalog:
    """List every image as an unlabelled patch, named by its path relative to the directory."""
    dataset = create_dataset(config)
    if not isinstance(dataset, ClassFolders):
        raise StudyError("a patch campaign accepts a directory and --classes, but no `dataset`")
    directory = dataset.folder
    images = find_files(directory, IMAGE_SUFFIXES)
    if not images:
        raise DatasetError(f"{directory}: contains neither a manifest.csv nor images")
    names = ["/".join(image.parts[len(directory.parts) :]) for image in images]
    entries = [Entry(name, name, image) for name, image in zip(names, images, strict=True)]
    return replace(build_custom_patch_catalog(entries, dataset.patient_pattern), notes=())


def _add_patch_geometry(store: TileStore) -> TileStore:
    size = store.tile_size
    tiles = store.tiles.assign(x=0, y=0, extent=size, width=size, height=size, aspect=1)
    return replace(store, tiles=tiles.assign(outlined=0, done=False, has_labels=False))
