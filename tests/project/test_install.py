"""The built package runs a user's flow outside the checkout, and the demo trains its model."""

import re
import runpy
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from processes import ROOT, python

from prefect_gpusafe import Checkpoint

pytestmark = pytest.mark.usefixtures("api")

FLOW = """
from prefect import flow
from prefect_gpusafe import GPUSafeTaskRunner, gpu_task

@flow(task_runner=GPUSafeTaskRunner())
def mine():
    print("ran with", gpu_task("training:train", gpus_per_worker=0).submit().result())

mine()
"""
PIP = ["-m", "pip", "--quiet", "--isolated", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.long)])
def test_installed_elsewhere_it_runs_a_users_flow(source, tmp_path, project):
    if source == "wheel":
        python(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, ROOT)
        [requirement] = tmp_path.glob("*.whl")
        with zipfile.ZipFile(requirement) as wheel:
            assert "prefect_gpusafe/py.typed" in wheel.namelist()
            [entry_points] = [name for name in wheel.namelist() if name.endswith("entry_points.txt")]
            assert b"[prefect.collections]" in wheel.read(entry_points)
    else:  # a repository of the tree as it is now, committed or not
        git = ["git", f"--git-dir={tmp_path}/repo", f"--work-tree={ROOT}", "-c", "user.name=t", "-c", "user.email=t@t"]
        for command in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "all"]):
            subprocess.run([*git, *command], cwd=ROOT, check=True)
        requirement = f"git+file://{tmp_path}/repo"

    # A new environment that borrows the dependencies, but not the editable install of this package.
    python("-m", "venv", "--without-pip", tmp_path / "venv")
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    interpreter = tmp_path / "venv" / "bin" / Path(sys.executable).name
    subprocess.run([interpreter, *PIP, "install", *OFFLINE, "--ignore-installed", requirement], check=True)

    project("user/training.py", "import prefect_gpusafe\ndef train(): return prefect_gpusafe.__file__")
    done = subprocess.run([interpreter, project("user/flow.py", FLOW)], capture_output=True, text=True)
    assert f"ran with {packages}/prefect_gpusafe/__init__.py" in done.stdout, done.stderr


@pytest.mark.timeout(900)  # real training, on cores that other tests share
@pytest.mark.parametrize("then_warm", [False, True])
@pytest.mark.long
def test_the_demo_resumes_after_a_crash_promotes_its_model_and_starts_warm(tmp_path, then_warm):
    env = {"CUDA_VISIBLE_DEVICES": "", "PREFECT_GPUSAFE_STORAGE": str(tmp_path / "storage")}

    def demo(*arguments):
        done = python("flows/retrain.py", "--models", tmp_path, *arguments, cwd=ROOT, env=env, timeout=600)
        return done.stdout + done.stderr

    output = demo("--crash-at-epoch", 5)
    assert "training on CPU" in output
    assert "Attempt 2 starts from the checkpoint of step 64" in output, "4 epochs of 16 batches"
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%\. Promoted", output)[1]) >= 96
    assert (tmp_path / "digits.pt").exists()
    if not then_warm:
        return

    # With no learning at all, only the earlier run's weights can give this accuracy.
    warm = demo("--epochs", 1, "--lr", 0, "--start-from", "best")
    assert "Attempt 1 starts with no checkpoint" in warm
    assert float(re.search(r"Held-out accuracy: ([\d.]+)%", warm)[1]) >= 96


@pytest.mark.parametrize(("compared_with", "accuracy"), [("current", 0.9), ("that of an earlier night", 1)])
def test_the_demo_replaces_only_a_worse_model_that_it_has_compared(api, tmp_path, monkeypatch, compared_with, accuracy):
    monkeypatch.syspath_prepend(ROOT / "flows")
    monkeypatch.setenv("PREFECT__RUNTIME__FLOW_RUN__ID", "tonight")
    promote = runpy.run_path(ROOT / "flows" / "retrain.py")["promote"]
    (night := tmp_path / "nights" / "tonight").mkdir(parents=True)
    (night / "promoted.pt").write_text(compared_with)
    (current := tmp_path / "digits.pt").write_text("current")
    assert promote(Checkpoint(1, str(tmp_path / "new")), {"new": accuracy, "current": 0.95}, tmp_path) is False
    assert current.read_text() == "current"
