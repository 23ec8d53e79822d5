"""Writes study directories with prescribed scores, to test reports without training."""

import json
from itertools import product

import numpy as np
import pandas as pd

from pathal.reports.compare import compare_studies
from pathal.reports.comparison import create_comparison
from pathal.reports.multi_study.document import build_multi_study_document
from pathal.reports.options import ReportOptions
from pathal.reports.rendering.table import Table
from pathal.reports.results import read_results
from pathal.reports.single_study.document import build_study_document

BUDGETS = [10, 30, 50, 70, 90, 110]


def create_rows(
    strategy, curve, seed=0, cohort="test", class_name="all", metric="dice", budgets=BUDGETS
):
    """Return the results.csv rows of one run, with one value of `curve` per round."""
    run = {"dataset": "d", "learner": "l", "preset": "default", "strategy": strategy, "seed": seed}
    return [
        run | {"round": number, "budget": budget, "units": budget, "tiles": 7 * budget, "mm2": None}
        | {"cohort": cohort, "class": class_name, "metric": metric, "value": value}
        for number, (budget, value) in enumerate(zip(budgets, curve, strict=False), 1)
    ]  # fmt: skip


def write_study(directory, *row_lists, dataset="d", config=None, facts=None):
    """Write results.csv, and study.json if `config` or `facts` is set. Return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    table = pd.DataFrame([row for rows in row_lists for row in rows]).assign(dataset=dataset)
    table.to_csv(directory / "results.csv", index=False)
    if config or facts:
        metadata = {"format": 2, "config": config or {}, "facts": facts or {}}
        (directory / "study.json").write_text(json.dumps(metadata))
    return directory


def write_offset_study(directory, offsets, seed_count=6, cohort="test", **kwargs):
    """Write a study whose curves are one increasing curve plus a strategy's offset and noise."""
    rng, curve = np.random.default_rng(100), np.array([0.61, 0.73, 0.78, 0.81, 0.825, 0.83])
    row_lists = [
        create_rows(name, curve + offset + rng.normal(0, 0.004, 6), seed, cohort)
        for name, offset in offsets.items()
        for seed in range(seed_count)
    ]
    return write_study(directory, *row_lists, **kwargs)


def write_click_study(
    directory, query, budgets, curves, clicks, tiles, supervised_score=0.8, **config
):
    """Write a study of four seeds in which each unit costs `clicks` clicks and `tiles` tiles.

    A polygon costs twice as many clicks at a tolerance of 2 pixels, and half as many at 8.
    """
    factor = 1 if query == "point" else 2
    unit_costs = {"clicks": clicks, "clicks_2px": clicks * factor, "clicks_8px": clicks / factor}
    unit_costs |= {"tiles_seen": tiles, "patients_seen": 1}
    row_lists = []
    for seed in range(100, 104):
        for name, curve in (curves | {"full": [supervised_score]}).items():
            units = [2 * budgets[-1]] if name == "full" else budgets
            row_lists.append(create_rows(name, curve, seed, budgets=units))
            for metric, unit_cost in unit_costs.items():
                costs = np.multiply(units, unit_cost)
                row_lists.append(create_rows(name, costs, seed, "query", "all", metric, units))
    config["budget"] = {"query": query, **config.get("budget", {})}
    return write_study(directory, *row_lists, config=config, facts={"unit": query})


def write_paper_study(directory):
    """Write a study of the SHAL paper's shape, with four seeds; cohort "ukk" lacks two classes."""
    rng, row_lists = np.random.default_rng(100), []
    classes = [
        "tumor", "stroma", "benign", "mucosa", "lymphocytes", "necrosis", "adipose", "debris",
        "muscle", "vessels",
    ]  # fmt: skip
    curve = np.array([0.55, 0.68, 0.74, 0.78, 0.80, 0.81])
    offsets = {"random": 0, "entropy": 0.001, "coreset": -0.02, "shal": 0.04, "shal-no-fg": 0.02}
    for (name, offset), seed in product((offsets | {"full": 0.28}).items(), range(100, 104)):
        budgets = [200] if name == "full" else BUDGETS
        for index, cohort in enumerate(["test", "charite", "kameda", "lmu", "ukk", "wns"]):
            scores = {
                class_name: curve + offset + rng.normal(0.03 - 0.01 * (index + number), 0.01, 6)
                for number, class_name in enumerate(classes[: -2 if cohort == "ukk" else None])
            }
            scores["all"] = np.mean(list(scores.values()), axis=0)
            for class_name, dice in scores.items():
                for metric, values in ("dice", dice), ("iou", dice / (2 - dice)):
                    row_lists.append(
                        create_rows(name, values, seed, cohort, class_name, metric, budgets)
                    )
        clicks = np.multiply(budgets, rng.integers(900, 1100) * (5 if name == "shal" else 1))
        row_lists.append(create_rows(name, clicks, seed, "query", "all", "clicks", budgets))
    return write_study(directory, *row_lists, facts={"classes": classes})


def build_report(directory, cohort="test", **options):
    """Build the document of one study, without drawing its figures."""
    comparison = create_comparison(read_results(directory), ReportOptions(cohort=cohort, **options))
    return build_study_document(comparison)


def build_multi_study_report(directories, labels=(), **options):
    """Build the document of several studies, without drawing its figures."""
    comparison = compare_studies(directories, ReportOptions(**options), labels)
    return build_multi_study_document(comparison)


def get_table(document, name):
    return next(item for item in document.items if isinstance(item, Table) and item.name == name)


def get_cells(document, name):
    """Return the cells of table `name`, keyed by row label (a tuple if several), then column."""
    table = get_table(document, name)
    return {
        row.labels if len(row.labels) > 1 else row.labels[0]: dict(
            zip(table.columns, row.cells, strict=True)
        )
        for row in table.rows
    }


def get_item_names(document):
    return {item.name for item in document.items}


def read_directory_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
