"""Sends a run's metrics to MLflow as it trains: `python examples/mlflow_tracking.py [key=value ...]`.

It needs `pip install mlflow`. The metrics go to mlflow.db in the working folder, unless MLFLOW_TRACKING_URI
names another store. `mlflow ui --backend-store-uri sqlite:///mlflow.db` shows them.
"""

import os
import sys
from typing import Any

from jaxgate.config import load_config
from jaxgate.training import train


def main(overrides: list[str]) -> None:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    os.environ.setdefault("MLFLOW_TRACKING_URI", "sqlite:///mlflow.db")
    import mlflow

    def track(line: dict[str, Any]) -> None:
        scores = {f"seed_{line['seed']}/{name}": x for name, x in line.items() if isinstance(x, float)}
        mlflow.log_metrics(scores, step=line["step"])

    config = load_config("digits", overrides)
    mlflow.set_experiment("jaxgate")
    with mlflow.start_run():
        mlflow.log_dict(config.model_dump(mode="json"), "config.json")
        for seed in train(config, "runs/tracked", on_metrics=track)["seeds"]:
            if seed["test_accuracy"] is not None:
                mlflow.log_metric(f"seed_{seed['seed']}/test_accuracy", seed["test_accuracy"])


if __name__ == "__main__":
    main(sys.argv[1:])
