import numpy as np
import pytest
from gymnasium import spaces

import canter
from canter.config.config import make_config
from canter.core.gym_spaces import to_space
from canter.core.specs import EnvSpec
from canter.engine import backends
from canter.run.resources import choose_resources

VECTORS, IMAGES = spaces.Box(-1, 1, (4,)), spaces.Box(0, 255, (4, 84, 84), np.uint8)
SMALL = {"hidden": (64, 64), "batch_size": 64, "learning_starts": 0, "updates_per_step": 1}


@pytest.mark.parametrize(
    ("algorithm", "obs", "backend_by_steps"),
    [
        (canter.DQN, VECTORS, {50: "eager", 100: "traced", 1_500: "traced", 2_000: "inductor"}),
        (canter.SAC, VECTORS, {700: "traced", 1_000: "inductor"}),
        (canter.DQN, IMAGES, {150: "traced", 300: "inductor"}),
    ],
)
def test_auto_compiles_sooner_where_updates_cost_more(
    algorithm, obs, backend_by_steps, monkeypatch
):
    monkeypatch.setattr(backends, "missing_compiler", lambda: None)
    spec = EnvSpec(to_space(obs), to_space(VECTORS))
    for steps, backend in backend_by_steps.items():
        config = make_config(algorithm(**SMALL), "CartPole-v1", {"steps": steps, "device": "cpu"})
        assert choose_resources(config, spec).backend == backend
