import numpy as np
import pytest
from files import write_dataset
from light_study import LIGHT_LEARNER, make_light_config
from studies import read_study_csv, read_table_bytes

from pathal.benchmark.engine.context import ExperimentContext
from pathal.benchmark.run import run_study
from pathal.inference.loading import load_predictor
from pathal.inference.model_file import read_model
from pathal.inference.study_models import save_study_model


def test_save_study_model_writes_final_model_of_new_and_finished_runs(tmp_path):
    settings = {"seeds": 1, "first_seed": 100, "strategies": "random", "ceiling": True}
    config = make_light_config(write_dataset(tmp_path / "data"), **settings)
    run_study(config, tmp_path / "new", False, save_study_model)
    run_study(config, tmp_path / "finished", False)
    assert not list(tmp_path.glob("finished/runs/*/*.safetensors"))
    run_study(config, tmp_path / "finished", False, save_study_model)
    assert read_table_bytes(tmp_path / "finished") == read_table_bytes(tmp_path / "new")

    context = ExperimentContext(config)
    labels = context.get_seed_context(100).evaluator.ground_truth["test"]
    rows = read_study_csv(tmp_path / "new").query("cohort == 'test' and metric == 'pixel_accuracy'")
    for name, expected in rows.groupby("strategy").value.last().items():
        paths = [
            tmp_path / study / f"runs/{name}/seed-100.safetensors" for study in ("new", "finished")
        ]
        assert read_model(paths[0]).checksum == read_model(paths[1]).checksum
        predictor = load_predictor(paths[0], {"learner": LIGHT_LEARNER})
        outputs = predictor.predict_logits((i, context.inputs.images[i]) for i in labels.tiles)
        predicted = np.stack([logits.argmax(0).numpy() for _, logits in outputs]).astype(np.uint8)
        matrix = labels.compute_confusion_matrix(np.arange(len(labels)), predicted)
        assert matrix.trace() / matrix.sum() == pytest.approx(expected)
