"""A fair trial of scikit-learn code: is a tanh network as good as a ReLU one? Arguments are overrides."""

import sys
import warnings

from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from jaxgate.study import Trial, run_study


def objective(trial: Trial) -> dict[str, float]:
    images, labels = load_digits(return_X_y=True)
    # The splits are the same in every trial. The seed decides only the training.
    x, x_test, y, y_test = train_test_split(images / 16, labels, test_size=0.25, random_state=0)
    x, x_validation, y, y_validation = train_test_split(x, y, test_size=0.25, random_state=0)
    model = MLPClassifier((32,), max_iter=30, random_state=trial.seed, **trial.settings)
    with warnings.catch_warnings(action="ignore"):  # 30 epochs are the budget, converged or not
        model.fit(x, y)
    x, y = (x_validation, y_validation) if trial.split == "validation" else (x_test, y_test)
    return {"loss": log_loss(y, model.predict_proba(x)), "accuracy": model.score(x, y)}


STUDY = {
    "objective": objective,
    "metric": "loss",
    "direction": "minimize",
    "margin": 0.02,
    "seeds": 5,
    "max_seeds": 30,
    "tuning": {"grid": {"learning_rate_init": [0.001, 0.003, 0.01]}, "widen": 3, "seeds": 2},
    "arms": {
        "relu": {"role": "baseline", "activation": "relu"},
        "tanh": {"activation": "tanh"},
    },
}

if __name__ == "__main__":
    for comparison in run_study(STUDY, "runs/tanh", sys.argv[1:])["comparisons"]:
        print(comparison["sentence"])
    print("See runs/tanh/report.html")
