"""Follows the scripts that a job's shell runs, since the shell's own exit status can hide how they ended."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from stallwatch.model.events import Event
from stallwatch.model.snapshot import RaisedException, ScriptEnd

_MAX_SCRIPTS = 4096
_STEPS_THAT_OUTLIVE = 3
_TRIAL_SECONDS, _TRIAL_SHARE = 600.0, 0.05  # a trial run is short, in itself and beside the training that follows


@dataclass(eq=False)
class Script:
    """A Python process that no other Python has started."""

    name: str
    arguments: str  # a checksum
    host: str
    began: float
    seconds: float = math.inf  # that it ran; by its own clock, since its events may be read late and together
    how: ScriptEnd | None = None  # None: it runs, or was killed
    failure: RaisedException | None = None
    stepped: bool = False  # a step counter moved while it ran
    logged_loss: bool = False  # and there was a loss beside it
    optimized: bool = False  # an optimizer stepped while it ran
    worked_at: int = 0  # the number of the attempt's event at which it last saved or optimized
    number: int = 0  # that of its hello
    last_number: float = math.inf  # that of its goodbye
    steps_after: int = 0  # the job's steps from its end to the start of the next script
    outlived: "Script | None" = None  # the last to end well while this one ran

    @property
    def is_bystander(self) -> bool:
        """Whether the steps ended with another script, which ended well while this one ran on."""
        return self.outlived is not None and self.outlived.steps_after < _STEPS_THAT_OUTLIVE


class Scripts:
    """One attempt's scripts, in the order in which they began."""

    def __init__(self) -> None:
        self._all: list[Script] = []
        self._open: dict[tuple[str, int], Script] = {}
        self._just_ended: list[Script] = []
        self._events = 0
        self._now = 0.0

    @property
    def last_name(self) -> str:
        return self._all[-1].name if self._all else ""

    def add(self, events: Sequence[Event], steps: int, has_loss: bool, now: float, starter: int = 0) -> None:
        """Take in one update: its events, how often the step moved, and whether its output names a loss.

        `starter` is the pid of a script that is known to have begun before all that output.
        """
        self._now = now
        for script in () if any(event.script for event in events) else self._just_ended:
            script.steps_after += steps
        present, ended, follows_another = list(self._open.values()), False, False
        savers: list[Script] = []
        for event in events:
            key = (event.host, event.pid)
            self._events += 1
            if event.event in ("saved", "optimizer") and key in self._open:
                self._open[key].worked_at = self._events
            if event.event == "hello" and event.script:
                # An exec keeps the pid.
                script = self._open.get(key) or Script(event.name, event.script, event.host, now, number=self._events)
                if key not in self._open:
                    self._all, self._open[key] = [*self._all[-_MAX_SCRIPTS:], script], script
                    # Output lags, so these steps may be those of a training that has just ended.
                    are_its_own = event.pid == starter and steps >= _STEPS_THAT_OUTLIVE
                    present += [script] if are_its_own or not any(each.stepped for each in self._just_ended) else []
                follows_another, self._just_ended = follows_another or ended, []
            elif event.event == "saved":
                savers = savers or list(self._open.values())
            elif event.event == "goodbye" and key in self._open:
                script, ended = self._open.pop(key), True
                script.how, script.failure, script.optimized = (
                    event.how,
                    event.failure,
                    script.optimized or bool(event.step),
                )
                script.seconds, script.last_number = event.lasted_ms / 1000 or now - script.began, self._events
                self._just_ended.append(script)
                if script.stepped and event.how == "clean":
                    for other in self._open.values():
                        other.outlived = script
        optimized = any(event.event == "optimizer" for event in events)
        for script in savers if follows_another else present:  # of two in turn, only a save shows which one trained
            script.stepped |= bool(steps or optimized)
            script.logged_loss |= bool(steps and has_loss)
            script.optimized |= optimized

    def training_is_over(self) -> bool:
        """Whether every script that trained has ended well, and only one that has not trained came after."""
        trainings = self._trainings()
        return bool(trainings) and trainings[-1] is not self._all[-1] and all(each.how == "clean" for each in trainings)

    @property
    def last_training(self) -> Script | None:
        return next(reversed(self._trainings()), None)

    @property
    def failed(self) -> Script | None:
        """The last training that has not ended well, or else the last such script."""
        return next((each for each in reversed([*self._all, *self._trainings()]) if each.how != "clean"), None)

    @property
    def has_trained_since_failure(self) -> bool:
        """Whether the log's last steps are of a training that the shell began after another had failed."""
        failed, last = self.failed, self.last_training
        return bool(failed and last and failed.how and last.how == "clean" and failed.last_number < last.number)

    def step_is_of_another(self, counted_at: float) -> bool:
        """Whether a script before or after the failed one has made the last count. Ranks run side by side."""
        failed, last = self.failed, self.last_training
        if failed is None:
            return False
        if failed.began > counted_at and any(each.stepped and each.last_number < failed.number for each in self._all):
            return True
        ended = failed.last_number if failed.how else failed.worked_at or math.inf
        return bool(last and last.how == "clean" and ended < last.number)

    def failed_before(self, error: str, alive: Collection[tuple[str, int]]) -> Script | None:
        """Return a training that had failed or been killed when the last script began, if `error` is of the last."""
        training = self.last_training
        if training is None or training.how in ("clean", "unknown"):
            return None
        if not (failure := self._all[-1].failure) or f"{failure.type}: {failure.message[:40]}" not in error:
            return None
        if training.how is None and any(self._open.get(process) is training for process in alive):
            return None
        ended = training.last_number if training.how else training.worked_at or math.inf
        return training if ended < self._all[-1].number else None

    def finished_stage(self, savers: Collection[str] = ()) -> Script | None:
        """Return a training, other than a trial run, that ended well while another did not.

        `savers` has the arguments of the scripts that have a checkpoint of their own, which ranks do not.
        """
        seen, failed = self._trainings(), self.failed
        trainings = seen or [each for each in self._all if each.arguments in savers]  # its output may go to files
        if failed is None or (seen and failed not in seen):
            return None
        longest_trial = min(_TRIAL_SECONDS, _TRIAL_SHARE * (failed.seconds if failed.how else self._now - failed.began))
        for script in trainings:
            apart = script.last_number < failed.number or script.number > failed.last_number
            has_own_checkpoint = script.arguments in savers and script.arguments != failed.arguments
            is_trial = script.seconds <= longest_trial and script.number < failed.number
            if script.how == "clean" and (apart or has_own_checkpoint) and not is_trial:
                return script
        return None

    def hidden_failure(
        self, shell_handles_failures: bool, killed_on: str | None, is_at_total: bool = False, may_fall_back: bool = True
    ) -> Script | None:
        """Return a script whose failure nothing made good. One that gave no word was killed, if on `killed_on`."""
        workers = [each for each in self._all if each.stepped and each.steps_after < _STEPS_THAT_OUTLIVE]
        for index, script in enumerate(self._all):
            later = self._all[index + 1 :]
            finished = [each for each in later if each.how in ("clean", "unknown")]
            is_silent = script.how is None and script.host == killed_on
            # A monitor does not save, and a training that lives does not fall silent as the next one begins.
            gave_way = is_silent and any(each.worked_at and 0 < script.worked_at < each.number for each in later)
            killed = gave_way or (is_silent and script in workers and not (script.is_bystander or is_at_total))
            if not (script.how == "error" or killed) or (script.failure and script.failure.type == "KeyboardInterrupt"):
                continue
            if any(each.arguments == script.arguments for each in finished):  # the shell tried it again
                continue
            if gave_way and not shell_handles_failures:
                return script
            if script.is_bystander and not any(each.name == script.name for each in workers if each is not script):
                continue  # a monitor beside a training that ended well
            if any(each.name == script.name for each in workers):
                if not (shell_handles_failures and may_fall_back and any(each.stepped for each in finished)):
                    return script
            elif not any(each.stepped for each in later) and script.steps_after < _STEPS_THAT_OUTLIVE:
                # A script may also fail to answer a question: `python -c "import apex" || pip install apex`.
                raised = script.failure and script.name != "-c" and not shell_handles_failures
                if raised or not (later or workers):
                    return script
        return None

    def killed(self, host: str, pids: Collection[int]) -> Script | None:
        """Return a script among `pids` that gave no word at its end, and was not tried again."""
        finished = {each.arguments for each in self._all if each.how in ("clean", "unknown")}
        silent = (self._open.get((host, pid)) for pid in pids)
        return next((each for each in silent if each and each.arguments not in finished), None)

    def _trainings(self) -> list[Script]:
        """List the scripts that trained. A bar alone does not show that: preparing data has one too."""
        stepped = [each for each in self._all if each.stepped]
        sweep = stepped if len({each.name for each in stepped}) == 1 < len(stepped) else []  # one script, run again
        return [each for each in self._all if each.optimized] or [each for each in stepped if each.logged_loss] or sweep
