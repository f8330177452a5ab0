"""Checkpoints on S3 servers on loopback: moto, and SeaweedFS where `weed` is on the PATH."""

import contextlib
import json
import os
import secrets
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import local
import pytest
import s3fs
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app
from prefect import flow
from processes import background, eventually
from werkzeug.serving import make_server

from flows import train
from prefect_gpusafe import Checkpoint, GPUSafeTaskRunner, StorageError, gpu_script, list_checkpoints
from prefect_gpusafe.checkpoints.format import RankSave
from prefect_gpusafe.checkpoints.writing import Writer, files_in
from prefect_gpusafe.cluster.local import LocalCluster
from prefect_gpusafe.node.checkpoint_service import Mirror

SERVERS = ["moto", pytest.param("seaweedfs", marks=pytest.mark.long)] if shutil.which("weed") else ["moto"]
KEYS = {"AWS_ACCESS_KEY_ID": "tester", "AWS_SECRET_ACCESS_KEY": secrets.token_hex(12)}

pytestmark = pytest.mark.usefixtures("cpus")


class Moto:
    """A server that notes requests, and lets a test answer some of them."""

    def __init__(self):
        self.requests, self.intercept = [], lambda method, path: None
        self._app = DomainDispatcherApplication(create_backend_app)

    def __call__(self, environ, respond):
        request = environ["REQUEST_METHOD"], environ["PATH_INFO"]
        self.requests.append(request)
        if status := self.intercept(*request):
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            respond(f"{status[0]} {status[1]}", [("Content-Type", "application/xml")])
            return [f"<Error><Code>{status[1]}</Code><Message>{status[1]}</Message></Error>".encode()]
        return self._app(environ, respond)


@contextlib.contextmanager
def bucket_at(port):
    """Yields the options that send a task's checkpoints there."""
    env = KEYS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}", "AWS_DEFAULT_REGION": "us-east-1"}
    env |= {"AWS_EC2_METADATA_DISABLED": "true", "AWS_MAX_ATTEMPTS": "1"}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        s3fs.S3FileSystem.clear_instance_cache()
        s3fs.S3FileSystem().mkdir(name := f"bucket-{secrets.token_hex(4)}")
        yield {"runner": GPUSafeTaskRunner(storage=f"s3://{name}/runs/"), "env": env}


