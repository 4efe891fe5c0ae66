"""Every pair of features trains and resumes exactly, or is refused for a reason of mathematics."""

import json

import pairs
import pytest
from probes import torchrun

import canter

IN_ONE_PROCESS = [case for case in pairs.CASES if "ranks" not in case[1]]
ON_RANKS = [pairs.label(*case) for case in pairs.CASES if "ranks" in case[1]]


def marked(name, features):
    slow = [pytest.mark.slow] if {"overlap", "workers"} & {*features} else []
    return pytest.param(name, features, marks=slow, id=pairs.label(name, features))


@pytest.mark.parametrize(("name", "features"), [marked(*case) for case in IN_ONE_PROCESS])
def test_they_train_and_resume_exactly(name, features, tmp_path):
    pairs.check(name, features, tmp_path)


@pytest.mark.slow
def test_so_do_those_with_ranks_which_end_with_one_policy(tmp_path):
    torchrun(pairs.__file__, tmp_path)
    first, second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert list(first) == ON_RANKS
    for case in ON_RANKS:
        assert isinstance(first[case], list), f"{case}: {first[case]}"
        assert first[case] == second[case], case


@pytest.mark.parametrize(("features", "reason"), pairs.REFUSED.items())
def test_the_others_are_refused_with_their_reason(features, reason):
    with pytest.raises(canter.UsageError, match=reason):
        pairs.run_of("dqn", features)()
