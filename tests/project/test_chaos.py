"""A short run of benchmarks/chaos.py."""

import json

import pytest
from processes import ROOT, python
from sim import Machine, needs_sim


@needs_sim
@pytest.mark.long
@pytest.mark.timeout(900)
def test_random_faults_change_no_weight_blame_no_wrong_rank_and_leak_nothing(api, tmp_path):
    done = python(ROOT / "benchmarks" / "chaos.py", "--faults", 24, prefix=Machine(tmp_path, 3).prefix, timeout=800)
    results = json.loads(done.stdout.splitlines()[-1])
    assert list(results) == ["with_loop", "by_hand", "on_two_nodes"]
    assert [len(figures["faults"]) for figures in results.values()] == [12, 12, 4]
    for figures in results.values():
        assert figures["wrong_weights"] == figures["torn_resumes"] == figures["wrong_blames"] == 0
        assert figures["leaked_processes"] == figures["leaked_gpus"] == 0
