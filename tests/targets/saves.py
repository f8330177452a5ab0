"""Training functions that exercise the storage."""

import os
import signal
from pathlib import Path

import torch
import torch.distributed as dist
from jobs import gather

from prefect_gpusafe import current_rank

NAME = "odd [name] #1?*é.bin"


def save_then_die():
    me = current_rank()
    if last := me.latest_checkpoint():
        found = gather(sorted(file.read_text() for file in last.path.rglob("*.bin")))
        with me.save_checkpoint(2) as folder:
            (folder / "empty").touch()
        return found, os.listdir(me.latest_checkpoint().path), me.latest_checkpoint()
    with me.save_checkpoint(1, sharded=True) as folder:
        (folder / f"deep/{me.rank}").mkdir(parents=True)
        (folder / f"deep/{me.rank}" / NAME).write_text(f"from {me.rank}")
    dist.barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def save_ahead(folder):
    me = current_rank()
    for step in (1, 2, 3):
        with me.save_checkpoint(step) as saved:
            (saved / "held.bin").write_bytes(bytes(40 << 20))
        Path(folder, f"saved-{step}").touch()
    return me.latest_checkpoint()


def fill_the_disk():
    me = current_rank()
    with me.save_checkpoint(1) as folder:
        (folder / "small").write_text("whole")
    with me.save_checkpoint(2) as folder:
        torch.save(torch.zeros(10**7), folder / "large")


def save_twice_at_one_step():
    me = current_rank()
    for text in ("first", "second", "torn"):
        try:
            with me.save_checkpoint(5) as folder:
                (folder / "text").write_text(text)
                (folder / "link").symlink_to(__file__)
                assert text != "torn"
        except AssertionError:
            return me.latest_checkpoint()


def save(step, content=b"weights", **options):
    with current_rank().save_checkpoint(step, **options) as folder:
        (folder / "state").write_bytes(content)


def save_nothing(sharded):
    save(1)
    with current_rank().save_checkpoint(2, sharded=sharded) as folder:
        if current_rank().rank and not sharded:
            (folder / "state").touch()
    dist.barrier()


def rot_then_ignore():
    """The newest large checkpoint rots. The second attempt opens what it is offered, and the third does not."""
    me = current_rank()
    if me.attempt == 1:
        for step in (1, 2):
            save(step, bytes(40 << 20))
        with open(me.latest_checkpoint().path / "state", "r+b") as file:
            file.write(b"!")
    if me.attempt == 2:
        assert me.latest_checkpoint().path.is_dir()
    assert me.attempt == 3
    return me.latest_checkpoint()


def lose_the_storage(storage):
    if current_rank().attempt == 1 and not os.path.exists(f"{storage}.away"):
        save(1)
        os.rename(storage, f"{storage}.away")
        os.kill(os.getpid(), signal.SIGKILL)
    return "trained from scratch"


def adopt_from_own_disk(disks):
    me = current_rank()
    source = Path(disks, str(me.rank))
    for name in ("model", "rng-0") if me.rank == 0 else ("rng-1",):
        (source / name).write_text("new")
    me.adopt_checkpoint(1, source)
    return {file.name: file.read_text() for file in me.latest_checkpoint().path.iterdir()}


def variable(name):
    return os.environ[name]
