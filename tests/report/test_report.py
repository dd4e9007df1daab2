import json
import re
import shutil
import subprocess
import sys
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest

from jaxgate import InputError
from jaxgate.cli.report import print_results
from jaxgate.report import (
    StudyResults,
    Units,
    analyse_record,
    judge_record,
    tables,
    write_report,
)
from jaxgate.stats import StoppingRule
from tests.report.studies import assert_holds, make_record, noisy, read_csv, read_page, report

SCORES = {
    "old": noisy(2.0, 12),
    "lower": noisy(1.5, 4, seed=1),
    "same": noisy(2.0, 8, seed=2),
    "wild": noisy(2.0, 12, spread=0.3, seed=3),
}
LOOKS = [4, 8, 12]


def every_form(folder, results, capsys):
    """The text of the terminal, the page and each table file."""
    print_results(results, str(folder))
    forms = {"terminal": capsys.readouterr().out.partition("Report:")[0], "page": read_page(folder)[1]}
    for name in ("results.md", "results.tex", "arms.csv", "comparisons.csv", "seeds.csv"):
        forms[name] = (folder / name).read_text(encoding="utf-8")
    return forms


@pytest.mark.usefixtures("with_figures")
def test_a_study_in_format_1_keeps_every_field_and_column(tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "stored" / "format_1.zip", tmp_path)
    before = json.loads((tmp_path / "results.json").read_text())
    columns = {path: list(read_csv(path)[0]) for path in tmp_path.glob("*.csv")}
    del before["comparisons"][0]["sentence"]
    results = write_report(tmp_path)
    assert_holds(results, before)
    assert results["exploratory"] is False and "fresh seeds" in results["comparisons"][0]["advice"]
    for path, names in columns.items():
        assert list(read_csv(path)[0])[: len(names)] == names


def test_a_sequential_study_of_a_metric_to_minimize(tmp_path, capsys):
    record = make_record(SCORES, LOOKS, warnings=["A setting has no effect."])
    results = report(tmp_path, record)
    assert results == json.loads((tmp_path / "results.json").read_text())
    assert results.keys() == StudyResults.__annotations__.keys() and results["format"] == 1

    lower, same, wild = results["comparisons"]
    assert [(row["verdict"], row["seeds"]) for row in (lower, same, wild)] == [
        ("better", 4),
        ("equivalent", 8),
        ("inconclusive", 12),
    ]
    assert lower["high"] < 0 and lower["wins"] == 4 and lower["stopped_early"]
    assert wild["correlation"] == pytest.approx(np.corrcoef(SCORES["old"], SCORES["wild"])[0, 1])
    assert "new study on fresh seeds" in wild["advice"] and "new study" in wild["sentence"]
    for logged, row in zip(judge_record(tmp_path, record), results["comparisons"], strict=True):
        assert logged.items() <= row.items()

    forms = every_form(tmp_path, results, capsys)
    for name in ("terminal", "page", "results.md", "results.tex"):
        assert (
            ("biased away from zero" in forms[name])
            == ("fresh seeds" in forms[name])
            == (name != "results.tex")
        )
    assert r"2.0000 $\pm$ 0.00" in forms["results.tex"] and "80% chance" in wild["sentence"]
    for name in ("terminal", "page"):
        assert "A setting has no effect." in forms[name]
    assert not any(re.search("exploratory|points|images/s", text) for text in forms.values())


def test_the_page_opens_with_a_plain_sentence_for_each_verdict(tmp_path):
    record = make_record(SCORES, LOOKS)
    lower, _, wild = report(tmp_path, record)["comparisons"]
    opening = " ".join(read_page(tmp_path)[1].split()).rpartition("}")[2].partition("Differences")[0]
    assert opening.startswith(
        " example better lower is better than old (its baseline): its rmse is lower. After 4 seeds"
    )
    assert f"its rmse {-lower['high']:.4f} to {-lower['low']:.4f} lower." in opening
    assert f"between {-wild['low']:.4f} lower and {wild['high']:.4f} higher." in opening


