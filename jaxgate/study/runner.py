"""Runs a study: checks every arm, tunes each on validation data, and then runs paired seeds in rounds."""

import logging
import tempfile
import traceback
from collections import defaultdict
from contextlib import ExitStack, closing
from dataclasses import replace

from jaxgate._io.storage import Location, as_path, digest, write_file
from jaxgate._types import Json
from jaxgate.config.files import ConfigSource
from jaxgate.config.tables import Overrides
from jaxgate.errors import RunError, TrialError
from jaxgate.report import StudyResults, analyse_record, write_report
from jaxgate.report.record import ArmRecord, Setup, TrialResult, arms_in
from jaxgate.report.verdicts import Judged, are_shares, judge, rival_name
from jaxgate.report.wording import exploratory_notice
from jaxgate.study.engines import Engine, open_engine
from jaxgate.study.jobs import Ending, Job, out_of_time
from jaxgate.study.logbook import Logbook, Past, read_past
from jaxgate.study.objective import Batch, Objective, in_blocks, objective_of
from jaxgate.study.plan import Plan, load_study
from jaxgate.study.progress import StudyProgress
from jaxgate.study.tuning import Tuned, tune

log = logging.getLogger(__name__)

_FAILURE_FILE = "failure.txt"


def run_study(
    study: ConfigSource | Plan,
    out: Location | None,
    overrides: Overrides = (),
    *,
    accept_code_change: bool = False,
    progress: bool | None = None,
) -> StudyResults:
    """Runs a study to its verdicts and writes its report. It resumes whatever is already in the folder.

    Args:
      study: a TOML or JSON file, a bundled name, a mapping, or a plan from `load_study`.
      out: the study's folder. With None, nothing is kept or drawn, so a simulation can run thousands.
      overrides: `["seeds=10"]` as on the command line, or `{"seeds": 10}`.
      accept_code_change: go on although your code, a watched file, a library or the kind of device has
        changed since the study was started. The change is recorded, and the report warns of it.
      progress: whether to show the trials done, the time left, and each comparison so far. By default, it is
        shown if there is a folder.

    Returns:
      The content of results.json, which has "comparisons", "arms", "warnings", "exploratory" and more.

    Raises:
      InputError: for a bad study, or a folder that holds other results. No file has then been changed.
      RunError: if the objective fails on a test seed or at every point, or the machine fails. The same call
        resumes.

    >>> import random
    >>> def objective(trial):
    ...     quality = trial.settings["quality"]
    ...     return random.Random(trial.seed + quality).gauss(quality, 0.01)
    >>> arms = {"old": {"quality": 0.8}, "new": {"quality": 0.9}}
    >>> run_study({"objective": objective, "arms": arms}, None)["comparisons"][0]["verdict"]
    'better'
    """
    plan = study if isinstance(study, Plan) else load_study(study, overrides)
    results = run_plan(plan, out, accept_code_change, out is not None if progress is None else progress)
    if results["exploratory"]:
        log.warning("%s", exploratory_notice(results))
    for warning in results["warnings"] if out is not None else ():
        log.warning("Warning: %s", warning)
    return results


def run_plan(plan: Plan, out: Location | None, accept_code_change: bool, show_progress: bool) -> StudyResults:
    """`run_study`, for a caller that shows the results' warnings itself."""
    with ExitStack() as stack:
        keeps, kind = out is not None, objective_of(plan)
        folder = as_path(stack.enter_context(tempfile.TemporaryDirectory()) if out is None else out)

        def past() -> Past:
            return Past(*kind.on_primary(lambda: read_past(folder, plan.kind.name))) if keeps else Past()

        # Everything that can be refused is checked here, before the first file is written.
        plan = replace(plan, first_protocol=past().first_protocol)
        progress = stack.enter_context(StudyProgress(plan, shown=show_progress))
        objective = kind(plan, folder, keeps, accept_code_change, progress)
        warnings = objective.check()
        executor, workers, alone_here = objective.place()
        engine = stack.enter_context(
            open_engine(executor, workers, plan.file.slurm, folder / "slurm", alone_here)
        )
        if keeps:
            for warning in warnings:
                log.warning("Warning: %s", warning)
            stack.enter_context(objective.holding_the_folder())

        logbook = Logbook(
            past(),
            plan.protocol,
            before_scores=True,
            name=plan.name,
            description=plan.file.description,
            scored_by=plan.kind.name,
            command=plan.command,
            config=plan.document,
            warnings=warnings,
            target_accuracy=plan.file.target_accuracy,
            tuning_seeds=list(plan.tuning_seeds),
        )
        study = _Study(objective, engine, logbook)
        try:
            study.run()
        except TrialError as error:
            raise study.explained(error) from error.__cause__
        return (
            objective.on_primary(lambda: write_report(folder))
            if keeps
            else analyse_record(folder, logbook.record)
        )


