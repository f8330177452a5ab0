"""The process's one connection to Ray, which concurrent and nested flows share, and whether it still holds."""

import contextlib
import copy
import logging
import os
import socket
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import ray

from ..common.timeouts import TIMEOUTS
from ..controller.waiter import Waiter
from ..devices.gpu import hides_all_gpus
from ..errors import DeviceError, GPUSafeError, PlacementError
from . import ray_private
from .address import cluster_to_join
from .project import Project, ship

EMBEDDED_VARIABLE = "PREFECT_GPUSAFE_IN_EMBEDDED_RAY"  # set for ordinary tasks
WATCH_SECONDS = 1
# A command only looks at a cluster, so it ships no project, and keeps Ray's log out of its own output.
COMMAND_LINE_OPTIONS = {"runtime_env": {"working_dir": None}, "log_to_driver": False, "logging_level": logging.ERROR}
SOCKET_FOLDER_BYTES = 30  # Ray adds about 70, and the path of a socket may have 107

logger = logging.getLogger("prefect.gpusafe")


class Link:
    def __init__(self) -> None:
        self.generation = 0  # it goes up at each break
        self.wanted = threading.Event()  # someone waits for a new connection
        self.problem = ""  # why the last try at one failed
        # An agent that was started ahead for the next gang, under the timeouts that it was given.
        self.spare_agent: dict[str, Any] = {}
        self._up = threading.Event()
        self._up.set()  # a connection that the user has made is theirs to keep
        self._lock = threading.Lock()
        self._is_dead: Callable[[], bool] = lambda: False

    def opened(self, is_dead: Callable[[], bool] = lambda: False) -> None:
        """`is_dead` must answer at once."""
        self._is_dead, self.problem = is_dead, ""
        self.wanted.clear()
        self._up.set()

    def broke(self) -> None:
        with self._lock:
            if self._up.is_set():
                self._up.clear()
                self.generation, self.spare_agent = self.generation + 1, {}

    def holds(self, generation: int) -> bool:
        if self._is_dead():
            self.broke()
        return self._up.is_set() and generation == self.generation

    def require(self, generation: int) -> None:
        if not self.holds(generation):
            raise ConnectionError("The connection to Ray was lost.")

    def wait(self, waiter: Waiter) -> int:
        """Returns the generation of a connection that holds."""

        def is_up(seconds: float) -> bool:
            if self.holds(self.generation):
                return True
            self.wanted.set()
            waiter.reason = f"a new connection to Ray{self.problem and f' ({self.problem})'}"
            return self._up.wait(seconds)

        waiter.until(is_up)
        waiter.reason = ""
        return self.generation


LINK = Link()


@dataclass(frozen=True)
class Connection:
    address: str | None  # None where this process did not choose the cluster
    embedded: bool
    project: Project
    in_ray_task: bool = False


