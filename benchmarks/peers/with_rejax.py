"""PPO on Rejax, in gymnax's form of the env."""

from typing import Any

from peers import workloads
from peers.workloads import Stopwatch, Workload


def make_env(name: str) -> Any:
    """Rejax expects one flag for an episode's end, where gymnax 1.1 gives two."""
    import gymnax

    class OneFlag(type(gymnax.make(name)[0])):
        def step(self, *arguments: Any) -> Any:
            obs, state, reward, *flags, info = super().step(*arguments)
            return obs, state, reward, flags[0] | flags[-1], info

    return OneFlag()


def build(workload: Workload, threads: int | None, **settings: Any) -> Any:
    workloads.confine_jax(threads)
    import rejax

    return rejax.PPO.create(
        env=make_env(workload.original),
        agent_kwargs={"hidden_layer_sizes": workload.hidden, "activation": workload.activation},
        learning_rate=workloads.LR,
        max_grad_norm=workloads.MAX_GRAD_NORM,
        num_envs=workload.n_envs,
        num_steps=workload.rollout_steps // workload.n_envs,
        num_minibatches=workload.rollout_steps // workload.batch_size,
        num_epochs=workload.epochs,
        clip_eps=workload.value_clip,  # one number clips both the ratio and the value
        ent_coef=workload.entropy_coef,
        **settings,
    )


def run(workload: Workload, stopwatch: Stopwatch, threads: int | None) -> int:
    """Train until the stopwatch has its reading. Returns the number of trained weights."""
    ppo, rounds = build(workload, threads), workload.report_every // workload.rollout_steps
    import jax

    @jax.jit
    def advance(state: Any) -> Any:
        return jax.lax.fori_loop(0, rounds, lambda _, now: ppo.train_iteration(now), state)

    state = advance(advance(ppo.init_state(jax.random.PRNGKey(0))))  # its first types are weak
    while not stopwatch.finished(int(state.global_step), state.actor_ts.step.item):
        state = advance(state)
    return sum(x.size for x in jax.tree.leaves([state.actor_ts.params, state.critic_ts.params]))


def train_seeds(workload: Workload, steps: int, seeds: int, episodes: int) -> list[float]:
    """Whole runs in one ``jit``, under ``vmap`` if there are several. Returns their scores."""
    ppo = build(workload, None, total_timesteps=steps, eval_freq=steps)
    import jax
    from rejax.evaluate import evaluate

    def score(ppo: Any, state: Any, key: Any) -> Any:
        def likeliest(obs: Any, _: Any) -> Any:  # Rejax's own evaluation samples
            return ppo.actor.apply(state.actor_ts.params, obs[None], method="_action_dist").mode()[
                0
            ]

        limit = ppo.env_params.max_steps_in_episode
        return evaluate(likeliest, key, ppo.env, ppo.env_params, episodes, limit)[1].mean()

    ppo = ppo.replace(eval_callback=score, skip_initial_evaluation=True)
    keys = jax.random.split(jax.random.PRNGKey(0), seeds)
    train, keys = (ppo.train, keys[0]) if seeds == 1 else (jax.vmap(ppo.train), keys)
    state, scores = jax.jit(train)(keys)
    if (state.actor_ts.step != steps * workload.updates_per_step).any():
        raise RuntimeError(f"Rejax took {state.actor_ts.step} updates.")
    return scores.ravel().tolist()
