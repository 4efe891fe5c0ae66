"""All of an algorithm's defaults can be seen in one place."""

import pytest

import canter
from canter import parts
from canter.config.registry import NAMES, algorithm_class
from canter.core.options import declared, idle_options

CLASSES = [algorithm_class(name) for name in NAMES]
OFF = {"cnn": "plain", "network": "mlp", "preprocessing": "auto", "n_step": 1, "memory_window": 16}


@pytest.mark.parametrize("cls", CLASSES, ids=NAMES)
def test_a_class_states_every_default_but_for_switches_that_are_off(cls):
    options = declared(cls)
    if cls.__base__ in CLASSES:  # a variant, which shows what differs
        assert cls.__base__.__base__ not in CLASSES
    else:
        unseen = [
            name
            for name, item in options.items()
            if name not in vars(cls)
            and item.default not in (None, False, OFF.get(name))
            and not (item.option.needs in options and not options[item.option.needs].default)
        ]
        assert not unseen
    assert len(cls.__mro__[:-1]) <= 4


def test_a_bare_value_is_a_new_default_with_the_inherited_checks():
    @parts.options
    class Patient(canter.PPO):
        gamma = 0.999
        memory_size = 8

    assert (Patient().gamma, Patient(gamma="0.5").gamma, canter.PPO().gamma) == (0.999, 0.5, 0.99)
    assert declared(Patient)["gamma"].option == declared(canter.PPO)["gamma"].option
    assert not idle_options(Patient())
    with pytest.raises(canter.UsageError, match=r"gamma must be at most 1.*default is 0\.999"):
        Patient(gamma=2)
