"""``canter eval`` and ``canter play``."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from canter.analysis.phrases import printable
from canter.cli.flags import CommandLine, Flags, flag, parse
from canter.cli.training import ALLOW_FLAG, RUN_FLAGS
from canter.config.reading import read_config
from canter.config.trainer_settings import MAX_STEPS
from canter.config.trust import check_trusted
from canter.config.writing import unnamed_in
from canter.core.errors import UsageError
from canter.core.scores import Score
from canter.run.resuming import check_unedited
from canter.tracking import RunFolder

Opened = tuple[Any, dict[str, Any], dict[str, Any]]
"""A policy, the arguments that make its env, and the command's own flags."""

OPENING_FLAGS = {
    **flag("best", bool, "Take the run's best policy, not its last.", False),
    **ALLOW_FLAG,
}
ENV_FLAGS = {
    **flag("env", str, "The env, if not the run's own."),
    **{name: RUN_FLAGS[name] for name in ("env_kwargs", "wrappers")},
}
_EPISODE_FLAGS = {
    **flag("seeds", tuple[int, ...], "Play these seeds, one episode each.", low=0),
    **flag("deterministic", bool, "Act greedily, not by sampling.", True),
    **flag("max_steps", int, "Cap on an episode.", MAX_STEPS, low=1),
    **flag("opponent", str | None, "In a game: a run, policy, module:function, random or self."),
    **flag("side", str, "In a game, the team or agent to play. By default, each in turn."),
}


def eval_command(arguments: list[str]) -> int:
    own = {
        **flag("episodes", int, "How many episodes to play.", 100, low=1),
        **_EPISODE_FLAGS,
        **flag("workers", int, "Processes that play them.", 0, low=0),
        **{name: RUN_FLAGS[name] for name in ("info_keys", "step_keys")},
        **flag("json", bool, "Print every episode, as JSON.", False),
    }
    policy, env, settings = _open_for_playing("eval", arguments, own)
    as_json = settings.pop("json", False)

    from canter.evaluation.evaluator import evaluate

    score = evaluate(policy, **env, **({} if "seeds" in settings else {"episodes": 100}) | settings)
    print(_as_json(score) if as_json else _in_words(score))
    return 0


def play_command(arguments: list[str]) -> int:
    own = {
        **flag("video", str, "Write a .gif or .mp4 file, which needs no display."),
        **flag("episodes", int, "How many episodes to play.", 1, low=1),
        **_EPISODE_FLAGS,
    }
    policy, env, settings = _open_for_playing("play", arguments, own)

    from canter.evaluation.rendering import watch

    print(_in_words(watch(policy, **env, **settings)))
    return 0


def stored_settings(path: str) -> dict[str, Any]:
    """A run folder's settings. A policy file has none."""
    config = RunFolder(path).config
    return read_config(config).settings if config.is_file() else {}


def chosen_env(
    path: str, stored: dict[str, Any], given: dict[str, Any], allow: Iterable[str]
) -> dict[str, Any]:
    """The arguments that make the env: the run's own, unless flags give others."""
    folder, own = RunFolder(path), "eval_env" if stored.get("eval_env") else "env"
    taken = [name for name, flag in ((own, "env"), ("wrappers", "wrappers")) if flag not in given]
    check_trusted({name: stored.get(name) for name in (*taken, "env_kwargs")}, folder.path, allow)
    if folder.config.is_file() and "env" not in given:
        check_unedited(read_config(folder.config), folder)
    env = {
        "env": stored.get("eval_env") or stored.get("env"),
        "wrappers": stored.get("wrappers", ()),
    }
    if not stored.get("eval_env") and given.get("env", env["env"]) == env["env"]:
        env["env_kwargs"] = {**(stored.get("env_kwargs") or {}), **given.pop("env_kwargs", {})}
    env.update(given)
    if env["env"] is None or unnamed_in({**env, "wrappers": list(env["wrappers"])}):
        raise UsageError(
            f"{path} does not say by name how to make its env. Give --env, as an id or "
            "module:callable, with --wrappers and --env-kwargs if it needs them."
        )
    return env


def _open_for_playing(command: str, arguments: list[str], own: Flags) -> Opened:
    usage = f"canter {command} FOLDER [flags], or canter {command} POLICY_FILE ENV [flags]"
    sections = {"the policy": OPENING_FLAGS, "the env": ENV_FLAGS, "the episodes": own}
    line = parse(arguments, usage, (1, 2), sections)
    if line.words[1:]:
        line.given["env"] = line.words[1:]
    return open_with_env(line, own)


def open_with_env(line: CommandLine, own: Flags) -> Opened:
    """The policy that the first word names, with the rest of the line read for it."""
    opening, given, settings = line.read(OPENING_FLAGS, ENV_FLAGS, own)

    from canter.run.loading import load_trusting
    from canter.run.players import open_player

    stored, allow = stored_settings(line.words[0]), opening.get("allow", ())
    policy = load_trusting(line.words[0], **opening)
    env = chosen_env(line.words[0], stored, given, allow)
    if "opponent" in own and "opponent" not in settings:
        check_trusted(
            {"eval_opponent": stored.get("eval_opponent")}, RunFolder(line.words[0]).path, allow
        )
    usual = stored.get("eval_opponent") or ("random" if stored.get("self_play") else None)
    if "opponent" in own and (opponent := settings.pop("opponent", usual)) is not None:
        settings["opponent"] = open_player(opponent, "--opponent", allow=allow)
    if "info_keys" in own:
        summed = tuple(stored.get("step_keys", ()))
        keys = (*stored.get("info_keys", ()), stored.get("score_by", "return"))
        keys = tuple(key for key in keys if key != "return")
        settings = {
            "info_keys": keys,
            "step_keys": summed,
            **settings,
            "_known_keys": keys + summed,
        }
    return policy, env, settings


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
