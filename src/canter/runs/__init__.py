"""The run folder: checkpoints, logs, loggers and the progress display. Loads without PyTorch."""

from canter.runs.checkpoints import Checkpoint, Checkpoints
from canter.runs.code import another_experiment, code_digest, content_digest, differing_parts
from canter.runs.folder import RunFolder, new_folder
from canter.runs.log import RunLog
from canter.runs.loggers import describe_logger, make_loggers
from canter.runs.origins import differences, provenance
from canter.runs.progress import Progress
from canter.runs.tensorboard_logger import TensorBoard
from canter.runs.wandb_logger import WandB

__all__ = [
    "Checkpoint",
    "Checkpoints",
    "Progress",
    "RunFolder",
    "RunLog",
    "TensorBoard",
    "WandB",
    "another_experiment",
    "code_digest",
    "content_digest",
    "describe_logger",
    "differences",
    "differing_parts",
    "make_loggers",
    "new_folder",
    "provenance",
]
