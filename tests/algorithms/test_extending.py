"""A second critic and an intrinsic reward, written outside the package on public names alone."""

import ast
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from gymnasium import spaces
from probes import QUIET, StopAt, assert_same_bits

import canter
from canter import Linear, parts
from canter.testing.comparing import assert_same_files
from canter.testing.probes import Probe

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "examples"))

from cost_ppo import CostLearner, CostPPO  # noqa: E402
from curious_ppo import Curiosity, CuriousPPO  # noqa: E402

ON_POLICY = {"hidden": (16,), "rollout_steps": 32, "batch_size": 16, "epochs": 2}
OFF_POLICY = {"hidden": (8,), "batch_size": 8, "random_steps": 16, "learning_starts": 16}
MEMORY = {"memory": "gru", "memory_size": 8, "sequence_length": 4}


@parts.options
class CuriousDQN(canter.DQN):
    bonus_coef: float = 10.0

    def build(self, spec, seed=0, **setup):
        return parts.Engine(seed, **setup).build(CuriousDQNLearner, self, spec)


class CuriousDQNLearner(Curiosity, parts.DQNLearner):
    pass


@parts.options
class CuriousSAC(canter.SAC):
    bonus_coef: float = 10.0

    def build(self, spec, seed=0, **setup):
        return parts.Engine(seed, **setup).build(CuriousSACLearner, self, spec)


class CuriousSACLearner(Curiosity, parts.SACLearner):
    def critic_loss(self, obs, batch, *noise):
        self.predictor_optimizer.minimize(batch.mean(self.novelty(batch.obs)))
        return super().critic_loss(obs, batch, *noise)


