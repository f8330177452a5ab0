"""Equal values have one digest, and others do not."""

import collections
import datetime
import pickle
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from prefect_gpusafe import Checkpoint
from prefect_gpusafe.flow.identity import digest


def reloaded(value):
    return pickle.loads(pickle.dumps(value))


def grown_by_column():
    table = pd.DataFrame({"a": [1, 2]})
    table["b"], table["c"] = [3, 4], ["x", "y"]
    return table


GRID, ROW = np.arange(6.0).reshape(2, 3), [1, [2]]
EQUAL = [  # each group differs from every other
    [(GRID, GRID + 1), (reloaded(GRID), reloaded(GRID + 1))],
    [GRID, np.asfortranarray(GRID), GRID.astype(">f8"), np.repeat(GRID, 2, axis=1)[:, ::2]],
    [GRID.reshape(3, 2)],
    [GRID.astype(np.float32)],
    [np.zeros((0, 2))],
    [np.array(["a", None]), np.array(["a", 1, None], dtype=object)[::2]],
    [np.array(["2020-01-01"], "datetime64[D]")],
    [np.array([(1, 2.0)], "i1,f8"), np.array([(1, 2.0)], np.dtype("i1,f8", align=True))],
    [np.float64(1), reloaded(np.float64(1))],
    [torch.arange(3), torch.arange(9)[:3], torch.tensor([0, 7, 1, 7, 2])[::2]],
    [torch.arange(3) + 1],
    [torch.ones((), dtype=torch.bfloat16)],
    [torch.eye(2).to_sparse(), reloaded(torch.eye(2).to_sparse())],
    [[ROW, ROW], [[1, [2]], [1, [2]]]],
    [{"a": 1, "b": 2}, {"b": 2, "a": 1}],
    [{"a": 2, "b": 1}],
    [collections.OrderedDict(a=1, b=2)],
    [collections.OrderedDict(b=2, a=1)],
    [collections.defaultdict(list, a=1, b=2), collections.defaultdict(list, b=2, a=1)],
    [{1, 9}, {9, 1}],
    [pd.DataFrame({"a": [1, 2], "b": [3, 4], "c": ["x", "y"]}), grown_by_column(), reloaded(grown_by_column())],
    [grown_by_column()[::-1]],
    [pd.Series([2**60, None], dtype="Int64")],
    [pd.Series([2**60 + 1, None], dtype="Int64")],
    [pd.Series(pd.to_datetime(["2020-01-01"]), ["x"]), reloaded(pd.Series(pd.to_datetime(["2020-01-01"]), ["x"]))],
    [pd.Series(["a", "b"], dtype="category"), pd.Series(["a", "b", "a"], dtype="category")[:2]],
    [Checkpoint(1, "/a"), Checkpoint(1, "/a", {"loss": 1})],
    [Checkpoint(1, "/b")],
    [Path("/data") / "a", reloaded(Path("/data") / "a")],
    [datetime.date(2020, 1, 1)],
    [re.compile("a")],
    [len],
    [["ab", "c"]],
    [["a", "bc"]],
    [("a", "bc")],
    [1],
    [True],
    ["1"],
]


def test_equal_values_share_a_digest_and_no_others_do():
    digests = [set(map(digest, group)) for group in EQUAL]
    assert [group for group, found in zip(EQUAL, digests, strict=True) if len(found) > 1] == []
    assert len(set().union(*digests)) == len(EQUAL)


@pytest.mark.parametrize("index", [0, 1, 9, 13, 14])
def test_their_pickles_differ(index):
    assert len(set(map(pickle.dumps, EQUAL[index]))) > 1


def test_a_model_and_a_value_that_holds_itself_have_digests():
    model, loop = torch.nn.Linear(2, 2), [1]
    loop.append(loop)
    assert digest((model, loop)) == digest(reloaded((model, loop))) != digest((torch.nn.Linear(2, 2), loop))


NESTED = st.recursive(
    st.integers(0, 2) | st.text("ab", max_size=2) | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab", max_size=1), inner),
    max_leaves=5,
)


@given(NESTED, NESTED)
def test_digests_agree_just_when_values_do(one, other):
    assert (digest(one) == digest(reloaded(other))) == (one == other)
