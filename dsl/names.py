"""The names of a file: each defined once, each use known, none defined by way of itself."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from functools import cache
from graphlib import CycleError, TopologicalSorter
from importlib.resources import files

from attnspec.compiler.ir.errors import PatternError
from attnspec.dsl import parser, syntax
from attnspec.dsl.primitives import PRIMITIVES
from attnspec.dsl.source import Span, did_you_mean, one_of
from attnspec.dsl.syntax import Definition, Name, Syntax

_WORDS = frozenset({"i", "j", "h", "n", "layer", "true", "false", "bidirectional", "mamba"})

# What other libraries and languages call things.
_SYNONYMS = {
    **dict.fromkeys(["sliding", "sliding_window", "swa", "dilated"], "did you mean 'local'?"),
    **dict.fromkeys(["dense", "all"], "did you mean 'global'?"),
    **dict.fromkeys(["q", "q_idx", "query"], "the query's position is 'i'"),
    **dict.fromkeys(["kv_idx", "key"], "the key's position is 'j'"),
    **dict.fromkeys(["softcap", "scale", "alibi", "sink_logits"], "an option follows 'with'"),
    "head": "the query head is 'h'",
    "range": "write a comparison, such as '0 <= h < 4'",
}


@cache
def builtins() -> dict[str, Definition]:
    text = files(__package__).joinpath("builtins.attn").read_text(encoding="utf-8")
    _, statements = parser.parse_file("builtins.attn", text)
    return {statement.name: statement for statement in statements if isinstance(statement, Definition)}


@cache
def _reserved() -> frozenset[str]:
    return frozenset({*_WORDS, *PRIMITIVES, *builtins()})


class Names:
    """A file's inputs and definitions. Each is known throughout the file, wherever it stands."""

    def __init__(self, statements: Iterable[Syntax], overrides: Mapping[str, Syntax], causal: bool) -> None:
        self.causal = causal
        self.inputs: dict[str, Span] = {}
        self.definitions: dict[str, Definition] = {}
        for statement in statements:
            if isinstance(statement, Definition):
                self._check_new(statement.name, statement.span)
                self.definitions[statement.name] = statement
            elif isinstance(statement, syntax.Inputs):
                for name in statement.names:
                    self._check_new(name.text, name.span)
                    self.inputs[name.text] = name.span
        self._override(overrides)

        uses = {name: self._uses_of(definition) for name, definition in self.definitions.items()}
        #: The definitions, each after those that it uses.
        self.order = self._sort(uses)
        #: `layer`, and the definitions that depend on it.
        self.per_layer = {"layer"}
        for definition in self.order:
            if not self.per_layer.isdisjoint(uses[definition.name]):
                self.per_layer.add(definition.name)

    def used_by(self, node: Syntax, parameters: Collection[str] = ()) -> list[str]:
        """The names in the node, parameters aside. Raises if one is unknown."""
        used = [name for name in syntax.names_in(node) if name.text not in parameters]
        for name in used:
            if name.text == "n" and self.causal:
                raise name.span.error(
                    "a causal file may not use 'n': what a token sees cannot depend on how much follows it",
                    "write a number, or start the file with 'bidirectional'",
                )
            if not (name.text in _reserved() or name.text in self.definitions or name.text in self.inputs):
                raise self._unknown(name, parameters)
        return [name.text for name in used]

    def _check_new(self, name: str, span: Span) -> None:
        _check_not_reserved(name, span)
        first = self.definitions[name].span if name in self.definitions else self.inputs.get(name)
        if first:
            raise span.error(f"'{name}' is defined twice", f"it is already defined on line {first.line}")

    def _override(self, overrides: Mapping[str, Syntax]) -> None:
        lets = [name for name, definition in self.definitions.items() if definition.parameters is None]
        for name, body in overrides.items():
            if name not in lets:
                fix = one_of(name, lets) if lets else "it has none at all"
                raise PatternError(f"cannot set {name!r}: the file has no 'let {name}'; {fix}")
            self.definitions[name] = replace(self.definitions[name], body=body)

    def _uses_of(self, definition: Definition) -> list[str]:
        parameters: set[str] = set()
        used = []
        # In the order of binding: a default may use any parameter without one, and earlier defaults.
        for parameter in sorted(definition.parameters or (), key=lambda each: each.value is not None):
            _check_not_reserved(parameter.key, parameter.span)
            if parameter.key in parameters:
                raise parameter.span.error(f"parameter '{parameter.key}' is defined twice", "rename one")
            used += self.used_by(parameter, parameters)
            parameters.add(parameter.key)
        for part in (definition.body, *definition.requirements):
            used += self.used_by(part, parameters)
        return used

    def _sort(self, uses: Mapping[str, list[str]]) -> list[Definition]:
        try:
            order = list(TopologicalSorter(uses).static_order())
        except CycleError as error:
            cycle = error.args[1][::-1]
            path = " uses ".join(cycle if len(cycle) <= 6 else [*cycle[:4], "...", cycle[0]])
            message = f"'{cycle[0]}' is defined by way of itself, and recursion is not allowed"
            raise self.definitions[cycle[0]].span.error(message, path) from None
        return [self.definitions[name] for name in order if name in self.definitions]

    def _unknown(self, name: Name, parameters: Collection[str]) -> PatternError:
        word = name.text
        known = [*parameters, *self.definitions, *self.inputs, *sorted(_reserved())]
        following = name.span.source.text[name.span.end :].lstrip(" ")[:1]
        if following == "[":
            fix = did_you_mean(word, self.inputs) or f"declare it with 'input {word}'"
            return name.span.error(f"unknown input '{word}'", fix)
        fix = _SYNONYMS.get(word) or did_you_mean(word, known)
        if word[0] == "x" and word[1:].isdigit():
            fix = "a repeat stays on the line of its layer"
        is_pattern = following == "(" or any(f"'{pattern}'" in fix for pattern in builtins())
        if not fix and following == "(":
            fix = "the built-in ones are " + ", ".join([*builtins(), "links", "random", "where", "ahead"])
        fix = fix or f"define it with 'let {word} = ...', or declare it with 'input {word}'"
        return name.span.error(f"unknown {'pattern' if is_pattern else 'name'} '{word}'", fix)


def _check_not_reserved(name: str, span: Span) -> None:
    if name in _reserved():
        note = "" if span.text.startswith(name) else f" (letter case does not count: it is '{name}')"
        raise span.error(f"'{name}' is built in, and cannot be defined again", "choose another name" + note)
