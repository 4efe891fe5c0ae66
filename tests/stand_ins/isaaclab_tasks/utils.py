from isaaclab.envs import settings


def parse_env_cfg(task_name, device="cuda:0", num_envs=None):
    return settings(num_envs or 16, device=device)
