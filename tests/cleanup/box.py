"""A host of a test's own: private /dev/shm, home and pids. Whatever runs in it ends with it."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from textwrap import dedent

import psutil
import pytest

from tests.support import STALLWATCH, job_environment, wait_for

IS_ROOT = os.geteuid() == 0
NOBODY = 65534
NEW_PIDS = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child"]
DRIVER = Path(__file__).with_name("driver.py")
# What torch's builder does.
HOLD_LOCK = "fd = os.open(sys.argv[1], os.O_CREAT | os.O_EXCL)"
# No descriptor is left, as with a tensor: Python's own mmap would keep one.
MAP = """
    import ctypes
    fd = os.open(sys.argv[1], os.O_RDWR | os.O_CREAT)
    os.ftruncate(fd, 32)
    ctypes.CDLL(None).mmap(None, ctypes.c_size_t(32), 3, 1, fd, ctypes.c_long(0))
    os.close(fd)
"""

needs_root = pytest.mark.skipif(not IS_ROOT, reason="needs a second user, or a mount that only root may make")


def plant(path, content="", age=10, mode=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    if mode:
        path.chmod(mode)
    return aged(path, age)


def aged(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)
    return path


def kept(result):
    return {os.path.basename(item["path"]): item["reason"] for item in result["kept"]}


class Box:
    def __init__(self, home):
        self.home = home
        self.cache = home / "extensions"
        self.environment = job_environment(
            HOME=home, XDG_CACHE_HOME=home / "xdg", TORCH_EXTENSIONS_DIR=self.cache, TMPDIR=home
        )
        for name in ("KUBERNETES_SERVICE_HOST", "STALLWATCH_POLICY"):
            self.environment.pop(name, None)
        self._started = []
        unshare = NEW_PIDS if IS_ROOT else [*NEW_PIDS, "--map-root-user"]
        # The shell stays as pid 1, which reaps orphans.
        script = "mount -t tmpfs tmpfs /dev/shm && echo ready && { sleep infinity & wait; }"
        self._outer = subprocess.Popen([*unshare, "sh", "-c", script], stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        assert self._outer.stdout.readline() == b"ready\n"
        self._init = psutil.Process(self._outer.pid).children()[0]
        self.shm = Path(f"/proc/{self._init.pid}/root/dev/shm")

    def close(self):
        self._init.kill()
        for process in (*self._started, self._outer):
            process.communicate()

    def inside(self, *command):
        user = [] if IS_ROOT else ["--user", "--preserve-credentials"]
        enter = ["nsenter", "--target", self._init.pid, "--mount", "--pid", *user, "env", "-C", self.home]
        return [str(part) for part in (*enter, *command)]

    def run(self, *command, **options):
        return subprocess.run(self.inside(*command), capture_output=True, text=True, env=self.environment, **options)

    def start(self, *command):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._started.append(subprocess.Popen(self.inside(*command), env=self.environment, **pipes))
        return self._started[-1]

    def python(self, code, *arguments, within=()):
        """Runs the code and stays alive. `inner_pid` is its pid as it sees it."""
        program = f"import os, sys\n{dedent(code)}\nprint(os.getpid(), flush=True)\nsys.stdin.read()"
        process = self.start(*within, sys.executable, "-c", program, *arguments)
        process.inner_pid = int(process.stdout.readline())
        return process

    def kill(self, process):
        """The whole tree, with no chance for any of it to tidy up."""
        _kill(psutil.Process(process.pid).children(recursive=True))
        process.kill()

    def kill_orphans(self):
        _kill([process for process in self._init.children() if process.name() != "sleep"])

    def segments(self):
        return sorted(os.listdir(self.shm))

    def _call(self, name, within=(), **arguments):
        done = self.run(*within, sys.executable, DRIVER, name, input=json.dumps(arguments, default=str))
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    def sweep(self, **request):
        return self._call("sweep", **{"settings": {}, "environment": self.environment, "cwd": self.home, **request})

    def owner(self, path, waiters=(), holdings=None, **options):
        return self._call("owner", path=path, waiters=waiters, holdings=holdings, **options)

    def record(self, *processes, earlier=None):
        return self._call("record", pids=[process.inner_pid for process in processes], earlier=earlier)

    def clean(self, *arguments):
        return self.run(*STALLWATCH, "clean", *arguments)


def _kill(processes):
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in reversed(processes):
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
    wait_for(lambda: not any(map(_lives, processes)), "the processes to end")


def _lives(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False
