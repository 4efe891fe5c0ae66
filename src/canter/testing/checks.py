"""The checks of the contract. Each takes a subject and an empty folder."""

import copy
import os
import random
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from canter.core.errors import UsageError
from canter.core.names import import_name, package_of
from canter.core.schedules import Linear
from canter.engine.threads import using_threads
from canter.envs import make_envs
from canter.evaluation.evaluator import evaluate
from canter.run.loading import load
from canter.run.record import record
from canter.run.resume import resume
from canter.testing.comparing import assert_same_bits, assert_same_files, differing, expect, tensors
from canter.testing.probes import (
    Bandit,
    Chain,
    Cue,
    Drift,
    Encoder,
    InUnits,
    Masked,
    StopAt,
    UnevenChain,
    body,
)
from canter.testing.subject import DISCRETE, Subject
from canter.training.collector import Collector

RESUME = "import canter, sys; canter.resume(sys.argv[1], workers=int(sys.argv[2]))"
RESUMED: dict[str, Any] = {
    "steps": 200,
    "eval_every": 160,
    "eval_episodes": 1,
    "eval_max_steps": 10,
}
STATEFUL = {"buffer_size": 100, "compact_replay": True, "n_step": 2, "normalize_reward": True}
"""Options that give a resumed run more to get wrong."""
OTHER_UNITS: list[dict[str, Any]] = [
    {"scale": [2.0**20, 2.0**-20, 1e-3], "shift": [1e6, -1, 20], "reward": 2.0**-20},
    {"scale": [2.0**-20, 2.0**20, 1e6], "shift": [0, 1e6, -1e6], "reward": 2.0**20},
]
"""Powers of two, so that what the networks see differs by next to no rounding."""


def traces_to_the_bits_of_eager(subject: Subject, folder: Path) -> None:
    eager, traced = (subject.short_run(compile=backend) for backend in (False, "traced"))
    expect(traced.learner.engine.updates, "it took no update")
    expect(traced.learner.engine.backend == "traced", "its update could not be traced")
    assert_same_bits(eager.learner, traced.learner, "an eager run and a traced one")


def keeps_its_statistics_current(subject: Subject, folder: Path) -> None:
    state = tensors(subject.short_run(steps=subject.warm_up + 8, compile=False).policy)
    counts = [count for name, count in state.items() if name.endswith("moments.count")]
    expect(counts and all(counts), "normalize_obs does nothing; call normalization.follow")


class _Unlent:
    """Lets a step's draws from NumPy or Python show. They are repeatable, but cannot be traced."""

    def on_start(self, context: Any) -> None:
        context.learner.engine.lends_numpy = False


def follows_from_its_seed_alone(subject: Subject, folder: Path) -> None:
    def global_states() -> tuple[Any, ...]:
        numpy_state: Any = np.random.get_state()
        return (
            random.getstate(),
            numpy_state[1].tolist(),
            numpy_state[2],
            torch.get_rng_state().tolist(),
        )

    learners = []
    for seed in (7, 7, 8):
        random.random(), np.random.random(), torch.rand(())
        before = global_states()
        settings = {"seed": seed, "compile": False, "callbacks": [_Unlent()]}
        run = subject.short_run({"encoder": Encoder}, steps=subject.warm_up + 8, **settings)
        expect(global_states() == before, "it drew from a global generator; use engine.stream")
        learners.append(run.learner)
    assert_same_bits(learners[0], learners[1], "two runs of one seed")
    expect(differing(learners[1], learners[2]), "two seeds gave the same run")


