import os
import shutil
import sys
import tempfile

import pytest
from hypothesis import settings
from processes import unused_port

# Prefect reads these when it is imported. Each test process gets a server and a home of its own.
PORT = unused_port()
HOME = tempfile.mkdtemp(prefix="tests-prefect-")
os.environ |= {
    "PREFECT_HOME": HOME,
    "RAY_enable_worker_prestart": "0",  # most would never be used
    "PREFECT_GPUSAFE_GPU_LOCK_FILE": f"{HOME}/gpus",  # and simulated GPUs of its own
    "PREFECT_GPUSAFE_STORAGE_OUTLIVES_CONTAINER": "true",  # The tests themselves may run in one.
    "PREFECT_API_URL": f"http://127.0.0.1:{PORT}/api",
    "PREFECT_LOGGING_TO_API_BATCH_INTERVAL": "0.3",
    "PREFECT_SERVER_SERVICES_TASK_RUN_RECORDER_FLUSH_INTERVAL": "1",
}
for service in ("TRIGGERS", "EVENT_PERSISTER", "DB_VACUUM", "FOREMAN", "PAUSE_EXPIRATIONS"):  # no test needs them
    os.environ[f"PREFECT_SERVER_SERVICES_{service}_ENABLED"] = "false"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_collection_finish():
    under_loopback = os.path.exists(os.path.expanduser("~/ray_bootstrap_config.yaml")) and "DO_NOT_TRACK" in os.environ
    if {"ray", "prefect"} & sys.modules.keys() and not under_loopback:
        raise pytest.UsageError("A Ray head would contact other hosts. Run `make test`, or `tests/loopback pytest`.")


def pytest_unconfigure():
    shutil.rmtree(HOME, ignore_errors=True)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI allows no skipped test: {report.longrepr}"
    return report


@pytest.fixture(scope="session")
def api():
    """A real Prefect server."""
    from flows import Server

    with Server(PORT, HOME) as server:
        yield server


def ray_without_gpus(api):
    """An embedded Ray, which the flows of a module or of a class share."""
    from prefect_gpusafe import GPUSafeTaskRunner

    with GPUSafeTaskRunner(init_kwargs={"num_cpus": 8, "num_gpus": 0}):
        yield


cpus = pytest.fixture(ray_without_gpus, scope="module", name="cpus")
class_cpus = pytest.fixture(ray_without_gpus, scope="class", name="class_cpus")  # Other tests start their own Ray.


@pytest.fixture
def project(tmp_path, monkeypatch):
    """Writes modules into an importable working folder."""
    import importlib
    import textwrap

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)

    def write(name, text=""):
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(textwrap.dedent(text))
        importlib.invalidate_caches()
        return file

    return write


@pytest.fixture
def shorten(monkeypatch):
    """Sets timeouts by name, for the controller and for the nodes that it sets up."""
    from prefect_gpusafe.common.timeouts import TIMEOUTS

    def set_timeouts(**seconds):
        for name, value in seconds.items():
            monkeypatch.setattr(TIMEOUTS, name, value)

    return set_timeouts
