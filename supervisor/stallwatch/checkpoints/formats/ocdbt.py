"""The files of Orbax's key-value store: runs of tree nodes and zstd frames, each of which shows its own end."""

import io
import itertools
from collections.abc import Iterator

from stallwatch.checkpoints.formats.reading import Torn, open_regular, size_of

_NODE_MAGIC = b"\x0c\xdb"  # two more bytes and the node's length follow
_NODE_HEADER = 12
_ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
_RUN_LENGTH_BLOCK = 1
_QUICK_READS = 256  # about 32 MiB of arrays


def check(path: str, thorough: bool) -> None:
    """Follows the headers until they end, turn unknown or, unless `thorough`, become too many."""
    with open_regular(path) as file:
        size = size_of(file)
        if not size:
            raise Torn("is empty")
        for end in itertools.islice(_ends(file, size), None if thorough else _QUICK_READS):
            if end > size:
                raise Torn(f"is cut short: it has {size:,} bytes and its headers say at least {end:,}")


def _ends(file: io.BufferedReader, size: int) -> Iterator[int]:
    at = 0
    while at < size:
        file.seek(at)
        head = file.read(_NODE_HEADER)
        if head.startswith(_NODE_MAGIC):
            at += max(_NODE_HEADER, int.from_bytes(head[4:], "little"))
        elif len(head) <= len(_ZSTD_MAGIC) and _ZSTD_MAGIC.startswith(head):
            at = size + 1
        elif head.startswith(_ZSTD_MAGIC):
            flags = head[4]
            single_segment = flags >> 5 & 1
            at += 6 - single_segment + (0, 1, 2, 4)[flags & 3] + (single_segment, 2, 4, 8)[flags >> 6]
            is_last = False
            while not is_last:
                file.seek(at)
                block = int.from_bytes(file.read(3), "little")
                is_last = bool(block & 1)
                at += 3 + (1 if block >> 1 & 3 == _RUN_LENGTH_BLOCK else block >> 3)
                yield at
            at += flags & 4  # the flag's value is also the checksum's length
        else:
            return
        yield at
