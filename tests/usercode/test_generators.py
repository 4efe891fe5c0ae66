"""Borrowed generators give what one's own would, though their states are copied as memory."""

import random

import numpy as np
import pytest

from canter.core.seeds import derive
from canter.usercode.generators import Lender, Streams, own_generators

KINDS = {
    "random": (random.Random, lambda rng: rng.gauss(), random),
    "numpy.random": (
        lambda seed: np.random.RandomState(seed % 2**32),
        lambda rng: rng.normal(),
        np.random,
    ),
}


@pytest.mark.parametrize("name", KINDS)
def test_a_borrower_and_the_program_each_keep_their_stream_and_its_spare_normal(name):
    make, draw, shared = KINDS[name]
    shared.seed(3)
    program, borrower = make(3), make(derive(7, "streams", name))
    streams = Streams(Lender(), 7)
    for step in range(700):  # past the end of the generator's block of words
        assert streams.run(draw, shared) == draw(borrower)
        if step % 3:
            assert draw(shared) == draw(program)
        if step % 99 == 0:
            state, streams = streams.state_dict(), Streams(Lender())
            assert name != "random" or state["states"][name] == borrower.getstate()
            streams.load_state_dict(state)


def test_a_bit_generator_that_numpy_is_given_later_is_lent_too():
    with own_generators("earlier"):
        usual = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(1))
    try:
        with own_generators("later"):
            np.random.random()
        assert np.random.get_bit_generator().state == np.random.PCG64(1).state
    finally:
        np.random.set_bit_generator(usual)
