"""Deep reinforcement learning in plain PyTorch, at compiled speed.

The names in ``__init__.pyi`` are imported when first used, so ``import canter`` loads no PyTorch.
"""

import lazy_loader

__version__ = "0.2.0"
_find, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> object:
    if name not in __all__:
        from canter.core.errors import refuse_habit

        refuse_habit("canter", name)
    return _find(name)
