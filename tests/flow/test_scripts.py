"""Unmodified torchrun scripts."""

import json
import os
from pathlib import Path

import pytest
from prefect import flow
from processes import python
from sim import Machine, needs_sim
from tables import rows

from flows import Ran
from prefect_gpusafe import FOLDER, DeviceError, GPUSafeTaskRunner, PayloadError, gpu_script

pytestmark = needs_sim

OBSERVER = """
import json, os, signal, sys
os.environ["OMP_NUM_THREADS"], threads = "2", os.environ.get("OMP_NUM_THREADS")
assert "torch" not in sys.modules
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.barrier()
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
seen = dict(
    name=__name__, file=__file__, package=__package__, argv=sys.argv, path=sys.path, cwd=os.getcwd(),
    is_main=vars(sys.modules["__main__"]) is globals(), threads=(threads, torch.get_num_threads()),
    sigterm=str(signal.getsignal(signal.SIGTERM)), unbuffered=sys.stdout.write_through,
    gpu=str(torch.cuda.get_device_properties().uuid),
)
json.dump([seen, dict(os.environ)], open(f"seen-{dist.get_rank()}.json", "w"))
dist.destroy_process_group()
"""
ARGUMENTS = ["--lr", "0.1", "a b; $(x) 'é'", ""]


@pytest.fixture(scope="module")
def machine(api, tmp_path_factory):
    with Machine(tmp_path_factory.mktemp("sim"), 2).ray() as machine:
        yield machine


def run(script, *args, kwargs=None, **options):
    errors, states = [], []
    task = gpu_script(script, retry_condition_fn=lambda task, run, state: not errors.append(state.data), **options)

    @flow(task_runner=GPUSafeTaskRunner())
    def one_script():
        states.append(task.submit(*args, **kwargs or {}, return_state=True))

    one_script()
    return Ran(states[0], errors)


@pytest.mark.parametrize(
    "launch", [["code/observe.py"], pytest.param(["-m", "package.observe"], marks=pytest.mark.long)]
)
def test_a_script_sees_what_it_would_under_torchrun(machine, project, launch):
    def collect():
        return [json.loads(Path(f"seen-{rank}.json").read_text()) for rank in (0, 1)]

    project("code/observe.py", OBSERVER), project("package/observe.py", OBSERVER), project("package/__init__.py")
    torchrun = "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"
    python(*torchrun, "--max-restarts=3", *launch, *ARGUMENTS)
    theirs = collect()
    assert run(launch[-1], *ARGUMENTS, workers=2).state.is_completed()

    for (seen, env), (expected, their_env) in zip(collect(), theirs, strict=True):
        # Ray adds a folder of its own to PYTHONPATH.
        seen["path"] = [entry for entry in seen["path"] if "/ray/" not in entry]
        assert seen == expected
        set_by_torchrun = {name for name, value in their_env.items() if os.environ.get(name) != value}
        assert {"RANK", "ROLE_NAME", "TORCHELASTIC_RUN_ID"} <= set_by_torchrun <= env.keys()
        different = {name for name in set_by_torchrun if env[name] != their_env[name]}
        of_this_run = {"MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE"}
        assert different == of_this_run | {"TORCH_NCCL_ASYNC_ERROR_HANDLING"}