class _Owner:
    """Holds Ray open from a thread of its own, since an embedded Ray dies with the thread that started it."""

    def __init__(self, address: str | None, init_kwargs: dict[str, Any], flow_folders: Sequence[str]) -> None:
        self.init_kwargs = init_kwargs
        self._flow_folders = [*flow_folders, *filter(None, [init_kwargs.get("_temp_dir")])]
        self.users = 0
        self.opened: Future[Connection] = Future()
        self._released = threading.Event()
        self._thread = threading.Thread(target=self._hold, args=(address,), name="gpusafe-ray", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._released.set()
        self._thread.join(TIMEOUTS.start_ray if self.opened.done() else 0)

    def _hold(self, address: str | None) -> None:
        with ray_private.no_automatic_start():
            while not self._released.is_set():
                try:
                    with contextlib.ExitStack() as stack:
                        self._connect_and_watch(address, stack)
                except BaseException as error:
                    if not self.opened.done():
                        self.opened.set_exception(error)
                        return
                    LINK.problem = str(error).partition("\n")[0]
                # A flow that is being stopped along with its Ray needs no new one.
                while not self._released.wait(WATCH_SECONDS) and not LINK.wanted.is_set():
                    pass
        LINK.broke()
        LINK.opened()

    def _connect_and_watch(self, address: str | None, stack: contextlib.ExitStack) -> None:
        """Returns when the last user has left, or the connection has broken."""
        options = dict(self.init_kwargs)
        if address:
            connection = _join(address, options, self._flow_folders, stack)
            LINK.opened(ray_private.client_has_given_up())
            address = ray.get_runtime_context().gcs_address if address == "auto" else address
        else:
            connection = _embed(options, self._flow_folders, stack)
            processes = ray_private.embedded_processes()
            LINK.opened(lambda: any(process.poll() is not None for process in processes))
        if not self.opened.done():
            self.opened.set_result(connection)
        generation, reached_at = LINK.generation, time.monotonic()
        while not self._released.wait(WATCH_SECONDS):
            if address and time.monotonic() > reached_at + TIMEOUTS.connection_silence / 6:
                with contextlib.suppress(OSError):
                    _reach(address)
                    reached_at = time.monotonic()
                if time.monotonic() > reached_at + TIMEOUTS.connection_silence:
                    LINK.broke()
            if not LINK.holds(generation):
                logger.warning("The connection to Ray was lost. It is made again when a task needs it.")
                time.sleep(WATCH_SECONDS)  # Other threads get time to come out of their calls.
                return


_lock = threading.Lock()
_owner: _Owner | None = None


@contextlib.contextmanager
def connect(
    address: str | None,
    init_kwargs: dict[str, Any],
    configured: Callable[[], str | None] = lambda: None,
    flow_folders: Callable[[], Sequence[str]] = tuple,
) -> Iterator[Connection]:
    """Uses the open connection if there is one. The last user closes what this module opened.

    `configured` gives the address from the settings, and is asked only when a cluster must be chosen.
    `flow_folders` gives those that are not sent to the nodes with the project, and is asked only if that is sent.
    """
    global _owner
    # At a worker's first line of output, Ray would put its own print in place of the one behind log_prints.
    os.environ.setdefault("RAY_TQDM_PATCH_PRINT", "0")
    init_kwargs = dict(init_kwargs)
    address = (init_kwargs.pop("address", None) or address or "").strip()
    with _lock:
        if _owner is None and not ray.is_initialized():
            joined = cluster_to_join(address, configured)
            may_ship = joined or "working_dir" in (init_kwargs.get("runtime_env") or {})
            _owner = _Owner(joined, init_kwargs, flow_folders() if may_ship else ())
        if owner := _owner:
            owner.users += 1
    if not owner:  # This is a Ray worker, or the user has called ray.init.
        runtime = ray.get_runtime_context()
        project = Project(Path.cwd() if "working_dir" in runtime.runtime_env else None)
        in_task = not ray.util.client.ray.is_connected() and runtime.worker.mode == ray.WORKER_MODE
        if not in_task and (address := address or (configured() or "").strip()):
            _require_same_cluster(address, runtime.gcs_address)
        yield Connection(None, in_task and EMBEDDED_VARIABLE in os.environ, project, in_task)
        return
    try:
        if not wait([owner.opened], TIMEOUTS.start_ray).done:
            raise DeviceError(
                f"Ray has not started within {TIMEOUTS.start_ray:g} s. It asks the driver for the GPUs first, so check "
                "that `nvidia-smi` answers."
            )
        connection = owner.opened.result()
        if address and address != connection.address:
            raise PlacementError(
                f"This process is already connected to Ray at {connection.address!r}, and cannot also join "
                f"{address!r}. Give the flows one address, or run them in separate processes."
            )
        if any(owner.init_kwargs.get(key) != value for key, value in init_kwargs.items()):
            logger.warning("Another flow has started Ray in this process, so these init_kwargs are not used.")
        yield connection
    finally:
        with _lock:
            owner.users -= 1
            if not owner.users:
                _owner = None
                owner.close()


def _require_same_cluster(address: str, joined: str) -> None:
    """A client's port is another than the cluster's own, so two addresses with ray:// pass for the same."""
    if address in ("auto", "local", joined):
        return
    asked, found = (urlsplit(text if "://" in text else f"//{text}") for text in (address, joined))
    is_client = ray.util.client.ray.is_connected()
    with contextlib.suppress(OSError):
        hosts = {socket.gethostbyname(url.hostname or "") for url in (asked, found)}
        is_here = "127.0.0.1" in hosts and ray.util.get_node_ip_address() in hosts
        if (asked.scheme == "ray" and is_client) or ((len(hosts) == 1 or is_here) and asked.port == found.port):
            return
    raise PlacementError(
        f"This process has called ray.init() itself, and is connected to {joined}, so it cannot join {address!r}. "
        "Remove that call, or give it the same address."
    )


def _not_about_threads(record: logging.LogRecord) -> bool:
    return not str(record.msg).startswith("SIGTERM handler is not set")  # Prefect handles that signal.


def _init(address: str, options: dict[str, Any], stack: contextlib.ExitStack) -> None:
    logging.getLogger("ray._private.worker").addFilter(_not_about_threads)
    stack.enter_context(ray_private.outliving_the_raylet())
    stack.enter_context(ray_private.no_crash_handler())
    stack.callback(ray_private.shutdown)
    for tries_left in (2, 1, 0):
        try:
            ray.init(address, **copy.deepcopy(options))  # Ray writes into runtime_env
            return
        except Exception as error:
            if not (tries_left and _is_transient(error)):
                raise
            logger.warning("Ray did not start, and is tried again: %s", str(error).partition("\n")[0])


def _is_transient(error: Exception) -> bool:
    """Returns whether another try at starting Ray may succeed.

    On a busy machine a raylet gives up on its own agents, and the server behind ray:// on a client's process.
    """
    return isinstance(error, ConnectionAbortedError) or "timed out during startup" in str(error)


def _embed(options: dict[str, Any], flow_folders: Sequence[str], stack: contextlib.ExitStack) -> Connection:
    project = Project()
    if "working_dir" in (runtime_env := options.get("runtime_env") or {}):
        project, options["runtime_env"] = ship(dict(runtime_env), flow_folders)
    stack.enter_context(ray_private.loopback_only(dashboard=bool(options.get("include_dashboard"))))
    if "_temp_dir" not in options:
        options |= _short_temporary_folder(stack)
    if hides_all_gpus(os.environ):  # Ray would count the entry as a GPU.
        options.setdefault("num_gpus", 0)
    _init("local", {"include_dashboard": False} | options, stack)
    return Connection("local", True, project)


def _short_temporary_folder(stack: contextlib.ExitStack) -> dict[str, str]:
    """Returns the options that keep the paths of Ray's sockets short enough.

    Where the user's folder has a long name, Ray reaches it through a short link.
    """
    folder = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    if len(os.fsencode(folder)) <= SOCKET_FOLDER_BYTES:
        return {}
    link = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="gpusafe-", dir="/tmp")), "t")
    link.symlink_to(os.path.abspath(folder))
    return {"_temp_dir": str(link / "ray")}


def _reach(address: str) -> None:
    url = urlsplit(address if "://" in address else f"//{address}")
    if url.scheme not in ("", "ray") or not (url.port or url.scheme):
        raise ValueError("an address is HOST:6379, ray://HOST:10001 or auto")
    socket.create_connection((url.hostname, url.port or 10001), TIMEOUTS.reach_cluster).close()


def _join(
    address: str, options: dict[str, Any], flow_folders: Sequence[str], stack: contextlib.ExitStack
) -> Connection:
    try:
        if address != "auto":  # Ray itself would keep trying for many minutes
            _reach(address)
        project, options["runtime_env"] = ship(dict(options.get("runtime_env") or {}), flow_folders)
        _init(address, options, stack)
    except GPUSafeError:
        raise
    except Exception as error:
        raise PlacementError(
            f"Cannot join Ray at {address!r}: {error}\nCheck the address and that the cluster is up, "
            "or leave the address out to use an embedded Ray."
        ) from error
    return Connection(address, False, project)
