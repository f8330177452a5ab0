"""A task's options are checked when it is defined."""

import pytest

from prefect_gpusafe.task.options import TaskOptions


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "workers\n.*greater than 0"),
        ({"gpus_per_worker": 1.5}, "whole number, or a fraction"),
        ({"gpus_per_worker": "some"}, "'auto'"),
        ({"workers": 3, "workers_per_node": 2}, "multiple of workers_per_node"),
        ({"env": {"CUDA_VISIBLE_DEVICES": "0"}}, "set for each rank from its reservation"),
        ({"env": {"A": None}}, "give text, a number or a Secret"),
        ({"resources": {"GPU": 1}}, "gpus_per_worker"),
        ({"gpus_per_worker": 0, "backend": "NCCL"}, "NCCL needs GPUs"),
        ({"preload": ["pytorch-lightning"]}, "'pytorch-lightning' is no module"),
        ({"stall_timeout_seconds": float("nan")}, "finite"),
    ],
)
def test_bad_options_are_refused_at_definition(options, message):
    with pytest.raises(ValueError, match=message):
        TaskOptions(**options)


def test_options_are_read_as_people_type_them():
    options = TaskOptions(workers="2", gpus_per_worker=" Auto ", backend="GLOO", preload="a.b, c", env=None)
    assert (options.workers, options.gpus_per_worker, options.backend) == (2, "auto", "gloo")
    assert (options.preload, options.env) == (("a.b", "c"), {})
