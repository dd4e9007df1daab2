"""A command as the objective."""

import sys
from pathlib import Path

import pytest

from jaxgate import InputError
from jaxgate.errors import RunError
from jaxgate.study import Trial, load_study, run_study
from jaxgate.study.commands import Command

SCRIPT = """
import math, random, sys, time
rate, gain, seed = float(sys.argv[1]), float(sys.argv[2]), sys.argv[3]
if rate > 5:
    time.sleep(600)
print("epoch 1")
print(0.8 + gain - 0.01 * math.log10(rate) ** 2 + random.Random(f"{seed} {gain}").gauss(0, 0.001))
print("done")
"""
STUDY = {
    "objective": [sys.executable, "-S", "fit.py", "{rate}", "{gain}", "{seed}", "{split}"],
    "seeds": 3,
    "arms": {"old": {"gain": 0}, "new": {"gain": 0.1}},
}


@pytest.fixture(autouse=True)
def script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("fit.py").write_text(SCRIPT)


def call(code, *words, **settings):
    return Command([sys.executable, "-S", "-c", code, *words])(Trial(settings, 7, "test", Path()))


@pytest.mark.slow
def test_tuning_survives_a_point_that_crashes_and_one_that_hangs():
    tuning = {"grid": {"rate": [-1, 1, 10]}, "seeds": 1, "race": 0}
    results = run_study(STUDY | {"tuning": tuning, "trial.timeout": 3, "workers": 2}, "out")
    assert [trial["diverged"] for trial in results["arms"][0]["trials"]] == [1, 0, 1]
    assert results["comparisons"][0]["verdict"] == "better"
    assert Path("out", results["arms"][0]["run"], "seed_0/stdout.txt").read_text().startswith("epoch 1")
    crashed, _, hung = results["arms"][0]["trials"]
    assert "math domain error" in crashed["error"] and "over trial.timeout" in hung["error"]


@pytest.mark.slow
def test_a_trial_that_hung_runs_again_only_under_other_settings_or_another_limit():
    code = "import sys, time; open('calls', 'a').write('x'); time.sleep(float(sys.argv[1])); print(0.5)"
    study = {"objective": [sys.executable, "-S", "-c", code, "{wait}"], "seeds": 1, "trial.timeout": 2}
    study["arms"] = {"old": {"wait": 0}, "new": {"wait": 600}}
    for overrides, calls, mean in [
        ([], 2, None),
        ([], 2, None),
        (["trial.timeout=2.5"], 3, None),
        (["arms.new.wait=0.01"], 4, 0.5),
    ]:
        assert run_study(study, "out", overrides)["arms"][1]["mean"] == mean
        assert len(Path("calls").read_text()) == calls


def test_a_score_that_is_printed_as_a_python_dict_is_not_passed_over():
    with pytest.raises(ChildProcessError, match="not JSON"):
        call("print(0.5); print({'accuracy': 0.9})")
    assert call("print(0.5); print({'device': 'cpu'})") == 0.5


def test_a_setting_is_one_argument_whatever_it_holds():
    code = "import json, sys; json.dump({'words': sys.argv[1:]}, open('scores.json', 'w')); print(1)"
    words = ["{a.b}", "--flag={on}", "{sizes}", "{seed}", "{{a}}", '{"json": 1}']
    returned = call(code, *words, on=True, sizes=[1, 2], **{"a.b": "x y; $(touch hit) {seed}"})
    assert returned["words"] == [
        "x y; $(touch hit) {seed}",
        "--flag=true",
        "[1, 2]",
        "7",
        "{a}",
        '{"json": 1}',
    ]


@pytest.mark.parametrize(
    ("printed", "score"),
    [(r"1\n2.5e-1 \nbye\n", 0.25), (r'3\n{"a": 1}\n{no}', {"a": 1}), (r"\xff 9%\r0.5", 0.5)],
)
def test_the_score_is_the_last_line_that_is_a_number_or_a_json_object(printed, score):
    assert call(f"import os; os.write(1, b'{printed}')") == score
    with pytest.raises(ChildProcessError, match="no line"):  # the earlier try's output does not count
        call("print('accuracy: 0.9')")


def test_a_failure_on_a_test_seed_names_its_cause():
    with pytest.raises(RunError, match=r"status 1 .*math domain error.*stderr\.txt"):
        run_study(STUDY | {"rate": -1}, "out")


@pytest.mark.parametrize("edited", ["fit.py", "data/a.txt", "data/new.txt"])
def test_a_change_to_a_named_or_a_watched_file_needs_consent(edited):
    Path("data").mkdir()
    Path("data/a.txt").touch()
    study = STUDY | {"rate": 1, "trial.watch": ["data/*.txt"], "seeds": 1}
    run_study(study, "out")
    with Path(edited).open("a") as file:
        file.write("# edited")
    with pytest.raises(InputError, match=f"{edited}.*--accept-code-change"):
        run_study(study, "out")
    assert edited in run_study(study, "out", accept_code_change=True)["warnings"][0]


def test_a_change_while_the_study_runs_stops_it_and_that_trial_is_not_kept():
    Path("fit.py").write_text(SCRIPT + "open('fit.py', 'a').write('#')")
    with pytest.raises(InputError, match="while the study was running"):
        run_study(STUDY | {"rate": 1}, "out")
    assert not list(Path("out").glob("arms/*/*/records/*.json"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"rat": 1}, r"names \{rate\}.*Did you mean 'rat'"),
        ({"rate": 1, "seed": 1}, "Did you mean 'seeds'"),
        ({"rate": 1, "arms.old.split": "a"}, "no setting can be called"),
        ({"objective": ["python fit.py"]}, "no program 'python fit.py'"),
        ({"rate": 1, "trial.watch": ["*.txt"]}, "no file matches"),
        ({"tuning.range.rate": {"low": 1, "high": 2}}, r"needs tuning\.trials"),
        ({"tuning.range.rate": {"low": 0, "high": 2, "log": True}}, "above 0"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(change, message):
    with pytest.raises(InputError, match=message):
        run_study(STUDY | change, "out")
    assert not Path("out").exists()


def test_what_the_command_is_never_told_is_warned_of():
    plan = load_study(STUDY | {"objective": ["true", "{rate}"], "tuning.grid.rate": [1, 2]})
    assert [text.split()[4] for text in Command(plan.file.objective).check(plan)] == [
        "{gain},",
        "{seed},",
        "{split},",
    ]
