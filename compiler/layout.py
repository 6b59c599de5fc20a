"""A pattern file as plain data: its layers, their options and the model's sizes.

`attnspec.parse` returns a `Layout`, and everything else starts from one. It is immutable and hashable, and it
prints as a file that parses to the same. Patterns and scores within it are trees of `compiler/ir.py`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from math import prod
from typing import Self, overload

from attnspec import stored
from attnspec.compiler import ir
from attnspec.compiler.inputs import InputAxes, InputSpec, Use, describe_inputs, table_readers
from attnspec.compiler.printer import (
    expression_text,
    fold_repeats,
    layer_text,
    pattern_text,
    shortest_period,
)
from attnspec.compiler.rewriting import LinkTerm, split_links


@stored.storable
@dataclass(frozen=True)
class Model:
    """A layer's sizes, from the `model` statement and its own `with`. None stands for one not given."""

    heads: int | None = None
    kv_heads: int | None = None
    head_dim: int | None = None
    d_model: int | None = None
    layer_params: int | None = None
    value_dim: int | None = None
    latent_dim: int | None = None  # the values cached for a token, in place of its keys and values
    kv_from: int | None = None  # the earlier layer whose keys and values this one reads, caching none
    index_topk: int | None = None  # the links that an indexer picks for a query: the width of its table
    index_dim: int | None = None  # the values cached for a token by the layer's own indexer
    index_heads: int | None = None  # that indexer's heads, which each score all earlier tokens


@stored.storable
@dataclass(frozen=True)
class Options:
    """A layer's `with` clause, less its sizes. These change scores and values, and never a pattern."""

    softcap: float | None = None
    scale: float | None = None
    alibi: bool = False
    sink_logits: bool = False
    score: ir.Expr | None = None
    key_bits: int | None = None  # the width to which K is rounded: see `backends/rounding.py`
    value_bits: int | None = None

    @property
    def bits(self) -> tuple[int, int]:
        """The bits of K and of V, with 0 for one that is not rounded."""
        return self.key_bits or 0, self.value_bits or 0


@stored.storable
@dataclass(frozen=True)
class Mixer:
    """What mixes tokens without attention: a recurrence, a convolution, or with a span of 1 an MLP."""

    span: int | None = None  # it reads the tokens of `local(span)`; None stands for all
    state: int | None = None  # the numbers that it caches for a sequence, in the cache's type
    float32_state: int | None = None  # those that it caches in float32, whatever that type

    @property
    def has_known_state(self) -> bool:
        """Whether the size of what it caches is known."""
        return self.span == 1 or (self.state, self.float32_state) != (None, None)

    def __str__(self) -> str:
        sizes = ", ".join(f"{key}={size}" for key, size in vars(self).items() if size is not None)
        return f"mixer({sizes})" if sizes else "mixer"


@stored.storable
@dataclass(frozen=True)
class Grid:
    """The `grid` statement. Patterns hold its arithmetic already: this is for printing and drawing."""

    axes: tuple[str, ...]  # slowest first
    shape: tuple[int, ...]
    start: int = 0

    @property
    def end(self) -> int:
        """The position after the grid's last token."""
        return self.start + prod(self.shape)

    def __str__(self) -> str:
        sizes = ", ".join(f"{axis}={size}" for axis, size in zip(self.axes, self.shape, strict=True))
        return f"grid {sizes}" + (f" from {self.start}" if self.start else "")


