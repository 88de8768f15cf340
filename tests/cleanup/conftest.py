import os
import shutil
import tempfile
from pathlib import Path

import pytest

from tests.cleanup.box import IS_ROOT, Box


@pytest.fixture
def box():
    # Not tmp_path, which a second user may not enter.
    with tempfile.TemporaryDirectory() as home:
        os.chmod(home, 0o755)
        box = Box(Path(home))
        yield box
        box.close()


@pytest.fixture
def server(box):
    """Puts the box's extension cache on FUSE. The result is the folder behind it, as another host would use it."""
    if not (IS_ROOT and shutil.which("bindfs") and os.path.exists("/dev/fuse")):
        pytest.skip("needs root, /dev/fuse and bindfs")
    behind = box.home / "server"
    behind.mkdir()
    box.cache.mkdir()
    mounted = box.run("bindfs", "-o", "attr_timeout=0,entry_timeout=0", behind, box.cache)
    assert mounted.returncode == 0, mounted.stderr
    return behind
