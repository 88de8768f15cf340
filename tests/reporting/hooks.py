"""A webhook receiver on loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Hook(ThreadingHTTPServer):
    """Answers with each of `replies` in turn, and then the last for ever: a status, "hang" or "trickle"."""

    daemon_threads = True

    def __init__(self, *replies):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.replies = list(replies or [200])
        self.requests = []
        self.released = threading.Event()
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}/hook/s3cr3t-path"
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    @property
    def bodies(self):
        return [body for _, _, body in self.requests]

    def __exit__(self, *failure):
        self.released.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        hook = self.server
        reply = hook.replies.pop(0) if len(hook.replies) > 1 else hook.replies[0]
        hook.requests.append(
            (self.path, self.headers, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        )
        if reply == "hang":
            hook.released.wait()
        elif reply == "trickle":
            while not hook.released.wait(0.02):
                self.wfile.write(b"H")
        else:
            self.send_response(reply)
            self.send_header("Location", "/elsewhere")
            self.send_header("Content-Length", "0")
            self.end_headers()

    def log_message(self, *arguments):
        pass
