"""A real Docker engine of the test's own, with no network but that of the test."""

import contextlib
import io
import os
import shutil
import sys
import tarfile
import tempfile

import docker
import pytest
from processes import ISOLATED, ROOT, background, eventually

needs_docker = pytest.mark.skipif(
    not (shutil.which("dockerd") and ISOLATED and os.getuid() == 0),
    reason="needs dockerd, root, and the network namespace of tests/loopback",
)

IMAGE = "this-machine"
_SYSTEM = "/usr/bin", "/usr/lib", "/usr/lib64", "/usr/share", "/etc/passwd"
# The image is empty. A container borrows this machine's programs, Python and checkout.
BORROWED = {path: {"bind": path, "mode": "ro"} for path in (*_SYSTEM, str(ROOT), sys.prefix, sys.base_prefix)}


@contextlib.contextmanager
def engine(log):
    """Yields its client."""
    with tempfile.TemporaryDirectory() as folder:  # A socket's path must be short.
        address = f"unix://{folder}/socket"
        options = {"host": address, "data-root": f"{folder}/data", "exec-root": f"{folder}/run", "bridge": "none"}
        options |= {"pidfile": f"{folder}/pid", "iptables": "false", "ip-forward": "false", "storage-driver": "vfs"}
        flags = (f"--{name}={value}" for name, value in options.items())
        with background("unshare", "--mount", "dockerd", *flags, log=log) as daemon:  # Its mounts end with it.

            def connect():
                assert daemon.poll() is None, log.read_text()
                with contextlib.suppress(docker.errors.DockerException):
                    return docker.DockerClient(address, timeout=120)

            client = eventually(connect)
            try:
                client.api.import_image_from_data(_empty_root(), repository=IMAGE)
                yield client
            finally:
                for container in client.containers.list(all=True):
                    container.remove(force=True)
                daemon.terminate()
                daemon.wait(60)


def _empty_root():
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name in ("/bin", "/sbin", "/lib", "/lib64", "/tmp", "/usr", "/usr/sbin"):
            archive.add(name, recursive=False)
    return packed.getvalue()
