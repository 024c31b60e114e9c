"""Runs the containers of manifests as they are written, each pod a host in a network namespace.

Host programs stand in for the images, dnsmasq for the cluster's DNS, and folders for volumes.
"""

import contextlib
import itertools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from programs import running
from support import COMMAND, ip, wait_until, write_files

GATEWAY = "10.78.0.1"
PROBE = """
import sys, grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest
from grpc_health.v1.health_pb2_grpc import HealthStub
with grpc.insecure_channel(sys.argv[1], [("grpc.enable_http_proxy", 0)]) as channel:
    sys.exit(HealthStub(channel).Check(HealthCheckRequest(service=sys.argv[2]), 5).status != 1)
"""


class Cluster:
    def __init__(self, folder, stack):
        self.folder, self.stack = folder, stack
        self.secrets, self.claims = {}, {}
        self._numbers = itertools.count(2)
        self._names = folder / "names"
        self._names.touch()
        (folder / "resolv.conf").write_text(f"nameserver {GATEWAY}\n")
        self._node = self._namespace("node")
        self.on_node = ["ip", "netns", "exec", self._node]
        ip("-n", self._node, "link add switch type bridge")
        ip("-n", self._node, f"address add {GATEWAY}/24 dev switch")
        ip("-n", self._node, "link set switch up")
        dns = ["dnsmasq", "--no-daemon", "--conf-file=/dev/null", "--no-resolv", "--no-hosts"]
        dns += ["--local=/#/", "--log-queries", f"--addn-hosts={self._names}"]
        self._dns = stack.enter_context(running([*self.on_node, *dns], folder / "dns.log"))
        wait_until(lambda: f"read {self._names}" in (folder / "dns.log").read_text())

    def pod(self, workload, name, *domains, annotations=None):
        number, namespace = next(self._numbers), self._namespace(name)
        address = f"10.78.0.{number}"
        ip("link add eth0 netns", namespace, f"type veth peer name p{number} netns", self._node)
        ip("-n", self._node, f"link set p{number} master switch up")
        ip("-n", namespace, f"address add {address}/24 dev eth0")
        ip("-n", namespace, "link set eth0 up")
        with open(self._names, "a") as names:
            names.writelines(f"{address} {each}\n" for each in (name, *domains))
        self._dns.send_signal(signal.SIGHUP)
        fields = {f"metadata.annotations['{k}']": v for k, v in (annotations or {}).items()}
        spec = workload["spec"]["template"]["spec"]
        return Pod(
            self,
            spec,
            namespace,
            address,
            fields | {"metadata.name": name, "status.podIP": address},
        )

    def lookups(self, name):
        return (self.folder / "dns.log").read_text().count(f"query[A] {name} ")

    def _namespace(self, name):
        name = f"feedline-{os.getpid()}-{name}"
        ip("netns add", name)
        self.stack.callback(ip, "netns delete", name)
        ip("-n", name, "link set lo up")
        return name


class Pod:
    def __init__(self, cluster, spec, namespace, address, fields):
        self._cluster, self._spec, self._fields = cluster, spec, fields
        self.name, self.address, self.processes = fields["metadata.name"], address, {}
        self.containers = {
            c["name"]: c for c in spec.get("initContainers", []) + spec["containers"]
        }
        script = 'mount --bind "$1" /etc/resolv.conf && hostname "$2" && shift 2 && exec "$@"'
        self.inside = ["ip", "netns", "exec", namespace, "unshare", "--uts", "sh", "-c", script]
        self.inside += ["-", cluster.folder / "resolv.conf", self.name]

    def start(self, name):
        container, cluster = self.containers[name], self._cluster
        variables = {e["name"]: self._value(e, container) for e in container["env"]}
        words = container.get("command", COMMAND) + container.get("args", [])
        words = [re.sub(r"\$\((\w+)\)", lambda m: variables[m[1]], word) for word in words]
        for path, folder in self._mounts().items():
            words = [re.sub(f"(^|=){path}(?=/|$)", rf"\g<1>{folder}", word) for word in words]
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        environment = os.environ | {"PATH": path, "FEEDLINE_LOG_FORMAT": "json"} | variables
        started = running(
            [*self.inside, *words], self.log(name), env=environment, cwd=cluster.folder
        )
        self.processes[name] = cluster.stack.enter_context(started)
        cluster.stack.callback(self.stop, name)
        return self

    def wait_ready(self, name):
        for kind in ("startupProbe", "readinessProbe", "livenessProbe"):
            if probe := self.containers[name].get(kind, {}).get("grpc"):
                command = [*self._cluster.on_node, sys.executable, "-c", PROBE]
                command += [f"{self.address}:{probe['port']}", probe.get("service", "")]
                wait_until(lambda: self._passes(name, command), 120)  # noqa: B023

    def stop(self, name):
        """Gives the exit status, or None if the grace period ran out."""
        self.processes[name].terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            return self.processes[name].wait(self._spec.get("terminationGracePeriodSeconds", 30))

    def log(self, name):
        return self._cluster.folder / f"{self.name}-{name}.log"

    def _passes(self, name, probe):
        assert self.processes[name].poll() is None, self.log(name).read_text()
        return subprocess.run(probe, capture_output=True).returncode == 0

    def _mounts(self):
        claims = {
            volume["name"]: self._cluster.claims[volume["persistentVolumeClaim"]["claimName"]]
            for volume in self._spec["volumes"]
            if "persistentVolumeClaim" in volume
        }
        for volume in filter(lambda volume: "secret" in volume, self._spec["volumes"]):
            name = volume["secret"]["secretName"]
            files = self._cluster.secrets[name]
            claims[volume["name"]] = write_files(self._cluster.folder / name, files)
        mounts = [m for each in self.containers.values() for m in each.get("volumeMounts", ())]
        return {m["mountPath"]: claims[m["name"]] for m in mounts if m["name"] in claims}

    def _value(self, variable, container):
        match variable.get("valueFrom"):
            case {"secretKeyRef": {"name": name, "key": key}}:
                return self._cluster.secrets[name][key]
            case {"fieldRef": {"fieldPath": path}}:
                return self._fields[path]
            case {"resourceFieldRef": {"resource": "requests.cpu"}}:
                return container["resources"]["requests"]["cpu"]
        return variable["value"]
