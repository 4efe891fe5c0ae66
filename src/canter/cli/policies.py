"""The commands that play a stored policy: ``eval``, ``play``, ``record`` and ``arena``."""

import itertools
import json
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

import numpy as np

import canter
from canter.analysis.phrases import printable
from canter.cli.flags import CommandLine, Flags, flag, parse
from canter.cli.training import ALLOW_FLAG, RUN_FLAGS
from canter.config.reading import read_config
from canter.config.trainer_settings import MAX_STEPS
from canter.config.trust import check_trusted
from canter.config.writing import unnamed_in
from canter.core.errors import UsageError
from canter.core.scores import Score
from canter.run.changes import check_unedited
from canter.tracking import RunFolder

if TYPE_CHECKING:
    from canter.run.arena import Arena

OPENING_FLAGS = {
    **flag("best", bool, "Take the run's best policy, not its last.", False),
    **ALLOW_FLAG,
}
_ENV_FLAGS = {
    **flag("env", str, "The env, if not the run's own."),
    **{name: RUN_FLAGS[name] for name in ("env_kwargs", "wrappers", "entities")},
}
_GREEDY = flag("deterministic", bool, "Act greedily, not by sampling.", True)
_CAP = flag("max_steps", int, "Cap on an episode.", MAX_STEPS, low=1)
_WORKERS = flag("workers", int, "Processes that play them.", 0, low=0)
_EPISODE_FLAGS = {
    **flag("seeds", tuple[int, ...], "Play these seeds, one episode each.", low=0),
    **_GREEDY,
    **_CAP,
    **flag("opponent", str | None, "In a game: a run, policy, module:function, random or self."),
    **flag("side", str, "In a game, the team or agent to play. By default, each in turn."),
}


def eval_command(arguments: list[str]) -> int:
    own = {
        **flag("episodes", int, "How many episodes to play.", 100, low=1),
        **_EPISODE_FLAGS,
        **_WORKERS,
        **{name: RUN_FLAGS[name] for name in ("info_keys", "step_keys")},
        **flag("json", bool, "Print every episode, as JSON.", False),
    }
    policy, settings = _open_for_playing("eval", arguments, own)
    as_json = settings.pop("json", False)
    score = canter.evaluate(policy, **({} if "seeds" in settings else {"episodes": 100}) | settings)
    print(_as_json(score) if as_json else _in_words(score))
    return 0


def play_command(arguments: list[str]) -> int:
    own = {
        **flag("video", str, "Write a .gif or .mp4 file, which needs no display."),
        **flag("episodes", int, "How many episodes to play.", 1, low=1),
        **_EPISODE_FLAGS,
    }
    policy, settings = _open_for_playing("play", arguments, own)

    from canter.evaluation.rendering import watch

    print(_in_words(watch(policy, **settings)))
    return 0


def record_command(arguments: list[str]) -> int:
    usage = (
        "canter record RUN_FOLDER OUT [flags], or canter record POLICY_FILE OUT --env ENV [flags]"
    )
    own = {
        **flag("steps", int, "Record exactly this many transitions.", low=1),
        **flag("episodes", int, "Or this many whole episodes. With neither, 100.", low=1),
        **flag(
            "deterministic", bool, "Act greedily. --no-deterministic samples or explores.", True
        ),
        **flag("seed", int, "Chooses the episodes, none of which an evaluation plays.", 0, low=0),
        **_CAP,
        **flag(
            "step_keys",
            tuple[str, ...],
            "Numbers in each step's info to keep. By default, the run's.",
        ),
    }
    closing = "OUT is a new folder, which --data takes in train."
    line = parse(arguments, usage, (2, 2), _sections(own), closing)
    out, (policy, settings) = line.words[1], _open_with_env(line, own)
    dataset = canter.record(policy, out=out, **settings)
    summary, returns = f"wrote {len(dataset):,} transitions to {out}", dataset.returns
    if count := len(returns):
        summary += (
            f": {count:,} whole episode{'s' * (count > 1)}, "
            f"return {returns.mean():.6g} ± {returns.std():.3g}"
        )
    print(summary)
    return 0


def arena_command(arguments: list[str]) -> int:
    own = {
        **flag("episodes", int, "Episodes for each pair, shared among the sides.", 100, low=2),
        **_GREEDY,
        **_CAP,
        **_WORKERS,
        **flag("json", bool, "Print the results as JSON.", False),
    }
    closing = (
        "A PLAYER is a run folder, a policy file, module:function or random. The env is that of "
        "the first run folder."
    )
    usage, sections = "canter arena PLAYER PLAYER... [flags]", _sections(own, "the players")
    line = parse(arguments, usage, (2, None), sections, closing)
    opening, given, settings = line.read(*sections.values())
    path = next((word for word in line.words if _stored_settings(word)), line.words[0])
    env = _chosen_env(path, _stored_settings(path), given, opening.get("allow", ()))
    as_json = settings.pop("json", False)
    results = canter.arena(line.words, **env, **opening, **settings)
    print(_results_as_json(results) if as_json else results)
    return 0


