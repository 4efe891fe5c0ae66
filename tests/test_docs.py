"""Each page's examples run from top to bottom, in an empty folder, and what it names exists."""

import functools
import itertools
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest

import canter
from canter.cli.main import main
from canter.config.reading import read_config
from canter.config.registry import NAMES, algorithm_class
from canter.core.numbers import parse_count
from canter.core.options import declared

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
NEED_EXTRAS = {
    *("agents", "clusters", "datasets", "evaluation", "gallery"),
    *("export", "migrating", "reports", "sweeps", "text"),
}
MARKS = dict.fromkeys(NEED_EXTRAS, pytest.mark.extras) | {"simulators": pytest.mark.simulators}
UNTRAINED = "nothing was learned"
MEASUREMENTS = {"learning", "performance", "results"}
"""Their commands make the figures again, which takes up to hours."""
NOT_RUN = {
    r"(pip install|pytest|sphinx-build) ": "CI runs it, in a fresh venv",
    r"python docs/": "test_the_option_reference_is_current runs it",
    r"python benchmarks/": "it is a measurement",
    r"torchrun |.* --slurm": "it needs a cluster; test_ranks and test_executors use local ones",
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page):
    return re.findall(r"^ *```(.*)\n((?s:.*?))^ *```", read(page), re.M)


def inline_code(page):
    return re.findall(r"`([^`]+)`", re.sub(r"(?s)```.*?```", "", read(page)))


def commands(page, text=None):
    """The commands in one shell block, or in all of the page's."""
    texts = [text] if text else [t for language, t in blocks(page) if language in ("bash", "sh")]
    lines = re.split(r"\n| && ", "\n".join(texts).replace("\\\n", " "))
    return [line.strip() for line in lines if shlex.split(line, comments=True)]


@functools.cache
def source():
    files = [*(ROOT / "src").rglob("*.py"), *(ROOT / "src").rglob("*.toml")]
    return "\n".join(map(read, files))


@functools.cache
def words_in_source():
    return set(re.findall(r"\w+", source()))


def shortened(steps):
    return steps // 100 if steps >= 10_000 else steps


def on_a_short_budget(function):
    def call(*args, **settings):
        if function.__name__ == "train" and "eval_seeds" not in settings:
            settings.setdefault("eval_episodes", 1)
        if (steps := shortened(settings.get("steps", 0))) < settings.get("steps", 0):
            settings["steps"] = steps
            settings |= {"eval_every": steps} if function.__name__ == "train" else {}
        run = function(*args, **{"threads": 1, **settings})
        assert run.learner.engine.updates, f"this run took no update: {args} {settings}"
        return run

    return call


def shortened_command(arguments):
    """A command's flags, with few episodes and seeds, and a budget that still reaches updates."""
    if "--steps" in arguments:
        place = arguments.index("--steps") + 1
        arguments[place] = str(shortened(parse_count(arguments[place])))
    if arguments[0] == "sweep" and "--seeds" in arguments:
        place = arguments.index("--seeds") + 1
        arguments[place] = str(min(int(arguments[place]), 2))
    unless_given = {}
    if arguments[0] == "eval" and "--seeds" not in arguments:
        unless_given = {"--episodes": 3}
    elif arguments[0] == "train":
        unless_given = {"--threads": 1, "--eval-episodes": 1}  # other tests share the cores
        if not {"--steps", "--config"} & {*arguments}:
            waits = "learning_starts" in declared(algorithm_class(arguments[1]))
            rhythm = {"--learning-starts": 448} if waits else {"--rollout-steps": 256}
            unless_given |= {"--steps": 512, "--eval-every": 512, **rhythm}
    added = [[flag, str(x)] for flag, x in unless_given.items() if flag not in arguments]
    return [*arguments, *itertools.chain(*added)]


def run_command(command, short):
    program, *arguments = shlex.split(command, comments=True)
    assert program == "canter", f"nothing runs {command!r}. Give the reason in NOT_RUN."
    assert main(shortened_command(arguments) if short else arguments) == 0, command


