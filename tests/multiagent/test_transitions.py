"""What the algorithms learn in games whose values are known."""

import numpy as np
import pytest
import torch
from games import ComingAndGoing, LateReward, Mixed, Nim, Recall, Secret, TwoStep, one_hot, perfect
from probes import ONLINE, QUIET, Encoder, small, tensors

import canter
from canter import Linear

SETTINGS = {**QUIET, "n_envs": 8, "compile": "traced"}
ON_POLICY = {"hidden": (16,), "gamma": 0.9, "rollout_steps": 96, "epochs": 4, "batch_size": 96}
OFF_POLICY = {
    "hidden": (16,),
    "gamma": 0.9,
    "batch_size": 64,
    "updates_per_step": 0.25,
    "learning_starts": 96,
    "random_steps": 96,
    "target_every": 32,
    "loss": "squared",
}


def make(name, **changes):
    usual = ON_POLICY if name.endswith("ppo") else OFF_POLICY
    return canter.preset(name, **{**usual, "lr": Linear(2e-2, 0), **changes})


@pytest.mark.parametrize(
    "algorithm", [make("ppo"), make("dqn"), make("dqn", n_step=2)], ids=["ppo", "dqn", "n_step"]
)
@pytest.mark.slow
def test_a_reward_that_arrives_late_counts_once_and_discounts_by_turn(algorithm):
    learner = canter.train(algorithm, LateReward, steps=3000, **SETTINGS).learner
    values = [learner.value(one_hot(t, 7), agent="abc"[t % 3]) for t in range(6)]
    assert values == pytest.approx([3.9, -0.4, 0, 1, -1, 0], abs=0.1)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
def test_one_who_leaves_is_not_bootstrapped_and_one_who_is_truncated_is(name):
    learner = canter.train(make(name), ComingAndGoing, steps=2400, **SETTINGS).learner
    values = [learner.value(one_hot(index, 4)) for index in range(4)]
    assert values == pytest.approx([10, 1.9, 1, 1], rel=0.05)


@pytest.mark.parametrize("name", ["vdn", "qmix"])
@pytest.mark.slow
def test_a_team_value_counts_only_those_who_are_present(name):
    learner = canter.train(make(name, gamma=0.5), ComingAndGoing, steps=2400, **SETTINGS).learner
    # The one who stays earns a third of a reward for ever, and the others theirs once or twice.
    staying, leaving = {"stays": one_hot(0, 4)}, {"leaves": one_hot(2, 4)}
    assert learner.value(staying | {"joins": one_hot(3, 4)}) > learner.value(staying) + 0.2
    first = learner.value(staying | {"leaves": one_hot(1, 4)})
    assert first == pytest.approx(2 / 3 + 0.5 * learner.value(staying | leaving), abs=0.05)


@pytest.mark.parametrize("policies", ["shared", "separate"])
@pytest.mark.parametrize(("name", "score"), [("qmix", 8), ("vdn", 7)])
@pytest.mark.slow
def test_in_the_two_step_game_qmix_finds_8_and_vdn_settles_for_7(name, score, policies):
    algorithm = make(name, gamma=0.99, epsilon=1.0, lr=Linear(1e-2, 0), batch_size=128)
    run = canter.train(algorithm, TwoStep, steps=2400, policies=policies, **SETTINGS)
    assert canter.evaluate(run.policy, TwoStep, 1).mean == score
    # No sum of the agents' own values fits 0, 1, 1 and 8. The nearest has 6.5 for the 8.
    risky = run.learner.value({"agent_0": 2, "agent_1": 2}, state=one_hot(2, 3))
    assert risky == pytest.approx(8 if name == "qmix" else 6.5, abs=0.3)


def test_qmix_never_falls_as_an_agents_value_rises():
    mixer = canter.train(make("qmix"), TwoStep, steps=8, **SETTINGS).learner["agent_0"].mixer
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(500, 2, generator=generator, requires_grad=True)
    (slope,) = torch.autograd.grad(mixer(q, (torch.randn(500, 3, generator=generator),)).sum(), q)
    assert (slope >= 0).all() and (slope > 0).any()


def test_a_team_is_not_valued_by_an_action_that_its_mask_forbids():
    settings = {**SETTINGS, "env_kwargs": {"continuous": False}, "steps": 8}
    learner = canter.train(make("vdn"), Mixed, **settings).learner
    with torch.no_grad():
        learner.policy["red_0"].network.body[-1].bias[2] = 100
    obs = {"red_0": one_hot(0, 2), "red_1": one_hot(1, 2)}
    assert learner.value(obs) == pytest.approx(200, abs=2)
    assert learner.value(obs, {"red_1": [1, 1, 0]}) == pytest.approx(100, abs=2)


