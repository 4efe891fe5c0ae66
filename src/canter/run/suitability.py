"""Which algorithms can train on an env. Each is asked, by building it."""

from typing import Any

from canter.config.registry import ALGORITHMS, NAMES, algorithm_class
from canter.core.errors import UsageError
from canter.core.options import declared
from canter.core.specs import EnvSpec, Game


def suitable_algorithms(spec: EnvSpec) -> list[str]:
    """The online algorithms that build for these spaces."""
    kinds = {name: algorithm_class(name) for name in (NAMES if spec.game else ALGORITHMS)}
    return [
        name
        for name, kind in kinds.items()
        if not kind.needs.offline and all(_builds(kind, x) for x in _learner_specs(kind, spec))
    ]


def _learner_specs(kind: Any, spec: EnvSpec) -> list[EnvSpec]:
    """What each of the algorithm's learners would be built for."""
    from canter.multiagent.central_critic import widened

    if (game := spec.game) is None:
        return [spec]
    match kind.needs.view:
        case "team":
            return [Game(game.groups, game.turn_based, game.overview).spec(spec.n_envs)]
        case "central":
            return [widened(x.spec, game.overview, len(x.agents)) for x in game.groups]
    return [group.spec for group in game.groups]


def _builds(kind: Any, spec: EnvSpec) -> bool:
    slim = {option: () for option in ("hidden", "critic_hidden") if option in declared(kind)}
    try:
        kind(**slim).build(spec, compile=False)
    except UsageError:
        return False
    return True
