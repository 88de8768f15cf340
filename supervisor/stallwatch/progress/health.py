"""Follows an attempt's losses and skipped steps, and says when its training is sick and since when."""

import math
import re
from functools import lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from stallwatch.model.sickness import HealthyLoss, Sickness
from stallwatch.progress.counter import Counter
from stallwatch.progress.curves import BlowUp, LossCurve
from stallwatch.progress.losses import NanStreak, has_bad_gradient, loss_name
from stallwatch.progress.parse import ParsedLine

STREAK = 10  # losses that are not finite, or skipped steps
_SPARSE_STREAK, _SPARSE_STEPS = 3, 100  # a job that logs seldom may rotate its good checkpoints away meanwhile
_FINAL_STREAK = 2
_RECOVERY = 3  # good losses in a row; a closing summary may print a mean
_LOW_SCALE = 64
_MAX_CURVES = 16
_STAGE = re.compile(r"\b(stage|phase|fold|trial|task)[ _:=#\[]{0,3}(\d{1,6})\b")
_CLOSING_MEAN = re.compile(r"train_runtime|^ +train_loss +=")  # Trainer's, of the whole run
_SCALE = re.compile(r"loss scale: (\d{1,20})")
# These losses follow an opponent or a moving target, and rise in a healthy run.
_ADVERSARIAL = re.compile(
    r"reward|episode|epsilon|critic|actor|policy|discrim|(?<![a-z])"
    r"(?:(?:[dgqv]|td|pg|vf|pi|gen|generator|disc?|adv|gan|value)[_ /]?loss|loss[_/](?:[dgqv]|gen|disc?|adv)(?![a-z]))"
)


class _Wording(NamedTuple):
    """What a line says beside its counter and its loss."""

    loss_name: str
    is_closing_mean: bool
    has_bad_gradient: bool
    is_adversarial: bool


@lru_cache(maxsize=1)  # the lines of a run share their text
def _wording(lowered: str) -> _Wording:
    closing, adversarial = _CLOSING_MEAN.search(lowered), _ADVERSARIAL.search(lowered)
    return _Wording(loss_name(lowered), bool(closing), has_bad_gradient(lowered), bool(adversarial))


class _Skips:
    """Steps in a row that were skipped for an overflow."""

    def __init__(self) -> None:
        self.count = self._searching = 0
        self._scale: float | None = None

    @property
    def is_stuck(self) -> bool:
        return self.count - self._searching >= STREAK

    def see(self, count: int, scale: float | None) -> None:
        """A scaler begins far too high, and skips steps while it comes down. Those do not count against it."""
        if count < self.count or count <= 1:
            self.count, self._searching, self._scale = 0, 0, None
        if scale is not None and self._scale is not None and _LOW_SCALE < scale < self._scale:
            self._searching += count - self.count
        self.count, self._scale = count, scale


