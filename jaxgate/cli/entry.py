"""Reads the command line, runs the command, and turns an error into one message and an exit status."""

import argparse
import io
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from types import FrameType
from typing import NamedTuple, NoReturn

from jaxgate import __version__
from jaxgate._io.console import LogHandler, errors
from jaxgate.errors import InputError, Interrupted, RunError


class _Command(NamedTuple):
    """The module has `add_arguments(parser)` and `run(arguments)`. It is imported only if it is called."""

    module: str
    summary: str


_COMMANDS = {
    "train": _Command("train", "train one config over its seeds, or resume it"),
    "study": _Command("study", "tune and compare arms over paired seeds"),
    "judge": _Command("judge", "give verdicts and a report for a table of scores"),
    "report": _Command("report", "rebuild a study's report and tables from its records"),
    "eval": _Command("eval", "score a run on its test split, or on other data"),
    "predict": _Command("predict", "classify images"),
    "explain": _Command("explain", "draw what one or more runs look at"),
    "import": _Command("import_weights", "turn PyTorch weights into a run"),
    "export": _Command("export", "write one seed as safetensors"),
    "doctor": _Command("doctor", "check that this machine is ready to train, and say what to change"),
    "list": _Command("list_names", "list bundled configs, models and parts"),
}


class _Failure(NamedTuple):
    status: int
    message: str


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see '{self.prog} --help')")


def _run_command(argv: Sequence[str]) -> int:
    top = _Parser(
        prog="jaxgate", description="Gated ResNet blocks, and fair trials of whether a change helps."
    )
    top.add_argument("--version", action="version", version=f"jaxgate {__version__}")
    subparsers = top.add_subparsers(required=True, metavar="COMMAND", dest="command")
    for name, command in _COMMANDS.items():
        subparsers.add_parser(name, help=command.summary, description=command.summary, allow_abbrev=False)
    name = top.parse_args(argv[:1]).command
    module = import_module(f"jaxgate.cli.{_COMMANDS[name].module}")
    parser = subparsers.choices[name]
    module.add_arguments(parser)
    return module.run(parser.parse_intermixed_args(argv[1:])) or 0  # so that overrides may follow --out


def _terminate(number: int, _frame: FrameType | None) -> NoReturn:
    raise Interrupted(number)


def _failure(error: BaseException) -> _Failure | None:
    """None for a fault that deserves its traceback."""
    if isinstance(error, Interrupted):
        return _Failure(128 + error.signal_number, str(error))
    if isinstance(error, KeyboardInterrupt):
        return _Failure(130, "interrupted; the same command goes on from what was saved")
    if isinstance(error, InputError):
        return _Failure(2, f"error: {error}")
    hosts = sys.modules.get("jaxgate.devices.hosts")  # not imported here, since that would load JAX
    if hosts and hosts.is_lost_peer(error):
        cause = str(error).strip().partition("\n")[0][-200:]
        return _Failure(
            1, f"error: lost contact with another process. Start them all again to resume. ({cause})"
        )
    if "RESOURCE_EXHAUSTED" in str(error) and "the objective raised" not in str(error):
        return _Failure(
            1, "error: the device ran out of memory; lower mesh.seeds_per_device or train.batch_size"
        )
    return _Failure(1, f"error: {error}") if isinstance(error, RunError | OSError) else None


def main(argv: Sequence[str] | None = None) -> int:
    """Runs one command.

    Args:
      argv: the words after `jaxgate`. By default, those of this process.

    Returns:
      The exit status: 0, 1 if the machine failed, 2 for bad input, 3 if `--require` is not met, or
      128 plus a signal's number.
    """
    log, handler = logging.getLogger("jaxgate"), LogHandler()
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a user's names may not fit the locale
    previous = signal.signal(signal.SIGTERM, _terminate)
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for package.module:factory; last, so that it shadows nothing
    try:
        return _run_command(sys.argv[1:] if argv is None else argv)
    except BaseException as error:
        failure = _failure(error)
        if failure is None:
            raise
        errors.print(f"jaxgate: {failure.message}")
        hosts = sys.modules.get("jaxgate.devices.hosts")
        if hosts and not isinstance(error, Interrupted | InputError):
            hosts.leave_at_once(failure.status)
        return failure.status
    finally:
        signal.signal(signal.SIGTERM, previous)
        log.removeHandler(handler)
        log.propagate = True
