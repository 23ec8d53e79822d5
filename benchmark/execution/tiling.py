"""Tiles the large slides of a study in a SLURM job array."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from pathal.benchmark.config.schema import Config
from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.engine.data import load_catalog, load_data
from pathal.benchmark.engine.tasks import get_task
from pathal.benchmark.execution.executor import Executor, group_items
from pathal.common.errors import DatasetError
from pathal.datasets import Catalog
from pathal.datasets.label_map import get_class_names
from pathal.datasets.tiling import list_untiled_entries, load_or_build_shards
from pathal.datasets.wsi.slide import is_large_slide


def create_study_context(config: Config) -> ExperimentContext:
    """Return the context of `config`. With SLURM, a job array first tiles the large slides.

    This process tiles whatever remains: small images, and the slides of a task that was lost.
    """
    if not config.slurm.enabled or get_task(config).name != "segmentation":
        return ExperimentContext(config)
    catalog = load_catalog(config)
    untiled_entries = list_untiled_entries(catalog, get_class_names(catalog.legend))
    entries = [entry for entry in untiled_entries if is_large_slide(entry.image)]
    with Executor(config) as executor:
        catalogs = [replace(catalog, entries=list(group)) for group in group_items(entries)]
        executor.execute_jobs([partial(_tile_slides, part) for part in catalogs])
    return ExperimentContext(config, load_data(config, catalog))


def _tile_slides(catalog: Catalog) -> None:
    with suppress(DatasetError):  # the submitting process reports all invalid slides together
        list(load_or_build_shards(catalog, get_class_names(catalog.legend), defer_images=False))
