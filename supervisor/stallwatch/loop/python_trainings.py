"""Follows the trainings inside the job's Pythons: which have ended, and where the latest save was made."""

from typing import NamedTuple

from stallwatch.model.events import Event
from stallwatch.model.snapshot import Frame

_TRIAL_SHARE = 0.05  # a trial run, or a search for the learning rate, is short beside the training after it
_FEW_STEPS = 10
_MAX_TRAINERS = 64


class EndedTrainer(NamedTuple):
    """A known trainer that has returned."""

    directory: str
    step: int
    stopped_early: bool


class PythonTrainings:
    """What one attempt's events show. Processes are (host, pid)."""

    def __init__(self) -> None:
        self.last_save: Event | None = None  # the latest that no error has caused
        self.save_follows_steps = self.save_follows_training = False  # a bar alone may count anything
        self.failure_of_saver: list[Frame] = []  # where that process raised the error that ended it
        self.last_seen: list[Frame] = []  # where it has saved or reloaded, if it has made no step since
        self.just_ended: EndedTrainer | None = None  # and nothing has trained since
        self.directory = ""  # of the latest trainer to begin
        self.save_is_of_later_optimizer = False  # an earlier one had saved as it went, as a fold does
        self._saved_twice: int | None = None  # the `began` of the first optimizer to do that
        self._ended: list[EndedTrainer] = []
        self._steps = self._began = 0

    def add(self, event: Event, has_stepped: bool, has_logged_loss: bool) -> None:
        is_saver = self.last_save is not None and (event.host, event.pid) == (self.last_save.host, self.last_save.pid)
        if event.event == "saved" and event.frames and event.reason != "failure":
            if is_saver and self.last_save and self.last_save.step and self.last_save.began == event.began:
                is_first = self._saved_twice is None and self.last_save.step != event.step
                self._saved_twice = event.began if is_first else self._saved_twice
            self._saved_twice = self._saved_twice if is_saver else None
            self.save_is_of_later_optimizer = self._saved_twice is not None and event.began > self._saved_twice
            self.last_save, self.failure_of_saver, self.last_seen = event, [], event.frames
            self.save_follows_steps, self.save_follows_training = has_stepped, bool(event.step) or has_logged_loss
        elif event.event == "reloaded" and is_saver:
            self.last_seen = event.frames
        elif event.event == "goodbye" and event.failure and is_saver:
            self.failure_of_saver = event.failure.frames
        elif event.event == "trainer":
            self.directory, self.just_ended = event.directory or "", None
        elif event.event == "optimizer":
            self.just_ended, self.last_seen = None, []
        elif event.event == "trained" and event.step:
            self.just_ended = EndedTrainer(self.directory, event.step, event.reason == "early")
            self._ended = [*(each for each in self._ended if each != self.just_ended), self.just_ended][-_MAX_TRAINERS:]
        if event.event in ("optimizer", "saved", "goodbye") and event.step:
            self._steps, self._began = event.step, event.began

    @property
    def places_in_training(self) -> list[list[Frame]]:
        """The stacks of the latest save and of the steps before it, unless those were only a warm-up."""
        save = self.last_save
        return [save.frames, save.step_frames if (save.step or 0) > _FEW_STEPS else []] if save else []

    @property
    def has_saved_last_step(self) -> bool:
        """Whether no optimizer has stepped since the latest save. A bar may show that step only afterwards."""
        return bool(self.last_save and self.last_save.step and self.last_save.step == self._steps)

    @property
    def has_new_optimizer(self) -> bool:
        """Whether the optimizers that step have taken over from others, which have finished their training."""
        return self._began > max(_FEW_STEPS, _TRIAL_SHARE * self._steps)

    def earlier_trainers(self, position: int) -> list[EndedTrainer]:
        """List those that ended before the one that has come to `position`, but for trial runs."""
        earlier = (each for each in self._ended if each != self.just_ended)
        return [each for each in earlier if each.directory and each.step > _TRIAL_SHARE * position]
