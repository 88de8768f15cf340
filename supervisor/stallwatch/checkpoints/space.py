"""Holds a run's protected checkpoints to the space of one. A hard link takes none until the job destroys its twin."""

import os
from collections.abc import Sequence

from stallwatch.checkpoints import finished, kept, older_saves
from stallwatch.hook.site.stallwatch_hook.stores import CHOSEN


class ProtectionSpace:
    """What the stores hold now."""

    def __init__(self, stores: Sequence[str]) -> None:
        self._chosen = kept.find(stores, CHOSEN)
        self._older = sorted(older_saves.copies(stores), key=lambda each: each.modified)
        copies = [*filter(None, [self._chosen]), *self._older, *finished.copies(stores)]
        self._limit = max((each.size for each in copies), default=0) + kept.SMALL_FILE
        self._taken = {each: each.own_bytes for each in copies if each is self._chosen or not each.is_in_place}

    @property
    def is_exceeded(self) -> bool:
        return sum(self._taken.values()) > self._limit

    def destroyed_anew(self) -> list[str]:
        """List what has been destroyed, unless the job has only removed older saves, as its rotation may."""
        destroyed = [each for each in self._taken if not each.is_in_place]
        is_rotation = all(each in self._older and not os.path.lexists(each.original) for each in destroyed)
        return [] if is_rotation else sorted(each.original for each in destroyed)

    def shrink(self) -> None:
        """Let go of the older saves that the job has destroyed until the rest fits, but never of a finished fold."""
        for copy in self._older:
            if self.is_exceeded and self._taken.pop(copy, 0):
                copy.release()
