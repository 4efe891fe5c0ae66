"""The commands that play a stored policy: ``eval``, ``play``, ``record`` and ``arena``."""

import itertools
import json
from typing import TYPE_CHECKING, Any

import numpy as np

import canter
from canter.analysis.phrases import printable
from canter.cli.flags import CommandLine, Flags, flag, parse
from canter.cli.training import ALLOW_FLAG, RUN_FLAGS
from canter.config.trainer_settings import MAX_STEPS
from canter.core.scores import Score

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
        **flag("out", str, "A folder to keep the episodes in, as a baseline for canter report."),
        **flag("label", str, "The baseline's name there. By default, the folder's."),
    }
    more = (
        "In place of a policy file, give random, or a rule as module:function. ENV may be a folder "
        "of runs, which stands for their env: canter eval random runs/a --out runs/random. FOLDER "
        "may hold several runs, each of which is scored."
    )
    line = _parse_for_playing("eval", arguments, own, more)
    opening, env, settings = line.read(OPENING_FLAGS, _ENV_FLAGS, own)
    as_json = settings.pop("json", False)

    from canter.cli.scorings import scorings

    for scoring in (planned := scorings(line.words[0], env | settings)):
        score = canter.evaluate(scoring.player, **opening | scoring.settings)
        if len(planned) > 1 and not as_json:
            print(f"{printable(scoring.name)}:")
        print(_as_json(score) if as_json else _in_words(score))
    return 0


def play_command(arguments: list[str]) -> int:
    own = {
        **flag("video", str, "Write a .gif or .mp4 file, which needs no display."),
        **flag("episodes", int, "How many episodes to play.", 1, low=1),
        **_EPISODE_FLAGS,
    }
    policy, settings = _open_with_env(_parse_for_playing("play", arguments, own), own)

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

    from canter.run.scoring_setup import ScoringSetup

    setups = [ScoringSetup.of(word, opening.get("allow", ())) for word in line.words]
    env = next((setup for setup in setups if setup.settings), setups[0]).env(given)
    as_json = settings.pop("json", False)
    results = canter.arena(line.words, **env, **opening, **settings)
    print(_results_as_json(results) if as_json else results)
    return 0


def _sections(own: Flags, first: str = "the policy") -> dict[str, Flags]:
    return {first: OPENING_FLAGS, "the env": _ENV_FLAGS, "the episodes": own}


def _parse_for_playing(
    command: str, arguments: list[str], own: Flags, more: str = ""
) -> CommandLine:
    usage = f"canter {command} FOLDER [flags], or canter {command} POLICY_FILE ENV [flags]"
    line = parse(arguments, usage, (1, 2), _sections(own), more)
    if line.words[1:]:
        line.given["env"] = line.words[1:]
    return line


def _open_with_env(line: CommandLine, own: Flags) -> tuple[Any, dict[str, Any]]:
    """The policy that the first word names, and the arguments for its env and its episodes."""
    opening, given, settings = line.read(OPENING_FLAGS, _ENV_FLAGS, own)

    from canter.run.loading import load_trusting
    from canter.run.scoring_setup import ScoringSetup

    setup = ScoringSetup.of(line.words[0], opening.get("allow", ()))
    policy = load_trusting(line.words[0], **opening)
    settings |= setup.env(given)
    if "opponent" in own:
        settings |= setup.opponent(settings)
    if "step_keys" in own:
        settings.setdefault("step_keys", setup.step_keys)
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
