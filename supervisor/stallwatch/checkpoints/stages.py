"""The trainings that a job runs one after another. Steps in one say nothing about steps in the next."""

_MOST_STAGES = 64
_MOST_FOLDERS = 16


class Stages:
    def __init__(self) -> None:
        self._folders: list[list[str]] = []  # of each stage, over all attempts
        self._current = -1
        self._has_trained = True

    def begin_attempt(self) -> None:
        self._current, self._has_trained = -1, True

    def note_step(self) -> None:
        self._has_trained = True

    def note_folder(self, folder: str) -> None:
        """One training may name several folders, and Lightning names a new one in each attempt."""
        known = next((index for index, folders in enumerate(self._folders) if folder in folders), None)
        if known is not None:
            self._current = known
        else:
            self._current = min(self._current + self._has_trained, _MOST_STAGES - 1)
            if self._current == len(self._folders):
                self._folders.append([])
            self._folders[self._current] = [*self._folders[self._current], folder][-_MOST_FOLDERS:]
        self._has_trained = False

    def later(self) -> list[list[str]]:
        """The folders of each stage after the first, the furthest first."""
        return self._folders[:0:-1]
