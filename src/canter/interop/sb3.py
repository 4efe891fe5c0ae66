"""A Stable-Baselines3 model's weights as a Canter policy that gives the same actions."""

import dataclasses
import itertools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from canter.core.actions import ActionLayout
from canter.core.errors import CanterError, StorageError, UsageError, first_line
from canter.core.spaces import Space
from canter.core.specs import EnvSpec
from canter.engine.randomness import seeded
from canter.envs import EpisodeRunner
from canter.envs.sources import as_source
from canter.interop import sb3_inputs
from canter.interop.sb3_files import Weights, read_zip
from canter.interop.sb3_inputs import Statistics
from canter.nets.architecture import Architecture
from canter.nets.features import Image, OneHot, converter
from canter.nets.layers import ACTIVATIONS, flatten
from canter.policies.policy import Description, Policy

_INSTEAD = "canter.evaluate(model, env) takes the loaded model as it is."


class Layer(NamedTuple):
    weight: NDArray[np.float64]  # [outputs, inputs]
    bias: NDArray[np.float64]  # [outputs]


class Family(NamedTuple):
    """Where one of their policy classes keeps the layers that act."""

    rule: str
    role: str
    activation: str
    stacks: tuple[str, ...]
    """Sequences of linear layers and activations, in the order that they run."""
    heads: tuple[str, ...] = ()
    """Linear layers that follow them, side by side."""


_FAMILIES = {
    "stable_baselines3.common.policies": Family(
        "Stochastic",
        "actor",
        "tanh",
        ("mlp_extractor.shared_net", "mlp_extractor.policy_net"),
        ("action_net",),
    ),
    "stable_baselines3.dqn.policies": Family("Greedy", "critic", "relu", ("q_net.q_net",)),
    "stable_baselines3.td3.policies": Family("Deterministic", "actor", "relu", ("actor.mu",)),
    "stable_baselines3.sac.policies": Family(
        "Squashed", "actor", "relu", ("actor.latent_pi",), ("actor.mu", "actor.log_std")
    ),
}


def from_sb3(
    zip: str | os.PathLike[str],
    env: Any,
    *,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] = (),
    normalizer: Any = None,
    obs_mean: ArrayLike | None = None,
    obs_var: ArrayLike | None = None,
) -> Policy:
    """The ``MlpPolicy`` of a saved PPO, A2C, DQN, TD3, DDPG or SAC model. No code in it can run.

    ``env`` is what ``train`` takes. ``normalizer`` is the ``VecNormalize`` that the model was
    trained under, or ``False`` for none. ``obs_mean`` and ``obs_var`` stand for one with those
    statistics, and the default ``clip_obs`` and ``epsilon``.
    """
    if not isinstance(zip, str | os.PathLike):
        raise UsageError(
            f"from_sb3 takes the path of a zip, not a {type(zip).__name__}. Call model.save(path)."
        )
    path = Path(zip)
    if not path.is_file() and os.path.isfile(f"{path}.zip"):  # save("ppo") writes ppo.zip
        path = Path(f"{path}.zip")
    data, weights = read_zip(path)
    with EpisodeRunner(as_source(env, env_kwargs, wrappers), 1) as runner:
        # The model has learned with no masks, so it needs none to act.
        spec = dataclasses.replace(runner.spec, n_envs=1, mask=None)
    statistics = sb3_inputs.given_statistics(spec.obs, normalizer, obs_mean, obs_var)
    known = statistics is not None or normalizer is not None
    try:
        return _convert(str(path), data, weights, spec, statistics, known)
    except CanterError:
        raise
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise StorageError(
            f"the settings and weights in {path} are not those of an MlpPolicy "
            f"({first_line(error)}). Save the model again with Stable-Baselines3 2."
        ) from error


def _convert(
    source: str,
    data: dict[str, Any],
    weights: Weights,
    spec: EnvSpec,
    statistics: Statistics | None,
    known: bool,
) -> Policy:
    """``known`` is whether the user has said if the observations were normalised."""
    options = data.get("policy_kwargs") or {}
    obs = sb3_inputs.stored_space(data["observation_space"], source)
    action = sb3_inputs.stored_space(data["action_space"], source)
    family = _family(source, data, options, weights)
    activation = _activation(source, family, options)
    sb3_inputs.check_env_fits(obs, action, spec, source, any_bounds=known)
    if not known:
        sb3_inputs.check_not_normalized(data, obs, source)
    layers, extra, settings = _layers(family, weights), {}, {}

    # With statistics, the first layer gets standardised values on both sides.
    if statistics is None:
        layers[0] = _first_layer(layers[0], obs, spec.obs, options.get("normalize_images", True))
    else:
        layers[0] = layers[0]._replace(weight=layers[0].weight * statistics.stretch)
    if family.rule == "Greedy":
        settings["epsilon"] = float(data.get("exploration_rate", 0.0))
    elif family.rule == "Stochastic" and spec.action.kind == "box":
        layers[-1], extra["rule.log_std"] = _in_unit_range(
            layers[-1], weights["log_std"], spec.action
        )
    elif family.rule == "Stochastic" and spec.action.kind == "multi_binary":
        layers[-1] = _as_pairs(layers[-1])

    hidden = tuple(len(layer.bias) for layer in layers[:-1])
    encoder = flatten if spec.obs.is_grid else None
    architecture = Architecture(family.role, hidden, activation, encoder)
    with seeded(0, torch.device("cpu")):
        description = spec, architecture, family.rule, settings, bool(statistics)
        policy = Policy(Description(*description, preprocessing="basic"))
    state: dict[str, Any] = {**policy.state_dict(), **extra}
    for index, layer in enumerate(layers):
        state |= {f"network.body.{2 * index}.{name}": x for name, x in layer._asdict().items()}
    policy.load_weights(state)
    if statistics:
        sb3_inputs.standardize(policy, max(data.get("num_timesteps", 0), 1), statistics)
    return policy


