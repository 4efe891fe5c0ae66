"""``check_env``: what would go wrong in training, found in a few seconds."""

import contextlib
import copy
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from canter.core.errors import CanterError
from canter.core.findings import Finding
from canter.core.gym_spaces import bounds
from canter.core.protocols import VectorEnv
from canter.core.seeds import episode_seed, stream
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.envs import values
from canter.envs.episodes.runner import EpisodeRunner
from canter.envs.faults import Fault
from canter.envs.journaled import JournaledEnvs
from canter.envs.layers import layers
from canter.envs.make import make_envs
from canter.envs.masks import random_action
from canter.envs.sharing import keeping_open
from canter.envs.single.single_envs import SingleEnvs
from canter.envs.single.slots import Slot
from canter.envs.sources import EnvSource, as_source
from canter.envs.workers.sizing import suitable_workers

if TYPE_CHECKING:  # it loads PyTorch
    from canter.envs.tensor.vector import TensorEnvs

STEPS = 2_000
SECONDS = 2.0
TYPICAL_ENVS = 8
"""The number of envs for which workers are suggested."""


@dataclass(repr=False)
class EnvReport:
    spec: EnvSpec | None = None
    findings: list[Finding] = field(default_factory=list)
    steps_per_second: float = 0.0
    """In this process, with random actions."""
    workers: int = 0
    """What suits eight envs on this machine."""

    @property
    def ok(self) -> bool:
        """Whether training can go ahead, warnings or not."""
        return all(finding.level != "error" for finding in self.findings)

    def add(self, topic: str, warning: str | None, fine: str) -> None:
        self.findings.append(Finding("warning" if warning else "ok", topic, warning or fine))

    def __repr__(self) -> str:
        return "\n".join(map(str, self.findings))


@keeping_open()
def check_env(
    env: Any,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    entities: Any = (),
) -> EnvReport:
    """Play an env with random actions and report on it. Only an env that is not found raises."""
    source, report = as_source(env, env_kwargs, wrappers, entities=entities), EnvReport()
    source = source.changed(said={"*"})  # that a TorchEnv runs eagerly is for the report to say
    with contextlib.suppress(CanterError):
        _run_checks(source, report)
    if report.spec is not None:
        drawn = " and ".join(sorted(source.lender.drawn))
        fine = f"it draws from {drawn}, which Canter seeds for each env by itself"
        report.add("generators", None, fine if drawn else "no global generator is used")
    return report


@contextlib.contextmanager
def _failing_as(report: EnvReport, topic: str) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        report.findings.append(Finding("error", topic, str(fault)))
        raise fault.error("while it was checked") from fault
    except CanterError as error:
        report.findings.append(Finding("error", topic, str(error)))
        raise


def _run_checks(source: EnvSource, report: EnvReport) -> None:
    with _failing_as(report, "spaces"):
        envs = make_envs(source, workers=0)
    with envs, _failing_as(report, "steps"):
        report.spec = spec = envs.spec
        _check_spaces(spec, report, is_batch=not isinstance(envs, JournaledEnvs))
        if source.loans.is_marked:
            report.add("steps", None, "it is a real system, so it was reset and took no step")
            return
        tape, seen = _play(envs, report)
        state = envs.state_dict()
        if not isinstance(envs, JournaledEnvs):
            _check_batch(envs, report)
    if isinstance(envs, JournaledEnvs) and isinstance(envs.backend, SingleEnvs):
        if source.repeatable:
            report.workers = suitable_workers(1 / report.steps_per_second, TYPICAL_ENVS)
        if spec.game is None:
            with _failing_as(report, "arrays"):
                _check_raw_values(source, spec, tape, report)
    with _failing_as(report, "seeding"), make_envs(source, workers=0) as twin:
        repeats = True
        for action, expected in zip(tape, seen, strict=False):
            repeats = all(map(np.array_equal, _on_host(twin.obs), expected))
            if not repeats:
                break
            twin.step(action)
        warning = (
            "the same seed and actions gave other observations, so runs will not repeat. Call "
            "super().reset(seed=seed), and draw only from self.np_random."
        )
        report.add("seeding", None if repeats else warning, "the same seed gives the same episodes")
    with _failing_as(report, "replay"), make_envs(source, workers=0) as twin:
        reasons = twin.load_state_dict(state)
        warning = (
            f"a resumed run will not be exact: {'; '.join(reasons)}. Make reset(seed) clear all "
            "state, or give the env state_dict() and load_state_dict()."
        )
        report.add("replay", warning if reasons else None, "an episode in progress is restored")
    if source.repeatable:
        with _failing_as(report, "evaluation"), EpisodeRunner(source, 1) as runner:
            starts = runner.starts(len(tape))
            starts.check_for_training()
            report.add("evaluation", None, starts.summary)


def _check_batch(envs: "TensorEnvs", report: EnvReport) -> None:
    from canter.envs.tensor.independence import check_rows

    try:
        check_rows(envs.dynamics)
        report.add("purity", None, "each row follows from its own state, action and draws")
    except Fault as fault:
        report.findings.append(Finding("error", "purity", str(fault)))
    warning = f"it will run eagerly, which is far slower, since {envs.eager_reason}."
    report.add("compiling", envs.eager_reason and warning, "it can be traced, and so compiled")


def _on_host(leaves: Leaves) -> Leaves:
    return tuple(values.as_array(batch).copy() for batch in leaves)


