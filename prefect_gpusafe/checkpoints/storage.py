"""Reaches a disk or an object store through fsspec, from any process, and explains what goes wrong there.

It also holds the options, credentials among them, with which this process opens the storages that blocks describe.
"""

import contextlib
import errno
import functools
import json
import os
import re
import time
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar
from urllib.parse import urlsplit

import fsspec

from ..common.text import as_typed
from ..common.timeouts import TIMEOUTS
from ..errors import StorageError
from .format import stays_inside

OPTIONS_VARIABLE = "PREFECT_GPUSAFE_STORAGE_OPTIONS"  # how they reach a node's processes
_PUBLIC = {"endpoint_url", "region_name", "profile", "project", "verify", "host", "username", "type"}

# The object stores' packages are optional, so their errors are known by name.
_DENIED_TYPES = {
    "NoCredentialsError",  # botocore
    "PartialCredentialsError",
    "ProfileNotFound",
    "DefaultCredentialsError",  # google.auth
    "CredentialUnavailableError",  # azure
}
_DENIED_STATUSES = (401, 403)
# s3fs turns these into a PermissionError, although the next request may have a fresh token.
_TRANSIENT_CODES = ("ExpiredToken", "TokenRefreshRequired", "RequestTimeTooSkewed")

_VARIABLE = re.compile(r"\$\{?[A-Za-z_]\w*\}?|\{\{.*?\}\}|^%[A-Za-z_]\w*%|^~[^/]*")
_BROKEN_URL = re.compile(r"(?:^|/)(\w+):/|^(\w+)(?::|//)")

TRANSFERS = 16  # This many files are downloaded at a time.
CHUNK_BYTES = 1 << 20

P = ParamSpec("P")
T = TypeVar("T")


@dataclass
class Credentials:
    by_url: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)

    def add(self, url: str, options: dict[str, Any]) -> None:
        self.update(Credentials({url: options}))

    def update(self, other: "Credentials") -> None:
        self.by_url = self.by_url | other.by_url  # a new dict, since other threads may be reading

    def options_for(self, url: str) -> dict[str, Any]:
        """Returns the options of the innermost storage that holds this URL."""
        known = self.by_url
        roots = [root for root in known if f"{url}/".startswith(f"{root}/")]
        return known[max(roots, key=len)] if roots else {}

    def as_environment(self) -> dict[str, str]:
        return {OPTIONS_VARIABLE: json.dumps(self.by_url)} if self.by_url else {}

    def secrets(self) -> list[str]:
        """Returns the texts to hide in what ranks say. Short ones are more likely switches than secrets."""
        return [*self.as_environment().values(), *(text for text in _texts(self.by_url) if len(text) >= 8)]


