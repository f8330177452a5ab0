"""Finds out whether the storage would vanish with the container in which the flow runs."""

import os
import re
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ..checkpoints.storage import is_local
from .settings import Settings

_MARKER_FILES = ("/.dockerenv", "/run/.containerenv")


class Mount(NamedTuple):
    """See proc_pid_mountinfo(5)."""

    root: str  # the folder of the mounted file system that shows at the mount point
    point: PurePosixPath
    kind: str
    source: str


def storage_warning(storage: str) -> str | None:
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
