"""Whether the user's code is still what a run began with."""

from typing import Any

from canter.core.errors import UsageError
from canter.core.names import resolve
from canter.envs.sources import code_behind
from canter.experiments.config import Config
from canter.experiments.continuing import FACTORIES
from canter.runs import code_digest, differing_parts


def code_of(config: Config) -> dict[str, str]:
    """A digest of each part that the user wrote."""
    envs = {"env": config.env, "evaluation env": config.eval_env}
    parts = {
        name: [*code_behind(env), *config.wrappers] for name, env in envs.items() if env is not None
    }
    parts["networks"] = [getattr(config.algorithm, name, None) for name in FACTORIES]
    parts["algorithm"] = [config.algorithm]
    digests = {
        name: code_digest(*(resolve(x) if isinstance(x, str) else x for x in things))
        for name, things in parts.items()
    }
    return {name: digest for name, digest in digests.items() if digest}


def edited_parts(past: dict[str, Any], config: Config) -> list[str]:
    """Those whose code differs from what a run's record says."""
    return differing_parts([past["code"], code_of(config)]) if past.get("code") else []


def check_edits(past: dict[str, Any], config: Config, is_done: bool) -> list[str]:
    """Returns the reasons why the run cannot go on exactly."""
    if (edited := edited_parts(past, config)) and is_done:
        raise UsageError(
            f"the run has finished, and the code of its {edited[0]} has changed since. Start a "
            "new run, in another folder or with if_exists='overwrite', or give this more steps."
        )
    return [f"the code of its {part} has changed" for part in edited]
