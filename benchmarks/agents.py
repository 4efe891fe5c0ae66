"""Do several agents learn, and what does each one cost? Prints a table for each part.

python benchmarks/agents.py [spread] [continuous] [spaces] [tictactoe] [scaling] [--seeds 0 1 2]
"""

import argparse
import sys
import time

import numpy as np
from gymnasium import spaces

import canter
from canter.config.presets import run_defaults

SPREAD = "mpe2.simple_spread_v4:parallel_env"
SPEAKER_LISTENER = "mpe2.simple_speaker_listener_v4:parallel_env"
TICTACTOE = "pettingzoo:classic/tictactoe_v3"
QUIET = {"eval_every": 0, "progress": False, "workers": 0, "threads": 1}
EPISODES = 100


def interval(values) -> tuple[float, float]:
    """The mean's 95% interval: Student's, over training seeds or a random policy's episodes."""
    from scipy import stats  # mpe2 brings it

    return stats.t.interval(0.95, len(values) - 1, np.mean(values), stats.sem(values))


def beats_random(env: str, algorithms: list[str], seeds: list[int], **env_kwargs) -> bool:
    random = canter.evaluate("random", env, 1000, env_kwargs=env_kwargs).returns
    ceiling = interval(random)[1]
    print(f"\n{env} {env_kwargs or ''}\n")
    print("| algorithm | steps | score of each seed | mean [95%] |\n|---|---|---|---|")
    print("| random | | | {:.1f} [{:.1f}, {:.1f}] |".format(random.mean(), *interval(random)))
    met = True
    for name in algorithms:
        settings = {**QUIET, "env_kwargs": env_kwargs, "eval_episodes": EPISODES}
        runs = [canter.train(name, env, seed=seed, **settings) for seed in seeds]
        scores = [run.score.mean for run in runs]
        low, high = interval(scores)
        met &= low > ceiling
        each, mean = ", ".join(f"{x:.1f}" for x in scores), np.mean(scores)
        row = f"| {name} | {runs[0].steps:,} | {each} | {mean:.1f} [{low:.1f}, {high:.1f}] |"
        print(row, flush=True)
    return met


def refereed_tictactoe():
    """Without the wrapper that ends a game at an illegal move, such a move raises an error."""
    from pettingzoo.classic.tictactoe.tictactoe import raw_env

    return raw_env()


def tictactoe(seeds: list[int]) -> bool:
    print(
        "\nTic-tac-toe by self-play, then 1,000 games against a random player, 500 on each side\n"
    )
    print("| seed | steps | wins | losses | first: W-D-L | second: W-D-L |\n" + "|---" * 6 + "|")
    met = True
    for seed in seeds:
        algorithm = canter.preset("dqn", TICTACTOE)
        settings = {**run_defaults("dqn", TICTACTOE), **QUIET, "eval_episodes": 0}
        run = canter.train(algorithm, refereed_tictactoe, seed=seed, self_play=True, **settings)
        results = canter.arena({"ours": run, "random": "random"}, refereed_tictactoe, 1000)
        record = results.record("ours", "random")
        met &= record.win_rate.value >= 0.8 and record.loss_rate.value <= 0.03
        rates = ["{:.1%} [{:.1%}, {:.1%}]".format(*x) for x in (record.win_rate, record.loss_rate)]
        by_side = [results.record("ours", "random", side) for side in results.sides]
        counts = [f"{r.wins}-{r.draws}-{r.losses}" for r in by_side]
        print("|", " | ".join([str(seed), f"{run.steps:,}", *rates, *counts]), "|", flush=True)
    return met


class Crowd:
    """A game whose own step costs next to nothing, so that all the time is the library's."""

    def __init__(self, agents: int) -> None:
        self.possible_agents = [f"agent_{k}" for k in range(agents)]
        self._obs = dict.fromkeys(self.possible_agents, np.ones(18, np.float32))
        self._rewards = dict.fromkeys(self.possible_agents, 1.0)
        self._flags = [dict.fromkeys(self.possible_agents, flag) for flag in (False, True)]
        self._state = np.ones(54, np.float32)

    def observation_space(self, agent: str) -> spaces.Box:
        return spaces.Box(-1, 1, (18,))

    def action_space(self, agent: str) -> spaces.Discrete:
        return spaces.Discrete(5)

    def state(self):
        return self._state

    def reset(self, seed=None, options=None):
        self.agents, self._t = self.possible_agents, 0
        return self._obs, {}

    def step(self, actions):
        self._t += 1
        if over := self._t == 25:
            self.agents = []
        return self._obs, self._rewards, self._flags[False], self._flags[over], {}


class Stopwatch:
    """The process's CPU time for each step, once the first updates have been traced."""

    def __init__(self, warm_up: int) -> None:
        self.warm_up, self.marks = warm_up, []

    def on_round(self, context) -> None:
        if context.step >= self.warm_up:
            self.marks.append((time.process_time(), context.step))

    @property
    def microseconds(self) -> float:
        (began, first), (ended, last) = self.marks[0], self.marks[-1]
        return 1e6 * (ended - began) / (last - first)


def scaling() -> bool:
    counts, met = (3, 10, 30), True
    print("\nCPU time for each env step, in µs, with updates, 8 envs and each preset's options\n")
    print("| algorithm |", " | ".join(f"{k} agents" for k in counts), "| 30 over 3 |")
    print("|---" * 5 + "|")
    for name in ("ppo", "mappo", "qmix"):
        times = []
        for count in counts:
            watch = Stopwatch(1600)
            settings = {**QUIET, "eval_episodes": 0, "compile": "traced", "callbacks": [watch]}
            kwargs = {"env_kwargs": {"agents": count}, "n_envs": 8, "steps": 4800}
            canter.train(canter.preset(name, SPREAD), Crowd, **kwargs, **settings)
            times.append(watch.microseconds)
        met &= times[-1] / times[0] <= counts[-1] / counts[0]
        shown = " | ".join(f"{x:.0f}" for x in times)
        print(f"| {name} | {shown} | {times[-1] / times[0]:.1f}× |", flush=True)
    return met


PARTS = {
    "spread": lambda seeds: beats_random(SPREAD, ["mappo", "ppo", "qmix"], seeds),
    "continuous": lambda seeds: beats_random(SPREAD, ["sac"], seeds, continuous_actions=True),
    "spaces": lambda seeds: beats_random(SPEAKER_LISTENER, ["mappo"], seeds),
    "tictactoe": tictactoe,
    "scaling": lambda seeds: scaling(),
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)}; by default all")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)!r}")
    return int(not all([PARTS[part](arguments.seeds) for part in arguments.parts or PARTS]))  # noqa: C419


if __name__ == "__main__":
    sys.exit(main())
