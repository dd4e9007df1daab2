"""Keeps the record of a study or of a judged table: its protocol from the start, its arms, and each look."""

import platform
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import scipy
from etils import epath

from jaxgate import __version__
from jaxgate._io.storage import (
    FORMAT,
    Damaged,
    find_files,
    json_text,
    refuse_to_overwrite,
    timestamp,
    write_if_changed,
)
from jaxgate._types import Json
from jaxgate.errors import InputError
from jaxgate.report.record import (
    STUDY_FILES,
    ArmRecord,
    Look,
    Protocol,
    Registration,
    StudyRecord,
    is_study,
    read_study,
)
from jaxgate.report.verdicts import Judged, judge
from jaxgate.report.wording import differences_between, name_pair
from jaxgate.report.writing import REPORT_FILES
from jaxgate.study.plan import load_study

_RECORD_LOST = "the study's earlier record was lost"
_SCORES_REPLACED = "trials were run again after a look, and gave another verdict"


class Past(NamedTuple):
    """What a folder holds already."""

    record: StudyRecord | None = None  # if any copy of it is intact
    binds: bool = False  # until a test score has existed, the protocol may change freely

    @property
    def first_protocol(self) -> Protocol | None:
        """If it binds."""
        if not self.binds or self.record is None:
            return None
        return next((entry["protocol"] for entry in self.record["registrations"]), self.record["protocol"])


def read_past(folder: epath.Path, scored_by: str) -> Past:
    """Raises InputError if the folder holds something else."""

    def has(*patterns: str) -> bool:
        return any(find_files(folder, f"arms/*/{pattern}") for pattern in patterns)

    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file; choose another --out")
    has_trials, has_test_scores = (
        has("final*/*.json", "tuning/*/*.json"),
        has("final*/results.json", "final*/records/[0-9]*.json"),
    )
    if not is_study(folder) and not has_trials:
        refuse_to_overwrite(folder, ("run.json", "config.json", "arms", *REPORT_FILES))
        return Past()
    try:
        record = read_study(folder)
    except Damaged:
        if not has_trials:
            raise
        return Past(None, has_test_scores)
    if record["scored_by"] != scored_by:
        raise InputError(f"{folder} holds a study of another kind; choose another --out")
    return Past(
        record,
        has_test_scores or bool(record["arms"]) or any(each["looks"] for each in record["registrations"]),
    )


class Logbook:
    """Builds study.json. Making one registers the protocol.

    Args:
      past: what the folder holds.
      protocol: the one that is now in force.
      before_scores: whether no test score could have been seen when it was chosen.
      **fields: the record's name, description, scored_by, command, config and warnings, and any others.
    """

    def __init__(self, past: Past, protocol: Protocol, before_scores: bool, **fields: Json) -> None:
        self._earlier = earlier = past.record
        blank = {"format": FORMAT, "seeds": [], "margin": protocol["margin"], "target_accuracy": None}
        blank |= {
            "tuning_seeds": [],
            "arms": [],
            "complete": False,
            "protocol": protocol,
            "registrations": [],
        }
        self.record = record = cast(StudyRecord, fields | blank | fields)
        record["doubts"] = list(earlier.get("doubts", [])) if earlier else [_RECORD_LOST] * past.binds
        record["timeouts"] = earlier.get("timeouts", []) if earlier else []
        if earlier and past.binds:
            record["registrations"] = list(earlier["registrations"]) or [_as_first_run(earlier)]
        registrations = record["registrations"]
        if not registrations or differences_between(registrations[-1]["protocol"], protocol):
            versions = {"python": platform.python_version(), "jaxgate": __version__}
            versions |= {"numpy": np.__version__, "scipy": scipy.__version__}
            registrations.append(
                Registration(
                    date=timestamp(),
                    protocol=protocol,
                    looks=[],
                    before_scores=before_scores,
                    versions=versions,
                )
            )

    def note_arms(self, arms: list[ArmRecord]) -> None:
        """Takes every arm that has scores."""
        self.record["arms"] = arms
        self.record["seeds"] = self.record["protocol"]["seeds"][: max(arm["seeds_run"] for arm in arms)]

    def log_look(self, judged: list[Judged]) -> None:
        """A look is logged once. If it later gives another verdict, the result is exploratory."""
        verdicts, looks = [each.logged() for each in judged], self.record["registrations"][-1]["looks"]

        def by_pair(rows: Json, key: str) -> dict[str, Json]:
            return {name_pair(row): row[key] for row in rows}

        logged = next(
            (each for each in looks if by_pair(each["verdicts"], "seeds") == by_pair(verdicts, "seeds")), None
        )
        if logged is None:
            looks.append(Look(date=timestamp(), seeds=len(self.record["seeds"]), verdicts=verdicts))
            return
        # Where there is no interval, an earlier release may have judged the same scores otherwise.
        by_one_rule = "defaults" not in self.record["protocol"] or all(
            row["low"] is not None for row in verdicts
        )
        if by_one_rule and by_pair(logged["verdicts"], "verdict") != by_pair(verdicts, "verdict"):
            self.record["doubts"] = list(dict.fromkeys([*self.record["doubts"], _SCORES_REPLACED]))

    def store(self, folder: epath.Path, final: bool = False) -> None:
        """Until `final`, a finished study's record stands, and only its log grows."""
        record = self.record
        if self._earlier is not None and self._earlier["complete"] and not final:
            growing: Json = {
                key: cast(Json, record)[key] for key in ("format", "registrations", "doubts", "timeouts")
            }
            record = self._earlier | growing
        text = json_text(record)
        for name in STUDY_FILES:
            write_if_changed(folder / name, text)
        if record["config"]:
            write_if_changed(folder / "config.json", json_text(record["config"]))


def _as_first_run(record: StudyRecord) -> Registration:
    """For a record with no log: its config was its protocol, and its verdicts were the one look."""
    protocol = replace(load_study(record["config"]), first_protocol=record["protocol"]).protocol
    verdicts = [each.logged() for each in judge(record)] if record["complete"] else []
    looks = [Look(date=None, seeds=len(record["seeds"]), verdicts=verdicts)]
    return Registration(date=None, protocol=protocol, looks=looks * record["complete"], before_scores=True)
