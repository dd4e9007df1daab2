"""Checks that a machine is ready to train, and says what to change."""

from collections.abc import Callable, Iterator

from jaxgate._io.storage import Location, as_path
from jaxgate.config import Config
from jaxgate.data import load_dataset
from jaxgate.doctor.machine import Check, check_devices, check_output, check_versions
from jaxgate.doctor.steps import check_arithmetic, check_sharding, check_speed
from jaxgate.errors import InputError, RunError
from jaxgate.training import pretrained
from jaxgate.training.preparing import prepare_run


def _failed(name: str, error: Exception) -> Check:
    is_worded_for_users = isinstance(error, InputError | RunError)
    return Check(name, "failed", str(error) if is_worded_for_users else f"{type(error).__name__}: {error}")


def _attempt(name: str, check: Callable[[], list[Check]]) -> list[Check]:
    """Any error is a finding, so that the other checks still run and the report is whole."""
    try:
        return check()
    except Exception as error:
        return [_failed(name, error)]


def examine(config: Config, out: Location) -> Iterator[Check]:
    """Tries what a run would need of this machine, and yields each check. It leaves nothing in `out`."""
    yield from _attempt("versions", lambda: [check_versions()])
    yield from _attempt("devices", lambda: [check_devices()])
    yield from _attempt("output", lambda: [check_output(as_path(out))])
    try:
        config = pretrained.inherit(config)
        dataset = load_dataset(config.data)
        run = prepare_run(config, dataset)
    except Exception as error:
        yield _failed("config", error)
        return
    yield from _attempt("arithmetic", lambda: [check_arithmetic(config, dataset)])
    yield from _attempt("sharding", lambda: [check_sharding(config, dataset)])
    yield from _attempt("layouts", lambda: check_speed(run))
