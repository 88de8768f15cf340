"""Which files the processes on this host have open for writing."""

import contextlib
import glob
import os
import stat


def open_for_writing() -> set[str]:
    paths = set()
    for descriptor in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            # The link's own mode tells how the file was opened, so no file system is touched.
            if os.lstat(descriptor).st_mode & stat.S_IWUSR:
                paths.add(os.readlink(descriptor))
    return paths
