"""Playing a rule, or a model with Stable-Baselines3's interface, one episode after another."""

from collections.abc import Callable
from numbers import Number
from typing import Any

import numpy as np

from canter.core.actions import ActionLayout
from canter.core.errors import notice
from canter.core.signatures import argument_names
from canter.core.spaces import Leaves
from canter.core.specs import EnvSpec
from canter.policies.acting import as_action
from canter.policies.rules import owner_of, reset_of


class RulePlayer:
    """``said`` holds the notices given so far."""

    def __init__(self, rule: Any, spec: EnvSpec, deterministic: bool, said: set[str]) -> None:
        self._rule, self._spec, self._deterministic, self._said = rule, spec, deterministic, said
        self._is_model = hasattr(rule, "predict")
        named = argument_names(rule.predict if self._is_model else rule)
        offered = ["action_masks"] if self._is_model else ["mask", "action_masks"]
        self._mask_name = next((name for name in offered if name in named), None)
        self._layout, self._reset = ActionLayout(spec.action), reset_of(rule)
        self._at_first = _numbers(rule)

    def episode(self) -> Callable[[Leaves, Any, Any], Leaves]:
        """What acts in the next one."""
        spec, has_begun = self._spec, False
        function = _predictor(self._rule, self._deterministic) if self._is_model else self._rule

        def act(obs: Leaves, mask: Any, active: Any) -> Leaves:
            nonlocal has_begun
            if not has_begun:  # and no sooner, so that what it draws follows from the episode
                has_begun = True
                self._begin()
            row, masks = int(active.argmax()), {}
            if self._mask_name and mask is not None:
                masks[self._mask_name] = spec.mask_layout.for_users(mask[row])
            action = function(spec.obs.as_given([leaf[row] for leaf in obs]), **masks)
            parts = as_action(spec.action, action, self._said)
            if mask is not None:
                self._check_legal(action, parts, mask[row : row + 1])
            return tuple(np.broadcast_to(part, (len(active), *part.shape)) for part in parts)

        return act

    def _begin(self) -> None:
        if self._reset:
            self._reset()
        elif not self._is_model and "state" not in self._said:
            now = _numbers(self._rule)
            if changed := [name for name, x in now.items() if x != self._at_first.get(name)]:
                self._said.add("state")
                notice(
                    f"the rule carries its {changed[0]!r} from one episode into the next. If it "
                    "acts on that, give it a reset(), which is called before each episode."
                )

    def _check_legal(self, action: Any, parts: Leaves, mask: Any) -> None:
        if "masked" in self._said:
            return
        if not self._spec.mask_layout.allows(
            mask, self._layout.encode(tuple(x[None] for x in parts))
        )[0]:
            self._said.add("masked")
            notice(
                f"the rule chose {action!r:.60}, which the mask forbids, and the env was given it. "
                "A trained policy may not do that. Give the rule a mask argument, and obey it."
            )


def _numbers(rule: Any) -> dict[str, bytes]:
    held = getattr(owner_of(rule), "__dict__", {}).items()
    return {k: np.asarray(x).tobytes() for k, x in held if isinstance(x, Number | np.ndarray)}


def _predictor(model: Any, deterministic: bool) -> Callable[..., Any]:
    """One episode of a model with Stable-Baselines3's interface, played as that library would."""
    normalizer = getattr(model, "get_vec_normalize_env", lambda: None)()
    named = argument_names(model.predict)
    carried = {"state": None, "episode_start": np.ones(1, bool)}

    def predict(obs: Any, **masks: Any) -> Any:
        seen = obs if normalizer is None else normalizer.normalize_obs(obs)
        given = {name: value for name, value in carried.items() if name in named}
        action, state = model.predict(seen, deterministic=deterministic, **given, **masks)
        carried.update(state=state, episode_start=np.zeros(1, bool))
        return action

    return predict