@pytest.fixture
def run_page(tmp_path, monkeypatch, notices, capfd):
    """Runs a page's examples, and returns the names that they define."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    modules = []

    def run(page, short=True):
        for name in ("train", "resume") if short else ():
            monkeypatch.setattr(canter, name, on_a_short_budget(getattr(canter, name)))
        scope = {"__name__": "__main__"}
        for language, text in blocks(page):
            if language == "python" and (module := re.match(r"# (\w+)\.py\n", text)):
                Path(f"{module[1]}.py").write_text(text, encoding="utf-8")
                modules.append(module[1])
            elif language == "python":
                exec(compile(text, str(page), "exec"), scope)
            elif language == "toml":
                Path("example.toml").write_text(text, encoding="utf-8")
                assert read_config("example.toml").config({}).steps
            elif language in ("bash", "sh"):
                for command in [] if page.stem in MEASUREMENTS else commands(page, text):
                    if not any(re.match(pattern, command) for pattern in NOT_RUN):
                        run_command(command, short)
            else:
                assert language == "text", f"mark this as python, bash, toml or text:\n{text}"
                assert not re.search(r"^(canter|python|import) ", text, re.M), "text is for output"
            # Standard error has what the runs of a sweep say, in their own processes.
            said = "\n".join([*notices, capfd.readouterr().err])
            assert UNTRAINED not in said or UNTRAINED in text, f"{said}\nin this example:\n{text}"
            notices.clear()
        return scope

    yield run
    for module in modules:
        sys.modules.pop(module, None)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=MARKS.get(page.stem, ()))
        for page in PAGES
        if blocks(page)
    ],
)
def test_examples(page, run_page):
    run_page(page)


@pytest.mark.slow
def test_the_first_agent_learns_at_its_full_budget(run_page):
    scope = run_page(DOCS / "first-agent.md", short=False)
    assert scope["total"] > 400 and scope["run"].score.mean > 200


@pytest.mark.slow
def test_the_example_env_is_learned_at_its_full_budget(run_page):
    assert run_page(DOCS / "your-env.md", short=False)["run"].score.value("is_success") >= 0.8


def test_the_option_reference_is_current():
    written = runpy.run_path(str(DOCS / "generate_options.py"))["page"]()
    assert read(DOCS / "options.md") == written, "Run python docs/generate_options.py"


def test_the_readme_lists_every_page():
    listed = set(re.findall(r"\]\(docs/([\w-]+\.md)", read(PAGES[0]).partition("## Manual")[2]))
    assert listed == {page.name for page in PAGES[1:]}


@each_page
def test_links_and_names_lead_somewhere(page):
    """The site's build checks the anchors."""
    for link in re.findall(r"\]\((?!http|#)([^)#]+)", re.sub(r"(?s)```.*?```", "", read(page))):
        assert (page.parent / link).exists(), link
    for script in re.findall(r"\b(?:benchmarks|examples)/[\w/]+\.py", read(page)):
        assert (ROOT / script).exists(), script
    for name in re.findall(r"(?<![\w/.\"])canter\.(\w+)\(", read(page)):
        assert callable(getattr(canter, name))


@each_page
def test_flags_exist(page, capsys):
    """In the commands that are not run too, and in those within a sentence."""
    options = {name for each in NAMES for name in declared(algorithm_class(each))}
    options.add("prediction_coef")  # of examples/predictive_sac.py
    for command in [*commands(page), *inline_code(page)]:
        if found := re.search(r"(?s)(?:^|-m )canter\s+([a-z]+)(.*)", command):
            assert main([found[1], "--help"]) == 0, command
            known = {"help", *re.findall(r"^  --([\w-]+)", capsys.readouterr().out, re.M)}
            for flag in re.findall(r"\s--(?:no-)?([\w-]+)", found[2]):
                trains = found[1] in ("train", "sweep", "tune")
                assert flag in known or (trains and flag.replace("-", "_") in options), command


def test_the_metrics_page_has_every_metric_and_no_page_has_another():
    groups = "train|eval|loss|grad_norm|critic|policy|exploration|time|self_play"
    logged = set(re.findall(rf'"((?:{groups})/\w+)"', source()))
    assert logged <= set(inline_code(DOCS / "metrics.md"))
    td3 = canter.TD3(hidden=(8,), random_steps=0)
    run = canter.train(td3, "Pendulum-v1", steps=200, eval_every=0, eval_episodes=1)
    logged |= {*run.metrics, "train/is_success", "eval/is_success", "time/waiting"}
    for page in PAGES:
        for code in inline_code(page):
            assert code in logged or not re.fullmatch(rf"({groups})/[a-z_]+", code), page.name


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if page.stem not in {"migrating", *MEASUREMENTS}],  # they name peers'
    ids=lambda page: page.stem,
)
def test_snake_case_names_are_in_the_code(page):
    known = words_in_source() | {*re.findall(r"\w+", "".join(text for _, text in blocks(page)))}
    named = {code.partition("=")[0] for code in inline_code(page)}
    assert {name for name in named if re.fullmatch(r"[a-z]+(_[a-z]+)+", name)} - known == set()


@pytest.mark.parametrize("script", ["published", "units"])
def test_the_tables_of_scores_are_those_of_the_stored_runs(script, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    monkeypatch.setattr(sys, "argv", [script, "--show"])
    runpy.run_path(str(ROOT / "benchmarks" / f"{script}.py"), run_name="__main__")
    shown = capsys.readouterr().out
    printed, written = (re.findall(r"(?m)^\|.*", x) for x in (shown, "\n".join(map(read, PAGES))))
    assert len(printed) > 20 and set(printed) <= set(written)
