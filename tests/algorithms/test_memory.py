"""Recurrent policies: the cell, the sequences that train it, and acting and exporting with it."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from probes import QUIET, Probe, small

import canter
from canter import Linear
from canter.algorithms.dqn import td_errors
from canter.buffers.gathering import gathered
from canter.core.batches import Window
from canter.nets.recurrent import RecurrentCell

CELLS = ["gru", "lstm"]


class Cue(Probe):
    """Shows a sign, then nothing for 2 or 3 steps, and then pays 1 for naming the sign."""

    observation_space, action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(2)

    def begin(self):
        self.sign, self.delay = self.np_random.integers(2), self.np_random.integers(2, 4)
        return np.float32([2 * self.sign - 1, 0]), {}

    def move(self, action):
        over = bool(self.t > self.delay)
        obs = np.float32([0, self.t == self.delay])
        return obs, float(over and action == self.sign), over, False, {}


@pytest.mark.parametrize("cell", CELLS)
def test_the_cell_is_pytorchs_and_restarts_with_each_episode(cell):
    torch.manual_seed(0)
    memory, reference = RecurrentCell(cell, 3, 4), getattr(torch.nn, cell.upper())(3, 4)
    for ours, theirs in ((memory.from_input, "ih"), (memory.from_state, "hh")):
        ours.weight, ours.bias = (
            getattr(reference, f"{x}_{theirs}_l0") for x in ("weight", "bias")
        )
    inputs, stored = torch.randn(8, 1, 3, requires_grad=True), torch.randn(8, 1, memory.state_size)
    first, live = torch.arange(8)[:, None] == 5, torch.tensor([0, 1, 1, 0, 1, 1, 1, 1])[:, None] > 0
    states = memory.unroll(inputs.flatten(0, 1), Window(stored, first, live, burn_in=2))
    start = stored[1:2].chunk(2, 2) if cell == "lstm" else stored[1:2]
    expected = torch.cat([reference(inputs[[1, 2, 4]], start)[0], reference(inputs[5:])[0]])
    torch.testing.assert_close(memory.read(states)[live[:, 0]], expected[:, 0])
    reached = torch.autograd.grad(states[4].sum(), inputs)[0].flatten(1).any(1)
    assert reached.nonzero().flatten().tolist() == [2, 4]  # not the burn-in, nor a pause


@pytest.mark.parametrize("cell", CELLS)
@pytest.mark.parametrize("n_step", [1, 3])
def test_replayed_sequences_give_the_q_values_of_acting_step_by_step(cell, n_step):
    """With the weights unmoved, the stored state and the burn-in are the same as acting."""
    options = small("dqn", memory=cell, n_step=n_step, buffer_size=50, double=False)
    with canter.make_envs(lambda: gym.wrappers.TimeLimit(Cue(), 3), 2, workers=0) as envs:
        learner, replay = options.build(envs.spec), options.make_buffer(envs.spec)
        canter.Collector(learner.policy, envs, replay).collect(70)
    policy, (start, stop) = learner.policy, replay.span
    batch = gathered(replay.sequences(np.arange(start, stop), 0.9, n_step, 4, 2))
    q_values, q, error = td_errors(learner, batch, double=False)
    positions = (np.arange(start, stop) + 2 * np.arange(4)[:, None]).ravel()
    assert (batch.importance > 0).tolist() == (positions < stop).tolist()

    def output(name, position, state):
        return policy.output((torch.tensor(replay.column(name, np.array([position]))),), state)

    for row in np.flatnonzero(positions < stop):
        position = positions[row]
        here, state = output(
            "obs0", position, torch.tensor(replay.column("state", positions[[row]]))
        )
        for _ in range(n_step - 1):
            if position + 2 < stop and not replay.column("first", position + 2):
                position += 2
                state = output("obs0", position, state)[1]
        target = (
            batch.reward[row] + batch.discount[row] * output("next_obs0", position, state)[0].max()
        )
        torch.testing.assert_close((q_values[row], q[row] - error[row]), (here[0], target))


@pytest.mark.parametrize("cell", CELLS)
def test_ppos_sequences_give_the_probabilities_that_acted(cell):
    """Rounds of 7 steps do not fill sequences of 4, and begin in mid-episode."""
    options = small("ppo", memory=cell, lr=0, normalize_obs=False, rollout_steps=21)

    class Sharpen:
        def on_start(self, context):
            context.learner.policy.network.body[-1].weight.data.mul_(500)

    run = canter.train(options, Cue, steps=63, n_envs=3, callbacks=[Sharpen()], **QUIET)
    assert max(abs(kl) for _, kl in run.metrics["policy/kl"]) < 1e-6
    assert max(entropy for _, entropy in run.metrics["policy/entropy"]) < 0.65


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ppo", "dqn"])
@pytest.mark.parametrize("cell", [*CELLS, None])
def test_a_cue_is_recalled_only_with_a_memory(name, cell):
    options = small(name, memory=cell, lr=Linear(2e-2, 0))
    steps = {"ppo": 4000, "dqn": 600}[name]
    score = canter.train(options, Cue, **{**QUIET, "eval_episodes": 64}, steps=steps).score.mean
    assert score == 1 if cell else score < 0.7


@pytest.fixture(scope="module")
def policy():
    policy = canter.train(small("ppo", memory="lstm"), "Pendulum-v1", steps=64, **QUIET).policy
    policy.network.body[-1].weight.data.mul_(20)
    return policy


def play(step, seed):
    env, state, total, over = gym.make("Pendulum-v1", max_episode_steps=10), None, 0.0, False
    obs = env.reset(seed=seed)[0]
    while not over:
        action, state = step(obs, state)
        obs, reward, _, over, _ = env.step(action)
        total += reward
    return total


@pytest.mark.parametrize("vector", [False, True])
def test_evaluation_carries_the_state_as_step_does(policy, vector, tmp_path):
    """A vector env of 2 plays the 5 seeds in turns, each from a fresh state."""
    policy.save(tmp_path / "policy")
    env = (lambda: gym.make_vec("Pendulum-v1", 2)) if vector else "Pendulum-v1"
    score = canter.evaluate(canter.load(tmp_path / "policy"), env, seeds=range(5), max_steps=10)
    assert score.returns == pytest.approx([play(policy.step, seed) for seed in range(5)], abs=1e-3)
    assert abs(play(lambda obs, _: policy.step(obs), 0) - score.returns[0]) > 0.01


@pytest.mark.extras
def test_onnx_takes_and_returns_the_state(policy, tmp_path):
    policy.export(tmp_path / "policy.onnx")
    import onnxruntime

    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")

    def step(obs, state):
        state = np.zeros((1, policy.state_size), np.float32) if state is None else state
        action, state = session.run(["action", "next_state"], {"obs": obs[None], "state": state})
        return action[0], state

    assert play(step, 0) == pytest.approx(play(policy.step, 0), abs=1e-3)


def test_a_state_cannot_be_lost_or_mistaken(policy):
    obs = np.zeros((3, 3))
    assert policy.step(obs)[1].shape == (3, 16) and policy.step(obs[0])[1].shape == (16,)
    with pytest.raises(canter.UsageError, match=r"policy\.step\(obs, state\)"):
        policy.act(obs)
    for state in (np.zeros(16), np.zeros((3, 8)), True, "no"):
        with pytest.raises(canter.UsageError, match="16 numbers for each observation"):
            policy.step(obs, state)
