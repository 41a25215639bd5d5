"""A Pulse handler in Python, with the standard library alone.

Usage: python handler.py [PORT]
"""

import json
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

# An event can come twice. A real service records the id in the same transaction as its work.
billed: set[str] = set()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"  # keeps the connection open

    def do_POST(self) -> None:
        event_id = unquote(self.headers["ce-id"])
        order = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if not isinstance(order, dict) or "orderId" not in order:
            # 422 makes a dead letter at once. An exception, or a 500, would be retried.
            return self.answer(422, b"no orderId")
        if event_id not in billed:
            billed.add(event_id)
            sys.stdout.write(f"billed order {order['orderId']}\n")
            sys.stdout.flush()
        self.answer(200, b"")

    def answer(self, status: int, body: bytes) -> None:
        self.send_response(status)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


ThreadingHTTPServer.request_queue_size = 128  # the default of 5 is below a worker's 16 calls
server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1]) if sys.argv[1:] else 8000), Handler)
print(f"listening on port {server.server_port}", flush=True)
server.serve_forever()
