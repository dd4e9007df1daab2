"""`jaxgate doctor`."""

import textwrap
from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING

from jaxgate._io.console import output
from jaxgate._io.storage import json_text
from jaxgate.cli._jobs import add_host_arguments, set_up_process
from jaxgate.config import Config, load_config
from jaxgate.config.files import load_document
from jaxgate.errors import InputError, RunError

if TYPE_CHECKING:
    from jaxgate.doctor import Check

# Small, so that it compiles quickly, but with batch statistics, a gate, a random crop and several seeds.
_SAMPLE = {
    "seeds": 4,
    "model": {"name": "resnet8", "norm": "iebn", "width": 8},
    "data": {"source": "digits", "crop_padding": 1},
}


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's flags."""
    about_config = "a run or a study to time; by default, a small ResNet on the bundled digits"
    parser.add_argument("config", nargs="?", metavar="CONFIG", help=about_config)
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="settings to change")
    parser.add_argument("--out", default="runs", metavar="DIR", help="the folder to try (default: runs)")
    parser.add_argument("--json", action="store_true", help="print one JSON object, for a bug report")
    add_host_arguments(parser)


def _sample(overrides: list[str]) -> Config:
    """The sample's other model settings would narrow another network, or be refused by a user's own."""
    names_a_model = any(override.startswith("model.name=") for override in overrides)
    return load_config({**_SAMPLE, "model": {}} if names_a_model else _SAMPLE, overrides)


def _config(source: str | None, overrides: list[str]) -> Config:
    """Of a study, the first arm is taken."""
    if source is None:
        return _sample(overrides)
    if "=" in source:  # the first override
        return _sample([source, *overrides])
    if "arms" not in load_document(source):
        return load_config(source, overrides)
    from jaxgate.study import load_study

    plan = load_study(source, overrides)
    if plan.file.objective is not None:
        raise InputError(f"{source} has its own objective, which doctor cannot time; run it with no CONFIG")
    arm = plan.arms[0]
    return arm.config(arm.trials[0], plan.file.seeds)


def _print(check: "Check") -> None:
    heading = f"{check.status:8} {check.name:10} "
    text = "\n".join([check.summary, *(f"-> {advice}" for advice in check.advice)])
    output.print(heading + textwrap.indent(text, " " * len(heading)).lstrip())


def run(arguments: Namespace) -> None:
    """Prints each check as it ends. A failed one makes the exit status 1."""
    config = _config(arguments.config, arguments.overrides)
    prints = set_up_process(arguments)
    from jaxgate.doctor import examine

    checks = []
    for check in examine(config, arguments.out):
        checks.append(check)
        if prints and not arguments.json:
            _print(check)
    failed = [check.name for check in checks if check.status == "failed"]
    if prints and arguments.json:
        output.print(json_text({"ok": not failed, "checks": list(map(asdict, checks))}), end="")
    if failed:
        raise RunError(f"these checks failed: {', '.join(failed)}")
    if prints and not arguments.json and not any(check.advice for check in checks):
        output.print("Nothing needs changing.")
