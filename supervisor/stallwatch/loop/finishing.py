"""Checks that a job which ends with status 0, or hangs at its exit, has done its work."""

import os
import re
from functools import partial

from stallwatch.checkpoints import other_files, scan
from stallwatch.checkpoints.arguments import mentions_resume, with_resume_arguments
from stallwatch.checkpoints.trainings import describe, training_of
from stallwatch.diagnosis.fatal_errors import is_signal
from stallwatch.loop import python_loops, shells
from stallwatch.loop.attempt_log import AttemptLog
from stallwatch.loop.context import Context
from stallwatch.loop.control_flow import has_gone_past
from stallwatch.loop.incidents import IncidentBuilder
from stallwatch.loop.sources import find_sources
from stallwatch.model.checkpoints import CheckpointChoice
from stallwatch.model.frames import saves
from stallwatch.model.run import Run
from stallwatch.model.snapshot import Snapshot
from stallwatch.system import mounts
from stallwatch.system.calls import BackgroundCall

_READ_SECONDS = 10.0
_REFUSES = r"(?i)\berror\b|already exists|exists already|not empty|\babort|\brefus"
# A checkpoint does not say so, and a resumed job would train on.
_STOPS_EARLY = r"(?i)early[ _-]?stop(?!\w* ?(?:counter|patience|[:=] ?\d))|stop\w* (?:\w+ )?early|training stops"
_LAST_WORDS = 2000
_FINAL = r"(?i)(?<![a-z])final(?![a-z])"


def hidden_crash(context: Context, log: AttemptLog) -> str:
    """Say which script's failure the shell's status 0 hides, if any."""
    if log.driven.failed and any(map(python_loops.drops_status, _python_code(context)[:1])):
        name, failure = log.driven.failed
        return f"{name} raised {failure.type}, though {log.scripts.last_name}, which ran it, exited with status 0"
    code = shells.shell_code(context.job.command, context.sources)
    if not code:
        return ""
    # Another node's last events may still be on their way.
    silence_is_death = not shells.ends_its_scripts(code) and not context.runtime.ranks_alive()
    script = log.scripts.hidden_failure(
        shells.handles_failures(code),
        context.runtime.own.name if silence_is_death else None,
        log.steps_left == 0,
        shells.may_fall_back(code),
    )
    if script is None and silence_is_death and not shells.handles_failures(code):
        script = log.scripts.killed(context.runtime.own.name, shells.reported_killed(log.text))
    if script is None:
        return ""
    how = "exited with an error" if script.how else "was killed"
    if script.failure:
        how = f"{'was killed by' if is_signal(script.failure) else 'raised'} {script.failure.type}"
    return (
        f"{'python -c' if script.name == '-c' else script.name} {how}, though the shell around it exited with status 0"
    )


def torn_result(context: Context) -> str:
    """Say so if a restart has found nothing left to do, and so has not mended the final model."""
    call = BackgroundCall(partial(other_files.torn_final_save, context.run), context.clock)
    path = call.wait(_READ_SECONDS)
    return f"{path} is torn, and the restarted job ended with status 0 without saving it again" if path else ""


def shortfall(run: Run) -> str:
    """Say how far short of its total a restarted job has ended, if it has. Its last steps need not be logged."""
    last = next((each for each in reversed(run.attempts) if each.step), None)
    if run.attempt_count < 2 or last is None or not last.total:
        return ""
    step = max(last.step or 0, 0 if last.resets else run.attempts[-1].resumed_step or 0)
    # The earlier epochs show which step is the last to be logged.
    end = min(last.total, max(each.peak_step for each in run.attempts)) if last.resets else last.total
    if end - step <= max(1, *(each.stride for each in run.attempts)):
        return ""
    idle = "" if last is run.attempts[-1] else ", without a step since its restart"
    return f"the job ended with status 0 at step {step} of {last.total}{' in an epoch' * last.resets}{idle}"


def idle_restart(run: Run, log: AttemptLog) -> str:
    """Say so if a job that was cut off in its training has refused to take that up, as with "already exists"."""
    last = next((each for each in reversed(run.attempts) if each.first_step_at), None)
    protected = run.saves.protected
    if not (last and last.has_unsaved_steps and protected and run.saves.has_hook) or last is log.attempt:
        return ""
    if protected.loaded or log.saved_since_step or log.progress.optimizer_steps:
        return ""
    if not re.search(_REFUSES, log.text):  # the hook does not see every way to read a checkpoint
        return ""
    return "the restarted job ended with status 0, but neither loaded its checkpoint nor made a step"