def learns_the_same_in_any_units(subject: Subject, folder: Path) -> None:
    """Observations are shifted and scaled, and rewards scaled, by up to a million either way."""
    shown = np.array([[-0.8, 1, 1], [0.1, 3, 1], [0.7, 5, 1]])

    def learned(actions: Any, **units: Any) -> dict[str, Any]:
        def env() -> InUnits:
            return InUnits(Drift(actions), **units)

        settings: dict[str, Any] = {"env": env, "steps": 88, "compile": False}
        if subject.offline:
            actions.seed(0)
            settings |= {"data": record(lambda _: actions.sample(), env, steps=100), "steps": 20}
        run, seen = subject.short_run(**settings), env().converted(shown)
        found: dict[str, Any] = dict(run.policy.network.named_parameters())
        with suppress(UsageError):  # it has no critic
            values = [run.learner.value(obs) / units.get("reward", 1) for obs in seen]
            found["its values"] = torch.tensor(values)
        return found | {"its actions": torch.tensor(run.policy.step(seen)[0])}

    for space in map(copy.deepcopy, subject.action_spaces):
        own = learned(space)
        for units in OTHER_UNITS:
            other = learned(space, **units)
            unlike = [k for k, x in own.items() if not x.allclose(other[k], rtol=1e-2, atol=1e-3)]
            expect(not unlike, f"with {units}, a constant or a raw input changes {unlike[-2:]}")


def takes_the_users_networks(subject: Subject, folder: Path) -> None:
    roles = {role: body for role in ("actor", "critic") if subject.accepts(**{role: body})}
    options = {"encoder": Encoder, **roles}
    run = subject.short_run(options, compile="traced", out=folder, steps=subject.warm_up + 16)
    expect(run.learner.engine.backend == "traced", "dropout or batch norm stops its tracing")
    eager = subject.short_run(options, compile=False, steps=subject.warm_up + 16)
    assert_same_bits(run.learner, eager.learner, "an eager run and a traced one")
    obs = np.ones(run.policy.spec.obs.shape, np.float32)
    allow, memory = [Encoder.__module__, subject.cls.__module__], subject.options.get("memory")
    loaded = load(folder, allow=allow, memory=memory).to(subject.device)
    actions = [policy.step(obs)[0].tolist() for policy in (run.policy, run.policy, loaded)]
    expect(actions.count(actions[0]) == 3, f"greedy actions do not repeat: {actions}")
    means = {k: x for k, x in tensors(run.learner).items() if k.endswith("running_mean")}
    unmoved = [name for name, mean in means.items() if not mean.any()]
    expect(means and not unmoved, f"batch statistics never reach {unmoved}")


def learns_the_best_action_and_its_value(subject: Subject, folder: Path) -> None:
    """One-step episodes, with an answer for each of two observations, in the env's own units."""
    shown = [{"side": side, "nothing": np.zeros((2, 2), np.float32)} for side in (3, 4)]
    seen = spaces.Dict(side=spaces.Discrete(2, start=3), nothing=spaces.Box(-1, 1, (2, 2)))
    for kind in subject.action_spaces:
        space = spaces.Discrete(3, start=10) if kind is DISCRETE else spaces.Box(2, 6, (1,))
        best = (12, 10) if kind is DISCRETE else (3.3, 4.7)

        def pay(index: int, action: Any, best: Any = best) -> float:
            return 1 - abs(action - best[index]).sum() / 2

        run = subject.learn(partial(Bandit, space, pay, seen, shown), 500, lr=Linear(1e-2, 0))
        for obs, wanted in zip(shown, best, strict=True):
            action, value = run.policy.step(obs)[0], run.learner.value(obs)
            expect(abs(action - wanted) < 0.4, f"it acts {action} where {wanted} is best")
            expect(abs(value - 1) < 0.3, f"it values a last step that pays 1 at {value:.2f}")


def bootstraps_through_a_time_limit(subject: Subject, folder: Path) -> None:
    """A start that pays 0 leads to a loop that pays 1. At γ = 0.9 they are worth 9 and 10."""
    kind = UnevenChain if getattr(subject.small(), "memory", None) else Chain
    env = partial(kind, subject.action_spaces[0], 3, first=0)
    options = {**STATEFUL, "buffer_size": 1000, "lr": Linear(3e-2, 0), "entropy_coef": 0}
    run = subject.learn(env, 600, None, **options)
    # A recurrent policy never sees the loop first, and must guess what follows its last step.
    known = [(-1.0, 9, 1.5)] if run.policy.state_size else [(-1.0, 9, 0.4), (1.0, 10, 0.4)]
    for obs, wanted, slack in known:
        value = run.learner.value([obs])
        expect(abs(value - wanted) < slack, f"it values a state worth {wanted} at {value:.2f}")


