"""Runs the code in the README and the docs. Blocks marked `text` need data or hardware, and are not run."""

import doctest
import importlib
import re
import shlex
from pathlib import Path

import pytest

from jaxgate.config import Config, load_config
from jaxgate.config.validation import known_keys
from jaxgate.study import load_study
from jaxgate.study.schema import StudyFile
from scripts.write_config_reference import PAGE as CONFIG_PAGE
from scripts.write_config_reference import config_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SMALL = ["train.epochs=1", "data.train_limit=80", "model.width=2", "mesh.seed=1", "mesh.data=1"]


def run_command(cli, line):
    words = shlex.split(line, comments=True)
    if words[0] != "jaxgate":  # installing and testing are .ci/run's part
        assert words[0] in ("pip", "python"), line
    elif words[1] in ("train", "study"):
        two_arms = ['only=["bn", "iebn"]', "seeds=2", "workers=1"] if words[2] == "quickstart" else []
        cli(*words[1:], *SMALL, *two_arms)
    else:
        cli(*words[1:])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code(page, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = page.read_text(encoding="utf-8"), {}
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        assert language in ("python", "sh", "toml", "text")
        if language == "python":
            if page.name not in ("nnx.md", "own-loop.md"):  # those have tests of their own
                exec(compile(code, str(page), "exec", dont_inherit=True), names)
        elif language == "toml":
            Path("example.toml").write_text(code, encoding="utf-8")
            (load_study if "arms." in code else load_config)("example.toml")
        elif language == "sh":
            for line in re.split(r"\n|&&", code.strip()):
                run_command(cli, line)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8").lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def test_the_config_reference_is_current_and_has_every_key():
    text = CONFIG_PAGE.read_text(encoding="utf-8")
    assert text == config_reference(), "run scripts/write_config_reference.py"
    keys = [*(key for key in known_keys(Config) if "." in key), *set(known_keys(StudyFile)) - {"trial"}]
    assert [key for key in keys if f"| `{key}` |" not in text] == []


@pytest.mark.parametrize(
    "module",
    [
        ".".join(path.relative_to(ROOT).with_suffix("").parts)
        for path in sorted((ROOT / "jaxgate").rglob("*.py"))
        if ">>> " in path.read_text(encoding="utf-8") and path.parent.name != "nnx"  # tests/nnx runs those
    ],
)
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(importlib.import_module(module))
    assert attempted and not failed
