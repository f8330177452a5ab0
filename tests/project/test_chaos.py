"""A short run of benchmarks/chaos.py."""

import json

import pytest
from processes import ROOT, python
from sim import Machine, needs_sim


@needs_sim
@pytest.mark.long
def test_random_faults_change_no_weight_blame_no_wrong_rank_and_leak_nothing(api, tmp_path):
    done = python(ROOT / "benchmarks" / "chaos.py", "--faults", 9, "--seed", 1, prefix=Machine(tmp_path, 2).prefix)
    figures = json.loads(done.stdout.splitlines()[-1])
    assert sum(figures["faults"].values()) == 9
    assert len(figures["faults"]) >= 5
    assert figures["identical_weights"]
    assert figures["torn_resumes"] == figures["wrong_blames"] == figures["leaked_processes"] == 0
    assert figures["leaked_gpus"] == 0
