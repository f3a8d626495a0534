"""The loop: launch, watch, diagnose, plan, again."""

from __future__ import annotations

import copy
import functools

from colabguard import diagnosis, planning
from colabguard.dashboard import View, status
from colabguard.launch import Launcher
from colabguard.records.errors import GuardError, NoRetry
from colabguard.records.plan import Decision, Plan, Retry
from colabguard.records.run import Evidence, Job, RunRecord
from colabguard.watch import findings, watch


def supervise(launcher: Launcher, run: RunRecord, first: Plan, view: View) -> None:
    """Make attempts until one succeeds or no change can help."""
    job = run.begin(first.remedies, first.facts)
    while True:
        try:
            evidence = _launch_and_watch(launcher, job, view)
        except NoRetry as reason:  # it turned back from the last point that it could have gone on from
            if len(run.attempts) == 1:
                raise GuardError(f"Nothing was run, because {reason}.") from None
            launcher.files.put_back()
            run.attempts.pop()
            view.announce("That retry cannot be made after all.")
            return run.note(*_decide(run, str(reason)).notes)
        _examine(run, evidence)
        decision = _decide(run, None)
        if isinstance(decision, Retry) and (obstacle := launcher.obstacle(run)):  # looking takes time
            decision = _decide(run, obstacle)
        run.note(*decision.notes)
        if not isinstance(decision, Retry):
            return None
        view.announce(status.retrying(job.attempt, decision))
        job = run.begin(decision.remedies, job.attempt.facts)
        run.amend(memory=planning.memory(run.attempts, run.options))


def _cure(run: RunRecord, evidence: Evidence) -> None:
    """Go on in the process that waits, if that is the plan. Else its error ends the attempt, like any other."""
    trial = copy.copy(run)  # so that no view shows a failure that is not yet one
    trial.attempts = list(run.attempts)
    _examine(trial, evidence)
    decision = _decide(trial, None)
    if isinstance(decision, Retry) and decision.in_place:
        failed = trial.attempts[-1]
        run.amend(evidence=evidence, diagnosis=failed.diagnosis, memory=failed.memory, decision=decision)
        run.note(*decision.notes)
        run.go_on(decision.remedies)
        run.amend(memory=planning.memory(run.attempts, run.options))


def _examine(run: RunRecord, evidence: Evidence) -> None:
    run.amend(evidence=findings.gather(evidence, run))
    run.amend(diagnosis=None if evidence.succeeded else diagnosis.explain(evidence, run))
    run.amend(memory=planning.memory(run.attempts, run.options))


def _decide(run: RunRecord, obstacle: str | None) -> Decision:
    run.amend(obstacle=obstacle)
    run.amend(decision=(decision := planning.plan(run.attempts, run.options)))
    return decision


def _launch_and_watch(launcher: Launcher, job: Job, view: View) -> Evidence:
    may_start_over = functools.cache(launcher.files.is_harmless)

    def is_undersized() -> bool:
        return planning.is_undersized(job.run.attempts, job.run.options) and may_start_over()

    evidence = None
    while evidence is None:  # a launch turns back from a checkpoint or an input that it cannot use
        with launcher.launch(job) as subject:
            chores = [view.refresh, launcher.files.make_room]
            evidence = watch(subject, job, chores, is_undersized, functools.partial(_cure, job.run))
    return evidence
