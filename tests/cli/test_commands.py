import json
import re
import shutil

import pytest
from probes import python

import canter
from canter.cli.main import COMMANDS, main
from canter.config.reading import read_config


def run(capsys, line, *more):
    status = main([*line.split(), *map(str, more)])
    return status, *capsys.readouterr()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    out = tmp_path_factory.mktemp("run")
    line = f"train ppo CartPole-v1 --steps 512 --encoder probes:Encoder --epochs 2 --out {out}"
    assert main(line.split()) == 0
    return out


def test_help_loads_no_pytorch():
    script = f"""
import sys
from canter.cli.main import main
assert main(["--help"]) == 0 and all(main([name, "--help"]) == 0 for name in {list(COMMANDS)})
assert "torch" not in sys.modules
"""
    assert "--eval-every" in python("-c", script).stdout


def test_help_shows_the_presets_values(capsys):
    assert re.search(
        r"--gamma +Discount factor. \[0.98\]", run(capsys, "train ppo CartPole-v1 -h")[1]
    )


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train", "Usage: canter train"),
        ("train ppp CartPole-v1", "Did you mean 'ppo'"),
        ("train ppo CartPol-v1", "Did you mean 'CartPole-v1'"),
        ("train ppo CartPole-v1 --gama 0.9", "Did you mean '--gamma'"),
        ("train ppo CartPole-v1 -steps 9", "Did you mean '--steps'"),
        ("train ppo CartPole-v1 --gamma 2", "at most 1"),
        ("train ppo CartPole-v1 --lr -1", "at least 0"),
        ("train ppo CartPole-v1 --steps lots", "a whole number"),
        ("train ppo CartPole-v1 --steps", "needs a value"),
        ("train ppo CartPole-v1 --activation rleu", "Did you mean 'relu'"),
        ("train ppo CartPole-v1 --env-kwargs gravty=1", "gravty"),
        ("train ppo nowhere:make", "cannot import"),
        ("train sac CartPole-v1", "Use DQN or PPO"),
        ("train dqn Pendulum-v1", "Use SAC"),
        ("train --config nowhere.toml", "cannot read"),
        ("resume . --gamma 0.5", "cannot change on resume"),
        ("train --algo ppo", "words, not flags"),
        ("train ppo mine.py:make", "'mine:make'"),
        ("sweep ppo CartPole-v1", "--out is missing"),
        ("sweep ppo CartPole-v1 --out s --vary clp=1", "Did you mean 'clip'"),
    ],
)
def test_wrong_usage_gets_one_line_and_leaves_nothing(line, message, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, err = run(capsys, line)
    assert (status, out, err.count("\n"), list(tmp_path.iterdir())) == (2, "", 1, [])
    assert message in err


def test_flags_in_their_many_forms(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    flags = "--steps=1e2 --hidden 8 4 --lr 1e-3:0 --no-double --dueling --tau none"
    flags += " --n_step 2 --compile false --env-kwargs sutton_barto_reward=true"
    status, out, err = run(
        capsys,
        f"train --seed 3 dqn --no-progress CartPole-v1 {flags}",
    )
    config = read_config("runs/dqn-CartPole-v1-1/config.toml").config({})
    changes = {"hidden": (8, 4), "lr": canter.Linear(1e-3, 0), "double": False, "n_step": 2}
    assert config.algorithm == canter.preset("dqn", "CartPole-v1", **changes)
    assert (status, err, config.seed, config.steps) == (0, "", 3, 100)
    assert "eager back end" in out and "score: -1 " in out


def test_eval_gives_the_runs_own_final_score(folder, capsys):
    stored = [
        float(row.split(",")[3])
        for row in (folder / "scores.csv").read_text().split()
        if row.startswith("last")
    ]
    assert json.loads(run(capsys, "eval --episodes 10 --json", folder)[1])["returns"] == stored
    assert "over 100 episodes" in run(capsys, "eval --best", folder)[1]
    file = folder / "policy.safetensors"
    assert "--allow probes" in run(capsys, "eval", file, "CartPole-v1")[2]
    assert (
        "over 2 episodes"
        in run(capsys, "eval", file, "CartPole-v1", "--allow", "probes", "--seeds", "1,2")[1]
    )
    assert run(capsys, "eval", folder / "nothing")[0] == 1


def test_check_names_the_algorithms_that_suit(capsys):
    status, out, _ = run(capsys, "check Pendulum-v1")
    assert (
        status == 0
        and "reinforce, a2c, ppo, trpo, ddpg, td3, sac, tqc, crossq, xqc, redq, droq\n" in out
        and "steps/s" in out
    )


@pytest.mark.slow
def test_with_no_compiler_training_runs_and_says_so_once(tmp_path):
    flags = ["--steps", "1100", "--compile", "--out", tmp_path / "run"]
    done = python(
        "-m", "canter", "train", "td3", "Pendulum-v1", *flags, PATH=str(tmp_path), CXX="g++"
    )
    assert done.stderr.count("C++ compiler") == 1 and "traced back end" in done.stdout
    assert "steps/s" in done.stderr and "\x1b" not in done.stderr


@pytest.mark.extras
@pytest.mark.parametrize("suffix", ["gif", "mp4"])
def test_play_writes_a_video_with_no_display(folder, suffix, tmp_path, monkeypatch):
    import imageio.v2 as imageio

    monkeypatch.delenv("DISPLAY", raising=False)
    video = tmp_path / f"pole.{suffix}"
    done = python("-m", "canter", "play", folder, "--video", video, "--max-steps", "6")
    frames = imageio.mimread(video)  # a GIF merges frames that are equal
    assert "length: 6" in done.stdout and list(tmp_path.iterdir()) == [video]
    assert (
        1 < len(frames) <= 7
        and frames[0].shape[:2] == (400, 600)
        and (frames[0] != frames[-1]).any()
    )


@pytest.mark.slow
def test_a_wheel_installs_outside_the_checkout_and_trains(tmp_path, pytestconfig):
    source = (
        f"git+{pytestconfig.rootpath.as_uri()}"
        if shutil.which("git") and (pytestconfig.rootpath / ".git").exists()
        else pytestconfig.rootpath
    )
    python("-m", "pip", "wheel", "--no-deps", "-w", tmp_path, source)
    python(
        "-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")
    )
    assert (tmp_path / "site/canter/py.typed").exists()
    script = (
        "import canter as c; print(c.__file__, c.train('ppo', 'CartPole-v1', steps=999).status)"
    )
    done = python("-c", script, cwd=tmp_path, PYTHONPATH=str(tmp_path / "site"))
    assert done.stdout.split() == [str(tmp_path / "site/canter/__init__.py"), "finished"]


def test_a_sweeps_option_goes_to_the_algorithms_that_have_it(capsys, monkeypatch, tmp_path):
    swept = []
    monkeypatch.setattr("canter.sweeps.sweep.run_jobs", lambda jobs, *_: swept.extend(jobs))
    line = "sweep ppo,dqn CartPole-v1 --seeds 1 --epochs 2 --vary n-step=2 lr=0.5 --out"
    assert run(capsys, line, tmp_path)[0] == 0
    groups = {job.config.label: job.config.algorithm for job in swept}
    assert list(groups) == ["ppo", "ppo lr=0.5", "dqn", "dqn n_step=2", "dqn lr=0.5"]
    assert (groups["ppo lr=0.5"].epochs, groups["dqn n_step=2"].n_step) == (2, 2)
