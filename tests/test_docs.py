"""Each page's examples run from top to bottom, in an empty folder."""

import re
import shlex
from pathlib import Path

import pytest

import canter
from canter.cli.main import main
from canter.experiments.config_reading import read_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
NEED_EXTRAS = {"agents", "clusters", "datasets", "evaluation", "export", "migrating", "reports"}


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.extras] * (page.stem in NEED_EXTRAS))
        for page in PAGES
        if blocks(page)
    ],
)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scope = {"__name__": "__main__"}
    for language, text in blocks(page):
        if language == "python":
            exec(compile(text, str(page), "exec"), scope)
        elif language == "toml":
            Path("example.toml").write_text(text)
            assert read_config("example.toml").config({}).steps
        elif language == "bash":
            for command in re.findall(r"(?:^|&& )canter (.*)", text, re.M):
                arguments = shlex.split(command, comments=True)
                if arguments[0] == "train" and not {"--steps", "--config"} & set(arguments):
                    arguments += ["--steps", "512"]  # benchmarks/ runs these at their full length
                assert main(arguments) == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_and_names_lead_somewhere(page):
    for link in re.findall(
        r"\]\((?!http|#)([^)#]+)", re.sub(r"(?s)```.*?```", "", page.read_text())
    ):
        assert (page.parent / link).exists(), link
    for name in re.findall(r"(?<![\w/.\"])canter\.(\w+)\(", page.read_text()):
        assert callable(getattr(canter, name))
