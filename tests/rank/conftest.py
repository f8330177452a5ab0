import pytest
from in_process import next_attempt


@pytest.fixture
def call(tmp_path):
    """Calls a function under one key, as another flow run each time."""
    calls = []

    def run(function, **kwargs):
        calls.append(kwargs)
        me = next_attempt(tmp_path / "keys" / "nightly", call=str(len(calls)), arguments=kwargs)
        result = function(**kwargs, me=me)
        me._context.known.judge_reuse()
        return result

    return run
