"""Where torch builds its extensions."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping

from stallwatch.cleanup.places import Folder

LOCK = "lock"
_PER_PYTHON = re.compile(r"py\d+[a-z]*_(cpu|cu|rocm|xpu)\w*")


def extension_root(environment: Mapping[str, str], cwd: str) -> str:
    home = environment.get("HOME") or os.path.expanduser("~")
    cache = environment.get("XDG_CACHE_HOME") or os.path.join(home, ".cache")
    return os.path.join(cwd, environment.get("TORCH_EXTENSIONS_DIR") or os.path.join(cache, "torch_extensions"))


def extension_folders(roots: Iterable[str]) -> Iterator[Folder]:
    for root in map(Folder, dict.fromkeys(roots)):
        for name in root.names():
            folder = root.child(name)
            yield from map(folder.child, folder.names()) if _PER_PYTHON.fullmatch(name) else [folder]
