"""What every back end must do. A new one is tested by being listed."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from envs_zoo import (
    Masked,
    Opaque,
    Reusing,
    SavingTensorWalks,
    Spoiled,
    TensorWalks,
    Walk,
    stored,
    trace,
)
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from torch_envs import TorchWalk

from canter.core.errors import EnvError, UsageError
from canter.envs import make_envs

N = 3
KEYS = {"info_keys": ["distance"], "step_keys": ["dist*", "absent"]}


def gymnasium(kind, mode, wrapper=lambda env: env, **options):
    def make(one):
        return make_envs(lambda: wrapper(kind([one] * N, autoreset_mode=mode, **options)), **KEYS)

    return make


def tensors(kind, **options):
    return lambda one: make_envs(lambda: kind(N, one().length, **options), **KEYS)


NEXT, SAME = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP
# These give every episode its own seed, and so must agree with each other bit for bit.
SEEDED = {
    "in process": lambda one: make_envs(one, N, workers=0, **KEYS),
    "workers": lambda one: make_envs(one, N, workers=2, **KEYS),
    **{f"sync {mode.value}": gymnasium(SyncVectorEnv, mode) for mode in AutoresetMode},
    **{f"async {mode.value}": gymnasium(AsyncVectorEnv, mode) for mode in AutoresetMode},
    "async unshared": gymnasium(AsyncVectorEnv, NEXT, shared_memory=False),
    "sync same step wrapped": gymnasium(SyncVectorEnv, SAME, gym.vector.VectorWrapper),
    "sync uncopied": gymnasium(SyncVectorEnv, NEXT, copy=False),
    "sync wrapped": gymnasium(SyncVectorEnv, NEXT, gym.wrappers.vector.RecordEpisodeStatistics),
}
OTHERS = {
    "opaque": lambda one: make_envs(lambda: Opaque(one, N), **KEYS),
    "tensors": tensors(TensorWalks),
    "tensors disabled": tensors(TensorWalks, mode=AutoresetMode.DISABLED),
    "tensors saving": tensors(SavingTensorWalks),
    "torch env": lambda one: make_envs(TorchWalk(one().length), N, **KEYS),
}
BACK_ENDS = SEEDED | OTHERS
STAGGERED = partial(Walk, None)

every = pytest.mark.parametrize("name", BACK_ENDS)
seeded = pytest.mark.parametrize("name", SEEDED)


def real(rows, env):
    return [row for row in rows if row["alive"] is None or row["alive"][env]]


@every
def test_three_step_episodes_have_return_and_length_three(name):
    with BACK_ENDS[name](Walk) as envs:
        rows = trace(envs, 12)
    episodes = [episode for row in rows for episode in row["episodes"]]
    assert {(e.total_reward, e.length) for e in episodes} == {(3.0, 3)}
    assert sum(len(real(rows, env)) for env in range(N)) == 3 * len(episodes)
    assert name == "opaque" or all(row["alive"] is None for row in rows)


@every
def test_each_transition_is_a_real_step_when_ends_are_staggered(name):
    with BACK_ENDS[name](STAGGERED) as envs:
        rows = trace(envs, 30)
    assert any(0 < len(row["episodes"]) < N for row in rows)
    for env in range(N):
        length = travelled = 0
        for row in real(rows, env):
            t, drawn, total = row["obs"][0][env]
            total += row["action"][0][env]
            assert (t, row["reward"][env]) == (length, 1.0)
            assert row["next_obs"][0][env] == [t + 1, drawn, total]
            assert row["extras"]["distance"][env] == total
            length, travelled = length + 1, travelled + total
            ended = [episode for episode in row["episodes"] if episode.env == env]
            assert row["terminated"][env] == (bool(ended) and length % 2 == 1)
            assert row["truncated"][env] == (bool(ended) and length % 2 == 0)
            if ended:
                sums = {"sum/distance": travelled, "absent": 0.0}
                assert (ended[0].length, ended[0].total_reward) == (length, length)
                assert ended[0].info == {"is_success": 1.0, "distance": total} | sums
                length = travelled = 0


@seeded
def test_back_ends_agree_even_on_an_env_that_reuses_its_array(name):
    # There Gymnasium has overwritten the final observation before Canter sees it.
    one = (
        STAGGERED
        if name in ("async SameStep", "sync same step wrapped")
        else partial(Reusing, None)
    )
    with SEEDED["in process"](STAGGERED) as reference, SEEDED[name](one) as envs:
        assert trace(envs, 20) == trace(reference, 20)
        envs.reset()
        reference.reset()
        assert trace(envs, 5) == trace(reference, 5)


@every
def test_a_state_restores_exactly_or_says_why_not(name):
    with BACK_ENDS[name](STAGGERED) as envs, BACK_ENDS[name](STAGGERED) as fresh:
        trace(envs, 11)
        reasons = fresh.load_state_dict(stored(envs.state_dict()))
        if name in SEEDED or name in ("tensors saving", "torch env"):
            assert (reasons, fresh.restarted) == ([], [])
            assert trace(fresh, 12, 11) == trace(envs, 12, 11)
        else:
            assert "state_dict()" in reasons[0]
            assert fresh.obs[0][:, 0].tolist() == [0] * N
            assert all(e.length == e.total_reward for r in trace(fresh, 9) for e in r["episodes"])


@seeded
def test_calls_reach_every_env_and_are_replayed_in_order(name):
    make = partial(SEEDED[name], lambda: gym.wrappers.TimeLimit(Walk(None), 9))
    with make() as envs, make() as fresh:
        for step in range(9):
            envs.set_attr("pay", float(step))
            assert envs.call("shift", 100) == [100.0 * (step + 1)] * N
            assert trace(envs, 1, step)[0]["reward"] == [step] * N
        assert envs.call("pay") == [8.0] * N
        assert fresh.load_state_dict(stored(envs.state_dict())) == []
        assert trace(fresh, 8) == trace(envs, 8)
        with pytest.raises(UsageError, match="unknown env attribute 'payy'"):
            envs.set_attr("payy", 2.0)


@pytest.mark.parametrize("via", ["method", "info", "obs"])
@pytest.mark.parametrize("name", [n for n in SEEDED if "async" not in n or "Next" in n])
def test_masks_follow_the_observations(name, via):
    with SEEDED[name](partial(Masked, via)) as envs:
        assert (envs.spec.mask, envs.spec.mask_size) == (via, 3)
        rows = trace(envs, 12)
        assert envs.load_state_dict(stored(envs.state_dict())) == []
    for row in rows:
        for env in range(N):
            t = row["obs"][-1][env][0]
            ended = row["terminated"][env] or row["truncated"][env]
            assert row["mask"][env] == (np.arange(3) == t % 3).tolist()
            assert row["next_mask"][env] == ((np.arange(3) == (t + 1) % 3) | ended).tolist()


@pytest.mark.parametrize("field", ["observation", "reward"])
@pytest.mark.parametrize("name", [name for name in SEEDED if "async" not in name])
def test_nan_is_named_and_leaves_the_state_of_the_step_before(name, field):
    spoil = {"reward": np.nan} if field == "reward" else {"obs": np.float32([0, np.nan, 0])}
    with SEEDED[name](partial(Spoiled, **spoil)) as envs:
        trace(envs, 49)
        with pytest.raises(EnvError, match=rf"env 0, step 50 .*{field} holds NaN"):
            trace(envs, 1, 49)
        with pytest.raises(EnvError, match="stopped in mid-step"):
            trace(envs, 1, 49)
    with SEEDED["in process"](partial(Walk, 7)) as healthy:
        trace(healthy, 49)
        np.testing.assert_equal(envs.state_dict()["journal"], healthy.state_dict()["journal"])


@every
def test_bad_actions_and_closed_envs_are_refused(name):
    with BACK_ENDS[name](Walk) as envs:
        with pytest.raises(UsageError, match=r"shape \(1,\)"):
            envs.step((np.array([10]),))
        with pytest.raises(UsageError, match="env 1 holds 0, which is outside Discrete"):
            envs.step((np.array([10, 0, 10]),))
        assert len(trace(envs, 1)) == 1
    envs.close()
    with pytest.raises(UsageError, match="closed"):
        trace(envs, 1)
