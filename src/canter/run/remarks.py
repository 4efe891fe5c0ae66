"""What a run says at its start, where a setting may not do what its user expects."""

import math
from collections.abc import Iterator

from canter.config.config import Config, signals_in
from canter.core.options import declared, idle_options
from canter.core.schedules import Linear
from canter.core.specs import EnvSpec


def remarks(config: Config, spec: EnvSpec) -> Iterator[str]:
    algorithm, specs = config.algorithm, spec.agent_specs
    continuous = any(leaf.kind == "box" for x in specs for leaf in x.action.leaves)
    images = any(leaf.is_grid for x in specs for leaf in x.obs.leaves)
    yield from (*idle_options(config), *idle_options(algorithm, continuous, images))
    for table in (x for each in specs for x in each.tables):
        if table.is_ragged and table.choice is not None and not table.entities.max_rows:
            yield (
                f"the action's values from 0 to {table.rows - 1} all pick rows of "
                f"{table.entities.key or 'obs'!r}. If the last mean waiting, give max_rows."
            )
    for each in specs:
        yield from _unpicked(each)
    usual = declared(Config)
    if config.imitation != usual["imitation"].default and not config.imitation_steps:
        yield "imitation does nothing here: it is for init, a teacher of RL, and on-policy data."
    if config.data_share != usual["data_share"].default and "data" in signals_in(config):
        yield "data_share does nothing on-policy, where imitation weighs the data."
    if config.critic_warm_up and spec.game:
        yield "in a game, critics get no warm-up, so init's policy may get worse at first."
    own = vars(algorithm)
    if own.get("desired_kl") and isinstance(own["lr"], Linear):
        yield "with desired_kl, the rate begins where lr's schedule does, and then adapts instead."
    if own.get("memory") and "rollout_steps" in own:
        held, wanted = math.ceil(own["rollout_steps"] / spec.n_envs), own["sequence_length"]
        if held < wanted != declared(type(algorithm))["sequence_length"].default:
            yield (
                f"sequences have {held} steps, not {wanted}, since a round holds no more of each "
                "env. Raise rollout_steps, or lower n_envs."
            )


def _unpicked(spec: EnvSpec) -> Iterator[str]:
    """A choice with a value for each row, and perhaps one for waiting, is likely to pick a row."""
    picks = {table.choice for table in spec.tables}
    free = [count for choice, count in enumerate(spec.action.choices) if choice not in picks]
    for table in (x for x in spec.tables if x.choice is None and not x.is_ragged and x.rows > 2):
        if {table.rows, table.rows + 1} & {*free}:
            yield (
                f"an action has a value for each of the {table.rows} rows of "
                f"{table.entities.key or 'obs'!r}. If it picks one, name it as picked_by: without "
                "that the policy cannot tell which row is where."
            )
