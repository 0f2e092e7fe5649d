"""What the tests of data share. Spawned workers import it, so it stays light."""

import contextlib
import http.server
import multiprocessing
import struct
import threading


class Items:
    def __init__(self, count, make):
        self.count, self.make = count, make

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.make(index)


def listed(batches):
    return [batch.tolist() for batch in batches]


def workers_alive():
    everyone = [*threading.enumerate(), *multiprocessing.active_children()]
    return [worker for worker in everyone if worker.name.startswith("singe-data")]


def idx_bytes(array):
    """A uint8 array as an IDX file."""
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


@contextlib.contextmanager
def serving(answer):
    """The address of a server on loopback. `answer(path)` gives status, headers and body."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self.path)
            self.send_response(status)
            for name, value in ({"Content-Length": len(body)} | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        def handle_error(self, *_):
            """A client that hangs up is part of several tests."""

    with Server(("127.0.0.1", 0), Handler) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
            thread.join()
