"""All the signals at once, through the back ends, resuming, ranks and the shell."""

from functools import partial

import pytest
import torch
from probes import QUIET, Elsewhere, StopAt, assert_same_bits, python, small, tensors, torchrun
from signal_envs import Follow, Leftwards, follow

import canter
from canter import AMP, DIAYN, E3B, GAIL, RND
from canter.cli.main import main
from canter.config.rewards import REWARDS
from canter.testing import checks
from canter.testing.comparing import assert_same_files

SLOW = pytest.mark.slow
ENV = "signal_envs:Follow"
CASES = {
    "ppo": ("ppo", {}),
    "recurrent ppo": ("ppo", {"memory": "gru"}),
    "sac": (
        "sac",
        {
            "n_step": 2,
            "prioritized": True,
            "buffer_size": 100,
            "batch_size": 8,
            "updates_per_step": 0.25,
        },
    ),
    "recurrent td3": ("td3", {"memory": "lstm", "batch_size": 8, "updates_per_step": 0.25}),
}


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    canter.record(follow, Follow, steps=40, step_keys=["cost"], out=folder / "data")
    canter.train(small("bc"), data=folder / "data", steps=9, out=folder / "clone", **QUIET)
    return folder


def everything(stored, case, **settings):
    (name, options), data = CASES[case], stored / "data"
    given = {
        "rewards": [RND(), E3B(features=4), GAIL(data), AMP(data), Leftwards()],
        "limits": {"cost": 1},
        "teacher": "signal_envs:follow",
        "data": data,
        "init": stored / "clone",
        "critic_warm_up": 100,
        "imitation_steps": 300,
    }
    given |= {**QUIET, "steps": 384, "n_envs": 2, "log_every": 64, **settings}
    return canter.train(small(name, activation="relu", lr=1e-3, **options), ENV, **given)


@pytest.mark.parametrize("case", [x if x == "ppo" else pytest.param(x, marks=SLOW) for x in CASES])
def test_a_traced_run_that_is_stopped_twice_has_the_bits_of_an_eager_one(case, stored, tmp_path):
    whole = everything(stored, case, compile=False)
    everything(stored, case, compile="traced", out=tmp_path, callbacks=[StopAt(90)])
    canter.resume(tmp_path, callbacks=[StopAt(330)])
    run = canter.resume(tmp_path, callbacks=[])
    assert run.learner.engine.backend == "traced"
    torch.testing.assert_close(tensors(run.learner), tensors(whole.learner), rtol=0, atol=0)
    logged = {"loss/teacher", "loss/anchor", "loss/gail", "reward/e3b", "multiplier/cost"}
    assert logged <= whole.metrics.keys()


@SLOW
@pytest.mark.parametrize("case", CASES)
def test_they_compile_and_resume_in_a_new_process(case, stored, tmp_path, libraries):
    whole = everything(stored, case, compile=True, out=tmp_path / "whole")
    assert whole.learner.engine.backend == "inductor" and not any(libraries)
    everything(stored, case, compile=True, out=tmp_path / "parts", callbacks=[StopAt(200)])
    python("-m", "canter", "resume", tmp_path / "parts", "--callbacks", "")
    assert_same_files(tmp_path / "whole", tmp_path / "parts")
    eager = everything(stored, case, compile=False)
    torch.testing.assert_close(tensors(whole.policy), tensors(eager.policy), atol=2e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("bc", {"teacher": follow}),
        ("dqn", {"rewards": [DIAYN(skills=3)], "env_kwargs": {"discrete": True}}),
    ],
)
def test_dagger_and_skills_resume_exactly(name, settings, tmp_path):
    train = partial(canter.train, small(name), ENV, steps=100, **settings, **QUIET)
    train(out=tmp_path, callbacks=[StopAt(82)])
    assert_same_bits(train().learner, canter.resume(tmp_path, callbacks=[]).learner, "both runs")


@SLOW
@pytest.mark.parametrize("name", ["ppo", "sac"])
@pytest.mark.parametrize("signal", ["init", "data", "teacher", "limits", *REWARDS])
def test_the_contract_holds_with_each_by_itself(name, signal, stored):
    given = {
        "init": stored / "clone",
        "data": stored / "data",
        "teacher": follow,
        "limits": {"cost": 1},
    }
    shown = {"data": given["data"]} if signal in ("gail", "amp") else {}
    inputs = (
        {signal: given[signal]} if signal in given else {"rewards": [{"name": signal, **shown}]}
    )
    subject = Elsewhere(name, {"env": ENV, **inputs}, activation="relu", batch_size=16)
    for check in (checks.traces_to_the_bits_of_eager, checks.resumes_exactly):
        checks.Check(check, subject)()


@SLOW
def test_they_go_with_overlap_and_with_an_env_in_pytorch(stored):
    assert everything(stored, "ppo", overlap=True).status == "finished"
    for rewards in [RND(), E3B()], [DIAYN()]:
        run = canter.train(small("sac"), "torch_envs:Boat", rewards=rewards, steps=80, **QUIET)
        assert run.status == "finished"


@SLOW
def test_ranks_agree_on_the_models_and_the_multiplier(tmp_path):
    script = tmp_path / "ranks.py"
    script.write_text(
        "import canter, torch\n"
        "from probes import QUIET, small\n"
        "given = dict(rewards=['rnd', 'e3b'], limits={'cost': 1}, teacher='signal_envs:follow')\n"
        f"run = canter.train(small('ppo'), {ENV!r}, steps=512, **given, **QUIET)\n"
        "terms, ranks = run.learner._signals.terms, run.learner.engine.ranks\n"
        "parts = *terms.parameters(), *(term.factor for term in terms)\n"
        "own = torch.cat([x.flatten() for x in parts])\n"
        "assert terms[-1].factor > 0 and torch.equal(*ranks.stack(own.detach()))\n"
    )
    torchrun(script)


def test_from_the_shell(stored, tmp_path, capsys):
    words = (
        f"train ppo {ENV} --steps 128 --rollout-steps 64 --no-compile --workers 0 --out {tmp_path} "
        f"--rewards e3b weight=1:0 gail data={stored}/data signal_envs:Leftwards unit=2 "
        f"--env-reward 0.5 --limits cost=1.5 --teacher {stored}/clone --data {stored}/data"
    )
    assert main(words.split()) == 0
    assert "cost: " in capsys.readouterr().out
    assert main([*words.split(), "--if-exists", "resume"]) == 0
    config = canter.resume(tmp_path, steps=192)._continuation.config
    assert config.rewards == (E3B(weight="1:0"), GAIL(f"{stored}/data"), Leftwards(unit=2))
    assert (config.limits, config.imitation_steps) == ({"cost": 1.5}, 128)
    assert main([*words.replace("unit=2", "unit=3").split(), "--if-exists", "resume"]) != 0


def test_a_folder_runs_no_teacher_or_reward_that_it_alone_names(tmp_path):
    canter.train(
        small("ppo"), ENV, teacher=follow, rewards=[Leftwards()], steps=8, out=tmp_path, **QUIET
    )
    text = (tmp_path / "config.toml").read_text()
    for name in "signal_envs:follow", "signal_envs:Leftwards":
        (tmp_path / "config.toml").write_text(text.replace(name, "builtins:print"))
        with pytest.raises(canter.UsageError, match="If you trust it"):
            canter.resume(tmp_path)
