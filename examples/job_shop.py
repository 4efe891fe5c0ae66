"""A SimPy model that calls the agent: to which machine should each job go?

    python examples/job_shop.py          # the cost since the last job is the reward
    python examples/job_shop.py --late   # four shops at once, and each job pays when it is done

There is no thread: the agent is called from inside the simulation. Stop it at any moment, and it
goes on when it is run again. ``ShopEnv`` is the same model as a Gymnasium env, to score it in.
"""

import sys

import gymnasium as gym
import numpy as np
import simpy

import canter

SPEEDS = np.array([[1.0, 0.3], [0.3, 1.0], [0.5, 0.5]])
"""Of each machine, for each kind of job."""
ARRIVAL_RATE = 1.2
JOBS_IN_A_SHIFT = 200
OBSERVATIONS = gym.spaces.Box(0, np.inf, (5,))
ACTIONS = gym.spaces.Discrete(len(SPEEDS))


class Shop:
    """``on_arrival`` is called for each job, which then waits for ``send``."""

    def __init__(self, sim, rng, on_arrival):
        self.sim, self.rng, self.on_arrival = sim, rng, on_arrival
        self.machines = [simpy.Resource(sim) for _ in SPEEDS]
        self.jobs = self.present = 0
        self._cost, self._counted_at = 0.0, sim.now
        self.shift = sim.process(self._arrivals())

    def _arrivals(self):
        while not self.is_over:
            yield self.sim.timeout(self.rng.exponential(1 / ARRIVAL_RATE))
            self.kind, self.size = self.rng.integers(2), self.rng.exponential()
            self.jobs += 1
            self.on_arrival(self)

    @property
    def is_over(self):
        """The job after a shift's last is only seen."""
        return self.jobs > JOBS_IN_A_SHIFT

    def observation(self):
        queues = [machine.count + len(machine.queue) for machine in self.machines]
        return np.array([*queues, self.kind, self.size], np.float32)

    def send(self, machine):
        """Returns the job's process, whose value is the time that it took."""
        return self.sim.process(self._job(machine, self.size / SPEEDS[machine, self.kind]))

    def _job(self, machine, work):
        arrived = self._count(+1)
        with self.machines[machine].request() as turn:
            yield turn
            yield self.sim.timeout(work)
        return self._count(-1) - arrived

    def _count(self, change):
        self._cost += self.present * (self.sim.now - self._counted_at)
        self.present, self._counted_at = self.present + change, self.sim.now
        return self.sim.now

    def take_cost(self):
        """The time that jobs have spent in the shop since the last call."""
        self._count(0)
        cost, self._cost = self._cost, 0.0
        return cost


def run_shift(agent, rng):
    def on_arrival(shop):
        obs = shop.observation()
        if shop.jobs > 1:
            agent.observe(-shop.take_cost(), obs, truncated=shop.is_over)
        if not shop.is_over:
            shop.send(agent.act(obs))

    sim = simpy.Environment()
    sim.run(Shop(sim, rng, on_arrival).shift)


def run_shifts_with_late_rewards(agent, rng, shops=4):
    """A job's reward is known when it leaves: after later jobs have come, and maybe gone."""
    sim, sent = simpy.Environment(), {}

    def pay(ticket, job):
        agent.reward(ticket, -(yield job))

    def on_arrival(shop):
        obs, key = shop.observation(), everyone.index(shop)
        if shop.jobs > 1:
            sim.process(pay(agent.defer(obs, truncated=shop.is_over, key=key), sent[key]))
        if not shop.is_over:
            sent[key] = shop.send(agent.act(obs, key=key))

    everyone = [Shop(sim, rng, on_arrival) for _ in range(shops)]
    sim.run()


class ShopEnv(gym.Env):
    observation_space, action_space = OBSERVATIONS, ACTIONS

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.sim = simpy.Environment()
        self.shop = Shop(self.sim, self.np_random, lambda shop: self.arrival.succeed())
        return self._next_job(), {}

    def step(self, action):
        self.shop.send(action)
        return self._next_job(), -self.shop.take_cost(), False, self.shop.is_over, {}

    def _next_job(self):
        self.arrival = self.sim.event()
        self.sim.run(self.arrival)
        return self.shop.observation()


def train_live(algorithm, late=False, seed=0, **settings):
    with canter.LiveAgent(algorithm, OBSERVATIONS, ACTIONS, seed=seed, **settings) as agent:
        for ticket in agent.tickets:  # of jobs in a simulation that was stopped
            agent.drop(ticket=ticket)
        rng = np.random.default_rng([seed, agent.step])
        while not agent.done:
            (run_shifts_with_late_rewards if late else run_shift)(agent, rng)
    return agent.policy


if __name__ == "__main__":
    is_late = "--late" in sys.argv
    out = "runs/job-shop" + "-late" * is_late
    policy = train_live("ppo", is_late, steps=60_000, out=out, if_exists="resume", progress=True)
    print("learned:       ", canter.evaluate(policy, ShopEnv, episodes=100))
    print("shortest queue:", canter.evaluate(lambda obs: obs[:3].argmin(), ShopEnv, episodes=100))
