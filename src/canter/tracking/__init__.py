"""The run folder: checkpoints, logs, loggers and the progress display. Loads without PyTorch."""

from canter.tracking.checkpoints import Checkpoint, Checkpoints
from canter.tracking.code import another_experiment, code_digest, content_digest, differing_parts
from canter.tracking.folder import RunFolder, new_folder
from canter.tracking.log import RunLog
from canter.tracking.loggers import describe_logger, make_loggers
from canter.tracking.origins import differences, provenance
from canter.tracking.progress import Progress
from canter.tracking.tensorboard_logger import TensorBoard
from canter.tracking.wandb_logger import WandB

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
