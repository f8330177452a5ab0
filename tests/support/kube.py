"""A real Kubernetes API server on loopback. It has no node, so it judges manifests and runs nothing."""

import contextlib
import secrets
import ssl
import subprocess

import httpx
from processes import CONDA, background, eventually, unused_port


@contextlib.contextmanager
def api_server(folder):
    """Yields a client that may do everything."""
    store, peer, port = f"http://127.0.0.1:{unused_port()}", f"http://127.0.0.1:{unused_port()}", unused_port()
    token, key = secrets.token_hex(), folder / "accounts.key"
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    subprocess.run([CONDA / "bin" / "openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    etcd = {"data-dir": folder / "etcd", "listen-client-urls": store, "advertise-client-urls": store}
    etcd |= {"listen-peer-urls": peer}
    server = {"etcd-servers": store, "cert-dir": folder, "token-auth-file": folder / "tokens.csv", "secure-port": port}
    server |= {"bind-address": "127.0.0.1", "advertise-address": "127.0.0.1", "endpoint-reconciler-type": "none"}
    server |= {"service-account-key-file": key, "service-account-signing-key-file": key}
    server |= {"service-account-issuer": "https://127.0.0.1", "disable-admission-plugins": "ServiceAccount"}
    with contextlib.ExitStack() as stack:
        for name, options in (("etcd", etcd), ("kube-apiserver", server)):
            flags = (f"--{flag}={value}" for flag, value in options.items())
            stack.enter_context(background(CONDA / "bin" / name, *flags, log=folder / f"{name}.log"))
        eventually((folder / "apiserver.key").exists)
        trusted = ssl.create_default_context(cafile=folder / "apiserver.crt")
        headers = {"Authorization": f"Bearer {token}"}
        client = stack.enter_context(
            httpx.Client(base_url=f"https://127.0.0.1:{port}", headers=headers, verify=trusted)
        )

        def is_ready():
            with contextlib.suppress(httpx.TransportError):
                return client.get("/readyz").is_success and client.get("/api/v1/namespaces/default").is_success

        eventually(is_ready, 120)
        yield client
