"""A cluster, its ranks and a storage in simulated time, behind the controller's protocol.

Each attempt meets one fault that a seed chooses. The model asserts what must hold whenever the controller acts on it.
"""

import math
import random
import signal
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace

from prefect_gpusafe import Checkpoint, StorageError
from prefect_gpusafe.checkpoints.format import Marker, RankSave
from prefect_gpusafe.checkpoints.manager import AttemptCheckpoints
from prefect_gpusafe.checkpoints.resume_plan import Offer
from prefect_gpusafe.controller.requests import Cancellation, Requests
from prefect_gpusafe.controller.resources import Host, largest, shapes
from prefect_gpusafe.controller.transport import NodeLostError
from prefect_gpusafe.devices.gpu import Fault, Gpu
from prefect_gpusafe.protocol import messages as m

STEPS, TICK = 12, 0.2
LOST_PEER = "RuntimeError: [../gloo/transport/tcp/pair.cc:547] Connection closed by peer"
BLAMED = ("raise", "segfault", "kill", "hang", "freeze", "return_early", "gpu_lost", "unkillable", "never_joins")
FAULTS = (*BLAMED, "sigterm", "drain", "node_dies", "node_silent", "disconnect", "cuda_hangs", "upload_fails")
FAULTS += ("node_comes", "cancel", "stop", "set_up_hangs", "health_check_hangs", "busy")


def heartbeat(rank, count):
    return m.Heartbeat(rank, {"gloo 0": m.Collectives(count)}, can_stop=True)


class Clock:
    """In the place of the `time` module."""

    now = 1000.0

    def monotonic(self):
        return self.now

    time = monotonic

    def sleep(self, seconds):
        self.now += max(seconds, 1e-6)


@dataclass(eq=False)
class Reply:
    value: object
    ready: object = lambda: True

    def result(self):
        value = self.value() if callable(self.value) else self.value
        if isinstance(value, Exception):
            raise value
        return value


class Storage:
    """In the place of the checkpoint manager."""

    folder, lease = "folder", SimpleNamespace(uri="lease", acquire=lambda: True, is_lost=False)

    @property
    def has_saved(self):
        return bool(self.steps)

    def __init__(self):
        self.steps, self.passed_over, self._generation = set(), set(), 0

    def newest(self):
        return max(self.steps - self.passed_over, default=0)

    def offers(self, snapshots):
        step = max([self.newest(), *({snapshot.step for snapshot in snapshots} - self.passed_over)])
        offer = Offer(Checkpoint(step, str(step)), RankSave(str(step), step, 0, 1, self._generation, step, {}, 1))
        return {1: offer} if step else {}

    def begin_attempt(self, verify, snapshots, call_id, ranks):
        self._generation += 1
        return AttemptCheckpoints("token", self._generation, self.offers(snapshots))

    def record(self, marker):
        self.steps.add(marker.part.step)

    def lacking(self, snapshots):
        return [snapshot for snapshot in snapshots if snapshot.step not in self.steps]

    def pass_over(self, uri):
        if any(step < int(uri) for step in self.steps - self.passed_over):
            self.passed_over.add(int(uri))

    def expect_late_saves(self):
        pass

    def ranks_to_keep(self):
        return None

    def require_all_kept(self, was_cut_short):
        pass


class Node:
    def __init__(self, world, host, gpus):
        self._world, self.host, self.gpus = world, host, gpus
        self.events, self.ranks = [], ()
        self.mask_is_final = self.silent = self.dead = False

    def examine(self, slots, share):
        if self.dead:
            return Reply(NodeLostError("It died."))
        hangs = self.silent or self._world.happens("health_check_hangs")
        return Reply([self._world.gpu(self.host, slot) for slot in slots], lambda: not hangs)

    def set_up(self, launch, gpus, address):
        hangs, self.mask_is_final = self._world.happens("set_up_hangs"), True
        self.events.append(m.Ready(True))
        return Reply("mask", lambda: not hangs)

    def send(self, command):
        if not (self.silent or self.dead):
            self._world.obey(self, command)

    def poll(self):
        due = self._world.clock.now + 0.5
        return Reply(self._take, lambda: not self.silent and (self.events or self._world.clock.now >= due))

    def _take(self):
        events, self.events = self.events, []
        return events

    def fetch_result(self):
        return Reply(bytes([self._world.run.step]))


