"""Whatever an env's ``render()`` gives, as the frames of a GIF or an MP4."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from canter.core.errors import StorageError, UsageError, require
from canter.storage.files import make_folder, replace, write_error

_CHANNELS = (1, 3, 4)
_LEAST_SIDE = 128
"""An MP4 keeps one colour for four pixels, so a smaller picture is enlarged."""
_GIF_RATE = 50
"""Viewers slow down a GIF whose frames are shorter than this allows."""
# A palette for each frame, so that none has to wait in memory for the last.
_PALETTES = "split[a][b];[a]palettegen=stats_mode=single[p];[b][p]paletteuse=new=1:dither=none"


class Pictures:
    """Frames to bytes [H, W, 3]. Numbers go from 0 to 1, to 255 or to 65,535."""

    def __init__(self) -> None:
        self._white = 1  # it only rises, so that a dark frame is not taken for one of fractions

    def __call__(self, frame: Any) -> NDArray[np.uint8]:
        pixels = _channels_last(frame)
        if pixels.dtype != np.uint8:
            fractions = pixels.dtype.kind in "fb"
            pixels = np.nan_to_num(pixels.astype(np.float32), posinf=0, neginf=0)
            largest = pixels.max()
            white = 1 if fractions and largest < 2 else 255 if largest < 512 else 65_535
            self._white = max(self._white, white)
            pixels = (pixels * (255 / self._white)).round().clip(0, 255).astype(np.uint8)
        return np.broadcast_to(pixels[..., :3], (*pixels.shape[:2], 3))


def _channels_last(frame: Any) -> Any:
    pixels = np.asarray(frame.detach().cpu() if hasattr(frame, "detach") else frame)
    if pixels.ndim == 4 and len(pixels) == 1:  # a batch of one env
        pixels = pixels[0]
    if pixels.ndim == 2:
        pixels = pixels[..., None]
    if pixels.ndim == 3 and pixels.shape[2] not in _CHANNELS:
        pixels = np.moveaxis(pixels, 0, 2)
    if pixels.ndim != 3 or pixels.shape[2] not in _CHANNELS or pixels.dtype.kind not in "biuf":
        found = f"an array of shape {np.shape(frame)}" if pixels.ndim else f"{frame!r:.40}"
        raise UsageError(
            f"the env's render() gave no picture, but {found}. Support render_mode='rgb_array'."
        )
    return pixels


@contextmanager
def recording(path: Path, rate: float) -> Iterator[Callable[[Any], None]]:
    """A function that adds a frame. The file appears once all are written."""
    ffmpeg = require("imageio_ffmpeg", "video")
    make_folder(path.absolute().parent)
    unfinished = path.absolute().with_name(f".{os.getpid()}-{path.name}")
    pictures, stack = Pictures(), ExitStack()
    writers: dict[tuple[int, ...], Any] = {}  # one, which the first frame's size opens

    def add(frame: Any) -> None:
        picture = pictures(frame)
        size = picture.shape[1::-1]
        if not writers:
            settings = _settings(path, size, rate)
            writer = ffmpeg.write_frames(str(unfinished), size, macro_block_size=1, **settings)
            writers[size] = stack.enter_context(closing(writer))
            next(writer)
        if size not in writers:
            raise UsageError(f"the env's frames go from {min(writers)} pixels to {size}. Keep one.")
        writers[size].send(picture.tobytes())

    try:
        with stack:
            yield add
        if not unfinished.is_file() or not unfinished.stat().st_size:
            raise StorageError(f"cannot write {path}: FFmpeg made nothing of the env's frames.")
        replace(unfinished, path)
    except OSError as error:
        raise write_error(path, error) from error
    finally:
        unfinished.unlink(missing_ok=True)


def _settings(path: Path, size: tuple[int, ...], rate: float) -> dict[str, Any]:
    if path.suffix.lower() == ".gif":
        gif = {"codec": "gif", "pix_fmt_out": "pal8", "quality": None}
        return {**gif, "fps": min(rate, _GIF_RATE), "output_params": ["-vf", _PALETTES]}
    zoom = 2 * -(-_LEAST_SIDE // (2 * max(size))) if max(size) < _LEAST_SIDE else 1
    # H.264 takes only even sides.
    filters = f"scale=iw*{zoom}:ih*{zoom}:flags=neighbor,pad=ceil(iw/2)*2:ceil(ih/2)*2"
    return {"fps": rate, "output_params": ["-vf", filters]}
