"""When the controller asks a framework for a save."""

from prefect_gpusafe.common.timeouts import TIMEOUTS
from prefect_gpusafe.controller.monitor import AttemptMonitor, MonitorSettings
from prefect_gpusafe.controller.requests import Growth, RequestRelay, Requests
from prefect_gpusafe.protocol import messages


def test_a_save_that_takes_longer_than_the_interval_is_followed_by_a_whole_interval_of_training():
    relay = RequestRelay(Requests(), None, 10, Growth(1, lambda: 1), print)
    monitor = AttemptMonitor(["node"], MonitorSettings(None, 30, False, TIMEOUTS), now=0)
    relay.begin_attempt(now=0)
    monitor.record(messages.Began(0), now=0)
    asked = []
    for now in range(100):
        if messages.Ask("save") in relay.commands(monitor, now):
            asked.append(now)
            monitor.record(messages.Ack(0, "save", polls=now, saves_on_request=True), now)
        if asked and now == asked[-1] + 25:
            monitor.record(messages.Saved(None), now)
    assert asked == [10, 45, 80]