class TrainingHealth:
    """`sickness` lasts until the loss has recovered. One that is taken over from earlier is not yet `is_confirmed`."""

    def __init__(self) -> None:
        self.sickness: Sickness | None = None
        self.is_confirmed = False
        self.printed = (0.0, 0.0)  # the lines that come next were printed between these Unix times
        self._last_healthy: HealthyLoss | None = None
        self._curves: dict[str, LossCurve] = {}
        self._stages: dict[str, str] = {}
        self._logged_skips, self._hooked_skips = _Skips(), _Skips()
        self._short_spell: Sickness | None = None  # too few losses that are not finite to warn of yet
        self._good_in_a_row = self._high_in_a_row = 0
        self._first_bad: tuple[int, int | None] | None = None  # its position, and its step if that says where
        self._position: int | None = None
        self._moves: dict[str, int] = {}

    @property
    def suspicion(self) -> Sickness | None:
        """What is wrong if the job ends here, with no more losses to wait for."""
        return self.sickness or self._short_spell or self._explosion()

    def see_line(self, line: ParsedLine, streak: NanStreak, step: Counter | None) -> None:
        """Take in a complete line, after the tracker has."""
        position = step.position if step else None
        stage = _STAGE.search(line.lowered, 0, 200)
        is_new_stage = stage is not None and self._stages.get(stage[1]) != stage[2]
        if is_new_stage or (position or 0) < (self._position or 0) // 2:
            self._curves.clear()
            self._stages |= {stage[1]: stage[2]} if stage else {}
        self._position = position
        if line.overflow:
            scale = _SCALE.search(line.lowered)
            self._logged_skips.see(streak.overflows, int(scale[1]) if scale else None)
            self._check_skips(self._logged_skips)
        elif not streak.overflows:
            self._logged_skips.count = 0
        if line.loss is None or line.overflow or any(match.role == "evaluation" for match in line.matches):
            return
        if _wording(line.lowered).is_closing_mean:
            return
        if math.isfinite(line.loss):
            self._first_bad = None
            self._see_finite(line, line.loss, streak, step)
            return
        self._good_in_a_row = 0
        self._first_bad = self._first_bad or (position or 0, step.value if step and not step.resets else None)
        if streak.losses >= _FINAL_STREAK:
            self._short_spell = self._short_spell or self._not_finite()
        span = (position or 0) - self._first_bad[0]
        if streak.losses >= STREAK or (streak.losses >= _SPARSE_STREAK and span >= _SPARSE_STEPS):
            self._fall_sick(self._short_spell or self._not_finite())

    def see_skips(self, reports: list[tuple[int, int | None]]) -> None:
        """Take in the hook's counts of skipped steps in a row, each with its scale. They may be behind the output."""
        healthy, skipped = self._last_healthy, reports[-1][0]
        if skipped and healthy and healthy.position is not None and self._position is not None:
            began = min(healthy.position, max(0, self._position - skipped))
            self._last_healthy = replace(healthy, position=began)
        for count, scale in reports:
            self._hooked_skips.see(count, scale)
            self._check_skips(self._hooked_skips)
            if not count and self.sickness and self.sickness.kind == "skipping":
                self.sickness, self.is_confirmed = None, False

    def _see_finite(self, line: ParsedLine, loss: float, streak: NanStreak, step: Counter | None) -> None:
        wording = _wording(line.lowered)
        name = wording.loss_name
        if len(self._moves) >= _MAX_CURVES and name not in self._moves:
            self._moves.clear()
            self._curves.clear()
        if streak.moves is not None and self._moves.get(name) == streak.moves:  # a redraw, or another rank's line
            return
        self._moves[name] = -1 if streak.moves is None else streak.moves
        is_skipping = bool(self._logged_skips.count or self._hooked_skips.count)
        here = None
        if not is_skipping and not wording.has_bad_gradient:
            position = step.position if step and not step.resets else None
            here = self._last_healthy = HealthyLoss(position, *self.printed)
        curve = self._curves.get(name) or self._curves.setdefault(name, LossCurve())
        if not wording.is_adversarial and (found := curve.add(loss, here)):
            self._fall_sick(_blown_up(found, name))
        if self.sickness is None or self.sickness.loss_name in ("", name):
            self._check_recovery(loss, is_skipping)

    def _check_recovery(self, loss: float, is_skipping: bool) -> None:
        ceiling = self.sickness.ceiling if self.sickness else None
        is_high = ceiling is not None and abs(loss) >= ceiling
        self._good_in_a_row = 0 if is_high or is_skipping else self._good_in_a_row + 1
        self._high_in_a_row = self._high_in_a_row + 1 if is_high else 0
        self.is_confirmed |= self._high_in_a_row >= 2 * STREAK
        if self._good_in_a_row >= _RECOVERY:
            self.sickness, self.is_confirmed, self._short_spell = None, False, None

    def _check_skips(self, skips: _Skips) -> None:
        if skips.is_stuck:
            summary = f"every step{_after(self._last_healthy)} has been skipped for an overflow of its gradients"
            self._fall_sick(Sickness("skipping", summary, self._last_healthy))

    def _not_finite(self) -> Sickness:
        """A loss often explodes on its way to infinity, and then that is where the sickness began."""
        if explosion := self._explosion():
            summary = f"the loss blew up{_after(explosion.last_healthy)}, and is now not finite"
            return Sickness("not-finite", summary, explosion.last_healthy)
        since = f" since step {self._first_bad[1]}" if self._first_bad and self._first_bad[1] is not None else ""
        return Sickness("not-finite", f"the loss has not been finite{since}", self._last_healthy)

    def _explosion(self) -> Sickness | None:
        found = ((name, curve.explosion()) for name, curve in self._curves.items())
        return next((_blown_up(each, name) for name, each in found if each), None)

    def _fall_sick(self, sickness: Sickness) -> None:
        self.sickness, self.is_confirmed, self._good_in_a_row = self.sickness or sickness, True, 0


def _blown_up(found: BlowUp, name: str) -> Sickness:
    rise = f"from {found.before:.4g} to {found.after:.4g}"
    summary = f"the loss blew up{_after(found.last_healthy)}, {rise}, and has stayed up"
    return Sickness("blown-up", summary, found.last_healthy, found.ceiling, name)


def _after(healthy: HealthyLoss | None) -> str:
    return f" after step {healthy.position}" if healthy and healthy.position else ""
