"""Decides which of the user's code goes to a standing cluster, and how its paths read on a node."""

import inspect
import os
import re
import site
import sys
import sysconfig
import tempfile
import types
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..common.host import KnownFolder
from ..errors import PayloadError
from . import ray_private

LEFT_OUT = (".git", ".venv", "venv", "__pycache__", ".env")
RAYS_ARCHIVES = "*_ray_pkg_*.zip"  # Ray would pack the one that it is writing, without end.
LIMIT_BYTES = 256 << 20


def import_paths() -> list[Path]:
    """Returns the entries of sys.path that belong to the user and not to the Python installation."""
    paths = dict.fromkeys(Path(entry).absolute() for entry in sys.path)
    return [path for path in paths if path.exists() and not any(map(path.is_relative_to, _installed()))]


def user_modules() -> tuple[str, ...]:
    """Returns the names of the modules that this process has imported from the user's own files."""
    not_users = tuple(os.path.join(folder, "") for folder in (*_installed(), str(Path(__file__).parents[1])))
    modules = {name: module for name, module in sys.modules.copy().items() if isinstance(module, types.ModuleType)}
    files = {name: inspect.getattr_static(module, "__file__", None) for name, module in modules.items()}
    return tuple(name for name, file in files.items() if isinstance(file, str) and not file.startswith(not_users))


def _installed() -> list[str]:
    folders = [sysconfig.get_path(name) for name in ("stdlib", "scripts", "purelib", "platlib")]
    return [*folders, *site.getsitepackages(), site.getusersitepackages()]


@dataclass(frozen=True)
class Project:
    root: Path | None = None  # the folder that is each worker's working_dir, or None if nothing is shipped

    def original(self, runtime_env: dict[str, Any]) -> KnownFolder | None:
        """Returns the folder in which a task with this runtime_env works, if it runs on this machine."""
        return KnownFolder.at(self.root) if self.root and "working_dir" not in runtime_env else None

    def on_node(self, path: Path) -> str:
        shipped = self.root and path.is_relative_to(self.root)
        return os.path.relpath(path, self.root) if shipped else str(path)


def ship(runtime_env: dict[str, Any], flow_folders: Iterable[str] = ()) -> tuple[Project, dict[str, Any]]:
    """Returns the project, and the runtime_env that brings it to the nodes. The user's own working_dir wins.

    `flow_folders` are those in which the flow's process writes. They stay behind, as Ray's own folder does.
    """
    if "working_dir" in runtime_env:
        if not runtime_env["working_dir"]:
            return Project(), {key: value for key, value in runtime_env.items() if key != "working_dir"}
        given = Path(runtime_env["working_dir"]).absolute()
        project = Project(given if given.is_dir() else Path.cwd())
        if given.is_dir():
            excludes = [*runtime_env.get("excludes", ()), *_written_in(given, flow_folders)]
            runtime_env = runtime_env | {"excludes": excludes}
    else:
        root = _root()
        excludes = [*runtime_env.get("excludes", ()), *LEFT_OUT, *_written_in(root, flow_folders)]
        _check_size(root, excludes)
        project, runtime_env = Project(root), runtime_env | {"working_dir": str(root), "excludes": excludes}
    variables = dict(runtime_env.get("env_vars", {}))
    inside = [path for path in map(project.on_node, import_paths()) if not os.path.isabs(path) and path != "."]
    if inside:  # Ordinary tasks must be able to import what the flow can.
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [*inside, variables.get("PYTHONPATH")]))
    return project, runtime_env | {"env_vars": variables}


def _root() -> Path:
    """The working folder, unless the flow was started from somewhere that is no project."""
    here, paths = Path.cwd(), import_paths()
    is_project = here not in (Path.home(), Path("/")) and any(path.is_relative_to(here) for path in paths)
    return here if is_project or not paths else paths[0]


def _written_in(root: Path, flow_folders: Iterable[str]) -> list[str]:
    """Returns patterns, as in .gitignore, for what Ray and the flow's process write within the project."""
    temporary = tempfile.gettempdir()
    folders = [*flow_folders, temporary, os.path.join(os.environ.get("RAY_TMPDIR") or temporary, "ray")]
    root, paths = root.resolve(), [Path(folder).resolve() for folder in folders]
    inside = [str(path.relative_to(root)) for path in paths if root in path.parents]
    return [RAYS_ARCHIVES, *("/" + re.sub(r"([\\*?\[ ])", r"\\\1", path) for path in inside)]


def _check_size(root: Path, excludes: list[str]) -> None:
    sizes: Counter[str] = Counter()

    def add(path: Path) -> None:
        if path.is_file():
            sizes[path.relative_to(root).parts[0]] += path.stat().st_size
        if sizes.total() > LIMIT_BYTES:
            raise PayloadError(
                f"The project folder {root} is sent to the nodes, but holds more than the limit of "
                f"{LIMIT_BYTES >> 20} MiB, much of it in {sizes.most_common(1)[0][0]!r}. List data in .gitignore "
                "or .rayignore, or set init_kwargs={'runtime_env': {'working_dir': ...}}."
            )

    ray_private.walk_shipped(root, excludes, add)
