"""A Prefect block, or its slug, as the storage."""

import json
import secrets

import httpx
import pytest
from moto.server import ThreadedMotoServer
from prefect.blocks.system import Secret
from prefect.filesystems import LocalFileSystem, RemoteFileSystem
from prefect_aws import AwsCredentials, S3Bucket
from processes import BIN, python

from flows import train
from prefect_gpusafe import GPUSafeTaskRunner, StorageError, list_checkpoints

pytestmark = pytest.mark.usefixtures("cpus")

LEAKS = """
import os
import jobs

def work():
    print("it has", os.environ)
    return jobs.count_up("name")
"""


@pytest.fixture(autouse=True)
def no_metadata_service(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    httpx.put(f"{url}/models").raise_for_status()
    yield url
    server.stop()


def test_a_local_block_serves_as_an_object_and_by_its_slug(tmp_path):
    (block := LocalFileSystem(basepath=str(tmp_path))).save("runs")
    assert train("jobs:count_up", "name", runner=GPUSafeTaskRunner(storage=" local-file-system/runs")).result is None
    assert [saved.step for saved in list_checkpoints(tmp_path)] == [1]
    assert list_checkpoints(block) == list_checkpoints("local-file-system/runs") == list_checkpoints(tmp_path)


@pytest.mark.long
def test_the_credentials_of_an_s3_block_reach_the_nodes_and_no_log(endpoint, project):
    secret, project_file = secrets.token_hex(12), project("leaks.py", LEAKS)
    client = {"endpoint_url": endpoint}
    login = AwsCredentials(aws_access_key_id="tester", aws_secret_access_key=secret, aws_client_parameters=client)
    S3Bucket(bucket_name="models", bucket_folder="nightly/", credentials=login).save("models")
    options = {"runner": GPUSafeTaskRunner(storage="s3-bucket/models"), "env": {"AWS_EC2_METADATA_DISABLED": "true"}}
    ran = train(f"{project_file}:work", **options)
    assert ran.result is None
    assert "it has" in ran.logs
    assert secret not in ran.logs + json.dumps(ran.artifacts)
    [checkpoint] = list_checkpoints("s3-bucket/models")
    assert checkpoint.uri.startswith("s3://models/nightly/")
    assert (checkpoint.path / "name").read_text() == "name"
    listed = python(BIN / "prefect-gpusafe", "checkpoints", "list", "--storage", "s3-bucket/models", "--json").stdout
    assert checkpoint.uri in listed


def test_a_remote_file_system_block_gives_its_settings_to_fsspec(endpoint):
    settings = {"key": "tester", "secret": "unused", "endpoint_url": endpoint}
    assert list_checkpoints(RemoteFileSystem(basepath="s3://models/other", settings=settings)) == []


def test_a_missing_block_or_one_of_another_kind_is_refused_with_the_remedy():
    with pytest.raises(StorageError, match=r"There is no block s3-bucket/typo. `prefect block ls`"):
        list_checkpoints("s3-bucket/typo")
    with pytest.raises(StorageError, match=r"A secret block cannot hold checkpoints. Use one of these"):
        list_checkpoints(Secret(value="x"))