@pytest.mark.parametrize("backend", ["traced", pytest.param("inductor", marks=pytest.mark.slow)])
def test_qmix_takes_the_same_steps_on_each_back_end(backend):
    options = {"prioritized": True, "normalize_obs": True, "tau": 0.1, "random_steps": 200}
    settings = {**SETTINGS, "env_kwargs": {"continuous": False}, "steps": 136}
    settings["policies"] = {"*": make("qmix", lr=1e-3, **options)}
    ours, eager = (
        canter.train(settings["policies"]["*"], Mixed, **{**settings, "compile": compile})
        for compile in (backend, False)
    )
    assert (ours.learner.engine.backend, ours.learner.engine.updates) == (backend, 10)
    torch.testing.assert_close(tensors(ours.learner), tensors(eager.learner), atol=1e-4, rtol=1e-3)


def test_a_central_critic_sees_the_state_or_all_observations_and_an_independent_one_does_not():
    def trained(name, told):
        settings = {**SETTINGS, "env_kwargs": {"told": told}, "steps": 768}
        return canter.train(make(name), Secret, **settings).learner

    by_state, by_others, alone = (
        trained("mappo", False),
        trained("mappo", True),
        trained("ppo", False),
    )
    for coin in (0, 1):
        assert by_state.value([0], state=[coin]) == pytest.approx(coin, abs=0.05)
        everyone = {"agent_0": [0], "agent_1": [coin]}
        assert by_others.value(everyone, agent="agent_0") == pytest.approx(coin, abs=0.05)
    assert alone.value([0]) == pytest.approx(0.5, abs=0.1)
    with pytest.raises(canter.UsageError, match="Pass state="):
        by_state.value([0])


def test_mappo_gives_the_users_encoder_an_agents_own_observation(tmp_path):
    run = canter.train(
        make("mappo", encoder=Encoder), LateReward, steps=200, out=tmp_path, **SETTINGS
    )
    loaded, obs = canter.load(tmp_path, allow="probes")["a"], torch.eye(7)
    assert loaded.spec.obs.shape == (7,)
    wide = run.learner["a"].policy
    seen = (obs, *(torch.tensor(x) for x in wide.spec.obs.zeros(7)[1:]))
    assert torch.equal(loaded.output((obs,))[0], wide.output(seen)[0])


@pytest.mark.parametrize("name", ["ppo", "mappo", "qmix"])
@pytest.mark.slow
def test_agents_with_different_spaces_each_learn_within_their_masks(name):
    kwargs = {"env_kwargs": {"continuous": name != "qmix"}}
    algorithm = make(name, gamma=0.0, **({"epsilon": 0.5} if name == "qmix" else {}))
    policy = canter.train(algorithm, Mixed, steps=2400, **SETTINGS, **kwargs).policy
    score = canter.evaluate(policy, Mixed, 8, **kwargs)
    assert score.value("team_return/red") == 3
    assert score.value("return/blue_0") > 2.4


def test_each_team_has_its_own_algorithm():
    policies = {"blue": small("sac", gamma=0.0, updates_per_step=0.25, lr=2e-2)}
    run = canter.train(make("ppo", gamma=0.0), Mixed, steps=1200, policies=policies, **SETTINGS)
    assert run.policy.act({"cue": 1}, agent="blue_0") == pytest.approx([5], abs=0.3)
    assert run.policy.act(one_hot(1, 2), mask=[1, 1, 0], agent="red_1") == 1
    # Each keeps its own rhythm: 12 whole rounds and a half one, and an update every fourth step.
    assert run.metrics["train/updates/red"][-1][1] == 4 * (12 * 2 + 1)
    assert run.metrics["train/updates/blue_0"][-1][1] == (1200 - 64) // 4


@pytest.mark.parametrize("name", ONLINE)
def test_every_online_algorithm_trains_as_an_independent_learner(name):
    settings = {**SETTINGS, "compile": False, "steps": 72}
    try:
        run = canter.train(small(name), Nim, **settings)
    except canter.UsageError as error:
        assert "needs continuous actions" in str(error)
        run = canter.train(small(name), Mixed, policies={"red": "random"}, **settings)
    assert run.learner.engine.updates > 0


@pytest.mark.slow
def test_a_memory_runs_across_the_other_agents_turns():
    scores = [
        canter.evaluate(canter.train(algorithm, Recall, steps=3000, **SETTINGS).policy, Recall, 64)
        for algorithm in (make("ppo", memory="gru", memory_size=8), make("ppo"))
    ]
    assert scores[0].mean == 1 and scores[1].mean < 0.7


@pytest.mark.slow
def test_self_play_learns_nim_and_an_opponent_can_be_a_function():
    winning = {stones: stones % 3 - 1 for stones in (2, 4, 5, 7, 8)}
    for settings in (
        {"self_play": True, "snapshot_every": 400},
        {"policies": {"player_1": perfect}},
    ):
        policy = canter.train(
            make("dqn", epsilon=0.3), Nim, steps=2400, **SETTINGS, **settings
        ).policy
        seen = [{"stones": stones, "action_mask": np.ones(2)} for stones in winning]
        assert [policy.act(obs, agent="player_0") for obs in seen] == list(winning.values())
