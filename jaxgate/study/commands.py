"""A command as the objective: its words, and the score that it prints. No shell ever sees it."""

import json
import re
import shutil
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING

from jaxgate._types import Json
from jaxgate.config.tables import flatten
from jaxgate.errors import InputError, suggestion
from jaxgate.study.plan import Arm, Plan

if TYPE_CHECKING:
    from jaxgate.study.calls import Trial

OUTPUT_FILES = ("stdout.txt", "stderr.txt")
_PLACEHOLDER = re.compile(r"\{(\{[\w.-]+\})\}|\{([A-Za-z_][\w.-]*)\}")  # the first is an escaped one
_OF_THE_TRIAL = ("seed", "split", "folder")
_LAST_BYTES = 2**20  # of the output, in which the score is looked for


def _keys_of(arm: Arm) -> list[str]:
    return [*flatten(arm.settings), *arm.trials[0]]


@dataclass(frozen=True)
class Command:
    """Runs once for each trial, and gives what the trial scored."""

    words: list[str]
    metric: str = "accuracy"

    @property
    def names(self) -> set[str]:
        """Those in braces."""
        return {name for word in self.words for _, name in _PLACEHOLDER.findall(word) if name}

    def filled_in(self, values: Mapping[str, Json]) -> list[str]:
        """Text goes in as it is, and any other value as JSON. A name that has no value stays."""

        def text(match: re.Match[str]) -> str:
            value = match[1] or values.get(match[2], match[0])
            return str(value) if isinstance(value, str | Path) else json.dumps(value, default=str)

        return [_PLACEHOLDER.sub(text, word) for word in self.words]

    def named_files(self, settings: Mapping[str, Json]) -> list[str]:
        """The files that it names now, as a word, after "=", or as the module that follows "-m"."""
        words = self.filled_in(settings)
        modules = [name.replace(".", "/") for flag, name in pairwise(words) if flag == "-m"]
        names = [*words, *(word.partition("=")[2] for word in words)]
        names += [module + ending for module in modules for ending in (".py", "/__main__.py")]
        found = []
        for name in names:
            with suppress(OSError, ValueError):  # a word may be too long for a path
                found += [name] * Path(name).is_file()
        return found

    def check(self, plan: Plan) -> list[str]:
        """Refuses a program that is not there. Returns warnings of what the command is never told."""
        for arm in plan.arms if plan.executor == "local" else ():
            program = self.filled_in(flatten(arm.settings) | arm.trials[0])[0]
            if shutil.which(program) is None:
                raise InputError(
                    f"objective: there is no program {program!r}. Give each word as an item of the list"
                )
        unnamed = dict.fromkeys(key for arm in plan.arms for key in _keys_of(arm) if key not in self.names)
        warnings = [f"The command never names {{{key}}}, so that setting has no effect." for key in unnamed]
        if "seed" not in self.names:
            warnings.append("The command never names {seed}, so its trials must draw their own randomness.")
        if plan.is_tuned and "split" not in self.names:
            warnings.append(
                "The command never names {split}, so it is tuned on the data that it is tested on. The "
                "verdicts use fresh seeds, but the scores may flatter every arm."
            )
        return warnings

    def __call__(self, trial: "Trial") -> Json:
        stored = trial.folder / "scores.json"
        stored.unlink(missing_ok=True)
        words = self.filled_in(trial.settings | {name: getattr(trial, name) for name in _OF_THE_TRIAL})
        output, errors = (trial.folder / name for name in OUTPUT_FILES)
        with output.open("ab") as stdout, errors.open("ab") as stderr:
            start = stdout.tell()  # an earlier try's output is kept, and is not read
            status = subprocess.run(
                words, stdin=subprocess.DEVNULL, stdout=stdout, stderr=stderr, check=False
            ).returncode
        if status:
            last_line = next(iter(_last_lines(errors, 0)), "no message")[-300:]
            raise ChildProcessError(f"the command ended with status {status} ({last_line}; see {errors})")
        if stored.exists():
            return json.loads(stored.read_bytes())
        lines = _last_lines(output, start)
        for line in lines:
            with suppress(ValueError, RecursionError):
                return json.loads(line) if line.startswith("{") else float(line)
            if line.startswith("{") and self.metric in line:  # or an earlier epoch's line would be scored
                raise ChildProcessError(f"the command printed {line[:80]}, which is not JSON; use json.dumps")
        last_line = lines[0][-80:] if lines else ""
        raise ChildProcessError(
            f"the command wrote no scores.json, and no line of {output} is a number or a JSON object (the "
            f"last is {last_line!r}; print the score alone on its line)"
        )


def _last_lines(path: Path, start: int) -> list[str]:
    """The last first."""
    with path.open("rb") as file:
        file.seek(max(start, path.stat().st_size - _LAST_BYTES))
        lines = file.read().decode(errors="replace").splitlines()
    return [line.strip() for line in reversed(lines) if line.strip()]


def check_plan(plan: Plan) -> None:
    """Every arm must have each setting that a command names."""
    if isinstance(plan.file.objective, list):
        names = Command(plan.file.objective).names
        for arm in plan.arms:
            keys = _keys_of(arm)
            for name in sorted(set(keys) & set(_OF_THE_TRIAL)):
                raise InputError(
                    f"jaxgate gives the command its {{{name}}}, so no setting can be called that"
                )
            for name in sorted(names - {*keys, *_OF_THE_TRIAL}):
                raise InputError(
                    f"the command names {{{name}}}, and the arm {arm.name!r} has no such setting. "
                    f"{suggestion(name, [*keys, *_OF_THE_TRIAL])} For the braces themselves, write "
                    f"{{{{{name}}}}}"
                )