def _texts(options: dict[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, dict):
            yield from _texts(value)
        elif isinstance(value, str) and name not in _PUBLIC:
            yield value


CREDENTIALS = Credentials(json.loads(os.environ.get(OPTIONS_VARIABLE, "{}")))


def explain(error: Exception, url: str) -> StorageError:
    retryable = False
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        remedy = "The disk is full. Free some space, or lower keep_checkpoints."
    elif _s3_code(error) in _TRANSIENT_CODES:
        remedy, retryable = "The credentials have expired, or this machine's clock is wrong.", True
    elif _is_denied(error):
        remedy = "Access is denied. The flow process and every node need the right to read and write there."
    elif isinstance(error, FileNotFoundError | NotADirectoryError | FileExistsError | ImportError):
        remedy = "Check the location, that its bucket exists, and that its fsspec package is installed."
    else:
        remedy, retryable = "The storage is not answering properly.", True
    return StorageError(f"Cannot use {url}: {type(error).__name__}: {error}. {remedy}", retryable=retryable)


def _is_denied(error: Exception) -> bool:
    return (
        isinstance(error, PermissionError)
        or getattr(error, "errno", None) == errno.EROFS
        or (type(error) is OSError and str(error).startswith("Forbidden"))  # It is all that gcsfs keeps of a 403.
        or any(kind.__name__ in _DENIED_TYPES for kind in type(error).__mro__)
        or any(getattr(error, name, None) in _DENIED_STATUSES for name in ("code", "status_code"))
    )


def _s3_code(error: Exception) -> object:
    response = getattr(error.__cause__ or error, "response", None)
    return response.get("Error", {}).get("Code") if isinstance(response, dict) else None


def normalize(location: str | os.PathLike[str], options: dict[str, Any] | None = None) -> str:
    """Returns an absolute path, or a URL that fsspec can serve. From now on, this process opens it with `options`."""
    text = os.path.expanduser(as_typed(os.fspath(location)).removeprefix("file://"))
    if not os.path.isdir(text):
        _refuse_slips(text)
    if is_local(text):
        return os.path.abspath(text)
    url = urlsplit(text)
    if url.password or url.query:
        raise StorageError(
            "The storage URL holds a password or a query, which would show in logs and artifacts. "
            "Give credentials and options through a storage block, the environment or fsspec's configuration."
        )
    if url.scheme == "memory":
        raise StorageError("memory:// is private to one process. Give a folder or an object store.")
    text = url.scheme + text[len(url.scheme) :].rstrip("/")
    if options:
        CREDENTIALS.add(text, options)
    try:
        locate(text)
    except (ImportError, ValueError) as error:
        raise StorageError(f"Cannot use the storage {text}: {error}") from error
    return text


def _refuse_slips(text: str) -> None:
    """What was meant as something else must not become a new folder of that name."""
    if variable := _VARIABLE.search(text):
        raise StorageError(
            f"The location {text!r} holds {variable[0]}, which nothing has expanded. Put its value there. If a folder "
            "of that very name is meant, make it first."
        )
    if is_local(text) and (url := _BROKEN_URL.search(text)) and (url[1] or url[2]) in fsspec.available_protocols():
        raise StorageError(
            f"The location {text!r} looks like a URL that has lost its '://', as it does in a Path. Give it as text, "
            f"such as '{url[1] or url[2]}://{text[url.end() :]}'."
        )


def is_local(url: str) -> bool:
    return "://" not in url


def locate(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Returns the file system, with no listing cached, and the path within it."""
    if is_local(url):
        return fsspec.filesystem("file"), url
    filesystem, path = fsspec.url_to_fs(url, **CREDENTIALS.options_for(url))
    filesystem.invalidate_cache()
    return filesystem, path


def with_retries(operation: Callable[Concatenate[str, P], T]) -> Callable[Concatenate[str, P], T]:
    """Repeats an operation on a URL over transient errors, for half a minute. Raises only StorageError."""

    @functools.wraps(operation)
    def repeat(url: str, /, *args: P.args, **kwargs: P.kwargs) -> T:
        delays = iter(TIMEOUTS.storage_retry_delays)
        while True:
            try:
                return operation(url, *args, **kwargs)
            except Exception as error:
                problem = explain(error, url)
                if not problem.retryable or (delay := next(delays, None)) is None:
                    raise problem from error
            time.sleep(delay)

    return repeat


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@with_retries
def read(url: str) -> bytes | None:
    """Returns a small file's content, or None if it is absent."""
    filesystem, path = locate(url)
    try:
        return bytes(filesystem.cat_file(path))
    except FileNotFoundError:
        return None


@with_retries
def write(url: str, content: bytes) -> None:
    """Makes a small file appear whole, and last."""
    if is_local(url):
        draft = Path(f"{url}.draft")
        draft.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(content)
        sync(draft)
        sync(_renamed(draft, url).parent)
    else:
        filesystem, path = _locate_for_writing(url)
        filesystem.pipe_file(path, content, **_checked(filesystem))


def _renamed(draft: Path, url: str) -> Path:
    try:
        return draft.replace(url)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV):
            raise
        with contextlib.suppress(OSError):
            draft.unlink()
        raise StorageError(
            f"{draft.parent} is on a mount that cannot rename a file, so no checkpoint could become whole there. If it "
            "is a bucket, give its URL as the storage, such as s3://BUCKET/checkpoints."
        ) from error


@with_retries
def upload(url: str, file: Path) -> None:
    filesystem, path = _locate_for_writing(url)
    filesystem.put_file(str(file), path, **_checked(filesystem))


@with_retries
def download(url: str, names: Collection[str], folder: Path) -> None:
    """Fetches these files below a URL, several at a time."""
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
    filesystem, path = locate(url)
    sources, destinations = [f"{path}/{name}" for name in names], [str(folder / name) for name in names]
    if names:
        filesystem.get(sources, destinations, batch_size=TRANSFERS)


@with_retries
def checksum(url: str) -> int | None:
    """Returns a file's CRC-32, read in a stream, or None if it is absent."""
    filesystem, path = locate(url)
    crc32 = 0
    try:
        with filesystem.open(path, "rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                crc32 = zlib.crc32(chunk, crc32)
    except FileNotFoundError:
        return None
    return crc32


@with_retries
def remove(url: str) -> None:
    filesystem, path = locate(url)
    if filesystem.exists(path):
        filesystem.rm_file(path)


@with_retries
def names(url: str) -> list[str]:
    """Lists the names of a folder's direct entries."""
    filesystem, path = locate(url)
    try:
        return [entry.rstrip("/").rpartition("/")[2] for entry in filesystem.ls(path, detail=False)]
    except FileNotFoundError:
        return []


@with_retries
def sizes(url: str) -> dict[str, int]:
    """Returns the size of every file below a folder, by its relative name.

    An object whose name would lead out of the folder is left out.
    """
    filesystem, path = locate(url)
    found = filesystem.find(path, detail=True)
    named = {name.lstrip("/")[len(path.strip("/")) + 1 :]: info["size"] for name, info in found.items()}
    return {name: size for name, size in named.items() if stays_inside(name)}


def remove_tree(url: str) -> None:
    for name in sizes(url):
        remove(f"{url}/{name}")
    remove_empty_folders(url)


def remove_empty_folders(url: str) -> None:
    if is_local(url):
        for folder, _, _ in os.walk(url, topdown=False):
            if not os.listdir(folder):
                os.rmdir(folder)


def _locate_for_writing(url: str) -> tuple[fsspec.AbstractFileSystem, str]:
    filesystem, path = locate(url)
    if not filesystem.async_impl:  # the object stores have no folders, and would make a bucket instead
        filesystem.makedirs(path.rpartition("/")[0], exist_ok=True)
    return filesystem, path


def _checked(filesystem: fsspec.AbstractFileSystem) -> dict[str, str]:
    """Returns the options with which an upload is compared with what has arrived.

    Only gcsfs does not do that by itself.
    """
    return {"consistency": "md5"} if getattr(filesystem, "consistency", None) == "none" else {}
