"""Rehearses one call of a GPU task. It is no task run, so it needs no Prefect server, and touches no cache."""

import logging
import warnings
from typing import Any
from uuid import uuid4

from prefect.exceptions import MissingContextError
from prefect.logging import get_logger, get_run_logger

from ..controller.rehearsal.runs import Director, Rehearsal
from ..controller.requests import Cancellation, Requests
from ..controller.sinks import RehearsalLogSink
from ..task.payload import Arguments
from .call import Call
from .run import RunnerConfig, in_controller_thread, training_for


def rehearse(
    call: Call, arguments: Arguments, steps: int, config: RunnerConfig, cancellation: Cancellation
) -> Rehearsal:
    call.check(arguments, nodes_share_files=config.connection.embedded)
    run_id, requests, logger = str(uuid4()), Requests((cancellation,)), _logger()
    training = training_for(call, arguments, config.connection, run_id=run_id)
    folder, sinks = f"{config.storage}/rehearsal-{run_id}", [RehearsalLogSink(logger)]
    director = Director(training, lambda: config.cluster(call.options), folder, sinks, requests, steps)
    rehearsal = in_controller_thread(director.rehearse, requests, cancellation)
    logger.log(logging.INFO if rehearsal.same and not rehearsal.doubts else logging.WARNING, "%s", rehearsal)
    for doubt in rehearsal.doubts:
        warnings.warn(doubt, stacklevel=4)
    return rehearsal


def _logger() -> logging.Logger | logging.LoggerAdapter[Any]:
    try:
        return get_run_logger()
    except MissingContextError:
        return get_logger("gpusafe")
