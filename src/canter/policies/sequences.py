"""A network's outputs on a replayed batch, whether that is single steps or sequences."""

from typing import Any

from torch import Tensor

from canter.core.batches import Batch
from canter.nets.networks import Network
from canter.nets.preparation import Preparation


class Unrolled:
    """With a memory, one pass through the batch's window serves both obs and next_obs."""

    def __init__(self, network: Network, prepare: Preparation, batch: Batch) -> None:
        self._network, self._prepare, self._batch = network, prepare, batch
        if network.memory and batch.window:
            self._features = network.encoding(prepare(batch.window.obs))
            self._states = network.memory.unroll(self._features, batch.window)

    def at_obs(self, noise: Tensor | None = None) -> Tensor:
        network, window = self._network, self._batch.window
        if not (network.memory and window):
            return network(self._prepare(self._batch.obs), noise=noise)
        start = window.burn_in * window.live.shape[1]
        rows = slice(start, start + len(window.last))
        return network.from_features(
            self._features[rows], network.memory.read(self._states[rows]), noise
        )

    def at_next_obs(self, noise: Tensor | None = None) -> Tensor:
        network, window = self._network, self._batch.window
        features = network.encoding(self._prepare(self._batch.next_obs))
        # One more step from each state, and not the next in the window: an episode may end there.
        state: Any = window and self._states.index_select(0, window.last)
        return network.from_features(features, network.recall(features, state)[0], noise)