def doubt_at_exit(context: Context, log: AttemptLog, snapshots: list[Snapshot]) -> str:
    """Say why a job that hangs at its exit cannot be called a success, if it cannot."""
    if any(rank.script_end == "unknown" for snapshot in snapshots for rank in snapshot.ranks):
        return "its script has ended with a status that is not known"
    if shells.may_have_more_to_run(snapshots, context.sources, log.scripts.last_name):
        return "its script has ended, but what follows it in the shell has not run"
    return hidden_crash(context, log)


def _would_repeat_final_save(context: Context, findings: IncidentBuilder) -> bool:
    """Whether the job has saved its final model since its last step, and nothing shows that it would resume."""
    log, choice, written = findings.monitor.log, findings.choice, context.run.saves.written
    if not (choice and written and log.stepped and log.saved_since_step) or log.steps_left:
        return False
    *_, directory, name = written[-1].pattern.split(os.sep)
    is_final = bool(re.search(_FINAL, name)) or directory in ("final", "final_model", "final_checkpoint")
    is_final &= written[-1].occasion != "failure"  # as from a `finally`
    is_torn = any(each.complete is False for each in choice.broken)
    # An upload may hang, or raise and leave threads that keep the script from its exit.
    ends = [
        *log.script_ends.values(),
        *(rank.script_end for each in findings.evidence.snapshots for rank in each.ranks),
    ]
    has_failed = findings.monitor.verdict.open_wait or "error" in ends
    if log.steps_left == 0 and has_failed and not (choice.checkpoint or choice.unread or is_torn):
        return any(each.format == "export" for each in choice.broken)
    return is_final and not is_torn and not context.checkpointing.is_expected_to_load(choice.checkpoint)


def would_repeat_training(context: Context, findings: IncidentBuilder) -> bool:
    """Whether the job has failed after its training, and a restart would train all or a part of that again."""
    log, choice = findings.monitor.log, findings.choice
    if choice and (ended := log.trainings.just_ended):
        return ended.stopped_early or choice.checkpoint is None or (choice.checkpoint.step or 0) < ended.step
    return _would_repeat_final_save(context, findings) or _has_left_its_loop(context, findings)


def _has_left_its_loop(context: Context, findings: IncidentBuilder) -> bool:
    """Whether the job stands after the place where it trained or saved, for good, and cannot resume from there."""
    log, choice, save = findings.monitor.log, findings.choice, findings.monitor.log.trainings.last_save
    if not (choice and save):
        return False
    has_state = log.trainings.save_follows_steps and choice.checkpoint and choice.checkpoint.holds == "both"
    if not (log.trainings.save_follows_training or has_state or (log.stepped and log.saved_since_step)):
        return False
    has_model = choice.checkpoint or choice.unread or any(each.format == "export" for each in choice.broken)
    resumes = context.checkpointing.is_expected_to_load(choice.checkpoint)
    stopped_early = re.search(_STOPS_EARLY, log.text.partition("Traceback (most")[0][-_LAST_WORDS:])
    if not has_model or (resumes and not (stopped_early or _ends_in_an_export(findings))):
        return False
    nodes = (node for node in findings.evidence.snapshots if save.host in ("", node.host))
    threads = (thread for node in nodes for each in node.processes if each.pid == save.pid for thread in each.threads)
    stack = log.trainings.failure_of_saver or next((each.frames for each in threads if each.main), [])
    if resumes and saves(stack):  # a short replay brings the export back
        return False
    stack = stack or log.trainings.last_seen  # it was killed
    # After a failure in its last save, only training again can bring the model back.
    places = (
        [save.frames] if any(each.complete is False for each in choice.broken) else log.trainings.places_in_training
    )
    call = BackgroundCall(lambda: any(has_gone_past(each, stack, context.job.cwd) for each in places), context.clock)
    return bool(call.wait(_READ_SECONDS)) and (resumes or not python_loops.looks_for_results(_python_code(context)))


def _ends_in_an_export(findings: IncidentBuilder) -> bool:
    """Whether the job's last save is of its finished training, and its checkpoint is behind that or lacks state."""
    checkpoint = findings.choice.checkpoint if findings.choice else None
    if checkpoint and checkpoint.holds == "weights":
        return findings.monitor.log.trainings.has_saved_last_step
    steps_end = findings.monitor.log.attempt.timeline[-1:]
    is_older = checkpoint and any(checkpoint.modified < time for time, _ in steps_end)
    return bool(is_older) and findings.would_replay_saved_steps()


