"""Two ranks on two hosts, which are network namespaces here. Needs root and iproute2.

python benchmarks/hosts.py

One run is left alone. In the next a rank is killed, and torchrun restarts both. In the last a host
goes silent, so that the other must give up; it is then resumed. All must end with the same bits.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from canter.testing.comparing import assert_same_files

TIMEOUT, LIMIT = 20, 240
HOSTS = [f"canter-{os.getpid()}-{number}" for number in (0, 1)]
ADDRESSES = ["10.77.0.1", "10.77.0.2"]
TRAIN = f"""train ppo CartPole-v1 --steps 20480 --epochs 4 --checkpoint-every 2048 --workers 0
    --eval-every 10240 --eval-episodes 2 --no-progress --worker-timeout {TIMEOUT}
    --if-exists resume"""


def ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


@contextmanager
def two_hosts() -> Iterator[None]:
    try:
        for host in HOSTS:
            ip(f"netns add {host}")
        ip(f"link add wire netns {HOSTS[0]} type veth peer name wire netns {HOSTS[1]}")
        for host, address in zip(HOSTS, ADDRESSES, strict=True):
            ip(f"-n {host} address add {address}/30 dev wire")
            ip(f"-n {host} link set wire up")
            ip(f"-n {host} link set lo up")
        yield
    finally:
        for host in HOSTS:
            subprocess.run(["ip", "netns", "delete", host])


def kill(job: subprocess.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in [*psutil.Process(job.pid).children(recursive=True), job]:
            process.kill()
    job.wait()


@contextmanager
def launched(out: Path, restarts: int) -> Iterator[list[subprocess.Popen]]:
    jobs = []
    try:
        for number, host in enumerate(HOSTS):
            torchrun = f"""-m torch.distributed.run --nnodes 2 --nproc-per-node 1
                --rdzv-backend c10d --rdzv-endpoint {ADDRESSES[0]}:29400
                --rdzv-conf is_host={int(not number)} --local-addr {ADDRESSES[number]}
                --max-restarts {restarts} -m canter {TRAIN}"""
            command = ["ip", "netns", "exec", host, sys.executable, *torchrun.split(), "--out", out]
            with open(f"{out}-{number}.log", "a") as log:
                settings = {**os.environ, "GLOO_SOCKET_IFNAME": "wire"}
                jobs.append(subprocess.Popen(command, env=settings, stdout=log, stderr=log))
        yield jobs
    except BaseException:
        print(Path(f"{out}-0.log").read_text()[-3000:], file=sys.stderr)
        raise
    finally:
        for job in jobs:
            kill(job)


def seconds_until(happened: Callable[[], bool]) -> float:
    began = time.monotonic()
    while not happened():
        if time.monotonic() - began > LIMIT:
            raise TimeoutError(f"nothing happened for {LIMIT} s")
        time.sleep(0.02)
    return time.monotonic() - began


def saved_step(out: Path) -> int:
    return max((int(path.name[5:17]) for path in out.glob("checkpoints/step-*")), default=0)


def finish(jobs: list[subprocess.Popen]) -> None:
    assert [job.wait(LIMIT) for job in jobs] == [0, 0]


def main(folder: Path) -> None:
    with launched(folder / "whole", 0) as jobs:
        finish(jobs)

    with launched(out := folder / "killed", 1) as jobs:
        seconds_until(lambda: saved_step(out) >= 6144)
        psutil.Process(jobs[1].pid).children()[0].kill()
        before = saved_step(out)
        seconds = seconds_until(lambda: saved_step(out) > before + 2048)
        finish(jobs)
    assert_same_files(folder / "whole", out)
    print(f"a rank killed at step {before:,}: saving again after {seconds:.0f} s, same bits")

    with launched(out := folder / "silent", 0) as jobs:
        seconds_until(lambda: saved_step(out) >= 6144)
        ip(f"-n {HOSTS[1]} link set wire down")
        kill(jobs[1])
        seconds = seconds_until(lambda: jobs[0].poll() is not None)
        assert jobs[0].returncode and "lost contact" in Path(f"{out}-0.log").read_text()
    ip(f"-n {HOSTS[1]} link set wire up")
    with launched(out, 0) as jobs:
        finish(jobs)
    assert_same_files(folder / "whole", out)
    print(f"a silent host, with a timeout of {TIMEOUT} s: ended after {seconds:.0f} s, same bits")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, two_hosts():
        main(Path(scratch))
