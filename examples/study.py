"""python examples/study.py"""

import pandas as pd

from pathal.benchmark.run import run_study
from pathal.benchmark.settings import resolve

config = resolve(
    dataset="synthetic-patches",
    options={"per_class": 25},
    strategies=["random", "cover"],
    seeds=2,
    budget={"initial": 15, "step": 15, "rounds": 3},
)
print(run_study(config, "runs/from-python"))

results = pd.read_csv("runs/from-python/results.csv")
recall = results.query("metric == 'recall' and `class` == 'all'")
print(recall.pivot_table("value", "budget", "strategy"))
