"""Wire the parts together for a live agent."""

import math
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from canter.config.config import Config, signals_in
from canter.core.entities import as_entities
from canter.core.errors import UsageError
from canter.core.frames import stacked_space
from canter.core.protocols import Actor
from canter.core.spaces import MASK_KEY
from canter.core.specs import EnvSpec
from canter.datasets.dataset import Dataset
from canter.engine.distributed.ranks import Ranks
from canter.envs import EnvSource
from canter.envs.masks import find_source
from canter.run.assembly import Assembly
from canter.run.live.plan import Plan
from canter.run.resources import choose_resources
from canter.run.resume import LIVE
from canter.tracking import RunFolder, another_experiment
from canter.training.live.actor import LiveActor
from canter.training.live.collector import CallersEnvs, LiveCollector
from canter.training.live.sequencer import LONGEST_PIECE, Sequencer
from canter.training.loop import Loop, Trainee


class LiveAssembly(Assembly):
    """The buffer has room for masks from the start. The policy needs one once one is given."""

    collector: LiveCollector

    def __init__(
        self,
        plan: Plan,
        config: Config,
        stack: ExitStack,
        folder: RunFolder | None,
        past: dict[str, Any] | None = None,
        by_name: bool = False,
    ) -> None:
        if Ranks.current().size > 1:
            raise UsageError("a live agent is one process. Start it without torchrun.")
        given = {"observation_space": plan.obs.to_json(), "action_space": plan.action.to_json()}
        live: dict[str, Any] = {**given, "masks": plan.masks}
        if past and folder:
            for name in (name for name in live if live[name] != past[LIVE][name]):
                raise another_experiment(folder.path, f"its {name} has changed")
        if plan.masks and plan.action.choices:
            live["data_masks"] = past[LIVE]["data_masks"] if past else _masks_of(config)
        self._takes_masks = bool(live.get("data_masks"))
        spec = EnvSpec(plan.obs, plan.action, action_repeat=config.action_repeat or 1)
        if self._takes_masks:
            spec = replace(spec, mask=find_source(plan.action, plan.obs, False, None))
        if self._takes_masks and (plan.masks == "dependent" or live["data_masks"] == "own"):
            spec = replace(spec, mask=spec.mask or "info", dependent_mask=plan.masks == "dependent")
        spec = spec.with_entities(entities := as_entities(config.entities))
        self.given_obs = spec.obs
        if config.frame_stack > 1:
            stacked = stacked_space(spec.obs, config.frame_stack)
            spec = replace(spec, obs=stacked).with_entities(entities)
        self._envs = CallersEnvs(spec)
        if plan.background and not past:  # the caller keeps a core, as a collecting process would
            apart = config.replace(overlap=True, compile=False, precision="float32")
            config = config.replace(threads=choose_resources(apart, spec).threads)
        super().__init__(config, stack, folder, past, by_name)
        self.record |= {LIVE: live, "env": config.env_label or self._past.get("env", "live")}

    def _open_envs(self, config: Config, source: EnvSource | None, stack: ExitStack) -> Any:
        return self._envs

    def _wire(self, make_actor: Callable[..., Actor], envs: Any) -> Loop:
        config, spec, policy = self.config, envs.spec, self.learner.policy
        if self._takes_masks and not spec.has_own_mask:
            spec = replace(spec, mask="info")
        buffer = self.learner.options.make_buffer(spec, self.resources.device, self._eval_source)
        buffer.reserve_state(policy.state_size)
        trainee = Trainee(self.learner, buffer, buffer, 1)
        rhythm = trainee.rhythm
        actor = LiveActor(policy, spec, rhythm.random_steps, rhythm.on_policy)
        # A memory, hindsight and signals each read where an episode begins.
        readers = policy.state_size, vars(config.algorithm).get("hindsight"), signals_in(config)
        sequencer = Sequencer(
            buffer,
            actor.layout,
            rollout=rhythm.round_end(0, 0) if rhythm.on_policy else 0,
            has_log_prob=actor.has_log_prob,
            patient=any(readers),
            longest=math.inf if config.limits else LONGEST_PIECE,
        )
        self.collector = LiveCollector(envs, actor, sequencer, config.step_keys)
        return Loop(self.collector, [trainee])


def _masks_of(config: Config) -> str | None:
    """Without any in a replay's data, values would count on illegal actions once there are some."""
    if (data := config.data) is None:
        return "all legal"
    data = data if isinstance(data, Dataset) else Dataset.load(data)
    if data.mask is not None:
        return "own"
    is_harmless = data.all_legal or not config.algorithm.needs.takes_data
    return "all legal" if is_harmless or MASK_KEY in data.spec.obs.children else None
