"""The demo's billing service: prints each event that is posted to it. Its first line is its URL."""

import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Billing(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        body = self.rfile.read(int(self.headers["content-length"])).decode()
        # One write, so that the lines of concurrent calls stay whole.
        sys.stdout.write(f"{self.headers['ce-type']} {self.headers['ce-id']} {body}\n")
        sys.stdout.flush()
        self.send_response(204)
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128


if __name__ == "__main__":
    address = sys.argv[1]
    with Server((address, 0), Billing) as server:
        print(f"http://{address}:{server.server_port}/events", flush=True)
        server.serve_forever()
