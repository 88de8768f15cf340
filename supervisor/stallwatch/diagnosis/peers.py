"""Rules for hangs among the ranks: who waits, who is waited for, and where they disagree."""

import re
from collections.abc import Sequence

from stallwatch.diagnosis.endings import is_leaving
from stallwatch.diagnosis.hang_view import HangView, RankGroup, culprits_of, describe, one_per_group, ranks_of
from stallwatch.diagnosis.hints import at_epoch_end, batch_size_retry
from stallwatch.diagnosis.lost_helpers import lost_helper
from stallwatch.diagnosis.verdict import MAX_CULPRITS, conclude, culprit_at
from stallwatch.model.causes import KNOWN_CAUSES
from stallwatch.model.diagnosis import Culprit, Diagnosis, Remedy
from stallwatch.model.frames import evaluates, loads_checkpoint, name_of, reads_input, saves, user_frame
from stallwatch.model.ranks import name_ranks

_UNEVEN = "give every rank the same number of batches (DistributedSampler, drop_last=True), or use DDP's join()."
_FIND_KERNEL = "With CUDA_LAUNCH_BLOCKING=1 its rank stops at the line that launches it."
_NO_EVIDENCE = "Nothing shows why. Start from the stacks; if it stops there again, look at what that code was given."


def retried_alone(view: HangView) -> Diagnosis | None:
    """Diagnose ranks that restarted the loop with a smaller batch while the others did not."""
    if not (advice := batch_size_retry(view)):
        return None
    summary = "a new training loop began and then stopped" + (f": {describe(view.groups)}" if view.groups else "")
    found = conclude("rank-divergence" if view.size > 1 else "unknown", summary, one_per_group(view.groups), [advice])
    found.recurs = True
    return found


def left_early(view: HangView) -> Diagnosis | None:
    """Diagnose ranks that finished while the others still wait for them."""
    leaving = [group for group in view.awaited if is_leaving(group)]
    gone = [Culprit(left.rank, host) for host, left in view.departures if left.how == "clean"]
    if not view.waiting or not (leaving or gone) or len(leaving) < len(view.awaited):
        return None
    who = describe(leaving) if leaving else f"{name_ranks(culprit.rank or 0 for culprit in gone)} finished"
    culprits = [*culprits_of(leaving), *gone][:8] + one_per_group(view.waiting)
    advice = [f"Some ranks left the loop before the others. Decide to stop on all ranks at once, and {_UNEVEN}"]
    found = conclude("rank-divergence", who + view.while_others_wait(), culprits, advice)
    found.recurs = at_epoch_end(view.evidence.reading)
    return found


def straggler(view: HangView) -> Diagnosis | None:
    """Blame the ranks that wait for no peer: it is they that hold the job up."""
    seen = [group for group in view.awaited if group.frames or group.busy or group.state]
    if not seen:
        return None
    loading = [group for group in seen if group.waits("loader") or reads_input(group.frames)]
    busy = [group for group in seen if group.busy]
    # A rank that queues for a lock is held up by whoever has it.
    blamed = busy or loading or [group for group in seen if not group.waits("lock")] or seen
    summary = describe(blamed) + view.while_others_wait()
    if busy:
        return conclude("busy-loop", summary, culprits_of(busy))
    if loading:
        return _input_stall(view, loading, summary)
    if any(group.waits("rendezvous") for group in view.groups):
        return conclude("rendezvous", summary, culprits_of(blamed))
    queued = any(group.pending and group.pending.on_gpu for group in view.waiting)
    cause = "collective-timeout" if queued else "unknown"
    return conclude(cause, summary, culprits_of(blamed), [_straggler_advice(view, blamed)])


def _input_stall(view: HangView, loading: Sequence[RankGroup], summary: str) -> Diagnosis:
    """Blame the line at which a loader worker is stuck, or else the line at which its rank waits for data."""
    ranks = {rank for group in loading if group.waits("loader") for rank in group.ranks}
    stuck = [group for group in view.worker_groups if group.in_own_code and ranks.intersection(group.ranks)]
    in_workers = [culprit for culprit in culprits_of(stuck) if culprit.rank in ranks and culprit.file]
    named = {culprit.rank for culprit in in_workers}
    culprits = in_workers + [culprit for culprit in culprits_of(loading) if culprit.rank not in named]
    advice = KNOWN_CAUSES["input-stall"].advice[: None if ranks else 1]  # the rest is about loader workers
    return conclude("input-stall", summary + (f"; {describe(stuck, limit=1)}" if stuck else ""), culprits, advice)


