"""Wire the parts together for one ``Config``."""

import dataclasses
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from canter.config.config import Config
from canter.config.paths import place_of
from canter.config.trainer_settings import EVAL_EPISODES
from canter.config.writing import to_table
from canter.core.errors import UsageError, notice
from canter.core.protocols import Actor, History, State
from canter.core.specs import RANDOM, EnvSpec
from canter.engine.distributed.ranks import Ranks
from canter.engine.threads import using_threads
from canter.envs import EnvSource, EpisodeRunner
from canter.envs.tensor.vector import TensorEnvs
from canter.multiagent.actor import MultiAgentActor
from canter.multiagent.findings import Findings
from canter.multiagent.learner import Member
from canter.multiagent.matches import Match, controllers_for
from canter.policies.actor import PolicyActor
from canter.run import multiagent
from canter.run.changes import callback_objects, stretches, used_once, way_on
from canter.run.identity import Identity
from canter.run.inputs import (
    env_source,
    evaluation_source,
    open_dataset,
    open_envs,
    say_evaluation_borrows,
    spec_of,
)
from canter.run.many_envs import fitted_to_envs
from canter.run.observation_groups import actor_groups, seeing
from canter.run.players import open_player
from canter.run.remarks import remarks
from canter.run.resources import as_before, choose_resources
from canter.run.signals import add_signals, refuse_for_games, require_costs
from canter.run.warm_start import WarmStart
from canter.run.wiring import offline_loop, online_loop, prefill_replays
from canter.storage.migrations import (
    first_version,
    passes_over_normalizers,
    stays_traced,
)
from canter.tracking import RunFolder, another_experiment, differences, provenance
from canter.training.checkpointing import say_inexact
from canter.training.loop import Loop
from canter.training.results import Run
from canter.training.trainer import Trainer
from canter.training.untrained import UNTRAINED

OWN_TO_RANK = ("device", "threads", "workers", "eval_workers", "progress", "loggers", "callbacks")


@dataclass
class Continuation:
    """What a run with no folder keeps, in order to go on."""

    config: Config
    record: dict[str, Any]
    state: State
    histories: Mapping[str, History]

    def restore(self, histories: Mapping[str, History]) -> None:
        for name, history in histories.items():
            start, stop = history.span
            for first in range(start, stop, 4096):
                history.write(first, self.histories[name].read(first, min(first + 4096, stop)))