def _check_spaces(spec: EnvSpec, report: EnvReport, is_batch: bool) -> None:
    if game := spec.game:
        report.add("agents", None, "they take turns" if game.turn_based else "they move at once")
        report.add("state", None, str(game.state or "none: central critics see all observations"))
    report.add("spaces", None, str(game or f"observes {spec.obs} and acts in {spec.action}"))
    if not all(np.isfinite([leaf.low, leaf.high]).all() for leaf in spec.action.leaves):
        warning = "the actions are unbounded, which SAC and TD3 refuse. Give the Box finite bounds."
        report.add("actions", warning, "")
    places = {"method": "action_masks()", "info": "info['action_mask']", "obs": "the observation"}
    if is_batch:
        places = {"method": "mask(state)", "obs": places["obs"]}
    specs = spec.agent_specs
    known = {**places, "present": "the flags of the rows that are present"}
    found = dict.fromkeys(known[each.mask] for each in specs if each.mask)
    none = "none"
    if any(each.action.choices for each in specs):
        none += f" in {', '.join(places.values())}"
    report.add("masks", None, f"read from {' and '.join(found)}" if found else none)


def _play(envs: VectorEnv, report: EnvReport) -> tuple[list[Leaves], list[Leaves]]:
    """Returns the actions taken and the first of the observations that they were taken on."""
    spec, rng = envs.spec, stream(0, "check")
    tape: list[Leaves] = []
    seen: list[Leaves] = []
    lengths, seconds = [], 0.0
    outside, largest = None, 0.0
    limits = [(path, *bounds(leaf)) for path, leaf in spec.obs.named_leaves]
    ended = False
    # Stopping on an episode's last step would leave nothing for the replay check to replay.
    while (len(tape) < STEPS and seconds < SECONDS) or (ended and len(tape) % 3):
        obs = _on_host(envs.obs)
        if len(seen) < 200:
            seen.append(obs)
        for (path, low, high), batch in zip(limits, obs, strict=True):
            if outside is None and (beyond := (batch < low) | (batch > high)).any():
                outside = f"{values.field('observation', path)} held {batch[beyond].flat[0]}"
        action = random_action(envs, rng)
        start = time.perf_counter()
        step = envs.step(action)
        seconds += time.perf_counter() - start
        tape.append(_on_host(step.action))
        reward = values.as_array(step.reward)
        paid = envs.spec.game.split(step.next_obs).reward if envs.spec.game else reward
        largest = max(largest, float(np.abs(paid).max()))
        lengths += [episode.length for episode in step.episodes]
        ended = bool(step.episodes)
    steps = len(tape) * spec.n_envs
    report.steps_per_second = steps / seconds
    report.add("steps", None, f"{steps:,} random steps gave no NaN, infinity or wrong shape")
    warning = f"{outside}, outside its space's bounds. Widen them, or clip the observation."
    report.add("bounds", warning if outside else None, "observations stay within their bounds")
    warning = (
        f"none came in {steps:,} random steps, so learning may never begin. Reward progress, start "
        "nearer the goal, or give demonstrations."
    )
    report.add("rewards", None if largest else warning, f"at most {largest:g} in size")
    remedy = (
        "add gymnasium.wrappers.TimeLimit" if isinstance(envs, JournaledEnvs) else "set max_steps"
    )
    warning = (
        f"none ended in {len(tape):,} steps. If none ever does, evaluation stops at its step cap; "
        f"{remedy}."
    )
    fine = f"{len(lengths)} ended, after {np.mean(lengths or [0]):.4g} steps on average"
    report.add("episodes", None if lengths else warning, fine)
    return tape, seen


def _check_mask_names(env: Any, spec: EnvSpec, report: EnvReport) -> None:
    names = sorted({name for layer in layers(env) for name in dir(layer) if name[0] != "_"})
    near = [name for name in names if "action" in name.lower() and "mask" in name.lower()]
    if near and spec.action.choices and not spec.has_own_mask:
        report.add("masks", f"{near[0]} is not read. If it masks, name it action_masks.", "")


def _check_raw_values(
    source: EnvSource, spec: EnvSpec, tape: list[Leaves], report: EnvReport
) -> None:
    """Look at what the env returns before Canter has copied and converted it."""
    env, actions = source.make(original=True), values.ActionGuard(spec.action)
    try:
        _check_mask_names(env, spec, report)
        slot = Slot(env, 0, source)
        observations = [spec.obs.flatten(slot.reset(episode_seed(0, 0, 0))[0])]
        copies = [copy.deepcopy(observations[0])]
        # An env that does not repeat itself may refuse the taped actions. Seeding is checked later.
        with contextlib.suppress(Exception):
            for action in tape[:10]:
                obs, _, ended, truncated, _ = slot.streams.run(env.step, actions.rows(action)[0])
                if not (ended and (obs is None or any(map(values.is_void, spec.obs.flatten(obs))))):
                    observations.append(spec.obs.flatten(obs))
                    copies.append(copy.deepcopy(observations[-1]))
                if ended or truncated:
                    break
    finally:
        source.release(env)
    mistyped, reused = None, None
    for position, (path, leaf) in enumerate(spec.obs.named_leaves):
        name, found = values.field("observation", path), [obs[position] for obs in observations]
        for value in found if leaf.kind == "box" else ():
            if not isinstance(value, np.ndarray | np.generic):
                mistyped = f"{name} is a {type(value).__name__}, not a {leaf.dtype} array"
            elif (value.dtype, value.shape) != (leaf.dtype, leaf.shape):
                mistyped = f"{name} is {value.dtype} {value.shape}, but its space is {leaf}"
        if not all(
            np.array_equal(x, kept[position]) for x, kept in zip(found, copies, strict=True)
        ):
            reused = f"{name} is the same array at every step"
    warning = f"{mistyped}. Canter converts it, and so may round it. Make the two agree."
    report.add("dtypes", warning if mistyped else None, "observations match their space")
    warning = f"{reused}. Canter copies it, but wrappers that keep it will break: return a copy."
    report.add("arrays", warning if reused else None, "no step changes an earlier observation")
