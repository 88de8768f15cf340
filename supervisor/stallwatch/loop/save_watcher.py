"""Notices when the job's checkpoints and progress files grow."""

from stallwatch.loop.save_tracker import SaveTracker
from stallwatch.progress.files import FileWatcher, Kind
from stallwatch.system.calls import PeriodicCall
from stallwatch.system.clock import Clock

_FIRST_IDLE, _SAVE_IDLE = 1.2, 5.0  # seconds with no write that end a save: at first, and once it is seen to grow
_SCAN_SECONDS = 3.0  # how long storage that does not answer holds up a stop


class SaveWatcher:
    """Scans the files off the loop's thread, since their storage may hang."""

    def __init__(self, tracker: SaveTracker, watcher: FileWatcher, clock: Clock) -> None:
        self._tracker, self._watcher, self._clock = tracker, watcher, clock
        self._scans = PeriodicCall(self.scan, clock)
        self.written_at = float("-inf")  # when a checkpoint was last seen to grow
        self._saving_since: float | None = None
        self._idle_limit = _FIRST_IDLE

    def changed_files(self, every: float) -> set[Kind]:
        """Return the kinds of file that the latest scan saw grow, and begin another if one is due."""
        kinds = self._scans.collect() or set()
        self._scans.begin_every(every, longest=10 * every)
        if "checkpoint" in kinds:
            self.written_at = self._clock.now()
            self._tracker.warn_unless_resumable()
        return kinds

    def saving(self, until: float) -> bool:
        """Whether checkpoint files still grow. From the time `until`, the answer is no."""
        now = self._clock.now()
        if self._saving_since is None:
            self._saving_since, self._idle_limit = now, _FIRST_IDLE
        self._scans.begin_every(0.0 if now == self._saving_since else 0.3)
        kinds = self._scans.collect(timeout=1.0)
        if kinds and kinds & {"checkpoint", "neighbour"}:  # a stop must not rest on a guess at whose save it is
            self._idle_limit = _SAVE_IDLE if self.written_at >= self._saving_since else _FIRST_IDLE
            self.written_at = self._clock.now()
        # A scan that began earlier says nothing of a save that has started since.
        idle_at = max(self._saving_since, self.written_at + self._idle_limit)
        is_idle = kinds is not None and self._scans.began >= idle_at
        if not is_idle and now < min(until, idle_at + _SCAN_SECONDS):
            return True
        self._saving_since = None
        return False

    def scan(self) -> set[Kind]:
        self._tracker.follow_hints()
        saved, self._tracker.found_save = self._tracker.found_save, False
        kinds = self._watcher.scan(self._tracker.is_neighbours)  # its first look at a folder shows no change
        return kinds | {"checkpoint"} if saved else kinds
