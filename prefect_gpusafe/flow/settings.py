"""The settings, the storage that they, a runner or a Prefect block name, and whether that outlives a container.

Settings are PREFECT_GPUSAFE_* variables, or a [gpusafe] table in prefect.toml. Only the fields of a block are read, so
its slug works without the package that defines its class.
"""

import difflib
import os
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from prefect.blocks.core import Block
from prefect.client.orchestration import get_client
from prefect.context import FlowRunContext
from prefect.exceptions import ObjectNotFound
from prefect.settings import get_current_settings
from prefect.settings.base import PrefectBaseSettings, build_settings_config
from pydantic import Field, ValidationError, ValidationInfo, field_validator

from ..checkpoints.storage import is_local, normalize
from ..common.text import as_typed
from ..errors import GPUSafeError, StorageError, suggestion

Storage = str | os.PathLike[str] | Block
Fields = dict[str, Any]

_OTHER_BLOCKS = ("azure-blob-storage-container", "azure-blob-storage")
_MARKER_FILES = ("/.dockerenv", "/run/.containerenv")


def is_block(storage: Storage) -> bool:
    """Text that is also the path of an existing folder means that folder."""
    if not isinstance(storage, str):
        return isinstance(storage, Block)
    kind, _, name = (text := as_typed(storage)).partition("/")
    if not is_local(text) or os.path.isdir(text):
        return False
    if kind in _READERS and re.fullmatch("[^/]+/?", name):
        return True
    if near := difflib.get_close_matches(kind.lower(), [*_READERS, *_OTHER_BLOCKS], n=1, cutoff=0.85):
        raise StorageError(
            f"The storage {text!r} looks like a block's slug, but names no block that can hold checkpoints. Write "
            f"'{near[0] if near[0] in _READERS else 'remote-file-system'}/NAME', or for a folder, './{text}'."
        )
    return False


def slug_of(storage: Storage) -> str | None:
    """Returns the slug of a block that has been saved, and None for any other storage."""
    if isinstance(storage, Block):
        return storage._block_document_name and f"{storage.get_block_type_slug()}/{storage._block_document_name}"
    return as_typed(str(storage)).rstrip("/") if is_block(storage) else None


def resolve_storage(storage: Storage) -> str:
    """Returns an absolute path or a URL, which this process can then open."""
    if isinstance(storage, Block):
        kind, fields = storage.get_block_type_slug(), storage.model_dump(context={"include_secrets": True})
    elif slug := slug_of(storage):
        kind, _, name = slug.partition("/")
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
    model_config = build_settings_config(("gpusafe",)) | {"env_ignore_empty": True}

    address: str | None = Field(default=None, description="The Ray cluster to join.")
    storage: str | None = Field(default=None, description="The folder, URL or block slug for checkpoints.")
    wait_for_nodes: bool = Field(default=False, description="Wait for a cluster that is too small to grow.")
    storage_outlives_container: bool = Field(default=False, description="The flow's container is kept for its retries.")
    requests_per_minute: int | None = Field(default=None, ge=10, description="The most that a flow's artifacts take.")

    def __init__(self) -> None:
        try:
            super().__init__()
        except ValidationError as error:
            [first, *_] = error.errors()
            raise GPUSafeError(f"The setting PREFECT_GPUSAFE_{str(first['loc'][0]).upper()}: {first['msg']}.") from None

    @classmethod
    def settings_customise_sources(cls, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Refuses an unknown name in a [gpusafe] table, which Prefect would pass over."""
        sources = super().settings_customise_sources(*args, **kwargs)
        for source in sources:
            for name in getattr(source, "toml_data", {}).keys() - cls.model_fields.keys():
                raise GPUSafeError(
                    f"The [gpusafe] table in {getattr(source, 'toml_file_path', 'a file')} has no setting {name!r}."
                    f"{suggestion(name.lower(), cls.model_fields)} The settings are {', '.join(cls.model_fields)}."
                )
        return sources

    @field_validator("*", mode="before")
    @classmethod
    def _blank_is_unset(cls, value: object, info: ValidationInfo) -> object:
        return as_typed(value) or cls.model_fields[str(info.field_name)].default if isinstance(value, str) else value


def unless_blank(storage: Storage | None) -> Storage | None:
    return None if isinstance(storage, str) and not as_typed(storage) else storage


def given_storage(given: Storage | None) -> Storage:
    of_runner = getattr(getattr(FlowRunContext.get(), "task_runner", None), "storage", None)
    return unless_blank(given) or of_runner or Settings().storage or get_current_settings().home / "gpusafe"


def choose_storage(given: Storage | None) -> str:
    return resolve_storage(given_storage(given))


class Mount(NamedTuple):
    """See proc_pid_mountinfo(5)."""

    root: str  # the folder of the mounted file system that shows at the mount point
    point: PurePosixPath
    kind: str
    source: str


def vanishing_storage(storage: str) -> str | None:
    """Returns the cause and the remedy, if the storage would vanish with this process's container."""
    if not is_local(storage) or Settings().storage_outlives_container:
        return None
    mounts = read_mounts(os.fsdecode(Path("/proc/self/mountinfo").read_bytes()))
    # A virtual machine that was built from a container's image has its marker file too, but a disk of its own.
    has_marker = any(map(os.path.exists, _MARKER_FILES)) and not is_whole_disk(mount_of("/", mounts))
    if not (has_marker or "KUBERNETES_SERVICE_HOST" in os.environ):
        return None
    return (place := vanishing_place(mount_of(os.path.realpath(storage), mounts))) and (
        f"The checkpoints would vanish with this container, since {storage} is {place}. A retry in another container "
        "could not resume. Set PREFECT_GPUSAFE_STORAGE to an object store or to a mounted volume. If this container "
        "is kept, set PREFECT_GPUSAFE_STORAGE_OUTLIVES_CONTAINER=true."
    )


def read_mounts(mountinfo: str) -> list[Mount]:
    mounts = []
    for line in mountinfo.splitlines():
        fields = [re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field) for field in line.split(" ")]
        kind, source = fields[fields.index("-", 6) + 1 :][:2]
        mounts.append(Mount(fields[3], PurePosixPath(fields[4]), kind, source))
    return mounts


def mount_of(path: str, mounts: list[Mount]) -> Mount:
    """Returns the mount that holds a path.

    Of two at one point, the later hides the earlier. After a chroot, none may be listed for the root.
    """
    above = [mount for mount in reversed(mounts) if PurePosixPath(path).is_relative_to(mount.point)]
    return max(above, key=lambda mount: len(mount.point.parts), default=Mount("/", PurePosixPath("/"), "", ""))


def is_whole_disk(mount: Mount) -> bool:
    return mount.root == "/" and mount.source.startswith("/dev/") and "docker" not in mount.source


def vanishing_place(mount: Mount) -> str | None:
    """Describes a mount that vanishes with its container. Returns None for one that lasts."""
    if mount.point == PurePosixPath("/") or mount.kind == "overlay":
        return "in the container's own file system"
    if mount.kind in ("tmpfs", "ramfs"):
        return "in memory"
    if "kubernetes.io~empty-dir" in mount.root:
        return "on an emptyDir volume"
    if re.search(r"/volumes/[0-9a-f]{64}/_data", mount.root):
        return "on an anonymous Docker volume"
    return None
