"""The package on another Python, under odd masks, and stopped as a container is."""

import os
import signal
import site
import subprocess
import sys

import pytest
from processes import CONDA, ROOT, TARGETS, background, eventually, needs_conda, python
from sim import Machine, needs_sim

from prefect_gpusafe import list_checkpoints
from prefect_gpusafe.devices.gpu import hides_all_gpus


@pytest.mark.long
@needs_conda
@needs_sim
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="shares this Python's packages with conda's 3.11")
def test_on_condas_python_the_readmes_example_resumes_after_a_kill(api, tmp_path):
    subprocess.run([CONDA / "bin" / "python", "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    [packages] = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "ours.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")
    conda = tmp_path / "venv" / "bin" / "python"
    subprocess.run([conda, "-c", "import os; assert not hasattr(os, 'memfd_create')"], check=True)
    with Machine(tmp_path / "sim", 2, "--set", "all.kernel_us=2000").environment():
        done = subprocess.run([conda, ROOT / "tests/simgpu/readme_example.py"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Attempt 2 starts from the checkpoint of step" in done.stderr


@pytest.mark.parametrize(
    ("mask", "hides"),
    [("-1", True), ("", True), ("-1,0", True), ("NoDevFiles", True), ("0,-1", False), (" 1", False), ("GPU-a", False)],
)
def test_a_mask_that_begins_with_no_device_hides_all(mask, hides):
    assert hides_all_gpus({"CUDA_VISIBLE_DEVICES": mask}) == hides
    assert not hides_all_gpus({})


@pytest.mark.long
@needs_sim
def test_under_a_mask_of_minus_one_the_embedded_ray_has_no_gpu(tmp_path):
    code = (
        "import prefect_gpusafe, ray\nwith prefect_gpusafe.GPUSafeTaskRunner(): print('GPU' in ray.cluster_resources())"
    )
    with Machine(tmp_path, 2).environment():
        found = [python("-c", code, env={"CUDA_VISIBLE_DEVICES": mask}).stdout.split()[-1] for mask in ("-1", "1")]
    assert found == ["False", "True"]


def test_a_dependency_that_fails_to_import_is_named_with_its_cause(tmp_path):
    (tmp_path / "ray.py").write_text("raise AttributeError('the real cause')")
    done = python("-c", "from prefect_gpusafe import GPUSafeTaskRunner", env={"PYTHONPATH": str(tmp_path)}, check=False)
    assert done.stderr.strip().endswith("the real cause")


FLOW = """
import sys
from prefect import flow
from prefect_gpusafe import GPUSafeTaskRunner, gpu_task

@flow(task_runner=GPUSafeTaskRunner(storage=sys.argv[1] + "/storage"))
def night():
    gpu_task("loops:slow_to_save", gpus_per_worker=0, preload=[]).submit(sys.argv[1], 12).result()

night()
"""


@pytest.mark.long
def test_sigterm_to_the_flows_process_group_leaves_its_embedded_ray_for_a_slow_last_save(api, project, tmp_path):
    env = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, [str(TARGETS), os.environ.get("PYTHONPATH")]))}
    command = sys.executable, project("night.py", FLOW), tmp_path
    with background(*command, log=tmp_path / "log", env=env, process_group=0) as process:
        eventually((tmp_path / "step").exists, 180)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(60) != -signal.SIGABRT
    assert [saved.step for saved in list_checkpoints(tmp_path / "storage")] == [1], (tmp_path / "log").read_text()
