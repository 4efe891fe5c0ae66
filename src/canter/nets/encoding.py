"""From prepared leaves to features. Legend: B batch, F features, R rows, D a row's width."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from canter.core.entity_tables import EntityTable
from canter.core.errors import UsageError, unknown
from canter.core.spaces import Leaves, Space
from canter.engine.precision import reduced
from canter.nets.architecture import Architecture, make_part, output_size
from canter.nets.convolutional import cnn, impala
from canter.nets.embeddings import CODE_WIDTH, CodeEmbedding, TextEncoder
from canter.nets.entities import TableEncoder
from canter.nets.layers import initialize_orthogonally
from canter.nets.preparation import IMAGES, Preparation
from canter.nets.prepared import Prepared, features_of, history_of

SHARED = "shared"


class LeafEncoder(nn.Module):
    """The default: a CNN for each image, embeddings, and everything else flattened, side by side.

    ``raw`` are the leaves as the env has them.
    """

    def __init__(
        self, space: Space, raw: Sequence[Space], kinds: Sequence[str], architecture: Architecture
    ) -> None:
        super().__init__()
        self.space, self.parts = space, nn.ModuleList()
        for leaf, given, kind in zip(space.leaves, raw, kinds, strict=True):
            if kind == "text":
                self.parts.append(TextEncoder(leaf.size))
            elif kind == "codes":
                grid = _of_image((CODE_WIDTH, *leaf.shape[1:]), kind, architecture)
                self.parts.append(nn.Sequential(CodeEmbedding(given), grid))
            elif kind in IMAGES:
                self.parts.append(_of_image(leaf.shape, kind, architecture))
            else:
                self.parts.append(nn.Flatten())

    def forward(self, obs: Any) -> Tensor:
        features = [part(x) for part, x in zip(self.parts, self.space.flatten(obs), strict=True)]
        return features[0] if len(features) == 1 else torch.cat(features, 1)


def _of_image(shape: Sequence[int], kind: str, architecture: Architecture) -> nn.Module:
    last: Any = {"layer_norm": architecture.style == "layer_norm"}
    last["bottleneck"] = architecture.bottleneck
    if architecture.cnn == "impala":
        return impala(*shape, **last)
    return cnn(*shape, padded=kind != "picture", **last)


class Encoding(nn.Module):
    """Prepared leaves to features [B, F], ``size`` wide, and then the rows that an action picks.

    An encoder of the user's gets all the leaves. The default one gets those outside any table.
    """

    def __init__(self, architecture: Architecture, prepare: Preparation) -> None:
        super().__init__()
        self.chosen = _chosen_leaves(prepare, architecture)
        self.role = architecture.role
        """Whose it is, or ``SHARED`` where an actor has it in common with its critics."""
        self._own_encoder = is_own = architecture.encoder is not None
        self._copies = is_own or architecture.body is not None
        others = ("mask",) if is_own else ("mask", "table")
        self._plain = [index for index in self.chosen if prepare.kinds[index] not in others]
        leaves = prepare.output.leaves
        kept = [leaf if i in self._plain else None for i, leaf in enumerate(leaves)]
        self.space, self.size = prepare.output.with_leaves(kept), 0
        if space := self.space:
            self.encoder = self._encoder(space, architecture, prepare)
            example = space.unflatten([torch.zeros(2, *leaf.shape) for leaf in space.leaves])
            self.size = output_size("encoder", self.encoder, example, f"a batch of {space}")
        tables = [x for x in prepare.tables if x.columns[0] in self.chosen]
        tables = [x for x in tables if x.choice is not None or not is_own]
        encoders = [TableEncoder(x, leaves, self.size) for x in tables]
        self.tables: Any = nn.ModuleList(encoders)
        self.size += sum(each.size for each in encoders)
        self.picked: list[EntityTable] = [x for x in tables if x.choice is not None]
        self.row_sizes = [x.row_size for x in encoders if x.table.choice is not None]

    def _encoder(self, space: Space, architecture: Architecture, prepare: Preparation) -> nn.Module:
        if architecture.encoder is not None:
            try:
                return make_part("encoder", architecture.encoder, "obs_spec", space)
            except KeyError as error:
                raise UsageError(
                    f"the encoder asks for {error}, but the {architecture.role} sees {space}. "
                    "Each network calls it with its own parts: go by obs_spec.children."
                ) from error
        raw, kinds = ([x[i] for i in self._plain] for x in (prepare.raw.leaves, prepare.kinds))
        encoder = LeafEncoder(space, raw, kinds, architecture)  # type: ignore[arg-type]
        # Each residual block would double the variance.
        if architecture.last_gain is not None and architecture.cnn != "impala":
            initialize_orthogonally(encoder)
        return encoder

    def forward(self, prepared: Leaves) -> Tensor:
        if self.role == SHARED and (features := features_of(prepared)) is not None:
            return features.clone()  # a body may change its input in place
        if not self.tables:
            return self._of_plain(prepared)
        context = self._of_plain(prepared) if self.space else None
        found = [(reduced(each, prepared, context), each) for each in self.tables]
        summaries = [output[:, : each.size] for output, each in found]
        rows = [output[:, each.size :] for output, each in found if each.table.choice is not None]
        return torch.cat([x for x in (context, *summaries, *rows) if x is not None], 1)

    def _of_plain(self, prepared: Leaves) -> Tensor:
        assert self.space is not None
        leaves = [prepared[i] for i in self._plain]
        if self._copies:  # the user's code may take views, or change what other networks read
            layout = torch.contiguous_format if self._own_encoder else torch.preserve_format
            leaves = [x.clone(memory_format=layout) for x in leaves]
        return reduced(self.encoder, self.space.unflatten(leaves))

    def summary(self, features: Any) -> Any:
        """The first ``size`` of them, or ``None`` of ``None``."""
        return features[:, : self.size] if self.picked and features is not None else features

    def rows(self, features: Tensor) -> list[Tensor]:
        """The rest, as [B, R, D] for each table that is ``picked`` from."""
        shapes = [(x.rows, size) for x, size in zip(self.picked, self.row_sizes, strict=True)]
        parts = features[:, self.size :].split([rows * size for rows, size in shapes], 1)
        return [part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True)]

    def with_window(self, prepared: Leaves) -> tuple[Tensor, Tensor | None]:
        """The features of a batch's rows, and those of the window that they lie in, if any."""
        window, steps = (history := history_of(prepared)).window, history.steps
        if window is None:
            return self(prepared), None
        seen, start = self(window.obs), window.burn_in * window.live.shape[1]
        return seen[start : start + steps] if steps == len(prepared[0]) else self(prepared), seen

    def attached(self, prepared: Leaves) -> Prepared:
        """The same leaves, with their features."""
        history, (features, seen) = history_of(prepared), self.with_window(prepared)
        if window := history.window:
            obs = Prepared.of(window.obs, Prepared.history, seen)
            history = history._replace(window=window._replace(obs=obs))
        return Prepared.of(prepared, history, features)


def _chosen_leaves(prepare: Preparation, architecture: Architecture) -> tuple[int, ...]:
    """Any part of a table stands for all of it."""
    space = prepare.raw
    paths = [path for path, _ in space.named_leaves]
    if architecture.keys is None:
        return tuple(range(len(paths)))
    role = architecture.role
    option = f"{role}_keys" if role in ("actor", "critic") else f"{role}'s keys"
    if space.is_leaf or not architecture.keys:
        raise UsageError(f"{option} must name parts of a Dict observation; this one is {space}.")
    chosen: set[int] = set()
    for key in architecture.keys:
        inside = {i for i, path in enumerate(paths) if f"{path}.".startswith(f"{key}.")}
        if not inside:
            raise unknown(f"key in {option}:", key, [*map(str, space.children), *paths])
        chosen |= inside
    for table in prepare.tables:
        if chosen & set(table.columns):
            chosen |= set(table.leaves)
        elif table.present in chosen:
            chosen.remove(table.present)
    if not any(prepare.kinds[index] != "mask" for index in chosen):
        raise UsageError(f"{option} leaves the {architecture.role} nothing to see. Name more.")
    return tuple(sorted(chosen))
