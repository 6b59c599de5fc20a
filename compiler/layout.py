"""A pattern file as plain data: its layers, their options and the model's sizes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Self, overload

from attnspec.compiler import ir
from attnspec.compiler.ir.printer import pattern_text
from attnspec.compiler.ir.repeats import fold_repeats, shortest_period


@dataclass(frozen=True)
class Model:
    """The `model` statement. None stands for a size that the file does not give."""

    heads: int | None = None
    kv_heads: int | None = None
    head_dim: int | None = None
    d_model: int | None = None
    layer_params: int | None = None


@dataclass(frozen=True)
class Options:
    """A layer's `with` clause."""

    softcap: float | None = None
    scale: float | None = None
    alibi: bool = False
    sink_logits: bool = False


@dataclass(frozen=True)
class Layer:
    """One layer. `pattern` is None for `mamba`; `inputs` are all the names that its file declares."""

    number: int
    pattern: ir.Condition | None
    causal: bool = True
    options: Options = field(default_factory=Options)
    inputs: tuple[str, ...] = ()
    model: Model = field(default_factory=Model)

    @property
    def is_mamba(self) -> bool:
        return self.pattern is None

    @property
    def predicate(self) -> ir.Condition:
        """The pairs that the layer sees: its pattern with causality applied, and so with no `Ahead`."""
        if self.pattern is None:
            raise ValueError(f"layer {self.number} is a mamba layer: it has no attention pattern")
        if not self.causal:
            return self.pattern
        terms = self._terms
        past = ir.Compare("<=", ir.KEY, ir.QUERY)
        behind = ir.And((past, ir.Or(tuple(term for term in terms if not isinstance(term, ir.Ahead)))))
        ahead = tuple(term.term for term in terms if isinstance(term, ir.Ahead))
        return ir.Or((behind, ir.And((ir.Not(past), ir.Or(ahead))))) if ahead else behind

    @property
    def ahead_only(self) -> Layer:
        """The layer with only its pairs that look forward."""
        return replace(self, pattern=ir.Or(tuple(term for term in self._terms if isinstance(term, ir.Ahead))))

    @property
    def _terms(self) -> tuple[ir.Condition, ...]:
        assert self.pattern is not None
        return self.pattern.terms if isinstance(self.pattern, ir.Or) else (self.pattern,)

    @property
    def token_inputs(self) -> frozenset[str]:
        """The per-token inputs that this layer reads."""
        return frozenset(node.name for node in self._nodes() if isinstance(node, ir.Lookup))

    @property
    def table_inputs(self) -> frozenset[str]:
        """The tables of links that this layer reads."""
        return frozenset(node.table for node in self._nodes() if isinstance(node, ir.Links))

    @property
    def input_names(self) -> tuple[str, ...]:
        """All the inputs that this layer reads, sorted."""
        return tuple(sorted(self.token_inputs | self.table_inputs))

    @property
    def uses_random(self) -> bool:
        return any(isinstance(node, ir.Random) for node in self._nodes())

    @property
    def looks_ahead(self) -> bool:
        return any(isinstance(node, ir.Ahead) for node in self._nodes())

    @property
    def depends_on_head(self) -> bool:
        """Whether heads may differ, leaving aside a table of links with a head axis."""
        return self.uses_random or ir.HEAD in self._nodes()

    @property
    def heads_may_differ(self) -> bool:
        """As `depends_on_head`, for any shape of its tables of links."""
        return self.depends_on_head or bool(self.table_inputs)

    def _nodes(self) -> Iterator[ir.Node]:
        return iter(()) if self.pattern is None else ir.walk(self.pattern)

    def __str__(self) -> str:
        """The layer's own statement, such as `local(1024) with softcap=50`."""
        if self.pattern is None:
            return "mamba"
        options = [
            key if value is True else f"{key}={float(value)!r}".removesuffix(".0")
            for key, value in vars(self.options).items()
            if value is not None and value is not False
        ]
        return pattern_text(self.pattern) + (" with " + ", ".join(options) if options else "")

    def __deepcopy__(self, memo: object) -> Self:
        return self


@dataclass(frozen=True)
class Layout:
    """The layers of a file, after repeats and cycling. There is at least one."""

    layers: tuple[Layer, ...]
    # The file's name, its text and the `let`s that were set: at another depth, `layer` takes other values.
    source: tuple[str, str, tuple[tuple[str, str], ...]] | None = field(
        default=None, compare=False, repr=False
    )

    @property
    def causal(self) -> bool:
        return self.layers[0].causal

    @property
    def inputs(self) -> tuple[str, ...]:
        return self.layers[0].inputs

    @property
    def model(self) -> Model:
        return self.layers[0].model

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
        """A pattern file that parses to this layout, with repeats folded. Layer numbers are not read."""
        lines = [] if self.causal else ["bidirectional"]
        if sizes := [f"{key}={size}" for key, size in vars(self.model).items() if size is not None]:
            lines.append("model " + ", ".join(sizes))
        lines += [f"input {name}" for name in self.inputs]

        # Repeated layers share their pattern, which may be large.
        distinct = {(id(layer.pattern), layer.options): layer for layer in self}
        texts = {key: str(layer) for key, layer in distinct.items()}
        statements = [texts[id(layer.pattern), layer.options] for layer in self]

        period = shortest_period(statements)
        if len(statements) % period and len(statements) > 2 * period:
            lines.append(f"layers {len(statements)}")
            statements = statements[:period]
        return "\n".join([*lines, *fold_repeats(statements)])
