"""The settings, and the storage that they, a runner or a Prefect block name.

Settings are PREFECT_GPUSAFE_* variables, or a [gpusafe] table in prefect.toml. Only the fields of a block are read, so
its slug works without the package that defines its class.
"""

import os
from collections.abc import Callable
from typing import Any

from prefect.blocks.core import Block
from prefect.client.orchestration import get_client
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.settings.base import PrefectBaseSettings, build_settings_config
from pydantic import Field

from ..checkpoints.storage import normalize
from ..errors import StorageError

Storage = str | os.PathLike[str] | Block
Fields = dict[str, Any]


def is_block(storage: Storage) -> bool:
    """Text that is also the path of an existing folder means that folder."""
    if not isinstance(storage, str):
        return isinstance(storage, Block)
    kind, _, name = storage.strip().partition("/")
    return kind in _READERS and bool(name) and "/" not in name and not os.path.isdir(storage.strip())


def slug_of(storage: Storage) -> str | None:
    """Returns the slug of a block that has been saved, and None for any other storage."""
    if isinstance(storage, Block):
        return storage._block_document_name and f"{storage.get_block_type_slug()}/{storage._block_document_name}"
    return str(storage).strip() if is_block(storage) else None


def resolve_storage(storage: Storage) -> str:
    """Returns an absolute path or a URL, which this process can then open."""
    if isinstance(storage, Block):
        kind, fields = storage.get_block_type_slug(), storage.model_dump(context={"include_secrets": True})
    elif is_block(storage):
        kind, _, name = str(storage).strip().partition("/")
        fields = _load(kind, name)
    else:
        return normalize(storage)
    if kind not in _READERS:
        raise StorageError(f"A {kind} block cannot hold checkpoints. Use one of these: {', '.join(_READERS)}.")
    url, options = _READERS[kind](fields)
    return normalize(url, _given(options))


def _load(kind: str, name: str) -> Fields:
    try:
        with get_client(sync_client=True) as client:
            return client.read_block_document_by_name(name, kind).data
    except ObjectNotFound:
        raise StorageError(
            f"There is no block {kind}/{name}. `prefect block ls` lists the saved ones. For a folder of that "
            f'name, write "./{kind}/{name}".'
        ) from None


def _given(options: Fields) -> Fields:
    """Returns the options without those that the block leaves open, and with paths as text."""
    return {
        name: os.fspath(value) if isinstance(value, os.PathLike) else value
        for name, value in options.items()
        if value not in (None, {})
    }


def _url(scheme: str, bucket: str, folder: str | None) -> str:
    return f"{scheme}://{bucket}/{(folder or '').strip('/')}"


def _s3(block: Fields) -> tuple[str, Fields]:
    login = block.get("credentials") or {}
    client = login.get("aws_client_parameters") or {}
    if login.get("assume_role_arn"):
        raise StorageError("A block's assume_role_arn is not supported. Name the role in an AWS profile, and use that.")
    connection = {
        "region_name": login.get("region_name"),
        "verify": client.get("verify_cert_path") or client.get("verify"),
    }
    return _url("s3", block["bucket_name"], block.get("bucket_folder")), {
        "key": login.get("aws_access_key_id") or login.get("minio_root_user"),
        "secret": login.get("aws_secret_access_key") or login.get("minio_root_password"),
        "token": login.get("aws_session_token"),
        "profile": login.get("profile_name"),
        "endpoint_url": client.get("endpoint_url"),
        "use_ssl": client.get("use_ssl"),
        "config_kwargs": client.get("config"),
        "client_kwargs": _given(connection),
    }


def _gcs(block: Fields) -> tuple[str, Fields]:
    login = block.get("gcp_credentials") or {}
    token = login.get("service_account_info") or login.get("service_account_file")
    return _url("gs", block["bucket"], block.get("bucket_folder")), {"token": token, "project": login.get("project")}


_READERS: dict[str, Callable[[Fields], tuple[str, Fields]]] = {
    "local-file-system": lambda block: (block.get("basepath") or ".", {}),
    "remote-file-system": lambda block: (block["basepath"], block.get("settings") or {}),
    "s3-bucket": _s3,
    "gcs-bucket": _gcs,
}


class Settings(PrefectBaseSettings):
    model_config = build_settings_config(("gpusafe",))

    address: str | None = Field(default=None, description="The Ray cluster to join.")
    storage: str | None = Field(default=None, description="The folder, URL or block slug for checkpoints.")
    wait_for_nodes: bool = Field(default=False, description="Wait for a cluster that is too small to grow.")
    storage_outlives_container: bool = Field(default=False, description="The flow's container is kept for its retries.")


def given_storage(given: Storage | None) -> Storage:
    of_runner = getattr(getattr(FlowRunContext.get(), "task_runner", None), "storage", None)
    return given or of_runner or Settings().storage or get_current_settings().home / "gpusafe"


def choose_storage(given: Storage | None) -> str:
    return resolve_storage(given_storage(given))
