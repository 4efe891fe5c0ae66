import gymnasium as gym
import numpy as np
import pytest
import torch

from canter.core.errors import UsageError
from canter.evaluation.rendering import watch
from canter.evaluation.video import Pictures, recording

RGB = np.random.default_rng(0).integers(256, size=(6, 5, 3), dtype=np.uint8)
GRAY = RGB[..., :1].repeat(3, 2)


@pytest.mark.parametrize(
    ("frame", "wanted"),
    [
        (RGB, RGB),
        (RGB / 255, RGB),
        (RGB.astype(np.float32), RGB),
        (RGB.tolist(), RGB),
        (RGB.astype(np.uint16) * 257, RGB),
        (RGB > 99, 255 * (RGB > 99)),
        (RGB[..., 0], GRAY),
        (RGB[..., :1] / 255, GRAY),
        (np.dstack([RGB / 255, np.ones((6, 5))]), RGB),
        (RGB.transpose(2, 0, 1), RGB),
        (torch.tensor(RGB[None] / 255, requires_grad=True), RGB),
        (np.full((2, 2, 3), [-0.1, np.nan, 1.01]), np.full((2, 2, 3), [0, 0, 255])),
    ],
)
def test_any_kind_of_frame_gives_its_picture(frame, wanted):
    np.testing.assert_array_equal(Pictures()(frame), wanted.astype(np.uint8), strict=True)


def test_a_dark_frame_keeps_the_scale_of_those_before():
    pictures = Pictures()
    assert [pictures(np.full((2, 2), x)).max() for x in (200.0, 1.0)] == [200, 1]


@pytest.mark.parametrize("frame", [None, "text", np.zeros((5, 5, 7)), np.zeros(9)])
def test_what_is_no_picture_is_refused(frame):
    with pytest.raises(UsageError, match="gave no picture"):
        Pictures()(frame)


@pytest.mark.extras
@pytest.mark.parametrize(("suffix", "zoom", "error"), [("gif", 1, 1), ("mp4", 14, 12)])
def test_a_video_of_minatar_shows_the_game(suffix, zoom, error, tmp_path):
    import imageio.v2 as imageio

    seen, path = [], tmp_path / f"game.{suffix}"

    class Seen(gym.Wrapper):
        def render(self):
            seen.append(self.env.render())
            return seen[-1]

    watch(lambda obs: 0, "MinAtar/Breakout-v1", video=str(path), wrappers=[Seen], max_steps=5)
    frames = np.array([frame[..., :3] for frame in imageio.mimread(path)])
    cells = frames[:, zoom // 2 :: zoom, zoom // 2 :: zoom]
    np.testing.assert_allclose(cells, 255 * np.array(seen), atol=error)


@pytest.mark.extras
@pytest.mark.parametrize("suffix", ["gif", "mp4"])
def test_a_long_video_with_odd_sides_holds_every_frame(suffix, tmp_path):
    import imageio_ffmpeg

    with recording(path := tmp_path / f"long.{suffix}", 25) as add:
        for step in range(2100):
            add(np.full((3, 129, 3), step % 256, np.uint8))
    assert imageio_ffmpeg.count_frames_and_secs(str(path))[0] == 2100


@pytest.mark.extras
def test_frames_that_change_their_size_leave_no_file(tmp_path):
    with (
        pytest.raises(UsageError, match="frames go from"),
        recording(tmp_path / "a.mp4", 25) as add,
    ):
        add(RGB)
        add(RGB[:5])
    assert not list(tmp_path.iterdir())
