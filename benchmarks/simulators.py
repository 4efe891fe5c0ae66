"""Do episodes, seeds and scores come out right in other libraries' vector simulators?

python benchmarks/simulators.py [envpool mjlab maniskill]

Each needs its package. All run on a CPU. ManiSkill's visuals are left out, since they need a GPU.
"""

import argparse
import contextlib
import functools
import io
import sys
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import numpy as np
import torch

import canter

Case = tuple[str, Any, int]
"""A name, an env, and the length of its episodes."""


def envpool_cases() -> Iterator[Case]:
    import envpool

    yield "envpool:Pendulum-v1", "envpool:Pendulum-v1", 200
    yield "envpool:CheetahRun-v1", "envpool:CheetahRun-v1", 1000
    factory = functools.partial(envpool.make_gymnasium, "HalfCheetah-v5", num_envs=4)
    yield "EnvPool HalfCheetah, by a factory", factory, 1000


def mjlab_cases() -> Iterator[Case]:
    import mjlab.tasks  # noqa: F401  (it registers them)
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    def make(auto_reset: bool) -> Any:
        settings = load_env_cfg("Mjlab-Cartpole-Balance")
        settings.scene.num_envs, settings.auto_reset = 4, auto_reset
        settings.episode_length_s = 25 * settings.decimation * settings.sim.mujoco.timestep
        with contextlib.redirect_stdout(io.StringIO()):
            return ManagerBasedRlEnv(settings, device="cpu")

    yield "mjlab Cartpole", functools.partial(make, True), 25
    yield "mjlab Cartpole, auto_reset off", functools.partial(make, False), 25


def maniskill_cases() -> Iterator[Case]:
    import gymnasium
    import mani_skill.envs  # noqa: F401  (it registers them)
    import sapien
    from mani_skill.utils.wrappers.gymnasium import CPUGymWrapper
    from mani_skill.vector.wrappers.gymnasium import ManiSkillVectorEnv

    # Only the physics is wanted, and even a material that is never drawn asks for a GPU.
    sapien.render.RenderMaterial = mock.MagicMock
    for name in (name for name in dir(sapien.ActorBuilder) if name.startswith("add_")):
        if "visual" in name:
            setattr(sapien.ActorBuilder, name, lambda builder, *_, **__: builder)

    def raw() -> Any:
        return gymnasium.make("PickCube-v1", obs_mode="state", render_backend="none")

    yield "ManiSkillVectorEnv", lambda: ManiSkillVectorEnv(raw()), 50
    yield "ManiSkill PickCube, raw", raw, 50
    yield "ManiSkill, CPUGymWrapper", lambda: CPUGymWrapper(raw()), 50


SUITES: dict[str, Callable[[], Iterator[Case]]] = {
    "envpool": envpool_cases,
    "mjlab": mjlab_cases,
    "maniskill": maniskill_cases,
}


class Episodes:
    def __init__(self) -> None:
        self.lengths: list[int] = []
        self.returns: list[float] = []

    def on_round(self, context: Any) -> None:
        self.lengths += context.train_score.lengths.tolist()
        self.returns += context.train_score.returns.tolist()


def same_weights(first: Any, second: Any) -> bool:
    return all(map(torch.equal, first.policy.parameters(), second.policy.parameters()))


def findings(env: Any, length: int) -> dict[str, bool]:
    with canter.make_envs(env) as envs:
        n_envs = envs.spec.n_envs if envs.spec.n_envs > 1 else 4 if isinstance(env, str) else 1
    steps, seen = 3 * length * n_envs, Episodes()
    algorithm = canter.PPO(rollout_steps=length * n_envs, hidden=(16,), epochs=1)
    train = functools.partial(
        canter.train, algorithm, env, steps=steps, n_envs=n_envs, compile=False, progress=False
    )
    run = train(eval_every=steps // 3, eval_episodes=3, callbacks=[seen])
    policy, returns = run.policy, run.score.returns
    by_rule = canter.evaluate(lambda obs: policy.act(obs), env, 3).returns
    return {
        "whole episodes": {*seen.lengths, *run.score.lengths.tolist()} == {length},
        "no episode twice": len({*seen.returns, *returns}) == len(seen.returns) + 3,
        "evaluation changes no bit": same_weights(run, train(eval_episodes=0)),
        "another seed differs": not same_weights(run, train(eval_episodes=0, seed=1)),
        "evaluate repeats the score": np.array_equal(
            canter.evaluate(policy, env, 3).returns, returns
        ),
        # A batch of one rounds otherwise than a batch of several.
        "a rule gets it too": np.allclose(by_rule, returns, rtol=1e-3, atol=1e-3),
    }


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="*", default=list(SUITES))
    failed = False
    for suite in parser.parse_args().suites:
        for name, env, length in SUITES[suite]():
            found = findings(env, length)
            wrong = [check for check, holds in found.items() if not holds]
            print(
                f"{name:36}{len(found) - len(wrong)} of {len(found)}", *wrong, sep="  ", flush=True
            )
            failed |= bool(wrong)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
