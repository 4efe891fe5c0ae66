"""Continuous and discrete parts together, off-policy."""

import itertools
import math

import numpy as np
import pytest
import torch
from gymnasium import spaces
from naive import B, batch_of, shaken
from probes import QUIET, Bandit, Dial, Elsewhere, learn, small
from torch_envs import Everything

import canter
from canter.core.gym_spaces import to_space
from canter.core.specs import EnvSpec
from canter.testing import checks

SPEC = EnvSpec(to_space(spaces.Box(-9, 9, (3,))), to_space(Dial.action_space), mask="method")
SLOW = pytest.mark.slow


@pytest.mark.parametrize(
    "name", ["sac", *(pytest.param(x, marks=SLOW) for x in ("xqc", "tqc", "crossq", "redq"))]
)
def test_it_finds_both_parts_and_their_value_among_the_legal_actions(name):
    options = {"lr": canter.Linear(2e-2, 0), "target_entropy_share": 0.05, "hidden": (64,)}
    options |= {"dropped_quantiles": 0} if name == "tqc" else {}
    run = learn(name, Dial, 600, **options)
    for obs, mask, (place, picks) in zip(([-1.0], [1.0]), Dial.MASKS, Dial.BEST, strict=True):
        action = run.policy.act(obs, mask=mask)
        assert action["pick"].tolist() == picks and abs(action["dial"][0] - place) < 0.3
    assert run.learner.value([-1.0], mask=Dial.MASKS[0]) == pytest.approx(2 + 0.9 * 2, abs=0.4)
    canter.evaluate(run.policy, Dial, 50, deterministic=False)  # the env refuses what is masked


def test_the_actors_gradient_is_on_average_that_of_the_exact_expectation():
    learner = shaken(small("sac", initial_entropy_coef=0.3, normalize_obs=False), SPEC)
    policy, alpha, copies = learner.policy, learner.entropy_coef, 20_000
    obs, normal, mask = torch.randn(1, 3), torch.randn(1, 1), torch.tensor(Dial.MASKS[1:])
    output = policy.network((obs,))[0]
    gaussian = torch.distributions.Normal(output[0], output[1].exp())
    before = gaussian.loc + gaussian.scale * normal[0]
    first, second = output[3:5].softmax(0), output[6:].softmax(0)
    exact = alpha() * (gaussian.log_prob(before) + 2 * before.cosh().log()).sum()
    for i, j in itertools.product(range(2), range(2)):
        seen = torch.cat([obs[0], before.tanh(), torch.eye(4)[i + 1], torch.eye(2)[j]])
        q, p = torch.minimum(*(x.body(seen)[0] for x in learner.critics)), first[i] * second[j]
        exact = exact + p * (alpha.of_choices() * p.log() - q)
    noise = torch.tensor(policy.rule.draw(np.random.default_rng(0), copies))
    noise[:, 0] = normal[0]
    noise = policy.rule.obeying(noise, mask.expand(copies, -1))
    drawn = learner.actor_loss((obs.expand(copies, -1),), noise)
    assert drawn["policy/most_choice_entropy"].item() == pytest.approx(math.log(4))
    assert drawn["loss/actor"].item() == pytest.approx(exact.item(), abs=0.02)
    found, wanted = map(learner.actor_optimizer.gradient, (drawn["loss/actor"], exact))
    assert (found - wanted).norm() < 0.02 * wanted.norm()


def test_a_target_takes_no_masked_choice_however_much_the_actor_wants_it():
    learner = shaken(small("sac", normalize_obs=False), SPEC)
    taken = []
    learner.target_critics.register_forward_pre_hook(lambda _, given: taken.append(given[1]))
    learner.policy.network.body[-1].bias.data[2] = 1e4
    batch = batch_of(torch.zeros(B, 3), torch.tensor(Dial.MASKS[1]).expand(B, -1))
    learner.step(batch, learner.policy.rule.draw(np.random.default_rng(0), 2, B))
    assert set(taken[0][:, 1].tolist()) <= {1, 2}


def test_each_weight_holds_its_own_parts_entropy():
    options = {"target_entropy": -1.5, "target_entropy_share": 0.5, "lr": canter.Linear(2e-2, 0)}
    last = {k: x[-1][1] for k, x in learn("sac", Dial, 1000, **options).metrics.items()}
    assert last["policy/entropy"] == pytest.approx(-1.5, abs=0.25)
    assert last["policy/choice_entropy"] == pytest.approx(0.25 * math.log(6 * 4), abs=0.1)


@pytest.mark.parametrize(
    "check",
    [
        checks.traces_to_the_bits_of_eager,
        pytest.param(checks.resumes_exactly, marks=SLOW),
        pytest.param(checks.compiles_and_resumes_in_a_new_process, marks=SLOW),
    ],
)
@pytest.mark.parametrize("name", ["sac", pytest.param("xqc", marks=SLOW)])
def test_the_contract_holds(name, check, libraries):
    checks.Check(check, Elsewhere(name, {"env": "probes:Dial"}))()
    assert not any(libraries)


class Bounded(Everything):
    action_space = spaces.Dict({**Everything.action_space, "free": spaces.Box(-3, 3, (1,), float)})


@SLOW
def test_an_env_in_pytorch_gets_only_legal_actions():
    """An illegal gear would end its episode before the fifth step."""
    run = canter.train(small("sac"), Bounded, steps=200, n_envs=2, log_every=20, **QUIET)
    assert run.learner.engine.updates and {x for _, x in run.metrics["train/length"]} == {5}


def test_a_clone_carries_over_to_the_first_step():
    def rule(obs):
        place, picks = Dial.BEST[int(obs[0] > 0)]
        return {"dial": np.float32([place]), "pick": np.array(picks)}

    data = canter.record(rule, Dial, steps=40)
    clone = canter.train(small("bc"), Dial, data=data, steps=100, **QUIET)
    run = canter.train(small("sac"), Dial, steps=2, init=clone, **QUIET)
    for obs, mask in zip(([-1.0], [1.0]), Dial.MASKS, strict=True):
        found, wanted = (x.policy.act(obs, mask=mask) for x in (run, clone))
        assert found["pick"].tolist() == wanted["pick"].tolist() == rule(obs)["pick"].tolist()
        assert found["dial"] == pytest.approx(wanted["dial"])


@pytest.mark.parametrize(
    ("name", "parts", "reason"),
    [
        ("td3", [spaces.Box(0, 1), spaces.Discrete(2)], "continuous actions.*Use SAC or PPO"),
        ("sac", [spaces.Box(0, np.inf), spaces.Discrete(2)], "finite bounds, or use PPO"),
        ("sac", [spaces.Box(0, 1), spaces.Discrete(1001)], "at most 1,000 values.*Use PPO"),
    ],
)
def test_what_does_not_fit_is_refused(name, parts, reason):
    with pytest.raises(canter.UsageError, match=reason):
        canter.train(name, lambda: Bandit(spaces.Tuple(parts), lambda *_: 0))