def _straggler_advice(view: HangView, blamed: Sequence[RankGroup]) -> str:
    group = blamed[0]
    if saves(group.frames):
        alone = " alone" if view.waiting and not any(saves(other.frames) for other in view.waiting) else ""
        return (
            f"The save on {ranks_of([group])}{alone} does not end: check the storage, and that it needs no other rank."
        )
    if loads_checkpoint(group.frames) or group.state == "D":
        return "A read or write does not return: check the storage, and the kernel's log on that host."
    if group.waits("lock"):
        return "A live process holds that lock, perhaps in another job: find it with lslocks or fuser."
    if advice := lost_helper(view, group):
        return advice
    return f"The others only wait for {ranks_of(blamed)}: start from that line." if view.waiting else _NO_EVIDENCE


def rendezvous(view: HangView) -> Diagnosis | None:
    joining = [group for group in view.waiting if group.waits("rendezvous")]
    if not joining:
        return None
    absent = f", and only {view.size - view.unseen} of {view.size} ranks are in sight" if view.unseen else ""
    return conclude("rendezvous", describe(view.groups) + absent)


def disagreement(view: HangView) -> Diagnosis | None:
    """Diagnose ranks that all wait, but not for the same thing."""
    groups = view.waiting
    if found := _endless_kernel(groups):
        return found
    recorded = {group.pending and (group.pending.name, group.pending.sequence) for group in groups}
    one_way = {group.call for group in groups} in ({"recv"}, {"send"})
    if one_way and not (view.unseen or view.awaited):
        return _pipeline_deadlock(groups)
    if len(groups) < 2 or (len(recorded) == 1 and None not in recorded and not one_way):
        return None
    saving = [group for group in groups if saves(group.frames)]
    if 0 < len(saving) < len(groups):
        return _alone_in_save(view, saving)
    found = conclude("rank-divergence", f"the ranks disagree: {describe(groups)}", one_per_group(groups))
    stepping = [group for group in groups if not _between_epochs(group)]
    if 0 < len(stepping) < len(groups):
        _add_uneven_batches(found, view, stepping)
    elif None in recorded and not any(group.waits("collective") for group in groups):
        return None  # a GPU runs behind its host, so ranks in one collective can stop at different syncs
    _blame_first_to_stray(found, groups)
    return found


def _endless_kernel(groups: Sequence[RankGroup]) -> Diagnosis | None:
    """Blame the ranks whose GPU has not reached the collective that the others' GPUs are in."""
    late = [group for group in groups if group.behind_kernel]
    # If none of the GPUs is known to be there, all may be in a collective that the hook does not time.
    is_known = all(group.pending is None for group in late)
    there = [group for group in groups if group.pending and (group.pending.started or is_known)]
    # In several process groups, one collective can be queued behind another.
    if not (late and there) or len({group.pending.group for group in groups if group.pending}) > 1:
        return None
    summary = f"the GPU of {ranks_of(late)} is held in an earlier kernel, while {describe(there, limit=2)}"
    return conclude("collective-timeout", summary, culprits_of(late), [f"A kernel does not end. {_FIND_KERNEL}"])


def _blame_first_to_stray(found: Diagnosis, groups: Sequence[RankGroup]) -> None:
    """Blame the ranks that first made a kind of call that the others did not. NCCL can run on past such a mismatch."""
    process_groups = {group.pending.group if group.pending and group.pending.on_gpu else None for group in groups}
    if None in process_groups or len(process_groups) > 1:
        return
    callers: dict[tuple[int, str], list[Culprit]] = {}
    for group in groups:
        for member in group.members:
            culprit = culprit_at(member.rank, member.host, user_frame(group.frames))
            for place in (each for each in member.process.collectives if each.group in process_groups):
                for name, sequence in place.first_calls.items():
                    callers.setdefault((sequence, name), []).append(culprit)
    size = sum(len(group.members) for group in groups)
    strays = sorted(call for call, ranks in callers.items() if call[0] and len(ranks) < size)
    if strays and len(callers[strays[0]]) <= size / 2 and all(call[0] > strays[0][0] for call in strays[1:]):
        (sequence, name), culprits = strays[0], callers[strays[0]]
        found.culprits = culprits[:MAX_CULPRITS]
        strayed = name_ranks(culprit.rank or 0 for culprit in culprits)
        found.summary += f" They parted at call {sequence}, {name} on {strayed} alone."


def _pipeline_deadlock(groups: Sequence[RankGroup]) -> Diagnosis:
    verb, missing = ("receive", "sends") if groups[0].call == "recv" else ("send", "receives")
    advice = [
        f"Every stage waits to {verb} and none {missing}, so they wait for one another. Check that the stages "
        "agree on the number of micro-batches, and that each recv has its send in the same order."
    ]
    culprits = one_per_group(groups) if groups[1:] else groups[0].culprits()
    return conclude("rank-divergence", f"the ranks all wait to {verb}: {describe(groups)}", culprits, advice)


