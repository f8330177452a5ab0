"""The deadlines that are not a task's options, in one object that tests can shorten, and a loop to wait with."""

import time
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass
class Timeouts:
    """The deadlines, all in seconds."""

    # The controller
    node_silence: float = 30  # a node that does not answer for this long is lost
    first_answer: float = 900  # importing torch from a cold network disk can take minutes
    examination: float = 240  # for a node to answer about its GPUs. The node's own deadlines end earlier.
    gather_after_exit: float = 2  # a loop that still waits then is waiting for the rank that has gone
    collateral: float = 10  # how long the real cause may lag behind the errors that it causes
    exit_handlers: float = 30  # for a sign of progress from ranks that have all returned, and not yet exited
    missed_heartbeat: float = 1.5
    least_start: float = 600  # for the imports to end, however short the stall timeout is
    hold_reservation: float = 30  # over a longer retry delay, the GPUs go back to the cluster
    announce_wait: float = 2  # a shorter wait is not logged
    announce_node_wait: float = 20
    repeat_wait: float = 300
    join_group: float = 120  # for all ranks to join, from the first one's arrival at the rendezvous
    growth_check: float = 5  # An elastic gang looks for room this often.
    waste_window: float = 120  # over which idle GPUs, data and saving are judged
    first_rehearsed_step: float = 1800  # Code that has no loop would otherwise be rehearsed to its end.
    futile_growth: float = 60  # the first pause after a restart that brought no more ranks

    # Ray
    reach_cluster: float = 5
    placement_round: float = 5
    short_placement_round: float = 1  # for a placement, where another shape or another GPU could be tried instead
    autoscaler_round: float = 30
    close_node: float = 10
    start_ray: float = 300
    # After this silence the cluster is joined anew. Ray would end this process after 60.
    connection_silence: float = 30
    frozen_flow: float = 15  # a flow that is silent for this long loses its places in the queue

    # A node
    orphaned_ranks: float = 90  # ranks are ended when the controller has not been heard for this long
    device_probe: float = 120  # for CUDA to start
    driver_ready: float = 30  # for Fabric Manager to come up
    driver_answer: float = 30  # for NVML to answer
    failed_exit_handlers: float = 10  # for the exit handlers of a rank that has raised
    unkillable: float = 10  # for a process to die of SIGKILL
    cleanup_helpers: float = 3  # for torch's and multiprocessing's helpers to remove shared memory
    transient_gpu_fault: float = 2  # for a GPU's last user to leave
    stack_dump: float = 0.3
    stack_answer: float = 2  # A rank that has not shown its stack by then is asked with a signal.
    output_interval: float = 5  # The ranks' output is written to the storage this often.
    store_output: float = 10  # for the last output to reach the storage
    work_at_risk: float = 30  # less is never worth a warning

    # The storage
    storage_retry_delays: tuple[float, ...] = (0.5, 1, 2, 4, 8, 15)
    storage_visible: float = 3  # for a node to see what the controller wrote
    checkpoint_whole: float = 600  # for a checkpoint that this attempt saved to reach the storage
    storage_stall: float = 300  # An upload or a verification that moves no byte for this long is given up.
    lease: float = 300
    lease_renewal: float = 60
    key_check: float = 2  # A run that waits for a checkpoint_key looks this often.

    # Prefect
    artifacts_catch_up: float = 15
    artifacts_queue: float = 600  # for the last update to get its turn, under the budget or the API's limit
    close_when_stopped: float = 3  # for pruning and the artifacts to end, after a cancellation
    stop_tasks: float = 15  # for ordinary tasks to end
    after_sigterm: float = 24  # for GPU tasks to save. Prefect kills a cancelled deployment run after 30.
    store_when_stopped: float = 6  # the part of `after_sigterm` that is kept for the last save to reach the storage
    deliver_logs: float = 10

    # The command line
    doctor_answer: float = 180
    audit_import: float = 600
    gather_stacks: float = 10
    board_interval: float = 1  # A flow shows its gangs, and looks for questions, this often.
    silent_flow: float = 30
    forget_flow: float = 900

    def adopt(self, other: "Timeouts") -> None:
        """Takes on another object's values, as a node's processes do with the controller's."""
        vars(self).update(vars(other))


TIMEOUTS = Timeouts()


def polling(seconds: float, interval: float = 0) -> Iterator[float]:
    """Yields the seconds that are left: at once, then after each interval, and a last time when none is left.

    Example:
        is_there = any(file.exists() for _ in polling(10, interval=0.1))
    """
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        yield left
        time.sleep(max(0, min(interval, deadline - time.monotonic())))
    yield 0
