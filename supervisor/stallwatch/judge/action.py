"""Decides what follows a failure: the failure, the run's history and the policy in, an action and its reason out."""

import re
from collections.abc import Mapping, Sequence
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from stallwatch.model.diagnosis import Diagnosis, Remedy
from stallwatch.model.policy import DEFAULT_RULES, Policy, Restart, Rule
from stallwatch.model.run import Action, Incident, Run
from stallwatch.system.durations import format_duration

DAY = 24 * 3600.0
LONGEST_BACKOFF = 300.0
OUTAGE = 1800.0  # for so long, a failure from outside is tried again
REBUILD = "a fresh build of the extension"
PRIVATE_CACHE = "a private extension cache"
MAX_EVICTIONS = 50  # in a day, unless restart.max is more
_FEW_STEPS = 10
_NOTHING_TO_DO = r"(?i)early.?stop|stopp\w+ early|already (?:finished|complete|done|trained|converged)"
_LONGEST_OUTAGE_BACKOFF = 120.0


class FailureFacts(Struct):
    """All that a decision needs to know of one failure."""

    kind: Literal["stall", "crash", "warning"]
    diagnosis: Diagnosis
    time: float
    phase: str = "startup"
    position: int | None = None
    position_is_relative: bool = False  # counted from this attempt's start, not from the start of training
    position_is_in_steps: bool = True  # otherwise it only serves to compare failures
    stepped: bool = False
    ran_unseen: bool = False  # it was active for long, or saved, with no readable progress
    work_done: bool = False  # the training had ended well
    stages: tuple[str, str] | None = None  # the script that had trained, and the later one that failed
    has_trained_since: bool = False  # the shell has finished another training after the one that failed
    finished_stage: str = ""  # an earlier training that a restart would run again
    doubt: str = ""  # why a hang at the exit is no success
    exit_status: int | None = None
    log: str = ""
    resumed: bool = False
    missed_other_file: bool = False  # it read its checkpoint, and then failed for want of a file in another folder
    checkpoint_step: int | None = None
    checkpoint_time: float | None = None
    has_earlier_checkpoint: bool = False
    replay_seconds: float = 0.0
    can_restart: bool = True
    resumed_from_rescue: bool = False  # which the job's code may never have met: it is in the middle of an epoch, say
    open_wait: bool = False  # it was stopped in a wait that might yet have ended


class Decision(Struct, frozen=True):
    """What is to be done about one incident, and why."""

    action: Action
    grounds: str
    repeats: int = 1
    deterministic: bool = False
    rule: int | None = None
    remedy: Remedy | None = None
    rollback: bool = False
    command: Rule | None = None  # to be run after the stop
    delay: float = 0.0
    counted: bool = True  # towards restart.max
    requeue: tuple[str, ...] | None = None  # the scheduler can queue the job again, without these hosts
    remark: str = ""  # on the scheduler's part; it ends the reason
    after_training: bool = False  # the job had finished its training
    after_stage: bool = False  # it had finished a fold or a stage, which a start would train again

    @property
    def reason(self) -> str:
        remedy = f", with {self.remedy.name}" if self.remedy else ""
        delay = f", after {format_duration(self.delay)}" if self.delay else ""
        return self.grounds + (remedy + delay if self.action == "restart" else "") + self.remark


def decide(failure: FailureFacts, run: Run, policy: Policy) -> Decision:
    run = replace(run, incidents=[each for each in run.incidents if each.number > run.forgiven_incidents])
    if failure.resumed and len(run.attempts) > 1 and (rescue := run.attempts[-2].rescue) and rescue.saved:
        failure = replace(failure, resumed_from_rescue=True)
    streak = _streak(failure, run)
    index, rule = _first_match(failure, run, policy, len(streak) + 1)
    decision = _without_restart(failure, rule, index) or _restart(failure, run, policy, streak, rule, index)
    if decision.action == "restart" and failure.diagnosis.outside:
        decision = _outlast(failure, run, policy, streak, decision)
    elif decision.action in ("restart", "requeue"):
        changes = decision.remedy or (decision.rollback and _failed_to_load(failure))
        may_stop_early = decision.action == "restart" and index is None and not changes
        decision = _limit_reached(failure, run, policy, streak, decision.remedy, may_stop_early) or decision
    if failure.open_wait and decision.action == "stop" and index is None:
        advice = "; if that wait was healthy, raise stall.outside, or wrap it in stallwatch.pause()"
        decision = replace(decision, grounds=decision.grounds + advice)
    return replace(decision, repeats=len(streak) + 1, rule=index, after_training=failure.work_done)


