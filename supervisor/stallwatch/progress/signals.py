"""Joins every sign of progress (the log, the hook, heartbeats, files) into one reading."""

from collections.abc import Collection, Sequence

from msgspec.structs import replace

from stallwatch.model.progress import ProgressState
from stallwatch.progress.files import Kind
from stallwatch.progress.reader import ProgressReader

_GROWTHS_THAT_MEAN_TRAINING = 3


class ProgressSignals:
    """Collects one attempt's signs of progress."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self.log = ProgressReader(patterns)
        self.optimizer_steps = 0  # since this attempt began; ZeRO counts several for each true step
        self.saves = 0  # how often checkpoint files were seen to grow
        self._optimizer_signs = 0
        self._heartbeats = 0
        self._heartbeat_step: int | None = None
        self._named_growths = 0
        self._other_growths = 0

    @property
    def stepped(self) -> bool:
        """Whether a training step has been made, as against just announced."""
        return bool(self.log.reading.position or self._optimizer_signs or self._heartbeats or self._named_growths)

    def optimizer_stepped(self, count: int) -> None:
        self._optimizer_signs += 1
        self.optimizer_steps = max(self.optimizer_steps, count)

    def heartbeat(self, step: int | None) -> None:
        self._heartbeats += 1
        self._heartbeat_step = self._heartbeat_step if step is None else step

    def files_changed(self, kinds: Collection[Kind]) -> None:
        self._named_growths += "named" in kinds
        self.saves += "checkpoint" in kinds
        # A logger's thread appends to metric files in a hung job too, so they count only while nothing better does.
        self._other_growths += "checkpoint" in kinds or ("metrics" in kinds and not self.stepped)

    @property
    def reading(self) -> ProgressState:
        reading = self.log.reading
        steps = self._optimizer_signs + self._heartbeats + self._named_growths
        if not steps and not self._other_growths:
            return reading
        began = steps or self._other_growths >= _GROWTHS_THAT_MEAN_TRAINING
        reading = replace(
            reading,
            advances=reading.advances + steps + self._other_growths,
            step_advances=reading.step_advances + steps,
            phase="training" if reading.phase == "startup" and began else reading.phase,
            signal=reading.signal or (self._name() if began else None),
        )
        if (step := self._heartbeat_step) is None:
            return reading
        total = reading.total if reading.total and not reading.resets and step <= reading.total else None
        reading = replace(reading, step=step, position=step, total=total, step_is_doubtful=False)
        return replace(reading, resets=False, unit="step", signal=self._name())

    def _name(self) -> str:
        if self._heartbeats:
            return "the job's heartbeat() calls"
        if self._optimizer_signs:
            return "optimizer steps, as the start-up hook sees them"
        return "the growth of progress.files" if self._named_growths else "the growth of checkpoint and metric files"
