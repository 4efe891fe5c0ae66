"""A library's bits follow from its key, whatever the compiler did on another day."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time

import pytest
import torch
from probes import QUIET, assert_same_bits

import canter
from canter.engine import Engine
from canter.engine.native import libraries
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
        if [ -n "$library" ] && grep -q kernel0 "$1" && [ $(wc -l < failures) -lt {times} ]; then
            echo >> failures; echo half > "$library"
            echo "g++: fatal error: out of memory" >&2; exit 1
        fi"""


def compiled():
    """Gives 1 and the back end, or 0 if the compiler may take (x + 1e8) - 1e8 for x."""
    step = Engine(compile=True).function(lambda x, y: x - ((x + y) - y))
    return step(torch.ones(16), torch.full((16,), 1e8))[0].item(), step.backend


def test_a_failure_is_shown_and_leaves_nothing_behind(compiler, tmp_path, notices):
    compiler(failing(3))
    assert compiled() == (1, "traced")
    assert not list(tmp_path.glob("cache/*"))
    assert compiled() == compiled() == (1, "inductor")
    assert len(notices) == 3 and all("out of memory" in line for line in notices)

    whole = {file: file.read_bytes() for file in tmp_path.glob("cache/*")}
    (damaged := min(whole, key=lambda file: len(whole[file]))).unlink()
    damaged.write_bytes(whole[damaged][:1000])
    assert compiled() == (1, "inductor") and damaged.read_bytes() == whole[damaged]


@pytest.mark.slow
def test_other_flags_get_a_library_of_their_own(compiler):
    compiler()
    assert compiled() == (1, "inductor")
    # Not -ffast-math, whose library would have this process flush subnormals from then on.
    compiler(flags="-fassociative-math -fno-signed-zeros")
    assert compiled() == (0, "inductor")
    compiler()
    assert compiled() == (1, "inductor")


@pytest.mark.slow
def test_a_cache_that_cannot_be_written_costs_only_time(tmp_path, monkeypatch, notices):
    (tmp_path / "file").touch()
    monkeypatch.setenv("CANTER_CACHE", str(tmp_path / "file/cache"))
    assert compiled() == (1, "inductor")
    assert notices and all("Set CANTER_CACHE to a writable folder" in line for line in notices)


@pytest.mark.slow
def test_the_oldest_libraries_go_and_other_files_stay(compiler, tmp_path, monkeypatch):
    compiler()
    monkeypatch.setattr(libraries, "CACHE_ENTRIES", 2)
    (tmp_path / "cache").mkdir()
    (notes := tmp_path / "cache/my-notes.so").touch()
    for number in range(4):
        source = f'extern "C" int number() {{ return {number}; }}'
        assert libraries.Library(source, []).load().number() == number
    assert notes.exists() and len(list(tmp_path.glob("cache/*"))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_run_says_that_it_compiles_and_a_signal_ends_that(compiler, tmp_path, number):
    compiler('if [ -n "$library" ]; then echo $$ >> started; exec sleep 600; fi')
    command = [sys.executable, "-m", "canter", "train", "ppo", "CartPole-v1", "--out", "run"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert any("compiling" in line for line in process.stderr)
        time.sleep(0.5)
        process.send_signal(number)
        assert process.wait(30) == 128 + number
    for started in (tmp_path / "started").read_text().split():
        with pytest.raises(ProcessLookupError):
            os.kill(int(started), 0)
    compiler()
    assert json.loads((tmp_path / "run/run.json").read_text())["status"] == "interrupted"
    assert canter.resume(tmp_path / "run", steps=2048, progress=False).status == "finished"


@pytest.mark.slow
def test_a_run_of_which_only_acting_was_compiled_resumes_exactly(compiler, tmp_path):
    compiler(
        'if [ -n "$library" ] && [ -e broken ] && grep -q __builtin_sqrt "$1"; then exit 1; fi'
    )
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