def decide_after_eviction(failure: FailureFacts, run: Run, policy: Policy) -> Decision:
    """Decide for a job that has lost a node to its platform. That is no failure, so it has a budget of its own."""
    index, rule = _first_match(failure, run, policy, 1)
    if rule and index is not None and rule.do == "stop":
        return Decision("stop", f"rule {index + 1} says so", rule=index)
    used = sum(each.cause == "preempted" and failure.time - each.time < DAY for each in run.incidents)
    if used >= (limit := max(MAX_EVICTIONS, policy.restart.max)):
        return Decision("stop", f"it has been evicted {used + 1} times in 24 hours")
    return Decision(
        "restart", f"eviction {used + 1} of at most {limit} in 24 hours; restart.max does not count it", counted=False
    )


def rule_remedy(index: int, variables: Mapping[str, str]) -> Remedy:
    return Remedy(f"{', '.join(variables)} from rule {index + 1}", dict(variables))


def _without_restart(failure: FailureFacts, rule: Rule | None, index: int | None) -> Decision | None:
    """Decide, if the rule or the kind of failure calls for something other than a restart."""
    if index is None and failure.diagnosis.cause == "ended-early":
        if not (failure.stepped or re.search(_NOTHING_TO_DO, failure.log)):
            return Decision("stop", "it ended short of its total without training, so it has not succeeded")
        return Decision("notify", "it may have meant to stop early, so it keeps its status")
    if index is None and failure.kind == "warning":
        running = failure.exit_status is None
        return Decision("notify", "the job is left running" if running else "it has ended, and keeps its status")
    if index is None and failure.diagnosis.cause == "exit-hang":
        if failure.doubt:
            return Decision("stop", f"{failure.doubt}, so it is ended and does not count as succeeded")
        return Decision("finish", "its work is done, so it is ended and counts as succeeded")
    if index is None and failure.work_done and failure.stages:
        trained, failed = failure.stages
        failed = "its next call" if failed == trained else "python -c" if failed == "-c" else failed
        grounds = f"{trained} had finished its training before {failed} failed, and a restart might train it again"
        return Decision("stop", grounds)
    if index is None and failure.work_done and failure.has_trained_since:
        return Decision("stop", "the shell went on to finish a later training, which a restart might run again")
    if index is None and failure.work_done:
        return Decision("stop", "its training was done before it failed, so it is not run again")
    if rule and rule.do in ("notify", "stop", "requeue"):
        if index is not None:
            return Decision(rule.do, f"rule {index + 1} says so")
        again = rule.when.repeats > 1
        grounds = f"a restart does not cure a failure of this kind ({failure.diagnosis.cause})"
        return Decision(rule.do, grounds + (" that has come back" if again else ""), deterministic=again)
    if index is None and failure.finished_stage:
        return Decision(
            "stop",
            f"a restart might also run {failure.finished_stage} again, though that has finished; give each "
            "one a stallwatch of its own, or if each resumes without --resume-args, add the rule {do: restart}",
            after_stage=True,
        )
    return None if failure.can_restart else Decision("stop", "no command was given to restart it with")


def _restart(
    failure: FailureFacts, run: Run, policy: Policy, streak: Sequence[Incident], rule: Rule | None, index: int | None
) -> Decision:
    """Plan a restart, with a remedy or a rollback if one applies, unless it is sure to be useless."""
    own = [rule_remedy(index, rule.env)] if rule and rule.env and index is not None else []
    remedy = next((each for each in [*own, *_remedies(failure, streak)] if each.name not in run.remedies), None)
    failed_to_load, action = _failed_to_load(failure), rule.do if rule else "restart"
    rollback = failure.has_earlier_checkpoint and (failed_to_load or action == "rollback")
    if index is None and not (remedy or rollback) and _is_incurable(failure, run):
        why = "and has never trained" if failure.diagnosis.cause == "unknown" else "for a reason that no restart cures"
        return Decision("stop", f"it failed before its first step, {why}")
    grounds = f"restart {restarts_in_a_day(run, failure.time) + 1} of at most {policy.restart.max} in 24 hours"
    if index is not None:
        grounds += f", as rule {index + 1} says"
    if rollback:
        grounds += ", going back one checkpoint" + (" since the newest did not load" if failed_to_load else "")
    delay = _backoff(policy.restart.backoff, len(streak) if failure.kind == "crash" else len(streak) - 1)
    command = rule if action == "run" else None
    return Decision("restart", grounds, remedy=remedy, rollback=rollback, command=command, delay=delay)


