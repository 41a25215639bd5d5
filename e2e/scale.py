"""Measures the operator and pools. scale.sh runs it inside the cluster.

The operator is a release build in a process of its own. The workers are real pods of a debug build.
"""

import json
import os
import subprocess
import sys
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

from bson import Timestamp
from pymongo import MongoClient

PULSE, SERVER_URI, LOG, *WANTED = sys.argv[1:]
NODE_IP = "10.244.0.1"
IMAGE = "localhost/pulse:e2e"
SERVER: MongoClient[dict[str, Any]] = MongoClient(SERVER_URI)

Manifest = dict[str, Any]


def report(what: str, figure: float, unit: str) -> None:
    print(f"{what}: {figure:.1f} {unit}", flush=True)


def seconds_for(work: Callable[[], object]) -> float:
    began = time.monotonic()
    work()
    return time.monotonic() - began


def manifest(kind: str, name: str, spec: Manifest) -> Manifest:
    version = "pulse-operator.dev/v1alpha1"
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name}, "spec": spec}


def subscription(number: int, group: str, spec: Manifest) -> Manifest:
    name = f"topic-{number}"
    base = {"mongodb": {"secretRef": {"name": "mongodb"}}, "consumerGroup": group, "topic": name}
    return manifest("PulseSubscription", name, base | spec)


def pools_of(count: int, pools: int, replicas: int) -> list[Manifest]:
    """Subscriptions with no sink, as `pulse import` writes them."""
    names = [f"service-{number}" for number in range(pools)]
    members = [
        subscription(n, names[n % pools], {"workers": {"pool": names[n % pools]}})
        for n in range(count)
    ]
    return [manifest("PulseWorkerPool", name, {"replicas": replicas}) for name in names] + members


