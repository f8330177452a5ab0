"""Decides which of the user's code goes to a standing cluster, and how its paths read on a node."""

import os
import site
import sys
import sysconfig
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import PayloadError
from . import ray_private

LEFT_OUT = (".git", ".venv", "venv", "__pycache__", ".env")
LIMIT_BYTES = 256 << 20


def import_paths() -> list[Path]:
    """The entries of sys.path that belong to the user and not to the Python installation."""
    installed = [sysconfig.get_path(name) for name in ("stdlib", "scripts", "purelib", "platlib")]
    installed += [*site.getsitepackages(), site.getusersitepackages()]
    paths = dict.fromkeys(Path(entry).absolute() for entry in sys.path)
    return [path for path in paths if path.exists() and not any(map(path.is_relative_to, installed))]


@dataclass(frozen=True)
class Project:
    root: Path | None = None  # the folder that is each worker's working_dir, or None if nothing is shipped

    def on_node(self, path: Path) -> str:
        shipped = self.root and path.is_relative_to(self.root)
        return os.path.relpath(path, self.root) if shipped else str(path)


def ship(runtime_env: dict[str, Any]) -> tuple[Project, dict[str, Any]]:
    """The project, and the runtime_env that brings it to the nodes. The user's own working_dir wins."""
    if "working_dir" in runtime_env:
        if not runtime_env["working_dir"]:
            return Project(), {key: value for key, value in runtime_env.items() if key != "working_dir"}
        given = Path(runtime_env["working_dir"]).absolute()
        project = Project(given if given.is_dir() else Path.cwd())
    else:
        root = _root()
        excludes = [*runtime_env.get("excludes", ()), *LEFT_OUT]
        _check_size(root, excludes)
        project, runtime_env = Project(root), runtime_env | {"working_dir": str(root), "excludes": excludes}
    variables = dict(runtime_env.get("env_vars", {}))
    inside = [path for path in map(project.on_node, import_paths()) if not os.path.isabs(path) and path != "."]
    if inside:  # so that ordinary tasks find what the flow finds
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, [*inside, variables.get("PYTHONPATH")]))
    return project, runtime_env | {"env_vars": variables}


def _root() -> Path:
    """The working folder, unless the flow was started from somewhere that is no project."""
    here, paths = Path.cwd(), import_paths()
    is_project = here not in (Path.home(), Path("/")) and any(path.is_relative_to(here) for path in paths)
    return here if is_project or not paths else paths[0]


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
