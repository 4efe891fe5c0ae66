"""What users of Stable-Baselines3, RL Zoo and CleanRL type, and what Canter has for it.

Nothing here is an alias: the table only words errors.
"""

import importlib
import json
import re
from collections.abc import Container
from typing import Any, NamedTuple


class Habit(NamedTuple):
    theirs: str
    """Names, with spaces between. An attribute has its dot, and a short flag its dash."""
    remark: str = ""
    ours: str = ""
    example: Any = None
    owner: str = ""
    """What takes ``ours``: ``train``, ``evaluate``, a command, or an algorithm that has it."""

    def form(self, syntax: str, algorithm: str | None = None) -> str:
        """The example, as ``python``, a ``flag`` or ``toml``."""
        value, owner = self.example, self.owner
        is_option = owner[0].isupper()
        if syntax == "flag":
            flag = self.ours.replace("_", "-")
            word = ",".join(map(str, value)) if isinstance(value, list) else value
            return f"--{'no-' * (value is False)}{flag}" + f" {word}" * (type(value) is not bool)
        if syntax == "toml":
            return f"{self.ours} = {json.dumps(value)}{' under [algorithm]' * is_option}"
        if is_option:
            name = algorithm or owner
            is_ours = name in importlib.import_module("canter").__all__
            return f"{'canter.' * is_ours}{name}({self.ours}={value!r})"
        return f"canter.{owner}(..., {self.ours}={value!r})"


def _ours(owner: str, theirs: str, ours: str, example: Any, remark: str = "") -> Habit:
    return Habit(theirs, remark, ours, example, owner)


TRAINING = "run = canter.train(canter.PPO(), env, steps=100_000)"
_NO_POLICY = "The networks follow from the env's spaces, so no policy is named."
_ALL_ENVS = "It counts the steps of all envs together."
_KEPT = "A run's folder holds its logs, checkpoints with the replay, and last and best policies."
_HOOK = "A callback is any object with such a method, which takes a context."

