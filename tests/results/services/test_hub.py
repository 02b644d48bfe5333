"""Uploads through the real huggingface_hub client, to a stand-in on loopback."""

import traceback

import pytest
from huggingface_hub import ModelCard, constants
from pydantic import ValidationError

from tests.results.services.hub_stand_in import HubStandIn
from tests.results.services.loopback import closed_port_url
from training.errors import UserError
from training.results.services.hub import upload_model
from training.results.services.model_card import model_card
from training.settings.services import Upload

SETTINGS = Upload(repo="lab/{run}", checkpoints="all", retries=2)
REPO = "lab/lr-0.1-seed-1"
MANIFEST = {
    "run": "lr=0.1,seed=1",
    "weights_digest": "d1ge57",
    "config": {
        "model": {"pretrained": "org/base"},
        "optimizer": {"lr": 0.1},
        "data": {"sources": {"web": {"path": "/private/corpus"}}},
    },
}


@pytest.fixture(autouse=True)
def hub(monkeypatch):
    with HubStandIn() as hub:
        for name, value in hub.environment.items():
            monkeypatch.setenv(name, value)
        # The client has read these from the environment already.
        for name, value in {"ENDPOINT": hub.url, "HF_HUB_DISABLE_XET": True, "HF_HUB_OFFLINE": False}.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr("training.hub_patience.FIRST_PAUSE_SECONDS", 0)
        yield hub


@pytest.fixture
def upload(tmp_path_factory):
    def upload(step, *, final=False, settings=SETTINGS, files=("model.safetensors", "config.json")):
        folder = tmp_path_factory.mktemp("model")
        for name in files:
            (folder / name).write_text(f"{name} at {step}")
        upload_model(settings, folder, MANIFEST, step=step, final=final)

    return upload


def test_a_revision_per_checkpoint_and_the_final_model_on_main(hub, upload):
    upload(10)
    assert "model.safetensors" not in hub.repos[REPO]["main"]
    upload(20, final=True)
    assert {branch: files["model.safetensors"] for branch, files in hub.repos[REPO].items()} == {
        "step-10": b"model.safetensors at 10",
        "step-20": b"model.safetensors at 20",
        "main": b"model.safetensors at 20",
    }
    assert hub.private[REPO]
    early, final = (ModelCard(hub.repos[REPO][branch]["README.md"].decode()) for branch in ("step-10", "main"))
    assert (final.data.base_model, final.data.library_name) == ("org/base", "transformers")
    assert "d1ge57" in final.text and "lr: 0.1" in final.text and "/private" not in final.text
    assert "d1ge57" not in early.text and 'revision="step-10"' in early.text


def test_final_only_and_public(hub, upload):
    upload(20, final=True, settings=Upload(repo="lab/open", private=False))
    assert (list(hub.repos["lab/open"]), hub.private["lab/open"]) == (["main"], False)


def test_stale_model_files_go_and_the_owners_files_stay(hub, upload):
    upload(10, final=True, files=["model-00001-of-00002.safetensors", "model.safetensors.index.json", "LICENSE"])
    upload(20, final=True)
    current = {".gitattributes", "README.md", "config.json", "model.safetensors"}
    assert set(hub.repos[REPO]["main"]) == current | {"LICENSE"}
    assert set(hub.repos[REPO]["step-20"]) == current


def test_a_passing_failure_is_retried(hub, upload):
    hub.commit_failures = [503, 429]
    upload(10)
    assert hub.commit_attempts == ["step-10"] * 3
    assert hub.repos[REPO]["step-10"]["config.json"] == b"config.json at 10"


def test_a_lasting_failure_leaves_no_other_model_under_the_steps_name(hub, upload):
    upload(20, final=True)
    hub.commit_failures = [500] * 4
    with pytest.raises(UserError, match="3 attempt"):
        upload(10)
    assert list(hub.repos[REPO]["step-10"]) == [".gitattributes"]


def test_a_refusal_is_not_retried(hub, upload):
    hub.commit_failures = [403]
    with pytest.raises(UserError, match="refused"):
        upload(10)
    assert len(hub.commit_attempts) == 1


def test_a_wrong_token_is_never_shown(upload, monkeypatch, capfd):
    token = "hf_mistyped"
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(UserError, match=r"refused.*Invalid credentials.*HF_TOKEN") as refusal:
        upload(10)
    assert token not in "".join([*traceback.format_exception(refusal.value), *capfd.readouterr()])


def test_an_unreachable_hub(upload, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", closed_port_url())
    with pytest.raises(UserError, match="only the upload is repeated"):
        upload(10)


def test_the_card_keeps_text_as_text_and_local_paths_private():
    config = {"model": {"pretrained": "/private/base", "architecture": "```\n<script>"}}
    card = model_card({"run": "_a_<b>", "config": config}, "lab/a", 1, final=True, adapter=True)
    assert "# &#95;a&#95;&#60;b&#62;\n" in card
    assert card.index("````yaml") < card.index("<script>") < card.index("\n````\n")
    assert "/private" not in card
    assert "AutoPeftModelForCausalLM" in card


@pytest.mark.parametrize("repo", ["model", "a/b/c", "lab/{step}", "lab/a--b", "lab/a b"])
def test_a_bad_repository_name_is_refused_with_the_settings(repo):
    with pytest.raises(ValidationError, match="owner/name"):
        Upload(repo=repo)
