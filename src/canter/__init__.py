"""Deep reinforcement learning in plain PyTorch, at compiled speed.

Names are imported when first used, so that ``import canter`` does not load PyTorch.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.2.0"

if TYPE_CHECKING:
    from canter.algorithms.a2c import A2C as A2C
    from canter.algorithms.bc import BC as BC
    from canter.algorithms.cql import CQL as CQL
    from canter.algorithms.crossq import CrossQ as CrossQ
    from canter.algorithms.discrete_sac import DiscreteSAC as DiscreteSAC
    from canter.algorithms.dqn import DQN as DQN
    from canter.algorithms.iql import IQL as IQL
    from canter.algorithms.iqn import IQN as IQN
    from canter.algorithms.mappo import MAPPO as MAPPO
    from canter.algorithms.ppo import PPO as PPO
    from canter.algorithms.pqn import PQN as PQN
    from canter.algorithms.qmix import QMIX as QMIX
    from canter.algorithms.qmix import VDN as VDN
    from canter.algorithms.qrdqn import QRDQN as QRDQN
    from canter.algorithms.rainbow import Rainbow as Rainbow
    from canter.algorithms.reinforce import REINFORCE as REINFORCE
    from canter.algorithms.sac import REDQ as REDQ
    from canter.algorithms.sac import SAC as SAC
    from canter.algorithms.sac import DroQ as DroQ
    from canter.algorithms.td3 import DDPG as DDPG
    from canter.algorithms.td3 import TD3 as TD3
    from canter.algorithms.td3bc import TD3BC as TD3BC
    from canter.algorithms.tqc import TQC as TQC
    from canter.algorithms.trpo import TRPO as TRPO
    from canter.analysis import report as report
    from canter.buffers.replay import ReplayBuffer as ReplayBuffer
    from canter.buffers.rollout import RolloutBuffer as RolloutBuffer
    from canter.config.presets import preset as preset
    from canter.core.errors import CanterError as CanterError
    from canter.core.errors import DivergedError as DivergedError
    from canter.core.errors import EnvError as EnvError
    from canter.core.errors import StorageError as StorageError
    from canter.core.errors import UsageError as UsageError
    from canter.core.schedules import Linear as Linear
    from canter.core.scores import Score as Score
    from canter.datasets.dataset import Dataset as Dataset
    from canter.envs import check_env as check_env
    from canter.envs import make_envs as make_envs
    from canter.evaluation.evaluator import Evaluator as Evaluator
    from canter.evaluation.evaluator import evaluate as evaluate
    from canter.interop.sb3 import from_sb3 as from_sb3
    from canter.multiagent.policy import MultiAgentPolicy as MultiAgentPolicy
    from canter.policies.policy import Policy as Policy
    from canter.run.arena import arena as arena
    from canter.run.loading import load as load
    from canter.run.record import record as record
    from canter.run.train import resume as resume
    from canter.run.train import train as train
    from canter.sweeps.sweep import sweep as sweep
    from canter.sweeps.tune import tune as tune
    from canter.tracking import TensorBoard as TensorBoard
    from canter.tracking import WandB as WandB
    from canter.training.background.async_collector import AsyncCollector as AsyncCollector
    from canter.training.collector import Collector as Collector
    from canter.training.results import Run as Run
    from canter.training.trainers import OfflineTrainer as OfflineTrainer
    from canter.training.trainers import OffPolicyTrainer as OffPolicyTrainer
    from canter.training.trainers import OnPolicyTrainer as OnPolicyTrainer

_MODULES = {
    "algorithms.a2c": ("A2C",),
    "algorithms.bc": ("BC",),
    "algorithms.cql": ("CQL",),
    "algorithms.crossq": ("CrossQ",),
    "algorithms.discrete_sac": ("DiscreteSAC",),
    "algorithms.dqn": ("DQN",),
    "algorithms.iql": ("IQL",),
    "algorithms.iqn": ("IQN",),
    "algorithms.ppo": ("PPO",),
    "algorithms.pqn": ("PQN",),
    "algorithms.qrdqn": ("QRDQN",),
    "algorithms.rainbow": ("Rainbow",),
    "algorithms.reinforce": ("REINFORCE",),
    "algorithms.sac": ("SAC", "REDQ", "DroQ"),
    "algorithms.td3": ("TD3", "DDPG"),
    "algorithms.td3bc": ("TD3BC",),
    "algorithms.tqc": ("TQC",),
    "algorithms.trpo": ("TRPO",),
    "algorithms.mappo": ("MAPPO",),
    "algorithms.qmix": ("QMIX", "VDN"),
    "analysis": ("report",),
    "core.errors": ("CanterError", "DivergedError", "EnvError", "StorageError", "UsageError"),
    "core.schedules": ("Linear",),
    "core.scores": ("Score",),
    "datasets.dataset": ("Dataset",),
    "buffers.replay": ("ReplayBuffer",),
    "buffers.rollout": ("RolloutBuffer",),
    "envs": ("check_env", "make_envs"),
    "run.arena": ("arena",),
    "run.loading": ("load",),
    "config.presets": ("preset",),
    "run.record": ("record",),
    "run.train": ("resume", "train"),
    "interop.sb3": ("from_sb3",),
    "sweeps.sweep": ("sweep",),
    "sweeps.tune": ("tune",),
    "multiagent.policy": ("MultiAgentPolicy",),
    "policies.policy": ("Policy",),
    "tracking": ("TensorBoard", "WandB"),
    "training.background.async_collector": ("AsyncCollector",),
    "training.collector": ("Collector",),
    "evaluation.evaluator": ("Evaluator", "evaluate"),
    "training.results": ("Run",),
    "training.trainers": ("OfflineTrainer", "OffPolicyTrainer", "OnPolicyTrainer"),
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'canter' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"canter.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