def stage_that_would_repeat(context: Context, log: AttemptLog, choice: CheckpointChoice | None) -> str:
    """Name a finished training that a restart would run again, unless the shell code tells its script to resume."""
    saved, command = _saves_by_script(choice) if choice else {}, context.job.command
    script = log.scripts.finished_stage(saved)
    if shells.asks_to_resume(shells.shell_code(command, context.sources), script.name if script else ""):
        return ""
    if script is None:
        return _fold_that_would_repeat(context, log, choice) if choice else ""
    if not (script.stepped or script.optimized) and python_loops.reads_variable(_python_code(context)):
        return ""
    if choice and choice.checkpoint and choice.stage is not None:
        edited = partial(with_resume_arguments, command, (), choice.checkpoint.path)
        stages = [*(stage for stage in choice.earlier_stages if stage < choice.stage), choice.stage]
        if edited(",".join(map(str, stages))) != edited(str(choice.stage)):  # the restart leaves it out
            return ""
    if (failed := log.scripts.failed) is None or failed.name != script.name:
        return script.name
    if script.arguments in saved:
        return describe(training_of(saved[script.arguments]), context.job.cwd)
    return f"{'an earlier' if script.number < failed.number else 'a later'} call of {script.name}"


def _saves_by_script(choice: CheckpointChoice) -> dict[str, str]:
    """Return the latest checkpoint of each script that has got past step 0, by the checksum of its arguments."""
    paths = choice.by_script | ({choice.script: choice.checkpoint.path} if choice.checkpoint else {})
    trained = {each.path for saves in choice.by_training.values() for each in saves if each.step}
    return {script.partition(":")[0]: path for script, path in paths.items() if path in trained}


def _fold_that_would_repeat(context: Context, log: AttemptLog, choice: CheckpointChoice) -> str:
    """Name a finished training inside the failed Python, unless its code or its command may spare it."""
    history, job = context.run.saves, context.job
    if not history.has_hook or mentions_resume(job.command):
        return ""
    has_saves = choice.checkpoint or choice.unread or choice.broken
    if not has_saves and log.trainings.has_new_optimizer:  # its results are only in its output
        may_skip_it = python_loops.looks_for_results(_python_code(context))
        return "" if may_skip_it else f"an earlier training in {log.scripts.last_name}"
    if not history.written:
        return ""
    driven = log.driven.finished_before_latest
    if not (finished := _trainer_without_checkpoint(context, log)):
        if context.checkpointing.may_resume_each_training():
            return ""
        finished = python_loops.finished_on_disk(choice, job.cwd) or _finished_in_one_script(context, log)
        if not (finished := finished or (driven and f"an earlier call of {driven}")):
            return ""
    may_skip = python_loops.looks_for_results if driven else python_loops.may_skip_finished
    return "" if may_skip(_python_code(context, driven)) else finished


def _finished_in_one_script(context: Context, log: AttemptLog) -> str:
    if len({each.script for each in context.run.saves.written} - {""}) != 1:
        return ""
    is_next = log.trainings.has_new_optimizer or python_loops.epochs_begin_again(log.text)
    unnamed = f"an earlier training in {log.scripts.last_name}" if is_next else ""
    return python_loops.finished_in_log(log.text) or unnamed


def _trainer_without_checkpoint(context: Context, log: AttemptLog) -> str:
    """Name an earlier trainer whose directory lacks its last step, is gone, or has been taken over by the latest."""

    def lacks(directory: str, step: int) -> bool:
        saved = scan.latest(scan.scan(directory))
        return saved is None or (saved.step or step) < step

    def find() -> str:
        for trainer in log.trainings.earlier_trainers(log.reading.step or 0):
            ours = mounts.to_ours(trainer.directory, context.run.saves.mounts)
            if trainer.directory == log.trainings.directory or (ours and lacks(ours, trainer.step)):
                return f"the earlier trainer of {os.path.relpath(trainer.directory, context.job.cwd)}"
        return ""

    return (log.trainings.directory and BackgroundCall(find, context.clock).wait(_READ_SECONDS)) or ""


def _python_code(context: Context, *scripts: str) -> list[str]:
    job = context.job
    read = BackgroundCall(partial(find_sources, [*job.command, *scripts], job.cwd, job.environment), context.clock)
    return [each.text for each in read.wait(_READ_SECONDS) or [] if each.kind == "python"]
