"""Where a shell runs several scripts, lets $STALLWATCH_CHECKPOINT name none but a script's own checkpoint.

A script is known by its signature: the checksum of its command, a colon, and three digits for each of its words.
The words tell which script it was when the command has changed, by an edit or by a date in it.
"""

from __future__ import annotations

import os
import sys

from . import script, stores

SIGNATURE_VARIABLE = "STALLWATCH_COMMAND"  # of the outermost script above a process

_CHECKPOINT = "STALLWATCH_CHECKPOINT"
_MAX_WORDS = 80
_PICKS_A_TRAINING = {"SEED", "FOLD", "STAGE", "PHASE", "TRIAL", "SPLIT", "TASK", "DATASET", "MODEL", "CONFIG", "LR"}


def offer_own_checkpoint() -> None:
    """Give an earlier script its own last checkpoint or none, and one that starts after the writer has ended none.

    In doubt the variable stays: the script may be another rank of the same training.
    """
    facts = script.describe()
    if not facts:
        return
    me = os.environ[SIGNATURE_VARIABLE] = signature(facts["script"], facts["name"])
    writer, *others = os.environ.get("STALLWATCH_WRITERS", "").split("\n")
    if not writer or _CHECKPOINT not in os.environ:
        return
    offers = {**dict(line.partition(" ")[::2] for line in others), writer: os.environ[_CHECKPOINT]}
    directory, key = os.path.dirname(offers[writer]), os.environ.get("STALLWATCH_STORE", "")
    mark = os.path.join(stores.PREVIOUS, f"ended-{os.environ['STALLWATCH_JOB']}")
    matches = [each for each in (me, facts["script"]) if each in offers][:1]
    if not matches:
        if any(os.path.exists(os.path.join(each, stores.PREFIX + key, mark)) for each in stores.ancestors(directory)):
            del os.environ[_CHECKPOINT]
            return
        matches = _most_alike(me, list(offers)) if any(":" in each for each in offers if each != writer) else []
    if matches == [writer]:
        import atexit

        atexit.register(mark_end, directory, key, mark, os.getpid())
    elif len(matches) == 1 and offers[matches[0]]:
        os.environ[_CHECKPOINT] = offers[matches[0]]
    elif matches:
        del os.environ[_CHECKPOINT]


def signature(checksum: str, name: str) -> str:
    variables = sorted(f"{key}={value}" for key, value in os.environ.items() if _picks_a_training(key))
    # An argument counts together with the one before it: `--seed 1 --fold 2` is not `--seed 2 --fold 1`.
    arguments = getattr(sys, "argv", [""])
    words = [name, *variables, *(" ".join(arguments[at : at + 2]) for at in range(len(arguments) - 1))][:_MAX_WORDS]
    return f"{checksum}:" + "".join(f"{int.from_bytes(os.fsencode(word), 'big') % 4093:03x}" for word in words)


def _picks_a_training(variable: str) -> bool:
    return not _PICKS_A_TRAINING.isdisjoint(variable.split("_")) and not variable.startswith(("SLURM_", "STALLWATCH_"))


def _most_alike(me: str, signatures: list[str]) -> list[str]:
    """Of the signatures with this script's name, return those that differ from it in the fewest words."""
    own = _words(me)
    distances = {each: len({*own} ^ {*_words(each)}) for each in signatures if _words(each)[:1] == own[:1]}
    return [each for each, distance in distances.items() if distance == min(distances.values())]


def _words(signature: str) -> list[str]:
    digits = signature.partition(":")[2]
    return [digits[at : at + 3] for at in range(0, len(digits), 3)]


def mark_end(directory: str, key: str, mark: str, pid: int) -> None:
    try:
        if key and pid == os.getpid():
            os.makedirs(os.path.join(stores.make(stores.places(directory, os.getcwd())[0], key), mark), exist_ok=True)
    except (OSError, IndexError):
        return
