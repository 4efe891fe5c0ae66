"""Show a policy's episodes in a window, or write them to a video."""

import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from canter.core.errors import UsageError, notice, require
from canter.core.scores import Score
from canter.core.seeds import HELD_OUT_SEEDS
from canter.envs import EnvSource, Player
from canter.storage.files import make_folder, write_error
from canter.training.matches import Match
from canter.training.playing import SLOTS, Job, play
from canter.training.settings import MAX_STEPS

GIF_FRAMES = 2000
"""A GIF is built in memory, so it is cut off here. An MP4 has no limit."""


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
) -> Score:
    if video and Path(video).suffix.lower() not in (".gif", ".mp4"):
        raise UsageError(f"cannot write {video}. Give a name that ends in .gif or .mp4.")
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        if not video:
            raise UsageError("there is no display to show a window on. Use --video out.gif.")
        os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
        os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    mode = "rgb_array" if video else "human"
    source, rate = _rendering(env, env_kwargs or {}, wrappers, mode)
    played, source = [], source.stacked_for(policy)
    if opponent is not None or side is not None:
        policy = Match(policy, opponent, side)
    with ExitStack() as stack:
        player = stack.enter_context(Player(source, SLOTS))
        # In human mode an env draws by itself at each step.
        render = stack.enter_context(_recording(Path(video), rate)) if video else None
        for seed in seeds or HELD_OUT_SEEDS[:episodes]:
            played += play(player, Job(policy, [seed], deterministic, max_steps), render)
    return Score(tuple(played))


def _rendering(
    env: Any, env_kwargs: Mapping[str, Any], wrappers: Sequence[Any], mode: str
) -> tuple[EnvSource, float]:
    source = EnvSource(env, {**env_kwargs, "render_mode": mode}, wrappers)
    try:
        made = source.make()
    except UsageError:  # a factory that takes no render_mode may set its own
        source = EnvSource(env, env_kwargs, wrappers)
        made = source.make()
    rate = getattr(made, "metadata", {}).get("render_fps") or 30
    source.release(made)
    return source, rate


@contextmanager
def _recording(path: Path, rate: float) -> Iterator[Any]:
    imageio = require("imageio.v2", "video")
    is_gif = path.suffix.lower() == ".gif"
    if not is_gif:
        require("imageio_ffmpeg", "video")
    make_folder(path.absolute().parent)
    unfinished = path.with_name(f".{os.getpid()}-{path.name}")
    # Viewers slow down a GIF whose frames are shorter than 20 ms.
    settings = (
        {"duration": max(1000 / rate, 20), "loop": 0}
        if is_gif
        else {"fps": rate, "macro_block_size": 2}
    )
    count = 0

    def add(frame: Any) -> None:
        nonlocal count
        if np.ndim(frame) != 3:
            raise UsageError("the env's render() gave no picture. Support render_mode='rgb_array'.")
        count += 1
        if not is_gif or count <= GIF_FRAMES:
            writer.append_data(np.asarray(frame, np.uint8))

    try:
        with imageio.get_writer(unfinished, **settings) as writer:
            yield add
        unfinished.replace(path)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        unfinished.unlink(missing_ok=True)
    if is_gif and count > GIF_FRAMES:
        notice(
            f"{path} holds the first {GIF_FRAMES:,} of {count:,} frames. An .mp4 holds them all."
        )
