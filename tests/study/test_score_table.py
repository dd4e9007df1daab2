import csv
import io
from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxgate import InputError
from jaxgate.study import score_table, sheets
from jaxgate.study.score_table import Columns, read_scores


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("scores") / "scores.csv"

    def read(content, **options):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        table = read_scores(path, Columns(["a"], **options))
        table.scores = {
            arm: {t["seed"]: t["metrics"][table.metric] for t in own}
            for (arm, _), own in table.trials.items()
        }
        return table

    return read


NAMES = st.sampled_from(["bn", "a, b", 'the "new" one', "x;y", "réseau", "NaN", "0", "=1+1"])
SCORES = st.none() | st.floats(-1e12, 1e12).map(lambda score: f"{score:.17e}") | st.just("0.931")


@given(
    scores=st.dictionaries(st.tuples(NAMES, st.integers(0, 2**32)), SCORES, min_size=1, max_size=12),
    delimiter=st.sampled_from(",;\t"),
    decimal_mark=st.sampled_from(".,"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "cp1252"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    order=st.permutations(range(4)),
    spell=st.sampled_from([str.lower, str.upper, str.title]),
    index_title=st.sampled_from(["", "Unnamed: 0", "index"]),
)
def test_any_way_of_saving_reads_the_same(
    read, scores, delimiter, decimal_mark, encoding, line_end, order, spell, index_title
):
    rows = [[index_title, *map(spell, ("arm", "seed", "loss"))], [""] * 4]
    for index, ((arm, seed), score) in enumerate(scores.items()):
        rows.append([index, arm, seed, (score or "").replace(".", decimal_mark)])
    text = io.StringIO(newline="")
    writer = csv.writer(text, delimiter=delimiter, lineterminator=line_end)
    writer.writerows([row[column] for column in order] for row in rows)

    file = read(text.getvalue().encode(encoding))
    found = {(arm, seed): score for arm, by_seed in file.scores.items() for seed, score in by_seed.items()}
    assert found == {key: score and float(score) for key, score in scores.items()}


@given(st.binary(max_size=60) | st.text('ab01.,;"%-e \n\x00', max_size=60).map(str.encode), st.booleans())
def test_any_bytes_are_read_or_refused(read, content, with_header):
    with suppress(InputError):
        read(b"arm,seed,loss\n" * with_header + content)


@pytest.mark.parametrize(
    ("delimiter", "cells", "expected"),
    [
        (",", ["1.234", "2.500"], [1.234, 2.5]),
        (";", ["1,234", "2,500"], [1.234, 2.5]),
        (";", ["1.234", "0.931"], [1.234, 0.931]),
        (",", ['"1,234"', '"0,931"'], [1.234, 0.931]),
        (",", ['"1,234.5"', '"2,000"'], [1234.5, 2000]),
        (";", ["1.234,5", "1\N{NO-BREAK SPACE}234,5"], [1234.5, 1234.5]),
        (",", ["\N{MINUS SIGN}1.5", " +.5e1 "], [-1.5, 5]),
        (",", ["93.5%", "50 %"], [0.935, 0.5]),
        (",", ["NaN", "-inf", "", "#N/A", "1e999"], [None] * 5),
    ],
)
def test_numbers(read, delimiter, cells, expected):
    rows = [("arm", "seed", "loss"), *(("a", f"{seed}.0", cell) for seed, cell in enumerate(cells))]
    assert list(read("\n".join(map(delimiter.join, rows))).scores["a"].values()) == expected


def test_title_rows_text_columns_and_joined_files(read):
    file = read("sep=;\nMy runs\n\nArm ; Seed;note;F1\na;0;ok;0,5\nArm ; Seed;note;F1\na;1;;0,25\n")
    assert (file.metric, file.scores) == ("F1", {"a": {0: 0.5, 1: 0.25}})


@pytest.mark.parametrize(("mark", "expected"), [(".", 1.234), (",", 1234)])
def test_the_decimal_mark_can_be_named(read, mark, expected):
    assert read("arm;seed;loss\na;0;1.234", decimal=mark).scores == {"a": {0: expected}}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no header"),
        ("seed,bn,iebn\n0,1,2", "no column holds the baseline 'a'.*--arm-column.*: seed, bn, iebn"),
        ("x,y,loss\na,a,1\nb,a,2", "several columns hold"),
        ("arm,seed,dataset,loss\na,0,x,1\na,1,y,1", "differ in 'dataset'.*--task-column dataset"),
        ("arm,seed,size,loss\na,0,S,1\na,0,L,1\na,1,S,1\na,1,L,1", "differ in 'size'"),
        ('{"arm": "a"}\n[1]', "line 2 is not a JSON object"),
        ("PAR1", "damaged Parquet"),
        ("arm,seed,loss\n", "no scores"),
        ("arm,seed\na,0", "no column of scores"),
        ("arm,seed,loss,f1\na,0,1,2", "--metric: loss, f1"),
        ("arm,seed,Seed,loss\na,0,1,2", "2 columns are called 'seed'"),
        ("arm,seed,loss\na,0,1\nb,0,1\na,0,2", "seed 0 of 'a' is repeated, on lines 2 and 4"),
        ("arm,seed,loss\n,0,1", "line 2 names no arm"),
        ("arm,seed,loss\na,,1", "line 2 has no seed"),
        ("arm,seed,loss\na,0,1\na,1", "line 3 ends too soon"),
        ("arm,seed,loss\na,0,0,93", "line 2 has 4 cells"),
        ("arm,seed,loss\na,0,1\na,1,oops", "line 3: the score 'oops'"),
        ('arm,seed,loss\na,0,"1,234"', "line 2: '1,234' could be 1.234 or 1234"),
        ("arm;seed;loss\na;0;0,5\na;1;1.234", "line 3: '1.234' could be"),
        ("arm;seed;loss\na;0;0,5\na;1;0.5", "line 3 has a decimal point"),
        ("arm,seed,loss\na,0,93%\na,1,93", "line 2 is a percentage"),
    ],
)
def test_a_fault_is_named(read, content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("module", "limit", "value"), [(sheets, "MAX_BYTES", 20), (score_table, "MAX_ROWS", 1)]
)
def test_size_limits(read, monkeypatch, module, limit, value):
    monkeypatch.setattr(module, limit, value)
    with pytest.raises(InputError, match="over"):
        read("arm,seed,loss\na,0,1\na,1,2\n")


