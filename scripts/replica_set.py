"""The steps of with-mongod.sh that need a MongoDB client, which the server's package lacks."""

import socket
import sys
import time
from typing import Any

from pymongo import MongoClient

ELECTION_TIMEOUT_SECONDS = 120


def print_free_port(address: str) -> None:
    with socket.create_server((address, 0)) as server:
        print(server.getsockname()[1])


def initiate(host: str) -> None:
    client: MongoClient[dict[str, Any]] = MongoClient(host, directConnection=True)
    with client:
        config = {"_id": "pulse", "members": [{"_id": 0, "host": host}]}
        client.admin.command("replSetInitiate", config)
        deadline = time.monotonic() + ELECTION_TIMEOUT_SECONDS
        while not client.admin.command("hello")["isWritablePrimary"]:
            if time.monotonic() > deadline:
                sys.exit(f"{host} did not become primary")
            time.sleep(0.05)


if __name__ == "__main__":
    {"free-port": print_free_port, "initiate": initiate}[sys.argv[1]](sys.argv[2])
