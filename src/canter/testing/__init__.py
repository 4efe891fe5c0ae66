"""The contract that every algorithm keeps, to run on one of your own."""

from canter.testing.checks import Check, contract

__all__ = ["Check", "contract"]