class Run:
    """The ranks of one attempt, which make a step at each tick."""

    def __init__(self, attempt, fault, draw):
        self.attempt, self.fault, self.nodes = attempt, fault, []
        self.step = self.first = attempt.offered[1].checkpoint.step if attempt.offered else 0
        self.strikes_at, self.victim = self.step + draw.randrange(6), draw.randrange(8)
        self.state, self.later, self.acts = "starting", [], []
        self.struck, self.interrupted, self.returned, self.snapshot = None, False, False, None

    def ranks(self):
        return [(node, info.rank) for node in self.nodes for info in node.ranks]

    def part(self):
        return RankSave(str(self.step), self.step, 0, 1, self.attempt.generation, self.step, {}, 1)


class World:
    """The cluster, and its one reservation."""

    def __init__(self, seed, clock):
        self.draw, self.clock, self.storage = random.Random(seed), clock, Storage()
        self.plan = self.draw.choices(FAULTS, k=self.draw.randrange(5))
        self._hosts = [self._host(number) for number in range(self.draw.choice([1, 2, 3]))]
        self._numbers, self._broken = len(self._hosts), defaultdict(set)
        self.nodes, self.run, self.runs = [], None, []
        self._disconnected, self._tick_at = False, clock.now
        self.requests = Requests((Cancellation(),))

    @staticmethod
    def _host(number):
        return Host(str(number), str(number), {"GPU": 4})

    def happens(self, fault):
        return self.plan[:1] == [fault] and bool(self.plan.pop(0))

    def gpu(self, host, slot):
        fault = Fault("lost") if slot in self._broken[host.id] else None
        return Gpu(slot, str(slot), host.gpu_id(slot), fault=fault)

    # The cluster

    def hosts(self):
        return self._hosts

    def connect(self, waiter):
        waiter.sleep(self._disconnected)
        self._disconnected = False

    def connection_lost(self):
        return self._disconnected

    def _without(self, places):
        hosts = [host for host in self._hosts if host.id not in places]
        return hosts, {host.id: len(host.slots_among(places) | self._broken[host.id]) for host in hosts}

    def room(self, request, held, without):
        return largest(request, *self._without(without))

    def reserve(self, request, avoid, waiter, emit):
        assert not self.nodes, "a second reservation"
        choices = [(size, places) for places in (avoid, ()) for size in request.sizes()]
        fitting = [(size, places, shape) for size, places in choices for shape in shapes(size, *self._without(places))]
        if not fitting or self.happens("busy"):
            waiter.reason = "room"
            waiter.sleep(math.inf)
        size, places, shape = fitting[0]
        self.ranks_per_node = shape.ranks_per_node
        for host in shape.hosts[: size.workers // shape.ranks_per_node]:
            slots = sorted(set(range(4)) - host.slots_among(places) - self._broken[host.id])
            self.nodes.append(Node(self, host, [self.gpu(host, slot) for slot in slots[: shape.ranks_per_node]]))
        return self

    # The reservation

    def deliver(self, arguments):
        return [Reply(None) for _ in self.nodes]

    def wait(self, replies, seconds):
        if self._disconnected:
            raise ConnectionError
        if not (ready := [reply for reply in replies if reply.ready()]):
            self.clock.sleep(seconds)
            if self.run and self.clock.now >= self._tick_at + TICK / 2:
                self._tick_at = self.clock.now
                self._tick(self.run)
        return ready or [reply for reply in replies if reply.ready()]

    def release(self, lost):
        self.nodes, self.run = [], None

    # The nodes

    def obey(self, node, command):
        run = self.run
        match command:
            case m.OpenStore():
                node.events.append(m.StoreOpen(1))
            case m.Start(attempt, ranks):
                self._start(node, attempt, ranks)
            case m.Ask(action):
                run.interrupted |= action == "interrupt"
                for info in node.ranks if run.state in ("training", "starting") else ():
                    node.events.append(m.Ack(info.rank, action, run.step, 0, True, True))
            case m.ActAt("resize"):
                node.events += [m.ReadyToResize(info.rank) for info in node.ranks if run.state == "training"]
            case m.ActAt():
                run.acts.append(command)
            case m.KeepSnapshot() if node is self.nodes[0]:
                node.events.append(m.Saved(Marker(run.snapshot, 0, {})))
            case m.Rescue(part) if part.step not in self.storage.steps:
                node.events.append(m.Saved(Marker(part, 0, {})))
            case m.End():
                run.state, run.later, node.ranks = "ended", [], ()
                held = (run.snapshot,) if run.snapshot else ()
                node.events.append(m.Ended(held, run.struck == "unkillable", replicas=held))

    def _start(self, node, attempt, ranks):
        assert node.mask_is_final
        assert not node.ranks, "the last attempt's ranks are still there"
        assert sorted(uuid for info in ranks for _, uuid in info.gpus) == sorted(gpu.uuid for gpu in node.gpus)
        assert not any(gpu.slot in self._broken[node.host.id] for gpu in node.gpus)
        if not self.run or self.run.attempt != attempt:
            assert not any(other.ranks for other in self.nodes), "ranks of different attempts"
            self.run = Run(attempt, self.plan.pop(0) if self.plan else None, self.draw)
            self.runs.append(self.run)
            assert self.run.first >= self.storage.newest(), "saved work was given up"
            if (lost := self.runs[-2:-1]) and lost[0].struck == "node_dies" and len(lost[0].nodes) > 1:
                assert self.run.first >= lost[0].step - 1 or self.storage.passed_over, "a replica was not used"
        node.ranks = ranks
        self.run.nodes.append(node)

    def _tick(self, run):
        ranks = run.ranks()
        if run.state == "ended" or not ranks:
            return
        run.victim %= len(ranks)
        for node, event in run.later:
            node.events.append(event)
        run.later = []
        if run.state == "starting":
            self._begin(run, ranks)
        elif run.state == "training" and run.fault and run.step == run.strikes_at:
            run.struck, run.fault = run.fault, None
            self._strike(run, ranks, *ranks[run.victim])
        elif run.state == "training":
            self._step(run, ranks)
        elif run.state == "hanging":
            for node, rank in ranks:
                if (run.struck, rank) != ("freeze", run.victim):
                    node.events.append(heartbeat(rank, run.step + (rank != run.victim)))

    def _begin(self, run, ranks):
        run.state = "stuck" if run.fault in ("cuda_hangs", "never_joins") else "training"
        run.struck = run.fault if run.state == "stuck" else None
        for node, rank in ranks:
            if run.state == "training":
                node.events += [m.Starting(rank, "import"), m.Began(rank), heartbeat(rank, run.step)]
                node.events += [m.Resumed(rank, run.step)] if run.step else []
                node.events.append(m.Reports(rank, [(run.step, STEPS, {})], 0))
            elif rank != run.victim or (run.struck, len(ranks)) == ("never_joins", 1):
                node.events.append(m.Starting(rank, "group"))
            elif run.struck == "cuda_hangs":
                node.events.append(m.Starting(rank, "device"))

    def _step(self, run, ranks):
        stops = any(act.action in ("interrupt", "finish") for act in run.acts) or run.attempt.finishing
        if stops or run.step == STEPS:
            ranks[0][0].events.append(m.Saved(Marker(run.part(), 0, {})))
            run.state, run.returned = "exited", True  # even if interrupted, as some frameworks do
            for node, rank in ranks:
                node.events += [m.Returned(rank), m.Exited(rank, 0)]
            return
        run.step += 1
        run.snapshot = run.part() if run.step % 2 else run.snapshot
        for node, rank in ranks:
            node.events += [m.Reports(rank, [(run.step, STEPS, {})], 0), heartbeat(rank, run.step)]
        if run.step % 4 == 0:
            ranks[0][0].events.append(m.Saved(Marker(run.part(), 0, {})))

    def _strike(self, run, ranks, node, rank):
        causes = {
            "raise": m.Raised(rank, "ValueError", "cause", "cause"),
            "segfault": m.Exited(rank, -signal.SIGSEGV),
            "kill": m.Exited(rank, -signal.SIGKILL),
            "gpu_lost": m.Raised(rank, "AcceleratorError", "CUDA error: unspecified launch failure", ""),
            "unkillable": m.Raised(rank, "ValueError", "cause", "cause"),
            "node_dies": m.NodeLost(node.host.name, "It died."),
            "upload_fails": m.CheckFailed(StorageError("away", retryable=True)),
        }
        match run.struck:
            case fault if fault in causes:  # whose victims complain first
                run.state, run.later, node.dead = "failed", [(node, causes[fault])], fault == "node_dies"
                for peer, other in ranks:
                    if other != rank and self.draw.random() < 0.7:
                        peer.events.append(m.Raised(other, "RuntimeError", "", LOST_PEER))
                if fault == "gpu_lost":
                    self._broken[node.host.id].add(node.gpus[0].slot)
                if node.dead:
                    self._hosts.remove(node.host)
            case "return_early" if len(ranks) > 1:
                run.state = "hanging"
                node.events.append(m.Returned(rank))
            case "hang" | "freeze":
                run.state = "hanging"
            case "sigterm" | "drain":
                run.interrupted = True
                node.events.append(m.Terminated(rank) if run.struck == "sigterm" else m.Draining(node.host.name))
            case "node_silent":
                run.state, node.silent = "stuck", True
            case "disconnect":
                self._disconnected = True
            case "node_comes":
                self._numbers += 1
                self._hosts.append(self._host(self._numbers))
            case "cancel":
                self.requests.cancellations[0].request()
            case "stop":
                self.requests.finish.set()
            case _:
                run.struck = None
