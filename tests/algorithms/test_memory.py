"""The sequences that train a memory, in every algorithm and from every source of steps."""

from collections import defaultdict
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from games import Apart, Parallel, TurnBased
from gymnasium import spaces
from probes import ALL, QUIET, Probe, action_space, small
from torch_envs import Boat

import canter
from canter import Linear
from canter.algorithms.dqn import td_errors
from canter.buffers.gathering import gathered
from canter.nets.networks import Network
from canter.nets.prepared import history_of
from canter.run.warm_start import WarmStart
from canter.testing import contract
from canter.testing.probes import Cue

TWO, MIXED = spaces.Discrete(2), spaces.Tuple([spaces.Discrete(3), spaces.Box(2, 6, (2,))])
BOTH = ("action", "reward")


class Noise(Probe):
    """No observation comes twice. Episodes have 2 to 5 steps, and end both ways."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))

    def __init__(self, actions):
        self.action_space = actions

    def begin(self):
        self.length = int(self.np_random.integers(2, 6))
        return self.np_random.standard_normal(2, np.float32), {}

    def move(self, action):
        over, obs = self.t == self.length, self.np_random.standard_normal(2, np.float32)
        return obs, self.np_random.normal(), over and self.t > 3, over and self.t <= 3, {}


class Turns(TurnBased):
    """The same for two, who are both paid at each move."""

    possible_agents, observations = ["a", "b"], Noise.observation_space

    def begin(self):
        self.shown = self.rng.standard_normal((8, 2, 2), np.float32)

    def observe(self, agent):
        return self.shown[self.t, self.possible_agents.index(agent)]

    def move(self, agent, action):
        return {each: self.rng.random() for each in self.agents}, self.t == 7


class Shifts(Parallel):
    """The same for a team, one of whom leaves early."""

    possible_agents, observations = ["crew_0", "crew_1"], Noise.observation_space
    begin = Turns.begin

    def observe(self, agent):
        return Turns.observe(self, agent) * (agent in self.agents)  # 0 is no agent's to act on

    def move(self, actions):
        return (
            dict.fromkeys(actions, self.rng.random()),
            ["crew_1"] * (self.t == 3),
            ["crew_0"] * (self.t == 5),
        )


@pytest.fixture
def recalled(monkeypatch):
    """What memories gave while acting, by observation, and in updates, with each one's."""
    acting, learning, torso = defaultdict(list), [], Network.torso

    def spy(network, prepared):
        found, history = torso(network, prepared), history_of(prepared)
        rows = (
            [*zip(map(tuple, prepared[0].tolist()), found.recalled, strict=True)]
            if network.acts
            else []
        )
        if (window := history.window) is None:
            for obs, values in (row for row in rows if any(row[0])):
                acting[obs].append(values)
        else:
            live = window.live[window.burn_in :].flatten()
            counts = live[: history.steps].tolist()
            counts += [] if window.last is None else live[: len(window.last)].tolist()
            learning.extend(row for row, is_live in zip(rows, counts, strict=False) if is_live)
        return found

    monkeypatch.setattr(Network, "torso", spy)
    return acting, learning


def assert_alike(acting, learning):
    """In a game, an agent's memory also runs on an observation while it waits for its turn."""
    known = [(values, torch.stack(acting[obs])) for obs, values in learning if obs in acting]
    assert len(known) > 0.5 * len(learning) > 16
    assert max((values - seen).abs().amax(1).min() for values, seen in known) < 1e-5


def unmoved(name, **changes):
    """Its weights and inputs stay as they were while it acted."""
    own = {"target_kl": 1e-20} if name == "trpo" else {}
    return small(name, lr=0, normalize_obs=False, **{"memory": "gru", **own, **changes})


