"""A ``TorchEnv``'s draws, its Gymnasium form, its batch, and what is said when it is wrong."""

import math
import random
import warnings
from dataclasses import dataclass, replace
from functools import cached_property, partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from envs_zoo import stored, trace
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env as check_with_gymnasium
from torch_envs import Boat, Branching, Drawn, Everything, Ferry, Leaky, TorchWalk

import canter
from canter import EnvError, UsageError
from canter.core.seeds import TRAINING_SEEDS, stream
from canter.envs.masks import random_action
from canter.envs.tensor.rng import Rng, key_of
from canter.envs.tensor.vector import TensorEnvs

COUNT = 100_000


def test_the_hash_gives_the_published_outputs_of_splitmix64():
    known = [6457827717110365317, 3203168211198807973, 9817491932198370423, 4593380528125082431]
    assert key_of(torch.tensor([1234567])).item() == known[0]
    assert Rng(torch.tensor([1234567])).uniform(4)[0].tolist() == [(x >> 40) / 2**24 for x in known]


def along(axis, kind):
    """Draws that differ only in their seed, their step or their number."""
    key = key_of(torch.arange(COUNT) if axis == "seed" else torch.tensor([7]))
    if axis == "number":
        return getattr(Rng(key), kind)(COUNT)[0].double()
    steps = torch.arange(COUNT) if axis == "step" else None
    return getattr(Rng(key.expand(COUNT), steps), kind)().double()


@pytest.mark.parametrize("kind", ["uniform", "normal"])
@pytest.mark.parametrize("axis", ["seed", "step", "number"])
def test_draws_have_their_distribution_and_no_pattern(axis, kind):
    values = along(axis, kind)
    values = torch.special.ndtr(values) if kind == "normal" else values
    gap = (values.sort().values - torch.arange(COUNT) / COUNT).abs().max()
    assert gap * math.sqrt(COUNT) < 1.95  # Kolmogorov-Smirnov, at 0.1%
    for lag in (1, 2, 3, 64):
        pairs = (values[:-lag] * 16).long() * 16 + (values[lag:] * 16).long()
        expected = len(pairs) / 256
        assert 170 < ((pairs.bincount() - expected) ** 2 / expected).sum() < 350  # 255 degrees


def test_no_two_places_share_a_draw_and_their_order_is_all_that_counts():
    seeds = range(100)
    drawn = torch.stack([Rng.from_seeds(seeds, step).integers(2**62, 30) for step in range(30)])
    assert len(drawn.unique()) == drawn.numel()
    rng = Rng.from_seeds(seeds, 3)
    parts = torch.cat([rng.uniform(1), rng.uniform((2, 2)).flatten(1), rng.uniform()[:, None]], 1)
    assert torch.equal(parts, Rng.from_seeds(seeds, 3).uniform(6))
    assert torch.equal(parts[40], Rng.from_seeds([40], 3).uniform(6)[0])
    shares = Rng.from_seeds(range(30_000)).integers(3).bincount() / 30_000
    assert shares.tolist() == pytest.approx([1 / 3] * 3, abs=0.01)


