"""The public interface is what ``docs/api.md`` lists, and ``api.txt`` pins it, a fact to a line.

Run this file to record a change.
"""

import contextlib
import inspect
import io
import itertools
import os
import re
from pathlib import Path
from unittest import mock

import pytest
from games import Nim
from naive import CONTINUOUS, DISCRETE
from probes import ALL, QUIET, inputs, small

import canter
from canter import parts, testing
from canter.analysis.ratings import Bounded
from canter.analysis.reports import Report
from canter.buffers.rounds import Rollout
from canter.cli.main import COMMANDS, main
from canter.config.config import Config
from canter.config.registry import NAMES, algorithm_class
from canter.core.batches import Batch, Transition
from canter.core.options import declared
from canter.envs import EnvReport, Finding
from canter.envs.tensor.rng import Rng
from canter.nets.convolutional import cnn
from canter.nets.distributions import Gaussian
from canter.run.arena import Arena, Record
from canter.sweeps.sweep import Outcome, Sweep
from canter.sweeps.tune import Tuning
from canter.training.background.steps import Steps
from canter.training.callbacks import HOOKS
from canter.training.results import Interval

PAGE = Path(__file__).parents[1] / "docs" / "api.md"
PINNED = Path(__file__).with_name("api.txt")
MODULES = (canter, parts, testing)
NO_CONSTRUCTOR = (
    *(canter.Run, canter.Score, canter.Policy, canter.MultiAgentPolicy, canter.Dataset),
    *(parts.Architecture, parts.Normalization, testing.Check),
)


def table_rows(width):
    """Each row's first cell, and the names in its last."""
    rows = [line.strip("| ").split(" | ") for line in PAGE.read_text().splitlines()]
    return [
        (row[0].strip("`"), re.findall(r"`(\w+)`", row[-1]))
        for row in rows
        if len(row) == width and row[-1].startswith("`")
    ]


def signature(name, function):
    """What a call must give, and then each argument that it may, after any position."""
    given = inspect.signature(function).parameters.values()
    given = [x for x in given if x.name != "self" and not x.name.startswith("_")]
    needed = [x for x in given if x.default is x.empty and x.kind is not x.VAR_KEYWORD]
    yield f"{name}({', '.join('*' * (x.kind is x.VAR_POSITIONAL) + x.name for x in needed)})"
    for position, x in enumerate(given, 1):
        place = "" if x.kind is x.KEYWORD_ONLY else f"{position}: "
        if x.kind is x.VAR_KEYWORD:
            yield f"{name}(**)"
        elif x.default is not x.empty:
            yield f"{name}({place}{x.name}={getattr(x.default, '__name__', repr(x.default))})"


def has_options(thing):
    return inspect.isclass(thing) and hasattr(thing, "family")


def names():
    for module in MODULES:
        for name in module.__all__:
            thing, name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(thing) and issubclass(thing, Exception):
                kinds = (kind for kind in thing.__mro__[1:] if issubclass(kind, Exception))
                yield from (f"{name} is a {kind.__name__}" for kind in kinds)
            elif has_options(thing) or thing in NO_CONSTRUCTOR:
                yield name
            else:
                yield from signature(name, thing)
    yield from (f"a callback has {hook}" for hook in HOOKS)
    losses = parts.PPOLearner.losses
    with mock.patch.object(parts.PPOLearner, "losses", autospec=True, side_effect=losses) as spy:
        canter.train(small("ppo"), "CartPole-v1", **{**QUIET, "steps": 8, "compile": False})
    promised = ("obs", "action", "mask", "advantage", "target", "log_prob", "value", "weight")
    yield from (f"PPO's batch has {key}" for key in promised if key in spy.call_args.args[1])


def members():
    with canter.make_envs("Pendulum-v1", workers=0) as envs:
        ppo = canter.PPO(hidden=(4,)).build(envs.spec, compile=False)
        sac = canter.SAC(hidden=(4,)).build(envs.spec, compile=False)
        collector = canter.Collector(ppo.policy, envs, canter.RolloutBuffer(envs.spec))
        trainer = canter.OnPolicyTrainer(ppo, collector, steps=1)
    owners = {name: getattr(module, name) for module in MODULES for name in module.__all__} | {
        "an algorithm": canter.SAC,
        "a learner": ppo,
        "Policy": ppo.policy,
        "a learner's policy": ppo.policy,
        "a callback's context": trainer._context,
        "envs": envs,
        "an env's rng": Rng.from_seeds([0]),
        "a step of envs": Transition,
        "a spec": envs.spec,
        "a space": envs.spec.obs,
        "its steps": Steps,
        "a trainer": trainer,
        "an interval of a trainer": Interval,
        "a sweep": Sweep,
        "a run of a sweep": Outcome,
        "a search": Tuning,
        "a report": Report,
        "an arena": Arena,
        "a record in an arena": Record,
        "a rating or a rate": Bounded,
        "an env's check": EnvReport,
        "a finding": Finding,
        "Engine": ppo.engine,
        "an optimiser": ppo.optimizer,
        "a target": parts.Engine().target(ppo.critic),
        "a network": ppo.critic,
        "a batch": Batch,
        "DQNLearner": parts.DQNLearner,
        "a rollout": Rollout,
        "a distribution": Gaussian,
        "PPOLearner": ppo,
        "SACLearner": sac,
    }
    for label, listed in table_rows(2):
        owner = owners[label]
        for name in listed:
            if inspect.isroutine(member := getattr(owner, name, None)):
                yield from signature(f"{label}: {name}", member)
            elif hasattr(owner, name) or name in annotated(owner):
                yield f"{label}: {name}"


