"""Rules that read one learner's metrics. They go by which metrics and options it has."""

import math
from itertools import pairwise
from statistics import median
from typing import Any

from canter.core.findings import Finding
from canter.diagnosis.evidence import Evidence
from canter.diagnosis.outcome import LATE, MIN_STEPS, MIN_UPDATES, Outcome
from canter.diagnosis.remedies import again, by_hand

USUAL_RATE = 1e-3
LOW_RATE = 5e-5
HIGH_RATE = 0.01
HIGH_KL = 0.1
FROZEN_KL = 1e-5
TEACHER_ERROR = 0.3
_STEP_BOUNDS = {
    "clip": (0.02, 0.2),
    "max_grad_norm": (1e-3, 0.5),
    "target_kl": (1e-4, 0.01),
    "desired_kl": (1e-4, 0.01),
}
"""What else limits a policy's step: the least that lets it learn, and the usual."""


def _typical(run: Evidence, name: str, start: float = 0, end: float = 1) -> float:
    """The median, or NaN, with which every comparison is false."""
    return median(run.values(name, start, end) or [math.nan])


def _rate(run: Evidence) -> float:
    return run.option("lr") or max(run.values("schedule/lr"), default=0)


def _own(run: Evidence, **changes: Any) -> dict[str, Any]:
    """Those that the algorithm has, and that would change anything."""
    return {k: x for k, x in changes.items() if run.options.get(k, x) != x}


def _lower_rate(run: Evidence) -> float:
    return min(_rate(run) / 3, USUAL_RATE) or USUAL_RATE


def _in_raw_units(run: Evidence) -> dict[str, Any]:
    return _own(run, normalize_obs=True)


def failure(run: Evidence, outcome: Outcome) -> Finding | None:
    error = str(run.record.get("error", ""))
    if run.record.get("status") != "failed":
        return None
    if not run.record.get("diverged", " became " in error):
        evidence = f"the run failed: {error!r:.400}."
        return by_hand(run, "failed", evidence, "mend that, and resume the run.", "error")
    changes = _own(run, normalize_obs=True, normalize_reward=True)
    evidence = f"the run failed: {error.partition('. ')[0]!r:.200}."
    if run.has_own_code and not changes and _rate(run) <= 3 * USUAL_RATE:
        evidence += " Its rate and scaling are the usual ones, so look at your own loss or network."
        advice = (
            "torch.autograd.set_detect_anomaly(True) with compile=False, which names the "
            "operation. A root, a logarithm or a norm has no finite slope at 0."
        )
        return by_hand(run, "diverged", evidence, advice, "error")
    return again(run, "diverged", evidence, "error", lr=_lower_rate(run), **changes)


def rate_too_high(run: Evidence, outcome: Outcome) -> Finding | None:
    rate, kl = _rate(run), max(_typical(run, "policy/kl", 0, 0.5), _typical(run, "policy/kl"))
    entropy = _typical(run, "policy/entropy", 0.1, 0.3)
    if kl > HIGH_KL and rate > USUAL_RATE and not run.kl_option and run.share_done >= 0.1:
        seen = f"policy/kl is about {kl:.2g}, where 0.01 is usual, so each round undoes the last"
    elif rate >= HIGH_RATE and outcome.is_poor and run.options.get("optimizer") != "sgd":
        seen = f"the return is poor. Few networks bear more than {HIGH_RATE / 3:.1g}"
    elif rate >= 3 * HIGH_RATE and entropy < 0.1 * (
        most := run.facts.get("most_entropy") or math.nan
    ):
        seen = f"policy/entropy fell to {entropy:.2g}, of a possible {most:.2g}, almost at once"
    else:
        return None
    return again(run, "high lr", f"lr is {rate:.3g}, and {seen}.", lr=_lower_rate(run))


def rate_too_low(run: Evidence, outcome: Outcome) -> Finding | None:
    """Adam and RMSprop move a weight by about the rate, at most, in each update."""
    rates, updates = dict(run.points("schedule/lr")), [(0, 0.0), *run.points("train/updates")]
    reach = sum(rates.get(step, 0) * (now - then) for (_, then), (step, now) in pairwise(updates))
    rate, kl = _rate(run), _typical(run, "policy/kl")
    if run.share_done < 0.5 or run.updates < MIN_UPDATES or run.step < MIN_STEPS:
        return None
    if run.setting("init") or not rates:  # fine-tuning is meant to move little
        return None
    is_stuck = reach / run.share_done < 0.1
    if rate > LOW_RATE or not (outcome.is_poor or (is_stuck and not run.kl_option)):
        return None
    evidence = f"lr is {rate:.3g}, so {run.updates:,.0f} updates can have moved a weight by "
    evidence += f"{reach:.2g} at most"
    evidence += f", and policy/kl is about {kl:.2g}, where 0.01 is usual." if kl < 1e-3 else "."
    return again(run, "low lr", evidence, lr=USUAL_RATE)


