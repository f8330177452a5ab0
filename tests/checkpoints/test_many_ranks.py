"""Reading a checkpoint of many ranks takes memory for the tensors, and not for each rank's list of them."""

import io
import tracemalloc

import torch

from prefect_gpusafe.checkpoints.loop_files import LAYOUT, TENSOR, LoopCheckpoint, write_rank

ROWS = 32


def write_sharded(folder, ranks, tensors):
    """Each tensor counts up from its own number."""
    folder.mkdir()
    rows = ROWS // ranks
    for rank in range(ranks):
        shards = {f"model/{n}": torch.arange(rank * rows, (rank + 1) * rows) + n for n in range(tensors)}
        layout = {"offset": (rank * rows,), "size": (rows,), "shape": (ROWS,)}
        state = {"model": {key.partition("/")[2]: {TENSOR: key} | layout for key in shards}}
        tree = {"layout": LAYOUT, "world_size": ranks, "state": state, "kinds": {"model": {"kind": "module"}}}
        torch.save(tree, file := io.BytesIO())
        write_rank(folder, rank, ranks, file.getvalue(), shards, ())
    return folder


def resize(checkpoint):
    """The last rank of twice as many reads its share."""
    saved = checkpoint.of_rank(0)
    stubs = saved.tree["state"]["model"]
    blocks = [saved.block(stub, ("state", "model", key), (ROWS - 1,), (1,)) for key, stub in stubs.items()]
    assert torch.equal(torch.cat(blocks), torch.arange(len(stubs)) + ROWS - 1)


def put_together(checkpoint):
    state = checkpoint.state_dict("model")
    assert all(torch.equal(tensor, torch.arange(ROWS) + int(key)) for key, tensor in state.items())


def hold_every_rank(checkpoint):
    return [checkpoint.of_rank(rank) for rank in range(checkpoint.world_size)]


def test_a_resize_and_an_export_take_as_much_memory_for_16_ranks_as_for_4(tmp_path):
    folders = [write_sharded(tmp_path / str(ranks), ranks, 60) for ranks in (4, 16)]

    def peak(read, folder):
        tracemalloc.start()
        read(LoopCheckpoint.in_folder(folder))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    for read, grows in ((hold_every_rank, True), (resize, False), (put_together, False)):
        # A peak also counts what other threads allocate meanwhile, so the least of a few stands.
        few, many = (min(peak(read, folder) for _ in range(3)) for folder in folders)
        assert (many > 1.7 * few) == grows, (read.__name__, few, many)
