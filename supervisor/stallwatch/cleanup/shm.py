"""Shared memory: the known kinds, when no live process needs them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import partial

from stallwatch.cleanup.census import Census
from stallwatch.cleanup.holdings import Holdings
from stallwatch.cleanup.leases import use_of
from stallwatch.cleanup.leftover import Leftover, Verdict, in_use, why_not_removable
from stallwatch.cleanup.places import Entry, Folder
from stallwatch.cleanup.recipients import Recipients, mentions
from stallwatch.cleanup.segments import SHM, kind_of, maker_pid
from stallwatch.cleanup.sight import Sight, sight_of

_OURS = Verdict("dead", "the ended attempt made it, and nobody else holds it")


def shared_memory(holdings: Holdings, environment: Mapping[str, str]) -> Iterator[Leftover]:
    folder = Folder(SHM)
    groups = defaultdict(list)
    for name in folder.names():
        if (kind := kind_of(name)) and (entry := folder.find(name)):
            groups[name[:6] if kind == "streaming" else name].append(entry)
    if not groups:
        return
    judge = _Judge(sight_of(folder), holdings, environment)
    for entries in groups.values():
        # `locals` reserves a streaming prefix. It goes last, so that no new job takes a half-cleaned one.
        entries.sort(key=lambda entry: entry.name.endswith("_locals"))
        yield Leftover(entries, partial(judge.verdict, entries), judge.sight)


def unknown_names() -> list[str]:
    return [f"{SHM}/{name}" for name in Folder(SHM).names() if not kind_of(name)]


class _Judge:
    def __init__(self, sight: Sight, holdings: Holdings, environment: Mapping[str, str]) -> None:
        self.sight = sight
        self._holdings = holdings
        self._environment = environment
        self._made_by_job = {(held.device, held.inode): held.made_by_job for held in holdings.segments}
        self._recipients = Recipients(Census())

    def verdict(self, entries: list[Entry], census: Census) -> Verdict:
        if self._recipients.census is not census:
            self._recipients = Recipients(census)
        for entry in entries:
            if refusal := why_not_removable(entry):
                return refusal
            if entry.status.st_nlink > 1:
                return Verdict("unknown", "it has a second name, which no framework gives it")
        first = entries[0]
        if pid := maker_pid(first.name):
            verdict = self._tensor(first, pid)
        elif kind_of(first.name) == "python":
            verdict = self._python_segment(first)
        else:
            verdict = self._always_mapped(entries)
        # Asked last, so that a segment which a live job may be about to open is never leased.
        return verdict if verdict.owner != "dead" else in_use(entries, self.sight, census) or verdict

    def _always_mapped(self, entries: list[Entry]) -> Verdict:
        """The makers of these kinds keep them mapped for as long as they need them."""
        origins = {self._made_by_job.get(entry.identity) for entry in entries} - {None}
        if origins == {True}:
            return _OURS
        if self.sight is Sight.WHOLE or (self.sight is not Sight.NETWORK and use_of(entries[0]) != "untold"):
            return Verdict("dead", "no process has it open or mapped, and a live maker would")
        return self._out_of_sight()

    def _tensor(self, entry: Entry, pid: int) -> Verdict:
        if maker := self._recipients.maker(pid, entry):
            return Verdict("alive", f"{maker} made it and may have queued it")
        if self._made_by_job.get(entry.identity):
            return _OURS
        # Where containers share /dev/shm, the pid in the name may be anybody's.
        if self.sight is Sight.POD:
            if self._recipients.any_manager_listens:
                return self._out_of_sight()
        elif self.sight is not Sight.WHOLE:
            return self._out_of_sight()
        if self._holdings.had_process(pid, entry.status.st_ctime):
            return _OURS
        if manager := self._recipients.of_tensor(entry):
            return Verdict("unknown", f"it may be a queued batch of the job that {manager} serves")
        return Verdict("dead", f"process {pid}, which made it, has ended, and no job that could receive it lives")

    def _python_segment(self, entry: Entry) -> Verdict:
        if mentions(self._environment, entry):
            return Verdict("unknown", "the job's environment names it")
        if process := self._recipients.told_of(entry):
            return Verdict("unknown", f"{process} was given its name")
        made_by_job = self._made_by_job.get(entry.identity)
        if made_by_job is not None:
            return _OURS if made_by_job else Verdict("unknown", "it is older than the job that read it")
        if self.sight is not Sight.WHOLE:
            return self._out_of_sight()
        if process := self._recipients.of_python_segment(entry):
            return Verdict("unknown", f"{process} could have made it, and can open it again")
        return Verdict("dead", "nobody holds it, and no live process could have made it")

    def _out_of_sight(self) -> Verdict:
        return Verdict("unknown", f"a process in {self.sight.value} could still need it")
