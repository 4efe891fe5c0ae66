"""The env and the episodes on which a run was scored, for scoring it or another player again."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from canter.analysis.options import split
from canter.analysis.reading import find_runs
from canter.config.config import Config
from canter.config.reading import read_config
from canter.config.trust import check_trusted
from canter.config.writing import unnamed_in
from canter.core.errors import UsageError
from canter.core.names import import_name
from canter.core.options import declared
from canter.core.shell import quoted
from canter.core.specs import RANDOM
from canter.envs.registry import lookup
from canter.run.changes import check_unedited
from canter.run.players import open_player
from canter.tracking import RunFolder
from canter.training.results import Run

ENV_SETTINGS = ("env", "env_kwargs", "wrappers")


@dataclass(frozen=True)
class ScoringSetup:
    name: str
    settings: Mapping[str, Any]
    """The run's. Anything that is no run has none."""
    folder: RunFolder | None = None
    """Where they were read, if they were, and so may be someone else's."""
    allow: Iterable[str] = ()

    @classmethod
    def of(cls, run: Any, allow: Iterable[str] = ()) -> "ScoringSetup":
        if isinstance(run, Run) and run._continuation is not None:
            config = run._continuation.config
            return cls("the run", {name: getattr(config, name) for name in declared(Config)})
        path = run.path if isinstance(run, Run) else run
        if not isinstance(path, str | os.PathLike):
            return cls(f"a {type(run).__name__}", {})
        if not os.path.isfile((folder := RunFolder(path)).config):
            return cls(os.fspath(path), {})
        return cls(os.fspath(path), read_config(folder.config).settings, folder, allow)

    @classmethod
    def for_env(cls, env: Any, allow: Iterable[str] = ()) -> "ScoringSetup":
        """That of the runs which are given in place of an env."""
        first, *others = cls.for_each_env(env, allow).values()
        if others:
            raise UsageError(
                f"{env} holds runs on several envs. As the env, name one run's folder, or an env. "
                f"For a baseline on each: canter eval RULE {quoted(str(env))} --out FOLDER"
            )
        return first

    @classmethod
    def for_each_env(cls, env: Any, allow: Iterable[str] = ()) -> dict[str, "ScoringSetup"]:
        """By what makes the env, for runs that may differ in that. An id is never a folder."""
        is_folder = isinstance(env, str | os.PathLike) and os.path.isdir(RunFolder(env).path)
        if not is_folder or (isinstance(env, str) and (not env or lookup(env))):
            return {"": cls.of(env if isinstance(env, Run) else None)}
        setups = [cls.of(path, allow) for path in find_runs([env], ["config.toml"])]
        if not setups:
            raise UsageError(f"{env} holds no run. As the env, name one run's folder, or an env.")
        made = split(
            setups, lambda x: repr([x.settings.get(k) for k in (*ENV_SETTINGS, "eval_env")])
        )
        return {
            how: max(alike, key=lambda setup: setup.episodes().get("episodes") or 0)
            for how, alike in made.items()
        }

    def env(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that make the env: the run's own, unless others are ``given``."""
        stored, given = self.settings, dict(given)
        own = "env" if stored.get("eval_env") is None else "eval_env"
        taken = [name for name, key in ((own, "env"), ("wrappers", "wrappers")) if key not in given]
        self._check_trusted({name: stored.get(name) for name in (*taken, "env_kwargs")})
        if self.folder and "env" not in given:
            check_unedited(read_config(self.folder.config), self.folder)
        env = {"env": stored.get(own), "wrappers": stored.get("wrappers", ())}
        if own == "env" and _is_same(given.get("env", env["env"]), env["env"]):
            theirs = given.pop("env_kwargs", None) or {}
            env["env_kwargs"] = {**(stored.get("env_kwargs") or {}), **theirs}
        env.update(given)
        if env["env"] is None or unnamed_in(env):
            raise UsageError(
                f"{self.name} does not say by name how to make its env. Give env (--env, as an id "
                "or module:callable), with wrappers and env_kwargs if it needs them."
            )
        return env

    def opponent(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """As an argument: the run's own, unless another is ``given``."""
        usual = self.settings.get("eval_opponent")
        usual = RANDOM if usual is None and self.settings.get("self_play") else usual
        if "opponent" not in given:
            self._check_trusted({"eval_opponent": usual})
        if isinstance(opponent := given.get("opponent", usual), str | os.PathLike | Run):
            opponent = open_player(opponent, "the opponent", allow=self.allow)
        return {"opponent": opponent}

    @property
    def step_keys(self) -> tuple[str, ...]:
        return tuple(self.settings.get("step_keys", ()))

    @property
    def info_keys(self) -> tuple[str, ...]:
        keys = tuple(self.settings.get("info_keys", ()))
        score_by = self.settings.get("score_by", "return")
        is_sum = any(fnmatchcase(score_by, key) for key in ("return", *self.step_keys))
        return keys if is_sum else tuple(dict.fromkeys((*keys, score_by)))

    def episodes(self) -> dict[str, Any]:
        """Those of its held-out score."""
        seeds = self.settings.get("eval_seeds")
        if seeds and self.settings.get("eval_every") == 0:
            return {"seeds": seeds}
        return {"episodes": len(seeds or ()) or self.settings.get("eval_episodes") or None}

    def _check_trusted(self, used: Mapping[str, Any]) -> None:
        if self.folder:
            check_trusted(used, self.folder.path, self.allow)


def _is_same(env: Any, other: Any) -> bool:
    """A folder holds a class by its import name."""
    return env is other or (import_name(env) or False) == import_name(other)
