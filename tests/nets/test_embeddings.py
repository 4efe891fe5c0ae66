"""Text, and boards of codes."""

import re
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from probes import QUIET, Bandit, small

import canter
from canter.core.gym_spaces import to_space
from canter.nets.embeddings import Tokens

EAGER = {**QUIET, "compile": False}
TEXT = to_space(spaces.Text(200), pads=True)


def tokens(text):
    found = Tokens(TEXT)(torch.tensor(TEXT.flatten(text)[0])[None])[0]
    return found[found > 0].tolist()


@given(st.text("abAB01é日 ,.\n", max_size=30))
def test_equal_words_and_no_others_are_equal_tokens(text):
    words = re.findall(r"\w+|\S", text)
    assert tokens(text) == [token for word in words for token in tokens(word)]
    assert len(tokens(text)) == len(words) and len(set(tokens(text))) == len(set(words))
    assert TEXT.as_given(TEXT.flatten(text)) == text


def test_tokens_never_change_since_stored_policies_depend_on_them():
    assert tokens("go to the red door, né?") == [
        2764242,
        4706900,
        2033325,
        12292117,
        10808436,
        16481668,
        9679316,
        1356952,
    ]


@pytest.mark.parametrize(
    ("space", "texts"),
    [
        (spaces.Text(30), ["put red on blue", "put blue on red", "", "déjà vu"]),
        (spaces.Text(4, charset="ACGT"), ["ACGT", "AGCT", "TTTA", "TTT"]),
    ],
)
def test_texts_are_told_apart_by_their_words_and_their_order(space, texts, tmp_path):
    env = Bandit(spaces.Discrete(4), lambda index, action: index == action, space, texts)
    canter.train(small("dqn"), env, steps=300, **EAGER).policy.save(tmp_path / "p.safetensors")
    policy = canter.load(tmp_path / "p.safetensors")
    assert [policy.act(text) for text in texts] == policy.act(texts).tolist() == [0, 1, 2, 3]
    with pytest.raises(canter.UsageError, match="larger max_length"):
        policy.act("A" * 31)


def test_a_boards_codes_are_names_and_not_amounts():
    """No threshold on the code tells odd from even."""
    space = spaces.MultiDiscrete(np.full((5, 6), 200))
    boards = [np.full((5, 6), code) for code in range(100, 108)]
    env = Bandit(spaces.Discrete(2), lambda index, action: index % 2 == action, space, boards)
    policy = canter.train(small("dqn", lr=1e-3), env, steps=250, **EAGER).policy
    assert policy.prepare.kinds == ("codes",)
    assert policy.act(np.stack(boards)).tolist() == [0, 1] * 4


@pytest.mark.extras
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("MiniGrid-Fetch-5x5-N2-v0", {}),
        ("BabyAI-GoToLocal-v0", {"frame_stack": 2}),
        ("MiniGrid-Empty-5x5-v0", {"wrappers": ["minigrid.wrappers:FullyObsWrapper"]}),
    ],
)
def test_minigrid_comes_as_it_is(env, settings, tmp_path):
    import onnxruntime

    train = partial(canter.train, small("ppo"), env, n_envs=2, **settings, **EAGER)
    policy = train(steps=128).policy
    assert policy.prepare.kinds == ("vector", "codes", "text")
    train(steps=64, out=tmp_path / "run")
    torch.testing.assert_close(
        canter.resume(tmp_path / "run", steps=128).policy.state_dict(),
        policy.state_dict(),
        rtol=0,
        atol=0,
    )
    if not settings:
        obs, _ = gym.make(env).reset(seed=0)
        policy.export(tmp_path / "policy.onnx")
        session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
        room = session.get_inputs()[2].shape[1]
        arrays = {**obs, "mission": np.frombuffer(obs["mission"].encode().ljust(room, b"\0"), "B")}
        (action,) = session.run(None, {key: np.asarray(x)[None] for key, x in arrays.items()})
        assert action[0] == policy.act(obs)


@pytest.mark.extras
def test_minigrids_pictures_stay_pictures():
    wrappers = ["minigrid.wrappers:RGBImgPartialObsWrapper"]
    with canter.make_envs("MiniGrid-Empty-5x5-v0", 1, wrappers=wrappers) as envs:
        assert small("ppo").build(envs.spec).policy.prepare.kinds == ("vector", "picture", "text")
