import argparse
import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest
from scipy import stats

from jaxgate import InputError
from jaxgate.cli import judge, report
from jaxgate.study import judge_scores
from tests.files import contents
from tests.report.studies import noisy

SCORES = {"old": noisy(0.9, 12), "new": noisy(0.99, 12, seed=1), "same": noisy(0.9, 12, seed=2)}
ROWS = [(arm, seed, score) for arm, scores in SCORES.items() for seed, score in enumerate(scores)]
PLANNED = ("--seeds", "4", "--max-seeds", "12")


def run(command, *words):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    command.run(parser.parse_args(words))


def judged(rows=ROWS, *flags):
    lines = [f"{arm},{seed},{score}" for arm, seed, score in rows]
    Path("scores.csv").write_text("\n".join(["arm,seed,accuracy", *lines]))
    run(judge, "scores.csv", "--baseline", "old", "--margin", "0.02", "--out", "out", *flags)
    return json.loads(Path("out/results.json").read_text())


def verdicts(results):
    return {(row["candidate"], row["reference"]): row["verdict"] for row in results["comparisons"]}


def files():
    return contents(Path("out"))


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_scores_are_paired_by_seed_and_the_report_can_be_rebuilt(capsys):
    results = judged(sorted(ROWS, key=lambda row: row[2]))
    printed = capsys.readouterr().out
    assert verdicts(results) == {("new", "old"): "better", ("same", "old"): "equivalent"}
    new = results["comparisons"][0]
    expected = stats.ttest_rel(SCORES["new"], SCORES["old"]).confidence_interval(1 - new["level"])
    assert (new["low"], new["high"]) == pytest.approx(tuple(expected)) and new["level"] == 0.025
    assert (results["scored_by"], results["exploratory"], results["complete"]) == ("file", False, True)

    Path("out/report.html").unlink()
    run(report, "out")
    assert capsys.readouterr().out == printed and Path("out/report.html").exists()
    run(judge, *shlex.split(results["command"])[2:], "--out", "out")
    assert capsys.readouterr().out == printed
    assert judged(ROWS[::-1]) == results


def test_it_loads_no_jax():
    judged()
    code = (
        "import argparse, sys; from jaxgate.cli import judge; parser = argparse.ArgumentParser();"
        "judge.add_arguments(parser); judge.run(parser.parse_args()); sys.exit('jax' in sys.modules)"
    )
    words = ["scores.csv", "--baseline", "old", "--margin", "0.02", "--out", "other"]
    subprocess.run([sys.executable, "-c", code, *words], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--minimize"], {("new", "old"): "worse", ("same", "old"): "equivalent"}),
        (["--baseline", "same"], {("new", "old"): "better", ("new", "same"): "better"}),
        (["--control", "same=new"], {("new", "old"): "better", ("new", "same"): "better"}),
    ],
)
def test_flags(flags, expected):
    assert verdicts(judged(ROWS, *flags)) == expected


@pytest.mark.parametrize(
    ("metric", "word"),
    [("val_loss", "worse"), ("Latency (ms)", "worse"), ("eval/top1Acc", "better"), ("sharpness", None)],
)
def test_a_well_known_name_gives_the_direction_and_any_other_needs_one(metric, word):
    table = {"old": SCORES["old"], "new": SCORES["new"]}
    if word is None:
        with pytest.raises(InputError, match="--maximize or --minimize"):
            judge_scores(table, "old", metric=metric)
    else:
        (row,) = judge_scores(table, "old", metric=metric)["comparisons"]
        assert row["verdict"] == word and f"its {metric} is higher" in row["sentence"]


class Frame(dict):
    """As much of a DataFrame as is used."""

    columns = property(list)


def test_every_form_of_a_table_gives_the_same_comparisons():
    arms, seeds, scores = zip(*ROWS, strict=True)
    long = {
        "params.model": arms,
        "params.seed": seeds,
        "run_id": [f"r{n}" for n in range(36)],
        "metrics.acc": scores,
    }
    pyarrow.parquet.write_table(pyarrow.table(long), "a.parquet")
    records = [{"config": {"model": arm}, "fold": f"q{seed:02}", "acc": score} for arm, seed, score in ROWS]
    Path("a.jsonl").write_text("\n".join(map(json.dumps, records)))
    lines = [
        f"{seed},{','.join(map(str, row))}" for seed, row in enumerate(zip(*SCORES.values(), strict=True))
    ]
    Path("wide.csv").write_text("\n".join([",old,new,same", *lines]))
    expected = [(row["verdict"], row["low"]) for row in judged()["comparisons"]]
    for table in (SCORES, Frame(SCORES), Frame(long), "a.parquet", "a.jsonl", "wide.csv"):
        assert [
            (row["verdict"], row["low"]) for row in judge_scores(table, "old", 0.02)["comparisons"]
        ] == expected


