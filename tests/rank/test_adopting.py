"""Which rank's version of each file goes into an adopted checkpoint."""

from prefect_gpusafe.rank.adopting import Seen, assign_copiers


def new(identity):
    return Seen((identity,), fresh=True)


def old(identity):
    return Seen((identity,), fresh=False)


def test_ranks_that_see_one_disk_share_the_work():
    disk = {"a": new(1), "b": new(2), "c": old(3)}
    assert assign_copiers([disk, disk]) == {"a": 0, "b": 1, "c": 0}


def test_older_files_on_another_node_are_left_out():
    first = {"config": new(1), "model": new(2), "rng-0": new(3), "rng-1": old(4)}
    second = {"config": new(5), "model": old(6), "rng-1": new(7), "stale": old(8)}
    assert assign_copiers([first, second]) == {"config": 0, "model": 0, "rng-0": 0, "rng-1": 1}
