"""rsl_rl's own runner, on a Gymnasium vector env and with the options of a `canter.PPO`."""

import contextlib
import io
import math

import torch
from rsl_rl.runners import OnPolicyRunner
from tensordict import TensorDict


class RslEnv:
    """A same-step vector env with a Dict observation, as rsl_rl's `VecEnv`."""

    device, cfg = "cpu", {}

    def __init__(self, env, seed):
        self.env, self.num_envs = env, env.num_envs
        self.num_actions = env.single_action_space.shape[0]
        self.obs = as_tensors(env.reset(seed=seed)[0])

    def get_observations(self):
        return self.obs

    def step(self, actions):
        obs, reward, terminated, truncated, _ = self.env.step(actions.numpy())
        self.obs, dones = as_tensors(obs), torch.from_numpy(terminated | truncated)
        time_outs = torch.from_numpy(truncated)
        return self.obs, torch.from_numpy(reward).float(), dones, {"time_outs": time_outs}


def as_tensors(obs):
    tensors = {group: torch.as_tensor(x) for group, x in obs.items()}
    return TensorDict(tensors, [len(next(iter(tensors.values())))])


def augmenting(mirror):
    """Its form of a mirror: either argument may be absent, and the originals come first."""

    def augment(env, obs, actions):
        seen, taken = mirror(
            dict((env.obs[:0] if obs is None else obs).items()),
            torch.zeros(0, env.num_actions) if actions is None else actions,
        )
        return (
            None if obs is None else torch.cat([obs, as_tensors(seen)]),
            None if actions is None else torch.cat([actions, taken]),
        )

    return augment


def runner_like(ppo, env, seed, **more):
    """It writes no log and no checkpoint. `more` goes into its config."""
    unchangeable = ppo.normalize_reward, ppo.optimizer_eps, ppo.separate_grad_norms, ppo.critic_lr
    assert unchangeable == (False, 1e-8, True, None) and ppo.value_clip in (None, ppo.clip)
    assert not ppo.orthogonal_init
    model = {"class_name": "MLPModel", "activation": ppo.activation}
    model["obs_normalization"] = ppo.normalize_obs
    gaussian = {"class_name": "GaussianDistribution", "std_type": "log"}
    gaussian["init_std"] = math.exp(ppo.log_std)
    symmetry = {"use_data_augmentation": True, "data_augmentation_func": augmenting(ppo.symmetry)}
    config = {
        "num_steps_per_env": ppo.rollout_steps // env.num_envs,
        "obs_groups": {"actor": list(ppo.actor_keys), "critic": list(ppo.critic_keys)},
        "actor": {**model, "hidden_dims": ppo.hidden, "distribution_cfg": gaussian},
        "critic": {**model, "hidden_dims": ppo.critic_hidden or ppo.hidden},
        "algorithm": {
            "class_name": "PPO",
            "num_learning_epochs": ppo.epochs,
            "num_mini_batches": ppo.rollout_steps // ppo.batch_size,
            "clip_param": ppo.clip,
            "gamma": ppo.gamma,
            "lam": ppo.gae_lambda,
            "value_loss_coef": ppo.value_coef,
            "entropy_coef": ppo.entropy_coef,
            "learning_rate": ppo.lr,
            "max_grad_norm": ppo.max_grad_norm,
            "use_clipped_value_loss": ppo.value_clip is not None,
            "schedule": "adaptive" if ppo.desired_kl else "fixed",
            "desired_kl": ppo.desired_kl,
            "symmetry_cfg": symmetry if ppo.symmetry else None,
        },
        **more,
    }
    torch.manual_seed(seed)
    with contextlib.redirect_stdout(io.StringIO()):  # it prints its networks
        return OnPolicyRunner(RslEnv(env, seed), config)
