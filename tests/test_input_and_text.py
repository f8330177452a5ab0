"""Input as people type it works like the clean form or is refused, and users' text stays text."""

import json
import pickle
from pathlib import Path

import pytest
import torch
from in_process import next_attempt
from saved import FakeRun
from typer.testing import CliRunner

from prefect_gpusafe import GPUSafeError, StorageError, gpu_task, list_checkpoints
from prefect_gpusafe.cli.__main__ import app
from prefect_gpusafe.common.redaction import Redactor, inherited_secrets, secrets_in
from prefect_gpusafe.flow.settings import Settings


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


@pytest.mark.parametrize(
    ("storage", "cause"),
    [
        ("s3-buckt/models", "Write 's3-bucket/NAME'"),
        ("S3_Bucket/models", "looks like a block's slug"),
        (Path("s3://bucket/runs"), "lost its '://'"),
        ("$SCRATCH/runs", "nothing has expanded"),
        ("/data/${USER}/runs", "nothing has expanded"),
        ("{{ prefect.variables.storage }}", "nothing has expanded"),
    ],
)
def test_a_slip_does_not_become_a_local_folder(project, tmp_path, storage, cause):
    with pytest.raises(StorageError, match=cause):
        list_checkpoints(storage)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("storage", ["runs/models", "./s3-buckt/models", "bucket/models", "cost$", "12:30/runs"])
def test_an_ordinary_folder_is_no_slip(project, storage):
    assert list_checkpoints(storage) == []


@pytest.mark.parametrize(
    "choice", [["--task", ""], ["--task", " "], ["--flow-run", ""], ["--key", ""], ["--storage", ""]]
)
def test_an_empty_choice_prunes_nothing(tmp_path, monkeypatch, choice):
    monkeypatch.setenv("PREFECT_GPUSAFE_STORAGE", str(tmp_path))
    with FakeRun(tmp_path / "keys" / "nightly") as run:
        run.save(1)
        run.save(2)
    assert command("checkpoints", "prune", "--keep", 0, *choice).exit_code != 0
    assert len(list_checkpoints(tmp_path, key=" nightly ")) == 2


def test_a_blank_key_is_refused():
    with pytest.raises(ValueError, match="checkpoint_key"):
        gpu_task("jobs:nothing", checkpoint_key=" ")


def test_settings_may_be_blank_padded_or_quoted_and_an_unknown_one_is_named(project, monkeypatch):
    for name, value in {"ADDRESS": " ", "STORAGE": ' "/data/runs" ', "WAIT_FOR_NODES": " true\n"}.items():
        monkeypatch.setenv(f"PREFECT_GPUSAFE_{name}", value)
    settings = Settings()
    assert (settings.address, settings.storage, settings.wait_for_nodes) == (None, "/data/runs", True)
    project("prefect.toml", '[gpusafe]\nstorge = "/data/runs"')
    with pytest.raises(GPUSafeError, match=r"no setting 'storge'.*'storage'"):
        Settings()


def test_the_commands_print_escapes_as_text(tmp_path):
    me = next_attempt(tmp_path / "keys" / "nightly")
    with me.save_checkpoint(1, metrics={"\x1b]0;x\x07": "\x9b2J"}) as folder:
        (folder / "state").write_text("state")
    text = command("checkpoints", "--storage", tmp_path).stdout
    assert r"\x1b]0;x\x07" in text
    assert not {"\x1b", "\x07", "\x9b"} & set(text)
    [row] = json.loads(command("checkpoints", "--storage", tmp_path, "--json").stdout)
    assert row["metrics"] == {"\x1b]0;x\x07": "\x9b2J"}


@pytest.mark.parametrize(
    ("argument", "shown"),
    [
        ("postgresql://me:p%40ss-w0rd@db/sales", "postgresql://me:***@db/sales"),
        ("Server=db;Uid=me;Pwd=long-enough;", "Server=db;Uid=me;Pwd=***;"),
        (["--hub_token", "abcdefghij"], "['--hub_token', '***']"),
        ({"db": {"password": "abcdefghij"}}, "{'db': {'password': '***'}}"),
        ({"pad_token": "<|endoftext|>", "label_key": "category"}, None),
        ("https://example.org:8080/a@b", None),
        ("ssh://git@example.org/models", None),
    ],
)
def test_passwords_within_arguments_are_hidden_and_nothing_else_is(argument, shown):
    assert Redactor(secrets_in(argument))(str(argument)) == (shown or str(argument))


def test_only_credentials_are_taken_from_an_inherited_environment():
    env = {"HF_TOKEN": "abcdefghij", "SSH_KEY_PATH": "/home/me/key", "PATH": "/usr/local/bin"}
    assert set(inherited_secrets(env)) == {"abcdefghij"}


class Touches:
    """Unpickling it makes a file."""

    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return touch, (str(self.file),)


def touch(file):
    Path(file).touch()
    return Touches(file)


class Holder:
    def __init__(self, value):
        self.value = value

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


def test_reading_a_part_runs_no_code_from_the_checkpoint_unless_it_is_allowed(tmp_path):
    me, model, file = next_attempt(tmp_path / "run"), torch.nn.Linear(1, 1), tmp_path / "touched"
    with me.resumable(model=model, other=Holder(Touches(file))):
        pass
    checkpoint = pickle.loads(pickle.dumps(me.latest_checkpoint()))
    file.unlink(missing_ok=True)
    assert checkpoint.state_dict("model").keys() == {"weight", "bias"}
    checkpoint.export("model", tmp_path / "release")
    with pytest.raises(StorageError, match=r"pass allow=\[.*touch\]"):
        checkpoint.state_dict("other")
    assert not file.exists()
    assert isinstance(checkpoint.state_dict("other", allow=[touch])["value"], Touches)
    assert file.exists()
