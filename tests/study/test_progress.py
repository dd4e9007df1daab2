from types import SimpleNamespace

from jaxgate.study import load_study, progress


def test_the_time_left_is_the_pace_of_the_steps_until_a_run_has_ended(monkeypatch, capsys):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    display = progress.StudyProgress(load_study("quickstart"), shown=True)
    display.begin("tuning", later=8)
    display.plan(2, to_run=2)
    assert "to go" not in capsys.readouterr().err

    clock.now += 60  # reading the data and compiling
    display.note_part(0.01, seconds_per_trial=100)
    assert "about 0:16:39 to go" in capsys.readouterr().err  # 999 steps

    clock.now += 120
    display.finish(1)
    assert "9 left, about 0:27:00 to go" in capsys.readouterr().err  # 3 minutes each, with the start-up
