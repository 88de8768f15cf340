"""Judges the saves of one save routine, reading each only when it is asked about."""

import os
import re
from functools import cached_property
from typing import Literal

from stallwatch.checkpoints import custom, layouts, names
from stallwatch.checkpoints.inspection import CheckpointInspection
from stallwatch.checkpoints.layouts import nemo, siblings, weights
from stallwatch.checkpoints.search import SaveCandidate
from stallwatch.model.checkpoints import Checkpoint
from stallwatch.model.policy import Checkpoints
from stallwatch.system.text import abridge

_STATE_KEY = re.compile(r"model|state_dict|optim|^net$|\.(weight|bias)$")
_OPTIMIZER = re.compile(r"optim|(?<![a-z])(opt|adamw?|sgd)(?![a-z])", re.I)
_BESIDE_WEIGHTS = re.compile(
    rf"{_OPTIMIZER.pattern}|sched|scaler|rng|random|epoch|step|iter|loss|best|args|config|seed|^lr$",
    re.I,
)
_OPTIMIZER_STATE, _WEIGHTS = "param_groups", ("weight", "bias", "_parameters")
_UNKNOWN_LAYOUT = "its layout is unknown and allows no proof; set checkpoints.marker or checkpoints.command"


class _InnerKeys:
    """The keys within a model's or an optimizer's own state."""

    def __contains__(self, key: object) -> bool:
        return key == _OPTIMIZER_STATE or str(key).endswith(_WEIGHTS)


class Save:
    """One candidate, and what its own files show."""

    def __init__(self, candidate: SaveCandidate, settings: Checkpoints) -> None:
        self.candidate = candidate
        self.number = names.number_in(candidate.name)
        self._settings = settings

    @cached_property
    def inspection(self) -> CheckpointInspection:
        return CheckpointInspection(self.candidate.path, self.candidate.members, self._settings.checksums)

    @cached_property
    def proof(self) -> str:
        """Check the files, put the faults in `inspection`, and return what shows it complete if there are none."""
        inspection, settings = self.inspection, self._settings
        proofs = [self.candidate.layout.check(inspection)]
        has_own_check = settings.marker or settings.command
        if inspection.format == "unknown" and not has_own_check:
            inspection.doubts.append(_UNKNOWN_LAYOUT)
        if marker := nemo.unfinished_marker(inspection.path):
            inspection.faults.insert(0, f"the marker {os.path.basename(marker)} is still beside it")
            inspection.format, inspection.movable = "nemo", True
        if inspection.format == "unknown" and (settings.glob or has_own_check):
            inspection.format, inspection.resumable, inspection.movable = "custom", True, True
            if not has_own_check and not any(status.st_size for status in inspection.files.values()):
                inspection.faults.append("it is empty")
        if self.candidate.layout is not layouts.EXPORT:
            proofs += custom.check(inspection, settings)
        return "; ".join(filter(None, proofs))

    @property
    def is_sound(self) -> bool:
        _ = self.proof
        return not self.inspection.faults and self.inspection.readable

    @cached_property
    def written(self) -> float:
        """When the save ended. Results and converted weights may be added to an old one at any time."""
        files = self.inspection.files
        times = sorted(status.st_mtime for name, status in files.items() if names.is_state_file(name))
        return times[len(times) // 2] if times else self.inspection.modified

    def holds(self) -> Literal["weights", "optimizer", "both"]:
        """Tell from a plain save's names and keys whether it has all that training needs."""
        if self.inspection.format not in (None, "torch", "safetensors") or self.candidate.layout.has_marker:
            return "both"
        files = sorted(filter(names.is_state_file, self.inspection.files)) or list(self.candidate.members)
        if any(_OPTIMIZER.search(name) or name.endswith(".distcp") for name in files):
            is_alone = all(re.search(r"optim|sched|scaler|rng", name) and "model" not in name for name in files)
            return "optimizer" if is_alone else "both"
        smallest = sorted(files, key=lambda name: self.inspection.files[name].st_size)
        entries = map(self.inspection.entries, dict.fromkeys(smallest[:3] + smallest[-2:]))
        keys = [key for each in entries for key, value in each.items() if value is not None]  # it may be stripped
        if not any(_OPTIMIZER.search(key) and not key.endswith((".weight", ".bias")) for key in keys):
            return "both" if len(files) == 1 and self.nests_training_state(files[0]) else "weights"
        # A .state file has no weights either, but it is what such a script is given to find them.
        is_alone = len(files) == 1 and not files[0].endswith(".state") and all(map(_is_beside_weights, keys))
        return "optimizer" if is_alone else "both"

    def nests_training_state(self, name: str) -> bool:
        """Whether a file has weights and an optimizer's state at any depth, as a list or a tuple of them does."""
        keys = self.inspection.entries(name, nested=_InnerKeys())
        return _OPTIMIZER_STATE in keys and any(key.endswith(_WEIGHTS) for key in keys)

    def step(self) -> tuple[int | None, bool]:
        """Return the step, from the content or the name, and whether it surely counts steps and not epochs or saves."""
        stored, number, layout = self.inspection.step, self.number, self.candidate.layout
        if number and (stored is None or (number.is_step and layout is layouts.FILES)):
            return number.value, number.is_step or layout.counts_steps
        return (self.inspection.epoch, False) if stored is None else (stored, True)


def _is_beside_weights(key: str) -> bool:
    return bool(_BESIDE_WEIGHTS.search(key)) and "model" not in key


class Series:
    """The saves of one routine, oldest first. Each is judged by its own files and by its neighbours'."""

    def __init__(self, candidates: list[SaveCandidate], settings: Checkpoints) -> None:
        self.saves = [Save(candidate, settings) for candidate in candidates]
        self._settings = settings

    def judge(self, save: Save) -> Checkpoint:
        """Decide whether a save is complete, and whether training can resume from it."""
        inspection = save.inspection
        complete, problems, loadable = siblings.assess(save, self.saves)
        reason = abridge(problems, "; ", "; ") or save.proof
        if not self.holds_training_state:
            inspection.resumable = inspection.movable = False
            reason += "; neither its name nor its keys suggest a checkpoint"

        step, step_is_exact = save.step()
        return Checkpoint(
            path=save.candidate.path,
            step=step,
            format=inspection.format or save.candidate.layout.name,
            complete=complete,
            reason=reason,
            modified=inspection.modified,
            usable=weights.usable(inspection) if complete is False else [],
            resumable=loadable and inspection.resumable,
            step_is_exact=step_is_exact,
            committed=inspection.committed,
            paths=save.candidate.paths,
            lacks_only_files=inspection.only_lacks_files and inspection.committed is not None,
        )

    @cached_property
    def holds_training_state(self) -> bool:
        """Whether these are checkpoints: jobs also torch.save their data, samples and predictions."""
        first = self.saves[0].candidate
        if not first.members or self._settings.glob or names.CHECKPOINT_WORD.search(first.name):
            return True
        if first.name.endswith(".safetensors"):
            return self.saves[0].number is not None
        keys = (key for save in self.saves[:2] for key in save.inspection.entries(save.candidate.name))
        return any(map(_STATE_KEY.search, keys)) or self.saves[0].nests_training_state(first.name)