@pytest.mark.parametrize(
    ("name", "env", "changes"),
    [
        ("ppo", partial(Noise, MIXED), {"memory_inputs": BOTH, "action_bound": "tanh"}),
        ("a2c", partial(Noise, TWO), {"memory": "mingru", "rollout_steps": 14}),
        ("sac", partial(Noise, MIXED), {"memory_inputs": BOTH, "n_step": 2, "batch_size": 30}),
        ("xqc", Boat, {"memory": "lstm", "memory_inputs": BOTH, "share_encoder": True}),
        ("iqn", partial(Noise, TWO), {"memory": "transformer", "memory_inputs": BOTH}),
        ("pqn", Turns, {"memory_inputs": BOTH}),
        ("discretesac", Turns, {"memory": "transformer", "memory_inputs": BOTH}),
        ("mappo", Shifts, {"memory_inputs": BOTH}),
        ("qmix", Shifts, {"memory_inputs": "action", "burn_in": 4, "n_step": 2}),
    ],
)
def test_an_update_recalls_what_acting_did(name, env, changes, recalled):
    canter.train(unmoved(name, **changes), env, steps=72, n_envs=2, compile=False, **QUIET)
    assert_alike(*recalled)


@pytest.mark.parametrize(
    ("name", "memory"), [("bc", "lstm"), ("iql", "transformer"), ("td3", "gru")]
)
def test_so_does_an_update_from_a_dataset(name, memory, recalled):
    """TD3's replay is filled from it."""
    options = unmoved(name, memory=memory, memory_inputs=BOTH, burn_in=4)
    env = partial(Noise, spaces.Box(2, 6, (1,)))
    with canter.make_envs(env, 1, workers=0) as envs:
        policy = options.build(envs.spec, compile=False).policy
    data = canter.record(policy, env, steps=400)
    steps = 68 if name == "td3" else 2
    canter.train(options, env, data=data, init=policy, steps=steps, compile=False, **QUIET)
    assert_alike(*recalled)


def test_a_rounds_last_states_are_those_that_act_next():
    options = unmoved("ppo", memory_inputs=BOTH)
    with canter.make_envs(partial(Noise, TWO), 8, workers=0) as envs:
        buffer = options.make_buffer(envs.spec)
        collector = canter.Collector(options.build(envs.spec).policy, envs, buffer)
        collector.collect(16)
        last = buffer.rollout().final_state[:8].clone()
        collector.collect(8)
    goes_on = ~buffer.rollout().first[2]
    assert goes_on.any() and last[goes_on].equal(buffer.rollout().state[16:][goes_on])


@pytest.mark.parametrize(("cell", "n_step"), [("gru", 1), ("lstm", 3)])
def test_replayed_sequences_give_the_q_values_of_acting_step_by_step(cell, n_step):
    """With the weights unmoved, the stored state and the burn-in are the same as acting."""
    options = small("dqn", memory=cell, n_step=n_step, buffer_size=50, double=False)
    with canter.make_envs(lambda: gym.wrappers.TimeLimit(Noise(TWO), 3), 2, workers=0) as envs:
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


def test_ppos_sequences_give_the_probabilities_that_acted():
    """Rounds of 7 steps do not fill sequences of 4, and begin in mid-episode."""
    options = small("ppo", memory="lstm", lr=0, normalize_obs=False, rollout_steps=21)

    class Sharpen:
        def on_start(self, context):
            context.learner.policy.network.body[-1].weight.data.mul_(500)

    run = canter.train(
        options, partial(Noise, TWO), steps=63, n_envs=3, callbacks=[Sharpen()], **QUIET
    )
    assert max(abs(kl) for _, kl in run.metrics["policy/kl"]) < 1e-6
    assert max(entropy for _, entropy in run.metrics["policy/entropy"]) < 0.65


def test_critics_share_a_memory_of_their_own_that_the_actor_does_not_move():
    env = partial(Noise, spaces.Box(2, 6, (1,)))
    run = canter.train(small("td3", memory="gru", actor_delay=1), env, steps=4, **QUIET)
    learner = run.learner
    assert [critic.memory is None for critic in learner.critics] == [False, True]
    owners = [{*map(id, x.owned)} for x in (learner.critic_optimizer, learner.actor_optimizer)]
    for network, owned in zip((learner.critics[0], learner.policy.network), owners, strict=True):
        assert {*map(id, network.memory.parameters())} <= owned


@pytest.mark.slow
@pytest.mark.parametrize("name", ALL)
def test_the_contracts_cue_is_lost_with_the_memory_off(name):
    (check,) = (x for x in contract(name, memory=None) if repr(x) == "remembers_a_cue")
    with pytest.raises(AssertionError, match="where 1 is best"):
        check()


class Cues(Apart):
    """Each agent is in a ``Cue`` of its own."""

    observations, length, seeds = Cue.observation_space, 3, 999

    def begin(self):
        self.envs = {agent: Cue(TWO) for agent in self.agents}
        super().begin()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["vdn", "qmix"])