def annotated(owner):
    return [
        name for kind in getattr(owner, "__mro__", ()) for name in inspect.get_annotations(kind)
    ]


def options():
    things = {name: getattr(module, name) for module in MODULES for name in module.__all__}
    owners = {name: thing for name, thing in things.items() if has_options(thing)}
    for owner, kind in {"train": Config, **owners}.items():
        for name, item in declared(kind).items():
            yield f"{owner} {name} = {item.default!r}"
            yield from (f"{name} may be {choice!r}" for choice in item.choices)
    yield from (f"{name!r} is {algorithm_class(name).__name__}" for name in NAMES)


def flags():
    """Those of an algorithm, and the defaults of a run's, are pinned as options."""
    for command in COMMANDS:
        with (
            mock.patch.dict(os.environ, COLUMNS="100"),
            contextlib.redirect_stdout(io.StringIO()) as printed,
        ):
            assert main([command, "--help"]) == 0
        for flag, text in re.findall(r"^  (--\S+)(.*(?:\n {27}.*)*)", printed.getvalue(), re.M):
            yield f"canter {command} {flag}"
            is_own = flag[2:].replace("-", "_") not in declared(Config) or command == "eval"
            if is_own and (default := re.search(r"\s\[(\S+)\]$", text)):
                yield f"canter {command} {flag} = {default[1]}"


def metrics():
    """Those that are put together as a run goes, and those that the source spells out."""
    settings = {**QUIET, "compile": False, "eval_episodes": 1, "eval_max_steps": 5}
    runs = (
        canter.train(small("dqn"), "CartPole-v1", **{**settings, "steps": 80, "eval_every": 80}),
        canter.train(small("td3"), "Pendulum-v1", **{**settings, "steps": 80}),
        canter.train(small("bc"), **inputs("bc"), **{**settings, "steps": 2}, holdout=0.2),
        canter.train(small("ppo"), Nim, **{**settings, "steps": 32}, self_play=True),
    )
    yield from (name for run in runs for name in run.metrics)
    families = "critic|eval|exploration|grad_norm|loss|policy|self_play|time|train"
    for file in Path(canter.__file__).parent.rglob("*.py"):
        source = file.read_text()
        yield from re.findall(rf'"((?:{families})/\w+)"', source)
        yield from (
            f"time/{part}" for part in re.findall(r'(?:\.timing\(|\*seconds, )"(\w+)"', source)
        )


def checkpoints():
    """A stored learner is found by these names, so they are a format."""
    for name in ALL:
        algorithm = small(name, normalize_obs=True)
        for spec in (CONTINUOUS, DISCRETE):
            with contextlib.suppress(canter.UsageError):
                for key in algorithm.build(spec, compile=False).state_dict():
                    words = itertools.takewhile(lambda x: not x.isdigit(), key.split(".")[:2])
                    yield f"{name} {'.'.join(words)}"
    for size, norm in itertools.product((8, 32, 84, 200), (False, True)):
        layers = cnn(3, size, size, layer_norm=norm).named_children()
        sizes = ("out_channels", "kernel_size", "stride", "padding", "out_features", "num_groups")
        for number, layer in layers:
            known = [getattr(layer, x) for x in sizes if hasattr(layer, x)]
            yield f"cnn {size} {'normed ' * norm}{number} {type(layer).__name__} {known}"


SECTIONS = {x.__name__: x for x in (names, members, options, flags, metrics, checkpoints)}


def pinned(section):
    text = PINNED.read_text() if PINNED.exists() else ""
    return set(text.partition(f"[{section}]\n")[2].partition("\n\n")[0].splitlines())


@pytest.mark.parametrize("section", SECTIONS)
def test_what_was_public_still_is(section):
    before, now = pinned(section), set(SECTIONS[section]())
    assert not before - now, (
        "Programs or stored files depend on these lines of tests/api.txt. Change one only where "
        "users gain, with its upgrade step in CHANGELOG.md or its migration, and then run "
        f"`python tests/test_api.py`: {sorted(before - now)}"
    )
    assert not now - before, (
        "Additions are fine. A checkpoint from before them must still load. "
        f"Record them with `python tests/test_api.py`: {sorted(now - before)}"
    )


def test_the_page_lists_the_names_that_the_modules_export():
    listed = {(module, name) for module, names in table_rows(3) for name in names}
    assert listed == {(module.__name__, name) for module in MODULES for name in module.__all__}


def test_each_member_on_the_page_is_pinned():
    found = {line.partition("(")[0] for line in pinned("members")}
    assert found == {f"{label}: {name}" for label, names in table_rows(2) for name in names}


if __name__ == "__main__":
    lines = {name: sorted(set(find())) for name, find in SECTIONS.items()}
    PINNED.write_text("\n\n".join("\n".join([f"[{x}]", *lines[x]]) for x in lines) + "\n")
