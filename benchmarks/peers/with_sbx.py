"""The workloads on SBX, which is Stable-Baselines3's interface over JAX."""

from peers import with_sb3, workloads
from peers.workloads import Stopwatch, Workload


def run(workload: Workload, stopwatch: Stopwatch, threads: int) -> int:
    """Train until the stopwatch has its reading. Returns the number of trained weights."""
    workloads.confine_jax(threads)
    import jax
    import sbx
    import torch

    # PyTorch only carries batches here, and its idle threads would spin against JAX's.
    torch.set_num_threads(1)
    model = with_sb3.build(sbx, workload, getattr(jax.nn, workload.activation))
    names = [
        name for name in ("qf_state", "vf_state", "actor_state") if hasattr(model.policy, name)
    ]
    with_sb3.learn(model, stopwatch, lambda: int(getattr(model.policy, names[0]).step))
    trees = [getattr(model.policy, name).params["params"] for name in names]
    if workload.is_atari and workload.algorithm == "ppo":  # it shares a CNN by copying it over
        trees[0] = {name: part for name, part in trees[0].items() if "CNN" not in name}
    return sum(weight.size for weight in jax.tree.leaves(trees))