def remembers_a_cue(subject: Subject, folder: Path) -> None:
    """It pays 1 after two steps, which at γ = 0.9 is worth 0.81. A guess gets half."""
    env = partial(Cue, actions := subject.action_spaces[0])
    settings: dict[str, Any] = {"eval_episodes": 32, "compile": "traced"}
    if subject.offline:
        settings["data"] = record(_Recalling(actions), env, steps=2000)
    # A critic must multiply what it recalls by the action, which takes room and varied actions.
    room = {"hidden": (32, 32), "memory_size": 16, "batch_size": 64}
    room |= {"random_steps": 300, "learning_starts": 300}
    options = {"memory": "gru", "burn_in": 2, "entropy_coef": 0.01, "target_noise": 0, **room}
    run = subject.learn(env, 1000, settings, lr=Linear(1e-2, 0), **options)
    expect(run.score and run.score.mean > 0.8, f"it scores {run.score} where 1 is best")
    with suppress(UsageError):  # it has no critic
        for value in (run.learner.value([sign, 0]) for sign in (-1, 1)):
            expect(abs(value - 0.81) < 0.25, f"it values a cue worth 0.81 at {value:.2f}")


class _Recalling:
    """Answers a ``Cue`` rightly nine times in ten, and acts at random until it is asked."""

    def __init__(self, actions: Any) -> None:
        self._is_discrete, self._rng, self._sign = actions is DISCRETE, np.random.default_rng(0), 0

    def __call__(self, obs: Any) -> Any:
        self._sign, push = obs[0] or self._sign, self._rng.uniform(-1, 1)
        if obs[1] and self._rng.random() < 0.9:
            push = self._sign / 2
        return int(push > 0) if self._is_discrete else np.array([push], np.float32)


def obeys_masks(subject: Subject, folder: Path) -> None:
    """The env refuses an illegal action: in warm-up, in exploration and in evaluation."""
    env = partial(Masked, "info", 40)
    run = subject.learn(env, 300, {"eval_episodes": 2}, lr=Linear(2e-2, 0))
    expect(run.score and run.score.mean == 2, f"it scores {run.score} where 2 is best")
    evaluate(run.policy, env, 8, deterministic=False)
    value = run.learner.value(env().view(0)[0], mask=env().mask(0))
    expect(abs(value - 1.9) < 0.3, f"it values a state worth 1.9 at {value:.2f}; mask the targets")


def takes_images(subject: Subject, folder: Path) -> None:
    space, actions = spaces.Box(0, 255, (8, 9, 3), np.uint8), subject.action_spaces[0]
    shown = [np.full(space.shape, shade, np.uint8) for shade in (0, 255)]
    env = partial(Bandit, actions, lambda index, _: index, space, shown)
    run = subject.learn(env, 4, {"steps": 72, "compile": False}, buffer_size=500, batch_size=8)
    expect(actions.contains(run.policy.step(shown[0])[0]), "its action is not in the space")
    expect(len({run.learner.value(obs) for obs in shown}) == 2, "its critic ignores the image")


def exports(subject: Subject, folder: Path) -> None:
    policy = subject.short_run(steps=subject.warm_up + 8, compile=False).policy
    batch = np.random.default_rng(0).normal(size=(5, *policy.spec.obs.shape)).astype(np.float32)
    copy.deepcopy(policy).export(folder / "policy.pt2")
    state = {"state": torch.zeros(5, policy.state_size)} if policy.state_size else {}
    state |= {"reward": torch.zeros(5)} if policy.sees_reward else {}
    found = torch.export.load(folder / "policy.pt2").module()(torch.tensor(batch), **state)
    np.testing.assert_allclose(found[0] if state else found, policy.step(batch)[0], atol=1e-5)


