"""Real Ray nodes, each with network, process and mount namespaces and simulated GPUs of its own."""

import contextlib
import os
import secrets
import shlex
import subprocess
import tempfile

import psutil
import pytest
from processes import BIN, ISOLATED, background, eventually
from sim import Machine

needs_namespaces = pytest.mark.skipif(not ISOLATED, reason="needs iproute2, and root or user namespaces")


def sh(*command):
    subprocess.run(list(map(str, command)), check=True)


class Cluster(contextlib.ExitStack):
    """This process is the machine at .254 of a bridge, with no GPU and no Ray of its own."""

    def __init__(self, folder, subnet):
        super().__init__()
        self.folder, self.subnet, self.bridge = folder, subnet, f"br{subnet}"
        self.head = f"{self.address(1)}:6379"
        self.client = f"ray://{self.address(1)}:10001"
        self.private = folder / "private"  # each node sees an empty folder here
        self.private.mkdir()
        self.nodes, self.machines = {}, {}

    def address(self, number):
        return f"10.{self.subnet}.0.{number}"

    def __enter__(self):
        from ray._raylet import AuthenticationTokenLoader

        sh("ip", "link", "add", self.bridge, "type", "bridge")
        self.callback(sh, "ip", "link", "del", self.bridge)
        sh("ip", "addr", "add", f"{self.address(254)}/24", "dev", self.bridge)
        sh("ip", "link", "set", self.bridge, "up")
        self.callback(AuthenticationTokenLoader.instance().reset_cache)
        patch = self.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(16))
        AuthenticationTokenLoader.instance().reset_cache()
        self._ray_folder = self.enter_context(tempfile.TemporaryDirectory(prefix="r"))
        return self

    def start(self, number, gpus, *flags, env=None):
        """Node 1 is the head."""
        machine = self.machines[number] = Machine(self.folder / f"node{number}", gpus)
        log, link = machine.log.with_name("ray.log"), f"v{secrets.token_hex(4)}"
        log.write_text("")
        role = [
            "--head",
            "--include-dashboard=false",
            f"--temp-dir={self._ray_folder}",
            "--ray-client-server-port=10001",
        ]
        command = [*machine.prefix, BIN / "ray", "start", "--block", "--num-cpus=4", "--object-store-memory=300000000"]
        command += ["--include-log-monitor=false"]
        command += [f"--node-ip-address={self.address(number)}", *(role if number == 1 else [f"--address={self.head}"])]
        script = f"""set -e
            mount -t tmpfs none {self.private}; mount -t tmpfs none {self._ray_folder}; cd /
            until ip link show eth0 >/dev/null 2>&1; do sleep 0.05; done
            ip link set lo up; ip addr add {self.address(number)}/24 dev eth0; ip link set eth0 up
            {shlex.join(map(str, [*command, *flags]))}
        """
        variables = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", "MARK": str(self.folder)} | (env or {})
        del variables["GLOO_SOCKET_IFNAME"]
        unshare = "unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc", "sh", "-c", script
        process = self.enter_context(background(*unshare, log=log, env=variables))
        [first] = eventually(psutil.Process(process.pid).children)
        sh("ip", "link", "add", link, "type", "veth", "peer", "name", "eth0", "netns", first.pid)
        sh("ip", "link", "set", link, "master", self.bridge, "up")
        self.nodes[number] = first, link
        eventually(lambda: "Ray runtime started" in log.read_text() or process.poll() is not None, 120)
        assert process.poll() is None, log.read_text()
        return machine

    def inside(self, number):
        """The prefix that runs a command on a node."""
        return ["nsenter", "--target", self.nodes[number][0].pid, "--net", "--pid", "--mount"]

    def kill(self, number):
        self.nodes[number][0].kill()

    def unplug(self, number):
        sh("ip", "link", "set", self.nodes[number][1], "nomaster")

    @contextlib.contextmanager
    def cut_off_from_here(self):
        """The nodes still reach each other, and this process reaches none of them."""
        route = "blackhole", f"{self.address(0)}/25"
        sh("ip", "route", "add", *route)
        yield
        sh("ip", "route", "del", *route)

    def plug(self, number):
        sh("ip", "link", "set", self.nodes[number][1], "master", self.bridge)