@pytest.fixture
def moto():
    app = Moto()
    server = make_server("127.0.0.1", 0, app, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with bucket_at(server.port) as app.options:
        yield app
    server.shutdown()


@pytest.fixture
def seaweedfs(tmp_path):
    def listening():
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", 8333)):
            return True

    credentials = [{"accessKey": KEYS["AWS_ACCESS_KEY_ID"], "secretKey": KEYS["AWS_SECRET_ACCESS_KEY"]}]
    identity = {"name": "tester", "credentials": credentials, "actions": ["Admin", "Read", "Write", "List"]}
    (tmp_path / "s3.json").write_text(json.dumps({"identities": [identity]}))
    command = "weed", "server", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", f"-dir={tmp_path}", "-master.telemetry=false"
    volumes = "-master.volumeSizeLimitMB=64", "-volume.max=50"
    with background(*command, *volumes, "-s3", f"-s3.config={tmp_path}/s3.json", log=tmp_path / "log", cwd=tmp_path):
        eventually(listening, 120)
        with bucket_at(8333) as options:
            yield SimpleNamespace(options=options)


@pytest.mark.parametrize("name", SERVERS)
def test_a_save_just_before_a_crash_is_uploaded_resumed_from_and_pruned(name, request):
    server = request.getfixturevalue(name)
    ran = train("saves:save_then_die", workers=2, retries=1, keep_checkpoints=1, **server.options)
    found, own_files, last = ran.result
    assert found == [["from 0", "from 1"]] * 2
    assert own_files == os.listdir(last.path) == ["empty"]
    storage = server.options["runner"].storage
    assert list_checkpoints(storage) == [last]
    objects = s3fs.S3FileSystem(skip_instance_cache=True).find(storage)
    assert len([name for name in objects if "/logs/" not in name]) == 2  # the file and its marker

    wrong = server.options | {"env": server.options["env"] | {"AWS_SECRET_ACCESS_KEY": "not the right one"}}
    if name == "moto":  # It checks no signature.
        server.intercept = lambda method, path: "trial-" in path and (403, "AccessDenied")
    denied = train("saves:save_then_die", retries=1, **wrong)
    assert isinstance(denied.error, StorageError)
    assert "On node 127.0.0.1" in str(denied.error)
    assert "Access is denied" in str(denied.error)
    assert not denied.errors


@pytest.mark.long
def test_uploads_overlap_training_with_a_bounded_backlog_and_outlast_passing_errors(moto, tmp_path):
    gate, failures = threading.Event(), iter([(500, "InternalError")] * 3)
    moto.intercept = lambda method, path: path.endswith("held.bin") and gate.wait(120) and next(failures, None)
    with ThreadPoolExecutor() as pool:
        running = pool.submit(train, "saves:save_ahead", tmp_path, **moto.options)
        eventually((tmp_path / "saved-2").exists)
        eventually(lambda: any(path.endswith("held.bin") for _, path in moto.requests))
        assert not (tmp_path / "saved-3").exists()
        assert list_checkpoints(moto.options["runner"].storage) == []
        gate.set()
        last = running.result().result
    assert next(failures, None) is None
    assert (last.path / "held.bin").stat().st_size == 40 << 20


@pytest.mark.long
def test_a_node_downloads_a_checkpoint_once_for_all_ranks_and_attempts(moto, project):
    project(
        "reader.py",
        """
        from jobs import current_rank, dist
        def work():
            me = current_rank()
            if last := me.latest_checkpoint():
                assert (last.path / "large.bin").stat().st_size == 40 << 20
            else:
                with me.save_checkpoint(1) as folder:
                    (folder / "large.bin").write_bytes(bytes(40 << 20))
            dist.barrier()
            assert me.attempt == 3
        """,
    )
    assert train("reader:work", workers=3, retries=2, **moto.options).state.is_completed()
    assert sum(method == "GET" and path.endswith("large.bin") for method, path in moto.requests) == 1


@pytest.mark.long
def test_a_scripts_folder_lasts_across_flow_runs_with_a_key(moto, project):
    project(
        "notes.py",
        """
        import os, pathlib
        folder = pathlib.Path(os.environ["PREFECT_GPUSAFE_FOLDER"])
        if (folder / "first").exists():
            (folder / "first").rename(folder / "second")
        else:
            (folder / "first").write_text("kept")
        """,
    )
    notes = gpu_script("notes.py", gpus_per_worker=0, checkpoint_key="notes", env=moto.options["env"])
    night = flow(task_runner=moto.options["runner"], name="night")(lambda: notes())
    night()
    s3 = s3fs.S3FileSystem(skip_instance_cache=True)
    files = s3.cat(s3.find(night().folder))
    assert {name.rpartition("/")[2]: text for name, text in files.items()} == {"second": b"kept"}


def test_an_object_whose_name_leads_out_of_a_scripts_folder_is_not_followed(moto, tmp_path):
    folder = f"{moto.options['runner'].storage}/call"
    s3 = s3fs.S3FileSystem(skip_instance_cache=True)
    for name in (f"{tmp_path}/escaped", "deep/kept"):
        s3.pipe_file(f"{folder}/files/{name}", b"content")
    assert len(s3.find(folder)) == 2
    (tmp_path / "scratch").mkdir()
    job = SimpleNamespace(checkpoint_folder=folder)
    Mirror(SimpleNamespace(job=job, scratch=tmp_path / "scratch", works_in_a_copy=False)).pull()
    assert list(files_in(tmp_path)) == ["scratch/files/deep/kept"]


def test_downloads_overlap_and_are_verified(moto, tmp_path):
    folder, both = f"{moto.options['runner'].storage}/call", threading.Barrier(2, timeout=60)
    for name in ("a.bin", "b.bin"):
        (tmp_path / name).write_text("good")
    good, bad = (
        Writer(folder).commit(RankSave(f"{folder}/{n}-0123456789ab", n, 0, 1, 0, 0, {}), tmp_path) for n in (1, 2)
    )
    s3fs.S3FileSystem().pipe_file(f"{bad.part.uri}/b.bin", b"evil")
    moto.intercept = lambda method, path: method == "GET" and path.endswith(".bin") and both.wait() and None
    assert (Checkpoint(1, good.part.uri).path / "b.bin").read_text() == "good"
    with pytest.raises(StorageError, match=r"'b\.bin' fails its checksum"):
        Checkpoint(2, bad.part.uri).path  # noqa: B018


def test_a_loop_goes_on_in_another_run_from_the_snapshot_that_a_failed_one_uploaded(moto, tmp_path):
    options = {"workers": 2, "checkpoint_key": "loop", "save_every_seconds": 0.1} | moto.options
    assert train(
        "loops:count", tmp_path, 10**6, kwargs={"megabytes": 1, "little_memory": False, "die_at": 20}, **options
    ).error
    result = train("loops:count", tmp_path, kwargs={"steps": 30, "megabytes": 1}, **options).result
    assert result["restored"] > 0
    assert result["counted"] == result["last"].state_dict("counted") == 30


@pytest.mark.long
def test_on_a_resume_each_node_downloads_only_what_its_ranks_read(moto):
    options = {"workers": 2, "workers_per_node": 1, "env": moto.options["env"]}
    options |= {"folder": f"{moto.options['runner'].storage}keys/sharded", "cluster": LocalCluster(nodes=2)}
    assert local.train("snapshots:sharded_by_rank", True, **options).kept
    assert local.train("snapshots:sharded_by_rank", False, **options).result == [
        (0, ["shared-0.pt", "state-0.pt", "tensors-0.pt"]),
        (1, ["shared-0.pt", "state-0.pt", "state-1.pt", "tensors-1.pt"]),
    ]