class Site:
    """A namespace and a database of one name, and the operator that serves them."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.operator: subprocess.Popen[bytes] | None = None

    def kubectl(self, *args: str, stdin: str = "") -> str:
        command = ["kubectl", "--namespace", self.name, *args]
        return subprocess.run(
            command, input=stdin, stdout=subprocess.PIPE, text=True, check=True
        ).stdout

    def start_operator(self, image: str = IMAGE) -> None:
        self.stop_operator()
        options = ["--worker-image", image, "--worker-image-pull-policy=Never", "--identity=scale"]
        options += ["--watch-namespaces", self.name, "--listen=127.0.0.1:0"]
        with Path(LOG).open("a") as log:
            self.operator = subprocess.Popen([PULSE, "operator", *options], stderr=log)

    def stop_operator(self) -> None:
        if self.operator:
            self.operator.terminate()
            self.operator.wait()

    def wait_rolled_out(self) -> None:
        command = [PULSE, "rollout", "status", "--all", "--timeout=1500", "--namespace", self.name]
        subprocess.run(command, stdout=subprocess.DEVNULL, check=True)

    def wait_status(self, name: str, field: str, value: int) -> None:
        self.kubectl(
            "wait", f"psub/{name}", f"--for=jsonpath={{.status.{field}}}={value}", "--timeout=120s"
        )

    def publish(self, topic: str) -> None:
        event = {
            "_id": str(uuid.uuid4()),
            "topic": topic,
            "data": {},
            "createdAt": datetime.now(UTC),
        }
        SERVER[self.name]["orionjs.pulse.events"].insert_one(event | {"sequence": Timestamp(0, 0)})

    def operator_file(self, name: str) -> str:
        assert self.operator
        return Path(f"/proc/{self.operator.pid}/{name}").read_text()

    def report_idle_load(self) -> None:
        def totals() -> tuple[float, float]:
            ticks = sum(map(int, self.operator_file("stat").split()[13:15]))
            return ticks / os.sysconf("SC_CLK_TCK"), SERVER.admin.command("serverStatus")[
                "network"
            ]["numRequests"]

        before = totals()
        time.sleep(60)
        cpu, commands = (
            (after - first) / 60 for first, after in zip(before, totals(), strict=True)
        )
        report("the operator's CPU while all is quiet", cpu * 100, "% of a core")
        report("commands of the operator and the workers", commands, "a second")
        operations = SERVER.admin.aggregate([{"$currentOp": {"idleConnections": True}}])
        report("their connections", sum(it.get("appName") == "pulse" for it in operations), "")

    def report_reactions(self, count: int) -> None:
        def store_version(name: str) -> None:
            self.kubectl(
                "patch", f"psub/{name}", "--type=merge", '--patch={"spec": {"configVersion": 1}}'
            )
            self.wait_status(name, "configVersion", 1)

        def backlog_age(number: int) -> float:
            name = f"topic-{number * count // 20}"
            time.sleep(number)
            self.publish(name)
            return seconds_for(lambda: self.wait_status(name, "backlog.total", 1))

        with ThreadPoolExecutor(20) as threads:
            report(
                "an event shows in the backlog, slowest of 20",
                max(threads.map(backlog_age, range(20))),
                "s",
            )
        slowest = max(seconds_for(partial(store_version, f"topic-{n}")) for n in range(5))
        report("a new version is stored, with two runs of kubectl, slowest of 5", slowest, "s")
        peak = next(
            line for line in self.operator_file("status").splitlines() if line.startswith("VmHWM")
        )
        report("the operator's peak memory", int(peak.split()[1]) * 1024 / 1e6, "MB")


@contextmanager
def installed(name: str, manifests: list[Manifest]) -> Iterator[Site]:
    site = Site(name)
    site.kubectl("create", "namespace", name)
    uri = SERVER_URI.replace("/?", f"/{name}?")
    site.kubectl("create", "secret", "generic", "mongodb", f"--from-literal=uri={uri}")
    site.kubectl(
        "create",
        "--filename=-",
        stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": manifests}),
    )
    site.start_operator()
    try:
        report("all are rolled out after", seconds_for(site.wait_rolled_out), "s")
        yield site
    finally:
        site.stop_operator()
        site.kubectl("delete", "namespace", name)


def adopted() -> None:
    """30 subscriptions in three pools of two pods."""
    with installed("adopted", pools_of(30, pools=3, replicas=2)) as site:
        # The connections that the start has opened are closed after two minutes.
        time.sleep(90)
        site.report_idle_load()


def pools() -> None:
    """2,000 subscriptions in 20 pools of one pod."""
    with installed("pools", pools_of(2000, pools=20, replicas=1)) as site:
        site.report_idle_load()
        site.report_reactions(2000)


def lone() -> None:
    """500 subscriptions with a Deployment each, and no pods."""
    with installed(
        "lone", [subscription(n, "lone", {"workers": {"replicas": 0}}) for n in range(500)]
    ) as site:
        site.report_idle_load()
        site.report_reactions(500)


class Sink(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["content-length"]))
        self.send_response_only(204)
        self.end_headers()


def upgrade() -> None:
    """A new image for 31 subscriptions with a pod each, of which 12 have two events a second."""
    sink, done = ThreadingHTTPServer((NODE_IP, 0), Sink), threading.Event()
    threading.Thread(target=sink.serve_forever, daemon=True).start()
    spec = {"sink": {"url": f"http://{NODE_IP}:{sink.server_port}/"}}
    with installed("upgrade", [subscription(n, "upgrade", spec) for n in range(31)]) as site:

        def publish() -> None:
            while not done.wait(0.5):
                for number in range(12):
                    site.publish(f"topic-{number}")

        threading.Thread(target=publish, daemon=True).start()
        time.sleep(10)
        site.start_operator(f"{IMAGE}-next")
        report("the upgrade takes", seconds_for(site.wait_rolled_out), "s")
        done.set()


def main() -> None:
    scenarios = {scenario.__name__: scenario for scenario in (adopted, upgrade, lone, pools)}
    if unknown := set(WANTED) - set(scenarios):
        sys.exit(f"there is no scenario {unknown.pop()}; choose among {', '.join(scenarios)}")
    for args in (["apply"], ["wait", "--for=condition=Established"]):
        Site("default").kubectl(*args, "--filename=crds")
    for name in WANTED or scenarios:
        print(f"\n{scenarios[name].__doc__}", flush=True)
        scenarios[name]()


main()