def test_analysing_writes_nothing_and_loads_neither_jax_nor_matplotlib(tmp_path):
    code = (
        "import json, sys; from jaxgate.report import analyse_record, judge_record, write_report;"
        "record = json.load(sys.stdin); analyse_record('.', record); judge_record('.', record);"
        "sys.exit(bool({'jax', 'matplotlib'} & set(sys.modules)))"
    )
    record = json.dumps(make_record(SCORES, LOOKS))
    subprocess.run([sys.executable, "-c", code], input=record, text=True, cwd=tmp_path, check=True)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("looks", [[4], LOOKS])
def test_arms_that_have_not_run_still_count_in_the_family(tmp_path, looks):
    record = make_record({name: scores[:4] for name, scores in SCORES.items()}, looks)
    whole = analyse_record(tmp_path, record)["comparisons"]
    results = report(tmp_path, record | {"arms": record["arms"][:2], "complete": False})
    first, *absent = results["comparisons"]
    assert all(first[key] == whole[0][key] for key in ("verdict", "p_holm", "low", "high"))
    assert "unfinished" in results["warnings"][0]
    assert [(row["verdict"], row["seeds"], row["mean"]) for row in absent] == [("inconclusive", 0, None)] * 2


def test_a_candidate_may_face_several_baselines(tmp_path):
    record = make_record(SCORES, LOOKS)
    record["protocol"]["comparisons"].append(
        {"candidate": "lower", "reference": "same", "kind": "baseline", "task": None}
    )
    pairs = [(pair["candidate"], pair["reference"]) for pair in record["protocol"]["comparisons"]]
    expected = StoppingRule(4, 12, 0.05, "minimize").judge(SCORES, pairs)
    assert [row["low"] for row in judge_record(tmp_path, record)] == [outcome.low for outcome in expected]


def test_a_real_difference_within_the_margin_is_called_so(tmp_path):
    results = analyse_record(
        tmp_path, make_record({name: SCORES[name] for name in ("old", "lower")}, LOOKS, margin=1)
    )
    assert "though by less than the margin of 1." in results["comparisons"][0]["sentence"]
    assert tables.comparisons(results).rows[0][-1] == "better, but within the margin"


def test_a_changed_protocol_is_marked_everywhere_beside_the_first_verdicts(tmp_path, capsys):
    first = make_record(SCORES, LOOKS)
    first["registrations"][0]["looks"] = [
        {"date": None, "seeds": 12, "verdicts": judge_record(tmp_path, first)}
    ]
    changed = make_record({name: SCORES[name] for name in ("old", "wild")}, LOOKS, margin=5)
    changed["registrations"] = first["registrations"] + changed["registrations"]
    results = report(tmp_path, changed)

    assert results["exploratory"] is True and results["comparisons"][0]["verdict"] == "equivalent"
    forms = every_form(tmp_path, results, capsys)
    for text in forms.values():
        assert "exploratory" in text and "margin was 0.05, and is now 5" in text
        assert "comparisons dropped: lower against old" in text
    for name in ("terminal", "page", "results.md", "results.tex"):
        assert re.search(r"wild\W+old[^\n]*inconclusive\W+equivalent", forms[name])
    assert "2030-01-02" in forms["page"] and "Log of looks" in forms["page"]
    assert read_csv(tmp_path / "comparisons.csv")[0]["first_verdict"] == "inconclusive"
    assert len(read_csv(tmp_path / "first_verdicts.csv")) == 3

    restored = report(tmp_path, first | {"registrations": changed["registrations"]})
    assert not restored["exploratory"] and not (tmp_path / "first_verdicts.csv").exists()


@pytest.mark.parametrize(
    ("change", "phrase"),
    [
        ({"metric": "mae"}, "metric was mae"),
        ({"direction": "maximize"}, "direction was maximize"),
        ({"seeds": [1, 2, 3]}, "seeds were 1 to 3"),
        ({"looks": [12]}, "looks were at 12 seeds"),
        ({"comparisons": []}, "comparisons added"),
        ({"tuning": {"old": 1}}, "tuning changed"),
    ],
)
def test_each_change_is_named(tmp_path, change, phrase):
    record = make_record(SCORES, LOOKS)
    record["registrations"][0]["protocol"] = record["protocol"] | change
    results = analyse_record(tmp_path, record)
    (named,) = results["protocol_changes"]
    assert results["exploratory"] and phrase in named and results["first_verdicts"] == []


