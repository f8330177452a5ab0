"""gcsfs against a small server on loopback, which answers uploads as GCS does."""

import base64
import hashlib
import http.server
import json
import threading

import pytest

from prefect_gpusafe import StorageError
from prefect_gpusafe.checkpoints import storage

CONTENT = b"the weights"


@pytest.fixture
def bucket(monkeypatch, shorten):
    """Its `answers` say what becomes of each upload: "whole", "damaged" or "forbidden"."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            fate = server.answers.pop(0)
            digest = hashlib.md5(CONTENT if fate == "whole" else CONTENT[::-1]).digest()
            stored = {"name": "file", "size": str(len(CONTENT)), "md5Hash": base64.b64encode(digest).decode()}
            body = json.dumps({"error": {"code": 403, "message": "no"}} if fate == "forbidden" else stored).encode()
            self.send_response(403 if fate == "forbidden" else 200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    shorten(storage_retry_delays=(0, 0))
    # That feature would ask over gRPC what kind of bucket it is.
    monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")
    monkeypatch.setattr(storage, "CREDENTIALS", storage.Credentials())
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        options = {"token": "anon", "project": "tests", "endpoint_url": f"http://127.0.0.1:{server.server_port}"}
        server.url = f"{storage.normalize('gs://bucket/runs', options)}/file"
        yield server
        server.shutdown()


def test_an_upload_that_arrives_damaged_is_made_again(bucket, tmp_path):
    (tmp_path / "file").write_bytes(CONTENT)
    for send in (lambda: storage.upload(bucket.url, tmp_path / "file"), lambda: storage.write(bucket.url, CONTENT)):
        bucket.answers = ["damaged", "whole"]
        send()
        assert bucket.answers == []

    filesystem, path = storage.locate(bucket.url)
    bucket.answers = ["damaged", "whole"]
    filesystem.pipe_file(path, CONTENT)
    assert bucket.answers == ["whole"], "Left to itself, gcsfs takes the damaged one."


def test_denied_access_is_not_tried_again(bucket):
    bucket.answers = ["forbidden", "whole"]
    with pytest.raises(StorageError, match="Access is denied") as caught:
        storage.write(bucket.url, CONTENT)
    assert (caught.value.retryable, bucket.answers) == (False, ["whole"])
