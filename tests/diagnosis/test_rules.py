"""Each rule on a made-up record, beside the nearest record on which it must stay silent."""

import math
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from canter.diagnosis.evidence import in_memory
from canter.diagnosis.findings import findings_in

STEPS = 100_000


def learning(t):
    return 20 + 180 * min(3 * t, 1)


def evidence(returns=learning, scores=None, options=(), task=(), settings=(), record=(), **curves):
    """Curves are functions of the share of the run, and ``__`` in a name stands for ``/``."""
    curves = {
        "train__return": returns,
        "train__length": 100,
        "train__updates": lambda t: t * STEPS / 10,
        "schedule__lr": dict(options).get("lr", 3e-4),
        "eval__return": scores or returns,
        "eval__return_std": 3,
        **curves,
    }
    rng, metrics = random.Random(0), {}
    done = dict(record).get("step", STEPS)
    for name, curve in curves.items():
        steps = range(0, done + 1, 10_000) if "eval" in name else range(1000, done + 1, 1000)
        noise = name == "train__return" and callable(curve)
        metrics[name.replace("__", "/")] = [
            (x, (curve(x / STEPS) if callable(curve) else curve) + noise * rng.gauss(0, 1))
            for x in steps
        ]
    first = returns(0) if callable(returns) else returns
    opening = [(100 * k, 0, first + callable(returns) * (-3, 3)[k % 2]) for k in range(1, 11)]
    algorithm = {"lr": 3e-4, "gamma": 0.99, "learning_starts": 1000, **dict(options)}
    config = {"steps": STEPS, "eval_deterministic": True, "algorithm": algorithm, **dict(settings)}
    whole = {"status": "finished", "step": done, "config": config, "task": dict(task)}
    return in_memory(whole | dict(record), metrics, opening, None)


def topics(**given):
    return [finding.topic for finding in findings_in(evidence(**given))]


def flat(t):
    return 20


CHOICE = {"continuous_actions": 0, "most_entropy": math.log(2)}
SYMPTOMS = [  # harmless where the task is learned
    ("saturation", {"policy__saturation": 0.97}),
    ("dead units", {"policy__dead_units": 0.9}),
    ("entropy", {"policy__entropy": 0.01, "task": CHOICE}),
    ("entropy", {"policy__entropy": -9, "task": {"continuous_actions": 3}}),
    ("entropy", {"policy__entropy": 0.69, "options": {"entropy_coef": 2}}),
    ("critic", {"critic__explained_variance": 0.0, "options": {"normalize_reward": False}}),
    ("high lr", {"options": {"lr": 0.02}}),
    ("low lr", {"options": {"lr": 2e-5}}),
]


@pytest.mark.parametrize(("topic", "symptom"), SYMPTOMS)
def test_a_symptom_counts_only_where_the_return_is_poor(topic, symptom):
    assert topics(returns=flat, **symptom) == [topic, "random"]
    assert topics(**symptom) == []


@pytest.mark.parametrize(
    ("found", "given"),
    [
        ([], {}),
        (["random"], {"returns": flat}),
        (["no reward"], {"returns": 0, "policy__dead_units": 1}),
        (["no reward"], {"returns": -100}),
        ([], {"returns": 0, "scores": learning}),
        ([], {"returns": 100}),
        ([], {"returns": flat, "scores": 140, "eval__return_std": 150}),
        (["greedy"], {"scores": flat}),
        ([], {"scores": flat, "settings": {"eval_env": "Other-v0"}, "eval__return": learning}),
        ([], {"scores": flat, "settings": {"eval_deterministic": False}}),
        (["improving"], {"returns": lambda t: 20 + 180 * t}),
        ([], {"returns": lambda t: 20 + 180 * t, "task": {"reward_threshold": 195}}),
        ([], {"returns": lambda t: 20 + 180 * t, "scores": lambda t: 20 + 180 * (t > 0.3)}),
        (["collapse"], {"returns": lambda t: learning(t) if t < 0.7 else 50}),
        (["high lr"], {"policy__kl": 0.5, "options": {"lr": 0.005}}),
        ([], {"policy__kl": 0.5, "options": {"lr": 0.005, "desired_kl": 0.5}}),
        (["low lr"], {"options": {"lr": 1e-6}}),
        ([], {"options": {"lr": 1e-6}, "settings": {"init": "/a"}}),
        (["critic"], {"critic__value": lambda t: 1e4 * t}),
        ([], {"critic__value": lambda t: 200 * t}),
        (["critic"], {"critic__explained_variance": 0, "options": {"value_coef": 0}}),
    ],
)
def test_the_findings(found, given):
    assert topics(**given) == found


