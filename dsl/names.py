"""Checks the names of a file: each is defined once, each use is known, and none is defined by way of itself.

This comes between `parser.py` and `evaluator.py`. A file's **own** names are its `let`s, `def`s, inputs and
grid axes. They hide the built-in ones, so that a new built-in breaks no stored file. Only a few fixed words,
such as `i`, cannot be hidden. An unknown name gets an error that guesses what was meant.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache
from graphlib import CycleError, TopologicalSorter
from importlib.resources import files

from attnspec.compiler.ir import PatternError
from attnspec.compiler.layout import Options
from attnspec.dsl import parser, syntax
from attnspec.dsl.primitives import FUNCTIONS, PRIMITIVES
from attnspec.dsl.syntax import Definition, Name, Setting, Span, Syntax, did_you_mean, one_of

_WORDS = frozenset({"i", "j", "h", "n", "layer", "true", "false", "bidirectional", "mamba"})
_HIDEABLE_WORDS = frozenset({"b", "qk", "inf", "mixer"})
_PRINTED = ("where", "min", "max")  # a layout's text has its inputs, and may need these beside them
_TAKE_PATTERNS = ("ahead", "along")
_FUNCTIONS = ("abs", "min", "max", "clamp", "ilog2", "log2", *FUNCTIONS)

# What other libraries and languages call things.
_SYNONYMS = {
    **dict.fromkeys(["sliding", "sliding_window", "swa", "dilated"], "did you mean 'local'?"),
    **dict.fromkeys(["dense", "all"], "did you mean 'global'?"),
    **dict.fromkeys(["q", "q_idx", "query"], "the query's position is 'i'"),
    **dict.fromkeys(["kv_idx", "key"], "the key's position is 'j'"),
    **dict.fromkeys(vars(Options()), "an option follows 'with'"),
    "score": "'with score = ...' sets the score, and within it 'qk' is the score so far",
    **dict.fromkeys(["batch", "b_idx"], "the batch row is 'b'"),
    **dict.fromkeys(["natten", "neighborhood", "neighbourhood"], "did you mean 'nearest'?"),
    "cross": "'cross' stands alone, once, before the first layer and in the place of 'bidirectional'",
    "head": "the query head is 'h'",
    "range": "write a comparison, such as '0 <= h < 4'",
}


@cache
def builtins() -> dict[str, Definition]:
    """Returns the definitions in `builtins.attn`, by name."""
    text = files(__package__).joinpath("builtins.attn").read_text(encoding="utf-8")
    _, statements = parser.parse_file("builtins.attn", text)
    return {statement.name: statement for statement in statements if isinstance(statement, Definition)}


@cache
def _built_in_names() -> frozenset[str]:
    """Returns every name that a file may use without defining it."""
    defined = (name for name in builtins() if name[0] != "_")
    return frozenset({*_WORDS, *_HIDEABLE_WORDS, *PRIMITIVES, "along", *defined})


class Names:
    """A file's inputs, axes and definitions. Each is known throughout the file, wherever it stands."""

    def __init__(self, statements: Iterable[Syntax], overrides: Mapping[str, Syntax], opening: str) -> None:
        """`opening` is the word that stands alone before the other layers, if any, such as "cross"."""
        self.own: dict[str, Span] = {}  # where each is defined
        self.inputs: list[str] = []
        self.grid: syntax.GridSizes | None = None
        self.definitions: dict[str, Definition] = {}
        for statement in statements:
            self._declare(statement)
        self._override(overrides)
        self.cross = opening == "cross" and "cross" not in self.own
        self.causal = not self.cross and opening != "bidirectional"

        uses = {name: self._uses_of(definition) for name, definition in self.definitions.items()}
        if self.grid:
            uses |= {axis.key: self.used_by(self.grid) for axis in self.grid.axes}
        #: The definitions and axes, each after those that it uses.
        self.order = self._sort(uses)
        #: `layer`, and the definitions that depend on it.
        self.per_layer = {"layer"}
        for name in self.order:
            if not self.per_layer.isdisjoint(uses[name]):
                self.per_layer.add(name)

    def used_by(self, node: Syntax, parameters: Collection[str] = ()) -> list[str]:
        """Returns the names in the node, parameters aside. Raises if one is unknown."""
        used = [name for name in syntax.names_in(node) if name.text not in parameters]
        for name in used:
            # With a grid, `n` may be an axis's size: then each layer is checked once it is expanded.
            if name.text == "n" and self.causal and not self.grid:
                raise length_in_causal_file(name.span, "write a number")
            if not (name.text in self.own or name.text in _built_in_names()):
                raise self._unknown(name, node, parameters)
        return [name.text for name in used]

    def _declare(self, statement: Syntax) -> None:
        """Notes the names that a statement defines."""
        if isinstance(statement, Definition):
            self._add(statement.name, statement.span)
            self.definitions[statement.name] = statement
        elif isinstance(statement, syntax.Inputs):
            for name in statement.names:
                self._add(name.text, name.span, _PRINTED)
                self.inputs.append(name.text)
        elif isinstance(statement, syntax.GridSizes):
            if self.grid:
                raise statement.span.error("'grid' is given twice", "list all the axes in one")
            self.grid = statement
            for axis in statement.axes:
                if axis.key == "h":
                    raise axis.span.error("'h' is the query head", "name the axes 'y' and 'x'")
                self._add(axis.key, axis.span, _PRINTED)

    def _add(self, name: str, span: Span, also_reserved: Collection[str] = ()) -> None:
        _check_not_reserved(name, span, also_reserved)
        if first := self.own.get(name):
            raise span.error(f"'{name}' is defined twice", f"it is already defined on line {first.line}")
        self.own[name] = span

    def _override(self, overrides: Mapping[str, Syntax]) -> None:
        """Puts the caller's values in the place of those `let`s."""
        lets = [name for name, definition in self.definitions.items() if definition.parameters is None]
        for name, body in overrides.items():
            if name not in lets:
                fix = one_of(name, lets) if lets else "it has none at all"
                raise PatternError(f"cannot set {name!r}: the file has no 'let {name}'; {fix}")
            self.definitions[name] = replace(self.definitions[name], body=body)

    def _uses_of(self, definition: Definition) -> list[str]:
        """Returns the names that a definition uses, and checks its parameters."""
        parameters: set[str] = set()
        used = []
        # In the order of binding: a default may use any parameter without one, and earlier defaults.
        for parameter in sorted(definition.parameters or (), key=lambda setting: setting.value is not None):
            _check_not_reserved(parameter.key, parameter.span)
            if parameter.key in parameters:
                raise parameter.span.error(f"parameter '{parameter.key}' is defined twice", "rename one")
            used += self.used_by(parameter, parameters)
            parameters.add(parameter.key)
        for part in (definition.body, *definition.requirements):
            used += self.used_by(part, parameters)
        return used

    def _sort(self, uses: Mapping[str, list[str]]) -> list[str]:
        """Returns the defined names, each after those that it uses. Raises if they form a cycle."""
        try:
            return [name for name in TopologicalSorter(uses).static_order() if name in uses]
        except CycleError as error:
            cycle = error.args[1][::-1]
            path = " uses ".join(cycle if len(cycle) <= 6 else [*cycle[:4], "...", cycle[0]])
            if cycle[0] in _built_in_names():
                path += ": your name hides the built-in one, so choose another"
            message = f"'{cycle[0]}' is defined by way of itself, and recursion is not allowed"
            raise self.own[cycle[0]].error(message, path) from None

    def _unknown(self, name: Name, within: Syntax, parameters: Collection[str]) -> PatternError:
        """Returns the error for an unknown name. What stands around it tells what it was meant to be."""
        word = name.text
        following = name.span.source.text[name.span.end :].lstrip(" ")[:1]
        around = [*syntax.path_to(name, within)][:-1]
        parent = around.pop() if around else None
        if following == "[":
            fix = did_you_mean(word, self.inputs) or f"declare it with 'input {word}'"
            return name.span.error(f"unknown input '{word}'", fix)
        match parent:
            case syntax.FunctionCall(function=Name(text="along"), arguments=[first, *_]) if first is name:
                return name.span.error(f"unknown axis '{word}'", f"declare it with 'grid {word}=SIZE'")
        if following == "(" and any(self._takes_integers(node, name) for node in around):
            fix = _SYNONYMS.get(word) or did_you_mean(word, [*self.definitions, *_FUNCTIONS])
            fix = fix or f"the built-in ones are {', '.join(_FUNCTIONS)}; 'def' makes others"
            return name.span.error(f"unknown function '{word}'", fix)
        fix = _SYNONYMS.get(word) or did_you_mean(word, [*parameters, *self.own, *sorted(_built_in_names())])
        if word[0] == "x" and word[1:].isdigit():
            fix = "a repeat stays on the line of its layer"
        is_pattern = following == "(" or any(f"'{pattern}'" in fix for pattern in builtins())
        if not fix and following == "(":
            patterns = _built_in_names() - _WORDS - _HIDEABLE_WORDS - {*_FUNCTIONS, "is_input"}
            fix = "the built-in ones are " + ", ".join(sorted(patterns))
        fix = fix or f"define it with 'let {word} = ...', or declare it with 'input {word}'"
        return name.span.error(f"unknown {'pattern' if is_pattern else 'name'} '{word}'", fix)

    def _takes_integers(self, node: Syntax, name: Name) -> bool:
        """Returns whether the node's part that holds the name is an integer or a condition."""
        if isinstance(node, syntax.FunctionCall):
            return node.function.text not in self.own and node.function.text not in _TAKE_PATTERNS
        if isinstance(node, syntax.Conditional):
            return name in syntax.names_in(node.test)
        if isinstance(node, Setting):
            return node.key == "score"
        return isinstance(
            node, syntax.Arithmetic | syntax.ComparisonChain | syntax.LayerCount | syntax.Subscript
        )


def length_in_causal_file(span: Span, fix: str) -> PatternError:
    """Returns the error for `n` in a causal file."""
    return span.error(
        "a causal file may not use 'n': what a token sees cannot depend on how much follows it",
        f"{fix}, or start the file with 'bidirectional'",
    )


def _check_not_reserved(name: str, span: Span, also_reserved: Collection[str] = ()) -> None:
    if name in _WORDS or name in also_reserved:
        note = "" if span.text.startswith(name) else f" (letter case does not count: it is '{name}')"
        raise span.error(f"'{name}' is built in, and cannot be defined again", "choose another name" + note)