class Assembly:
    """Envs, learner and buffer, built and checked before anything is written.

    ``past`` is the record of the run that this one continues, which ``by_name`` the user has asked
    to resume.
    """

    def __init__(
        self,
        config: Config,
        stack: ExitStack,
        folder: RunFolder | None,
        past: dict[str, Any] | None = None,
        by_name: bool = False,
    ) -> None:
        algorithm, self._past = config.algorithm, dict(past or {})
        self.ranks = Ranks.current()
        self._identity = folder and Identity(config, folder.path)
        self._edits = self._identity.check(self._past, by_name=by_name) if self._identity else []
        if self._identity:
            self._identity.go_on_from(self._past)
        if (then := self._past.get("ranks", self.ranks.size)) != self.ranks.size:
            how = f"Start it with torchrun on {then}" if then > 1 else "Start it without torchrun"
            raise UsageError(
                f"the run has {then} ranks, not {self.ranks.size}. {how}, or begin anew with init."
            )
        if stays_traced(self._past):
            self._past["resources"] = {**self._past["resources"], "backend": "traced"}
        source = None if config.env is None else env_source(config, config.env, config.env_kwargs)
        if source is not None:
            source.with_state = multiagent.needs_state(config)
            source.raw_obs = passes_over_normalizers(self._past)
        envs: Any = None if algorithm.needs.offline else self._open_envs(config, source, stack)
        self._source, self._eval_source = source, evaluation_source(config, source)
        if self._eval_source is not None:
            self._eval_source.raw_obs = passes_over_normalizers(self._past)
        if envs is None:
            shown = spec_of(self._eval_source if config.eval_env else source)
            data = open_dataset(config, shown, first_version(self._past))
            spec = shown if shown and shown.game else data.spec
        else:
            spec, config = envs.spec, fitted_to_envs(config, envs.spec)
            if overlap := envs.seeds_used(config.eval_seeds or ()):
                notice(f"training may use the eval_seeds {overlap} too, so scores can be too kind.")
        is_native = isinstance(envs, TensorEnvs)
        self.resources = choose_resources(as_before(config, self._past), spec, is_native)
        if is_native:
            envs.move_to(self.resources.device)
            spec = envs.spec
        self.config = config.replace(threads=self.resources.threads)
        stack.enter_context(using_threads(self.resources.threads))
        for line in () if past else remarks(config, spec):
            notice(line)
        self._spec, self._game = spec, spec.game
        self._opponent: Any = None
        self._groups = self._past.get("actor_groups", []) if past else actor_groups(config, spec)
        setup = {"steps": config.steps, **self.resources.setup(config)}
        if spec.game:
            findings = Findings(source, spec.game, self._past)
            make_actor = self._build_for_game(setup, findings)
        else:
            make_actor = self._build(setup)
        if config.eval_episodes is None:  # all rows of the one simulation step in any case
            rows = spec.n_envs if self._evaluates_in_place else 0
            self.config = self.config.replace(eval_episodes=max(rows, EVAL_EPISODES))
        if source and self._evaluates_in_place and not (past or config.eval_workers):
            say_evaluation_borrows(source.name)
        if envs is None:
            self._loop = offline_loop(self._members, data)
            for trainee in self._loop.trainees if algorithm.needs.transitions else ():
                trainee.data.require_transitions()  # type: ignore[union-attr]
        else:
            self._loop = self._wire(make_actor, envs)
        self.record: dict[str, Any] = {
            "algorithm": type(algorithm).__name__,
            "env": config.env_label
            or self._past.get("env")
            or (source.name if source else "dataset"),
            "resources": dataclasses.asdict(self.resources),
            "ranks": self.ranks.size,
            "provenance": provenance(
                compiled=(self.resources.device, self.resources.backend) == ("cpu", "inductor"),
                stored=folder is not None,
            ),
            "config": to_table(self.config),
            "first_version": first_version(self._past),
            "notices": [x for x in self._past.get("notices", []) if not x.startswith(UNTRAINED)],
            "callbacks": callback_objects(config),
        }
        if self._groups:
            self.record["actor_groups"] = self._groups
        if self._game:
            self.record["game"] = findings.record
        if algorithm.needs.offline:
            self.record["data"] = fingerprint = data.fingerprint()
            if self._past.get("step") and self._past.get("data", fingerprint) != fingerprint:
                if not config.accept_changes:
                    raise another_experiment(
                        folder.path if folder else None, "the dataset has changed"
                    )
                self._edits.append("the dataset has changed")
        _check_ranks_agree(self.ranks, self.record["config"], spec)

    def _open_envs(self, config: Config, source: EnvSource | None, stack: ExitStack) -> Any:
        with self._watching():
            return stack.enter_context(open_envs(config, source, self.ranks))

    def _wire(self, make_actor: Callable[..., Actor], envs: Any) -> Loop:
        policy, device = self.learner.policy, self.resources.device
        return online_loop(self.config, self._members, make_actor, policy, envs, device)

    def _watching(self) -> AbstractContextManager[None]:
        return self._identity.watching() if self._identity else nullcontext()

    def _build(self, setup: dict[str, Any]) -> Callable[..., Actor]:
        config, algorithm, spec = self.config, self.config.algorithm, self._spec
        multiagent.check_one_agent(config)
        if spec.raw_obs:  # the policy standardises in the wrapper's place
            algorithm = dataclasses.replace(algorithm, normalize_obs=True)
        algorithm = seeing(algorithm, self._groups)
        self.learner: Any = algorithm.build(spec, config.seed, **setup)
        add_signals(config, self.learner, spec)
        self._members = [Member("", algorithm, spec, self.learner)]
        if self._eval_source is not None and not self._evaluates_in_place:
            # So that a misfit is found now.
            with self._watching(), EpisodeRunner(self._eval_source, 1) as runner:
                self.learner.policy.fitted_to(runner.spec)
                self._check_scores(runner)
                require_costs(config, self.learner.policy, runner)
        return PolicyActor

    @property
    def _evaluates_in_place(self) -> bool:
        """Of some simulators, that shows only once a second has been asked for."""
        scored = self._eval_source and self._eval_source.loans.env
        is_online = not self.config.algorithm.needs.offline and self._source is not None
        return is_online and scored is not None and scored is self._source.loans.env  # type: ignore[union-attr]

    def _check_scores(self, runner: EpisodeRunner) -> None:
        starts = runner.starts(self.config.eval_max_steps)
        if not self._past.get("step"):  # a run that has begun goes on as it was
            starts.check_for_training()
        if not starts.repeats:
            notice(
                f"{runner.source.name} gave two episodes for one seed and the same actions, so its "
                "scores vary by chance. Unless it is a real system, draw from self.np_random."
            )

    def _build_for_game(self, setup: dict[str, Any], findings: Findings) -> Callable[..., Actor]:
        config = self.config
        refuse_for_games(config)
        built = multiagent.build_learners(config, self._spec, setup, findings)
        self.learner, self._members, lineup = built
        if config.eval_opponent is not None or config.self_play:
            self._opponent = open_player(config.eval_opponent or RANDOM, "eval_opponent")
        if self._eval_source:
            with self._watching(), EpisodeRunner(self._eval_source, 1) as runner:
                self._check_scores(runner)
                match = Match(self.learner.policy, self._opponent)
                for seed in range(len(findings.game.sides)):
                    controllers_for(match, runner.spec, [seed], deterministic=True)
        if self._eval_source and self._opponent is None:
            self._opponent = findings.rivalry(self.learner.policy, self._eval_source)
        return partial(MultiAgentActor, lineup)

    def begin(self) -> None:
        """What only the start of a run does: take the first weights, and prefill the replay."""
        config = self.config
        if config.init is not None and self._game:
            multiagent.start_from(config.init, self.learner, self._game)
        elif config.init is not None:
            WarmStart(config.init).apply(self.learner, gently=bool(config.critic_warm_up))
        if config.data is not None and "data" in used_once(config):
            data = open_dataset(config, self._spec, first_version(self._past))
            prefill_replays(self._loop, self._members, data, self._spec, config)

    def trainer(self, folder: RunFolder | None) -> Trainer:
        settings = {**self.config.trainer_settings(), "eval_env": self._eval_source}
        settings |= {"eval_opponent": self._opponent, "holdout": self.config.holdout}
        trainer = Trainer(self.learner, self._loop, out=folder, **settings)
        trainer.title = f"{self.record['algorithm']} on {self.record['env']}"
        trainer.config, trainer.record = self.record["config"], self.record
        if trainer.path:
            self.record["place"] = place_of(trainer.path)
        trainer.identify = self._identity.record if self._identity else dict
        trainer.way_on = way_on(self.config, self.record, trainer.path)
        return trainer

    def restored(self, folder: RunFolder | None, find: Callable[[Any], Any]) -> Trainer:
        """A trainer at the checkpoint that ``find`` gives it, or with none, at the start."""
        trainer = self.trainer(folder)
        checkpoint = find(trainer)
        if checkpoint is None:
            self.begin()
            return trainer
        step = checkpoint.state["learner"]["engine._extra_state"]["step"]
        if trainer.budget + (self.config.n_envs or 1) * self.ranks.size <= step:
            raise UsageError(
                f"the run is at step {step:,} already. steps is the new total: give more."
            )
        reasons = trainer.load_state_dict(checkpoint.state) + self._edits
        checkpoint.restore(trainer.loop.histories)
        reasons += differences(self._past.get("provenance", {}), self.record["provenance"])
        for name, now in dataclasses.asdict(self.resources).items():
            then = self._past.get("resources", {}).get(name, now)
            # Any GPU's number will do.
            if str(then).partition(":")[0] != str(now).partition(":")[0]:
                reasons.append(f"{name} was {then} and is now {now}")
        reasons = list(dict.fromkeys(x for theirs in self.ranks.gather(reasons) for x in theirs))
        reasons *= step < trainer.budget  # one that is over has no bits to lose
        if not self.ranks.rank:
            say_inexact(reasons)
        self.record["stretched"] = stretches(self._past, self.config, step)
        self.record["inexact"] = [*self._past.get("inexact", []), *reasons]
        return trainer

    def run(self, trainer: Trainer) -> Run:
        try:
            return self._resumable(trainer.run_to_a_halt(), trainer)
        except BaseException as error:
            if isinstance(run := getattr(error, "result", None), Run):
                self._resumable(run, trainer)
            raise

    def _resumable(self, run: Run, trainer: Trainer) -> Run:
        histories = {} if trainer.path else trainer.loop.histories
        run._continuation = Continuation(
            self.config, self.record, trainer.last_state or {}, histories
        )
        return run


def _check_ranks_agree(ranks: Ranks, table: dict[str, Any], spec: EnvSpec) -> None:
    """It is also where they wait, so that none writes to the folder before all have read it."""
    everyone = ranks.gather({**table, "env's spaces": spec.to_json()})
    for rank, theirs in enumerate(everyone):
        for name, value in everyone[0].items():
            if name not in OWN_TO_RANK and theirs.get(name) != value:
                raise UsageError(
                    f"ranks 0 and {rank} differ in their {name}. Start all with the same command."
                )
