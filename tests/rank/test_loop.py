"""The resumable loop on real ranks."""

import os
import time
from signal import SIGKILL, SIGTERM

import pytest
import torch
from local import train
from loops import digest
from tables import rows

from prefect_gpusafe import StorageError
from prefect_gpusafe.cluster.local import LocalCluster
from prefect_gpusafe.controller import events
from prefect_gpusafe.controller.requests import Requests, SaveRequests
from prefect_gpusafe.protocol.messages import Exited, Reports

OPTIMIZERS = {"preload": None, "retries": 1}


def resumed(ran):
    return [row["Resumed from"].removeprefix("step ") for row in rows(ran.artifacts["attempts"])]


@pytest.mark.long
def test_killed_at_any_step_three_ranks_end_bit_for_bit_the_same():
    calm = train("loops:learn", kwargs={"plan": (), "kind": "ddp", "workers": 1}, workers=3, **OPTIMIZERS).result
    plan = [(2, "step", SIGKILL), (4, "epoch", SIGKILL), (6, "snapshot", SIGKILL), (7, "step", SIGTERM)]
    plan += [(11, "step", SIGKILL), (12, "export", SIGKILL)]
    ran = train("loops:learn", plan, "ddp", kwargs={"workers": 1}, workers=3, preload=None, retries=len(plan))
    assert ran.result["ranks"] == calm["ranks"]
    assert resumed(ran) == ["-", "-", "3", "3", "9", "9", "12"], "The optimizer steps in every third step."
    assert all("SIGKILL" in str(error) for error in ran.errors)
    assert not ran.warnings.count("loop.save()") + ran.warnings.count("did not open")
    assert sorted(pair for _, seen, _ in calm["ranks"] for pair in seen) == [
        (e, i) for e in range(3) for i in range(26)
    ]

    last = ran.result["last"]
    assert (last.step, list(last.metrics)) == (12, ["total"])
    assert digest(*last.state_dict("model").values()) == calm["weights"]
    assert list(last.state_dict("model"))[:2] == ["0.weight", "0.bias"]
    files = {file.name: torch.load(file) for file in last.path.iterdir()}
    assert "model/0.weight" in files["shared-0.pt"]
    assert "tally/counts" in files["tensors-1.pt"]["tensors"]
    assert ran.artifacts["progress"] == 100


def test_without_the_optimizer_in_its_state_it_ends_otherwise():
    plans = ((), [(8, "step", SIGKILL)])
    calm, killed = (
        train("loops:learn", plan, "ddp", kwargs={"workers": 0, "leave_at": None, "forget": True}, **OPTIMIZERS).result
        for plan in plans
    )
    assert killed["restored"] == 6
    assert calm["weights"] != killed["weights"]


@pytest.mark.long
def test_fsdp_resumes_exactly_and_with_more_ranks_and_takes_each_sample_once(tmp_path):
    options = {"workers": 2, "preload": ["torch._dynamo", "torch.distributed.fsdp"], "retries": 2}
    calm = train("loops:learn", kwargs={"plan": (), "kind": "fsdp"}, **options).result
    ran = train("loops:learn", [(5, "step", SIGKILL), (9, "step", SIGKILL)], "fsdp", **options)
    assert ran.result["ranks"] == calm["ranks"]
    assert digest(*ran.result["last"].state_dict("model").values()) == calm["weights"]
    assert ran.result["last"].state_dict("optimizer")["state"][0]["exp_avg"].shape == (64, 16)

    options |= {"folder": tmp_path / "keys" / "grow"}
    left = train(
        "loops:learn",
        kwargs={
            "plan": (),
            "kind": "fsdp",
            "workers": 0,
            "leave_at": 6,
            "forget": False,
            "journal": tmp_path / "journal",
        },
        **options,
    )
    grown = train(
        "loops:learn",
        kwargs={
            "plan": (),
            "kind": "fsdp",
            "workers": 0,
            "leave_at": 7,
            "forget": False,
            "journal": tmp_path / "journal",
        },
        **options | {"workers": 3},
    )
    assert grown.result == left.result, "the optimizer makes no step at 7, so the weights are the restored ones"
    ended = train(
        "loops:learn",
        kwargs={
            "plan": (),
            "kind": "fsdp",
            "workers": 0,
            "leave_at": None,
            "forget": False,
            "journal": tmp_path / "journal",
        },
        **options | {"workers": 3},
    )
    assert ended.result["restored"] == 7
    assert sorted((tmp_path / "journal").read_text().split()) == sorted(f"{e}:{i}" for e in range(3) for i in range(26))


