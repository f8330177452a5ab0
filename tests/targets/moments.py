"""Disturbs a training at named moments, one in each attempt."""

import os
import shutil
import time
from pathlib import Path

from prefect_gpusafe import current_rank


class Moments:
    """`plan` has a (fit, moment, step, signal) for each attempt. It strikes at the first such moment from there on."""

    def __init__(self, folder, plan):
        self._me, self._journal = current_rank(), Path(folder, "struck")
        self._fault = plan[self._me.attempt - 1] if self._me.attempt <= len(plan) else None
        self.fit = 0
        self.output = f"{folder}/attempt-{self._me.attempt}"  # as on another node, which lacks the last attempt's files
        shutil.rmtree(f"{folder}/attempt-{self._me.attempt - 1}", ignore_errors=True)

    def reach(self, moment, step):
        if self._fault and self._me.rank == self._me.world_size - 1:
            fit, wanted, first_step, signal = self._fault
            if moment == wanted and (self.fit, step) >= (fit, first_step):
                self._fault = None
                with open(self._journal, "a") as journal:
                    print(moment, file=journal)
                os.kill(os.getpid(), signal)
                while not self._me._channel._actions:  # The stop must come at this very step.
                    time.sleep(0.005)

    def export(self, *facts):
        """As the lines behind a fit, which must never see a half-trained model."""
        with open(self._journal.with_name("exported"), "a") as journal:
            print(self.fit, *facts, file=journal)