@pytest.mark.parametrize(
    "unknown",
    [
        {"record": {"game": {}}},
        {"record": {"status": "running", "step": 20_000}},
        {"settings": {"init": "/a"}},
        {"settings": {"limits": {"cost": 1}}},
        {"settings": {"env_reward": 0.0}},
    ],
)
def test_a_flat_return_is_not_judged_where_it_need_not_rise(unknown):
    assert topics(returns=flat, policy__saturation=1, **unknown) == []


def test_each_learner_of_a_game_is_named():
    curves = {"train__updates__a": 500, "train__updates__b": 500, "policy__dead_units__b": 1}
    (finding,) = findings_in(evidence(**curves))
    assert finding.message.startswith("for 'b', in one layer")


def test_a_finding_has_its_evidence_and_what_to_try():
    (finding,) = findings_in(evidence(policy__kl=0.5, options={"lr": 0.03}))
    assert (finding.level, finding.command) == ("warning", None)
    assert "lr is 0.03, and policy/kl is about 0.5" in finding.message
    assert finding.message.endswith("Try: train again with lr=0.001.")


NAMES = ["train__return", "eval__return", "eval__return_std", "policy__entropy", "critic__value"]
NAMES += ["train__length", "policy__kl", "schedule__lr", "train__updates"]


@settings(max_examples=60)
@given(st.dictionaries(st.sampled_from(NAMES), st.floats()), st.sampled_from([0, 1000, STEPS]))
def test_no_number_breaks_a_rule(curves, step):
    for finding in findings_in(evidence(flat, task=CHOICE, record={"step": step}, **curves)):
        assert " Try: " in finding.message


def test_a_policy_that_does_not_move_is_not_blamed_on_the_env():
    still = {"returns": flat, "policy__kl": 1e-7, "policy__entropy": 1.4}
    cause, effect = findings_in(evidence(**still, options={"clip": 2e-4}))
    assert (cause.topic, effect.topic) == ("frozen", "random")
    assert cause.message.endswith("clip=0.2.") and effect.message.endswith("clip=0.2.")
    assert "detach()" in findings_in(evidence(**still, options={"name": "a:B"}))[0].message
    assert topics(**still | {"policy__kl": 0.005}, options={"name": "a:B"}) == ["random"]
    assert topics(**still | {"returns": learning}, options={"clip": 2e-4}) == []


def test_a_nan_at_a_usual_rate_points_to_the_users_own_loss():
    failed = {"record": {"status": "failed", "error": "loss/actor became nan. Lower it."}}
    for name, lr, advice in ("a:B", 3e-4, "anomaly"), ("a:B", 1, "lr="), ("ppo", 3e-4, "lr="):
        assert (
            advice in findings_in(evidence(**failed, options={"name": name, "lr": lr}))[0].message
        )


def test_a_limit_counts_as_broken_only_while_the_cost_stays_well_over_it():
    limited = {"settings": {"limits": {"cost": 10}}}
    assert topics(eval__cost=30, **limited) == ["limit"]
    assert topics(train__cost=30, task={"reward_threshold": 100}, **limited) == ["limit"]
    assert topics(eval__cost=10.5, **limited) == ["limit"]
    assert topics(eval__cost=lambda t: 9 if t == 0.3 else 10.5, **limited) == []
    assert topics(eval__cost=lambda t: 9 if t == 0.9 else 30, **limited) == []


def test_a_run_that_crashed_is_not_called_healthy():
    (finding,) = findings_in(evidence(record={"status": "failed", "error": "step() raised X"}))
    assert (finding.level, finding.topic) == ("error", "failed") and "raised X" in finding.message