@dataclass(frozen=True)
class Layer:
    """One layer of a pattern file. `str(layer)` is its statement.

    >>> from attnspec import parse
    >>> layer = parse("model heads=8; global; local(4) with softcap=30")[1]
    >>> layer.number, layer.model.heads, layer.options.softcap, str(layer)
    (1, 8, 30.0, 'local(4) with softcap=30')
    """

    number: int  # from 0
    pattern: ir.Condition | None  # as written, without causality; None if the layer has no attention
    causal: bool = True
    options: Options = field(default_factory=Options)
    inputs: tuple[str, ...] = ()  # all that its file declares; `input_specs` has those that it reads
    model: Model = field(default_factory=Model)
    grid: Grid | None = None
    cross: bool = False  # queries and keys are two sequences; it is then not causal
    mixer: Mixer | None = None  # in the place of attention, or beside it

    @property
    def attends(self) -> bool:
        return self.pattern is not None

    @property
    def is_mamba(self) -> bool:
        """Whether it is `mamba`, the one mixer that `build` can make."""
        return self.pattern is None and self.mixer is None

    @property
    def kind(self) -> str:
        """Its kind in words, for messages."""
        if self.attends:
            return "an attention layer"
        return "a mixer layer" if self.mixer else "a mamba layer"

    @property
    def predicate(self) -> ir.Condition:
        """The pairs that the layer sees: its pattern with causality applied, and so with no `Ahead`."""
        if self.pattern is None:
            raise ValueError(f"layer {self.number} is {self.kind}: it has no attention pattern")
        if not self.causal:
            return self.pattern
        backward_terms = tuple(term for term in self.terms if not isinstance(term, ir.Ahead))
        forward_terms = tuple(term.term for term in self.terms if isinstance(term, ir.Ahead))
        is_past = ir.Compare("<=", ir.KEY, ir.QUERY)
        backward = ir.And((is_past, ir.Or(backward_terms)))
        if not forward_terms:
            return backward
        return ir.Or((backward, ir.And((ir.Not(is_past), ir.Or(forward_terms)))))

    @property
    def ahead_only(self) -> Layer:
        """The layer with only its pairs that look forward."""
        return replace(self, pattern=ir.Or(tuple(term for term in self.terms if isinstance(term, ir.Ahead))))

    @property
    def terms(self) -> tuple[ir.Condition, ...]:
        """The terms of the pattern's outermost `|`."""
        assert self.pattern is not None
        return self.pattern.terms if isinstance(self.pattern, ir.Or) else (self.pattern,)

    @cached_property
    def input_specs(self) -> Mapping[str, InputSpec]:
        """How it reads each input that its pattern or its score uses."""
        return describe_inputs(self._tree, self.predicate if self.attends else ir.FALSE, self.options.score)

    def inputs_for(self, use: Use) -> tuple[str, ...]:
        """Returns the sorted names of the inputs that it reads in any of those ways."""
        return tuple(sorted(name for name, spec in self.input_specs.items() if spec.uses & use))

    @property
    def input_axes(self) -> dict[str, InputAxes]:
        """The axes of each input that it reads by index, which leaves out tables of links."""
        return {name: spec.axes for name, spec in self.input_specs.items() if spec.axes}

    @property
    def table_readers(self) -> tuple[ir.Links, ...]:
        """Each use of `links` in this layer."""
        return table_readers(self._tree)

    @property
    def link_terms(self) -> tuple[LinkTerm, ...]:
        """The links that kernels follow at run time."""
        return split_links(self.predicate).terms if ir.contains(self._tree, ir.AnyLinks) else ()

    @property
    def tops(self) -> tuple[ir.Top, ...]:
        """Each distinct use of `top`."""
        return tuple(dict.fromkeys(ir.find(self._tree, ir.Top)))

    @property
    def uses_random(self) -> bool:
        return ir.contains(self._tree, ir.Random)

    @property
    def looks_ahead(self) -> bool:
        """Whether it has an `ahead`, which lets a causal layer see some later keys."""
        return ir.contains(self._tree, ir.Ahead)

    @property
    def depends_on_head(self) -> bool:
        """Whether heads may differ, leaving aside a table of links with a head axis."""
        return ir.contains(self._tree, ir.Random | ir.Top) or ir.HEAD in ir.walk(self._tree)

    @property
    def heads_may_differ(self) -> bool:
        """Whether heads may differ, for some shape of its tables of links."""
        return self.depends_on_head or bool(self.table_readers)

    @property
    def repeat_key(self) -> Hashable:
        """A key that the repeats of a layer share within one layout.

        A tree is slow to hash, but repeats share their trees, so those count by identity.
        """
        options = replace(self.options, score=None)
        return id(self.pattern), id(self.options.score), options, self.model, self.mixer

    @property
    def _tree(self) -> ir.Condition:
        """The pattern, to search in. Without attention it is one that reads nothing."""
        return self.pattern or ir.FALSE

    def __str__(self) -> str:
        """The layer's own statement without its sizes, such as `local(1024) with softcap=50`."""
        return self.statement(self.model)

    def statement(self, model: Model) -> str:
        """Returns the layer's statement in a file whose `model` line gives those sizes."""
        if self.pattern is None:
            body = str(self.mixer or "mamba")
        elif self.mixer:
            body = f"{pattern_text(self.pattern)} | {self.mixer}"
        else:
            body = layer_text(self.pattern)
        settings = [
            key if value is True else f"{key}={_option_text(value)}"
            for key, value in vars(self.options).items()
            if value is not None and value is not False
        ]
        settings += _size_texts(self.model, unless=model)
        return f"{body} with {', '.join(settings)}" if settings else body

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> tuple[object, ...]:
        return stored.call, ("parsed layer", str(Layout((self,))), self.number)


