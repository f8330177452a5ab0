"""Gives a checkpoint's files as a local folder that has been verified, once for each node."""

import contextlib
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..errors import StorageError
from ..scratch import process_scratch
from . import damage, storage
from .stored import StoredCheckpoint, find


def local_folder(uri: str, *, verified: bool = False) -> Path:
    """`verified` says that the files on a disk need not be read again. A download is always verified."""
    if not storage.is_local(uri):
        folder, problem = download_folder(uri) / "files", _download(uri)
    elif verified:
        folder, problem = Path(uri), damage.by_sizes(find(uri))
    else:
        folder, problem = Path(uri), _verify_on_disk(find(uri))
    if problem:
        raise StorageError(f"The checkpoint {uri} is not whole: {problem}. Open an earlier one.")
    return folder


def verify_share(stored: StoredCheckpoint, node: int, nodes: int) -> str | None:
    """A node's part in verifying a checkpoint before a resume. A download that has room is kept for the ranks."""
    if not storage.is_local(stored.uri) and stored.size < shutil.disk_usage(process_scratch()).free:
        return _download(stored.uri)
    return damage.by_checksums(stored, sorted(stored.files())[node::nodes])


def download_folder(uri: str) -> Path:
    return Path(process_scratch(), "downloads", hashlib.sha256(uri.encode()).hexdigest()[:16])


@contextlib.contextmanager
def _locked(uri: str) -> Iterator[Path]:
    """One process does the work for its node."""
    folder = download_folder(uri)
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield folder


def _download(uri: str) -> str | None:
    with _locked(uri) as folder:
        if (folder / "done").exists():
            return None
        stored, copy = find(uri), folder / "files"
        if problem := damage.by_sizes(stored):
            return problem
        copy.mkdir(exist_ok=True)
        storage.download(uri, stored.files(), copy)
        if problem := damage.by_checksums(stored, stored.files(), str(copy)):
            shutil.rmtree(copy)
            return problem
        (folder / "done").touch()
        return None


def _verify_on_disk(stored: StoredCheckpoint) -> str | None:
    if problem := damage.by_sizes(stored):
        return problem
    changed = max((os.stat(f"{stored.uri}/{name}").st_ctime_ns for name in stored.files()), default=0)
    with _locked(stored.uri) as folder:
        if not (done := folder / f"verified-{changed}").exists():
            if problem := damage.by_checksums(stored, stored.files()):
                return problem
            done.touch()
    return None
