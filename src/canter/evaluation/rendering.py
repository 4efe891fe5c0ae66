"""Show a policy's episodes in a window, or write them to a video."""

import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from canter.config.trainer_settings import MAX_STEPS
from canter.core.batches import Episode
from canter.core.errors import UsageError, first_line, notice
from canter.core.scores import Score
from canter.core.seeds import HELD_OUT_SEEDS
from canter.core.specs import SELF
from canter.envs import EnvSource, EpisodeRunner
from canter.envs.sharing import keeping_open
from canter.evaluation.episodes import SLOTS, Request, play
from canter.evaluation.video import recording
from canter.multiagent.matches import Match


@keeping_open()
def watch(
    policy: Any,
    env: Any,
    *,
    video: str | None = None,
    episodes: int = 1,
    seeds: Sequence[int] | None = None,
    deterministic: bool = True,
    max_steps: int = MAX_STEPS,
    opponent: Any = None,
    side: str | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    entities: Any = (),
) -> Score:
    if video and Path(video).suffix.lower() not in (".gif", ".mp4"):
        raise UsageError(f"cannot write {video}. Give a name that ends in .gif or .mp4.")
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        if not video:
            raise UsageError("there is no display to show a window on. Use --video out.gif.")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    mode = "rgb_array" if video else "human"
    played: list[Episode] = []
    with ExitStack() as stack:
        runner = _rendering(policy, env, env_kwargs or {}, wrappers, entities, mode)
        stack.callback(_close, runner)
        rate = getattr(runner.envs.env(0), "metadata", {}).get("render_fps") or 30
        rate /= runner.source.action_repeat or 1
        if runner.spec.game or opponent is not None or side is not None:
            policy = Match(policy, SELF if opponent is None else opponent, side)
        # In human mode an env draws by itself at each step.
        render = stack.enter_context(recording(Path(video), rate)) if video else None
        for seed in seeds or HELD_OUT_SEEDS[:episodes]:
            played += play(runner, Request(policy, [seed], deterministic, max_steps), render)
    return Score(tuple(played))


def _rendering(
    policy: Any,
    env: Any,
    env_kwargs: Mapping[str, Any],
    wrappers: Sequence[Any],
    entities: Any,
    mode: str,
) -> EpisodeRunner:
    def opened(kwargs: Mapping[str, Any]) -> EpisodeRunner:
        source = EnvSource(env, kwargs, wrappers, entities=entities)
        return EpisodeRunner(source.seen_by(policy).stacked_for(policy), SLOTS, same_episodes=False)

    try:
        return opened({**env_kwargs, "render_mode": mode})
    except UsageError:  # a factory that takes no render_mode may set its own
        return opened(env_kwargs)


def _close(runner: EpisodeRunner) -> None:
    """A renderer that fails as it is closed has drawn all that was asked."""
    try:
        runner.close()
    except Exception as error:
        notice(f"closing {runner.source.name} raised {first_line(error)}")
