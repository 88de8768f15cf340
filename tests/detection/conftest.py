import socket
import sys
import threading

import pytest

from tests.support import JOBS


@pytest.fixture
def behaving(bench):
    """The command of a job that behaves in a named way, with a server on loopback for it to send to."""
    server = socket.create_server(("127.0.0.1", 0))
    bench.environment["SINK_PORT"] = str(server.getsockname()[1])
    (bench.folder / "run").mkdir()

    def swallow():
        try:
            with server.accept()[0] as link:
                while link.recv(1 << 16):
                    pass
        except OSError:
            return

    threading.Thread(target=swallow, daemon=True).start()
    with server:
        yield lambda name, seconds=0: [sys.executable, JOBS / "behaviours.py", name, seconds]
        server.shutdown(socket.SHUT_RDWR)
