"""The published contract, on every algorithm. A new one is tested by being in the registry."""

import numpy as np
import pytest
import torch

import canter
from canter import parts
from canter.config.registry import ALGORITHMS
from canter.testing import contract

SUBJECTS = {
    **{name: (name, {}) for name in ALGORITHMS},
    # The probes' values reach 13 in scaled units.
    "rainbow": ("rainbow", {"min_value": -5, "max_value": 20}),
    # Whatever is dropped is missing from the value, and the probes ask for all of it.
    "tqc": ("tqc", {"dropped_quantiles": 0}),
    # Sixteen inputs, under weights of length 1, cannot give a sharp distribution over 101 atoms.
    "xqc": ("xqc", {"hidden": (64,)}),
    "sac-categorical": ("sac", {"atoms": 51, "max_value": 20}),
    "td3-categorical": ("td3", {"atoms": 51, "max_value": 20, "hidden": (64, 64)}),
    "dqn-munchausen": ("dqn", {"munchausen": 0.9}),
    "ppo-gru": ("ppo", {"memory": "gru"}),
    "dqn-lstm-prioritized": ("dqn", {"memory": "lstm", "prioritized": True}),
    "sac-mingru": ("sac", {"memory": "mingru", "memory_inputs": "action,reward", "hidden": (32,)}),
    "a2c-transformer": ("a2c", {"memory": "transformer"}),
    "trpo-own-cell": ("trpo", {"memory": torch.nn.GRUCell}),
    "iql-gru": ("iql", {"memory": "gru", "memory_inputs": ("reward",), "prioritized": True}),
    "sac-simba-prioritized-pink": (
        "sac",
        {"network": "simba", "prioritized": True, "noise_process": "pink"},
    ),
}
CHECKS = {
    f"{label}-{check}": check
    for label, (name, options) in SUBJECTS.items()
    for check in contract(name, **options)
}


def marks(name):
    """The quick tests take one algorithm of each family."""
    label, _, check = name.rpartition("-")
    is_quick = label in (["dqn"] if check == "remembers_a_cue" else ["ppo", "dqn", "sac", "iql"])
    is_quick = is_quick and not CHECKS[name].slow
    return [] if is_quick else [pytest.mark.slow]


@pytest.mark.parametrize("name", [pytest.param(name, marks=marks(name)) for name in CHECKS])
def test_contract(name, libraries):
    CHECKS[name]()
    assert bool(libraries) == CHECKS[name].slow
    # Only dropout's draws, which must be those of an eager run, are left to PyTorch.
    assert {x for left in libraries for x in left} <= {"aten.bernoulli_.float"}


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("name", CHECKS)
def test_contract_on_a_gpu(name):
    CHECKS[name](device="cuda")


def faulty(update=None, change=None):
    """DQN with something extra in its update, or with its batches changed."""

    def losses(learner, batch):
        _, q, error = parts.td_errors(learner, change(batch) if change else batch, True)
        return {"loss/critic": error.square().mean() + (update(learner, q) if update else 0)}

    def learner(options, spec, engine):
        return parts.QLearner(options, parts.make_q_policy(options, spec, engine), engine, losses)

    @parts.options
    class Faulty(parts.QOptions):
        def build(self, spec, seed=0, **setup):
            return parts.Engine(seed, **setup).build(learner, self, spec)

    return Faulty


def unsaved_average(learner, q):
    average = vars(learner).setdefault("unsaved", [torch.zeros(())])[0]
    return (q.mean() - average.lerp_(q.detach().mean(), 0.01)).square()


@pytest.mark.parametrize(
    ("check", "fault", "reason"),
    [
        ("traces", {"update": lambda _, q: 0 * q.mean().item()}, "could not be traced"),
        ("follows", {"update": lambda _, q: np.random.random() * q.mean()}, "global generator"),
        ("resumes", {"update": unsaved_average}, "differ"),
        ("learns_the_same", {"change": lambda b: b.replace(reward=b.reward + 1e-5)}, "constant"),
        (
            "learns_the_same",
            {"change": lambda b: b.replace(reward=b.reward.clamp(-1e4, 1e4))},
            "constant",
        ),
        ("bootstraps", {"change": lambda b: b.replace(next_obs=b.obs)}, "worth 9"),
        (
            "learns_the_best",
            {"change": lambda b: b.replace(discount=b.discount + 0.9)},
            "pays 1|best",
        ),
        ("obeys", {"change": lambda b: b.replace(next_mask=~b.next_mask)}, "worth 1.9|best"),
    ],
)
def test_a_fault_fails_its_check(check, fault, reason):
    (found,) = (each for each in contract(faulty(**fault)) if repr(each).startswith(check))
    with pytest.raises(AssertionError, match=reason):
        found()


def test_the_contract_takes_a_class_and_real_options():
    with pytest.raises(canter.UsageError, match=r"contract\(SAC, option"):
        contract(canter.SAC())
    with pytest.raises(canter.UsageError, match="Did you mean 'n_critics'"):
        contract("sac", n_critic=3)
