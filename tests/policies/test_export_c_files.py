"""The two files of a C export: their interface, their names, and when they are not written."""

import os
import re

import numpy as np
import probes
import pytest
import torch
from c_programs import STRICT, Program, run
from exportable import TORQUES, VECTOR, build, spec_of
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, Tuple

import canter
from canter.cli.main import main
from canter.policies.export.c.interface import prefix_of

BOTH = """
#include <cstdio>
#include "arm.h"
#include "leg.h"
#include "arm.h"

int main() {
  const float obs[ARM_OBS_SIZE] = {1, 2, -1, 0.5f}, other[LEG_OBS_SIZE] = {-2, 0, 0, 1};
  float action[ARM_ACTION_SIZE];
  auto show = [&] { std::printf("%.9g %.9g\\n", (double)action[0], (double)action[1]); };
  void (*const flat)(const float *, float *) = arm_act;
  flat(obs, action), show();
  leg_context left, right = {};
  leg_reset_r(&left);
  for (int step = 0; step < 2; ++step) {
    leg_act(obs, action), show();
    leg_act_r(&left, other, action), show();
    leg_act_r(&right, obs, action), show();
  }
}
"""


def test_two_exports_link_into_one_cpp_program_and_contexts_stay_apart(tmp_path):
    wide = spec_of(Box(-3, 3, (4,), np.float64), TORQUES)
    arm, leg = build("sac", wide), build("ppo", spec_of(VECTOR, TORQUES), memory="gru")
    arm.export(tmp_path / "arm.c"), leg.export(tmp_path / "leg.c")
    assert sorted(os.listdir(tmp_path)) == ["arm.c", "arm.h", "leg.c", "leg.h"]
    (tmp_path / "both.cpp").write_text(BOTH)
    (tmp_path / "unity.c").write_text('#include "arm.c"\n#include "leg.c"\n')
    run("gcc", *STRICT, "-c", "arm.c", "leg.c", "unity.c", cwd=tmp_path)
    run("g++", *STRICT[1:], "both.cpp", "arm.o", "leg.o", cwd=tmp_path)
    obs = np.float32([[1, 2, -1, 0.5], [-2, 0, 0, 1], [1, 2, -1, 0.5]])
    first, state = leg.step(obs)
    wanted = [arm.act(obs[0]), *first, *leg.step(obs, state)[0]]
    np.testing.assert_allclose(np.loadtxt(run(tmp_path / "a.out").splitlines()), wanted, atol=1e-5)
    symbols = re.findall(r"(\w) (\w+)$", run("nm", tmp_path / "leg.o"), re.M)
    assert {name for kind, name in symbols if kind == "U"} <= {"expf", "tanhf"}
    assert {name for kind, name in symbols if kind in "bBdD"} == {"leg_shared"}


def declared(path):
    return re.search(r"^void \w+_act\((.*)\);", path.with_suffix(".h").read_text(), re.M)[1]


def test_it_takes_only_what_the_actor_reads_and_holds_only_the_actors_weights(tmp_path):
    obs = Dict(gear=Discrete(3), joints=VECTOR, terrain=Box(-1, 1, (5000,)), up=MultiBinary(2))
    spec = spec_of(obs, Tuple([TORQUES, Discrete(4)]), "info")
    build("ppo", spec, actor_keys=("gear", "joints", "up")).export(path := tmp_path / "arm.c")
    assert declared(path) == (
        "const int32_t *obs_gear, const float *obs_joints, const uint8_t *obs_up, "
        "const uint8_t *action_mask, float *action_0, int32_t *action_1"
    )
    assert path.stat().st_size < 20_000


def test_an_image_is_converted_and_scaled_in_one_pass(tmp_path):
    policy = build("dqn", spec_of(Box(0, 255, (8, 6, 6), np.uint8), Discrete(2)), bottleneck=2)
    policy.export(path := tmp_path / "arm.c")
    assert declared(path) == "const uint8_t *obs, int32_t *action"
    image, filtered = 8 * 6 * 6, 16 * 4 * 4
    assert f"float floats[{image + filtered}];\n}} arm_context" in (tmp_path / "arm.h").read_text()


def test_a_flat_box_is_float_whatever_its_type(tmp_path):
    policy = build("ppo", spec_of(Box(0, 255, (3,), np.uint8), Box(-50, 50, (2,), np.int64)))
    policy.export(path := tmp_path / "arm.c")
    assert declared(path) == "const float *obs, float *action"


KEYS = ["*/ int x; /*", "a-b", "a_b", "A_B", "??/", 'x"\n#error \\', "int", "$w0", "角", "act", ""]


