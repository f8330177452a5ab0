"""What a node imports, forks and cleans up."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from local import train
from processes import alive, eventually, marked, node_process

from prefect_gpusafe.protocol.messages import Began


@pytest.mark.parametrize(
    ("code", "imports"), [("", 1), ("import pyarrow", 1), ("threading.Timer(600, print).start()", 5)]
)
@pytest.mark.slow
@pytest.mark.long
def test_a_preloaded_module_is_imported_once_for_all_ranks_and_attempts_unless_it_starts_a_thread(
    project, code, imports
):
    text = f"import threading\nthreading.Timer.daemon = True\nprint(file=open('imports', 'a'))\n{code}"
    heavy = project("site/heavy.py", text)
    text = """
        import heavy, torch.distributed
        from prefect_gpusafe import current_rank
        def train():
            torch.distributed.barrier()
            return 1 / (current_rank().attempt - 1)
    """
    project("light.py", text)
    ran = train("light:train", workers=2, retries=1, preload="json, heavy", env={"PYTHONPATH": heavy.parent})
    assert ran.result == 1
    assert Path("imports").read_text().count("\n") == imports


@pytest.mark.slow
def test_a_preload_that_is_missing_is_named_and_uses_no_retry():
    ran = train("jobs:describe", preload=["transfromers"], retries=1)
    assert re.match("transfromers cannot be imported on .* leave it out of preload", str(ran.error))
    assert not ran.errors


def test_a_detached_child_is_gone_between_attempts_and_at_the_end_as_is_the_scratch_folder(tmp_path):
    earlier, scratch, mode = train("faults:leave_a_daemon", tmp_path, retries=1).result
    assert earlier == [False]
    assert [alive(int(file.name)) for file in tmp_path.iterdir()] == [False, False]
    assert mode & 0o777 == 0o700
    assert not tmp_path.joinpath(scratch).exists()


@pytest.mark.parametrize(
    ("part", "cause"), [("reaper", "The reaper was killed."), ("launcher", "The launcher was killed by SIGKILL.")]
)
@pytest.mark.slow
def test_when_a_process_of_the_node_is_killed_its_ranks_go_and_the_node_is_lost(part, cause, tmp_path):
    with ThreadPoolExecutor() as pool:
        running = pool.submit(train, "faults:stay", tmp_path, env={"MARK": tmp_path})
        eventually((tmp_path / "running").exists)
        node_process(tmp_path, part).kill()
        error = str(running.result().error)
    assert error.startswith("Lost node 127.0.0.1")
    assert cause in error
    assert eventually(lambda: not marked(tmp_path), 10)


@pytest.mark.slow
def test_a_launcher_whose_reaper_is_killed_as_it_starts_takes_no_other_process_for_that(tmp_path):
    def started_launcher():
        with contextlib.suppress(psutil.NoSuchProcess, StopIteration):  # Processes come and go while a node starts.
            return node_process(tmp_path, "launcher")

    with ThreadPoolExecutor() as pool:
        running = pool.submit(train, "faults:stay", tmp_path, env={"MARK": tmp_path})
        eventually(started_launcher).parent().kill()
        assert "The reaper was killed." in str(running.result().error)
    assert eventually(lambda: not marked(tmp_path), 10)


@pytest.mark.slow
def test_ranks_are_ended_by_their_node_when_the_controller_falls_silent(shorten, tmp_path):
    shorten(orphaned_ranks=2)

    def freeze(event, controller):
        if isinstance(event, Began):
            eventually(lambda: not marked(tmp_path))

    ran = train("faults:stay", tmp_path, env={"MARK": tmp_path}, sink=freeze)
    assert "No word from the flow for 2 s" in str(ran.error)
