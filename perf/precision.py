"""Tests whether bf16 ranks patients as fp32 does, on a study's first model.

Usage: python perf/precision.py STUDY
"""

import sys
from pathlib import Path

import pandas as pd
from safetensors.torch import load_file
from scipy.stats import spearmanr

from pathal.benchmark.config.loading import merge_configs
from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.learners.uncertainty import compute_uncertainty
from pathal.benchmark.settings import resolve
from pathal.benchmark.study.directory import Study
from pathal.strategies.shal import compute_tile_scores

BLENDS, TOP_TILES = (0, 0.8, 1), 20


def compute_patient_scores(study, precision):
    """Yield SHAL's patient scores for each blend of entropy and BALD in `BLENDS`."""
    config = resolve(
        **merge_configs(study.read_metadata().config, {"runtime": {"precision": precision}})
    )
    context, seed = ExperimentContext(config), config.first_seed
    classes, pool = context.data.oracle.classes, context.get_seed_context(seed).split.pool
    model = context.learner.build(context.inputs, len(classes))
    [weights] = study.models_directory.glob(f"seed-{seed}-round-1-*/weights.safetensors")
    model.load_state_dict(load_file(weights))
    tiles = compute_uncertainty(model.eval(), pool, config.passes, 0)
    target = tiles.class_share[:, [name in config.segmentation.targets for name in classes]].sum(1)
    patients = context.data.store.tiles.patient.to_numpy()[pool]
    for blend in BLENDS:
        scores = compute_tile_scores(
            tiles.foreground_entropy, tiles.foreground_bald, target, blend, 1
        )
        yield (
            pd.Series(scores)
            .groupby(patients)
            .agg(lambda patient_tiles: patient_tiles.nlargest(TOP_TILES).mean())
        )


if __name__ == "__main__":
    scores_by_precision = [
        compute_patient_scores(Study(Path(sys.argv[1])), precision)
        for precision in ("fp32", "bf16")
    ]
    for blend, fp32_scores, bf16_scores in zip(BLENDS, *scores_by_precision, strict=True):
        correlation = spearmanr(fp32_scores, bf16_scores).statistic
        print(f"λ = {blend}: Spearman {correlation:.4f} over {len(fp32_scores)} patients")