def resumes_exactly(subject: Subject, folder: Path) -> None:
    """Stopped in mid-episode, after its replay has begun to forget."""
    settings = {**RESUMED, "n_envs": 2}
    whole = subject.short_run(STATEFUL, out=folder / "whole", **settings)
    run = subject.short_run(STATEFUL, out=folder / "parts", callbacks=[StopAt(122)], **settings)
    expect(run.status == "stopped", "a callback did not stop it")
    assert_same_bits(whole.learner, resume(run, callbacks=[]).learner, "it and an unbroken run")
    assert_same_files(folder / "whole", folder / "parts")


def compiles_and_resumes_in_a_new_process(subject: Subject, folder: Path) -> None:
    """Compiled agrees with eager, and workers change no bit. One compile serves both."""
    inputs, device, learners = subject.inputs(), subject.device, []
    algorithm = subject.small(**STATEFUL, normalize_obs=True, lr=1e-3)
    with make_envs(workers=0, n_envs=2, **{k: x for k, x in inputs.items() if k != "data"}) as envs:
        data = inputs.get("data") or algorithm.make_buffer(envs.spec, device)
        if not subject.offline:
            Collector(algorithm.build(envs.spec, steps=200).policy, envs, data).collect(64)
    for backend in ("eager", "inductor"):
        learners.append(algorithm.build(envs.spec, compile=backend, steps=200, device=device))
        while learners[-1].engine.updates < 20:
            learners[-1].update(data)
        expect(learners[-1].engine.backend == backend, "its update could not be compiled")
    torch.testing.assert_close(*map(tensors, learners), atol=1e-5, rtol=1e-3)
    torch.testing.assert_close(*(each.engine.metrics() for each in learners), atol=1e-5, rtol=1e-3)
    settings = {**RESUMED, "n_envs": 2, "compile": True}
    if subject.offline:
        data.save(folder / "data")
        settings["data"] = str(folder / "data")
    subject.short_run(STATEFUL, out=folder / "whole", **settings)
    run = subject.short_run(STATEFUL, out=folder / "parts", callbacks=[StopAt(122)], **settings)
    if import_name(subject.cls):
        command = [sys.executable, "-c", RESUME, str(run.path), "2"]
        paths = {"PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(
            command,
            env={**os.environ, **paths},
            capture_output=True,
            encoding="utf-8",
            errors="replace",
        )
        expect(not done.returncode, f"resuming in a new process failed: {done.stderr[-500:]}")
    else:
        resume(run, callbacks=[], workers=2)
    assert_same_files(folder / "whole", folder / "parts")


@dataclass(frozen=True, repr=False)
class Check:
    """Call it. If the algorithm breaks its part, it raises ``AssertionError`` with the reason."""

    _function: Callable[..., None]
    _subject: Subject
    slow: bool = False
    """Whether it compiles, which takes a C++ compiler and about half a minute."""

    def __call__(self, device: str = "cpu") -> None:
        subject = copy.copy(self._subject)
        subject.device = device
        with tempfile.TemporaryDirectory() as folder, using_threads(1):
            self._function(subject, Path(folder))

    def __repr__(self) -> str:
        return self._function.__name__


def contract(algorithm: Any, **options: Any) -> list[Check]:
    """The checks that apply to an algorithm, given by its class or its name.

    They run it with small networks and batches, at γ = 0.9. ``options`` hold in all of them.
    """
    subject = Subject(algorithm, options)
    checks = [
        traces_to_the_bits_of_eager,
        keeps_its_statistics_current,
        follows_from_its_seed_alone,
        learns_the_same_in_any_units,
        takes_the_users_networks,
        exports,
        resumes_exactly,
    ]
    if not subject.offline:
        checks += [learns_the_best_action_and_its_value, bootstraps_through_a_time_limit]
        checks += (
            [takes_images, obeys_masks] if DISCRETE in subject.action_spaces else [takes_images]
        )
    # A learner of the user's need not allow for a memory.
    if package_of(subject.small()) == "canter" or "memory" in options:
        checks.append(remembers_a_cue)
    compiled = Check(compiles_and_resumes_in_a_new_process, subject, slow=True)
    return [*(Check(function, subject) for function in checks), compiled]
