import gymnasium as gym
import numpy as np
import pytest

import canter
from canter.cli.main import main
from canter.core.seeds import TRAINING_SEEDS
from canter.run.record import record


class Corridor(gym.Env):
    """Counts to 3, where it terminates if its seed is even. The mask follows the count."""

    observation_space = gym.spaces.Box(0, 3, (1,))
    action_space = gym.spaces.Discrete(4, start=10)
    seeds = []

    def reset(self, *, seed=None, options=None):
        self.seeds.append(seed)
        self.count, self.dies = 0, seed % 2 == 0
        return self._show()

    def step(self, action):
        self.count += 1
        obs, info = self._show()
        end = self.count == 3
        return obs, float(action), end and self.dies, end and not self.dies, info

    def _show(self):
        return np.float32([self.count]), {"action_mask": np.arange(4) == self.count}


def legal(obs, mask):
    return 10 + mask.argmax()


def test_a_recording_holds_what_the_env_saw_and_took():
    Corridor.seeds.clear()
    data = record(legal, Corridor, episodes=11)
    seeds = np.array(Corridor.seeds[-11:])
    assert len(set(seeds)) == 11 and all(int(seed) in TRAINING_SEEDS for seed in seeds)
    assert data.action[0].tolist() == data.reward.tolist() == [10, 11, 12] * 11
    assert data.next_obs[0][:, 0].tolist() == data.next_mask[:].argmax(1).tolist() == [1, 2, 3] * 11
    assert data.mask[:].argmax(1).tolist() == [0, 1, 2] * 11
    assert (data.terminated[2::3] == (seeds % 2 == 0)).all()
    assert (data.truncated[2::3] == (seeds % 2 == 1)).all()


@pytest.mark.parametrize("steps", [1, 2, 3, 7, 26])
def test_a_step_budget_is_exact_and_ends_no_episode(steps):
    data = record(legal, Corridor, steps=steps)
    assert len(data) == steps and data.returns.tolist() == [33] * (steps // 3)


def test_a_capped_episode_is_truncated(notices):
    data = record(legal, Corridor, episodes=2, max_steps=2)
    assert data.truncated.tolist() == [False, True] * 2 and "2 episodes did not end" in notices[0]


def test_refusals_come_before_any_play(tmp_path):
    Corridor.seeds.clear()
    (tmp_path / "precious").write_text("data")
    for settings, message in [
        ({"out": tmp_path}, "never overwrites"),
        ({"out": tmp_path / "precious/below"}, "cannot write"),
        ({"steps": 5, "episodes": 5}, "Choose one"),
        ({"steps": 0}, "at least 1"),
    ]:
        with pytest.raises(canter.CanterError, match=message):
            record(legal, Corridor, **settings)
    assert not Corridor.seeds


def test_the_command_records_a_run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    quick = {"steps": 1, "n_envs": 1, "eval_episodes": 0, "compile": False, "progress": False}
    run = canter.train(canter.SAC(hidden=(8,), buffer_size=10), "Pendulum-v1", out="run", **quick)

    def recorded(out, *flags, policy="run"):
        short = ["--env-kwargs", "max_episode_steps=10", "g=9.0"]
        assert main(["record", "--steps", "25", policy, out, *flags, *short]) == 0
        return canter.Dataset.load(out)

    data = recorded("a")
    assert "wrote 25 transitions to a: 2 whole episodes" in capsys.readouterr().out
    assert data.action[0][3] == pytest.approx(run.policy.act(np.array(data.obs[0][3])), abs=1e-5)
    same = recorded("b", "--env", "Pendulum-v1", policy="run/policy.safetensors")
    assert same.fingerprint() == data.fingerprint() != recorded("c", "--seed", "1").fingerprint()
    noisy = recorded("d", "--no-deterministic")
    assert (noisy.obs[0][0] == data.obs[0][0]).all() and noisy.action[0][0] != data.action[0][0]
    assert main(["record", "run", "e", "--steps", "2", "--step-keys", "cost"]) == 2
    assert "step key 'cost'" in capsys.readouterr().err
    assert main(["record", "run", "a"]) == main(["record", "run"]) == 2
    assert main(["record", "--help"]) == 0 and "RUN_FOLDER OUT" in capsys.readouterr().out


class Priced(Corridor):
    """A toll is due at the second step, and a fine at the last of some episodes."""

    def step(self, action):
        *outcome, info = super().step(action)
        terms = {"toll": 2} if self.count == 2 else {"fine": 5} if outcome[2] else {}
        return *outcome, info | {"terms": terms}


def test_step_keys_are_recorded_and_a_mistyped_one_is_refused():
    data = record(legal, Priced, steps=20, step_keys=["terms/*"])
    assert data.extras["terms/toll"].tolist() == ([0, 2, 0] * 7)[:20]
    assert (data.extras["terms/fine"] == 5 * data.terminated).all() and data.truncated.any()
    with pytest.raises(canter.UsageError, match="Did you mean 'terms/toll'"):
        record(legal, Priced, episodes=1, step_keys=["terms/tol"])
