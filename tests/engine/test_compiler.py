"""A library's bits follow from its key, whatever the compiler did on another day."""

import json
import shutil

import pytest
import torch
from probes import QUIET, assert_same_bits

import canter
from canter.engine import Engine
from canter.tracking import differences, provenance


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Makes CXX a script that runs these lines and then g++. ``$library`` is set for a build."""
    script = tmp_path / "c++"

    def write(lines="", flags=""):
        script.write_text(
            f'#!/bin/sh\ncd {tmp_path}\nlibrary=$(echo "$@" | grep -o "[^ ]*main[.]so")\n'
            f'{lines}\nexec {shutil.which("g++")} "$@" {flags}\n'
        )
        script.chmod(0o755)

    monkeypatch.setenv("CXX", str(script))
    monkeypatch.setenv("CANTER_CACHE", str(tmp_path / "cache"))
    return write


def failing(times):
    """As a compiler does that is killed, with half of its file written."""
    return f"""
        touch failures
        if [ -n "$library" ] && [ $(wc -l < failures) -lt {times} ]; then
            echo >> failures; echo half > "$library"
            echo "g++: fatal error: out of memory" >&2; exit 1
        fi"""


def compiled():
    """Gives 1 and the back end, or 0 if the compiler may take (x + 1e8) - 1e8 for x."""
    step = Engine(compile=True).function(lambda x, y: x - ((x + y) - y))
    return step(torch.ones(16), torch.full((16,), 1e8))[0].item(), step.backend


@pytest.mark.slow
def test_a_failure_is_shown_and_leaves_nothing_behind(compiler, tmp_path, libraries, notices):
    compiler(failing(3))
    assert compiled() == (1, "traced")
    assert not list(tmp_path.glob("cache/*"))
    assert compiled() == compiled() == (1, "inductor")
    assert libraries == [True, True]
    assert len(notices) == 3 and all("out of memory" in line for line in notices)

    (index,) = tmp_path.glob("cache/*/index.json")
    index.write_text(index.read_text().replace("strides", "other"))
    assert compiled() == (1, "inductor") and "strides" in index.read_text()


@pytest.mark.slow
def test_other_flags_get_a_library_of_their_own(compiler, monkeypatch):
    compiler()
    assert compiled() == (1, "inductor")
    with monkeypatch.context() as patch:
        patch.setenv("TORCHINDUCTOR_CPP_ENABLE_UNSAFE_MATH_OPT_FLAG", "1")
        assert compiled() == (0, "inductor")
    compiler(flags="-funsafe-math-optimizations")
    assert compiled() == (0, "inductor")
    compiler()
    assert compiled() == (1, "inductor")


@pytest.mark.slow
def test_a_step_with_no_stand_in_keeps_inductors_wrapper_in_silence(libraries, notices):
    step = Engine(compile=True).function(lambda x: x.bfloat16().sum(1) * x.bfloat16().sum())
    assert step(torch.ones(2, 4)).tolist() == [32, 32]
    assert (step.backend, libraries, notices) == ("inductor", [False], [])


@pytest.mark.slow
def test_a_run_of_which_only_acting_was_compiled_resumes_exactly(compiler, tmp_path):
    compiler('if [ -n "$library" ] && [ -e broken ] && grep -q sqrt "$1"; then exit 1; fi')
    (tmp_path / "broken").touch()
    algorithm = canter.PPO(hidden=(8,), rollout_steps=16, epochs=1, lr=0.01)
    settings = {**QUIET, "n_envs": 2, "compile": True}
    whole = canter.train(algorithm, "Pendulum-v1", steps=64, **settings)
    canter.train(algorithm, "Pendulum-v1", steps=32, out=tmp_path / "run", **settings)
    (tmp_path / "broken").unlink()
    resumed = canter.resume(tmp_path / "run", steps=64)
    assert_same_bits(resumed.learner, whole.learner)
    record = json.loads((tmp_path / "run/run.json").read_text())
    assert (record["backend"], record["inexact"]) == ("traced", [])
    assert record["provenance"]["compiler"] == provenance()["compiler"] is not None


def test_another_compiler_is_a_reason_why_a_run_is_not_exact(compiler, monkeypatch):
    compiler('echo "c++ 1.0"; exit')
    stored = provenance()
    assert differences(stored, provenance()) == []
    compiler('echo "c++ 1.0"; exit', flags="-ffast-math")
    assert differences(stored, provenance()) == [
        "the compiler is another build of c++ 1.0, or has other flags"
    ]
    compiler('echo "c++ 2.0"; exit')
    monkeypatch.setenv("TORCHINDUCTOR_CPP_MARCH", "x86-64")
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", "elsewhere")
    monkeypatch.setenv("MKL_CBWR", "COMPATIBLE")
    assert differences(stored, provenance()) == [
        "MKL_CBWR was unset and is now COMPATIBLE",
        "the compiler was c++ 1.0 and is now c++ 2.0",
        "TORCHINDUCTOR_CPP_MARCH was unset and is now x86-64",
    ]
    assert len(differences(stored, provenance(compiled=False))) == 1
