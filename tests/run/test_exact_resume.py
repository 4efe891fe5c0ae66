import contextlib
import functools
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time

import gymnasium as gym
import psutil
import pytest
import torch
from probes import (
    QUIET,
    BySeed,
    Encoder,
    StopAt,
    assert_same_bits,
    environment,
    python,
    small,
    until_signalled,
)

import canter
from canter import Linear, UsageError


def train(name="dqn", env="CartPole-v1", **settings):
    fewer = {} if name == "ppo" else {"updates_per_step": 0.25}
    algorithm = small(name, lr=Linear(1e-3, 0), **fewer) if isinstance(name, str) else name
    return canter.train(algorithm, env, **{**QUIET, "steps": 400, **settings})


unbroken = functools.cache(train)


class Curriculum:
    """Has state of its own, and changes the envs."""

    def __init__(self):
        self.rounds, self.checkpoints = 0, []

    def on_round(self, context):
        self.rounds += 1
        if self.rounds % 45 == 0:
            context.envs.set_attr("force_mag", 10.0 + self.rounds / 45)
            context.log("force", context.envs.call("force_mag")[0])

    def on_checkpoint(self, context):
        self.checkpoints.append(context.step)

    def state_dict(self):
        return {"rounds": self.rounds}

    def load_state_dict(self, state):
        self.rounds = state["rounds"]


class Crash:
    def __init__(self, step):
        self.step = step

    def on_round(self, context):
        if context.step >= self.step:
            raise MemoryError


def crashed(out, step=350, **settings):
    with pytest.raises(MemoryError):
        train(
            out=out,
            checkpoint_every=100,
            **{**settings, "callbacks": [*settings.get("callbacks", ()), Crash(step)]},
        )


@pytest.mark.parametrize("n_envs", [1, 4])
def test_ten_checkpoints_with_any_number_of_envs_and_two_are_kept(n_envs, tmp_path):
    watch = Curriculum()
    train(
        small("dqn", updates_per_step=0.01),
        steps=1000,
        n_envs=n_envs,
        checkpoint_every=100,
        out=tmp_path,
        callbacks=[watch],
    )
    assert watch.checkpoints == list(range(100, 1001, 100))
    assert len(list((tmp_path / "checkpoints").glob("*.safetensors"))) == 2


def test_a_curriculum_goes_on_after_a_crash_and_no_row_is_doubled(tmp_path):
    whole = train(callbacks=[Curriculum()])
    crashed(tmp_path, callbacks=[Curriculum()])
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "failed"
    resumed = canter.resume(tmp_path, callbacks=[Curriculum()], workers=1)
    assert_same_bits(whole.learner, resumed.learner)
    assert resumed.metrics["force"] == [(45 * k, 10 + k) for k in range(1, 9)]


def test_a_damaged_newest_checkpoint_gives_way_to_the_one_before(tmp_path, notices):
    crashed(tmp_path)
    newest = max((tmp_path / "checkpoints").glob("step-*"))
    newest.write_bytes(newest.read_bytes()[:-9])
    assert_same_bits(canter.resume(tmp_path).learner, unbroken().learner)
    assert len(notices) == 2 and "callback Crash" in notices[0] and "step 200" in notices[1]


def test_a_crash_before_the_first_checkpoint_starts_again(tmp_path):
    crashed(tmp_path, 90)
    resumed, whole = canter.resume(tmp_path), unbroken()
    assert_same_bits(resumed.learner, whole.learner)
    assert resumed.metrics["train/return"] == whole.metrics["train/return"]


