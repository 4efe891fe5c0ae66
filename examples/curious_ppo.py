"""PPO that is also paid for novelty: random network distillation (Burda et al., 2019)."""

import canter
from canter import parts


@parts.options
class CuriousPPO(canter.PPO):
    bonus_coef: float = 10.0

    def build(self, spec, seed=0, **setup):
        return parts.Engine(seed, **setup).build(CuriousLearner, self, spec)


class Curiosity:
    def __init__(self, options, spec, engine):
        super().__init__(options, spec, engine)
        shape = parts.Architecture.of(options, "critic")
        self.random = self.policy.make_network(shape, 16).requires_grad_(False)
        self.predictor = self.policy.make_network(shape, 16)
        self.predictor_optimizer = engine.optimizer(self.predictor, lr=options.lr)

    def novelty(self, obs):
        obs = self.policy.prepare(obs)
        return (self.predictor(obs) - self.random(obs)).square().mean(1)

    def relabel(self, steps):
        bonus = self.options.bonus_coef * self.novelty(steps.next_obs)
        return {"reward": steps.reward + bonus, "bonus": bonus}

    def losses(self, batch):
        self.predictor_optimizer.minimize(batch.mean(self.novelty(batch.obs)))
        return super().losses(batch)


class CuriousLearner(Curiosity, parts.PPOLearner):
    pass
