"""Imports CNNtention's four trained networks, and checks their published CIFAR-10 accuracies."""

import argparse
import sys
from pathlib import Path

from jaxgate.config import DataConfig
from jaxgate.data import load_labelled
from jaxgate.training import import_run

PUBLISHED = {"baseline": 90.96, "selfatt": 91.44, "mha": 91.06, "cbam": 91.32}
PREPROCESSING = {
    "data.mean": [0.49186879, 0.49185976, 0.49185839],
    "data.std": [0.24697122, 0.24696767, 0.24697199],
}
CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
TOLERANCE = 0.03


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("weights", type=Path, help="the folder that holds trained_<name>.npz")
    parser.add_argument("cifar10", help="CIFAR-10, in any format that jaxgate reads")
    parser.add_argument(
        "--out", type=Path, default=Path("runs/cnntention"), help="where the imported runs go"
    )
    arguments = parser.parse_args()
    misses = 0
    for name, published in PUBLISHED.items():
        run = import_run(
            str(arguments.weights / f"trained_{name}.npz"), arguments.out / name, PREPROCESSING, CLASSES
        )
        score = run.evaluate(load_labelled(DataConfig(source=arguments.cifar10), run.preprocessing))
        accuracy = 100 * score["accuracy"]
        misses += abs(accuracy - published) > TOLERANCE
        print(f"{name}: {accuracy:.2f}% on {score['examples']} images; published {published}%", flush=True)
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main())
