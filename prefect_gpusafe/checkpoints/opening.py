"""Gives a checkpoint's files as a local folder that has been verified, once for each node."""

import contextlib
import fcntl
import hashlib
import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from ..common.host import process_scratch
from ..errors import StorageError
from . import damage, storage
from .markers import StoredCheckpoint, find

_OF_ONE_RANK = re.compile(r"(?:state|tensors)-(\d+)\.pt")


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
    """Does one node's part of verifying a checkpoint before a resume.

    A download that has room is kept for the ranks.
    """
    files = stored.files()
    wanted = files_of_node(files, node, nodes)
    size = sum(files[name].size for name in wanted)
    if not storage.is_local(stored.uri) and size < shutil.disk_usage(process_scratch()).free:
        return _download(stored.uri, wanted)
    only_here = set(wanted) - set(files_of_node(files, nodes, nodes))  # No other node would read these.
    return damage.by_checksums(stored, sorted({*only_here, *sorted(set(wanted) - only_here)[node::nodes]}))


def files_of_node(names: Collection[str], node: int, nodes: int) -> list[str]:
    """Returns what a node's ranks read, if the gang has kept its size. Only a loop's files name their rank. Pure."""
    if not _is_of_a_loop(names):
        return list(names)
    ranks = {name: int(match[1]) for name in names if (match := _OF_ONE_RANK.fullmatch(name))}
    world_size = max(ranks.values()) + 1
    return [
        name for name in names if name == "state-0.pt" or name not in ranks or ranks[name] * nodes // world_size == node
    ]


def is_fetched_by_file(uri: str) -> bool:
    return not storage.is_local(uri) and (
        (download_folder(uri) / "files" / "state-0.pt").exists() or _is_of_a_loop(find(uri).files())
    )


def downloaded_file(uri: str, name: str) -> Path:
    if problem := _download(uri, [name]):
        raise StorageError(f"The checkpoint {uri} is not whole: {problem}. Open an earlier one.")
    return download_folder(uri) / "files" / name


def _is_of_a_loop(names: Collection[str]) -> bool:
    return "state-0.pt" in names and "tensors-0.pt" in names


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


def _download(uri: str, names: Collection[str] | None = None) -> str | None:
    """Downloads these files, or all, and returns any damage.

    A file is put in its place only after it has passed its checksum.
    """
    with _locked(uri) as folder:
        copy, draft = folder / "files", folder / "draft"
        if (folder / "done").exists() or (names is not None and all((copy / name).exists() for name in names)):
            return None
        stored = find(uri)
        if problem := damage.by_sizes(stored):
            return problem
        missing = [name for name in (stored.files() if names is None else names) if not (copy / name).exists()]
        try:
            storage.download(uri, missing, draft)
            if problem := damage.by_checksums(stored, missing, str(draft)):
                return problem
            for name in missing:
                os.renames(draft / name, copy / name)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
        if all((copy / name).exists() for name in stored.files()):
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