@pytest.mark.parametrize(
    "rows", [ROWS[3:24], [(arm, seed + 50 * (arm == "new"), x) for arm, seed, x in ROWS[:24]]]
)
def test_runs_that_do_not_pair_get_welchs_test_and_that_is_said(rows):
    results = judged(rows)
    old, new = ([score for arm, _, score in rows if arm == name] for name in ("old", "new"))
    (row,) = results["comparisons"]
    assert (row["low"], row["high"]) == pytest.approx(
        tuple(stats.ttest_ind(new, old, equal_var=False).confidence_interval())
    )
    assert "Welch" in results["warnings"][0] and "Welch" in Path("out/methods.md").read_text()
    assert judge_scores({"old": old, "new": new}, "old", unpaired=True)["comparisons"][0][
        "low"
    ] == pytest.approx(row["low"])


@pytest.mark.usefixtures("with_figures")
def test_tasks_may_have_their_own_numbers_of_seeds_and_with_one_score_each_they_are_the_pairs():
    rows = [row for row in ROWS if row[0] != "same"]
    table = Frame(zip(("arm", "seed", "acc"), zip(*rows, strict=True), strict=True))
    overall, *own = judge_scores(
        Frame(table, env=[seed // 8 for _, seed, _ in rows]), "old", out="out", task_column="env"
    )["comparisons"]
    assert [(row["task"], row["seeds"]) for row in own] == [("0", 8), ("1", 4)] and overall[
        "verdict"
    ] == "better"
    assert overall["mean"] == pytest.approx((own[0]["mean"] + own[1]["mean"]) / 2)
    table["dataset"] = [f"d{seed:02}" for seed in table.pop("seed")]
    for options in ({}, {"task_column": "dataset"}):
        (row,) = judge_scores(table, "old", **options)["comparisons"]
        assert row["p_value"] == pytest.approx(stats.ttest_rel(SCORES["new"], SCORES["old"]).pvalue)


@pytest.mark.parametrize(
    ("flags", "status"),
    [
        ("--require no-worse", 0),
        ("--require better", 3),
        ("--require no-worse --minimize", 3),
        ("--require no-worse --guard ms=+2", 0),
        ("--require no-worse --guard ms=+0.5", 3),
        ("--minimize", 0),
        ("--metric ms", 2),
        ("--guard ms", 2),
    ],
)
def test_the_gate(cli, flags, status):
    lines = [f"{arm},{seed},{score},{10 + (arm == 'new')}" for arm, seed, score in ROWS]
    Path("scores.csv").write_text("\n".join(["arm,seed,accuracy,ms", *lines]))
    cli(*f"judge scores.csv --baseline old --margin 0.02 --metric accuracy {flags}".split(), status=status)
    assert [path.name for path in Path().iterdir()] == ["scores.csv"]


def test_a_margin_that_is_widened_afterwards_does_not_open_the_gate(cli):
    judged(ROWS, "--margin", "1e-6")
    command = "judge scores.csv --baseline old --margin 0.02 --require no-worse --out"
    cli(*command.split(), "out", status=3)
    cli(*command.split(), "planned", status=0)


IN_PERCENT = [(arm, seed, f"{100 * score:.3f}%") for arm, seed, score in ROWS]


@pytest.mark.parametrize(
    ("rows", "typed", "margin", "warning"),
    [
        (IN_PERCENT, "0.7%", 0.007, None),
        (IN_PERCENT, "50%", 0.5, None),
        (IN_PERCENT, "0.005", 0.005, "0.005 is 0.5 points"),
        (ROWS, "0.005", 0.005, None),
        (ROWS, "0.5", 0.5, "it is 50 points"),
        ([(arm, seed, 100 * score) for arm, seed, score in ROWS], "0.5", 0.5, None),
    ],
)
def test_the_margin_is_in_the_units_of_the_scores(rows, typed, margin, warning):
    results = judged(rows, "--margin", typed)
    assert results["margin"] == margin
    assert [warning in text for text in results["warnings"]] == ([True] if warning else [])


@pytest.mark.parametrize(
    ("rows", "typed", "message"),
    [
        (IN_PERCENT, "0.5", "0.5 points or 50 points. Write --margin 0.5%"),
        (ROWS, "0.5%", "the scores have none"),
        (ROWS, "half", "takes a number"),
        (IN_PERCENT, "nan%", "finite number"),
    ],
)
def test_a_margin_whose_units_are_in_doubt_is_refused(rows, typed, message):
    with pytest.raises(InputError, match=message):
        judged(rows, "--margin", typed)
    assert not Path("out").exists()


def test_another_margin_is_exploratory():
    first = judged()
    again = judged(ROWS, "--margin", "0.0001")
    assert again["exploratory"] and verdicts(again)["same", "old"] == "inconclusive"
    assert [row["verdict"] for row in again["first_verdicts"]] == list(verdicts(first).values())


def test_more_seeds_are_exploratory_unless_they_were_planned():
    early = [row for row in ROWS if row[1] < 4]
    judged(early)
    assert judged(ROWS)["exploratory"]

    shutil.rmtree("out")
    first = judged(early, *PLANNED)
    assert list(verdicts(first).values()) == ["better", "inconclusive"] and not first["complete"]
    last = judged([row for row in ROWS if row[0] != "new" or row in early], *PLANNED)
    assert list(verdicts(last).values()) == ["better", "equivalent"] and last["complete"]
    assert not last["exploratory"] and len(last["registrations"][0]["looks"]) == 2


def test_a_changed_score_is_refused_even_after_its_arm_was_left_out():
    judged()
    judged(ROWS[:24])
    with pytest.raises(InputError, match="seed 11 of 'same' was judged with"):
        judged([*ROWS[:-1], ("same", 11, 0.5)])


def test_a_spreadsheets_15_digits_are_the_same_scores():
    assert judged() == judged([(arm, seed, f"{score:.15g}") for arm, seed, score in ROWS])


@pytest.mark.parametrize(
    ("rows", "flags", "message"),
    [
        (ROWS[:5] + ROWS[6:], PLANNED, "'old' is missing seed 5"),
        (ROWS[:-1], PLANNED, "seed 11 of 'same' was judged before"),
        ([("old", 0, 0.5), *ROWS[1:]], [], "seed 0 of 'old' was judged with"),
        (ROWS[:12], [], "no candidate"),
        (ROWS, ["--baseline", "neww"], "Did you mean 'new'"),
        (ROWS, ["--metric", "acuracy"], "Did you mean 'accuracy'"),
        (ROWS, ["--margin", "nan"], "margin"),
        (ROWS, ["--control", "same"], "ARM=CANDIDATE"),
        (ROWS, ["--control", "same=old"], "then a candidate"),
        (ROWS, ["--seeds", "4"], "go together"),
        (ROWS, ["--seeds", "4", "--max-seeds", "8"], "only 8 were planned"),
        ([("old", 1, 1), ("new", 1, 1), ("old", 99, 1)], PLANNED, "number them 1 to 12"),
    ],
)
def test_a_refusal_changes_no_file(rows, flags, message):
    judged(ROWS, *PLANNED)
    before = files()
    with pytest.raises(InputError, match=message):
        judged(rows, *flags)
    assert files() == before


def test_a_refusal_makes_no_folder():
    with pytest.raises(InputError):
        judged(ROWS[:12])
    assert not Path("out").exists()


@pytest.mark.parametrize("kind", ["study", "run.json", "report.html", "methods.md"])
def test_another_kind_of_folder_is_left_alone(kind):
    Path("out").mkdir()
    if kind == "study":
        shutil.unpack_archive(Path(__file__).parents[1] / "stored" / "format_1.zip", "out")
    else:
        Path("out", kind).write_text("mine")
    before = files()
    with pytest.raises(InputError, match="choose another --out"):
        judged()
    assert files() == before


def test_the_scores_are_never_overwritten():
    judged()
    with pytest.raises(InputError, match="would overwrite"):
        run(judge, "out/seeds.csv", "--baseline", "old", "--margin", "1", "--metric", "score", "--out", "out")


def test_a_guard_must_hold_on_every_task(cli):
    lines = ["arm,seed,dataset,accuracy,latency"]
    for task, slower in (("x", 5), ("y", -5)):
        for arm, latency in (("old", 10), ("new", 10 + slower)):
            own = zip(SCORES[arm], noisy(latency, 12, seed=latency), strict=True)
            lines += [f"{arm},{seed},{task},{score},{time}" for seed, (score, time) in enumerate(own)]
    Path("tasks.csv").write_text("\n".join(lines))
    flags = ["--baseline", "old", "--task-column", "dataset", "--guard", "latency=+2", "--require", "better"]
    assert "is more than 2 higher than that of old on x" in " ".join(
        cli("judge", "tasks.csv", *flags, status=3).split()
    )
