"""An extension's build, when it keeps failing or has long been unused."""

import os
import re
import time
from functools import partial

from stallwatch.cleanup.census import Census
from stallwatch.cleanup.extensions import LOCK
from stallwatch.cleanup.holdings import Holdings
from stallwatch.cleanup.leftover import Leftover, Verdict, in_use
from stallwatch.cleanup.locks import at_work, judge_lock, last_change
from stallwatch.cleanup.places import Changed, Entry, Folder
from stallwatch.cleanup.sight import Sight, sight_of

_RECIPE = "build.ninja"
_BOOKKEEPING = {_RECIPE, ".ninja_deps", ".ninja_log", ".ninja_lock", LOCK}
_PRODUCT = re.compile(r".*\.(o|o\.d|so)|main\.cpp|cuda\.cu|hip\.hip|sycl\.sycl")
_TARGET = re.compile(r"^build ([^\s:/]+):", re.MULTILINE)
_LARGEST_RECIPE = 1 << 22


def failed_build(folder: Folder, holdings: Holdings) -> Leftover | None:
    return _build(folder, holdings, "its build keeps failing", needs_library_unused=True)


def unused_build(folder: Folder, holdings: Holdings, longer_than: float) -> Leftover | None:
    # Each load makes and removes the lock, so the folder's own time tells of use even under noatime.
    libraries = [entry for entry in folder.entries() if entry.name.endswith(".so")]
    unused = time.time() - max([last_change(folder), *(entry.status.st_atime for entry in libraries)])
    if unused < longer_than:
        return None
    return _build(folder, holdings, f"it has not been used for {unused / 86400:.1f} days", needs_library_unused=False)


def _build(folder: Folder, holdings: Holdings, reason: str, needs_library_unused: bool) -> Leftover | None:
    """All of a folder that torch made in its cache; of any other, only what torch's recipe builds."""
    found = folder.entries()
    names = {entry.name for entry in found}
    is_cache = (
        bool(folder.parts)
        and bool(names & {_RECIPE, f"{folder.parts[-1]}.so"})
        and all(not e.is_folder and (e.name in _BOOKKEEPING or _PRODUCT.fullmatch(e.name)) for e in found)
    )
    entries = found if is_cache else _products(found)
    if not entries:
        return None
    # The lock goes last, so that no builder starts among files that are about to go.
    entries = sorted(entries, key=lambda entry: entry.name == LOCK)
    sight = sight_of(folder)
    has_library = any(entry.name.endswith(".so") for entry in entries)
    if needs_library_unused and has_library and sight is Sight.NETWORK:
        verdict = Verdict("unknown", "a job on another host may have its library loaded")
    else:
        verdict = Verdict("dead", reason)
    judge = partial(_judge, entries, names, sight, holdings, verdict)
    return Leftover(entries, judge, sight, folder if is_cache else None)


def _products(found: list[Entry]) -> list[Entry]:
    recipe = next((entry.read(_LARGEST_RECIPE) for entry in found if entry.name == _RECIPE and entry.is_file), "")
    if "-DTORCH_EXTENSION_NAME=" not in recipe:
        return []
    products = _BOOKKEEPING.union(_TARGET.findall(recipe))
    return [entry for entry in found if entry.name in products and entry.is_file]


def _judge(
    entries: list[Entry], names: set[str], sight: Sight, holdings: Holdings, otherwise: Verdict, census: Census
) -> Verdict:
    folder = entries[0].folder
    with folder.opened() as descriptor:
        if os.fstat(descriptor).st_uid != os.geteuid() or not all(entry.is_mine for entry in entries):
            return Verdict("unknown", "another user has built in it")
    for entry in entries:
        if entry.name == LOCK and (lock := judge_lock(entry, holdings, census)).owner != "dead":
            return Verdict(lock.owner, f"its lock is not dead: {lock.reason}")
    files = [entry for entry in entries if entry.is_file]
    verdict = at_work(folder, census) or in_use(files, sight, census) or otherwise
    if verdict.owner == "dead" and set(folder.names()) != names:
        raise Changed
    return verdict
