"""`jaxgate judge`: verdicts and a report for scores from anywhere."""

import re
import shlex
from argparse import ArgumentParser, Namespace

from jaxgate.cli.report import add_gate, print_results
from jaxgate.errors import InputError

_DECIMAL_MARKS = {"point": ".", "comma": ","}


def add_arguments(parser: ArgumentParser) -> None:
    """Declares the command's flags."""
    add = parser.add_argument
    many: dict = {"action": "append", "default": []}
    add(
        "scores",
        metavar="SCORES",
        help="CSV, JSON lines or Parquet: a row for each run, or a column for each arm",
    )
    add("--baseline", metavar="ARM", help="what each candidate faces; may repeat", **many)
    add("--margin", metavar="M", help="the largest difference that does not matter, in the scores' units")
    add("--metric", metavar="COLUMN", help="default: the only column of scores", **many)
    direction = parser.add_mutually_exclusive_group()
    direction.add_argument("--maximize", action="store_true", help="a higher score is better")
    direction.add_argument("--minimize", action="store_true", help="a lower score is better")
    add("--control", metavar="ARM=CANDIDATE", help="a control; may repeat", **many)
    add(
        "--guard", metavar="COLUMN=LIMIT", help="it may rise by +LIMIT, or fall by -LIMIT; may repeat", **many
    )
    add("--out", metavar="DIR", help="a folder for the report. Without one, the verdicts are only printed")
    add_gate(parser)
    add = parser.add_argument_group("the table").add_argument
    add("--arm-column", metavar="COLUMN", help="default: 'arm', or the one that holds the baseline's name")
    add("--seed-column", metavar="COLUMN", help="the labels that pair the runs (default: 'seed' or 'fold')")
    add("--task-column", metavar="COLUMN", help="gives a verdict for each of its values, and one overall")
    add("--pool", metavar="COLUMN", help="an arm's rows differ in it only by chance; may repeat", **many)
    add("--unpaired", action="store_true", help="take Welch's test, even where the runs could be paired")
    add("--decimal", choices=_DECIMAL_MARKS, help="the decimal mark, where the file is unclear")
    add = parser.add_argument_group("planned looks, for scores that arrive in rounds").add_argument
    add("--seeds", metavar="N", type=int, help="look after every N seeds")
    add("--max-seeds", metavar="M", type=int, help="and for the last time after M")


def _split(text: str, form: str) -> tuple[str, str]:
    """An arm's name may hold "=" itself, as both arms of a sweep do, so the middle one splits."""
    parts = text.split("=")
    if len(parts) < 2:
        raise InputError(f"{form}; got {text!r}")
    return "=".join(parts[: (len(parts) + 1) // 2]), "=".join(parts[(len(parts) + 1) // 2 :])


def _command_line(arguments: Namespace) -> str:
    """Without its --out, for the report."""
    words = ["jaxgate", "judge", arguments.scores]
    for name, value in vars(arguments).items():
        flag = "--" + name.replace("_", "-")
        if name not in ("scores", "out", "require") and value is not None and value is not False:
            words += (
                [flag]
                if value is True
                else [f"{flag}={each}" for each in (value if isinstance(value, list) else [value])]
            )
    return shlex.join(words)


def run(arguments: Namespace) -> int:
    """Judges the table, writes the report, and prints its verdicts."""
    from jaxgate.study import judge_scores

    if len(set(arguments.metric)) > 1:
        raise InputError(
            f"a verdict is about one --metric, and {len(arguments.metric)} were given. Put a limit on the "
            f"others with --guard {arguments.metric[1]}=LIMIT, or judge each into its own --out"
        )
    guards = {}
    for text in arguments.guard:
        column, _, limit = text.rpartition("=")
        if (
            not column
            or column in guards
            or not re.fullmatch(r"[+-]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?", limit)
        ):
            raise InputError(
                f"--guard takes COLUMN=LIMIT, such as latency_ms=+2, once for a column; got {text!r}"
            )
        guards[column] = float(limit)
    results = judge_scores(
        arguments.scores,
        arguments.baseline,
        arguments.margin,
        arguments.out,
        metric=next(iter(arguments.metric), None),
        direction="minimize" if arguments.minimize else "maximize" if arguments.maximize else None,
        controls=[_split(text, "--control takes ARM=CANDIDATE") for text in arguments.control],
        guards=guards,
        decimal=_DECIMAL_MARKS.get(arguments.decimal),
        command=_command_line(arguments),
        **{
            name: getattr(arguments, name)
            for name in ("arm_column", "seed_column", "task_column", "pool", "unpaired", "seeds", "max_seeds")
        },
    )
    return print_results(results, arguments.out, arguments.require)
