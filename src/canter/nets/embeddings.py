"""Learned vectors for what has no size, only a name: the words of a text, and a board's codes.

Legend: B batch, L bytes, W tokens, C channels, D the width of a vector.
"""

import math

import torch
from torch import Tensor, nn

from canter.core.spaces import Space
from canter.nets.entities import pooled
from canter.nets.features import channel_first_axes

CODE_WIDTH, TOKEN_WIDTH = 16, 32
DIGITS = 3
"""A token is a number of so many bytes, which a float32 still holds exactly."""
_PRIME = 2**24 - 3


class Tokens(nn.Module):
    """A text's bytes [B, L] as tokens [B, W], and then zeros. No vocabulary is needed or stored.

    A token is one byte, or a hash of a word: a run of letters and digits, or one other sign.
    The last place takes in any words that there is no more room for.
    """

    is_letter: Tensor
    is_shown: Tensor
    hashes: Tensor

    def __init__(self, leaf: Space) -> None:
        super().__init__()
        self._has_words, (size,) = leaf.form == "words", leaf.shape
        self.output = Space("box", (size // 2 + 1 if self._has_words else size,))
        tables = {
            "is_letter": [code > 127 or chr(code).isalnum() for code in range(256)],
            "is_shown": [code > 32 for code in range(256)],
            "hashes": [pow(code + 2, 65_537, _PRIME) for code in range(256)],
        }
        for name, values in tables.items():
            self.register_buffer(name, torch.tensor(values).long(), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        if not self._has_words:
            return x.float()
        codes, count = x.long(), self.output.shape[0]
        letter, shown, own = self.is_letter[codes], self.is_shown[codes], self.hashes[codes]
        goes_on = letter * _before(letter)
        word = ((shown - goes_on).cumsum(1) - 1).clamp(0, count - 1)
        # Each byte counts together with the two before it in its word, so their order matters.
        last = goes_on * _before(own)
        mixed = (own + 257 * last + 66_049 * goes_on * _before(last)) % _PRIME
        terms = shown * (1 + mixed * mixed % _PRIME)
        sums = codes.new_zeros(codes.shape[0], count).scatter_add(1, word, terms)
        return (1 + sums % _PRIME).where(sums > 0, 0).float()


def _before(x: Tensor) -> Tensor:
    return torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1]], 1)


class TextEncoder(nn.Module):
    """Tokens [B, W] to [B, 2 * D]: each is read beside its neighbours and its place, and pooled.

    A token's vector is the sum of one for each of its digits (Shi et al., 2020).
    """

    places: Tensor
    starts: Tensor

    def __init__(self, tokens: int) -> None:
        super().__init__()
        self.vectors = nn.Parameter(torch.randn(DIGITS * 256, TOKEN_WIDTH) / math.sqrt(DIGITS))
        self.by_place = nn.Parameter(torch.zeros(tokens, TOKEN_WIDTH))
        self.layer = nn.Linear(3 * TOKEN_WIDTH, TOKEN_WIDTH)
        self.register_buffer("places", 256 ** torch.arange(DIGITS), persistent=False)
        self.register_buffer("starts", 256 * torch.arange(DIGITS), persistent=False)

    def forward(self, tokens: Tensor) -> Tensor:
        present = (tokens > 0).float()[:, :, None]
        digits = tokens.long()[:, :, None] // self.places % 256 + self.starts
        vectors = _looked_up(self.vectors, digits).sum(2) * present
        wider = nn.functional.pad(vectors, (0, 0, 1, 1))
        phrases = self.layer(torch.cat([wider[:, :-2], vectors, wider[:, 2:]], 2))
        return pooled((phrases + self.by_place).relu() * present, present)


class CodeEmbedding(nn.Module):
    """Codes [B, C, H, W] to [B, D, H, W]: in each cell, the sum of a vector for each channel's."""

    starts: Tensor

    def __init__(self, leaf: Space) -> None:
        super().__init__()
        channels = math.prod(leaf.shape[axis] for axis in channel_first_axes(leaf)[:-2])
        self._low, self._high = int(leaf.low.min()), int(leaf.high.max())
        count = self._high - self._low + 1
        self.vectors = nn.Parameter(torch.randn(channels * count, CODE_WIDTH) / math.sqrt(channels))
        self.register_buffer("starts", count * torch.arange(channels) - self._low, persistent=False)

    def forward(self, codes: Tensor) -> Tensor:
        index = codes.permute(0, 2, 3, 1).long().clamp(self._low, self._high) + self.starts
        return _looked_up(self.vectors, index).sum(3).permute(0, 3, 1, 2)


def _looked_up(vectors: Tensor, index: Tensor) -> Tensor:
    return vectors.index_select(0, index.flatten()).reshape(-1, *index.shape[1:], vectors.shape[1])
