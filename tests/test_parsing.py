"""A task's source is parsed while other threads of the flow's process parse theirs."""

import ast
import gc
import sys

import pytest

from prefect_gpusafe.common.parsing import parse_python

SOURCE = "total = [price * 2 for price in prices]\n" * 2000


@pytest.fixture
def parses_in_each_collection():
    """A finalizer that gives another thread its turn does the same, but only now and then."""

    def parse(phase, details):
        ast.parse("other")

    gc.callbacks.append(parse)
    yield
    gc.callbacks.remove(parse)


@pytest.mark.usefixtures("parses_in_each_collection")
def test_a_parse_is_not_overtaken_by_another():
    assert len(parse_python(SOURCE).body) == 2000
    if (3, 11, 5) <= sys.version_info < (3, 11, 8):  # Other releases may not have the fault.
        with pytest.raises(SystemError, match="recursion depth mismatch"):
            ast.parse(SOURCE)


def test_the_garbage_collector_is_left_as_it_was():
    with pytest.raises(SyntaxError):
        parse_python("(")
    assert gc.isenabled()
    gc.disable()
    try:
        parse_python("")
        assert not gc.isenabled()
    finally:
        gc.enable()
