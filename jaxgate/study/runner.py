"""Runs a study: checks every arm, tunes each on validation data, then runs paired seeds in rounds."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from etils import epath

from jaxgate._io.storage import Location, as_path
from jaxgate.config.tables import Overrides
from jaxgate.report import StudyResults, Units, exploratory_notice, write_report
from jaxgate.runs.studies import ArmRecord, LoggedVerdict, TuningTrial
from jaxgate.study.arms import Arm
from jaxgate.study.engines import Engine, check_engine, open_engine
from jaxgate.study.grids import Point
from jaxgate.study.logbook import Logbook, read_earlier_record
from jaxgate.study.objective import Objective, Task
from jaxgate.study.own_objective import OwnObjective
from jaxgate.study.plan import Plan, StudySource, load_study
from jaxgate.study.progress import RunWatcher, StudyProgress
from jaxgate.study.tuning import Tuning, tune

log = logging.getLogger(__name__)


@dataclass
class _Study:
    """A study under way."""

    plan: Plan
    folder: epath.Path
    objective: Objective
    engine: Engine
    progress: StudyProgress
    logbook: Logbook = field(init=False)  # only the process that writes has one

    def run(self, warnings: list[str]) -> None:
        def open_logbook() -> None:
            self.logbook = Logbook(self.folder, self.plan, warnings)

        self.objective.on_primary(open_logbook)
        tuning = tune(self.plan, self._score_points, self.objective.allows)
        arms, seeds_done = self.plan.arms, 0
        for look in self.plan.rule.looks:
            verdicts = self._run_round(arms, tuning, seeds_done, look)
            arms, seeds_done = _arms_still_compared(arms, verdicts), look
            self.progress.looked(verdicts, self._final_trials_left(arms, seeds_done))
            if not arms:
                break
        self.objective.on_primary(lambda: self.logbook.finish([*tuning.warnings, *self.objective.finish()]))

    def _final_trials_left(self, arms: list[Arm], seeds_done: int) -> int:
        return len(arms) * (len(self.plan.final_seeds) - seeds_done)

    def _run_tasks(
        self, tasks: list[Task], on_done: Callable[[list[Task]], None] = lambda tasks: None
    ) -> None:
        """Runs the trials that have no result yet. `on_done` hears of each task that is complete."""
        jobs_by_run = {task.run: self.objective.jobs(task) for task in tasks}
        jobs = [job for its_jobs in jobs_by_run.values() for job in its_jobs]
        trials_to_run = sum(job.trials for job in jobs)
        self.progress.skip(sum(len(task.seeds) for task in tasks) - trials_to_run, more_to_run=bool(jobs))
        on_done([task for task in tasks if not jobs_by_run[task.run]])

        task_of_job = {id(job): task for task in tasks for job in jobs_by_run[task.run]}  # jobs have no hash
        jobs_left = {run: len(its_jobs) for run, its_jobs in jobs_by_run.items()}
        for job in self.engine.run(jobs):
            self.progress.finish(job.trials)
            task = task_of_job[id(job)]
            jobs_left[task.run] -= 1
            if jobs_left[task.run] == 0:
                on_done([task])

    def _score_points(self, points: list[tuple[Arm, Point]]) -> list[TuningTrial]:
        seeds = self.plan.tuning_seeds
        tasks = [Task(arm, values, seeds, "validation") for arm, values in points]
        trials_left = len(tasks) * len(seeds) + self._final_trials_left(self.plan.arms, 0)
        self.progress.begin("tuning", trials_left, may_end_early=len(self.plan.rule.looks) > 1)
        self._run_tasks(tasks)
        results = self.objective.on_primary(lambda: [self.objective.tuning_result(task) for task in tasks])
        for task, result in zip(tasks, results, strict=True):
            result["values"] = task.values  # with any objects, which do not pass between processes
        return results

    def _run_round(self, arms: list[Arm], tuning: Tuning, seeds_done: int, look: int) -> list[LoggedVerdict]:
        """Brings these arms from `seeds_done` seeds to `look`, and then judges every comparison."""
        looks = self.plan.rule.looks
        stage = f"round {looks.index(look) + 1} of {len(looks)}" if len(looks) > 1 else "final seeds"
        self.progress.begin(stage, self._final_trials_left(arms, seeds_done), may_end_early=look < looks[-1])
        seeds = self.plan.final_seeds[seeds_done:look]
        tasks = [Task(arm, tuning.chosen[arm.name], seeds, "test") for arm in arms]

        def note(ended: list[Task]) -> None:
            if ended:
                self.objective.on_primary(lambda: self._note_arms(ended, tuning, look))

        self._run_tasks(tasks, on_done=note)
        return self.objective.on_primary(lambda: self.logbook.look(look))

    def _note_arms(self, tasks: list[Task], tuning: Tuning, seeds_run: int) -> None:
        records = []
        for task in tasks:
            arm = task.arm
            record = ArmRecord(
                name=arm.name,
                role=arm.role,
                against=arm.against,
                run=task.run,
                trials=tuning.results[arm.name],
                chosen=task.values,
                seeds_run=seeds_run,
            )
            scores = self.objective.test_scores(
                Task(arm, task.values, self.plan.final_seeds[:seeds_run], "test")
            )
            if scores is not None:
                record["scores"] = scores
            records.append(record)
        self.logbook.note_arms(records)


def _arms_still_compared(arms: list[Arm], verdicts: list[LoggedVerdict]) -> list[Arm]:
    """An arm stops once all its comparisons are settled."""
    unsettled = [row for row in verdicts if row["verdict"] == "inconclusive"]
    names = {name for row in unsettled for name in (row["candidate"], row["reference"])}
    return [arm for arm in arms if arm.name in names]


def _objective_for(
    plan: Plan, folder: epath.Path, accept_code_change: bool, progress: StudyProgress
) -> Objective:
    if plan.file.objective is not None:
        return OwnObjective(plan, folder, accept_code_change)
    from jaxgate.study.trainer_objective import TrainerObjective  # the only part of a study that needs JAX

    return TrainerObjective(plan, folder, accept_code_change, watch=partial(RunWatcher, progress))


def run_study(
    study: StudySource | Plan,
    out: Location,
    overrides: Overrides = (),
    *,
    accept_code_change: bool = False,
    progress: bool = True,
) -> StudyResults:
    """Runs a study to its verdicts and writes its report. It resumes whatever is already in the folder.

    Args:
      study: a TOML or JSON file, a bundled name, a mapping, or a plan from `load_study`.
      out: the study's folder.
      overrides: `["seeds=10"]` as on the command line, or `{"seeds": 10}`.
      accept_code_change: go on although code of your own has been edited since the study was started. The
        change is recorded, and the report warns of it.
      progress: whether to show the trials done, the time left, and each comparison so far.

    Returns:
      The content of results.json, which has "comparisons", "arms", "warnings", "exploratory" and more.

    Raises:
      InputError: for a bad study, or a folder that holds other results. No file has then been changed.
      RunError: if the objective raises, or the machine fails. The same call resumes.

    >>> import random, tempfile
    >>> def objective(trial):
    ...     quality = trial.settings["quality"]
    ...     return random.Random(trial.seed + quality).gauss(quality, 0.01)
    >>> arms = {"old": {"quality": 0.8}, "new": {"quality": 0.9}}
    >>> with tempfile.TemporaryDirectory() as out:
    ...     results = run_study({"objective": objective, "arms": arms}, out, progress=False)
    >>> results["comparisons"][0]["verdict"]
    'better'
    """
    plan = study if isinstance(study, Plan) else load_study(study, overrides)
    results = run_plan(plan, as_path(out), accept_code_change, progress)
    if results["exploratory"]:
        log.warning("%s", exploratory_notice(results))
    for warning in results["warnings"]:
        log.warning("Warning: %s", warning)
    return results


def run_plan(plan: Plan, folder: epath.Path, accept_code_change: bool, progress: bool) -> StudyResults:
    """`run_study`, for a caller that shows the results' warnings itself."""
    executor, slurm_folder = plan.given_executor or plan.file.executor, folder / "slurm"
    check_engine(executor, plan.workers, plan.file.slurm, slurm_folder)
    units = Units.for_metric(plan.file.metric, plan.scored_by, plan.file.margin)
    with StudyProgress(plan.name, units, plan.rule.direction, shown=progress) as display:
        objective = _objective_for(plan, folder, accept_code_change, display)
        # Everything that can be refused is checked here, before the first file is written.
        objective.on_primary(lambda: read_earlier_record(folder, plan))
        warnings = objective.check()
        for warning in warnings:
            log.warning("Warning: %s", warning)
        with (
            objective.holding_the_folder(),
            open_engine(executor, plan.workers, plan.file.slurm, slurm_folder) as engine,
        ):
            _Study(plan, folder, objective, engine, display).run(warnings)
            return objective.on_primary(lambda: write_report(folder))