@stored.storable
@dataclass(frozen=True)
class Layout:
    """The layers of a file, after repeats and cycling. It is a sequence of at least one `Layer`.

    >>> from attnspec import parse
    >>> layout = parse("local(4); local(4); global")
    >>> len(layout), str(layout[-1])
    (3, 'global')
    >>> print(layout)
    local(4) x2
    global
    """

    layers: tuple[Layer, ...]
    # The file's name, its text and the `let`s that were set: at another depth, `layer` takes other values.
    source: tuple[str, str, tuple[tuple[str, str], ...]] | None = field(
        default=None, compare=False, repr=False
    )

    @property
    def causal(self) -> bool:
        return self.layers[0].causal

    @property
    def cross(self) -> bool:
        return self.layers[0].cross

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.layers[0].inputs

    @property
    def grid(self) -> Grid | None:
        return self.layers[0].grid

    @property
    def model(self) -> Model:
        """The `model` line: of each size that all layers have, its most common value."""
        sizes = {}
        for size in fields(Model):
            values = Counter(getattr(layer.model, size.name) for layer in self)
            if None not in values:
                sizes[size.name] = values.most_common(1)[0][0]
        return Model(**sizes)

    def kv_owner(self, layer: Layer) -> Layer:
        """Returns the layer that caches the keys which `layer` reads. A bad `kv_from` raises ValueError."""
        if (number := layer.model.kv_from) is None:
            return layer
        if not layer.attends:
            raise ValueError(f"layer {layer.number} is {layer.kind}, so it takes no kv_from")
        owner = self[number] if number < min(layer.number, len(self)) else None
        if owner is None or not owner.attends or owner.model.kv_from is not None:
            raise ValueError(
                f"layer {layer.number} has kv_from={number}; "
                "expected an earlier attention layer with keys of its own"
            )
        return owner

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __len__(self) -> int:
        return len(self.layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self.layers)

    @overload
    def __getitem__(self, index: int) -> Layer: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Layer, ...]: ...
    def __getitem__(self, index: int | slice) -> Layer | tuple[Layer, ...]:
        return self.layers[index]

    def __str__(self) -> str:
        """Returns a file that parses to this layout, with repeats folded. Layer numbers are not read."""
        lines = []
        if not self.causal:
            lines.append("cross" if self.cross else "bidirectional")
        model = self.model
        if sizes := _size_texts(model, unless=Model()):
            lines.append("model " + ", ".join(sizes))
        if self.grid:
            lines.append(str(self.grid))
        lines += [f"input {name}" for name in self.inputs]

        # Repeated layers share their pattern and their score, which may be large, so each is printed once.
        keys = [layer.repeat_key for layer in self]
        texts = {key: layer.statement(model) for key, layer in dict(zip(keys, self, strict=True)).items()}
        statements = [texts[key] for key in keys]

        # A last period that is cut short is left to `layers`, which cycles.
        period = shortest_period(statements)
        if len(statements) % period and len(statements) > 2 * period:
            lines.append(f"layers {len(statements)}")
            statements = statements[:period]
        return "\n".join([*lines, *fold_repeats(statements)])


def _option_text(value: float | ir.Expr) -> str:
    return expression_text(value) if isinstance(value, ir.Expr) else repr(float(value)).removesuffix(".0")


def _size_texts(model: Model, unless: Model) -> list[str]:
    """Returns "key=size" for each size that differs from that of `unless`."""
    return [f"{key}={size}" for key, size in vars(model).items() if size != getattr(unless, key)]
