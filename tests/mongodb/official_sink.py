"""An HTTPS sink that reads requests with the official CloudEvents and Standard Webhooks libraries.

Usage: official_sink.py CERTIFICATE KEY CA SIGNING_KEY...
It demands a client certificate, prints its port, and then one line of JSON for each request.
"""

import json
import ssl
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from cloudevents.core.base import BaseCloudEvent
from cloudevents.core.bindings.http import HTTPMessage, from_http_event
from cloudevents.core.formats.json import JSONFormat
from standardwebhooks.webhooks import Webhook

certificate, key, ca, *signing_keys = sys.argv[1:]


def read_events(headers: dict[str, str], body: bytes) -> list[BaseCloudEvent]:
    if headers["content-type"] == "application/cloudevents-batch+json":
        return [JSONFormat().read(None, json.dumps(item)) for item in json.loads(body)]
    return [from_http_event(HTTPMessage(headers, body))]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        headers = {name.lower(): value for name, value in self.headers.items()}
        body = self.rfile.read(int(headers["content-length"]))
        for signing_key in signing_keys:
            Webhook(signing_key).verify(body, headers)
        events = [
            {**event.get_attributes(), "data": event.get_data()}
            for event in read_events(headers, body)
        ]
        self.send_response_only(204)
        self.end_headers()
        print(json.dumps(events, default=str), flush=True)


context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
context.load_cert_chain(certificate, key)
context.load_verify_locations(ca)
context.verify_mode = ssl.CERT_REQUIRED
server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
server.socket = context.wrap_socket(server.socket, server_side=True)
print(server.server_port, flush=True)
server.serve_forever()
