"""Imports run one way between the package's parts, and no modules import each other in a cycle."""

import ast
import graphlib
import importlib.util
from pathlib import Path

import pytest
from processes import python

import prefect_gpusafe

PACKAGE = Path(prefect_gpusafe.__file__).parent
BASE = {"errors", "common"}  # Any part may import these.
MAY_IMPORT = dict.fromkeys([*BASE, "checkpoints", "devices", "task"], frozenset()) | {
    "protocol": {"checkpoints", "devices", "task"},
    "rank": {"checkpoints", "protocol", "task"},
    "state": {"checkpoints", "rank"},
    "snapshots": {"checkpoints", "protocol", "rank", "state"},
    "proofs": {"checkpoints", "protocol", "rank", "state"},
    "loop": {"checkpoints", "proofs", "protocol", "rank", "snapshots", "state"},
    "integrations": {"checkpoints", "loop", "proofs", "rank", "state"},
    "node": {"checkpoints", "devices", "protocol", "rank", "task"},
    "controller": {"checkpoints", "devices", "protocol", "task"},
    "cluster": {"controller", "devices", "node", "protocol", "ray"},
    "flow": {"checkpoints", "cluster", "controller", "devices", "protocol", "task", "prefect", "prefect_ray", "ray"},
    "cli": {"checkpoints", "cluster", "devices", "flow", "protocol", "task", "prefect", "ray"},
}
IN_A_RANK = {"rank", "state", "snapshots", "proofs", "loop"}
# These imports run only once the user's code has asked for them.
ON_REQUEST = {"rank.with_prefect": "prefect", "rank.with_ray": "ray", "rank.current": "loop"}
FILES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): file
    for file in PACKAGE.rglob("*.py")
    if file != PACKAGE / "__init__.py"  # That one loads the exports on first use.
}


def imported_by(module):
    """Also within functions and under TYPE_CHECKING. The package's own modules are named from within it."""
    package = ".".join(FILES[module].relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names:
                name = f"{base}.{alias.name}".removeprefix("prefect_gpusafe.")
                yield name if name in FILES else name.rpartition(".")[0]


def part_of(module):
    return module.partition(".")[0]


def test_imports_run_one_way():
    watched = {*MAY_IMPORT, "ray", "prefect", "prefect_ray"} - BASE
    wrong = [
        (module, imported)
        for module in FILES
        for imported in imported_by(module)
        if part_of(imported) in watched - MAY_IMPORT[part_of(module)] - {part_of(module), ON_REQUEST.get(module)}
    ]
    assert wrong == []


def test_there_is_no_cycle_among_the_modules_or_the_parts():
    modules = {module: set(imported_by(module)) & FILES.keys() for module in FILES}
    assert "controller.policy" in modules["controller.controller"]
    for graph in (modules, MAY_IMPORT):
        graphlib.TopologicalSorter(graph).prepare()  # raises CycleError


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("controller.controller", {"prefect", "ray", "torch"}),
        ("cluster.local", {"prefect", "ray", "torch"}),
        ("node.launcher", {"prefect", "pydantic", "ray", "torch", "numpy"}),
        pytest.param("cluster.agents", {"prefect", "torch"}, marks=pytest.mark.slow),
        pytest.param("flow.tasks", {"torch"}, marks=pytest.mark.slow),
    ],
)
def test_each_process_loads_only_what_it_needs(module, unwanted):
    loaded = python("-c", f"import sys, prefect_gpusafe.{module}; print(*sys.modules)").stdout.split()
    assert not unwanted & set(loaded)


@pytest.mark.slow
def test_every_export_resolves():
    names = [name for name in prefect_gpusafe.__all__ if name != "FOLDER"]
    assert [getattr(prefect_gpusafe, name).__name__ for name in names] == names


def private_names(file, *, on_self):
    """The private attributes that a file uses on `self` or defines, or else those that it uses on other objects."""
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute) and (getattr(node.value, "id", None) == "self") == on_self:
            name = node.attr
        elif isinstance(node, ast.FunctionDef) and on_self:
            name = node.name
        else:
            continue
        if name.startswith("_") and not name.endswith("__"):
            yield name


def test_the_ranks_leave_torchs_private_names_to_one_file():
    of_python = {"_asdict", "_replace", "_make", "_fields", "_getframe", "_current_frames", "_is_immortal"}
    of_python |= {"_run_exitfuncs", "_exit", "_send_signal", "_preload_modules"}
    of_others = {"state.adapters.loaders", "rank.with_prefect", "rank.with_ray"}  # torchdata, Prefect and Ray
    files = {module: file for module, file in FILES.items() if part_of(module) in IN_A_RANK and module not in of_others}
    ours = {name for file in files.values() for name in private_names(file, on_self=True)} - {"_modules"}
    used = {(module, name) for module, file in files.items() for name in private_names(file, on_self=False)}
    assert {(module, name) for module, name in used if name not in ours | of_python} == set()
    imports = {(module, name) for module in FILES for name in imported_by(module)}
    assert {(module, name) for module, name in imports if name.startswith("torch.") and "._" in name} == set()
