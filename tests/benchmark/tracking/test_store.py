"""Tests of the concurrent creation of one MLflow store by several studies."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

from pathal.benchmark.tracking import store


def test_store_keeps_runs_of_concurrent_creators(tmp_path, monkeypatch):
    barrier, create_database = threading.Barrier(3, timeout=60), store._create_database
    client_class, template_uris = store.import_client_class(), set()
    tracking_store = store.TrackingStore(f"sqlite:///{tmp_path}/new/mlflow.db", None)

    def create_database_together(path):
        barrier.wait()
        create_database(path)

    def create_recorded_client(uri):
        template_uris.add(uri)
        return client_class(uri)

    def log_run(_):
        client = tracking_store.create_client()

        def create_experiment_together(*arguments):
            barrier.wait()
            return client.create_experiment(*arguments)

        racing_client = SimpleNamespace(
            get_experiment_by_name=client.get_experiment_by_name,
            create_experiment=create_experiment_together,
        )
        return client.create_run(tracking_store.get_or_create_experiment(racing_client, "shared"))

    monkeypatch.setattr(store, "_create_database", create_database_together)
    monkeypatch.setattr(store, "import_client_class", lambda: create_recorded_client)
    monkeypatch.chdir(tmp_path)
    with ThreadPoolExecutor(3) as threads:
        [experiment_id] = {run.info.experiment_id for run in threads.map(log_run, range(3))}
    assert len(tracking_store.create_client().search_runs([experiment_id])) == 3
    # MLflow keeps each database open, and Windows cannot rename an open file.
    [template_uri] = template_uris - {tracking_store.uri}
    assert str(tmp_path) not in template_uri