def test_a_script_is_blamed_retried_and_preempted_and_keeps_its_folder(machine, project):
    project(
        "bumpy.py",
        """
        import os, pathlib, signal, sys, time
        folder, rank = pathlib.Path(os.environ["PREFECT_GPUSAFE_FOLDER"]), int(os.environ["RANK"])
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"]) + 1
        if rank == 1:
            with open(folder / "tries", "a") as file:
                print(attempt, file=file)
            print("attempt", attempt)
            if attempt == 1:
                raise KeyError("first")
            if attempt == 2:
                sys.exit("bad flag")
            if attempt == 3:
                signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
                os.kill(os.getpid(), signal.SIGTERM)
        if attempt < 5:
            time.sleep(600)
        for _ in range(10):  # twice the stall timeout, with output as the only progress
            print("working")
            time.sleep(0.6)
        from prefect_gpusafe import current_rank
        with current_rank().save_checkpoint(9) as saved:
            (saved / "model").touch()
        sys.exit(0)
        """,
    )
    ran = run("bumpy.py", workers=2, gpus_per_worker=0, retries=3, stall_timeout_seconds=3)
    assert Path(ran.result.folder, "tries").read_text().split() == ["1", "2", "3", "4", "5"]
    assert os.listdir(ran.result.checkpoint.path) == ["model"]
    raised, exited, stalled = ran.errors
    assert (raised.rank, raised.remote_type, exited.rank) == (1, "KeyError", 1)
    assert "exited with status 1" in str(exited)
    assert "bad flag" in str(exited)
    assert str(stalled).startswith("No progress")
    assert rows(ran.artifacts["attempts"])[2]["Outcome"] == "preempted"


def test_a_script_that_picks_another_gpu_is_stopped_before_it_makes_a_context(machine, project, tmp_path):
    source = (
        "import os\nos.environ['CUDA_VISIBLE_DEVICES'] = '1'\nprint(os.getpid(), file=open('pid', 'w'), flush=True)\n"
    )
    project("greedy.py", source + "import torch\ntry: torch.cuda.set_device(0)\nexcept Exception: pass")
    error = run("greedy.py").error
    assert isinstance(error, DeviceError)
    assert "changes the mask" in str(error)
    assert machine.used_by(int((tmp_path / "pid").read_text())) == set()


@pytest.mark.parametrize(
    ("script", "args", "kwargs", "message"),
    [
        ("trian.py", [], {}, "Did you mean 'train.py'"),
        ("trian", [], {}, "Did you mean 'train'"),
        ("train.py", [], {"lr": 1}, 'Write "--lr", value'),
        ("train.py", [{"a": 1}], {}, "A dict cannot be a script's argument"),
    ],
)
def test_a_bad_call_of_a_script_is_explained(machine, project, script, args, kwargs, message):
    project("train.py")
    error = run(script, *args, kwargs=kwargs).error
    assert isinstance(error, PayloadError)
    assert message in str(error)


@pytest.mark.parametrize("option", [{"preload": "transformers"}, {"backend": "gloo"}])
def test_options_that_cannot_reach_a_script_are_refused(option):
    with pytest.raises(TypeError, match=next(iter(option))):
        gpu_script("train.py", **option)


def test_a_whole_command_line_is_refused_as_a_script():
    with pytest.raises(PayloadError, match="give the arguments to the call"):
        gpu_script("train.py --lr 0.1")


def test_a_script_runs_in_its_cwd_is_told_its_folder_and_gets_resume_args_once_it_has_left_files(cpus, project):
    code = """
        import json, os, pathlib, sys
        out = pathlib.Path(sys.argv[1].removeprefix("--out="))
        out.write_text(json.dumps([open("config").read(), os.environ["LOGS"], *sys.argv[2:]]))
        assert "--resume" in sys.argv
    """
    project("vendor/config", "from cwd")
    project("vendor/train.py", code)
    options = {"cwd": "vendor", "resume_args": ["--resume", FOLDER / "out"], "env": {"LOGS": FOLDER}}
    script = gpu_script("train.py", gpus_per_worker=0, retries=1, **options)
    folder = script(f"--out={FOLDER}/out", "$PREFECT_GPUSAFE_FOLDER").folder
    seen = json.loads(Path(folder, "out").read_text())
    assert seen == ["from cwd", folder, "$PREFECT_GPUSAFE_FOLDER", "--resume", f"{folder}/out"]
    with pytest.raises(PayloadError, match="cwd 'nowhere' is no folder"):
        script.with_options(cwd="nowhere")()
