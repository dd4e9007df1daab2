"""Writes docs/reference/config.md from the schemas. A test fails while that page is out of date.

The page is kept in the repository, so that it can be read there without building the manual.
"""

import json
from pathlib import Path
from typing import Literal, NamedTuple, get_args, get_origin

from pydantic.fields import FieldInfo

from jaxgate.config import Config, Section
from jaxgate.study.schema import ArmFile, RangeFile, StudyFile, TrialFile, TuningFile

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "config.md"
INTRODUCTION = """\
<!-- scripts/write_config_reference.py writes this page. Edit the schemas' docstrings, and run it. -->

# Config keys

These are all the keys of a [run's config](../training.md#configs) and of a [study](../studies.md). Write one
in a file, or as `key=value` on the command line.
"""


class Topic(NamedTuple):
    title: str
    prefix: str
    schema: type[Section]
    manual_page: str


def _run_topic(title: str, name: str, manual_page: str) -> Topic:
    return Topic(title, f"{name}.", Config.model_fields[name].annotation, manual_page)


TOPICS = (
    Topic("A run", "", Config, "training.md"),
    _run_topic("Data", "data", "data.md"),
    _run_topic("Model", "model", "layers.md#models"),
    _run_topic("Training", "train", "training.md"),
    _run_topic("Optimizer", "optimizer", "training.md#optimizers"),
    _run_topic("Pretrained", "pretrained", "pretrained.md#fine-tuning"),
    _run_topic("Mesh", "mesh", "devices.md#layouts"),
    _run_topic("Checkpoints", "checkpoint", "devices.md#faults"),
    _run_topic("Probes", "probes", "pictures.md#in-runs-and-studies"),
    _run_topic("Logs", "log", "formats.md#a-run"),
    Topic("A study", "", StudyFile, "studies.md"),
    Topic("Tuning", "tuning.", TuningFile, "studies.md#tuning"),
    Topic("Ranges", "tuning.range.KEY.", RangeFile, "studies.md#tuning"),
    Topic("Trials", "trial.", TrialFile, "scripts.md"),
    Topic("Arms", "arms.NAME.", ArmFile, "studies.md"),
)


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "Required"
    value = field.get_default(call_default_factory=True)
    if value is None:
        return "Unset"
    if value in ("", {}, []):
        return "Empty"
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def _choices(field: FieldInfo) -> str:
    """A sentence with the values of a key that takes only a few. For any other key it is empty."""
    kinds = [field.annotation] if get_origin(field.annotation) is Literal else get_args(field.annotation)
    kinds = [kind for kind in kinds if kind is not type(None)]
    if len(kinds) != 1 or get_origin(kinds[0]) is not Literal:
        return ""
    *others, last = (f"`{value}`" for value in get_args(kinds[0]))
    return f" It takes {', '.join(others)} or {last}."


def _table(topic: Topic) -> str:
    rows = ["| Key | Default | Meaning |", "|---|---|---|"]
    for name, field in topic.schema.model_fields.items():
        if not isinstance(field.default, Section):  # a section has a table of its own
            meaning = " ".join(field.description.split()) + _choices(field)
            rows.append(f"| `{topic.prefix}{name}` | {_default(field)} | {meaning} |")
    return "\n".join(rows)


def config_reference() -> str:
    parts = [INTRODUCTION]
    for topic in TOPICS:
        summary = f"{topic.schema.__doc__} See [the manual](../{topic.manual_page})."
        parts.append(f"## {topic.title}\n\n{summary}\n\n{_table(topic)}\n")
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(config_reference(), encoding="utf-8")