def _limited(job: Job) -> str:
    return digest([job.key, job.timeout])


class _Study:
    """A study under way. Started again, it takes the same steps, and finds their stored results."""

    def __init__(self, objective: Objective, engine: Engine, logbook: Logbook) -> None:
        self._objective, self._engine, self._logbook = objective, engine, logbook
        self._plan, self._progress = objective.plan, objective.progress
        self._results: dict[str, dict[int, TrialResult]] = defaultdict(dict)  # by run and seed
        # A trial that raised is tried again by the next command. One that hung would only hang again.
        self._timeouts = logbook.record["timeouts"]
        if objective.accept_code_change:
            self._timeouts.clear()
        self._last_trace = ""

    def run(self) -> None:
        plan, record = self._plan, self._logbook.record
        self._store()
        self._progress.begin("tuning", later=len(plan.arms) * len(plan.final_seeds))
        try:
            tuned, warnings = tune(plan, self._score, self._objective.allows)
        except TrialError as error:  # a whole arm has failed, so the next command tries again
            self._timeouts.clear()
            self._store()
            error.add_note(self._last_trace)
            raise
        recorded: dict[str, ArmRecord] = {}
        arms = plan.arms
        for number, look in enumerate(plan.rule.looks, 1):
            stage = f"round {number} of {len(plan.rule.looks)}" if len(plan.rule.looks) > 1 else "test seeds"
            self._progress.begin(stage, later=len(arms) * (len(plan.final_seeds) - look))
            batches = [Batch(arm, tuned[arm.name].chosen, plan.final_seeds[:look], "test") for arm in arms]
            for batch, scores in zip(batches, self._score(batches, may_fail=False), strict=True):
                recorded[batch.arm.name] = self._arm_record(batch, tuned[batch.arm.name], scores)
            self._logbook.note_arms(list(recorded.values()))
            judged = self._judge(tuned)
            self._logbook.log_look(judged)
            self._store()
            unsettled = {
                name for each in judged if not each.finished for names in arms_in(each.pair) for name in names
            }
            arms = [arm for arm in arms if arm.name in unsettled]
            self._progress.looked(
                judged, are_shares(record), later=len(arms) * (len(plan.final_seeds) - look)
            )
            if not arms:
                break
        record["warnings"] += warnings + self._failure_warnings()
        record["complete"] = True
        self._store(final=True)

    def _judge(self, tuned: dict[str, Tuned]) -> list[Judged]:
        """Judges the scores so far. A rival runs only when a verdict hangs on it."""
        rivals = {
            rival_name(arm.name, index): (arm, rival)
            for arm in self._plan.arms
            for index, rival in enumerate(tuned[arm.name].rivals)
        }
        while True:
            judged = judge(self._logbook.record)
            wanted = dict(sorted(wait for each in judged for wait in each.outcome.waits_for))
            if not wanted:
                return judged
            batches = [
                Batch(rivals[name][0], rivals[name][1]["values"], self._plan.final_seeds[:seeds], "test")
                for name, seeds in wanted.items()
            ]
            for name, results in zip(wanted, self._score(batches), strict=True):
                rivals[name][1]["scores"] = [
                    result["metrics"].get(self._plan.file.metric) for result in results
                ]

    def _score(self, batches: list[Batch], may_fail: bool = True) -> list[list[TrialResult]]:
        """The result of each trial. Those that have none are run, in blocks by seed."""
        wanted = self._unknown(batches)
        own_jobs = {batch.run: self._objective.jobs(batch) for batch in wanted}
        first_seeds = {
            (run, seeds[0]): (seeds, job) for run, jobs in own_jobs.items() for seeds, job in jobs.items()
        }
        jobs: dict[Job, tuple[str, tuple[int, ...]]] = {}
        for batch, seed in in_blocks(wanted):
            if (batch.run, seed) in first_seeds:
                seeds, job = first_seeds[batch.run, seed]
                job.may_fail, job.block = may_fail, batch.seeds.index(seed) * self._objective.may_drift
                if job.timeout and _limited(job) in self._timeouts:
                    self._fail(batch.run, seeds, out_of_time(job.timeout))
                else:
                    jobs[job] = batch.run, seeds

        self._progress.plan(sum(len(batch.seeds) for batch in wanted), sum(job.trials for job in jobs))
        returned: dict[str, dict[int, Json]] = defaultdict(dict)
        with closing(self._engine.run(list(jobs))) as endings:
            for job, ending in endings:
                run, seeds = jobs[job]
                returned[run] |= dict.fromkeys(seeds, ending.value)
                if ending.how != "finished":
                    self._fail(run, seeds, ending)
                if ending.how == "timeout":
                    self._timeouts.append(_limited(job))
                    self._store()
                self._progress.finish(job.trials)

        ended = self._unknown(wanted)
        read = self._objective.on_primary(
            lambda: [self._objective.results(each, returned[each.run]) for each in ended]
        )
        for batch, results in zip(ended, read, strict=True):
            self._results[batch.run] |= zip(batch.seeds, results, strict=True)
        return [[self._results[batch.run][seed] for seed in batch.seeds] for batch in batches]

    def _fail(self, run: str, seeds: tuple[int, ...], ending: Ending) -> None:
        error = ending.message.replace(f"{self._objective.folder}/", "")  # a report may be published
        self._results[run] |= {seed: TrialResult(seed=seed, metrics={}, error=error) for seed in seeds}
        self._last_trace = ending.trace

    def _unknown(self, batches: list[Batch]) -> list[Batch]:
        """The batches, with only those seeds whose results have not been read."""
        left = (
            (batch, tuple(seed for seed in batch.seeds if seed not in self._results[batch.run]))
            for batch in batches
        )
        return [replace(batch, seeds=seeds) for batch, seeds in left if seeds]

    def _arm_record(self, batch: Batch, tuned: Tuned, scores: list[TrialResult]) -> ArmRecord:
        arm = batch.arm
        return ArmRecord(
            name=arm.name,
            role=arm.role,
            against=arm.against,
            run=batch.run,
            trials=tuned.trials,
            chosen=tuned.chosen,
            rivals=tuned.rivals,
            seeds_run=len(scores),
            scores=scores,
            setup=self._objective.on_primary(lambda: self._setup(batch, tuned)),
        )

    def _setup(self, batch: Batch, tuned: Tuned) -> Setup:
        setup = self._objective.setup(batch)
        tuning = [Batch(batch.arm, trial["values"], (), "validation") for trial in tuned.trials]
        changes = [
            change for each in tuning if self._objective.keeps for change in self._objective.changes(each)
        ]
        return setup | {"warnings": [*setup["warnings"], *(f"in tuning, {each}" for each in changes[:1])]}

    def _failure_warnings(self) -> list[str]:
        errors = [
            result["error"]
            for results in self._results.values()
            for result in results.values()
            if "error" in result
        ]
        return (
            [f"{len(errors)} of the trials gave no result, and count as failed. In the first, {errors[0]}."]
            if errors
            else []
        )

    def _store(self, final: bool = False) -> None:
        if self._objective.keeps:
            self._objective.on_primary(lambda: self._logbook.store(self._objective.folder, final))
            if final:
                self._objective.on_primary(
                    lambda: (self._objective.folder / _FAILURE_FILE).unlink(missing_ok=True)
                )

    def explained(self, error: TrialError) -> RunError:
        """The error that stops the study, with what to do about it."""
        if not self._objective.keeps:
            return RunError(str(error))
        file = self._objective.folder / _FAILURE_FILE
        write_file(file, "".join(traceback.format_exception(error)))
        return RunError(
            f"{error}. The traceback is in {file}. Finished trials are kept: mend the cause, and repeat the "
            "command. If the mend edits your code, add --accept-code-change (in Python, "
            "accept_code_change=True), or choose another --out if it could change their scores"
        )