def _outlast(
    failure: FailureFacts, run: Run, policy: Policy, streak: Sequence[Incident], restart: Decision
) -> Decision:
    """Keep trying through an outage, which counts as one restart. A limit that was lowered still bounds the tries."""
    limits, tries = policy.restart, len(streak)
    if not streak:
        return _limit_reached(failure, run, policy, streak, restart.remedy, False) or restart
    lasted = failure.time - streak[0].time
    if lasted >= OUTAGE and tries + 1 >= limits.same_step:
        return Decision("stop", f"the outage has lasted {format_duration(lasted)}, through {tries} restarts")
    if tries >= limits.max < Restart().max:
        return Decision("stop", f"the outage has lasted through {tries} restarts (restart.max is {limits.max})")
    delay = min(_backoff(limits.backoff or 0.5, tries), max(_LONGEST_OUTAGE_BACKOFF, limits.backoff))
    grounds = f"the outage has lasted {format_duration(lasted)} of at most {format_duration(OUTAGE)}; try {tries + 1}"
    return replace(restart, grounds=grounds, delay=delay, counted=False)


def restarts_in_a_day(run: Run, now: float) -> int:
    return sum(now - when < DAY for when in run.restarts)


def _backoff(first: float, doublings: int) -> float:
    return 0.0 if doublings < 0 else min(first * 2.0 ** min(doublings, 32), max(LONGEST_BACKOFF, first))


def _streak(failure: FailureFacts, run: Run) -> Sequence[Incident]:
    """Return the failures in a row before this one that it has not got past. Replayed steps are not new progress."""
    earlier = [each for each in run.incidents if each.kind != "request" and each.action != "notify"]
    earlier = [each for each in earlier if each.cause != "preempted" and each.outside == failure.diagnosis.outside]
    streak = earlier[-earlier[-1].repeats :] if earlier else []
    if streak and streak[-1].outside and failure.stepped and failure.time - streak[-1].time > OUTAGE:
        return []  # it has trained since, so this is another outage
    return [] if not streak or _saved_more(failure, streak) or _came_further(failure, streak) else streak


def _saved_more(failure: FailureFacts, streak: Sequence[Incident]) -> bool:
    step, furthest = failure.checkpoint_step, max(each.checkpoint_step or 0 for each in streak)
    if (step or 0) > furthest:
        return True
    if (failure.checkpoint_time or 0) <= max(each.checkpoint_time or 0 for each in streak) or step == furthest:
        return False
    # A newer checkpoint with no number, or a lower one: last.pt, or a second stage that counts from 0 again.
    if failure.position is None or failure.position_is_relative:
        return step is None or failure.resumed
    return failure.resumed and not any(_is_near(failure.position, each.position or 0) for each in streak)


def _came_further(failure: FailureFacts, streak: Sequence[Incident]) -> bool:
    position, furthest = failure.position, max(each.position or 0 for each in streak)
    # With no checkpoint in sight the job may still resume by itself, and then only the same count shows a repeat.
    if position is None:
        return failure.ran_unseen and not failure.resumed
    if failure.position_is_relative:
        return not failure.resumed and not _is_near(position, furthest)
    known_place = failure.diagnosis.recurs and _same_stacks(failure, streak) and _is_near(position, furthest)
    return position > furthest and not known_place


def _is_near(position: int, other: int) -> bool:
    """Whether two readings may be of one step: a bar and the hook both skip steps that come fast."""
    return abs(position - other) <= other // 50


def _same_stacks(failure: FailureFacts, streak: Sequence[Incident]) -> bool:
    mark = failure.diagnosis.fingerprint
    return bool(streak and mark and mark == streak[-1].fingerprint)


def _same_culprits(diagnosis: Diagnosis, before: Incident) -> bool:
    """Whether the same lines are blamed, which a fingerprint leaves out. A busy loop is seen at any of its lines."""
    now, then = (
        {(each.file, each.function, diagnosis.cause == "busy-loop" or each.line) for each in culprits}
        for culprits in (diagnosis.culprits, before.culprits)
    )
    return now >= then and bool(now) == bool(then)  # an incident keeps only the first few