def test_a_failed_run_is_shown_and_left_out_of_the_mean(tmp_path):
    results = report(tmp_path, make_record({"old": [1.0, 3.0, 2.0], "new": [1.5, None, 1.0]}))
    assert [(seed["score"], seed["replaced"]) for seed in results["arms"][1]["seeds"]][1] == (None, True)
    assert results["arms"][1]["mean"] == 1.25 and "1 of its 3 runs failed" in results["warnings"][0]
    assert "3 (1 failed)" in (tmp_path / "results.tex").read_text()


@pytest.mark.usefixtures("with_figures")
def test_a_study_with_no_finite_score_still_reports(tmp_path):
    results = report(tmp_path, make_record({"old": [None] * 3, "new": [None] * 3}))
    assert results["arms"][0]["mean"] is None and "no run finished" in results["comparisons"][0]["note"]


def test_a_seed_that_the_record_lacks_is_named(tmp_path):
    record = make_record(SCORES, LOOKS)
    del record["arms"][1]["scores"][2]
    with pytest.raises(InputError, match="lacks a seed of 'lower'"):
        judge_record(tmp_path, record)


@pytest.mark.parametrize(
    ("scores", "chosen", "warns"),
    [([3, 2, 1], 4, True), ([3, 1, 1], 4, False), ([2, 1, 3], 2, False), ([1, None, 2], 1, True)],
)
def test_the_edge_of_a_grid_is_warned_of_unless_an_inner_point_ties(tmp_path, scores, chosen, warns):
    record = deepcopy(make_record(SCORES, LOOKS))
    trials = [
        {"values": {"rate": r}, "score": s, "diverged": 0} for r, s in zip((1, 2, 4), scores, strict=True)
    ]
    record["arms"][0] |= {"trials": trials, "chosen": {"rate": chosen}}
    warnings = analyse_record(tmp_path, record)["warnings"]
    assert ["tuning.widen" in warning for warning in warnings] == [True] * warns


@pytest.mark.usefixtures("with_figures")
def test_a_metrics_name_stays_text(tmp_path, capsys):
    metric = "<script>$a_b$ 5%\n\\end{x}\x1b[2J"
    record = make_record(SCORES, LOOKS, metric=metric)
    for arm, values in zip(record["arms"], ([1, 2], ["$x", None]), strict=False):
        arm["trials"] = [{"values": {"k": value}, "score": 1.0, "diverged": 0} for value in values]
        arm["chosen"] = {"k": values[0]}
    forms = every_form(tmp_path, report(tmp_path, record), capsys)
    assert "script" not in read_page(tmp_path)[0] and "\x1b" not in forms["terminal"]
    assert r"\<script\>\$a\_b\$ 5% \\end{x}" in forms["results.md"]
    assert "\n\\end{x}" not in forms["results.tex"]


@pytest.mark.parametrize("damage", [{"protocol": None}, {"arms": [{}]}, {"seeds": 3}, {"registrations": [1]}])
def test_a_damaged_record_is_refused_unless_a_copy_is_intact(tmp_path, damage):
    record = make_record(SCORES, LOOKS)
    with pytest.raises(InputError, match="damaged"):
        report(tmp_path, record | damage)
    assert report(tmp_path, record) == report(tmp_path, record | damage)  # from results.json


@pytest.mark.parametrize(
    ("metric", "shares", "resolution", "value", "written"),
    [
        ("accuracy", True, 0.005, 0.01234, "+1.23"),
        ("accuracy", True, 0.005, -1e-7, "+0.00"),
        ("accuracy", False, 0.005, 0.01234, "+0.0123"),
        ("loss", True, 0.01, -1e-7, "+0.000"),
        ("reward", False, 50, -1234.5678, "-1235"),
        ("error", False, 1e-12, 3.21e-11, "+3.21e-11"),
        ("loss", False, 0.01, 1e30, "+1e+30"),
    ],
)
def test_units(metric, shares, resolution, value, written):
    assert Units.for_metric(metric, shares, resolution).difference(value) == written


@pytest.mark.parametrize(
    ("low", "high", "written"),
    [
        (-0.0143, -1e-5, "-1.43 to -0.001"),
        (-4e-5, 0.0143, "-0.004 to +1.43"),
        (-0.0, 1e-5, "+0.00 to +0.001"),
    ],
)
def test_an_interval_shows_which_side_of_zero_it_ends_on(low, high, written):
    assert Units.for_metric("accuracy", True, 0.005).interval(low, high) == written