def test_a_larger_budget_stretches_the_schedules_that_span_it(tmp_path):
    options = small("dqn", lr=Linear(1e-3, 0), epsilon=Linear(1, 0, steps=500))
    train(options, out=tmp_path, steps=200, log_every=100)
    metrics = canter.resume(tmp_path, steps=400).metrics
    assert [x for _, x in metrics["schedule/lr"]] == pytest.approx([5e-4, 0, 2.5e-4, 0])
    assert [x for _, x in metrics["exploration/epsilon"]] == pytest.approx([0.8, 0.6, 0.4, 0.2])
    assert canter.resume(tmp_path).steps == 400
    with pytest.raises(UsageError, match="at step 400 already"):
        canter.resume(tmp_path, steps=300)


def test_with_constant_rates_a_longer_budget_is_the_longer_run(tmp_path):
    longer = canter.resume(train(small("sac"), "Pendulum-v1", steps=72), steps=80)
    assert_same_bits(longer.learner, train(small("sac"), "Pendulum-v1", steps=80).learner)


def test_a_finished_run_keeps_its_scores_when_the_env_has_changed(tmp_path, notices):
    def again(scale, steps=64):
        def env():
            return gym.wrappers.TransformReward(gym.make("CartPole-v1"), lambda r: r * scale)

        settings = {"steps": steps, "eval_episodes": 2, "progress": False, "workers": 0}
        settings["accept_changes"] = True
        notices.clear()
        canter.train(small("ppo"), env, out=tmp_path, if_exists="resume", **settings)
        return (tmp_path / "scores.csv").read_text(), any("is kept" in line for line in notices)

    first, _ = again(1)
    assert again(1) == (first, False)
    assert again(10) == (first, True)
    longer, said = again(10, steps=128)
    assert "last,128," in longer and "last,64," not in longer and not said