def test_what_all_ranks_have_is_held_once_on_each_node_and_stored_once(tmp_path):
    result = train(
        "loops:count",
        tmp_path,
        kwargs={"steps": 3, "megabytes": 20},
        workers=4,
        workers_per_node=2,
        cluster=LocalCluster(nodes=2),
    ).result
    assert 20 << 20 < result["held"] < 21 << 20, "It never changes, so all snapshots share it."
    assert 20 << 20 < sum(file.stat().st_size for file in result["last"].path.iterdir()) < 21 << 20
    assert result["last"].state_dict("large").sum() == 20 << 18


def test_with_too_little_memory_it_says_so_once_and_resumes_from_the_storage(tmp_path):
    ran = train(
        "loops:count",
        tmp_path,
        kwargs={"steps": 60, "megabytes": 1, "little_memory": True, "die_at": 50},
        workers=2,
        retries=1,
        save_every_seconds=0.2,
    )
    assert ran.warnings_about("memory", "save_every_seconds") == 1
    assert 0 < ran.result["restored"] < 50
    assert (ran.result["counted"], ran.result["held"]) == (60, 0)
    assert sum(file.stat().st_size for file in ran.result["last"].path.iterdir()) < 1.5 * 2**20


def test_the_last_snapshot_of_a_failed_task_reaches_the_storage_and_another_state_does_not_fit_it(tmp_path):
    folder = tmp_path / "keys" / "failed"
    failed = train("loops:learn", [(4, "step", SIGKILL)], folder=folder, preload=None)
    assert [stored.step for stored in failed.kept] == [3]
    before = {file: file.stat().st_mtime for file in folder.rglob("*")}
    ran = train("loops:count", tmp_path, folder=folder, retries=1, keep_checkpoints=1)
    assert isinstance(ran.error, StorageError)
    assert "counted is not in the checkpoint" in str(ran.error)
    assert not ran.errors
    assert {file: file.stat().st_mtime for file in folder.rglob("*")} == before


def test_a_snapshot_follows_when_steps_become_much_slower(tmp_path):
    assert train("loops:slow_down", tmp_path, retries=1).result >= int((tmp_path / "slow").read_text())


def test_a_rank_that_dies_within_the_last_save_does_not_keep_the_others_waiting_for_their_grace():
    ran = train("paced:dies_in_the_last_save", workers=2, grace_seconds=3600)
    assert ran.result == 3


def test_a_time_budget_spans_retries_and_ends_in_success(tmp_path):
    def use_it_up(event, controller):
        """However slow the machine is, the budget's last second begins only with the fault."""
        if isinstance(event, Exited) and controller._attempts == 1:
            controller._relay._budget_ends = time.monotonic() + 1

    options = {"workers": 2, "retries": 1, "time_budget_seconds": 3600, "save_every_seconds": 0.1}
    ran = train("loops:count", tmp_path, kwargs={"die_at": 30}, sink=use_it_up, **options)
    assert len(ran.errors) == 1
    assert ran.result["counted"] == ran.result["step"] == ran.result["last"].step > 0
    assert [event.action for event in ran.of_kind(events.Asking)].count("finish") == 1


def test_a_request_to_save_lets_a_loop_go_on_and_restarts_code_that_saves_only_when_it_stops(tmp_path):
    requests = Requests()

    def ask(event, controller):
        if isinstance(event, Reports) and not os.path.exists(asked := tmp_path / "asked"):
            asked.touch()
            SaveRequests.count += 1
        if controller._checkpoints.kept():
            requests.finish.set()

    ran = train("loops:count", tmp_path, workers=2, requests=requests, sink=ask)
    assert resumed(ran) == ["-"]
    assert ran.kept[0].step == ran.result["step"] > ran.kept[1].step

    def ask_when_running(event, controller):
        if (tmp_path / "step").exists() and not (tmp_path / "asked").exists():
            (tmp_path / "asked").touch()
            SaveRequests.count += 1

    for name in ("asked", "step"):
        (tmp_path / name).unlink()
    ran = train("loops:until_stopped", tmp_path, sink=ask_when_running, max_preemptions=0)
    assert resumed(ran) == ["-", str(ran.result)]


def test_an_async_save_commits_when_it_is_done_and_a_failed_one_commits_nothing():
    ran = train("with_dcp:save_in_background", workers=2)
    assert [stored.step for stored in ran.kept] == [3, 1]
    assert ran.result == (1, [3.0] * 6)
    assert "the disk fell off" in ran.logs
    error = train("with_dcp:save_in_background", 2).error
    assert isinstance(error, StorageError)
    assert "the disk fell off. It was the task's last save" in str(error)


@pytest.mark.parametrize("die_at", [7, pytest.param(10, marks=pytest.mark.long)])
def test_a_tensor_that_was_the_same_on_all_ranks_never_hides_a_later_difference(die_at):
    (step, first), (_, second) = train("loops:diverge_late", die_at, workers=2, retries=1).result
    assert (first, second) == (0, max(0, step - 5))
    assert step > 0