def _may_be_chance(failure: FailureFacts, before: Incident) -> bool:
    """Whether two hangs with equal stacks may be unrelated: any bad link stops the ranks in the same collective."""
    if not failure.diagnosis.transient or failure.position is None or before.position is None:
        return False
    replayed = before.position - (0 if failure.position_is_relative else before.checkpoint_step or 0)
    return before.position - failure.position > max(_FEW_STEPS, replayed // 10)


def _first_match(failure: FailureFacts, run: Run, policy: Policy, stuck: int) -> tuple[int | None, Rule | None]:
    """Return the first rule that matches, with its index in the policy, or None for a default rule."""
    cause = failure.diagnosis.cause
    in_a_row = 1
    warning = failure.kind == "warning"
    for incident in reversed(
        [each for each in run.incidents if each.kind != "request" and (warning or each.kind != "warning")]
    ):
        if incident.cause != cause:
            break
        in_a_row += 1
    for index, rule in enumerate([*policy.rules, *DEFAULT_RULES]):
        when, is_default = rule.when, index >= len(policy.rules)
        # The defaults give up only on a job that gets nowhere: a month-long one may meet the same fault twice.
        repeats = min(in_a_row, stuck) if is_default else in_a_row
        # A rule for any failure at all is not meant for a job that still advances, or that has finished.
        must_name = warning or cause == "exit-hang" or (failure.work_done and not (when.exit_status or when.log))
        if (
            (cause in when.cause if when.cause else not must_name)
            and not (warning and cause == "unknown")
            and not (is_default and failure.diagnosis.outside)
            and (not when.exit_status or failure.exit_status in when.exit_status)
            and (not when.phase or failure.phase in when.phase)
            and (when.log is None or re.search(when.log, failure.log, re.MULTILINE))
            and repeats >= when.repeats
        ):
            return None if is_default else index, rule
    return None, None


def _remedies(failure: FailureFacts, streak: Sequence[Incident]) -> list[Remedy]:
    diagnosis = failure.diagnosis
    remedies = list(diagnosis.remedies)
    if diagnosis.cause == "extension-build" and diagnosis.failed_builds:
        remedies.append(Remedy(REBUILD))
    if diagnosis.cause == "extension-build" or (diagnosis.cause == "stale-lock" and streak):
        remedies.append(Remedy(PRIVATE_CACHE))
    return remedies


def _failed_to_load(failure: FailureFacts) -> bool:
    """Whether the checkpoint is to blame for the crash. Running out of memory while loading it does not count."""
    cause = failure.diagnosis.cause
    is_suspect = failure.diagnosis.loading_checkpoint or failure.resumed_from_rescue
    blamed = cause == "torn-checkpoint" or (is_suspect and cause in ("user-error", "unknown"))
    return failure.kind == "crash" and failure.resumed and not (failure.stepped or failure.missed_other_file) and blamed


def _is_incurable(failure: FailureFacts, run: Run) -> bool:
    diagnosis = failure.diagnosis
    if failure.kind != "crash" or failure.stepped or failure.ran_unseen or diagnosis.transient:
        return False
    if run.incidents and run.incidents[-1].left_in_place:  # cleanup removes such a file once a start stops at it
        return False
    if diagnosis.cause == "unknown":  # unless it was killed, or the same command has trained before
        # An exception that we do not know may be a passing fault, so it has to come twice.
        seen_before = diagnosis.fingerprint in (None, *(each.fingerprint for each in run.incidents))
        trained = any(each.first_step_at for each in run.attempts)
        return seen_before and (failure.exit_status or 128) < 128 and not trained
    return diagnosis.cause in ("user-error", "extension-build")


def _limit_reached(
    failure: FailureFacts,
    run: Run,
    policy: Policy,
    streak: Sequence[Incident],
    remedy: Remedy | None,
    may_stop_early: bool,
) -> Decision | None:
    """Decide to stop if a limit is reached. Without `may_stop_early`, only the policy's own counts apply."""
    limits, diagnosis, repeats = policy.restart, failure.diagnosis, len(streak) + 1
    furthest = max(each or 0 for each in [failure.position, *(each.position for each in streak)])
    where = f"at or before step {furthest}" if furthest else "before its first step"
    if furthest and not failure.position_is_in_steps:
        where = "without getting further"
    if not furthest and failure.ran_unseen:
        where = "with no new checkpoint"
    if repeats >= limits.same_step and not (remedy and limits.same_step > 1):
        grounds = f"it has failed {repeats} times in a row {where} (restart.same_step)"
        return Decision("stop", grounds, deterministic=repeats > 1 and not diagnosis.outside)
    same_stacks = _same_stacks(failure, streak) and not _may_be_chance(failure, streak[-1])
    same_stacks = same_stacks and _same_culprits(diagnosis, streak[-1])
    if may_stop_early and failure.kind == "stall" and same_stacks and repeats >= limits.same_step - 1:
        alike = "in the same function" if diagnosis.cause == "busy-loop" else "with the same stacks"
        grounds = f"it has stalled {repeats} times in a row {where}, {alike}, and no remedy is left"
        return Decision("stop", grounds, deterministic=True)
    if may_stop_early and diagnosis.recurs and repeats > 1 and failure.replay_seconds > limits.replay:
        replay = format_duration(failure.replay_seconds)
        grounds = (
            f"it has come back as the evidence foretold, and getting there again would take {replay} (restart.replay)"
        )
        return Decision("stop", grounds, deterministic=True)
    if (used := restarts_in_a_day(run, failure.time)) >= limits.max:
        often = "once" if used == 1 else f"{used} times"
        return Decision("stop", f"it has been restarted {often} in 24 hours (restart.max is {limits.max})")
    return None