@pytest.mark.parametrize("name", ['9 "lives"\n??-*.c', "obs.c"])
def test_names_and_keys_stay_text(name, tmp_path):
    policy = build("td3", spec_of(Dict(dict.fromkeys(KEYS, Box(-1, 1, (1,)))), TORQUES))
    policy.export(path := tmp_path / name)
    assert len(os.listdir(tmp_path)) == 2 and path.with_suffix(".h").read_bytes().isascii()
    program, values = Program(path, flags=["-O0"]), np.linspace(-1, 1, len(KEYS), dtype=np.float32)
    step = {field[0]: x for field, x in zip(program.inputs, values, strict=True)}
    wanted = policy.act(policy.spec.obs.unflatten(values[:, None]))
    np.testing.assert_allclose(program.play([{"first": 1, **step}])[0][0], wanted, atol=1e-5)


def test_prefixes():
    stems = "arm", "left-arm.v2", "2dof", "_", "腕", "脚"
    wanted = "arm left_arm_v2 policy_2dof policy u8155 u811a"
    assert [*map(prefix_of, stems)] == wanted.split()


def test_a_header_from_another_export_does_not_compile(tmp_path):
    for folder, hidden in ("a", (8, 8)), ("b", (16, 16)):
        build("td3", spec_of(VECTOR, TORQUES), hidden=hidden).export(tmp_path / folder / "arm.c")
    (tmp_path / "a" / "arm.h").replace(tmp_path / "b" / "arm.h")
    with pytest.raises(AssertionError, match="another export"):
        run("gcc", "-fsyntax-only", tmp_path / "b" / "arm.c")


class Unusual(torch.nn.Linear):
    def forward(self, x):
        return super().forward(torch.special.bessel_j1(x))


class ThroughPython(torch.nn.Linear):
    def forward(self, x):
        return super().forward(torch.tensor(x.tolist()))


@pytest.fixture
def old(tmp_path):
    """A path whose two files are there already, and must stay as they are."""
    before = {tmp_path / name: name for name in ("arm.c", "arm.h")}
    for path, text in before.items():
        path.write_text(text)
    yield tmp_path / "arm.c"
    assert {path: path.read_text() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("actor", "message"),
    [
        (Unusual, r"cannot export.*bessel_j1.* at test_export_c_files.py:\d+"),
        (ThroughPython, "was not written.*where the policy gives"),
    ],
)
def test_a_failure_is_one_line_and_keeps_both_files(actor, message, old):
    with pytest.raises(canter.CanterError, match=message) as caught:
        build("td3", spec_of(VECTOR, TORQUES), actor=actor).export(old)
    assert "\n" not in str(caught.value)


def test_a_header_of_the_users_own_is_not_replaced(old):
    with pytest.raises(canter.UsageError, match=r"arm\.h was not written by Canter"):
        build("td3", spec_of(VECTOR, TORQUES)).export(old)


def test_nothing_is_written_unchecked(old, monkeypatch):
    policy = build("td3", spec_of(VECTOR, TORQUES))
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(canter.CanterError, match="cannot compile.*false ended with status 1"):
        policy.export(old)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(canter.UsageError, match="Install GCC or Clang"):
        policy.export(old)


@pytest.mark.parametrize("header", [{}, {"arm.h": "/* written by Canter */"}])
def test_the_header_is_put_back_if_the_source_cannot_be_written(header, tmp_path):
    (tmp_path / "arm.c").mkdir()
    for name, text in header.items():
        (tmp_path / name).write_text(text)
    with pytest.raises(canter.CanterError, match=r"cannot write .*arm\.c"):
        build("td3", spec_of(VECTOR, TORQUES)).export(tmp_path / "arm.c")
    assert {x.name: x.read_text() for x in tmp_path.iterdir() if x.is_file()} == header


def test_the_command_writes_the_same_bytes_and_says_how_to_call_them(tmp_path, capsys):
    settings = {"out": tmp_path / "run", "compile": False}
    policy = probes.learn("ppo", "Pendulum-v1", 8, settings).policy
    with torch.inference_mode():
        policy.export(tmp_path / "direct" / "arm.c")
    capsys.readouterr()
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "arm.c")]) == 0
    wrote, call, sizes = capsys.readouterr().out.splitlines()
    assert "arm.c, with arm.h" in wrote and "bytes of constants" in sizes
    assert call == "  void arm_act(const float *obs, float *action)"
    for name in "arm.c", "arm.h":
        assert (tmp_path / name).read_bytes() == (tmp_path / "direct" / name).read_bytes()