def _sections(own: Flags, first: str = "the policy") -> dict[str, Flags]:
    return {first: OPENING_FLAGS, "the env": _ENV_FLAGS, "the episodes": own}


def _stored_settings(path: str) -> dict[str, Any]:
    """A run folder's settings. A policy file has none."""
    config = RunFolder(path).config
    return read_config(config).settings if config.is_file() else {}


def _chosen_env(
    path: str, stored: dict[str, Any], given: dict[str, Any], allow: Iterable[str]
) -> dict[str, Any]:
    """The arguments that make the env: the run's own, unless flags give others."""
    folder, own = RunFolder(path), "eval_env" if stored.get("eval_env") else "env"
    taken = [name for name, flag in ((own, "env"), ("wrappers", "wrappers")) if flag not in given]
    check_trusted({name: stored.get(name) for name in (*taken, "env_kwargs")}, folder.path, allow)
    if folder.config.is_file() and "env" not in given:
        check_unedited(read_config(folder.config), folder)
    env = {"env": stored.get(own), "wrappers": stored.get("wrappers", ())}
    if not stored.get("eval_env") and given.get("env", env["env"]) == env["env"]:
        env["env_kwargs"] = {**(stored.get("env_kwargs") or {}), **given.pop("env_kwargs", {})}
    env.update(given)
    if env["env"] is None or unnamed_in(env):
        raise UsageError(
            f"{path} does not say by name how to make its env. Give --env, as an id or "
            "module:callable, with --wrappers and --env-kwargs if it needs them."
        )
    return env


def _open_for_playing(command: str, arguments: list[str], own: Flags) -> tuple[Any, dict[str, Any]]:
    usage = f"canter {command} FOLDER [flags], or canter {command} POLICY_FILE ENV [flags]"
    line = parse(arguments, usage, (1, 2), _sections(own))
    if line.words[1:]:
        line.given["env"] = line.words[1:]
    return _open_with_env(line, own)


def _open_with_env(line: CommandLine, own: Flags) -> tuple[Any, dict[str, Any]]:
    """The policy that the first word names, and the arguments for its env and its episodes."""
    opening, given, settings = line.read(OPENING_FLAGS, _ENV_FLAGS, own)

    from canter.run.loading import load_trusting
    from canter.run.players import open_player

    path, allow = line.words[0], opening.get("allow", ())
    stored, policy = _stored_settings(path), load_trusting(path, **opening)
    settings |= _chosen_env(path, stored, given, allow)
    if "opponent" in own:
        usual = stored.get("eval_opponent") or ("random" if stored.get("self_play") else None)
        if "opponent" not in settings:
            check_trusted({"eval_opponent": usual}, RunFolder(path).path, allow)
        if (opponent := settings.pop("opponent", usual)) is not None:
            settings["opponent"] = open_player(opponent, "--opponent", allow=allow)
    summed = tuple(stored.get("step_keys", ()))
    if "step_keys" in own:
        settings.setdefault("step_keys", summed)
    if "info_keys" in own:
        keys, score_by = tuple(stored.get("info_keys", ())), stored.get("score_by", "return")
        if not any(fnmatchcase(score_by, key) for key in ("return", *summed)):
            keys += (score_by,)
        settings = {"info_keys": keys, "_known_keys": keys + summed} | settings
    return policy, settings


def _in_words(score: Score) -> str:
    count, returns = len(score.episodes), score.returns
    lines = [
        f"return: {score.mean:.6g} ± {score.std:.3g} over {count} episode{'s' * (count > 1)} "
        f"(min {returns.min():.6g}, max {returns.max():.6g})",
        f"length: {score.lengths.mean():.6g}",
    ]
    return "\n".join(lines + [f"{printable(key)}: {score.value(key):.6g}" for key in score.info])


def _as_json(score: Score) -> str:
    info = {key: [None if np.isnan(x) else x for x in values] for key, values in score.info.items()}
    episodes = {"returns": score.returns.tolist(), "lengths": score.lengths.tolist()}
    summary = {"mean": score.mean, "std": score.std, "capped": score.capped}
    return json.dumps({**summary, **episodes, "seeds": score.seeds, "info": info})


def _results_as_json(results: "Arena") -> str:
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
