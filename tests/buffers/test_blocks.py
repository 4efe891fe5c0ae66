import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from canter import ReplayBuffer, RolloutBuffer
from canter.core.batches import Block, Decision, Episode, each_array
from canter.core.schedules import Clock
from canter.core.specs import EnvSpec, Space
from canter.training.collector import Router

BUFFERS = {
    "rollout": RolloutBuffer,
    "replay": lambda spec: ReplayBuffer(spec, 10),
    "compact": lambda spec: ReplayBuffer(spec, 10, compact=True),
}


def random_block(rng, count, n_envs, mask, state, as_array):
    """With a row to spare, which must not be read."""

    def column(*shape):
        return as_array(rng.random((count + 1, n_envs, *shape), np.float32))

    terminated, truncated = column() < 0.15, column() < 0.15
    ended = np.asarray(terminated | truncated)[:count]
    episodes = {
        row: [Episode(int(env), row, 1) for env in np.flatnonzero(flags)]
        for row, flags in enumerate(ended)
        if flags.any()
    }
    masks = (column(3) < 0.5, column(3) < 0.5) if mask else (None, None)
    extras = {name: column() for name in ("cost", "rare") if rng.random() < 0.3}
    columns = (column(2),), (), column(), (column(2),), terminated, truncated, *masks
    decision = Decision(column(1), (column(state), column(state)) if state else ())
    return Block(count, *columns, episodes, extras), decision


@settings(max_examples=60, derandomize=True)
@given(
    kind=st.sampled_from(list(BUFFERS)),
    counts=st.lists(st.sampled_from([1, 1, 2, 5, 40]), min_size=1, max_size=5),
    n_envs=st.integers(1, 3),
    mask=st.booleans(),
    state=st.sampled_from([0, 2]),
    as_array=st.sampled_from([np.asarray, torch.from_numpy]),
    seed=st.integers(0, 99),
)
def test_a_block_is_its_steps_added_one_by_one(kind, counts, n_envs, mask, state, as_array, seed):
    action = Space("discrete", (), "int64", low=0, high=2)
    spec = EnvSpec(Space("box", (2,)), action, n_envs, "info" if mask else None)

    def outcome(in_bulk):
        rng, buffer, heard = np.random.default_rng(seed), BUFFERS[kind](spec), []
        buffer.reserve_state(state)
        router = Router(Clock(ranks=2), [buffer])
        router.takes_blocks = in_bulk
        router.listener = lambda episodes, extras: heard.append(
            (router.clock.step, list(episodes), {k: x.tolist() for k, x in extras.items()})
        )
        for count in counts:
            block, decision = random_block(rng, count, n_envs, mask, state, as_array)
            router.add_block(block, [decision])
            if rng.random() < 0.2:
                router.cut()
            if rng.random() < 0.3:
                buffer.clear()
        assert router.clock.step == 2 * n_envs * sum(counts)
        return heard, each_array(lambda x: np.asarray(x).tolist(), buffer.state_dict())

    assert outcome(True) == outcome(False)
