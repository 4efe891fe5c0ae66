"""``init=``: start a learner from an earlier run or policy, of its own algorithm or another."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from canter.config.config import Config
from canter.config.presets import tuned
from canter.config.registry import algorithm_name
from canter.config.rewards import skills_in
from canter.config.writing import algorithm_table
from canter.core.errors import UsageError, notice
from canter.core.memories import KINDS
from canter.core.options import declared, idle_options
from canter.core.protocols import SIGNALS
from canter.core.spaces import Space
from canter.core.specs import EnvSpec
from canter.multiagent.policy import MultiAgentPolicy
from canter.nets.architecture import Architecture
from canter.nets.layers import dueling
from canter.nets.networks import Network
from canter.policies.files import load_matching, read_policy
from canter.policies.policy import Policy
from canter.policies.protocols import Learner
from canter.run.changes import GENTLE_START
from canter.run.loading import load_trusting, policy_file
from canter.tracking import Checkpoints, RunFolder
from canter.training.results import Run

_FIRST_LOG_STD = -1.0
_SHARE = "share_encoder"
WARM_UP_ROUNDS, WARM_UP_UPDATES = 5, 4000
LEAST_LOG_STD = -1.5
"""A clone of a deterministic teacher has next to no deviation, and so would not explore."""
_OF_CRITICS = ("critic_hidden", "critic_keys", "critic_network", "n_critics", "atoms", "baseline")


def fitted_to_init(config: Config) -> Config:
    if config.init is None:
        return config
    init = config.init
    if isinstance(init, str | os.PathLike) and "roles" in read_policy(policy_file(init)):
        init = load_trusting(init)
    if is_game := isinstance(policy := getattr(init, "policy", init), MultiAgentPolicy):
        init = next(role.player for role in policy.roles if role.learned)
    start = WarmStart(init)
    if (skills := start.spec.skills) != skills_in(config.rewards):
        raise UsageError(
            f"init takes {f'one of {skills} skills' if skills else 'no skill'}, and this run "
            "differs. Give DIAYN as init had it, or pass a function that plays init as teacher=."
        )
    if config.action_repeat is None and start.action_repeat > 1:
        notice(f"taken from init: action_repeat={start.action_repeat}.")
        config = config.replace(action_repeat=start.action_repeat)
    if not config.entities and (entities := start.spec.entities):
        notice(f"taken from init: entities {', '.join(repr(x.key or 'obs') for x in entities)}.")
        config = config.replace(entities=entities)
    if is_game and start.spec.told_agents and not config.agent_id:
        notice("taken from init: agent_id=True.")
        config = config.replace(agent_id=True)
    if config.critic_warm_up is None and not is_game and not start.has_critics_of(config.algorithm):
        config = config.replace(critic_warm_up=usual_warm_up(config))
    return config.replace(algorithm=start.adapt(config))


def usual_warm_up(config: Config) -> int | None:
    options, needs = config.algorithm, config.algorithm.needs
    if needs.offline or not needs.transitions or needs.view != "own":
        return None
    if needs.takes_data:
        usual = options.learning_starts + WARM_UP_UPDATES / options.updates_per_step
    else:
        usual = WARM_UP_ROUNDS * options.rollout_steps
    return int(min(usual, (config.steps or 0) // 5))


class WarmStart:
    def __init__(self, init: Any) -> None:
        self._learner: Mapping[str, Any] = {}
        self._algorithm: Mapping[str, Any] = {}
        several = UsageError(
            "init is a policy of several agents, and this env has one. Pass one of them, as in "
            "canter.load(path)['agent_0']."
        )
        if isinstance(getattr(init, "policy", init), MultiAgentPolicy):
            raise several
        if isinstance(init, Run):
            stored, self._learner = init.policy.contents(), init.learner.state_dict()
            self._algorithm = algorithm_table(init.learner.options)
        elif isinstance(init, Policy):
            stored = init.contents()
        elif isinstance(init, str | os.PathLike):
            stored, folder = read_policy(policy_file(init)), RunFolder(init)
            if "roles" in stored:
                raise several
            if folder.path.is_dir() and (checkpoint := Checkpoints(folder).load()):
                self._learner = checkpoint.state["learner"]
                self._algorithm = folder.read_record().get("config", {}).get("algorithm", {})
        else:
            raise UsageError(f"init takes a Run, a policy or a path, not a {type(init).__name__}.")
        self._description = stored["description"]
        self.spec = spec = EnvSpec.from_json(self._description["spec"])
        self.keys: Sequence[str] | None = self._description["architecture"]["keys"]
        self._action, self.action_repeat = spec.action, spec.action_repeat
        self._weights = {name: torch.as_tensor(x) for name, x in stored["weights"].items()}

    def has_critics_of(self, algorithm: Any) -> bool:
        ours = algorithm_table(algorithm)
        names = [x for x in _OF_CRITICS if x in self._algorithm]
        return all(self._algorithm.get(name) == ours.get(name) for name in ("name", *names))

    def adapt(self, config: Config) -> Any:
        """Its algorithm with the network that the weights are for, unless the user chose one."""
        algorithm, env = config.algorithm, config.env
        description, network = self._description, self._description["architecture"]
        if (description["rule"] == "Flow") != bool(vars(algorithm).get("flow")):
            raise UsageError(
                "a flow policy and another kind have no weights in common. Pass it as teacher=, "
                "and not as init."
            )
        needed = {name: description[name] for name in ("normalize_obs", "preprocessing")}
        if network["body"] is None:
            needed |= {"hidden": tuple(network["hidden"]), "activation": network["activation"]}
            needed["network"] = network["style"]
        if network["encoder"] is None:
            needed |= {x: network.get(x, getattr(Architecture, x)) for x in ("cnn", "bottleneck")}
        if kind := network["memory"]:
            needed["memory_size"] = network["memory_size"]
            needed["memory_inputs"] = tuple(network.get("memory_inputs", ()))
            needed |= {"memory": kind} if kind in KINDS else {}
            needed |= {"memory_window": network["memory_window"]} if kind == "transformer" else {}
        if self._action.size > len(self._action.choices):
            needed["action_bound"] = "tanh" if self._squashes(description) else "clip"
        fields, name = declared(type(algorithm)), algorithm_name(algorithm)
        if (
            "n_critics" in fields
            and self._has_own_encoder()
            and vars(algorithm).get(_SHARE) is None
        ):
            needed[_SHARE] = False  # or the critics' loss would undo what it has learned
        usual = tuned(name, env) if name and ":" not in name else None
        changes = {k: x for k, x in needed.items() if k in fields and getattr(algorithm, k) != x}

        def is_chosen(key: str) -> bool:
            unchosen = fields[key].default, getattr(usual, key, None)
            return getattr(algorithm, key) not in unchosen and key not in config.chosen_by_auto

        for key in filter(is_chosen, changes):
            raise UsageError(
                f"init has {key}={changes[key]}, not {getattr(algorithm, key)}. Use the same, or "
                f"leave {key} out."
            )
        for key in filter(fields.get, GENTLE_START) if config.critic_warm_up else ():
            gentler = dataclasses.replace(algorithm, **{key: GENTLE_START[key]})
            if not (
                is_chosen(key)
                or gentler == algorithm
                or idle_options(gentler) != idle_options(algorithm)
            ):
                changes[key] = GENTLE_START[key]
        if changes:
            notice(f"taken from init: {', '.join(f'{k}={x}' for k, x in changes.items())}.")
        return dataclasses.replace(algorithm, **changes)

    def _has_own_encoder(self) -> bool:
        """Whether the policy has an encoder with weights, which no critic is known to share."""
        for name, weight in self._weights.items():
            if name.startswith("network.encoding."):
                theirs = self._learner.get(name.replace("network", "critics.0", 1))
                if theirs is None or not weight.equal(torch.as_tensor(theirs)):
                    return True
        return False

    def apply(self, learner: Learner, gently: bool = False) -> None:
        """Copy the policy, and each other network that has a twin. Optimisers start afresh."""
        ours, optimizers = learner.state_dict(), [*learner.engine.optimizer_names(), SIGNALS]
        theirs = self._with_room_for_memory(learner, self._learner)
        parts: dict[str, list[str]] = {}
        for name, value in ours.items():
            if isinstance(value, torch.Tensor) and name.split(".")[0] not in optimizers:
                parts.setdefault(name.split(".")[0], []).append(name)
        twins = [
            part
            for part, names in parts.items()
            if all(n in theirs and theirs[n].shape == ours[n].shape for n in names)
        ]
        for name in (name for part in twins for name in parts[part]):
            ours[name].copy_(torch.as_tensor(theirs[name]))
        self.apply_to_policy(learner.policy)
        if "normalization" in twins and {"critic", "critics", "target"} & {*twins}:
            learner.normalization.take_over_values()  # type: ignore[attr-defined]
        learner.engine.reset_targets()
        if gently and (log_std := getattr(learner.policy.rule, "log_std", None)) is not None:
            log_std.data.clamp_(min=LEAST_LOG_STD)
        if gently:
            getattr(learner, SIGNALS).anchor_here()

    def apply_to_policy(self, policy: Policy) -> None:
        load_matching(policy, self._converted(policy), "init")
        description = policy.contents()["description"]
        if policy.layout.continuous and (
            self._squashes(description) != self._squashes(self._description)
            or _boxes(policy.spec.action) != _boxes(self._action)
        ):
            notice(
                "init bounds or scales its actions in another way, so they start out "
                "different. Train it in this env, with action_bound='tanh' where that applies."
            )

    @staticmethod
    def _squashes(description: Mapping[str, Any]) -> bool:
        return description["rule"] != "Stochastic" or description["bound"] == "tanh"

    def _with_room_for_memory(self, root: Any, given: Mapping[str, Any]) -> dict[str, Any]:
        """Where init had no memory, its weights with a fresh one, which changes no output yet."""
        ours, weights = root.state_dict(), dict(given)
        if self._description["architecture"]["memory"]:
            return weights
        weights |= {name: x for name, x in ours.items() if "prepare.feedback." in name}
        for path, network in root.named_modules(remove_duplicate=False):
            if not (isinstance(network, Network) and (width := network.recalled)):
                continue
            weights |= {name: x for name, x in ours.items() if name.startswith(f"{path}.memory.")}
            for name in (name for name in given if name in ours and f"{path}.body." in name):
                old, new, at = torch.as_tensor(given[name]), ours[name].cpu(), network.encoding.size
                # Learned noise has a column more, for the bias.
                reads_inputs = old.ndim and new.shape[-1] - network.inputs in (0, 1)
                if reads_inputs and old.shape[-1] + width == new.shape[-1]:
                    added = old.new_zeros(len(old), width) if old.ndim > 1 else new[at : at + width]
                    weights[name] = torch.cat([old[..., :at], added.to(old), old[..., at:]], -1)
        return weights

    def _converted(self, policy: Policy) -> dict[str, torch.Tensor]:
        """The weights for ``policy``'s rule, which may read more or fewer outputs than init's."""
        ours, weights = policy.state_dict(), self._with_room_for_memory(policy, self._weights)
        weights.pop("rule.log_std", None)
        if "rule.log_std" in ours:
            weights["rule.log_std"] = self._weights.get("rule.log_std", ours["rule.log_std"])
        layout, theirs, choices = policy.layout, self._action, _unlike_values(policy.spec)
        if (theirs.size, _unlike_values(self.spec)) != (layout.size, choices):
            raise UsageError(f"init acts in {theirs}, but this env in {layout.space}.")
        if {policy.description.rule, self._description["rule"]} & {"Quantiles", "Atoms"}:
            return weights  # their rows are not one for each action
        are_q = policy.description.rule == self._description["rule"] == "Greedy"
        for name in [name for name in ours if name.startswith("network.body.")][-2:]:
            given, wanted = weights.get(name), ours[name]
            if given is None or len(given) == len(wanted) or given.shape[1:] != wanted.shape[1:]:
                continue
            weights[name] = converted = torch.zeros_like(wanted)
            if means := layout.continuous:  # any log deviations lie between them and the logits
                logits = sum(choices)
                converted[:] = _FIRST_LOG_STD if converted.ndim == 1 else 0.0
                converted[:means] = given[:means]
                converted[len(wanted) - logits :] = given[len(given) - logits :]
            elif abs(len(given) - len(wanted)) == 1 and (are_q or len(layout.choices) == 1):
                weights[name] = _with_or_without_dueling(given, len(wanted) > len(given))
            else:
                weights[name] = given
        return weights


def _boxes(action: Space) -> list[Space]:
    return [leaf for leaf in action.leaves if leaf.kind == "box"]


def _unlike_values(spec: EnvSpec) -> list[int]:
    """For each choice, how many values have weights of their own. All rows of a table are one."""
    rows = {table.choice: table.rows for table in spec.tables}
    return [count - rows.get(choice, 1) + 1 for choice, count in enumerate(spec.action.choices)]


def _with_or_without_dueling(rows: torch.Tensor, adds: bool) -> torch.Tensor:
    """A last layer's weights or biases, for the same Q-values. A state value's row comes first."""
    return torch.cat([rows.mean(0, keepdim=True), rows]) if adds else dueling(rows[None])[0]