def policy_frozen(run: Evidence, outcome: Outcome) -> Finding | None:
    """At a usual rate, and with all the entropy that it began with."""
    kl, entropies = _typical(run, "policy/kl", 0, 0.5), run.values("policy/entropy") or [0]
    if not (outcome.is_poor and kl < FROZEN_KL and _rate(run) > LOW_RATE) or run.setting("init"):
        return None
    if abs(entropies[-1] - entropies[0]) > 0.05 * abs(entropies[0]):
        return None
    evidence = f"policy/kl is about {kl:.2g}, where 0.01 is usual, so the policy hardly moves"
    for name, (least, usual) in _STEP_BOUNDS.items():
        if 0 < (bound := run.option(name) or 0) < least:
            changes: dict[str, Any] = {name: usual}
            return again(run, "frozen", f"{evidence}: {name} is {bound:g}.", **changes)
    if not run.has_own_code:
        return None
    advice = "the built-in algorithm and networks. If they learn, look for a detach() or no_grad()."
    return by_hand(run, "frozen", f"{evidence}. No gradient may reach it from your loss.", advice)


def unlike_teacher(run: Evidence, outcome: Outcome) -> Finding | None:
    """Where imitation is all that it learns from."""
    loss, spread = (_typical(run, x, LATE) for x in ("loss/actor", "policy/teacher_spread"))
    if "gamma" in run.options or run.options.get("flow") or outcome.is_early:
        return None
    if not loss > TEACHER_ERROR * spread > 0:
        return None
    evidence = (
        f"loss/actor is about {loss:.2g}, where ignoring the observation gives {spread:.2g} "
        "(policy/teacher_spread). The student may not see what its teacher acts on."
    )
    hidden = run.options.get("actor_keys", "none") != "none"
    if hidden and run.options.get("memory", "none") == "none":
        return again(run, "teacher", evidence, memory="gru")
    if hidden:
        evidence += " With the whole observation, you can tell whether that is so."
        return again(run, "teacher", evidence, actor_keys="none")
    return again(run, "teacher", evidence, steps=4 * run.step)


