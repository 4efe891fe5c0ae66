"""Data-parallel training, on two real ranks under torchrun."""

import csv
import multiprocessing
import shutil
from datetime import timedelta

import numpy as np
import pytest
import ranked
import torch
from naive import CONTINUOUS, B, batch_of
from probes import torchrun

import canter
from canter.engine import steps
from canter.engine.distributed.ranks import Ranks
from canter.engine.trace.program import Program
from canter.testing.comparing import assert_same_bits, assert_same_files


@pytest.mark.parametrize("algorithm", [canter.SAC, canter.TQC, canter.CrossQ, canter.DroQ])
def test_a_step_that_is_cut_at_each_gradient_gives_the_bits_of_the_whole(algorithm, monkeypatch):
    """Each part is traced here, where a run would compile it."""
    parts = []
    monkeypatch.setattr(steps, "compile_program", lambda x: parts.append(x) or Program.bind(x))
    monkeypatch.setattr(Ranks, "take_first_", lambda self, x: x)  # the second rank is not there
    options, learners = algorithm(hidden=(8,), critic_hidden=None), []
    for setup in ({"compile": False}, {"compile": True, "_ranks": Ranks(0, 2)}):
        learners.append(options.build(CONTINUOUS, **setup))
        torch.manual_seed(0)
        for _ in range(3):
            learners[-1].step(batch_of(torch.rand(B, 2)), torch.randn(2, B, 2), with_actor=True)
    assert len(parts) == 4 and learners[1].engine.backend == "inductor"
    assert_same_bits(*learners)


def one_of_three(rank, folder):
    torch.distributed.init_process_group(
        "gloo", f"file://{folder / 'store'}", timedelta(seconds=60), world_size=3, rank=rank
    )
    ranks = Ranks.current()
    own = torch.randn(1001, generator=torch.Generator().manual_seed(rank))
    seen = own, ranks.mean_(own.clone()), ranks.take_first_(own.clone()), ranks.gather("x" * rank)
    torch.save(seen, folder / f"rank-{rank}.pt")
    torch.distributed.destroy_process_group()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_three_ranks_all_get_the_same_bits_of_the_mean(tmp_path, monkeypatch):
    """Two swap their tensors, and more take ``all_reduce``. Forked, they need not load PyTorch."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    fork = multiprocessing.get_context("fork")
    ranks = [fork.Process(target=one_of_three, args=(x, tmp_path), daemon=True) for x in range(3)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(120)
    assert [rank.exitcode for rank in ranks] == [0, 0, 0]
    own, means, firsts, gathered = zip(
        *(torch.load(tmp_path / f"rank-{rank}.pt") for rank in range(3)), strict=True
    )
    torch.testing.assert_close(means[0], torch.stack(own).mean(0))
    assert all(torch.equal(mean, means[0]) for mean in means)
    assert all(torch.equal(first, own[0]) for first in firsts)
    assert gathered == (["", "x", "xx"],) * 3


def half_batches_give_the_update_of_the_whole(first, second):
    for name, backend in ranked.HALVES:
        torch.testing.assert_close(first[name, backend], second[name, backend], rtol=0, atol=0)
        whole, half = (ranked.update_on(name, "eager", slice(None, None, x)) for x in (1, 2))
        torch.testing.assert_close(first[name, backend], whole, rtol=1e-5, atol=1e-5)
        with pytest.raises(AssertionError):
            torch.testing.assert_close(half, whole, rtol=1e-5, atol=1e-5)


def ranks_stay_identical(first, second):
    for name in ranked.RUNS:
        for when, own in (("before", ("replay.error", "running_")), ("after", ("replay.error",))):
            ours, theirs = first[name][when], second[name][when]
            differing = [key for key in ours if not torch.equal(ours[key], theirs[key])]
            assert all(any(part in key for part in own) for key in differing), (name, differing)
            assert bool(differing) == (name == "rainbow" or (name, when) == ("crossq", "before"))
    torch.testing.assert_close(first["uneven"], second["uneven"], rtol=0, atol=0)
    assert first["sac"]["metrics"]["train/updates"] == [(120, (120 - 64) // 2)]
    assert first["ppo"]["metrics"]["train/updates"][0][1] < 4 * 4 * 2  # target_kl cut a round
    both, state = (
        torch.cat([first["moments"][0], second["moments"][0]]).float().double(),
        first["moments"][1],
    )
    torch.testing.assert_close(state["leaves.0.1.moments.mean"], both.mean(0))
    torch.testing.assert_close(state["leaves.0.1.moments.variance"], both.var(0, correction=0))


@pytest.mark.slow
def test_two_ranks(tmp_path):
    """One launch serves all of these."""
    torchrun(ranked.__file__, tmp_path)
    first, second = (torch.load(tmp_path / f"rank-{rank}.pt") for rank in (0, 1))
    half_batches_give_the_update_of_the_whole(first, second)
    ranks_stay_identical(first, second)
    for overlap, status in ((False, "stopped"), (True, "interrupted")):
        assert first["stopped", overlap] == second["stopped", overlap] == (status, 160)
        assert_same_files(tmp_path / f"whole-{overlap}", tmp_path / f"parts-{overlap}")
    rows = list(csv.DictReader((tmp_path / "whole-False/episodes.csv").read_text().splitlines()))
    lengths = [[int(row["length"]) for row in rows if row["env"] == env] for env in "01"]
    assert lengths[0] != lengths[1] and np.all(np.diff([int(row["step"]) for row in rows]) >= 0)
    assert all(100 < sum(own) <= 150 for own in lengths)
    assert "see different folders" in first["apart"] and not (tmp_path / "0").exists()
    assert "differ in their algorithm" in first["refusal"] == second["refusal"]
    with pytest.raises(canter.UsageError, match="has 2 ranks, not 1. Start it with torchrun"):
        canter.resume(tmp_path / "whole-False", steps=400)


@pytest.mark.slow
def test_a_rank_that_is_killed_is_restarted_and_no_bit_changes(tmp_path):
    flags = "--hidden 16 --learning-starts 64 --random-steps 64 --steps 400 --checkpoint-every 100"
    flags += " --eval-every 200 --eval-episodes 1 --no-compile --no-progress"
    command = ["-m", "canter", "train", "dqn", "CartPole-v1", *flags.split(), "--n-envs", "1"]
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    assert torchrun(*command, "--out", whole).stdout.count("finished at step 400") == 1
    done = torchrun(*command, "--out", killed, "--callbacks", "ranked:killer", restarts=1)
    assert "not with the bits" not in done.stderr
    assert_same_files(whole, killed)
    assert sorted(x.name[:17] for x in (killed / "checkpoints/rank-1").glob("step-*")) == [
        f"step-{step:012d}" for step in (300, 400)
    ]
    # As if rank 1 had died during the last save: both go back to the one before.
    shutil.copytree(whole, uneven := tmp_path / "uneven")
    max((uneven / "checkpoints/rank-1").glob("step-*")).unlink()
    torchrun("-m", "canter", "resume", uneven)
    assert_same_files(whole, uneven)