@pytest.mark.parametrize("kind", [Boat, Ferry, Everything, Drawn])
def test_the_gymnasium_form_passes_gymnasiums_checker(kind, monkeypatch):
    monkeypatch.setitem(
        gym.registry, "Tried-v0", gym.envs.registration.EnvSpec("Tried-v0", kind.as_gymnasium)
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*(infinity|symmetric|unconventional|image|equal)")
        check_with_gymnasium(gym.make("Tried-v0").unwrapped)


def test_the_gymnasium_form_shows_the_envs_attributes_masks_and_pictures():
    env = Ferry.as_gymnasium(edge=9.0)
    obs, info = env.reset(seed=3)
    assert info["action_mask"].tolist() == [obs[0] > -0.5, 1, obs[0] < 0.5] == [*env.action_masks()]
    env.wind = 100.0
    assert (env.edge, env.torch_env.wind, env.step(0)[2]) == (9.0, 100.0, True)
    with pytest.raises(UsageError, match="2 is not an action of Discrete"):
        env.step(2)
    with pytest.raises(UsageError, match="Boat cannot render"):
        Boat().as_gymnasium("rgb_array")
    drawn = Drawn().as_gymnasium("rgb_array")
    column = int(drawn.reset(seed=3)[0][0] + 4)
    assert drawn.render()[0, :, 0].argmax() == column


def played(envs, steps):
    """Each finished episode with its steps."""
    rng, spec, episodes = stream(0, "test"), envs.spec, []
    running = [[] for _ in range(spec.n_envs)]
    for _ in range(steps):
        step = envs.step(random_action(envs, rng))
        for env, rows in enumerate(running):
            trees = [
                [x[env].copy() for x in part] for part in (step.obs, step.action, step.next_obs)
            ]
            rows.append((*trees, step.reward[env], step.terminated[env], step.truncated[env]))
        for episode in step.episodes:
            episodes.append((episode, running[episode.env]))
            running[episode.env] = []
    return episodes


@pytest.mark.parametrize(
    ("kind", "frames"), [(Boat, 1), (Ferry, 3), (Everything, 1), (Everything, 2), (Branching, 1)]
)
def test_an_episode_in_any_row_is_that_of_its_seed_in_the_gymnasium_form(kind, frames):
    with canter.make_envs(kind, 3, frame_stack=frames, step_keys=["*"]) as envs:
        episodes, spec, alone = played(envs, 26), envs.spec, envs.source.make()
    seeds = [episode.seed for episode, _ in episodes]
    assert len(set(seeds)) == len(seeds) >= 6 and all(seed in TRAINING_SEEDS for seed in seeds)
    for episode, rows in episodes:
        obs, total, cost = alone.reset(seed=episode.seed)[0], 0.0, 0.0
        for seen, action, after, *outcome in rows:
            np.testing.assert_equal(list(spec.obs.flatten(obs)), seen)
            obs, *theirs, info = alone.step(spec.action.unflatten(action))
            np.testing.assert_equal([list(spec.obs.flatten(obs)), theirs], [after, outcome])
            total, cost = total + theirs[0], cost + info.get("cost", 0)
        assert any(theirs[1:]) and (episode.total_reward, episode.length) == (total, len(rows))
        assert episode.info.get("cost", 0) == cost
        assert episode.info.get("is_success") == info.get("is_success")


def test_consecutive_seeds_give_the_episodes_of_gymnasiums_vector_env():
    settings = {"n_envs": 2, "seed": 4, "env_seeding": "consecutive", "workers": 0}
    with (
        canter.make_envs(Boat, **settings) as ours,
        canter.make_envs(Boat, wrappers=[gym.Wrapper], **settings) as theirs,
    ):
        assert [x["after"] for x in trace(ours, 30)] == [x["after"] for x in trace(theirs, 30)]


def test_every_way_to_name_one_gives_the_same_batch(monkeypatch, notices):
    for name, entry in {"A-v0": "torch_envs:Boat", "B-v0": Boat.as_gymnasium}.items():
        monkeypatch.setitem(gym.registry, name, gym.envs.registration.EnvSpec(name, entry))
    given = [Boat, "torch_envs:Boat", "A-v0", "B-v0", lambda edge: Boat(edge)]
    made = [canter.make_envs(env, 2, env_kwargs={"edge": 1.0}, workers=0) for env in given]
    made += [
        canter.make_envs(x, 2) for x in (Boat(1.0), partial(Boat, 1.0), Boat(1.0).as_gymnasium())
    ]
    assert all(isinstance(envs, TensorEnvs) for envs in made) and not notices
    first, *others = (trace(envs, 5) for envs in made)
    assert all(rows == first for rows in others)
    with canter.make_envs("B-v0", env_kwargs={"max_episode_steps": 2, "edge": 9.0}) as envs:
        assert isinstance(envs, TensorEnvs) and trace(envs, 2)[1]["truncated"] == [True]
    canter.make_envs(Boat, 2, workers=2).close()
    assert "workers is ignored" in notices[0]


def test_wrappers_get_the_gymnasium_form_and_say_so(notices):
    doubled = partial(gym.wrappers.TransformReward, func=lambda reward: 2 * reward)
    with canter.make_envs(TorchWalk, 2, wrappers=[doubled], workers=0) as envs:
        envs.set_attr("pay", 3.0)
        assert trace(envs, 1)[0]["reward"] == [6.0, 6.0]
        assert envs.load_state_dict(stored(envs.state_dict())) == []
    assert "TorchWalk has Gymnasium wrappers" in notices[0]


def test_a_state_of_any_dtype_is_restored():
    with canter.make_envs(Everything, 2) as envs, canter.make_envs(Everything, 2, seed=1) as fresh:
        played(envs, 3)
        assert fresh.load_state_dict(stored(envs.state_dict())) == []
        for name, ours in envs.scene.state.items():
            assert torch.equal(ours, fresh.scene.state[name])
        assert [x for x, _ in played(envs, 9)] == [x for x, _ in played(fresh, 9)]
        with pytest.raises(UsageError, match="Use the same env, n_envs"):
            canter.make_envs(Everything, 3).load_state_dict(envs.state_dict())


def test_changed_numbers_take_effect_in_one_graph_and_are_restored(notices):
    own = TorchWalk(None)
    with canter.make_envs(own, 3) as envs, canter.make_envs(TorchWalk(None), 3) as fresh:
        start, versions = stored(envs.state_dict()), set()
        for step in range(1, 9):
            envs.set_attr("pay", step / 2)
            assert envs.call("shift", 100) == [100.0 * step] * 3
            assert trace(envs, 1, step)[0]["reward"] == [step / 2] * 3
            versions.add(envs.prepare())
        own.pay = 7.0
        assert trace(envs, 1)[0]["reward"] == [7.0] * 3 and min(envs.obs[0][:, 2]) >= 500
        assert versions == {envs.prepare()} and not notices
        assert fresh.load_state_dict(stored(envs.state_dict())) == []
        assert trace(fresh, 8) == trace(envs, 8)
        assert envs.load_state_dict(start) == [] and trace(envs, 1)[0]["reward"] == [1.0] * 3
        with pytest.raises(UsageError, match="unknown env attribute 'payy'"):
            envs.set_attr("payy", 2.0)


class Fussy(Ferry):
    """Uses its attributes in ways that a tensor cannot serve."""

    def __init__(self):
        self.level, self.size, self.edge, self.rates = 0, 1.0, math.inf, {"pay": 0.0}
        self.goal, self.shut = torch.zeros(2), False

    def step(self, state, action, rng):
        pay = math.sqrt(self.size) + 10 * (self.level in {3}) + self.rates["pay"] + self.goal.sum()
        return state, pay.expand(len(action)), False

    def mask(self, state):
        return super().mask(state) & (torch.tensor([False, True, False]) | (not self.shut))

    def change(self):
        self.rates["pay"] = 100.0
        self.goal += 500


def test_any_other_change_takes_effect_too(notices):
    with canter.make_envs(Fussy, 2) as envs, canter.make_envs(Fussy, 2) as fresh:

        def paid(name, value):
            envs.set_attr(name, value)
            return trace(envs, 1)[0]["reward"][0]

        assert [paid("size", x) for x in (1.0, 4.0, 9.0)] == [1, 2, 3]
        assert [paid("level", x) for x in (1, 2, 3, 4)] == [3, 3, 13, 3]
        envs.call("change")
        assert [paid("shut", True), paid("goal", torch.ones(2))] == [1103, 105]
        assert envs.mask.tolist() == [[False, True, False]] * 2
        envs.set_attr("max_steps", 2)
        assert fresh.load_state_dict(stored(envs.state_dict())) == []
        assert (rows := trace(envs, 3)) == trace(fresh, 3) and envs.eager_reason is None
        assert [row["truncated"][0] for row in rows] == [True, False, True] and not notices
        assert [paid("size", x) for x in (16.0, 25.0)] == [106, 107]
        assert notices == [notices[0]] and "Fussy.size is used as a Python value" in notices[0]
        envs.set_attr("rates", {"pay": 1.0, "by": object()})
        assert "'rates' is as it was at first" in fresh.load_state_dict(envs.state_dict())[0]
        assert "a resumed run would lose the change to Fussy.rates" in notices[1]


@dataclass(frozen=True, slots=True)
class Prices:
    base: float = 1.0


class Composed(Boat):
    def __init__(self):
        self.prices, self.bonus = Prices(), SimpleNamespace(size=0.0)
        self.model = torch.nn.Linear(1, 1).requires_grad_(False)
        self.model.weight.zero_(), self.model.bias.zero_()

    @cached_property
    def table(self):
        return torch.arange(2.0)

    def step(self, state, action, rng):
        pay = self.prices.base + self.bonus.size + self.table[0]
        return state, pay + self.model(action)[:, 0], False

    def change(self):
        self.prices, self.bonus.size = Prices(2.0), 30.0
        self.model.bias += 400


def test_changed_objects_and_networks_are_restored(notices):
    with canter.make_envs(Composed, 2) as envs, canter.make_envs(Composed, 2) as fresh:
        envs.call("change")
        assert fresh.load_state_dict(stored(envs.state_dict())) == []
        assert trace(fresh, 1)[0]["reward"] == trace(envs, 1)[0]["reward"] == [432] * 2
    assert not notices


@pytest.mark.parametrize(
    ("what", "message"),
    [
        ("reward", r"env \d, step 5 \(step 5 of the episode with seed \d+\): reward holds NaN"),
        ("observation", r"env \d, step 5 .*observation holds NaN"),
        ("cost", r"env \d, step 5 .*info\['cost'\] holds NaN"),
        ("index", r"Leaky, step 5: step\(\) raised IndexError.*\(in step, torch_envs.py:"),
        ("raise", r"Leaky, step 5: step\(\) raised ZeroDivisionError: the hull broke \(in step,"),
    ],
)
def test_a_bad_step_is_named_and_leaves_the_state_of_the_step_before(what, message):
    make = partial(canter.make_envs, Leaky, 4, step_keys=["cost"])
    with make(env_kwargs={"what": what}) as envs, make(env_kwargs={"what": None}) as healthy:
        assert trace(envs, 4) == trace(healthy, 4)
        with pytest.raises(EnvError, match=message):
            trace(envs, 1)
        np.testing.assert_equal(envs.state_dict(), healthy.state_dict())
    policy = canter.PPO(hidden=(4,)).build(envs.spec).policy
    with pytest.raises(EnvError, match="step 5 of the evaluation episode"):
        canter.evaluate(policy, Leaky(what), step_keys=["cost"])


def variant(base=Boat, **members):
    return type("Odd", (base,), members)


def stepping(change):
    return variant(step=lambda self, *given: change(*Boat.step(self, *given)))


def keeping(method, change):
    """An env with a habit from Gymnasium: that method keeps something on ``self``."""

    def init(self):
        Boat.__init__(self)
        self.t, self.log, self.total, self.sim = 0, [], torch.zeros(()), SimpleNamespace(t=0)
        self.seen, self.place = {"t": 0}, np.zeros(2)

    def changed(self, *given):
        change(self, given[-1])
        return getattr(Boat, method)(self, *given)

    return variant(__init__=init, **{method: changed})


def in_place(self, state, action, rng):
    state["x"] += 1
    return state, 0.0, False


MISTAKES = {
    "has no observe. Define observe": variant(observe=canter.TorchEnv.observe),
    "has no action_space": variant(action_space=None),
    "max_steps is 2.5": variant(max_steps=2.5),
    "dtype uint16": variant(observation_space=spaces.Box(0, 9, (2,), np.uint16)),
    "has a mask, but": variant(mask=Ferry.mask),
    r"Define it as reset\(self, rng\)": variant(reset=lambda self: {}),
    "returned a float32 tensor of shape .5.. Return a dict": variant(
        reset=lambda _, r: r.uniform()
    ),
    r"state\['x'\] as 0.0. Give a tensor": variant(reset=lambda *_: {"x": 0.0}),
    r"observation is a float32 tensor of shape \[2, 5\]. Return .* \[5, 2\]": variant(
        observe=lambda _, state: torch.stack([state["x"], state["v"]])
    ),
    "observation is float32, but has to fit int64": variant(
        observation_space=spaces.MultiDiscrete([3, 3])
    ),
    "returned one tensor": variant(observation_space=spaces.Dict(x=Boat.observation_space)),
    "returned 5 values": stepping(lambda s, r, t, keys: (s, r, t, t, keys)),
    "as its fourth value": stepping(lambda s, r, t, keys: (s, r, t, t)),
    r"the keys \['x'\] as the state": stepping(lambda s, r, t, _: ({"x": s["x"]}, r, t)),
    r"state\['v'\] is a float32 tensor of shape \[5, 5\]": stepping(
        lambda s, r, t, _: ({**s, "v": s["v"][:, None] + r}, r, t)
    ),
    r"reward is a float32 tensor of shape \[\]": stepping(lambda s, r, t, _: (s, r.sum(), t)),
    "terminated is float32, but has to fit bool": stepping(lambda s, r, t, _: (s, r, r)),
    "step key 'cost' is a dict": stepping(lambda s, r, t, keys: (s, r, t, {"cost": keys})),
    r"mask is a bool tensor of shape \[5, 2\]": variant(
        Ferry, mask=lambda self, state: Ferry.mask(self, state)[:, :2]
    ),
    r"step\(\) changed one of its arguments": variant(step=in_place),
    r"reset\(\) changes self.goal": keeping("reset", lambda x, r: setattr(x, "goal", r.normal())),
    r"step\(\) changes self.t,": keeping("step", lambda x, _: setattr(x, "t", x.t + 1)),
    "changes self.sim.t": keeping("step", lambda x, _: setattr(x.sim, "t", x.sim.t + 1)),
    r"self.seen\['t'\]": keeping("step", lambda x, _: x.seen.update(t=x.seen["t"] + 1)),
    "changes self.place": keeping("step", lambda x, _: np.add(x.place, 1, x.place)),
    "changes self.total": keeping("step", lambda x, _: x.total.add_(1)),
    "changes self.log": keeping("observe", lambda x, state: x.log.append(state)),
    r"step\(\) gave two results": stepping(lambda s, r, t, _: (s, torch.rand_like(r), t)),
    "Draw only from rng": stepping(lambda s, r, t, _: (s, r + random.random(), t)),
}
FAILURES = {
    r"For a range, write.*test_torch_env.py": variant(reset=lambda _, r: {"x": r.uniform(-1, 1)}),
    "torch.where in place of if": stepping(lambda s, r, t, _: (s, max(r, 0), t)),
    "such functions as torch.maximum": stepping(lambda s, r, t, _: (s, math.cos(r), t)),
    r"the state has x \[5\], v \[5, 5\]": variant(
        reset=lambda _, rng: {"x": rng.uniform(), "v": rng.uniform(rng.n_envs)}
    ),
    r"call its as_gymnasium\(\) first": lambda: gym.wrappers.ClipAction(Boat()),
    "leaves no legal action": variant(Ferry, mask=lambda _, s: s["x"][:, None] > torch.ones(3) * 9),
    "holds 7, outside Discrete": variant(
        observation_space=spaces.Discrete(3), observe=lambda _, s: 7 + 0 * s["x"].long()
    ),
}


@pytest.mark.parametrize("message", [*MISTAKES, *FAILURES])
def test_a_mistake_is_named_before_any_step(message):
    with pytest.raises(UsageError if message in MISTAKES else EnvError, match=message):
        canter.make_envs((MISTAKES | FAILURES)[message], 2, step_keys=["cost"])


class Vanishing(Ferry):
    """Shows nothing, and allows nothing, once it has terminated."""

    def observe(self, state):
        return super().observe(state) / (state["x"].abs() <= self.edge)[:, None]

    def mask(self, state):
        return super().mask(state) & (state["x"].abs() <= self.edge)[:, None]


def test_nothing_rests_on_what_is_shown_after_a_termination():
    with canter.make_envs(Vanishing, 4) as envs:
        ends = [(row, env) for row in trace(envs, 30) for env in np.flatnonzero(row["terminated"])]
    assert ends and all(row["next_obs"][0][env] == row["obs"][0][env] for row, env in ends)
    assert all(all(row["next_mask"][env]) for row, env in ends)
    assert canter.evaluate(lambda obs: 0, Vanishing, 8).lengths.min() < 12


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Ferry, Everything])
def test_a_batch_scores_and_records_as_the_gymnasium_form_does(kind):
    with canter.make_envs(kind) as envs:
        policy = canter.PPO(hidden=(8,), memory="gru").build(envs.spec).policy
    keys = {"step_keys": ["cost", "terms/*"]} if kind is Ferry else {}
    ours, theirs = (
        canter.evaluate(policy, kind, 35, transitions=True, wrappers=wrappers, **keys)
        for wrappers in ([], [gym.Wrapper])
    )
    assert ours.seeds == theirs.seeds and ours.lengths.tolist() == theirs.lengths.tolist()
    np.testing.assert_equal(ours.info, theirs.info)
    np.testing.assert_equal(ours.returns, theirs.returns)
    torch.testing.assert_close(ours.transitions, theirs.transitions, rtol=1e-5, atol=1e-5)
    for cap in (1, 4, 99):  # with no transitions to keep, acting is in the env's graph
        fused, stepped = (
            canter.evaluate(policy, kind, 9, max_steps=cap, transitions=keeps, **keys).episodes
            for keeps in (False, True)
        )
        assert list(fused) == [replace(episode, transitions=None) for episode in stepped]
    assert len(canter.record(policy, kind, steps=50, **keys)) == 50


def findings(kind):
    return {x.topic: x for x in canter.check_env(kind).findings}


def test_the_check_finds_rows_that_mix_and_code_that_cannot_be_traced(monkeypatch, notices):
    monkeypatch.setattr("canter.envs.check.STEPS", 30)
    assert {x.level for x in findings(Ferry).values()} == {"ok"}
    found = findings(Branching)["compiling"]
    assert found.level == "warning" and "Python value at torch_envs.py:" in found.message
    found = findings(stepping(lambda s, r, t, _: (s, r - r.mean(), t)))["purity"]
    assert found.level == "error" and "step() gives a row other results" in found.message
    assert "changed one of its arguments" in findings(variant(step=in_place))["spaces"].message
    assert not notices
