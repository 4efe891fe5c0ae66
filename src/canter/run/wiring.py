"""From a run's learners to its loop. One agent is one member, with no name."""

import fnmatch
from collections.abc import Callable, Sequence
from typing import Any

from canter.buffers.replay import ReplayBuffer
from canter.config.config import Config
from canter.core.actions import ActionLayout
from canter.core.errors import UsageError
from canter.core.protocols import Actor, Writer
from canter.core.specs import EnvSpec, listed
from canter.datasets.dataset import Dataset
from canter.multiagent.agent_rows import AgentRows
from canter.multiagent.learner import Member
from canter.multiagent.transitions import AgentTransitions, TeamTransitions
from canter.training.background.collector import BackgroundCollector
from canter.training.collector import Router
from canter.training.loop import Loop, Trainee
from canter.training.native.collector import collector_for
from canter.training.offline import NoCollector
from canter.training.prefill import as_if_transitions, prefill, room_for


def online_loop(
    config: Config,
    members: Sequence[Member],
    make_actor: Callable[..., Actor],
    policy: Any,
    envs: Any,
    device: str,
) -> Loop:
    trainees = [_trainee(member, envs, device) for member in members]
    router = Router(policy.clock, [x.writer for x in trainees if x.writer is not None])
    if config.overlap:
        lagging = [number for number, x in enumerate(trainees) if x.rhythm.on_policy]
        return Loop(BackgroundCollector(make_actor, policy, envs, router, lagging), trainees)
    return Loop(collector_for(make_actor(policy, envs.spec), envs, router), trainees)


def _trainee(member: Member, envs: Any, device: str) -> Trainee:
    game, n_envs, policy = envs.spec.game, envs.spec.n_envs, member.learner.policy
    spacing = len(game.agents) if game and game.turn_based else 1
    buffer = member.algorithm.make_buffer(member.spec, device, envs.source, spacing)
    buffer.reserve_state(policy.state_size)
    writer: Writer = buffer
    if member.team:
        name = type(member.algorithm).__name__.lower()
        writer = TeamTransitions(game, member.team, buffer, member.usual, name)
    elif game:
        rows = AgentRows(game, member.agents, n_envs, member.roles[0].player)
        writer = AgentTransitions(game, rows, buffer, policy)
    return Trainee(member.learner, buffer, writer, n_envs, member.name)


def offline_loop(members: Sequence[Member], data: Dataset) -> Loop:
    trainees = [Trainee(x.learner, _own_part(data, x), name=x.name) for x in members]
    return Loop(NoCollector(members[0].learner.engine.clock), trainees)


def prefill_replays(
    loop: Loop, members: Sequence[Member], data: Dataset, spec: EnvSpec, config: Config
) -> None:
    """A batch has only the extras that both the data and the run give, and no made-up zeros."""
    step_keys = config.step_keys
    if not config.algorithm.needs.transitions:
        data = as_if_transitions(data)
    unshared = [key for key in step_keys if not fnmatch.filter(data.extras, key)]
    if unknown := [key for key in config.limits or () if key in unshared]:
        raise UsageError(
            f"the data has no {unknown[0]!r} for its limit. Record it, or load it, with step_keys."
        )
    unshared += [x for x in data.extras if not any(fnmatch.fnmatchcase(x, y) for y in step_keys)]
    for member, trainee in zip(members, loop.trainees, strict=True):
        if not isinstance(trainee.data, ReplayBuffer):
            continue
        trainee.data.withheld = unshared
        if config.data_share and not spec.game:
            kept = trainee.data.keep(room_for(data, spec), config.data_share)
            kept.withheld = unshared
            prefill(kept, data, member.learner.policy.layout)
        elif not member.team:
            prefill(trainee.data, _own_part(data, member), member.learner.policy.layout)
        elif data.spec.game:
            prefill(trainee.data, data, ActionLayout(spec.action), trainee.writer)
        else:
            raise UsageError(
                f"{type(member.algorithm).__name__} learns from a team's joint steps, and the data "
                "has single agents'. Pass what canter.record gives for the game."
            )


def _own_part(data: Dataset, member: Member) -> Dataset:
    """In a game, its agents' transitions. A dataset of one agent serves every learner."""
    if not member.roles:
        return data
    try:
        own = data.for_agents(*member.agents) if data.spec.game else data
        if member.roles[0].player.spec.told_agents:
            raise UsageError("a dataset's rows do not say whose they are. Leave agent_id out.")
        return own.for_spec(member.roles[0].spec)
    except UsageError as error:
        raise UsageError(f"for {listed(member.agents)}, {error}") from None