HABITS = (
    # Methods
    Habit(".learn .train", f"An algorithm only holds options. Train with {TRAINING}, and go on "
          "with canter.resume(run, steps=200_000), where steps is the new total."),
    Habit(".predict", "Use action = run.policy.act(obs), which is greedy unless "
          "deterministic=False. With a memory: action, state = run.policy.step(obs, state)."),
    Habit(".save", "Use run.policy.save('policy.safetensors') for the policy. To keep a whole run "
          "and resume it, train with out='runs/a'."),
    Habit(".load", "Use policy = canter.load('runs/a'), or canter.resume('runs/a') to train on. "
          "canter.from_sb3('model.zip', env) reads a Stable-Baselines3 model."),
    Habit(".policy .get_parameters", f"After {TRAINING}, run.policy is a torch.nn.Module."),
    Habit(".set_parameters .set_env", "Start a new run from this one's weights: "
          "canter.train(algorithm, env, init=run)."),
    Habit(".save_replay_buffer .load_replay_buffer", "With out='runs/a', checkpoints hold the "
          "replay, and canter.resume('runs/a') restores it."),
    Habit(".get_env .env", "train makes and closes the envs. A callback has them as context.envs."),
    Habit(".get_vec_normalize_env", "The statistics are part of the policy, and saved with it."),
    Habit(".logger .set_logger .dump_logs", "Pass canter.train(..., loggers=['tensorboard']). "
          "run.metrics has all that was logged."),
    Habit(".set_random_seed", "Pass canter.train(..., seed=1)."),
    Habit(".num_timesteps", "Use run.steps, or context.step in a callback."),
    Habit(".collect_rollouts", "For a loop of your own, use canter.Collector."),
    Habit(".evaluate_policy", "Use canter.evaluate(run.policy, env, episodes=10)."),
    Habit(".make_vec_env .DummyVecEnv .SubprocVecEnv", "Pass canter.train(..., n_envs=8)."),
    # Algorithms and callbacks
    Habit("RecurrentPPO ppo_lstm .RecurrentPPO", "Any algorithm takes a memory: "
          "canter.PPO(memory='lstm'), or canter train ppo ENV --memory lstm.", "ppo"),
    Habit("MaskablePPO ppo_mask .MaskablePPO", "canter.PPO() obeys the env's action_masks(), or an "
          "action_mask in its observation or info, by itself.", "ppo"),
    Habit("HER HerReplayBuffer .HerReplayBuffer", "Any off-policy algorithm takes hindsight: "
          "canter.SAC(hindsight=True), or canter train sac ENV --hindsight.", "sac"),
    Habit("ARS .ARS n_delta n_top delta_std zero_policy alive_bonus_offset async_eval with_bias",
          "Canter has no ARS. canter.train('auto', env) chooses an algorithm."),
    Habit("DAgger .DAgger", "It is BC with a teacher: canter.train(canter.BC(), env, teacher=run), "
          "or canter train bc ENV --teacher RUN.", "bc"),
    Habit("policy MlpPolicy CnnPolicy MultiInputPolicy LinearPolicy", _NO_POLICY),
    Habit("MlpLstmPolicy CnnLstmPolicy MultiInputLstmPolicy", f"{_NO_POLICY} Pass memory='lstm'."),
    Habit("on_step on_rollout_start on_rollout_end", _HOOK, "on_round"),
    Habit("on_training_start", _HOOK, "on_start"),
    Habit("on_training_end", _HOOK, "on_end"),
    Habit("on_event", "Evaluation is built in: pass eval_every=, and stop_at=.", "on_evaluation"),
    # The run
    _ours("train", "total_timesteps n_timesteps timesteps steps -n", "steps", 100_000),
    _ours("train", "seed", "seed", 1),
    _ours("train", "device", "device", "cpu"),
    _ours("train", "num_envs n_envs", "n_envs", 8),
    _ours("train", "vec_env vec_env_cls", "workers", 4, "It never changes a result."),
    _ours("train", "num_threads", "threads", 1),
    _ours("train", "env_wrapper wrapper_class wrapper_kwargs", "wrappers", ["my_envs:Wrapper"]),
    _ours("train", "n_stack", "frame_stack", 4),
    _ours("train", "tensorboard_log tb_log_name -tb", "loggers", ["tensorboard"],
          "It writes into the run's folder, which out names."),
    _ours("train", "track wandb_project_name wandb_entity wandb_group wandb_tags -tags", "loggers",
          ["wandb"], "canter.WandB(project=...) has its settings."),
    _ours("train", "verbose progress_bar -P", "progress", False, "Progress is shown by default."),
    _ours("train", "log_interval stats_window_size", "log_every", 1000, "It counts steps."),
    _ours("train", "callback", "callbacks", ["my_code:Callback"], "Objects will do too."),
    _ours("train", "eval_freq", "eval_every", 10_000, _ALL_ENVS),
    _ours("train", "n_eval_episodes", "eval_episodes", 10),
    _ours("train", "n_eval_envs", "eval_workers", 2),
    _ours("train", "eval_env_kwargs", "eval_env", "my_envs:make_test_env"),
    _ours("train", "reward_threshold", "stop_at", 475),
    _ours("train", "save_freq", "checkpoint_every", 10_000, _ALL_ENVS),
    _ours("train", "log_folder -f log_path save_path best_model_save_path monitor_dir "
          "save_replay_buffer save_vecnormalize uuid -uuid", "out", "runs/a", _KEPT),
    _ours("train", "trained_agent -i", "init", "runs/a", "canter resume goes on with a run."),
    _ours("train", "teacher expert expert_policy", "teacher", "runs/teacher"),
    _ours("train", "demonstrations", "data", "data/demos"),
    Habit("env env_id", f"The env goes to train: {TRAINING}."),
    Habit("reset_num_timesteps truncate_last_trajectory",
          "To go on with a run, use canter.resume(run, steps=200_000), with the new total."),
    Habit("hyperparams -params", "Each option is a flag of its own, such as --lr 1e-3."),
    Habit("conf_file -conf", "Use canter train --config FILE, which is TOML."),
    Habit("gym_packages", "Name the package with the env, as my_envs:MyEnv-v0."),
    Habit("optimize_hyperparameters -optimize sampler pruner n_startup_trials n_evaluations "
          "storage study_name trial_id optimization_log_path no_optim_plots",
          "A search is canter tune ALGORITHM ENV --out FOLDER, which keeps its study there."),
    _ours("tune", "n_trials max_total_trials", "trials", 30),
    _ours("tune", "n_jobs", "jobs", 4),
    _ours("evaluate", "n_eval_episodes", "episodes", 10),
    _ours("evaluate", "stochastic", "deterministic", False),
    Habit("load_best", "That scores the best policy, in place of the last.", "best"),
    Habit("return_episode_rewards", "A score always has each one, in .episodes.", "episodes"),
    Habit("render no_render", "To watch a policy, use canter play RUN.", "episodes"),
    # Acting
    Habit("action_masks", "Pass it as mask=.", "mask"),
    Habit("state episode_start", "With a memory, use action, state = policy.step(obs, state), and "
          "pass state=None at the start of each episode."),
    # Any algorithm
    _ours("PPO", "learning_rate lr_schedule", "lr", 3e-4, "A schedule is '3e-4:0'."),
    _ours("PPO", "anneal_lr", "lr", "3e-4:0"),
    _ours("PPO", "policy_kwargs", "hidden", [64, 64], "Its entries are options of their own: "
          "hidden, critic_hidden, activation, encoder, optimizer and log_std."),
    _ours("PPO", "net_arch", "hidden", [64, 64], "critic_hidden gives the critic others."),
    _ours("PPO", "activation_fn", "activation", "relu"),
    _ours("PPO", "features_extractor_class features_extractor_kwargs", "encoder", "my_nets:cnn"),
    _ours("PPO", "share_features_extractor", "share_encoder", True),
    _ours("A2C", "optimizer_class optimizer_kwargs use_rms_prop rms_prop_eps", "optimizer",
          "rmsprop"),
    _ours("PPO", "normalize norm_obs", "normalize_obs", False, "It is on by default."),
    _ours("PPO", "norm_reward", "normalize_reward", False, "It is on by default."),
    _ours("PPO", "lstm_hidden_size", "memory_size", 64, "Set memory to 'lstm' too."),
    _ours("PPO", "n_lstm_layers shared_lstm enable_critic_lstm lstm_kwargs", "memory", "lstm",
          "For another layout, memory takes a factory."),
    _ours("PPO", "use_sde sde_sample_freq use_sde_at_warmup full_std use_expln clip_mean",
          "noise_process", "pink", "There is no gSDE, and this serves the same end."),
    _ours("PPO", "ent_coef autotune alpha", "entropy_coef", 0.01,
          "SAC learns it by default, from initial_entropy_coef."),
    Habit("normalize_images", "Images are recognised, and scaled, by their dtype and bounds."),
    _ours("PPO", "ortho_init", "orthogonal_init", False),
    Habit("use_masking", "The env's action mask is always obeyed."),
    Habit("clip_obs clip_reward", "Normalised observations are clipped at 10, and rewards never."),
    Habit("observation_space action_space init_setup_model", "train builds the networks from the "
          f"env: {TRAINING}."),
    # On-policy
    _ours("PPO", "n_steps num_steps", "rollout_steps", 2048, _ALL_ENVS),
    _ours("PPO", "n_epochs update_epochs n_critic_updates", "epochs", 10),
    _ours("PPO", "num_minibatches", "batch_size", 64, "It is the size of each."),
    _ours("PPO", "clip_range clip_coef clip_param", "clip", 0.2),
    _ours("PPO", "clip_range_vf clip_vloss", "value_clip", 0.2),
    _ours("PPO", "vf_coef", "value_coef", 0.5),
    _ours("PPO", "norm_adv", "normalize_advantage", True),
    _ours("PPO", "log_std_init", "log_std", -0.5, "In its units, the bounds lie at -1 and 1."),
    _ours("PPO", "squash_output", "action_bound", "tanh"),
    _ours("TRPO", "cg_max_steps", "cg_iterations", 15),
    _ours("TRPO", "cg_damping", "damping", 0.1),
    _ours("TRPO", "line_search_shrinking_factor line_search_max_iter", "line_search", True,
          "The search has no settings."),
    Habit("sub_sampling_factor", "TRPO takes its step on the whole round."),
    Habit("rollout_buffer_class rollout_buffer_kwargs", "The buffer follows from the spaces. For "
          "your own, use canter.OnPolicyTrainer."),
    # Off-policy
    _ours("DQN", "n_steps", "n_step", 3),
    _ours("DQN", "train_freq train_frequency", "update_every", 4, _ALL_ENVS),
    _ours("DQN", "gradient_steps", "updates_per_step", 0.25, "It is for each env step."),
    _ours("DQN", "target_update_interval target_network_frequency", "target_every", 1000,
          "SAC and TD3 move their targets by tau instead."),
    _ours("DQN", "exploration_fraction exploration_initial_eps exploration_final_eps", "epsilon",
          "1:0.05:10000", "That is its start, its end, and the steps between."),
    _ours("DQN", "optimize_memory_usage", "compact_replay", True),
    _ours("SAC", "replay_buffer_class replay_buffer_kwargs goal_selection_strategy", "hindsight",
          True, "That is HER, with future goals. prioritized is the other kind of replay."),
    _ours("SAC", "n_sampled_goal", "hindsight_share", 0.8, "That is four goals to one."),
    _ours("TD3", "action_noise noise_std exploration_noise", "noise", 0.1),
    _ours("TD3", "noise_type", "noise_process", "ou"),
    _ours("TD3", "policy_delay policy_frequency", "actor_delay", 2),
    _ours("TD3", "target_policy_noise policy_noise", "target_noise", 0.2),
    _ours("TQC", "n_quantiles", "quantiles", 25),
    _ours("TQC", "top_quantiles_to_drop_per_net", "dropped_quantiles", 2),
    _ours("CrossQ", "batch_norm batch_norm_eps batch_norm_momentum renorm_warmup_steps",
          "critic_network", "batch_norm", "Its layers have no settings."),
)  # fmt: skip


