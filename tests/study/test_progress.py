from types import SimpleNamespace

from jaxgate.report import Units
from jaxgate.study import progress


def test_the_time_left_is_the_pace_of_the_steps_until_a_run_has_ended(monkeypatch, capsys):
    clock = SimpleNamespace(now=1.0)
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: clock.now))
    display = progress.StudyProgress("trial", Units("accuracy", True, 2), "maximize", shown=True)
    display.begin("tuning", trials_left=10, may_end_early=False)
    display.skip(0, more_to_run=True)
    assert "to go" not in capsys.readouterr().err

    clock.now += 60  # reading the data and compiling
    progress.RunWatcher(display, trials=1, steps_per_trial=100).stepped(steps_left=99, seconds_per_step=1)
    assert "about 0:16:39 to go" in capsys.readouterr().err  # 999 steps

    clock.now += 120
    display.finish(1)
    assert "9 left, about 0:27:00 to go" in capsys.readouterr().err  # 3 minutes each, with the start-up
