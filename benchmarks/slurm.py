"""Sweep and tune on a real one-node SLURM, upset the jobs, and compare with unbroken runs.

    apt-get install slurmctld slurmd slurm-client munge iproute2
    pip install '.[slurm,tune]'
    python benchmarks/slurm.py

Run it as root. The cluster lives in a temporary folder and in a network namespace that has only a
loopback interface, so it meets no other cluster and nothing can reach it.
"""

import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import canter

CONFIG = """
ClusterName=canter
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={root}/munge.socket,cred_expire=10
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
ProctrackType=proctrack/linuxproc
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=5
NodeName={host} NodeAddr=127.0.0.1 CPUs=1
PartitionName=low Nodes={host} Default=YES PriorityTier=1 GraceTime=5
PartitionName=high Nodes={host} PriorityTier=2 PreemptMode=OFF
"""
OPTIONS = {"hidden": 16, "rollout_steps": 32, "epochs": 1}
SETTINGS = {"steps": 3200, "n_envs": 2, "eval_episodes": 2, "checkpoint_every": 10**6}
"""With no periodic checkpoint, a run can only resume from the one that a signal made it take."""
COMPARED = ("policy.safetensors", "best.safetensors", "evaluations.csv", "episodes.csv")


class Dawdle:
    """Notes the step of each start, and makes the first last long enough to be upset."""

    def on_start(self, context: Any) -> None:
        self.slowly = not starts(context.path)
        with open(context.path / "starts", "a") as file:
            print(context.step, file=file)

    def on_round(self, context: Any) -> None:
        if self.slowly:
            (context.path / "job").write_text(os.environ["SLURM_JOB_ID"])
            time.sleep(1)


def starts(run: Path) -> list[int]:
    file = run / "starts"
    return list(map(int, file.read_text().split())) if file.exists() else []


def call(*command: str) -> str:
    return subprocess.check_output(command, text=True).strip()


def until(condition: Callable[[], Any]) -> Any:
    deadline = time.monotonic() + 180
    while not (found := condition()):
        assert time.monotonic() < deadline, "nothing happened for three minutes"
        time.sleep(0.2)
    return found


@contextmanager
def process(*command: str, **settings: Any) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(command, **settings) as started:
        try:
            yield started
        finally:
            started.terminate()


@contextmanager
def cluster(root: Path) -> Iterator[None]:
    call("ip", "link", "set", "lo", "up")
    call("ip", "address", "add", "127.0.0.2/8", "dev", "lo")  # or getaddrinfo offers no IPv4
    (root / "slurm.conf").write_text(
        CONFIG.format(host=socket.gethostname().split(".")[0], root=root)
    )
    os.environ["SLURM_CONF"] = str(root / "slurm.conf")
    (root / "munge.key").write_bytes(os.urandom(128))
    (root / "munge.key").chmod(0o600)
    root.chmod(0o755)
    for name in ("state", "spool"):
        (root / name).mkdir()
    files = [f"--{kind}-file={root}/munge.{kind}" for kind in ("key", "pid", "seed")]
    with ExitStack() as stack:
        log = stack.enter_context(open(root / "daemons.log", "w"))
        logged = {"stdout": log, "stderr": log}
        stack.enter_context(process("munged", "-F", f"-S{root}/munge.socket", *files, **logged))
        until((root / "munge.socket").exists)
        stack.enter_context(process("slurmctld", "-D", **logged))
        stack.enter_context(process("slurmd", "-D", **logged))
        until(lambda: "idle" in call("sinfo", "--noheader", "--format=%T"))
        try:
            yield
        finally:
            call("scancel", "--me")
            until(lambda: not call("squeue", "--noheader"))


def command(name: str, out: Path, *more: str) -> Any:
    flags = [f"--{key}={value}" for key, value in {**OPTIONS, **SETTINGS}.items()]
    line = [name, "ppo", "CartPole-v1", f"--out={out}", "--no-progress", *flags, *more]
    return process(sys.executable, "-m", "canter", *line)


def check(root: Path) -> None:
    out = root / """it's a "sweep" $(touch text); #1"""
    runs = [out / "ppo/CartPole-v1" / f"seed-{seed}" for seed in range(5)]

    def sweep(seeds: int, *parameters: str) -> Any:
        more = f"--seeds={seeds}", "--callbacks=slurm:Dawdle", "--slurm", *parameters
        return command("sweep", out, *more)

    def job_of(run: Path) -> str:
        return until(lambda: (run / "job").exists() and (run / "job").read_text())

    with sweep(1, "partition=absent") as refused:
        assert refused.wait(60) == 1
    with sweep(3) as upset:
        call("scontrol", "requeue", job_of(runs[0]))
        job_of(runs[1])
        call("sbatch", "--partition=high", "--output=/dev/null", "--wrap=true")
        call("scancel", job_of(runs[2]))
        assert upset.wait(300) == 1  # for the job that was cancelled
    with sweep(5) as interrupted:
        job_of(runs[3])
        interrupted.send_signal(signal.SIGINT)
        assert interrupted.wait(60) == 130
    until(lambda: not call("squeue", "--noheader"))
    assert not starts(runs[4]), "a waiting job ran after Ctrl-C"
    with sweep(5, "time=1", "signal_delay_s=20") as timed:
        assert timed.wait(400) == 0
    algorithm = canter.preset("ppo", "CartPole-v1", **OPTIONS)
    upsets = ("scontrol requeue", "pre-emption", "scancel", "Ctrl-C", "time limit")
    for seed, (run, name) in enumerate(zip(runs, upsets, strict=True)):
        whole = root / f"whole-{seed}"
        canter.train(algorithm, "CartPole-v1", seed=seed, out=whole, progress=False, **SETTINGS)
        same = all((run / file).read_bytes() == (whole / file).read_bytes() for file in COMPARED)
        print(f"{name:17} started at steps {starts(run)}, same bits: {same}", flush=True)
        assert same and starts(run)[1] > 0
    assert not Path("text").exists(), "a folder's name was run as a command"
    with command("tune", root / "tune", "--trials=2", "--confirm-seeds=0", "--slurm") as search:
        assert search.wait(300) == 0


def main() -> None:
    needed = ("unshare", "ip", "munged", "slurmctld", "slurmd", "sbatch")
    if missing := [name for name in needed if not shutil.which(name)]:
        sys.exit(f"{missing[0]} is not on the path. The top of this file says what to install.")
    if os.geteuid():
        sys.exit("slurmd and a network namespace need root. Run this as root.")
    script = Path(__file__).resolve()
    if sys.argv[1:] != ["--inside"]:
        os.execvp("unshare", ["unshare", "--net", sys.executable, str(script), "--inside"])
    os.environ["PYTHONPATH"] = str(script.parent)
    root = Path(tempfile.mkdtemp(prefix="slurm-"))
    os.chdir(root)
    print(f"{call('slurmd', '-V')}; if this fails, the logs stay in {root}", flush=True)
    with cluster(root):
        check(root)
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