def _key(name: str) -> str:
    mark = name[0] if re.match(r"\.|-\w", name) else ""
    return mark + re.sub(r"[\W_]", "", name.lower())


_ATTRIBUTES = {x[1:]: each.remark for each in HABITS for x in each.theirs.split() if x[0] == "."}


def without_model(algorithm: str) -> str:
    """For ``PPO("MlpPolicy", env)``."""
    return f"The env goes to train: {TRAINING.replace('PPO', algorithm)}. {_NO_POLICY}"


def attribute_advice(name: str) -> str | None:
    return _ATTRIBUTES.get(name)


def advice(what: str, name: str, choices: Container[str]) -> tuple[str, str] | None:
    """For an unknown ``what``: our name for it if that is among ``choices``, and what to write."""
    if not re.search(r"\b(option|argument|flag|key$|algorithm|callback)", what):
        return None
    is_of_training = any(known in choices for known in ("lr", "eval_every", "ppo"))
    is_of_training |= what in ("argument of act:", "argument of step:")
    # There may be several: n_steps means one thing on-policy, and another off-policy.
    found = [habit for habit in HABITS if _key(name) in map(_key, habit.theirs.split())]
    fitting = [habit for habit in found if habit.ours in choices]
    if not (fitting or (found and is_of_training)):
        return None
    habit = (fitting or found)[0]
    ours = habit.ours if fitting else ""
    if not habit.owner:
        return ours, habit.remark
    syntax = {"flag": "flag", "key": "toml"}.get(what, "python")
    asked = re.fullmatch(r"(\w+) option", what) if fitting else None
    form = habit.form(syntax, asked[1] if asked else None)
    if syntax != "python" and not fitting and habit.owner != "train":
        form += f", with {habit.owner.lower().replace('evaluate', 'eval')}"
    return ours, f"In Canter, write {form}. {habit.remark}".strip()
