"""A file server on loopback that fails as real ones do."""

import http.server
import threading
from contextlib import contextmanager

FAULTS = ["503", "429", "drop", "cut", "short", "garble", "stall"]


class Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def do_GET(self):
        server, (name, mark, query) = self.server, self.path.partition("?")
        fault, path = server.next_fault(name), server.folder / name.lstrip("/")
        if fault in ("drop", "stall"):
            if fault == "stall":
                self.rfile.read(1)  # Until the client hangs up.
            self.close_connection = True
        elif fault in ("503", "429"):
            self.answer(int(fault))
        elif server.query and mark + query != server.query:
            self.answer(403)
        elif not path.is_file():
            self.answer(404)
        elif server.ranges and "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            body = path.read_bytes()[first : last + 1]
            self.answer(206 if body else 416, body, fault)
        else:
            self.answer(200, path.read_bytes(), fault)

    def answer(self, status, body=b"", fault=None):
        half = len(body) // 2
        if fault == "garble" and body:
            body = body[:half] + bytes([body[half] ^ 1]) + body[half + 1 :]
        self.send_response(status)
        self.send_header("Content-Length", half if fault == "short" else len(body))
        self.end_headers()
        self.wfile.write(body[:half] if fault in ("cut", "short") else body)
        self.close_connection = fault == "cut"


class Server(http.server.ThreadingHTTPServer):
    def __init__(self, folder, faults, every, ranges, query):
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.faults, self.every, self.ranges, self.query = folder, faults, every, ranges, query
        self.url, self.requests, self.failures = f"http://127.0.0.1:{self.server_port}", [], []
        self.counting = threading.Lock()

    def next_fault(self, name):
        """Every so many requests fail, in each of the given ways in turn."""
        with self.counting:
            self.requests.append(name)
            if not self.faults or (len(self.requests) - 1) % self.every:
                return None
            self.failures.append(self.faults[len(self.failures) % len(self.faults)])
            if self.failures[-1] == "stall" and self.failures.count("stall") > 1:
                self.failures[-1] = "drop"  # Stalls take time, and one shows as much as many.
            return self.failures[-1]

    def handle_error(self, *_):
        """Clients hang up on purpose."""


@contextmanager
def serving(folder, faults=(), every=1, ranges=True, query=""):
    with Server(folder, faults, every, ranges, query) as server:
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