def test_if_exists(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    crashed(tmp_path)
    with pytest.raises(UsageError, match="already holds a run"):
        train(out=tmp_path)
    with pytest.raises(UsageError, match="its seed is 0, not 1"):
        train(out=tmp_path, seed=1, if_exists="resume")
    with pytest.raises(UsageError, match="needs continuous"):
        train("sac", out=tmp_path, if_exists="overwrite")
    assert_same_bits(train(out=tmp_path, if_exists="resume").learner, unbroken().learner)
    assert train(out=tmp_path, if_exists="overwrite", steps=10).metrics["train/updates"][-1] == (
        10,
        0,
    )
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_code_with_no_import_name_is_asked_for_again(tmp_path, notices):
    env, encoder = lambda: gym.make("CartPole-v1"), lambda spec: Encoder(spec)
    train(small("ppo", encoder=encoder), env, out=tmp_path, callbacks=[StopAt(100)])
    assert len(notices) == 1 and "env=, encoder=" in notices[0]
    with pytest.raises(UsageError, match=r"resume\(folder, env=...\)"):
        canter.resume(tmp_path)
    with pytest.raises(UsageError, match="as encoder="):
        canter.load(tmp_path)
    resumed = canter.resume(tmp_path, env=env, encoder=encoder)
    assert_same_bits(resumed.learner, train(small("ppo", encoder=encoder), env).learner)
    with pytest.raises(UsageError, match="cannot change on resume"):
        canter.resume(tmp_path, seed=3)


def test_another_back_end_or_version_still_resumes_and_says_why_once(tmp_path, notices):
    train(out=tmp_path, callbacks=[StopAt(100)])
    record = json.loads((tmp_path / "run.json").read_text())
    record["provenance"]["versions"]["torch"] = "1.0"
    (tmp_path / "run.json").write_text(json.dumps(record))
    assert canter.resume(tmp_path, compile=False).status == "finished"
    assert (
        len(notices) == 1 and "torch was 1.0" in notices[0] and "backend was traced" in notices[0]
    )


@pytest.mark.extras
def test_bipedal_walker_resumes_exactly(tmp_path, notices):
    options = small("ppo", rollout_steps=1024, epochs=1, batch_size=512)
    train(options, "BipedalWalker-v3", steps=4096, out=tmp_path, callbacks=[StopAt(3000)])
    whole = train(options, "BipedalWalker-v3", steps=4096)
    assert_same_bits(canter.resume(tmp_path).learner, whole.learner)
    assert not notices


def test_init_takes_the_weights_and_starts_a_new_run(tmp_path):
    first = train(small("sac"), "Pendulum-v1", steps=72, out=tmp_path)
    for init in (first, tmp_path):
        second = train(small("sac"), "Pendulum-v1", steps=10, init=init, seed=1)
        assert (second.steps, second.learner.value([1, 0, 0])) == (
            10,
            first.learner.value([1, 0, 0]),
        )
        assert not second.learner.actor_optimizer.first_moment.any()
    assert_same_bits(
        train("sac", "Pendulum-v1", steps=10, init=tmp_path / "policy.safetensors").policy,
        first.policy,
    )
    with pytest.raises(UsageError, match=r"init has hidden=\(16,\)"):
        train(small("sac", hidden=(5,)), "Pendulum-v1", init=first)
    with pytest.raises(UsageError, match="do not fit"):
        train(small("sac"), "MountainCarContinuous-v0", init=first)


class Signals(gym.Wrapper):
    """Signals this process from inside a step, and so in the middle of a round."""

    number, countdown = None, 0

    def step(self, action):
        Signals.countdown -= 1
        if Signals.countdown == 0:
            os.kill(os.getpid(), Signals.number)
        return super().step(action)


@pytest.mark.parametrize("name", ["ppo", "dqn"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_leaves_a_run_that_can_go_on(name, number, tmp_path):
    before, out = signal.getsignal(number), tmp_path if number == signal.SIGTERM else None
    Signals.number, Signals.countdown = number, 101
    run = until_signalled(train, name, wrappers=[Signals], n_envs=2, out=out)
    assert (run.status, run.signal, run.steps, signal.getsignal(number)) == (
        "interrupted",
        number,
        102,
        before,
    )
    assert_same_bits(canter.resume(run).learner, unbroken(name, n_envs=2).learner)


COMMAND = [
    "-m",
    "canter",
    "train",
    "dqn",
    "CartPole-v1",
    "--steps",
    "12k",
    "--hidden",
    "8",
    "--eval-episodes",
    "2",
]


def started(out, *flags):
    process = subprocess.Popen(
        [sys.executable, *COMMAND, "--out", out, "--checkpoint-every", "500", *flags],
        env=environment(),
        stderr=subprocess.PIPE,
        text=True,
    )
    deadline = time.monotonic() + 120
    while not (out / "policy.safetensors").exists():
        assert process.poll() is None and time.monotonic() < deadline
        time.sleep(0.01)
    return process


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_the_command_survives_a_signal_and_keeps_others_out_meanwhile(number, tmp_path):
    process = started(tmp_path / "parts", "--workers", "1")
    with pytest.raises(canter.StorageError, match=str(process.pid)):
        canter.resume(tmp_path / "parts")
    process.send_signal(number)
    assert "Traceback" not in process.communicate()[1]
    assert process.returncode == {signal.SIGTERM: 143, signal.SIGKILL: -9}[number]
    python("-m", "canter", "resume", tmp_path / "parts")
    python(*COMMAND, "--out", tmp_path / "whole")
    for file in ("policy.safetensors", "evaluations.csv", "episodes.csv"):
        assert (tmp_path / "parts" / file).read_bytes() == (tmp_path / "whole" / file).read_bytes()


@pytest.mark.parametrize("name", ["ppo", "sac"])
@pytest.mark.slow
def test_a_worker_that_dies_changes_nothing(name, notices):
    class Kill:
        def on_round(self, context):
            if context.step == 128:
                os.kill(context.envs.worker_pids[0], signal.SIGKILL)

    runs = [
        train(small(name), "Pendulum-v1", steps=200, n_envs=2, **more)
        for more in ({}, {"workers": 2, "callbacks": [Kill()]})
    ]
    assert_same_bits(runs[0].learner, runs[1].learner)
    assert len(notices) == 1


@pytest.mark.parametrize(
    ("failure", "cause"), [("exit", "exit code 7"), ("hang", "3 s"), ("raise", "OSError")]
)
@pytest.mark.slow
def test_an_env_that_keeps_failing_leaves_a_good_checkpoint(failure, cause, tmp_path):
    broken = tmp_path / "broken"

    class Failing(gym.Wrapper):
        def step(self, action):
            if self.env.get_wrapper_attr("_elapsed_steps") == 45 and broken.exists():
                if failure == "raise":
                    raise OSError("the robot is unplugged")
                os._exit(7) if failure == "exit" else time.sleep(999)
            return super().step(action)

    broken.touch()
    settings = {"env": "Pendulum-v1", "n_envs": 2, "wrappers": [Failing]}
    with pytest.raises(canter.EnvError, match=f"(?s){cause}.*checkpoint at step 90 is good"):
        train(
            "ppo",
            out=tmp_path / "run",
            workers=1,
            worker_timeout=3 if failure == "hang" else 60,
            **settings,
        )
    broken.unlink()
    resumed = canter.resume(tmp_path / "run", wrappers=[Failing], workers=0)
    assert_same_bits(resumed.learner, train("ppo", **settings).learner)


@pytest.mark.parametrize(
    ("name", "env"), [("ppo", "CartPole-v1"), ("dqn", "CartPole-v1"), ("sac", "Pendulum-v1")]
)
def test_divergence_is_named_and_never_reaches_a_checkpoint(name, env, tmp_path):
    class Poison:
        def on_round(self, context):
            if context.step > 150:
                critic = getattr(
                    context.learner, {"ppo": "critic", "dqn": "target", "sac": "critics"}[name]
                )
                list(critic.parameters())[-1].data.fill_(torch.inf)

    with pytest.raises(
        canter.DivergedError, match=r"loss/\w+ became (nan|inf).*checkpoint at step 1\d\d is good"
    ):
        train(name, env, out=tmp_path, checkpoint_every=101, callbacks=[Poison()])
    assert_same_bits(canter.resume(tmp_path).learner, train(name, env).learner)


def test_a_full_disk_is_a_clear_error_and_harms_nothing(tmp_path):
    class Fill:
        def on_checkpoint(self, context):
            resource.setrlimit(resource.RLIMIT_FSIZE, (9000, limits[1]))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with pytest.raises(canter.StorageError, match="cannot write|could not write"):
            train(
                small("dqn", hidden=(64,)),
                out=tmp_path,
                checkpoint_every=100,
                log_every=100,
                callbacks=[Fill()],
            )
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_same_bits(canter.resume(tmp_path).learner, train(small("dqn", hidden=(64,))).learner)


@pytest.mark.parametrize("file", ["config.toml", "run.json", "checkpoints/step-*"])
@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: b"",
        lambda data: data[: len(data) // 2 - 3],
        lambda data: b"\x80\x04\x95 foreign",
    ],
)
def test_a_spoiled_file_gives_one_line(file, spoil, tmp_path):
    train(out=tmp_path, steps=20)
    (path,) = tmp_path.glob(file)
    path.write_bytes(spoil(path.read_bytes()))
    with pytest.raises(canter.CanterError, match=path.name) as caught:
        canter.resume(tmp_path, steps=40)
    assert "\n" not in str(caught.value)


@pytest.mark.extras
def test_tensorboard_reads_each_point_once_across_a_crash(tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    crashed(tmp_path, loggers="tensorboard", eval_every=100, eval_episodes=1, eval_workers=1)
    run = canter.resume(tmp_path)
    events = EventAccumulator(str(tmp_path / "tensorboard"), size_guidance={"scalars": 0}).Reload()
    for name in ("eval/return", "loss/critic"):
        assert [event.step for event in events.Scalars(name)] == [
            step for step, _ in run.metrics[name]
        ]
    assert [step for step, _ in run.metrics["eval/return"]] == [0, 100, 200, 300, 400]


@pytest.mark.extras
def test_a_real_notebook_is_interrupted_and_goes_on():
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel(env=environment())
    try:
        setup = """
import canter, probes, gymnasium as gym
class Mine(gym.Wrapper):
    pass
class Say:
    def on_round(self, context):
        context.step == 100 and print("training", flush=True)
def train(**more):
    make = lambda: Mine(gym.make("CartPole-v1"))
    return canter.train(probes.small("dqn"), make, steps=3000, n_envs=2, eval_episodes=0, **more)
"""
        assert client.execute_interactive(setup, timeout=120)["content"]["status"] == "ok"

        def interrupt(message):
            if message["content"].get("text", "").startswith("training"):
                manager.interrupt_kernel()

        client.execute_interactive(
            "run = train(workers=1, callbacks=[Say()])", output_hook=interrupt, timeout=120
        )
        check = """
assert run.status == "interrupted"
probes.assert_same_bits(canter.resume(run).learner, train().learner)
"""
        assert client.execute_interactive(check, timeout=120)["content"]["status"] == "ok"
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_a_run_that_took_its_network_from_init_can_go_on(tmp_path):
    settings = {**QUIET, "steps": 600, "init": tmp_path / "source", "out": tmp_path / "run"}
    train("ppo", steps=64, out=tmp_path / "source")
    canter.train("ppo", "CartPole-v1", callbacks=[StopAt(1)], **settings)
    shutil.rmtree(tmp_path / "source")
    run = canter.train("ppo", "CartPole-v1", if_exists="resume", **settings)
    assert (run.steps, run.learner.options.hidden) == (600, (16,))


@pytest.mark.slow
def test_an_interrupt_does_not_kill_the_compiler(tmp_path):
    command = [sys.executable, *COMMAND, "--compile", "--out", tmp_path / "run"]
    process = psutil.Popen(
        command, env=environment(CANTER_CACHE=str(tmp_path)), start_new_session=True
    )
    compiling = False
    while not (compiling and (tmp_path / "run/run.json").exists()):
        assert process.poll() is None
        time.sleep(0.02)
        with contextlib.suppress(psutil.NoSuchProcess):
            compiling = any(child.name() == "cc1plus" for child in process.children(True))
    os.killpg(process.pid, signal.SIGINT)
    assert process.wait() == 130
    assert json.loads((tmp_path / "run/run.json").read_text())["backend"] == "inductor"


def test_an_extension_that_is_cut_short_goes_on_under_the_same_call(tmp_path):
    settings = {"out": tmp_path, "if_exists": "resume", "eval_every": None}
    train("ppo", steps=128, **settings)
    train("ppo", steps=256, callbacks=[StopAt(192)], **settings)
    assert train("ppo", steps=256, **settings).status == "finished"
    with pytest.raises(UsageError, match="its log_every is 2, not 7"):
        train("ppo", steps=256, log_every=7, **settings)


def test_a_run_cannot_go_on_in_another_env_and_other_peoples_files_are_not_overwritten(tmp_path):
    run = train("ppo", steps=64, out=tmp_path / "run")
    for given in (run, run.path):
        with pytest.raises(UsageError, match="its env_kwargs is none"):
            canter.resume(given, 128, env_kwargs={"sutton_barto_reward": True})
    (tmp_path / "metrics.csv").write_text("mine")
    with pytest.raises(UsageError, match="not a run folder"):
        train(out=tmp_path, if_exists="overwrite")
    assert (tmp_path / "metrics.csv").read_text() == "mine"


def test_a_resumed_run_keeps_its_envs_name_in_reports(tmp_path):
    canter.train(small("ppo"), BySeed, steps=8, out=tmp_path, **QUIET)
    canter.resume(tmp_path, steps=16)
    assert canter.tracking.RunFolder(tmp_path).read_record()["env"] == "BySeed"
