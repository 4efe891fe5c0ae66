"""Systems that call a live agent, and a look at what reaches its buffer."""

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Discrete

import canter
from canter.core.seeds import episode_seed

OBS, PUSH, CHOICE = Box(-np.inf, np.inf, (2,)), Box(-2, 2, (1,)), Discrete(3)
QUICK = {"compile": False}


def replaying(kind=canter.DQN, starts=8, **options):
    small = {"hidden": (8,), "batch_size": 8, "buffer_size": 2000}
    return kind(learning_starts=starts, random_steps=min(starts, 8), **small | options)


def on_policy(kind=canter.PPO, **options):
    more = {"batch_size": 8, "epochs": 1} if kind in (canter.PPO, canter.PQN) else {}
    return kind(**{"hidden": (8,), "rollout_steps": 16, **more, **options})


def idle(action=CHOICE, steps=1000, obs=OBS, **settings):
    """It stores, and never updates."""
    algorithm = replaying(canter.DQN if action == CHOICE else canter.SAC, 10**6)
    return canter.LiveAgent(algorithm, obs, action, steps=steps, **QUICK, **settings)


def at(stream, time):
    return np.array([stream, time], np.float32)


def buffer_of(agent):
    return agent._learning._trainer.loop.trainees[0].data


def stored(agent):
    return buffer_of(agent).state_dict()["rows"]["replay"]


def weights(policy):
    return {name: x.numpy().tobytes() for name, x in policy.state_dict().items()}


def play(agent, env_id, seed=0):
    """The episodes that ``train`` would play with that seed."""
    env = gym.make(env_id) if isinstance(env_id, str) else env_id
    for episode in range(10**6):
        obs, info = env.reset(seed=episode_seed(seed, 0, episode))
        is_over = False
        while not is_over:
            if agent.done:
                return
            action = agent.act(obs, info.get("action_mask"))
            obs, reward, terminated, truncated, info = env.step(action)
            agent.observe(reward, obs, terminated, truncated, info)
            is_over = terminated or truncated


def busy_day(seed, length, masks=False):
    """Calls of every kind, in streams that come and go. Each takes the agent.

    A stream observes its number and its time. Its reward is a function of those, and it terminates
    only at a time that is a multiple of 7.
    """
    rng, calls = np.random.default_rng(seed), []
    times, acted, owed, tickets, numbers = {}, set(), [], {}, iter(range(10**6))

    def defer(agent, key, time, ends):
        tickets[key, time] = agent.defer(at(key, time + 1), *ends, key=("job", key))

    while len(calls) < length:
        if len(times) < 4:
            times[next(numbers)] = 0
        key, draw = int(rng.choice([*times])), rng.random()
        time, name = times[key], ("job", key)
        if draw < 0.2 and owed:
            late = owed.pop(rng.integers(len(owed)))
            if draw < 0.02:
                calls.append(lambda a, x=late: a.drop(ticket=tickets[x]))
            else:
                calls.append(lambda a, x=late: a.reward(tickets[x], pay(*x)))
        elif draw > 0.98:
            calls.append(lambda a, k=name: a.drop(k))
            del times[key]
        elif key not in acted:
            mask = legal(key, time) if masks else None
            calls.append(lambda a, x=(key, time), m=mask, k=name: a.act(at(*x), m, key=k))
            acted.add(key)
        else:
            ends = (time + 1) % 7 == 0 and rng.random() < 0.5, rng.random() < 0.05
            if rng.random() < 0.3:
                calls.append(lambda a, x=(key, time, ends): defer(a, *x))
                owed.append((key, time))
            else:
                outcome = pay(key, time), at(key, time + 1), *ends
                calls.append(lambda a, x=outcome, k=name: a.observe(*x, key=k))
            acted.remove(key)
            times[key] += 1
            if any(ends):
                del times[key]
    return calls


def pay(stream, time):
    return (stream * 16 + time) / 64


def legal(stream, time):
    return np.arange(3) != (stream + time) % 3