def critic_diverges(run: Evidence, outcome: Outcome) -> Finding | None:
    values = run.values("critic/value")
    if len(values) < 8:
        return None
    late = max(values[-(len(values) // 4) :], key=abs)
    early, bound = max(map(abs, values[: len(values) // 2])), _largest_value(run)
    # A soft critic's values hold an entropy bonus, which at most doubles in the second half.
    is_growing = abs(late) > (2.2 if "initial_entropy_coef" in run.options else 1.25) * early
    times = 100 if not is_growing else 3 if outcome.is_poor else 10
    if bound and abs(late) > times * bound:
        seen = f"though the returns so far allow about {bound:.3g} in size"
    elif not bound and abs(late) > 1000 * early > 0 and abs(late) > 1000:
        seen = f"from at most {early:.3g} in the first half of the run"
    else:
        return None
    changes: dict[str, Any] = {}
    if (every := run.option("target_every")) and every < 100:
        changes["target_every"] = 250
    if (run.option("tau") or 0) > 0.1:
        changes["tau"] = 0.005
    if (run.option("gamma") or 0) > 0.999:
        changes["gamma"] = 0.99
    if not changes and run.options.get("network") == "mlp":
        changes["network"] = "layer_norm"
    evidence = f"critic/value has reached {late:.3g}, {seen}. The critic feeds on its own errors."
    return again(run, "critic", evidence, **changes or {"lr": _lower_rate(run)})


def _largest_value(run: Evidence) -> float:
    """Of an episode's return, or of its mean reward for ever, since a time limit ends no value.

    It is 0 where the returns do not tell: offline, a critic values episodes that were never played.
    """
    lengths, gamma = run.values("train/length"), run.option("gamma")
    is_the_envs = not (run.setting("rewards") or run.setting("limits") or run.setting("data"))
    if run.is_game or not (lengths and gamma and is_the_envs):
        return 0.0
    horizon = 1 / (1 - gamma) if gamma < 0.9999 else 1
    episodes = [(total, lengths[0]) for _, _, total in run.opening]
    for part in ("train", "eval"):
        episodes += zip(run.values(f"{part}/return"), run.values(f"{part}/length"), strict=False)
    weight = max(run.setting("env_reward") or 1, 1)
    return weight * max((abs(x) * max(1, horizon / max(n, 1)) for x, n in episodes), default=0)


def critic_explains_nothing(run: Evidence, outcome: Outcome) -> Finding | None:
    """That is harmless where the future does not depend on the state, as once a task is solved."""
    explained = sorted(run.values("critic/explained_variance"))
    if len(explained) < 4 or median(explained) > 0.15 or explained[-2] > 0.35:
        return None
    changes: dict[str, Any] = {}
    if (rate := run.option("critic_lr")) is not None and rate < _rate(run) / 10:
        changes["critic_lr"] = _rate(run)
    if (weight := run.option("value_coef")) is not None and weight < 1e-3:
        changes["value_coef"] = 0.5
    if not changes and outcome.is_poor and _rate(run) > LOW_RATE:  # or else nothing learns
        changes = _own(run, normalize_obs=True, normalize_reward=True)
        if outcome.has_learned and not changes and run.setting("frame_stack") == 1:
            changes = {"frame_stack": 4}  # it may not see what the return depends on
    if not changes:
        return None
    evidence = (
        f"critic/explained_variance is about {median(explained):.2f}, where 1 is perfect and 0 no "
        "better than a constant, so the advantages are mostly noise."
    )
    return again(run, "critic", evidence, **changes)


def too_little_noise(run: Evidence, outcome: Outcome) -> Finding | None:
    """From the start. It makes every update a large one, so it comes before the rate."""
    log_std = run.option("log_std") or 0
    if not (outcome.is_modest and run.facts.get("continuous_actions") and log_std < -2.5):
        return None
    evidence = (
        f"policy/entropy began at {_typical(run, 'policy/entropy', 0, 0.1):.2g}, since log_std "
        f"gives each action a deviation of only {math.exp(log_std):.1g}. It hardly explores, and "
        "the return has gained little."
    )
    return again(run, "entropy", evidence, log_std=-0.5)


def entropy_collapse(run: Evidence, outcome: Outcome) -> Finding | None:
    scalars, choices = run.facts.get("continuous_actions"), run.facts.get("most_entropy")
    entropy = max(_typical(run, "policy/entropy", *part) for part in ((0.2, 0.5), (0.5, 1)))
    most = max(run.values("policy/entropy"), default=0) if choices is None else choices
    if not outcome.is_poor or (run.option("log_std") or 0) < -2.5:
        return None
    if scalars and not choices and entropy / scalars < -2:
        seen = f"that of a deviation of {math.exp(entropy / scalars - 1.419):.1g} in each action"
        changes = _own(run, target_entropy="none")
    elif scalars == 0 and entropy < 0.15 * most:
        seen = f"of a possible {most:.2g}"
        changes = _own(run, target_entropy_share=0.5)
    else:
        return None
    if (weight := run.option("entropy_coef")) is not None:
        is_learnable = "initial_entropy_coef" in run.options
        changes["entropy_coef"] = "auto" if is_learnable else max(3.0 * weight, 0.05)
    if _rate(run) > 3 * USUAL_RATE or not changes:
        changes["lr"] = _lower_rate(run)
    evidence = (
        f"policy/entropy has been about {entropy:.2g}, {seen}, since early in the run, and the "
        "return is poor. The policy settled before it had explored."
    )
    return again(run, "entropy", evidence, **changes)


def entropy_dominates(run: Evidence, outcome: Outcome) -> Finding | None:
    weight, entropies = run.option("entropy_coef") or 0, run.values("policy/entropy")
    late = _typical(run, "policy/entropy", LATE)
    if not (outcome.is_modest and weight >= 0.2 and entropies):
        return None
    if not late >= entropies[0] - 0.1 * abs(entropies[0]):
        return None
    evidence = (
        f"policy/entropy began at {entropies[0]:.2g} and is {late:.2g}, and the return has "
        f"gained little. With entropy_coef at {weight:g}, the bonus outweighs the reward."
    )
    lower = "auto" if "initial_entropy_coef" in run.options else 0.01
    return again(run, "entropy", evidence, entropy_coef=lower)


def saturation(run: Evidence, outcome: Outcome) -> Finding | None:
    share = _typical(run, "policy/saturation", 0.5)
    if not (outcome.is_poor and share > 0.9):
        return None
    evidence = (
        f"{share:.0%} of the greedy actions lie at a bound (policy/saturation), where no gradient "
        "brings them back, and the return is poor."
    )
    return again(run, "saturation", evidence, **_in_raw_units(run) or {"lr": _lower_rate(run)})


def dead_units(run: Evidence, outcome: Outcome) -> Finding | None:
    share = _typical(run, "policy/dead_units", 0.5)
    if not (share >= 0.99 or (outcome.is_poor and share > 0.8)):
        return None
    evidence = (
        f"in one layer of the policy's network, {share:.0%} of the units give the same output for "
        "every observation (policy/dead_units)."
    )
    changes = _in_raw_units(run) or _own(run, activation="elu", network="layer_norm")
    return again(run, "dead units", evidence, **changes or {"lr": _lower_rate(run)})
