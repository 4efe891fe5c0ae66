import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from canter.storage import as_cell, from_cell


@pytest.mark.parametrize("text", ["=1+1", "+1", "-x", "@SUM(A1)", " =1", "\tx", "\rx", "'quoted"])
def test_what_could_be_a_formula_gets_an_apostrophe(text):
    assert as_cell(text) == "'" + text


@pytest.mark.parametrize("text", ["", "loss/critic", "<b>=1+1_%", "it's"])
def test_other_text_is_unchanged(text):
    assert as_cell(text) == text


@settings(derandomize=True, database=None, deadline=None)
@given(st.text("='+-@ \ta", max_size=4))
def test_from_cell_is_the_inverse(text):
    assert from_cell(as_cell(text)) == text
