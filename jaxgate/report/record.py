"""What a study stores in study.json: its protocol, its log of looks, and every score that it judged."""

from contextlib import suppress
from copy import deepcopy
from importlib import import_module
from typing import Literal, NotRequired

from etils import epath
from pydantic import TypeAdapter, ValidationError
from typing_extensions import TypedDict  # pydantic checks `typing`'s only from Python 3.12

from jaxgate._io.storage import Damaged, read_checked, read_record
from jaxgate._types import Json
from jaxgate.errors import InputError
from jaxgate.stats.stopping import Direction

STUDY_FILES = ("study.json", "records/study.json")  # the second is a spare copy

Role = Literal["baseline", "candidate", "control"]
Seed = int | str  # in a table, any label: a fold, or a test question


class Cost(TypedDict):
    """What one trial took."""

    images_per_second: float | None
    progress: list[list[float | None]]  # at each epoch: the seconds so far, and the validation accuracy


class TrialResult(TypedDict):
    """What one seed of one arm gave. Every objective returns this, and a row of a table becomes one."""

    seed: Seed
    metrics: dict[str, float | None]  # None where the run failed
    curves: NotRequired[dict[str, list[list[Json]]]]  # by figure, rows as `details.CURVES` lays them out
    predictions: NotRequired[str]  # a file of each test example's answer, relative to the study's folder
    cost: NotRequired[Cost]
    details: NotRequired[dict[str, Json]]  # further fields for its entry in results.json
    error: NotRequired[str]  # why it has no metrics


class Setup(TypedDict, total=False):
    """What is known of how an arm's scores were made."""

    settings: dict[str, Json]  # by dotted key, without the tuned ones
    facts: dict[str, list[str]]  # by section of methods.md, phrases in Markdown
    parameters: int
    examples: dict[str, int]  # by split
    class_names: list[str]
    environments: list[dict[str, Json]]  # each has "versions", and may have "device" and "devices"
    warnings: list[str]


class TuningTrial(TypedDict):
    """One point of an arm's grid, scored on validation data."""

    values: dict[str, Json]
    score: float | None  # the mean of the study's metric; None if any seed failed
    diverged: int  # the seeds that failed
    scores: NotRequired[list[float | None]]  # one for each tuning seed that it ran
    error: NotRequired[str]  # why the first of those that failed gave no result
    accuracy: NotRequired[float | None]  # the means of these two, where the trials give them
    loss: NotRequired[float | None]


class RivalRecord(TypedDict):
    """A point that tuning could not tell from the chosen one. It runs test seeds if a verdict hangs on it."""

    values: dict[str, Json]
    doubt: float  # the most by which it may beat the chosen one
    scores: list[float | None]


class ArmRecord(TypedDict):
    """An arm that has been tuned, and has test scores."""

    name: str
    role: Role
    against: str | None  # a candidate's first baseline, or the candidate that a control belongs to
    run: str | None  # the folder of its test seeds, relative to the study's
    trials: list[TuningTrial]
    chosen: dict[str, Json]
    rivals: list[RivalRecord]
    seeds_run: int
    scores: list[TrialResult]  # in the protocol's order of seeds
    setup: Setup


class Pair(TypedDict):
    """One comparison: a candidate, and the baseline or control that it faces."""

    candidate: str
    reference: str
    kind: Literal["baseline", "control"]
    task: str | None  # None for the overall comparison, as in a study with no tasks
    arms: NotRequired[list[list[str]]]  # with tasks: the two arms' names in each task that it covers


class Protocol(TypedDict):
    """All that decides the verdicts, apart from the scores."""

    metric: str
    direction: Direction
    margin: float | None
    seeds: list[Seed]  # every seed that the study may run, in order
    looks: list[int]  # the numbers of seeds after which it judges
    comparisons: list[Pair]
    tuning: dict[str, Json]  # its budget, and by arm the grid that it starts from
    guards: dict[str, float]  # by metric, how far it may rise, or if negative fall
    paired: bool
    step_down: bool
    margin_is_default: NotRequired[bool]  # it then holds only while every score lies between 0 and 1
    defaults: NotRequired[dict[str, Json]]  # by key, those of the release that began the study


class LoggedVerdict(Pair):
    """A comparison as it stood at one look."""

    verdict: str
    seeds: int
    mean: float | None
    low: float | None
    high: float | None


class Look(TypedDict):
    """One occasion on which the study judged its test scores."""

    date: str | None
    seeds: int
    verdicts: list[LoggedVerdict]


class Registration(TypedDict):
    """A protocol, from the moment that it was recorded, with the looks taken under it."""

    date: str | None
    protocol: Protocol
    looks: list[Look]
    before_scores: bool  # whether it was recorded before any test score could be seen
    versions: NotRequired[dict[str, str]]  # of Python, jaxgate and the libraries behind the statistics


class StudyRecord(TypedDict):
    """A study's study.json."""

    format: int
    name: str
    description: str
    scored_by: str  # "trainer", "objective" or "file". A folder holds one kind
    seeds: list[Seed]  # the seeds that any arm has run
    margin: float | None
    target_accuracy: float | None
    tuning_seeds: list[int]
    command: str | None
    config: dict[str, Json]
    arms: list[ArmRecord]
    complete: bool
    protocol: Protocol  # the one in force
    registrations: list[Registration]  # oldest first; the result is exploratory unless the first is in force
    warnings: list[str]
    doubts: NotRequired[list[str]]  # reasons, beyond a changed protocol, why the result is exploratory
    timeouts: NotRequired[list[str]]  # hashes of the trials that ran out of time, with settings and limit
    # For a table: every score ever judged here, by metric, arm and seed, so that none comes back changed.
    judged: NotRequired[dict[str, dict[str, dict[str, float | None]]]]


