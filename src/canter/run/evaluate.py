"""``evaluate``: any player's score, which can be kept as a baseline for reports."""

import difflib
import os
from collections.abc import Iterable, Mapping
from typing import Any

from canter.algorithms.ppo import PPO
from canter.analysis.baselines import BASELINE_FILE, read_baseline, write_baseline
from canter.config.config import Config
from canter.config.trainer_settings import MAX_STEPS
from canter.config.writing import written
from canter.core.errors import UsageError, keeping_notices, unknown
from canter.core.scores import Score
from canter.core.specs import RANDOM, is_random
from canter.envs.kinds import display_name
from canter.evaluation import evaluator
from canter.multiagent.policy import MultiAgentPolicy
from canter.policies.policy import Policy
from canter.run.identity import Identity
from canter.run.loading import load_trusting
from canter.run.players import open_player
from canter.run.scoring_setup import ENV_SETTINGS, ScoringSetup
from canter.storage.files import FilePath, make_folder
from canter.tracking import RunFolder
from canter.training.results import Run


def evaluate(
    policy: Any,
    env: Any = None,
    episodes: int | None = None,
    *,
    out: FilePath | None = None,
    label: str | None = None,
    best: bool = False,
    allow: str | Iterable[str] = (),
    **settings: Any,
) -> Score:
    """The score of a player, on seeds that training never sees.

    Args:
        policy: A policy, a function of an observation, ``"random"``, a ``Run``, a run folder, a
            policy file or ``module:function``.
        env: By default, that of the run. A run, or a folder of runs, here stands for its env.
            Either run also supplies its episodes, keys and opponent.
        out: A folder in which to keep the episodes, which ``report`` then shows as a baseline.
        label: Its name there.
        best: Take a run's best policy, not its last.
        allow: Modules whose code a folder may name, beyond your own and env packages.
        settings: Those of ``Evaluator``: seeds, workers, deterministic, max_steps, info_keys,
            transitions, env_kwargs, wrappers, frame_stack, action_repeat, step_keys, entities,
            opponent, side and worker_timeout. A policy gets the frames, repeat and entities that
            it was trained with.
    """
    allow = (allow,) if isinstance(allow, str) else tuple(allow)
    if label is not None and (out is None or not isinstance(label, str) or not label.strip()):
        raise UsageError("label names a stored baseline. Give it as text, with a folder as out.")
    player = open_policy(policy, best, allow)
    setup = ScoringSetup.for_env(env, allow)
    if not setup.settings:
        setup = ScoringSetup.of(None if is_random(policy) else policy, allow)
        settings |= {} if env is None else {"env": env}
    elif not isinstance(player, Policy | MultiAgentPolicy):  # which brings its own
        settings.setdefault("entities", setup.settings.get("entities", ()))
    if "env" not in settings and not setup.settings:
        raise UsageError("evaluate needs an env, which only a run can supply. Give one after it.")
    if episodes is not None or "seeds" in settings:
        settings["episodes"] = episodes
    else:
        settings |= setup.episodes()
    opponent = settings.get("opponent", setup.settings.get("eval_opponent"))
    settings |= setup.opponent(settings)
    if setup.settings:
        settings = _with_those_of(setup, settings)
    if out is None:
        return evaluator.evaluate(player, **settings)
    folder = RunFolder(out)
    about = _about(policy, label, settings, opponent, folder)
    if trained := ScoringSetup.of(None if is_random(policy) else policy).settings:
        about |= {name: trained.get(name, 0) for name in ("seed", "steps")} | {"best": best}
    _claim(folder, about)
    made = {name: settings[name] for name in ENV_SETTINGS if settings.get(name) is not None}
    # With any algorithm, since only the digests of the env are kept.
    identity = Identity(Config(algorithm=PPO(), **made), folder.path)
    with keeping_notices() as notices:
        score = evaluator.evaluate(player, **settings)
    code = {part: x for part, x in identity.record()["code"].items() if part.startswith("env")}
    limits = dict(x) if isinstance(x := setup.settings.get("limits"), Mapping) else {}
    _claim(folder, about)  # which a run may have taken meanwhile
    write_baseline(folder.path, about | {"code": code, "limits": limits, "notices": notices}, score)
    return score


def open_policy(given: Any, best: bool = False, allow: Iterable[str] = ()) -> Any:
    """What plays for anything that ``evaluate`` takes."""
    is_named = isinstance(given, str) and ":" in given and not os.path.exists(given)
    if isinstance(given, str | os.PathLike) and not (is_named or is_random(given)):
        if difflib.get_close_matches(str(given).lower(), [RANDOM], 1, 0.8) and not os.path.exists(
            given
        ):
            raise unknown("policy", given, [RANDOM])
        return load_trusting(given, best, allow)
    if isinstance(given, Run):
        if best and given.best_policy is None:
            raise UsageError("the run was never evaluated, so it has no best policy.")
        return given.best_policy if best else given.policy
    if best:
        raise UsageError("only a run or its folder has a best policy. Leave best out.")
    return open_player(given, "the policy") if is_named else given


def _with_those_of(setup: ScoringSetup, given: Mapping[str, Any]) -> dict[str, Any]:
    usual = {
        "deterministic": setup.settings.get("eval_deterministic", True),
        "max_steps": setup.settings.get("eval_max_steps", MAX_STEPS),
        "info_keys": setup.info_keys,
        "step_keys": setup.step_keys,
        "_known_keys": setup.info_keys + setup.step_keys,
    }
    return {**usual, **given, **setup.env({k: given[k] for k in ENV_SETTINGS if k in given})}


def _about(
    policy: Any, label: str | None, settings: Mapping[str, Any], opponent: Any, folder: RunFolder
) -> dict[str, Any]:
    """Under the names that a run's config has for the same things."""
    wrappers = settings.get("wrappers") or ()
    config = {
        "env": settings["env"],
        "env_kwargs": settings.get("env_kwargs") or None,
        "wrappers": [wrappers] if isinstance(wrappers, str) or callable(wrappers) else wrappers,
        "eval_max_steps": int(settings.get("max_steps", MAX_STEPS)),
        "eval_deterministic": bool(settings.get("deterministic", True)),
        "eval_opponent": opponent,
    }
    player = policy if is_random(policy) else display_name(policy)
    usual = RANDOM if is_random(policy) else folder.path.name
    return {
        "label": label or usual,
        "player": player,
        "env": display_name(settings["env"]),
        "config": {name: written(name, value) for name, value in config.items()},
    }


def _claim(folder: RunFolder, about: Mapping[str, Any]) -> None:
    """Before anything is played. Only the same baseline, scored again, may be replaced."""
    if folder.exists:
        raise UsageError(f"{folder.path} holds a run. Give the baseline a folder of its own.")
    if os.path.lexists(folder.path / BASELINE_FILE):
        then, now = (
            (each["label"], each["env"], each["config"].get("env_kwargs"))
            for each in (read_baseline(folder.path)[0], about)
        )
        if then != now:
            raise UsageError(
                f"{folder.path} holds the baseline {then[0]!r} on {then[1]}. Another label, env or "
                "env_kwargs needs another folder."
            )
    make_folder(folder.path)
