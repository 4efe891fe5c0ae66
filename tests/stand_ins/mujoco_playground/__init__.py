"""A stand-in with the interface of MuJoCo Playground 0.2, as read in its source."""

from types import SimpleNamespace

registry = SimpleNamespace(
    ALL_ENVS=("Joystick",),
    get_default_config=lambda name: SimpleNamespace(episode_length=6, asymmetric=True),
    load=lambda name, config: config,
    get_domain_randomizer=lambda name: None,
)
