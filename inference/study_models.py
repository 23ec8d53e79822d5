"""Saves the last model of a study's run as a model file."""

from pathlib import Path

from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.engine.training import LazyModel
from pathal.benchmark.study.provenance import collect_provenance
from pathal.inference.export import export_model
from pathal.inference.model_file import write_model


def save_study_model(context: ExperimentContext, lazy_model: LazyModel, path: Path) -> None:
    """Write `lazy_model` to the model file `path`; the `save_model` callback of `run_study`."""
    training_tiles = context.data.store.tiles.iloc[lazy_model.labels.drop_unlabelled_tiles().tiles]
    saved_model = export_model(
        lazy_model.model,
        context.inputs,
        context.config,
        task=context.data.task.name,
        classes=context.data.oracle.classes,
        tiling=context.data.catalog.tiling,
        training_tiles=training_tiles,
        quality={},
        provenance=collect_provenance(context),
    )
    write_model(path, saved_model)
