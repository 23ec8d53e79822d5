"""The benchmark harness: configuration, learners, the active-learning loop and its execution."""

import os

# The libraries read these variables on import, and every entry point imports this package first.
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # required for deterministic cuBLAS
