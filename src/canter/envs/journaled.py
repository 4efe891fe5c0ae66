"""The one ``VectorEnv``: a record of episodes and calls, over envs of either kind."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from canter.core.actions import Legal
from canter.core.batches import Transition
from canter.core.errors import EnvError, UsageError
from canter.core.protocols import State
from canter.core.spaces import Leaves
from canter.envs.external.external_envs import ExternalEnvs
from canter.envs.faults import Fault, reported
from canter.envs.restore.journal import TIDY_EVERY, BegunRows, Call, private
from canter.envs.single.single_envs import SingleEnvs


class JournaledEnvs(contextlib.AbstractContextManager["JournaledEnvs"]):
    """Keeps the journal, while its back end steps the envs and knows how to replay them.

    The journal changes only once a step has succeeded, so it always describes a whole step.
    """

    def __init__(self, backend: SingleEnvs | ExternalEnvs) -> None:
        self.backend, self._config, self._journal = backend, backend.config, backend.journal
        self.spec, self.source, self.workers = backend.spec, backend.config.source, backend.workers
        self.obs, self.mask = backend.obs, backend.mask
        self.restarted: list[int] = []
        """The envs in which the latest ``load_state_dict`` had to begin new episodes."""
        self._sound = True
        """False from the start of a step, a reset or a load until it has gone through."""
        self._closed = False
        self._is_lent = self._is_lost = False
        """Someone else has had the env, and then: its episodes could not be put back."""
        if not self.source.scoring:
            self.source.loans.listen(self._lend)
            self.source.given_keys = self._journal.sums.given

    @property
    def worker_pids(self) -> list[int]:
        return list(self.backend.executor.pids) if isinstance(self.backend, SingleEnvs) else []

    def _require_open(self) -> None:
        if self._closed:
            raise UsageError("the envs are closed. Make new ones.")

    def step(self, action: Leaves) -> Transition:
        if not self._sound:
            self._require_open()
            if self._is_lent or self._is_lost:
                raise UsageError(f"{self.source.name} was since played elsewhere. Call reset().")
            raise EnvError("the envs stopped in mid-step. Call reset() or load_state_dict() first.")
        backend, journal = self.backend, self._journal
        if type(action) is not Legal:
            action = backend.actions.clean(action, self.spec.n_envs)
        self._sound = False
        try:
            step, reward, begun = backend.step(action)
        except Fault as fault:
            raise fault.error(journal.when(fault.env)) from fault.__cause__
        if backend.replays:
            journal.actions.append(action)
        journal.step += 1
        if len(reward) == 1:  # for which NumPy's own addition is the slower
            journal.returns[0] = journal.returns.item() + reward.item()
        else:
            journal.returns += reward
        if isinstance(begun, BegunRows):
            step.episodes = journal.turn_rows(begun)
        elif begun:
            step.episodes = [journal.turn(each) for each in begun]
        self.obs, self.mask, self._sound = backend.obs, backend.mask, True
        if journal.step % TIDY_EVERY == 0:
            if isinstance(backend, SingleEnvs):  # only those replay from a snapshot onwards
                self._take_snapshots()
            journal.tidy()
        return step

    def reset(self) -> None:
        self.take_back()
        self._restart(range(self.spec.n_envs))

    def _lend(self) -> None:
        if not (self._is_lent or self._closed):
            self._take_snapshots()
            self.backend.lend()
            self._is_lent, self._sound = True, False

    def take_back(self) -> bool:
        if self._is_lent:
            with reported("after it was lent for an evaluation"):
                self._sound = self.backend.put_back()
            self._is_lent, self._is_lost = False, not self._sound
        return not self._is_lost

    def metrics(self) -> dict[str, float]:
        return self.backend.metrics()

    def _restart(self, envs: Iterable[int]) -> None:
        config, episodes = self._config, self._journal.origins.episode.tolist()
        if self._is_lost:  # unseeded, it would go on from evaluation's seed, the same each time
            config = config._replace(seeding="independent")
        self.begin({env: config.seed_of(env, episodes[env] + 1) for env in envs})

    def begin(self, seeds: Mapping[int, int | None]) -> None:
        """Begin an episode in each env that is listed. A ready vector env needs all of them."""
        self._require_open()
        self._sound = False
        with reported(f"after step {self._journal.step}"):
            for begun in self.backend.begin(seeds):
                self._journal.turn(begun)
        self._is_lent = self._is_lost = False
        self.obs, self.mask, self._sound = self.backend.obs, self.backend.mask, True

    def call(self, name: str, *args: Any, **kwargs: Any) -> list[Any]:
        return self._apply(Call(name, args, kwargs))

    def set_attr(self, name: str, value: Any) -> None:
        self._apply(Call(name, (value,), None))

    def _apply(self, call: Call) -> list[Any]:
        self._require_open()
        self.take_back()
        with reported(f"after step {self._journal.step}"):
            results = self.backend.apply(call)
            if any(changed for _, changed in results):
                self._journal.record(private(call))
                if self.spec.mask == "method" and self._sound:  # what is legal may have changed
                    self.backend.refresh_masks()
                    self.mask = self.backend.mask
        return [result for result, _ in results]

    def seeds_used(self, seeds: Iterable[int]) -> list[int]:
        """Those of ``seeds`` that a training episode could start from."""
        return self._config.seeds_used(seeds, self.spec.n_envs)

    def _take_snapshots(self) -> None:
        """Of envs that save themselves. Where that fails, the journal still reaches this step."""
        if self._sound:
            with contextlib.suppress(Fault):
                self.backend.take_snapshots()

    def state_dict(self) -> State:
        self._take_snapshots()
        return {"journal": self._journal.state_dict(), **self.backend.state_dict()}

    def load_state_dict(self, state: State) -> list[str]:
        self._require_open()
        saved, own = ([tuple(batch.shape) for batch in obs] for obs in (state["obs"], self.obs))
        if saved != own:
            raise UsageError(
                f"the saved envs had observations of shape {saved}, but these have {own}. Use the "
                "same env and n_envs."
            )
        self.take_back()
        self._sound = self._is_lost = False
        self._journal.load_state_dict(state["journal"])
        with reported("while it was replayed"):
            self.restarted, reasons = self.backend.restore(state)
        if self.restarted:
            self._restart(self.restarted)
        self.obs, self.mask, self._sound = self.backend.obs, self.backend.mask, True
        return [*reasons, *self._journal.gaps]

    def close(self) -> None:
        if not self._closed:
            try:
                self._take_snapshots()
            finally:
                self._closed, self._sound = True, False
                self.backend.close()

    def __exit__(self, *exception: object) -> None:
        self.close()