def _add_uneven_batches(found: Diagnosis, view: HangView, stepping: Sequence[RankGroup]) -> None:
    """Add the advice for a job in which only `stepping` are still in the epoch."""
    evaluating = any(evaluates(group.frames) for group in view.waiting)
    # A bar skips steps that come fast, so the count alone may miss the end of an epoch.
    in_backward = any(re.search("backward|gradient", group.call) for group in stepping)
    if not (at_epoch_end(view.evidence.reading) or (in_backward and evaluating)):
        found.advice.append(f"If this is the end of an epoch, the batches may be uneven: {_UNEVEN}")
        return
    found.recurs = True
    found.advice = [
        f"This looks like uneven batches at the end of an epoch, with more for {ranks_of(stepping)} than for the rest. "
        "If so, it is likely to recur at the same step.",
        f"To mend it, {_UNEVEN}",
    ]
    if evaluating:
        found.advice.append("If the batches are even, check that every rank evaluates, and at the same step.")


def _between_epochs(group: RankGroup) -> bool:
    named = any(re.search("epoch_end|end_of_epoch|end_epoch", name_of(frame)) for frame in group.frames)
    return named or "barrier" in group.call or evaluates(group.frames)


def _alone_in_save(view: HangView, saving: Sequence[RankGroup]) -> Diagnosis:
    others = [group for group in view.waiting if not saves(group.frames)]
    summary = f"only {ranks_of(saving)} entered the save: {describe([*saving, *others])}"
    advice = [
        f"The save holds a collective, and {ranks_of(saving)} went into it alone. Call the save on every rank, and "
        "keep the test of the rank for the write itself."
    ]
    if at_epoch_end(view.evidence.reading) and all("barrier" in group.call for group in saving):
        advice.append(f"If every rank does call it, some may have had fewer batches in this epoch: {_UNEVEN}")
    found = conclude("rank-divergence", summary, one_per_group([*saving, *others]), advice)
    if view.evidence.has_checkpoint is False:
        found.recurs = True
        found.advice[0] += " No earlier save was found, so it is likely to recur."
    return found


def same_collective(view: HangView) -> Diagnosis | None:
    """Diagnose a collective that every rank has entered and that does not end: the fault is between them."""
    groups = view.waiting
    if not groups or view.awaited or view.unseen or not all(one.waits("collective") or one.pending for one in groups):
        return None
    advice = [
        "No rank is missing, so look between them: run nccl-tests on these nodes, and set NCCL_DEBUG=WARN.",
        "Ranks also look alike when they pass different shapes or groups: TORCH_DISTRIBUTED_DEBUG=DETAIL checks that.",
    ]
    found = conclude("collective-timeout", f"every rank waits at the same point: {describe(groups)}", advice=advice)
    if _first_nccl_collective(view):
        found.advice[0] = (
            "It hangs in its first collective, which points at the link between the GPUs: try NCCL_P2P_DISABLE=1, "
            "and if that helps, have ACS or the IOMMU turned off."
        )
        found.remedies = [Remedy("NCCL_P2P_DISABLE=1", {"NCCL_P2P_DISABLE": "1"})]
    elif any(group.pending and group.pending.on_gpu and not group.pending.started for group in groups):
        found.advice[0] = (
            "Every rank has queued this collective, but a GPU may be held in an earlier kernel that does not end. "
            "With TORCH_NCCL_ENABLE_TIMING=1 the next report names that rank, or else shows that a link is at fault."
        )
        found.remedies = [Remedy("TORCH_NCCL_ENABLE_TIMING=1", {"TORCH_NCCL_ENABLE_TIMING": "1"})]
    return found


def _first_nccl_collective(view: HangView) -> bool:
    process = view.ranks[0].process
    nccl = view.gpus or "nccl" in " ".join((*process.native_frames, view.evidence.log)).lower()
    recorded = [call.sequence for call in process.collectives]
    first = max(recorded) <= 1 if recorded else view.evidence.reading.phase == "startup"
    return (
        bool(nccl) and first and not view.evidence.reading.step and process.environment.get("NCCL_P2P_DISABLE") != "1"
    )


def undecided(view: HangView) -> Diagnosis:
    if not any(group.frames for group in view.groups):
        advice = ["No stack could be read: `stallwatch doctor` says what that needs on this host."]
        return conclude("unknown", "the job makes no progress, and nothing shows where it stands", advice=advice)
    unseen = f"{view.unseen} of {view.size} ranks are out of sight: look at the other nodes."
    advice = [unseen if view.unseen else _NO_EVIDENCE]
    return conclude("unknown", f"the job makes no progress: {describe(view.groups)}", advice=advice)