@pytest.mark.parametrize("memory", ["gru", None])
def test_a_team_recalls_its_cues_only_with_a_memory(name, memory):
    options = small(name, memory=memory, lr=Linear(1e-2, 0))
    run = canter.train(options, Cues, **{**QUIET, "eval_episodes": 32}, steps=800)
    if memory:
        value = run.learner.value({"crew_0": [1, 0], "crew_1": [-1, 0]})
        assert (run.score.mean, value) == (1, pytest.approx(0.81, abs=0.1))
    else:
        assert run.score.mean < 0.7


@pytest.mark.parametrize(
    ("name", "changes"),
    [("ppo", {}), ("rainbow", {}), ("sac", {"network": "batch_norm", "critic_hidden": ()})],
)
def test_init_adds_a_memory_that_changes_nothing_at_first(name, changes):
    env, settings = partial(Noise, action_space(name)), {**QUIET, "compile": False}
    first = canter.train(small(name, **changes), env, steps=72, **settings)
    options = small(name, memory="lstm", memory_inputs=BOTH, lr=0, **changes)
    with canter.make_envs(env, 1, workers=0) as envs:
        learner = options.build(envs.spec)
    WarmStart(first).apply(learner)
    obs, state = torch.randn(5, 2), torch.randn(5, learner.policy.state_size)
    torch.testing.assert_close(
        learner.policy.output((obs,), state)[0], first.policy.output((obs,))[0]
    )
    assert learner.value([1, 2]) == pytest.approx(first.learner.value([1, 2]), abs=1e-5)


def test_a_run_that_adds_a_memory_learns_to_use_it_and_can_be_run_again(tmp_path):
    env, settings = partial(Noise, TWO), {**QUIET, "compile": False, "steps": 72}
    first = canter.train(small("dqn"), env, **settings)
    again = partial(canter.train, env=env, init=first, out=tmp_path, if_exists="resume", **settings)
    assert again(small("dqn", memory="gru")).policy.network.body[0].weight[:, 2:].any()
    assert again(small("dqn", memory="gru")).status == "finished"
    with pytest.raises(canter.UsageError, match="its memory is gru, not lstm"):
        again(small("dqn", memory="lstm"))
    with pytest.raises(canter.UsageError, match="memory cannot change on resume"):
        canter.resume(tmp_path, memory="lstm")


def test_a_run_says_if_its_rounds_are_too_short_for_its_sequences(notices):
    canter.train(
        small("ppo", memory="gru", sequence_length=9), partial(Noise, TWO), steps=8, **QUIET
    )
    assert any("sequences have 8 steps, not 9" in line for line in notices)


def test_what_a_memory_cannot_learn_from_is_refused():
    data = canter.record(lambda _: 0, partial(Noise, TWO), steps=200)
    rows = np.random.default_rng(0).permutation(200)
    columns = data.obs[0], data.action[0], data.reward, data.next_obs[0], data.terminated
    shuffled = canter.Dataset.from_arrays(*(x[rows] for x in columns), spec=data.spec)
    unpaid = canter.Dataset.from_arrays(*columns[:2], spec=data.spec)
    bc = partial(canter.BC, memory="gru", hidden=())
    learner = bc().build(data.spec, compile=False)
    step_by_step = learner.engine.update(learner.losses)
    for mistake, remedy in [
        (lambda: canter.train(bc(), data=shuffled, steps=1, **QUIET), "Sort them"),
        (
            lambda: canter.train(bc(memory_inputs="reward"), data=unpaid, steps=1, **QUIET),
            "has none",
        ),
        (lambda: step_by_step(data.batch(rows, learner.policy.layout)), "Sampler or Minibatches"),
        (lambda: canter.QMIX(memory="gru", memory_inputs="reward"), "the team's reward"),
        (lambda: canter.PPO(memory="grue"), "Did you mean 'gru'"),
        (lambda: bc(memory=torch.nn.LSTMCell).build(data.spec), "As nn.GRUCell does"),
        (lambda: bc(memory=torch.nn.GRUCell(2, 64)).build(data.spec), "not an instance"),
    ]:
        with pytest.raises(canter.UsageError, match=remedy):
            mistake()