_RECORD = TypeAdapter(StudyRecord)
FROM_A_TABLE = Setup(
    facts={"Training": ["The scores were read from a table, which does not say how they were made"]}
)


def arms_in(pair: Pair) -> list[tuple[str, str]]:
    """The (candidate, reference) arms behind a comparison: one such pair for each of its tasks."""
    return [(ours, theirs) for ours, theirs in pair.get("arms", [[pair["candidate"], pair["reference"]]])]


def is_study(folder: epath.Path) -> bool:
    """Whether a study has been started in `folder`."""
    return any((folder / name).exists() for name in STUDY_FILES)


def read_study(folder: epath.Path) -> StudyRecord:
    """Reads study.json, or else its spare copy, or else results.json, which holds all that matters of it."""
    if not is_study(folder) and not (folder / "arms").exists():
        raise InputError(f"{folder} is not a jaxgate study: it has no study.json")
    for name in (*STUDY_FILES, "results.json"):
        with suppress(FileNotFoundError, Damaged, ValidationError, LookupError, TypeError, AttributeError):
            return _RECORD.validate_python(migrated(folder, read_record(folder / name)))
    raise Damaged(
        f"{folder / 'study.json'} is missing or damaged, and no copy of it is intact. If this is a study's "
        "folder, repeat the study's command to rebuild it; otherwise choose another --out"
    )


def migrated(folder: epath.Path, record: Json) -> StudyRecord:
    """A record of any released format, or a results.json, in today's shape."""
    if "guards" in record.get("protocol", ()) and all("scores" in arm for arm in record["arms"]):
        return record
    record = deepcopy(record)
    if "protocol" not in record:
        _from_format_1(record)
    for protocol in (record["protocol"], *(entry["protocol"] for entry in record["registrations"])):
        if "guards" not in protocol:
            _protocol_from_format_2(protocol)
    for registration in record["registrations"]:
        registration.setdefault("before_scores", record["scored_by"] != "file")
        for look in registration["looks"]:
            look["verdicts"] = [{"task": None} | verdict for verdict in look["verdicts"]]
    for arm in record["arms"]:
        _fill_in_arm(folder, record, arm)
    return record


def _from_format_1(record: Json) -> None:
    """Format 1 had one look at the trainer's accuracy, and kept no protocol."""
    pairs, names = [], {arm["name"] for arm in record["arms"]}
    for arm in record["arms"]:
        arm["seeds_run"] = len(record["seeds"])
        for trial in arm["trials"]:
            trial["score"] = trial["accuracy"]
        if arm["role"] == "candidate":
            faced = [(arm["against"], "baseline")] if arm["against"] in names else []
            faced += [
                (other["name"], "control") for other in record["arms"] if other["against"] == arm["name"]
            ]
            pairs += [{"candidate": arm["name"], "reference": name, "kind": kind} for name, kind in faced]
    record["protocol"] = {"metric": "accuracy", "direction": "maximize", "margin": record["margin"]}
    record["protocol"] |= {"seeds": record["seeds"], "looks": [len(record["seeds"])], "comparisons": pairs}
    record["protocol"]["tuning"] = {}
    record.update(scored_by="trainer", registrations=[], warnings=[])


def _protocol_from_format_2(protocol: Json) -> None:
    """Its study goes on under the rule that it began with: no race, and with several looks no step-down."""
    protocol["comparisons"] = [pair | {"task": None} for pair in protocol["comparisons"]]
    protocol["tuning"] = protocol["tuning"] and protocol["tuning"] | {"race": 0}
    protocol |= {"guards": {}, "paired": True, "step_down": len(protocol["looks"]) == 1}
    protocol["defaults"] = {"margin": 0.005, "tuning": {"seeds": 1, "widen": 0, "race": 0}}


def _fill_in_arm(folder: epath.Path, record: Json, arm: Json) -> None:
    """Formats 1 and 2 left an arm's setup, and the trainer's scores, in the arm's own folder."""
    arm.setdefault("rivals", [])
    if record["scored_by"] == "trainer" and "scores" not in arm:
        trials, protocol = import_module("jaxgate.runs.trials"), record["protocol"]
        seeds = protocol["seeds"][: arm["seeds_run"]]
        arm |= {"scores": [], "setup": {}}
        with suppress(InputError):  # the study's command may yet mend the run
            arm["scores"] = trials.read_trials(folder, arm["run"], seeds, "test", protocol["metric"])
            arm["setup"] = trials.read_setup(folder / arm["run"], arm["chosen"])
    elif "scores" not in arm:
        arm["scores"] = [{"seed": seed["seed"], "metrics": seed["metrics"]} for seed in arm["seeds"]]
    if "setup" not in arm:
        arm["setup"] = {} if arm["run"] else FROM_A_TABLE
        with suppress(FileNotFoundError, Damaged):
            settings = read_checked(folder / str(arm["run"]) / "calls.json")["settings"]
            arm["setup"] = {"settings": {key: settings[key] for key in settings if key not in arm["chosen"]}}
