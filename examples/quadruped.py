"""A quadruped learns to follow velocity commands, and is filmed doing so.

python examples/quadruped.py [--steps 2000000] [--out runs/quadruped]

It needs the `mujoco` and `video` extras, and with no display, OSMesa (Debian's libosmesa6).
"""

import argparse
import os
import sys
from pathlib import Path

if __name__ == "__main__" and sys.platform == "linux" and "DISPLAY" not in os.environ:
    os.environ.setdefault("MUJOCO_GL", "osmesa")

import imageio_ffmpeg
import mujoco
import numpy as np
from quadruped_env import DT, EPISODE, PLACE, Quadruped, mirror

import canter

PPO = canter.PPO(
    actor_keys=["policy"],
    critic_keys=["critic"],
    hidden=(128, 128),
    activation="elu",
    orthogonal_init=False,
    rollout_steps=24 * 256,
    batch_size=6 * 256,
    epochs=5,
    lr=1e-3,
    desired_kl=0.03,
    symmetry=mirror,
    gamma=0.97,
    gae_lambda=0.9,
    log_std=0.0,
    entropy_coef=0.002,
    value_coef=1.0,
    value_clip=0.2,
    max_grad_norm=1.0,
    separate_grad_norms=True,
    optimizer_eps=1e-8,
    normalize_reward=False,
)
STEPS = 2_000_000
ERRORS = ["speed_error", "turn_error"]
TOUR = [(0.9, 0, 0), (0, 0, 1), (0, 0.5, 0), (-0.7, 0, 0), (0.7, 0, -0.8), (0, 0, 0)]
"""The film's commands, which share one episode."""


def tracking(act, robots=256, seed=10_000):
    """One episode's time for each of many robots: the mean return and errors, and all falls."""
    env, totals = Quadruped(robots), dict.fromkeys(["return", *ERRORS, "falls"], 0.0)
    obs, _ = env.reset(seed=seed)
    for _ in range(EPISODE):
        obs, reward, fallen, _, info = env.step(act(obs))
        totals["return"] += float(reward.mean())
        totals["falls"] += int(fallen.sum())
        for name in ERRORS:
            totals[name] += float(info[name].mean()) / EPISODE
    return totals


def stand_still(obs):
    return np.zeros((len(obs["policy"]), 12))


def film(act, path, size=(480, 320)):
    """The green arrow is the commanded velocity, and the blue one at the nose the turn."""
    env = Quadruped(1)
    obs, _ = env.reset(seed=0)
    data, camera = mujoco.MjData(env.model), mujoco.MjvCamera()
    camera.distance, camera.elevation, camera.azimuth = 1.6, -25, 120
    video = imageio_ffmpeg.write_frames(str(path), size, fps=0.5 / DT)
    next(video)
    with mujoco.Renderer(env.model, *size[::-1]) as renderer:
        for step in range(EPISODE - 1):
            env.state["command"][0] = forward, left, turn = TOUR[step * len(TOUR) // EPISODE]
            obs = env.step(act(obs))[0]
            if step % 2:
                continue
            physics = env.state["physics"][0]
            mujoco.mj_setState(env.model, data, physics, mujoco.mjtState.mjSTATE_FULLPHYSICS)
            mujoco.mj_forward(env.model, data)
            camera.lookat[:] = *physics[PLACE][:2], 0.25
            renderer.update_scene(data, camera)
            draw_arrow(renderer.scene, data, (0, 0, 0.15), (forward, left, 0), (0.1, 0.7, 0.2, 1))
            draw_arrow(renderer.scene, data, (0.25, 0, 0.15), (0, turn / 2, 0), (0.1, 0.3, 0.9, 1))
            video.send(renderer.render())
    video.close()


def draw_arrow(scene, data, start, vector, colour):
    """Both are in the trunk's frame."""
    trunk, geom = data.body("trunk"), scene.geoms[scene.ngeom]
    ends = trunk.xpos + np.cumsum([start, vector], 0) @ trunk.xmat.reshape(3, 3).T
    kind, nothing = mujoco.mjtGeom.mjGEOM_ARROW, np.zeros(3)
    mujoco.mjv_initGeom(geom, kind, nothing, nothing, np.eye(3).ravel(), np.float32(colour))
    mujoco.mjv_connector(geom, kind, 0.015, *ends)
    scene.ngeom += any(vector)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=STEPS)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/quadruped"))
    arguments = parser.parse_args(argv)
    settings = {"step_keys": ERRORS, "eval_episodes": 0, "compile": True, "if_exists": "resume"}
    run = canter.train(PPO, Quadruped, **settings, **vars(arguments))
    for name, act in (("standing still", stand_still), ("trained", run.policy.act)):
        print(f"{name:>14}:", *(f" {key} {x:.3g}" for key, x in tracking(act).items()))
    film(run.policy.act, video := arguments.out / "quadruped.mp4")
    print(f"video: {video}")
    return run


if __name__ == "__main__":
    main()
