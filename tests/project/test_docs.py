"""The manual's examples run, and its links and options are real."""

import re

import pytest
import ray
from local import run_script
from manual import examples, port, write_examples
from processes import ROOT, python
from sim import Machine, needs_sim

from prefect_gpusafe.task.options import WELL_KNOWN_CREDENTIALS, TaskOptions

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text().lower(), re.M)
    return [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=() if page.name == "README.md" else pytest.mark.long)
        for page in filter(examples, PAGES)
    ],
)
def test_the_examples_of_a_page_run(page, cpus, project):
    [flow] = [file for file in write_examples(page, project) if "__main__" in file.read_text()]
    done = python(flow, env={"PREFECT_GPUSAFE_ADDRESS": ray.get_runtime_context().gcs_address})
    assert re.match(r"Checkpoint\(step=|/.*/files$", done.stdout.splitlines()[-1])


@pytest.mark.long
@pytest.mark.parametrize("page", ["README.md", "docs/first-night.md"])
def test_the_rehearsal_of_a_page_passes_in_a_plain_pytest(page, cpus, project):
    _, test, *_ = write_examples(ROOT / page, project)
    env = {"PREFECT_GPUSAFE_ADDRESS": ray.get_runtime_context().gcs_address}
    assert "1 passed" in python("-m", "pytest", test, env=env).stdout


@pytest.mark.long
@pytest.mark.parametrize("page", ["first-night.md", "migrating.md"], ids=["torchrun", "accelerate"])
def test_a_script_that_was_moved_as_the_manual_shows_survives_a_kill_with_the_same_weights(project, page):
    before, after = port(ROOT / "docs" / page)
    end_of_step = "\n\n\nwith current_rank()"
    strike = "loop.step == 11 and loop.save(); loop.step == 12 and current_rank().attempt == 1 and os.abort()"
    disturbed = "import os\n" + after.replace(end_of_step, f"\n        {strike}{end_of_step}")
    calm = run_script(project("before.py", before), workers=2)
    rough = run_script(project("after.py", disturbed), workers=2, retries=1)
    assert rough.resumed == {2: 11}
    assert re.findall("weights .*", calm.logs)[0] in rough.logs


@needs_sim
@pytest.mark.long
def test_the_readmes_example_resumes_after_a_kill_on_two_simulated_gpus(api, tmp_path):
    machine = Machine(tmp_path, 2, "--set", "all.kernel_us=2000")
    done = python(ROOT / "tests" / "simgpu" / "readme_example.py", prefix=machine.prefix)
    killed_after = int(re.search(r"Killing process .* of step (\d+)", done.stdout)[1])
    resumed_from = int(re.search(r"Attempt 2 starts from the \w+ of step (\d+)", done.stdout + done.stderr)[1])
    assert 1 < killed_after <= resumed_from < 100
    assert done.stdout.splitlines()[-1].startswith("Checkpoint(step=100,")
    assert not machine.races.exists()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / path if path else page
        assert file.exists()
        assert not anchor or anchor in anchors(file)


def test_the_reference_has_every_option():
    reference = (ROOT / "docs" / "reference.md").read_text()
    assert [name for name in TaskOptions.model_fields if f"`{name}`" not in reference] == []
    assert [name for name in WELL_KNOWN_CREDENTIALS if f"`{name}`" not in reference] == []