def _family(source: str, data: dict[str, Any], options: dict[str, Any], weights: Weights) -> Family:
    module = data["policy_class"].get("__module__")
    extractor = sb3_inputs.class_name(options.get("features_extractor_class", ""))
    if module not in _FAMILIES:
        found = f"a policy class from {module}"
    elif data.get("use_sde") or options.get("use_sde"):
        found = "gSDE (use_sde=True)"
    elif extractor not in ("", "stable_baselines3.common.torch_layers.FlattenExtractor"):
        found = f"the features extractor {extractor}"
    elif any("features_extractor" in name for name in weights):
        found = "a CNN"
    else:
        return _FAMILIES[module]
    raise UsageError(
        f"{source} uses {found}, and only the plain MlpPolicy of PPO, A2C, DQN, TD3, DDPG and SAC "
        f"can be imported. {_INSTEAD}"
    )


def _activation(source: str, family: Family, options: dict[str, Any]) -> str:
    if "activation_fn" not in options:
        return family.activation
    names = {f"{cls.__module__}.{cls.__name__}": name for name, cls in ACTIVATIONS.items()}
    found = sb3_inputs.class_name(options["activation_fn"])
    if found not in names:
        known = ", ".join(cls.__name__ for cls in ACTIVATIONS.values())
        raise UsageError(
            f"{source} uses the activation {found:.100}, and only these classes of torch.nn can be "
            f"imported: {known}. {_INSTEAD}"
        )
    return names[found]


def _layers(family: Family, weights: Weights) -> list[Layer]:
    """The linear layers from observation to action, with the heads joined into one."""
    unused = {name for name in weights if name.startswith(family.stacks + family.heads)}

    def take(name: str) -> Layer:
        unused.difference_update({f"{name}.weight", f"{name}.bias"})
        return Layer(weights[f"{name}.weight"], weights[f"{name}.bias"])

    layers = []
    for stack in family.stacks:
        for index in itertools.count(0, 2):
            if f"{stack}.{index}.weight" not in weights:
                break
            layers.append(take(f"{stack}.{index}"))
    if heads := [take(name) for name in family.heads]:
        layers.append(Layer(*(np.concatenate(parts) for parts in zip(*heads, strict=True))))
    if unused:
        raise ValueError(f"{min(unused)} is not part of a linear layer")
    return layers


def _first_layer(layer: Layer, stored: Space, own: Space, normalize_images: bool) -> Layer:
    """Undo the two libraries' differences in how bytes are scaled and channels ordered."""
    prepare = converter(own)
    if isinstance(prepare, OneHot):
        return layer
    positions = sb3_inputs.input_positions(stored, own)
    if isinstance(prepare, Image):
        positions = positions[None].transpose(prepare.axes)
    theirs = 255 if normalize_images and sb3_inputs.is_picture(own) else 1
    scale = math.prod(prepare.divisors) / theirs
    return Layer(layer.weight[:, positions.ravel()] * scale, layer.bias)


def _in_unit_range(layer: Layer, log_std: Any, space: Space) -> tuple[Layer, Any]:
    """Their Gaussian is in the env's units, where ours has the bounds at -1 and 1."""
    scaled = ActionLayout(space).scaled
    low, high = np.where(scaled, space.low.ravel(), -1), np.where(scaled, space.high.ravel(), 1)
    middle, half = (high + low) / 2, np.where(high > low, (high - low) / 2, 1)
    return Layer(layer.weight / half[:, None], (layer.bias - middle) / half), log_std - np.log(half)


def _as_pairs(layer: Layer) -> Layer:
    """A Bernoulli logit x is the categorical logits (0, x)."""
    return Layer(*(np.stack([0 * x, x], 1).reshape(-1, *x.shape[1:]) for x in layer))