class Toll(Probe):
    """A sign shows a toll of 1 or 3. Two steps later, action 1 pays 0.5 and costs that toll."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, unavoidable=False):
        self.unavoidable = unavoidable

    def begin(self):
        self.sign = self.np_random.choice([-1, 1])
        return np.array([self.sign, -1], np.float32), {}

    def move(self, action):
        last = self.t == 3
        cost = (2.0 + self.sign) * (last and (self.unavoidable or action))
        obs = np.array([0, min(self.t - 1, 1)], np.float32)
        return obs, 0.5 * last * action, last, False, {"cost": cost}


class Lock(Probe):
    """Pays after 16 right digits in a row. A wrong one starts over, and all episodes last alike."""

    action_space = spaces.Discrete(2)
    observation_space = spaces.Box(0, 1, (17,))
    code = np.random.default_rng(0).integers(2, size=16)

    def begin(self):
        self.place = 0
        return np.eye(17, dtype=np.float32)[0], {}

    def move(self, action):
        if self.place < 16:
            self.place = self.place + 1 if action == self.code[self.place] else 0
        obs = np.eye(17, dtype=np.float32)[self.place]
        return obs, float(self.place == 16), False, self.t == 20, {}


CASES = {
    "cost": (CostPPO(**ON_POLICY, **MEMORY), Toll, {"step_keys": ["cost"]}, "loss/cost"),
    "curious": (CuriousPPO(**ON_POLICY, **MEMORY), Toll, {}, "relabel/bonus"),
    "dqn": (CuriousDQN(**OFF_POLICY, **MEMORY, burn_in=1), Toll, {}, "relabel/bonus"),
    "sac": (CuriousSAC(**OFF_POLICY), "Pendulum-v1", {}, "relabel/bonus"),
}


@pytest.mark.parametrize("name", ["cost_ppo", "curious_ppo"])
def test_an_example_is_short_uses_public_names_and_is_the_one_in_the_manual(name):
    text = (ROOT / "examples" / f"{name}.py").read_text()
    assert len([line for line in text.splitlines() if line]) <= 30
    assert text in (ROOT / "docs/your-algorithm.md").read_text()
    nodes = list(ast.walk(ast.parse(text)))
    assert {x.module for x in nodes if isinstance(x, ast.ImportFrom)} <= {"typing", "canter"}
    private = {x.attr for x in nodes if isinstance(x, ast.Attribute) and x.attr[0] == "_"}
    assert private == {"__init__"}


@pytest.mark.parametrize("cls", [CostPPO, CuriousPPO])
def test_an_example_has_the_presets_of_ppo(cls):
    tuned = canter.preset("ppo", "CartPole-v1")
    assert tuned != canter.PPO()
    assert vars(tuned).items() <= vars(canter.preset(cls, "CartPole-v1")).items()


@pytest.mark.parametrize(
    ("case", "backend"),
    [
        *((case, "traced") for case in ("cost", "curious")),
        *(pytest.param(case, "traced", marks=pytest.mark.slow) for case in ("dqn", "sac")),
        *(pytest.param(case, "inductor", marks=pytest.mark.slow) for case in ("cost", "curious")),
    ],
)
def test_it_is_compiled_with_a_memory_and_resumes_exactly(case, backend, tmp_path):
    algorithm, env, more, metric = CASES[case]
    settings = {**QUIET, **more, "steps": 96, "n_envs": 2, "compile": backend}
    settings |= {"eval_episodes": 1, "eval_max_steps": 3}
    whole = canter.train(algorithm, env, out=tmp_path / "whole", **settings)
    assert whole.learner.engine.backend == backend and whole.metrics[metric]
    part = canter.train(algorithm, env, out=tmp_path / "parts", callbacks=[StopAt(50)], **settings)
    assert part.status == "stopped"
    assert_same_bits(whole.learner, canter.resume(part, callbacks=[]).learner)
    assert_same_files(tmp_path / "whole", tmp_path / "parts")


def learn_toll(env, steps, **options):
    algorithm = CostPPO(**{**ON_POLICY, "rollout_steps": 96, "batch_size": 48}, **options)
    return canter.train(algorithm, env, steps=steps, step_keys=["cost"], **QUIET)


@pytest.mark.slow
def test_the_cost_critic_learns_a_cost_that_only_the_memory_knows():
    run = learn_toll(lambda: Toll(True), 4800, gamma=0.9, lr=Linear(2e-2, 0), **MEMORY)
    learner = run.learner
    with canter.make_envs(lambda: Toll(True), 8, workers=0, step_keys=["cost"]) as envs:
        buffer = canter.RolloutBuffer(envs.spec)
        canter.Collector(learner.policy, envs, buffer).collect(24)
    rollout, batches = buffer.rollout(), parts.Minibatches(None, np.random.default_rng(0))
    batches.load(**rollout.columns, cost=rollout.extras["cost"][2].repeat(3))
    batch = next(batches.epoch(rollout.alive, 3))
    batch = batch.source.read(batch.source.tables, *map(torch.tensor, batch.arguments))
    with torch.no_grad():
        value = learner.normalization.unscale(learner.predict(learner.extra_critics["cost"], batch))
    assert set(batch["cost"].tolist()) == {1, 3}
    expected = batch["cost"].view(3, -1) * torch.tensor([[0.81], [0.9], [1]])
    torch.testing.assert_close(value.view(3, -1), expected, atol=0.15, rtol=0)


@pytest.mark.parametrize(("penalty", "action"), [(1, 0), (0, 1)])
def test_the_policy_gives_up_a_reward_that_costs_more_than_it_pays(penalty, action):
    policy = learn_toll(Toll, 960, penalty=penalty, lr=1e-2).policy
    assert policy.act(np.array([0, 1], np.float32)) == action


def test_a_column_that_is_not_one_row_for_each_step_is_refused():
    class ByTime(CostLearner):
        def estimate(self, rollout, columns):
            return {"cost_target": rollout.extras["cost"]}

    with canter.make_envs(Toll, 2, workers=0, step_keys=["cost"]) as envs:
        learner = parts.Engine(compile=False).build(ByTime, CostPPO(), envs.spec)
        buffer = canter.RolloutBuffer(envs.spec)
        canter.Collector(learner.policy, envs, buffer).collect(6)
    with pytest.raises(canter.UsageError, match=r"'cost_target' as \[3, 2\].*6 steps"):
        learner.update(buffer)


@pytest.mark.slow
@pytest.mark.parametrize(("bonus_coef", "score"), [(10, 5), (0, 0)])
def test_the_bonus_finds_a_reward_that_plain_ppo_does_not(bonus_coef, score):
    options = {"rollout_steps": 320, "epochs": 4, "lr": 1e-3, "gamma": 0.9, "entropy_coef": 0.01}
    algorithm = (
        CuriousPPO(bonus_coef=bonus_coef, **options) if bonus_coef else canter.PPO(**options)
    )
    run = canter.train(algorithm, Lock, steps=20_000, **{**QUIET, "eval_episodes": 1})
    assert run.score.mean == score