EXPORT = "run_id,status,params.model,params.seed,metrics.acc\nr1,FINISHED,a,0,0.9\nr2,FINISHED,b,0,0.8\n"


@pytest.mark.parametrize(
    ("row", "more"),
    [
        ("r3,KILLED,a,1,0.5", {1: None}),
        ("r3,crashed,a,1,0.5", {1: None}),
        ("r3,RUNNING,a,1,0.5", {}),
        ("r3,FAILED,a,0,0.5", {}),
        ("r3,FINISHED,,,0.9", {}),
    ],
)
def test_only_a_run_that_finished_has_a_score(read, row, more):
    table = read(EXPORT + row)
    assert table.scores == {"a": {0: 0.9} | more, "b": {0: 0.8}}
    assert bool(table.warnings) != bool(more)


def test_an_unknown_word_among_numbered_rows_is_refused_and_a_summary_among_named_ones_is_left_out(read):
    with pytest.raises(InputError, match="line 4 is labelled 'mittelwert', among numbered rows"):
        read("Lauf;a;b\n1;0,9;0,7\n2;0,8;0,6\nMittelwert;0,85;0,65")
    table = read("seed,a,b\ncifar10,0.9,0.7\ncifar100,0.8,0.6\nmax cut,0.7,0.5\ndev,0.6,0.4\nStd dev,0.8,0.6")
    assert table.scores["a"] == {"cifar10": 0.9, "cifar100": 0.8, "max cut": 0.7, "dev": 0.6}
    assert "left out (1 in all)" in table.warnings[0]


@pytest.mark.parametrize("title", ["Diff", "Gain (%)", "Δ acc", "b - a", "A\N{MINUS SIGN}B", "d (b-a)"])
def test_a_column_of_differences_is_not_judged_as_an_arm(read, title):
    with pytest.raises(InputError, match="seems to compare arms"):
        read(f"seed,a,b,{title}\n1,0.9,0.7,-0.2\n2,0.8,0.7,-0.1")


@pytest.mark.parametrize("title", ["diff_attention", "DeltaNet", "b-c", "se-a", "门"])
def test_an_arm_whose_name_only_resembles_a_difference_is_read(read, title):
    assert title in read(f"seed,a,b,c,{title}\n1,0.9,0.7,0.6,0.5\n2,0.8,0.7,0.5,0.6").scores


def test_a_word_in_an_arms_first_row_is_named_with_its_column(read):
    with pytest.raises(InputError, match="in the column 'c', line 2: the score 'crashed'"):
        read("seed,a,b,c\n1,0.9,0.7,crashed\n2,0.8,0.6,0.5\n3,0.8,0.6,0.5")


@pytest.mark.parametrize(
    "content",
    [
        "seed,a,b\n1,0.9,0.7\n2,0.8,0.6\nMean,0.85,0.65\nStd,0.07,0.07",
        "rep,a,b\n1,0.9,0.7\n2,0.8,0.6\n,,\nAverage,0.85,0.65\nStd. dev.,0.07,0.07",
        "seed,a,b\n1,0.9,0.7\n2,0.8,0.6\nMean of 2 runs,0.85,0.65\n95% CI,0.07,0.07",
        "seed,a,b,Remark\n1,0.9,0.7,\n2,0.8,0.6,restarted",
        "rep,a,b\n1,0.9,0.7\n2,0.8,0.6",
        "arm,seed,acc\na,1,0.9\na,2,0.8\na,Average,0.85\nb,1,0.7\nb,2,0.6\nTotal,6,3",
        "summary,config\n"
        + "\n".join(
            f"\"{{'acc': {score}, 'x': nan}}\",\"{{'model': '{arm}', 'seed': {seed}}}\""
            for arm, seed, score in [("a", 1, 0.9), ("a", 2, 0.8), ("b", 1, 0.7), ("b", 2, 0.6)]
        ),
    ],
)
def test_summaries_counters_and_dicts_are_not_taken_for_scores(read, content):
    assert read(content, metric="acc").scores == {"a": {1: 0.9, 2: 0.8}, "b": {1: 0.7, 2: 0.6}}


def test_a_column_that_ends_early_beside_labels_has_fewer_runs(read):
    assert read("seed,a,b\n0,1,2\n1,,3\n2,,4").scores["a"] == {0: 1}
    assert read("seed,a,b\n0,1,2\n1,,3").scores["a"] == {0: 1, 1: None}


@pytest.mark.parametrize("column", ["env_id", "lr", "config.batch_size"])
def test_rows_of_other_environments_or_settings_are_not_pooled(read, column):
    with pytest.raises(InputError, match=f"--pool {column}"):
        read(f"arm,seed,{column},acc\na,0,1,0.9\na,1,2,0.8\nb,0,1,0.7\nb,1,1,0.6", metric="acc")


def test_pooled_rows_of_one_seed_count_as_one_run(read):
    table = read("arm,seed,fold,acc\na,0,0,1\na,0,1,2\nb,0,0,3\nb,0,1,NaN", pool=["fold"])
    assert table.scores == {"a": {0: 1.5}, "b": {0: None}}
