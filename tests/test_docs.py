"""The examples of today's manual and of the latest release's are valid settings, and what is written twice agrees."""

import re
import shlex
import subprocess
import tomllib

import pytest
import yaml

from tests.store.migrations.release import LATEST
from tests.support.lab import REPOSITORY as ROOT
from tests.support.manual import FENCE, PAGES, Block, blocks_in, blocks_of
from training import __version__, cli
from training.cli.schema import COMMON, reference_page
from training.settings.document import parse_value
from training.settings.experiment import load_experiment
from training.settings.run import SettingsFile
from training.settings.validation import settings_tree

TEXTS = {name: page.read_text() for name, page in PAGES.items()}
COMMAND = re.compile(r"^ *(?:\$ )?(?:samerun|snakemake|make|pip|python3?|torchrun|pytest) .*", re.MULTILINE)


def examples_in(pages):
    return {
        f"{name}-{number}": block.text
        for name, text in pages.items()
        for number, block in enumerate((each for each in blocks_in(text) if each.language == "yaml"), 1)
    }


def git(*words):
    return subprocess.run(["git", *words], cwd=ROOT, capture_output=True, text=True, check=True).stdout


def released_pages():
    names = git("ls-tree", "--name-only", LATEST, ".", "docs/").splitlines()
    return {
        f"{LATEST}-{name.removeprefix('docs/')}": git("show", f"{LATEST}:{name}")
        for name in names
        if name.endswith(".md")
    }


TODAYS, RELEASED = examples_in(TEXTS), examples_in(released_pages())
EXAMPLES = TODAYS | {name: example for name, example in RELEASED.items() if example not in TODAYS.values()}


def prose(text):
    return FENCE.sub("", text)


def code_in(text):
    """What stands between backticks, and each command of a shell block, marked or not."""
    lines = [line for block in blocks_in(text) if block.language == "sh" for line in block.text.splitlines()]
    typed = [command.strip() for line in lines for command in line.partition("#")[0].split("&&")]
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", prose(text))] + typed


@pytest.mark.parametrize("name", EXAMPLES)
def test_example_is_valid_on_top_of_the_default_experiment(name, tmp_path):
    (tmp_path / "example.yaml").write_text(EXAMPLES[name])
    beneath = [] if EXAMPLES[name].startswith("# config.yaml\n") else [ROOT / "config.yaml"]  # unless it replaces it
    assert load_experiment([*beneath, tmp_path / "example.yaml"]).runs


def test_a_marker_covers_its_line_or_the_rest_of_its_block():
    text = "one\ntwo  # needs a GPU\n# a remark\nthree  # needs patience\n# needs a network, to install\nfour\n"
    assert Block("sh", text).commands() == ["one", "three  # needs patience"]


@pytest.mark.parametrize("page", PAGES)
def test_every_command_stands_where_it_is_run_or_marked(page):
    """tests/test_commands.py and the tutorial's test run all that is unmarked in a block of these languages."""
    blocks = blocks_of(page)
    assert {block.language for block in blocks} <= {"sh", "python", "snakemake", "yaml", "json", "csv", "text", ""}
    assert [line for block in blocks if block.language != "sh" for line in COMMAND.findall(block.text)] == []
    assert "```" not in prose(TEXTS[page]), "a block that is indented or not closed"
    assert [line for line in COMMAND.findall(prose(TEXTS[page])) if line.startswith("    ")] == []


def help_of(capsys, *words):
    with pytest.raises(SystemExit) as ending:
        cli.main([*words, "--help"])
    assert ending.value.code == 0, words
    return capsys.readouterr().out


def test_the_manual_names_all_commands_and_only_options_that_they_have(capsys):
    calls = [shlex.split(code)[1:] for text in TEXTS.values() for code in code_in(text) if code.startswith("samerun ")]
    helps = {command: help_of(capsys, command) for command in {call[0] for call in calls}}
    assert set(helps) == set(re.findall(r"^    (\w+)", help_of(capsys), re.MULTILINE))
    options = {(call[0], word) for call in calls for word in call if word.startswith("-")}
    assert [(command, word) for command, word in options if word not in re.findall(r"-[\w-]+", helps[command])] == []


def test_dotted_keys_in_the_text_are_settings():
    keys = {".".join(key) for key, _ in settings_tree(SettingsFile)}
    sections = "|".join({key.partition(".")[0] for key in keys if "." in key})
    found = (re.match(rf"((?:{sections})(?:\.\w+)+)(?::|$)", code) for text in TEXTS.values() for code in code_in(text))
    named = {key[1] for key in found if key and not re.search(r"\.(yaml|json|csv|py|safetensors)$", key[1])}
    assert len(named) > 100
    assert {key for key in named - keys if not key.startswith("model.settings.")} == set()


def test_the_tutorial_has_the_settings_that_the_reference_begins_with(tmp_path):
    [first] = [block for block in blocks_of("tutorial.md") if block.file == "config.yaml"]
    assert re.findall(r"# (\d+)\. ", first.text) == [str(number) for number in range(1, len(COMMON) + 1)]
    examples = {}
    for key, (example, _) in COMMON.items():
        section, _, name = key.rpartition(".")
        written = yaml.safe_load(first.text)
        assert name in (written[section] if section else written)
        (examples.setdefault(section, {}) if section else examples)[name] = parse_value(example)
    (tmp_path / "common.yaml").write_text(yaml.safe_dump(examples))
    assert load_experiment([tmp_path / "common.yaml"]).runs


def test_samerun_is_installed_from_a_url_or_a_wheel_and_with_extras_that_it_has():
    """The name on PyPI is not this project's."""
    installs = [code for text in TEXTS.values() for code in code_in(text) if re.search("pip install .*samerun", code)]
    url, wheel = (shlex.split(code)[-1] for code in installs)
    assert re.fullmatch(r"samerun\[peft\] @ git\+file://localhost/\S+", url)  # pip 23 refuses one without a host
    assert wheel == f"dist/samerun-{__version__}-py3-none-any.whl[peft]"
    table = TEXTS["tutorial.md"].partition("| Extra |")[2].partition("\n\n")[0]
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert set(re.findall(r"`(\w+)`", table)) == set(extras) - {"dev"}


def leads_somewhere(page, link):
    name, _, anchor = link.partition("#")
    target = page.parent / name if name else page
    if not (anchor and target.exists()):
        return target.exists()
    headings = re.findall(r"^#+ (.*)", prose(target.read_text()), re.MULTILINE)
    return anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_links_lead_somewhere():
    links = [(page, link) for page in PAGES.values() for link in re.findall(r"\]\((?!http)([^)]+)", page.read_text())]
    assert links
    assert [(page.name, link) for page, link in links if not leads_somewhere(page, link)] == []


def test_the_source_names_only_pages_that_exist():
    named = set(git("grep", "-ohE", r"docs/[a-z-]+\.md").split())
    assert "docs/reference.md" in named
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_the_reference_is_current():
    assert (ROOT / "docs/reference.md").read_text() == reference_page() + "\n", "samerun schema --markdown"


@pytest.mark.parametrize("name", ["cpu", "gpu"])
def test_conda_files_repeat_the_pinned_set(name):
    pins = yaml.safe_load((ROOT / f"envs/{name}.yaml").read_text())["dependencies"][-1]["pip"]
    assert set(pins) <= set((ROOT / "envs/requirements.txt").read_text().splitlines())
