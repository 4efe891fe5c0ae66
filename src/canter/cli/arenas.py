"""``canter arena``."""

import itertools
import json
from typing import TYPE_CHECKING

from canter.cli.flags import flag, parse
from canter.cli.policies import ENV_FLAGS, OPENING_FLAGS, chosen_env, stored_settings
from canter.config.trainer_settings import MAX_STEPS

if TYPE_CHECKING:
    from canter.run.arena import Arena

_USAGE = "canter arena PLAYER PLAYER... [flags]"
_FLAGS = {
    **flag("episodes", int, "Episodes for each pair, shared among the sides.", 100, low=2),
    **flag("deterministic", bool, "Act greedily, not by sampling.", True),
    **flag("max_steps", int, "Cap on an episode.", MAX_STEPS, low=1),
    **flag("workers", int, "Processes that play them.", 0, low=0),
    **flag("json", bool, "Print the results as JSON.", False),
}


def arena_command(arguments: list[str]) -> int:
    sections = {"the players": OPENING_FLAGS, "the env": ENV_FLAGS, "the episodes": _FLAGS}
    closing = (
        "A PLAYER is a run folder, a policy file, module:function or random. The env is that of "
        "the first run folder."
    )
    line = parse(arguments, _USAGE, (2, None), sections, closing)
    opening, given, settings = line.read(OPENING_FLAGS, ENV_FLAGS, _FLAGS)
    path = next((word for word in line.words if stored_settings(word)), line.words[0])
    env = chosen_env(path, stored_settings(path), given, opening.get("allow", ()))
    as_json = settings.pop("json", False)

    from canter.run.arena import arena

    results = arena(line.words, **env, **opening, **settings)
    print(_as_json(results) if as_json else results)
    return 0


def _as_json(results: "Arena") -> str:
    pairs = []
    for player, opponent in itertools.combinations(results.players, 2):
        record = results.record(player, opponent)
        rates = {name: getattr(record, name)._asdict() for name in ("win_rate", "loss_rate")}
        sides = {side: vars(results.record(player, opponent, side)) for side in results.sides}
        pairs.append(
            {"player": player, "opponent": opponent, **vars(record), **rates, "by_side": sides}
        )
    ratings = {name: rating._asdict() for name, rating in results.ratings.items()}
    return json.dumps({"ratings": ratings, "pairs": pairs})
