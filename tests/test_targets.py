"""References to the user's code, and the arguments that go with them."""

import functools
import importlib
from pathlib import Path

import pytest

from prefect_gpusafe import PayloadError
from prefect_gpusafe.flow.call import read_source
from prefect_gpusafe.task.targets import FunctionTarget, ScriptTarget


def closure():
    def inner():
        pass

    return inner


@pytest.mark.parametrize(
    "target", [lambda: 1, closure(), functools.partial(closure), "train", "train.py", "a b:c", "jobs:", "", 7]
)
def test_what_cannot_be_imported_is_refused_with_what_to_write(target):
    with pytest.raises(PayloadError, match=r'gpu_task\("package.module:function"\)'):
        FunctionTarget.of(target)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("package.module:fit", FunctionTarget("fit", module="package.module")),
        ("package.module.fit", FunctionTarget("fit", module="package.module")),
        (" module : Trainer.fit() ", FunctionTarget("Trainer.fit", module="module")),
        ("my code/train-1.py:fit", FunctionTarget("fit", file="my code/train-1.py")),
    ],
)
def test_a_function_is_read_as_people_write_it(text, expected):
    assert FunctionTarget.of(text) == expected
    assert expected.short_name == "fit"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("code/train.py", ScriptTarget(file="code/train.py")),
        (Path("train"), ScriptTarget(file="train")),
        ("package.train", ScriptTarget(module="package.train")),
        ("-m package.train", ScriptTarget(module="package.train")),
    ],
)
def test_a_script_is_read_as_people_write_it(text, expected):
    assert ScriptTarget.of(text) == expected
    assert expected.short_name == "train"


def test_a_package_is_located_without_being_imported_and_as_a_script_by_its_main(project):
    init, main = project("shy_package/__init__.py", "1 / 0"), project("shy_package/__main__.py")
    assert FunctionTarget("fit", module="shy_package").locate() == init
    assert ScriptTarget(module="shy_package").locate() == main


@pytest.mark.parametrize(("body", "loop_is_preloaded"), [("me.resumable(model=model)", True), ("me.report({})", False)])
def test_the_loop_is_preloaded_only_for_a_file_that_uses_it(tmp_path, body, loop_is_preloaded):
    (file := tmp_path / "training.py").write_text(f"def train(me, model):\n    {body}\n")
    uses = read_source(FunctionTarget.of(f"{file}:train")).uses
    assert [importlib.import_module(name).Loop.__name__ for name in uses] == ["Loop"] * loop_is_preloaded
