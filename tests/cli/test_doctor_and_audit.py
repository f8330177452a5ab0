"""`doctor` and `audit`."""

import json
import subprocess

import pytest
from processes import BIN
from sim import Machine, needs_sim, uuid

from prefect_gpusafe import PayloadError, audit


def cli(*arguments, prefix=()):
    command = [*prefix, BIN / "prefect-gpusafe", *arguments]
    return subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=240)


@pytest.mark.long
def test_doctor_works_without_a_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    done = cli("doctor")
    assert done.returncode == 0, done.stderr
    assert "Ray declares 0 GPUs, the driver sees 0" in done.stdout
    assert "No findings." in done.stdout


@needs_sim
def test_doctor_shows_masks_uuids_and_a_remedy(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,1")
    done = cli("doctor", prefix=Machine(tmp_path, 4, "--set", "1.ecc=1", "--name", "[bold]T4").prefix)
    assert done.returncode == 1, done.stderr
    for text in (
        uuid(3),
        uuid(1),
        "CUDA_VISIBLE_DEVICES='3,1'",
        "driver 580.0.0",
        "[bold]T4",
        "GPU 1: The GPU has had",
    ):
        assert text in done.stdout


def test_doctor_says_when_it_cannot_reach_the_cluster():
    done = cli("doctor", "--address", "127.0.0.1:9")
    assert (done.returncode, done.stdout) == (2, "")
    assert done.stderr.startswith("Cannot join Ray")


@pytest.mark.long
def test_audit_prints_the_chain_of_imports_down_to_the_line(project):
    top = project("mine/train.py", "import os\nfrom . import util\ndef main(): pass")
    util = project("mine/util.py", "import torch\ndef pick():\n    return torch.cuda.is_available()\nGPU = pick()")
    project("mine/__init__.py")
    done = cli("audit", "mine.train:main", "--json")
    assert done.returncode == 1
    assert json.loads(done.stdout)["chain"] == [
        f"{top}:2: from . import util",
        f"{util}:4: GPU = pick()",
        f"{util}:3: return torch.cuda.is_available()",
    ]
    assert "Move the call" in str(audit("mine.train.main"))


@pytest.mark.parametrize(
    ("source", "call"),
    [
        ("import torch\nprint(torch.cuda.device_count())\ndef later(): torch.cuda.init()", None),
        ("import os, torch\nos.environ['PYTORCH_NVML_BASED_CUDA_CHECK'] = '1'\ntorch.cuda.is_available()", None),
        (
            "import torch\ntry: torch.zeros(1, device='cuda')\nexcept BaseException: pass",
            "the first use of a CUDA device",
        ),
        ("import ctypes\ntry: ctypes.CDLL('libcuda.so.1').cuInit(0)\nexcept OSError: pass", "cuInit()"),
    ],
)
def test_audit_tells_what_starts_cuda_from_what_does_not(project, source, call):
    result = audit(project("subject.py", source))
    assert (result.starts_cuda, result.call) == (bool(call), call)


@needs_sim
def test_with_a_driver_audit_catches_native_code_and_still_passes_counting(project, tmp_path):
    source = project("start.c", "int cuInit(unsigned); __attribute__((constructor)) void start(void) { cuInit(0); }")
    file = project(
        "native.py", "import ctypes, torch\nassert torch.cuda.device_count() == 2\nctypes.CDLL('./start.so')\n"
    )
    machine = Machine(tmp_path, 2)
    build = f'gcc -shared -fPIC -o start.so {source} "${{LD_LIBRARY_PATH%%:*}}/libcuda.so.1"'
    subprocess.run([*machine.prefix, "sh", "-c", build], check=True)
    done = cli("audit", "native", prefix=machine.prefix)
    assert done.returncode == 1
    assert f"through native code:\n\n  {file}:3: ctypes.CDLL('./start.so')\n" in done.stdout


@pytest.mark.long
def test_an_import_that_fails_is_no_pass(project):
    project("broken.py", "raise KeyError('no config')")
    with pytest.raises(PayloadError, match="KeyError: 'no config'"):
        audit("broken")
    done = cli("audit", "brokne")
    assert done.returncode == 2
    assert "Did you mean 'broken'?" in done.stderr
