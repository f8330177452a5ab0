"""Locations, and the storage's errors."""

import errno
import os
from pathlib import Path

import pytest
from botocore.exceptions import ClientError, CredentialRetrievalError, NoCredentialsError
from s3fs.errors import translate_boto_error

from prefect_gpusafe import StorageError
from prefect_gpusafe.checkpoints import storage


@pytest.mark.parametrize(
    ("location", "message"),
    [("nope://x", "Protocol not known"), ("s3://key:hunter2@bucket", "holds a password"), ("memory://x", "private")],
)
def test_unusable_storage_is_refused_at_once(location, message):
    with pytest.raises(StorageError, match=message) as caught:
        storage.normalize(location)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("location", ["runs", " runs/ ", "./runs", Path("runs"), "file://{cwd}/runs"])
def test_a_folder_is_read_as_people_write_it(location):
    written = location.format(cwd=os.getcwd()) if isinstance(location, str) else location
    assert storage.normalize(written) == f"{os.getcwd()}/runs"


def from_s3(code):
    return translate_boto_error(ClientError({"Error": {"Code": code, "Message": code}}, "PutObject"))


@pytest.mark.parametrize(
    ("error", "calls", "remedy"),
    [
        (OSError(errno.ENOSPC, "full"), 1, "The disk is full"),
        (PermissionError("no"), 1, "Access is denied"),
        (ConnectionResetError("reset"), 3, "not answering properly"),
        (NoCredentialsError(), 1, "Access is denied"),
        (CredentialRetrievalError(provider="container", error_msg="timed out"), 3, "not answering properly"),
        (TimeoutError("while refreshing credentials"), 3, "not answering properly"),
        (from_s3("AccessDenied"), 1, "Access is denied"),
        (from_s3("ExpiredToken"), 3, "credentials have expired"),
    ],
)
def test_only_an_error_that_may_pass_is_tried_again(shorten, error, calls, remedy):
    shorten(storage_retry_delays=(0, 0))
    made = []

    @storage.with_retries
    def operation(url):
        made.append(url)
        raise error

    with pytest.raises(StorageError, match=remedy) as caught:
        operation("/runs")
    assert (len(made), caught.value.retryable) == (calls, calls > 1)
