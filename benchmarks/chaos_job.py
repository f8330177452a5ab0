"""The deterministic trainings of the chaos run, which inject the planned fault into each attempt."""

import asyncio
import contextlib
import hashlib
import os
import signal
import threading
import time
from itertools import takewhile
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from prefect_gpusafe import current_rank
from prefect_gpusafe.rank.links import Link
from prefect_gpusafe.snapshots import schedule, staging
from prefect_gpusafe.state.random_state import get_random_state, set_random_state


class Faults:
    """Each fault is a method. One that takes time to act then waits, so that an attempt has one fault only."""

    def __init__(self, plan, flow_pid, journal):
        me = current_rank()
        self._flow_pid, self._journal, self._first, self._injected = flow_pid, journal, None, None
        fault = plan[me.attempt - 1] if me.attempt <= len(plan) else None
        self._fault = fault if fault and fault["rank"] == me.rank else None

    def note(self, text):
        with open(self._journal, "a") as file:
            print(current_rank().attempt, text, file=file)

    def maybe_inject(self, step, *, in_save):
        self._first = self._first or step
        if self._injected == "sigterm_and_failed_save" and in_save:
            raise OSError("the last save fails")
        if self._injected and not in_save:
            time.sleep(0.05)  # The training could otherwise end before the notice has gone round.
        if self._fault and self._fault["in_save"] == in_save and step >= self._first + self._fault["after"]:
            self._injected, self._fault = self._fault["kind"], None
            self.note("injected")
            getattr(self, self._injected)()

    def kill_rank(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def segfault(self):
        os.kill(os.getpid(), signal.SIGSEGV)

    def exception(self):
        raise ValueError("a bad batch")

    def hang(self):
        time.sleep(3600)

    def hang_beside_a_writer(self):
        def write():
            while True:
                self._journal.with_name("monitor").write_bytes(bytes(60_000))
                time.sleep(1.5)

        threading.Thread(target=write, daemon=True).start()
        self.hang()

    def sigterm(self):
        os.kill(os.getpid(), signal.SIGTERM)

    sigterm_and_failed_save = sigterm

    def sigterm_under_asyncio(self):
        async def listen():
            asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, print)
            self.sigterm()
            await asyncio.sleep(0.05)

        asyncio.run(listen())

    def sigterm_to_the_node(self):
        *_, reaper = takewhile(
            lambda process: "prefect_gpusafe.node" in str(process.cmdline()), psutil.Process().parents()
        )
        for process in (reaper, *reaper.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()

    def kill_launcher(self):
        os.kill(os.getppid(), signal.SIGKILL)
        self.hang()

    def kill_launcher_within_a_transfer(self):
        send = Link.send_bytes

        def send_half(link, data):
            if isinstance(data, memoryview):
                send(link, data[: len(data) // 2])
                self.kill_launcher()
            send(link, data)

        Link.send_bytes = send_half

    def kill_agent(self):
        self._kill_below_the_flow("ray::Agent")

    def kill_ray(self):
        self._kill_below_the_flow("raylet")

    def _kill_below_the_flow(self, name):
        for process in psutil.Process(self._flow_pid).children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.name().startswith(name):
                    process.kill()
        self.hang()


class Training:
    def __init__(self):
        torch.manual_seed(0)
        self.data, self.device = torch.randn(200, 16), current_rank().device
        self.model = torch.nn.Sequential(torch.nn.Linear(16, 256), torch.nn.Dropout(0.2), torch.nn.Linear(256, 1))
        self.model.to(self.device)
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=1e-3)
        self._parallel = torch.nn.parallel.DistributedDataParallel(self.model)
        torch.manual_seed(current_rank().rank)

    def step(self, batch):
        batch = batch.to(self.device)
        self.optimizer.zero_grad()
        (self._parallel(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        self.optimizer.step()

    def digest(self):
        dist.barrier()
        return hashlib.sha256(b"".join(p.detach().cpu().numpy().tobytes() for p in self.model.parameters())).hexdigest()


def with_loop(steps, plan, flow_pid, journal):
    """It takes a snapshot after every step, so that faults meet many. A fault "in a save" falls within one."""
    me, training, faults = current_rank(), Training(), Faults(plan, flow_pid, journal)
    schedule.Schedule.interval, copy, counted = 0, staging.Staging.__init__, torch.zeros((), dtype=torch.long)
    staging.CLONED_BYTES = 4096  # As in a real model, most of the state is copied while the training goes on.

    def copy_with_fault(*arguments):
        copy(*arguments)
        faults.maybe_inject(loop.step, in_save=True)

    with me.resumable(model=training.model, optimizer=training.optimizer, counted=counted) as loop:
        loop.ignore("faults")  # Each attempt has its own.
        staging.Staging.__init__ = copy_with_fault
        if counted != loop.step:
            faults.note("torn")
        reached = journal.with_name("reached")
        if me.rank == 0 and me.attempt > 1 and reached.exists():
            faults.note(f"lost={os.path.getsize(reached) - loop.step}")
        for _ in loop.epochs(steps // 25):
            for batch in loop.batches(training.data, 8):
                me.report()
                faults.maybe_inject(loop.step, in_save=False)
                training.step(batch)
                counted += 1
                if me.rank == 0 and plan:
                    reached.touch()
                    os.truncate(reached, loop.step)  # No kill can tear a file's size.
    return training.digest()


def by_hand(steps, plan, flow_pid, journal):
    me, training, faults = current_rank(), Training(), Faults(plan, flow_pid, journal)
    if last := me.latest_checkpoint():
        try:
            states = [torch.load(last.path / f"{rank}.pt", "cpu") for rank in range(me.world_size)]
            assert {state["step"] for state in states} == {last.step}
        except Exception:
            faults.note("torn")
            raise
        training.model.load_state_dict(states[me.rank]["model"])
        training.optimizer.load_state_dict(states[me.rank]["optimizer"])
        set_random_state(states[me.rank]["random"])

    for step in range(last.step + 1 if last else 1, steps + 1):
        me.report({}, step=step, total=steps)
        faults.maybe_inject(step, in_save=False)
        training.step(torch.randn(8, 16))
        if (stop := me.should_stop()) or step % 4 == 0:
            with me.save_checkpoint(step, sharded=True) as folder:
                file = Path(folder, f"{me.rank}.pt")
                file.write_bytes(b"half of a file")
                faults.maybe_inject(step, in_save=True)
                state = {"model": training.model.state_dict(), "optimizer": training.optimizer.state_dict()}
                torch.save(state | {"step": step, "random": get_random_state()}, file)
        if stop:
            return None
    return training.digest()
