import pytest

from canter.tracking import code_digest, differing_parts
from canter.usercode.contents import digest as value_digest
from canter.usercode.reach import Reach

CELL = """
import dataclasses, functools, numpy as np

def logged(function):
    return lambda *arguments: function(*arguments)

@functools.cache
def cached():
    return 101

@logged
def decorated():
    return 102

@dataclasses.dataclass
class Base:
    size: int = 103

class Env(Base):
    COST, made = 104, 109

    def step(self, gain=105, *, bias=106, rng=object()):
        return np.mean([cached(), decorated(), 107]) in {"a", "b", "c"}  # 202

    @property
    def wear(self):
        return [108 for _ in range(2)]

def mean():
    return 203

def make():
    return Env()
"""


def digest(text):
    scope = {"__name__": "__main__"}
    exec(text, scope)
    reach = Reach([scope["make"]])
    values = {name: each.value for name, each in reach.variables.items()}
    return f"{code_digest(reach.code)} {value_digest(values)}"


@pytest.mark.parametrize("number", [*range(101, 110), 202, 203])
def test_an_edit_counts_only_in_code_that_the_factory_reaches(number):
    assert str(number) in CELL
    assert (digest(CELL.replace(str(number), "9")) != digest(CELL)) == (number < 200)


def test_it_is_the_same_in_another_process():
    from probes import python  # here, so that the other process need not import PyTorch

    script = "from tracking.test_code import CELL, digest; print(digest(CELL))"
    assert python("-c", script, PYTHONHASHSEED="1").stdout.strip() == digest(CELL)


def test_installed_code_has_none():
    assert Reach([pytest.approx, dict, None, code_digest]).code == []


def test_digests_of_other_versions_are_not_compared():
    ours = {"env": "3.11.7/0.1.0:aa", "networks": "3.11.7/0.1.0:bb"}
    assert differing_parts([ours, {"env": "3.12.1/0.1.0:cc"}, {}]) == []
    assert differing_parts([ours, {**ours, "env": "3.11.7/0.1.0:cc"}]) == ["env"]
