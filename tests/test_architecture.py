"""The import directions between the folders."""

import ast
import importlib.util
from pathlib import Path

import pytest
from rig import python

import prefect_gpusafe

PACKAGE = Path(prefect_gpusafe.__file__).parent
MAY_IMPORT = {
    "": set(),
    "devices": set(),
    "rank": set(),
    "node": {"rank"},
    "integrations": {"rank"},
    "cluster": {"devices", "ray"},
    "flow": {"cluster", "devices", "ray", "prefect", "prefect_ray"},
    "cli": {"flow", "cluster", "node", "ray"},
}


def imported_by(file):
    package = ".".join(file.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_run_one_way(folder):
    files = [file for file in (PACKAGE / folder).glob("*.py") if file != PACKAGE / "__init__.py"]
    used = {name.removeprefix("prefect_gpusafe.").partition(".")[0] for file in files for name in imported_by(file)}
    assert files
    assert used & {*MAY_IMPORT, "ray", "prefect", "prefect_ray"} - {folder} <= MAY_IMPORT[folder]


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("cluster.actor", {"prefect", "torch"}),
        ("node.launcher", {"prefect", "ray", "torch", "numpy"}),
        ("flow.runner", {"torch"}),
    ],
)
def test_each_process_loads_only_what_it_needs(module, unwanted):
    loaded = python("-c", f"import sys, prefect_gpusafe.{module}; print(*sys.modules)").stdout.split()
    assert not unwanted & set(loaded)


def test_every_export_resolves():
    assert [getattr(prefect_gpusafe, name).__name__ for name in prefect_gpusafe.__all__] == prefect_gpusafe.__all__
