"""The command line. Each command's work is in `jaxgate.cli`, imported only when it runs."""

import argparse
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

from jaxgate import __version__
from jaxgate._io.console import LogHandler, errors
from jaxgate.errors import InputError, Interrupted, RunError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see '{self.prog} --help')")


def _add_job_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a TOML file, or a name from 'jaxgate list'")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value")
    parser.add_argument("--out", metavar="DIR", help="a folder or gs:// path (default: runs/<CONFIG's name>)")
    hosts = parser.add_argument_group("several processes")
    hosts.add_argument(
        "--distributed", action="store_true", help="detect the processes of a TPU pod or SLURM job"
    )
    hosts.add_argument("--coordinator", metavar="HOST:PORT", help="where process 0 listens")
    hosts.add_argument("--num-processes", type=int, metavar="N")
    hosts.add_argument("--process-id", type=int, metavar="I")
    hosts.add_argument(
        "--peer-timeout", type=int, default=60, metavar="SECONDS", help="until a silent peer is dead"
    )


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    top = _Parser(
        prog="jaxgate", description="Gated ResNet blocks, and fair trials of whether a block helps."
    )
    top.add_argument("--version", action="version", version=f"jaxgate {__version__}")
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, action: str, summary: str, run: bool = False) -> argparse.ArgumentParser:
        parser = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        parser.set_defaults(action=action)
        if run:
            parser.add_argument("run", metavar="RUN", help="a run's folder")
            parser.add_argument("--seed", type=int, help="default: the run's first seed, or for eval all")
        return parser

    _add_job_arguments(command("train", "jobs:train", "train one config over its seeds, or resume it"))

    study = command("study", "jobs:study", "tune and compare arms over paired seeds")
    _add_job_arguments(study)
    study.add_argument("--dry-run", action="store_true", help="check every arm, and estimate time and memory")

    report = command("report", "browse:report", "rebuild a study's report and tables from its records")
    report.add_argument("study", metavar="DIR")

    evaluate = command(
        "eval", "inference:evaluate", "score a run on its test split, or on other data", run=True
    )
    evaluate.add_argument("overrides", nargs="*", default=[], metavar="data.key=value")
    evaluate.add_argument("--data", metavar="SOURCE", help="the same as data.source=SOURCE")
    evaluate.add_argument("--json", action="store_true", help="print JSON")

    predict = command("predict", "inference:predict", "classify images", run=True)
    predict.add_argument("images", nargs="+", metavar="IMAGE", help="files or folders")
    predict.add_argument("--top", type=int, default=1, metavar="K", help="classes to show for each image")
    predict.add_argument("--json", action="store_true", help="print JSON")

    explain = command("explain", "explain:explain", "draw what one or more runs look at")
    explain.add_argument("paths", nargs="+", metavar="RUN... IMAGE", help="run folders, then images")
    explain.add_argument("--out", metavar="DIR", required=True)
    explain.add_argument("--seed", type=int)
    explain.add_argument("--layer", help="for Grad-CAM (default: the last feature maps)")
    explain.add_argument("--class", dest="class_name", metavar="NAME", help="default: the predicted class")
    explain.add_argument("--pixel", nargs=2, type=int, metavar=("ROW", "COLUMN"), help="default: the centre")

    weights = command("import", "weights:import_weights", "turn PyTorch weights into a run")
    weights.add_argument(
        "source", metavar="SOURCE", help=".pth, .th, .safetensors, .npz or a Hugging Face name"
    )
    weights.add_argument(
        "overrides", nargs="*", default=[], metavar="key=value", help="such as data.mean=[...]"
    )
    weights.add_argument("--out", metavar="DIR", required=True)
    weights.add_argument("--classes", metavar="FILE", help="class names, one to a line")

    export = command("export", "weights:export", "write one seed as safetensors", run=True)
    export.add_argument("--out", metavar="FILE", required=True)

    command("list", "browse:list_names", "list bundled configs, models and layers")
    return top, dict(commands.choices)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    top, commands = _parsers()
    if argv and argv[0] in commands:
        return commands[argv[0]].parse_intermixed_args(argv[1:])  # so that overrides may follow --out
    return top.parse_args(argv)


def _terminate(number: int, _frame: Any) -> NoReturn:
    raise Interrupted(number)


def _failure(error: BaseException) -> tuple[int, str] | None:
    """The exit status and message, or None for a fault that deserves its traceback."""
    if isinstance(error, Interrupted):
        return 128 + error.signal_number, str(error)
    if isinstance(error, KeyboardInterrupt):
        return 130, "interrupted; the same command resumes from the last checkpoint"
    if isinstance(error, InputError):
        return 2, f"error: {error}"
    hosts = sys.modules.get("jaxgate.devices.hosts")
    if hosts and hosts.is_lost_peer(error):
        cause = str(error).strip().partition("\n")[0][-200:]
        return 1, f"error: lost contact with another process. Start them all again to resume. ({cause})"
    if isinstance(error, RunError | OSError):
        return 1, f"error: {error}"
    if "RESOURCE_EXHAUSTED" in str(error):
        return 1, "error: the device ran out of memory; lower mesh.seeds_per_device or train.batch_size"
    return None


def main(argv: Sequence[str] | None = None) -> int:
    log, handler = logging.getLogger("jaxgate"), LogHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    previous = signal.signal(signal.SIGTERM, _terminate)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for package.module:factory; last, so that it shadows nothing
    try:
        arguments = _parse(sys.argv[1:] if argv is None else argv)
        module, function = arguments.action.split(":")
        getattr(import_module(f"jaxgate.cli.{module}"), function)(arguments)
    except BaseException as error:
        if (failure := _failure(error)) is None:
            raise
        status, message = failure
        errors.print(f"jaxgate: {message}")
        hosts = sys.modules.get("jaxgate.devices.hosts")
        if hosts and not isinstance(error, Interrupted | InputError):
            hosts.leave_at_once(status)
        return status
    finally:
        signal.signal(signal.SIGTERM, previous)
        log.removeHandler(handler)
        log.propagate = True
    return 0
