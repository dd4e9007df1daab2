"""`jaxgate list`."""

from argparse import ArgumentParser, Namespace

from jaxgate._io.console import output, print_table
from jaxgate.config.files import bundled_configs, load_document
from jaxgate.models import MODEL_NAMES, parts
from jaxgate.training.optimizers import OPTIMIZER
from jaxgate.training.recipe import AUGMENT, LOSS


def add_arguments(parser: ArgumentParser) -> None:
    """The command has no flags."""


def run(arguments: Namespace) -> None:
    """Prints the bundled configs, and the names that each part can have."""
    rows = []
    for name in bundled_configs():
        document = load_document(name)
        rows.append(("study" if "arms" in document else "train", name, document.get("description", "")))
    print_table(("command", "config", "what it is"), sorted(rows))
    output.print()
    choices = {
        "model.name": (*MODEL_NAMES, "or any other valid depth"),
        "model.norm": parts.NORMS,
        "model.attention": parts.ATTENTIONS,
        "model.block": parts.BLOCKS,
        "optimizer.name": (*OPTIMIZER.bundled, "or optax:NAME"),
        "data.augment": tuple(AUGMENT.bundled),
        "train.loss": tuple(LOSS.bundled),
    }
    for key, names in choices.items():
        output.print(f"{key}: {', '.join(names)}")
    output.print("Each of these also takes a part of your own, as package.module:name.")
    output.print("data.source: digits, tfds:NAME, a path")
