"""Turns expressions (`syntax.py`) into the compiler's IR: names expand, and constants are folded.

Each kind of node has a method, listed in `_RULES`, which returns a `Value` (`values.py`). A call of a `def`
evaluates its body with the arguments in `Scope`. Built-in patterns are such `def`s, in `builtins.attn`, and a
file's **own** names hide them. A short text can expand without bound, so work is counted against `limits.py`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from attnspec.compiler import ir, printer
from attnspec.compiler.layout import Grid
from attnspec.dsl import checks, grids, limits, primitives, syntax, values
from attnspec.dsl.checks import match_arguments, not_callable
from attnspec.dsl.names import Names, builtins
from attnspec.dsl.primitives import PRIMITIVES, Argument
from attnspec.dsl.syntax import Definition, Span, Syntax
from attnspec.dsl.values import CONDITION, INPUT, INTEGER, LIST, MAMBA, MIXER, PATTERN, Value

_NODES_PER_STEP = 4  # using a named value again is cheaper than making it, but not free


class Scope(NamedTuple):
    """Where an expression is evaluated. A body sees its own parameters, never its caller's."""

    parameters: Mapping[str, Value] = {}
    # Inside a built-in, which sees none of the file's names: the user's call, at which errors point.
    site: Span | None = None
    # Whether steps count against the limits. One pass over the text needs no limit but the text's.
    counted: bool = False
    # Inside `along`, which reads its pattern as a bidirectional file would.
    along: bool = False
    # Where the parameters that were bound outside `along` come from, so that it can read them anew.
    arguments: Mapping[str, tuple[Syntax, Scope]] = {}

    def error_span(self, node: Syntax) -> Span:
        """Returns where an error about the node should point."""
        return self.site or node.span


class Evaluator:
    """Evaluates the expressions of one file."""

    def __init__(self, names: Names) -> None:
        self.grid: Grid | None = None
        self._names = names
        self._words: dict[str, Value] = {
            **{var.name: Value(INTEGER, var) for var in (ir.QUERY, ir.KEY, ir.HEAD, ir.LENGTH)},
            "true": values.TRUE,
            "false": values.FALSE,
            "mamba": Value(MAMBA, None),
        }
        # Values that are known already, by a name or a call's text, and by `Scope.along`.
        self._lets: dict[tuple[str, bool], Value] = {}
        self._lets_in_layer: dict[tuple[str, bool], Value] = {}
        self._builtin_calls: dict[tuple[str, bool], Value] = {}
        self._file_steps = self._pattern_steps = self._depth = 0
        # In this order no let waits for another, so a long chain of them needs no recursion.
        for name in names.order:
            definition = names.definitions.get(name)
            if definition is None:
                assert names.grid is not None
                self.grid = self.grid or grids.read_grid(names.grid, self.constant)
            elif definition.parameters is None and name not in names.per_layer:
                self._start(definition.span, None)
                self._let(definition, Scope()).raise_fault()

    def evaluate(self, node: Syntax, layer: int | None = None) -> Value:
        """Returns the value of a statement's expression. `layer` is given where the expression uses it."""
        self._start(node.span, layer)
        value = self._value(node, Scope(counted=layer is not None))
        value.raise_fault()
        if value.kind is MIXER:
            return replace(value, parts=tuple(self._on_grid(part, node.span) for part in value.parts))
        return self._on_grid(value, node.span) if value.kind is PATTERN else value

    def constant(self, node: Syntax, what: str, layer: int | None = None, least: int | None = None) -> int:
        """Returns an expression that must be a constant integer. Errors call it `what`."""
        return checks.constant(self.evaluate(node, layer), node.span, what, least)

    def score(self, node: Syntax, layer: int | None) -> Value:
        """Returns the expression of a `with score = …`."""
        value = checks.integer(self.evaluate(node, layer), node.span)
        if value.size > limits.SCORE_SIZE:
            raise node.span.error(limits.SCORE_TOO_LARGE)
        return self._on_grid(value, node.span)

    def charge(self, steps: int) -> None:
        """Counts work that the length of the text does not bound, and raises past a limit."""
        self._pattern_steps += steps
        self._file_steps += steps
        if self._pattern_steps > limits.STEPS_PER_PATTERN:
            raise self._statement.error(limits.TOO_MANY_PATTERN_STEPS)
        if self._file_steps > limits.STEPS_PER_FILE:
            raise self._statement.error(limits.TOO_MANY_FILE_STEPS)

    def _on_grid(self, value: Value, span: Span) -> Value:
        """Returns a whole pattern or score with the axes of any grid expanded."""
        return _within_limits(grids.expand_axes(value, self.grid) if self.grid else value, span)

    def _start(self, statement: Span, layer: int | None) -> None:
        """Begins a statement, at which errors about limits will point."""
        self._statement = statement
        self._pattern_steps = 0
        self._layer = layer
        self._lets_in_layer = {}

    def _value(self, node: Syntax, scope: Scope) -> Value:
        """Evaluates any node by its rule, within the limits."""
        if scope.counted:
            self.charge(1)
        self._depth += 1
        if self._depth > limits.EVALUATION_DEPTH:
            raise self._statement.error(limits.TOO_DEEP)
        value = _RULES[type(node)](self, node, scope)
        self._depth -= 1
        return _within_limits(value, scope.error_span(node))

    def _argument(self, node: Syntax, scope: Scope) -> Argument:
        """Returns a node's value, and where an error about it should point, as `checks.py` takes them."""
        return Argument(self._value(node, scope), scope.error_span(node))

    def _number(self, node: syntax.Number, scope: Scope) -> Value:
        if isinstance(node.value, float):
            return primitives.decimal(node.value, node.span)
        if not values.fits(node.value):
            raise node.span.error("integer overflow: this number does not fit in 64 bits")
        return values.integer(node.value)

    def _name(self, node: syntax.Name, scope: Scope) -> Value:
        """Resolves a name: a parameter or a fixed word first, then the file's own, then a built-in."""
        name = node.text
        if value := scope.parameters.get(name) or self._words.get(name):
            if scope.along and name in scope.arguments:
                argument, caller = scope.arguments[name]
                return self._value(argument, caller._replace(along=True, counted=True))
            if scope.counted:
                self.charge(value.size // _NODES_PER_STEP)
            return value
        if name == "bidirectional":
            return values.boolean(scope.along or not self._names.causal)
        if name == "layer":
            if self._layer is None:
                fix = "only a layer's pattern and options can use it"
                raise node.span.error("'layer' has no value here", fix)
            return values.integer(self._layer)
        is_own = self._is_own(name, scope)
        definition = self._definition(name, scope)
        if is_own and definition is None:  # an input, or an axis of the grid
            return Value(INPUT, name)
        if not is_own and (word := primitives.hideable_word(name, node.span)):
            return word
        if definition is None or definition.parameters is not None:
            signature = ", ".join(definition.required if definition else _primitive_parameters(name))
            raise node.span.error(f"'{name}' has to be called", f"write '{name}({signature})'")
        if not is_own:
            inner = Scope({}, scope.error_span(node), scope.counted, scope.along)
            return self._builtin(definition, name, inner)
        if value := self._lets.get((name, scope.along)) or self._lets_in_layer.get((name, scope.along)):
            self.charge(value.size // _NODES_PER_STEP)
            return value
        return self._let(definition, Scope(counted=name in self._names.per_layer, along=scope.along))

    def _let(self, definition: Definition, scope: Scope) -> Value:
        """Evaluates a `let`, and keeps its value: for the file, or for this layer if it uses `layer`."""
        lets = self._lets_in_layer if definition.name in self._names.per_layer else self._lets
        self._check_requirements(definition, scope, definition.span)
        value = lets[definition.name, scope.along] = self._value(definition.body, scope)
        return value

    def _is_own(self, name: str, scope: Scope) -> bool:
        """Returns whether the name is one that the file defines. A built-in's body sees none of those."""
        return scope.site is None and name in self._names.own

    def _definition(self, name: str, scope: Scope) -> Definition | None:
        return (self._names.definitions if self._is_own(name, scope) else builtins()).get(name)

    def _call(self, node: syntax.FunctionCall, scope: Scope) -> Value:
        """Evaluates a call: of a primitive, of a built-in, or of the file's own `def`."""
        name = node.function.text
        is_own = self._is_own(name, scope)
        definition = self._definition(name, scope)
        is_hidden = is_own or name in scope.parameters
        if name in PRIMITIVES and not is_hidden:
            return self._primitive(node, scope)
        if name == "along" and not is_hidden:
            return self._along(node, scope)
        if definition is None or definition.parameters is None or name in scope.parameters:
            raise not_callable(node, hides=is_hidden)
        bound = {}
        arguments = {}
        for key, argument in match_arguments(node, definition.required, definition.defaults).items():
            bound[key] = self._value(argument, scope)
            arguments[key] = argument, scope

        span = scope.error_span(node)
        if not is_own:
            return self._builtin_call(definition, bound, Scope(bound, span, scope.counted, scope.along))
        # The scope holds these very dicts, so that a default sees the parameters before it.
        inner = Scope(bound, counted=True, along=scope.along, arguments={} if scope.along else arguments)
        for key, default in definition.defaults.items():
            if key not in bound:
                bound[key] = self._value(default, inner)
                arguments[key] = default, inner
        self._check_requirements(definition, inner, span)
        return self._value(definition.body, inner)

    def _along(self, node: syntax.FunctionCall, scope: Scope) -> Value:
        """Evaluates `along(axis, pattern)`, whose pattern is read as in a bidirectional file."""
        if scope.along:
            raise node.span.error("'along' cannot stand inside another", "join them with '&'")
        arguments = match_arguments(node, _primitive_parameters("along"), ())
        if isinstance(arguments["axis"], syntax.IntegerList):
            raise arguments["axis"].span.error("'along' takes one axis", "write 'along(y, p) & along(x, p)'")
        axis = checks.exactly(INPUT, *self._argument(arguments["axis"], scope))
        pattern = checks.inner_pattern(*self._argument(arguments["pattern"], scope._replace(along=True)))
        pattern.raise_fault()
        self.charge(pattern.size if scope.counted else 0)
        return grids.along(axis.node, pattern.node, self.grid, node.span)

    def _builtin_call(self, definition: Definition, bound: dict[str, Value], scope: Scope) -> Value:
        """Evaluates a built-in's call, and gives it one text however it was written: without defaults."""
        for key, value in bound.items():
            value.raise_fault()
            bound[key] = _within_limits(value.number or value, scope.error_span(definition))
        texts = []
        for parameter in definition.parameters or ():
            key = parameter.key
            if parameter.value is None:
                texts.append(_text(bound[key]))
                continue
            default = self._value(parameter.value, scope)
            if bound.setdefault(key, default).node != default.node:
                texts.append(f"{key}={_text(bound[key])}")
        return self._builtin(definition, f"{definition.name}({', '.join(texts)})", scope)

    def _builtin(self, definition: Definition, call: str, scope: Scope) -> Value:
        """Evaluates a built-in's body. A pattern is put under the text `call`, by which it prints."""
        if known := self._builtin_calls.get((call, scope.along)):
            return known
        self._check_requirements(definition, scope, scope.error_span(definition))
        value = self._value(definition.body, scope)
        value.raise_fault()
        if isinstance(value.node, ir.Named):  # `full` prints as `global`, unless the file's text hides that
            if value.node.call in self._names.inputs or (self.grid and value.node.call in self.grid.axes):
                value = replace(value, node=replace(value.node, call=call))
        elif value.kind is PATTERN:
            value = values.above(PATTERN, ir.Named(call, value.node), value)
        self._builtin_calls[call, scope.along] = value
        return value

    def _check_requirements(self, definition: Definition, scope: Scope, call: Span) -> None:
        """Raises if one of a definition's `requires` conditions is known to be false."""
        for requirement in definition.requirements:
            holds = checks.condition(*self._argument(requirement, scope))
            holds.raise_fault()
            if holds.constant == 0:
                used = dict.fromkeys(name.text for name in syntax.names_in(requirement))
                facts = [
                    f"{key} is {_text(scope.parameters[key])}" for key in used if key in scope.parameters
                ]
                if self._layer is not None:
                    facts.append(f"this is layer {self._layer}")
                raise call.error(f"'{definition.name}' requires {requirement.span.brief}", ", ".join(facts))

    def _primitive(self, node: syntax.FunctionCall, scope: Scope) -> Value:
        """Evaluates a call of one of `PRIMITIVES`."""
        name = node.function.text
        span = scope.error_span(node)
        build, required, optional = PRIMITIVES[name]
        if name == "ahead" and scope.along:
            raise span.error("'ahead' cannot stand inside 'along'", "write 'ahead(along(...))'")
        if name == "ahead" and not self._names.causal:
            raise span.error("'ahead' is for causal files", "a bidirectional pattern looks ahead without it")
        if required is None:
            if node.keywords or len(node.arguments) < 2:
                raise span.error(f"'{name}' takes two or more integers", f"write '{name}(a, b)'")
            return build(span, *(self._argument(operand, scope) for operand in node.arguments))
        matched = match_arguments(node, required, optional)
        arguments = {key: self._argument(argument, scope) for key, argument in matched.items()}
        if name == "links" and self.grid and arguments["table"].value.node in self.grid.axes:
            raise arguments["table"].span.error("expected a table of links, but got an axis of the grid")
        return build(span, **arguments)

    def _lookup(self, node: syntax.Subscript, scope: Scope) -> Value:
        """Evaluates a read of an input or of a grid's axis, such as `x[i]`."""
        word = node.input.text
        if word in builtins() and not (word in scope.parameters or self._is_own(word, scope)):
            fix = f"write '{word}({node.indices[0].span.to(node.indices[-1].span).brief})'"
            raise node.span.error("a pattern's arguments go in parentheses", fix)
        name = checks.exactly(INPUT, *self._argument(node.input, scope)).node
        indices = [checks.integer(*self._argument(index, scope)) for index in node.indices]
        value = primitives.read_input(name, indices, scope.error_span(node))
        if self.grid and name in self.grid.axes and not isinstance(value.node, ir.Lookup):
            raise node.span.error("an axis is read at i or j only", f"write '{name}[i]' or '{name}[j]'")
        return value

    def _unary(self, node: syntax.Unary, scope: Scope) -> Value:
        value, span = self._argument(node.operand, scope)
        if node.operator in ("~", "not"):
            return values.negate(values.as_condition(checks.operand(node.operator, value, span)))
        value = checks.integer(value, span)
        if node.operator == "+":
            return value
        return values.arithmetic("-", values.integer(0), value, scope.error_span(node))

    def _arithmetic(self, node: syntax.Arithmetic, scope: Scope) -> Value:
        first = node.operands[0]
        left = self._value(first, scope)
        for operator, operand in zip(node.operators, node.operands[1:], strict=True):
            right = self._value(operand, scope)
            checks.check_arithmetic(operator, left, right, scope.site or operator.span)
            left = checks.integer(left, scope.error_span(first))
            right = checks.integer(right, scope.error_span(operand))
            span = operator.span if operator == "/" else first.span.to(operand.span)
            left = values.arithmetic(str(operator), left, right, scope.site or span)
        return left

    def _comparison(self, node: syntax.ComparisonChain, scope: Scope) -> Value:
        left, span = self._argument(node.operands[0], scope)
        tests = []
        for operator, operand in zip(node.operators, node.operands[1:], strict=True):
            left = checks.integer(left, span)
            right, span = self._argument(operand, scope)
            if operator in ("in", "not in"):
                # `(3)` is an integer, but means what `(3,)` does.
                elements = right.parts if right.kind is LIST else (checks.integer(right, span),)
                is_in = values.connect(ir.Or, [values.compare("==", left, element) for element in elements])
                tests.append(is_in if operator == "in" else values.negate(is_in))
            else:
                tests.append(values.compare(operator, left, checks.integer(right, span)))
            if tests[-1].constant == 0:  # as in Python, the rest is not evaluated
                break
            left = right
        return values.connect(ir.And, tests) if len(tests) > 1 else tests[0]

    def _connective(self, node: syntax.Connective, scope: Scope) -> Value:
        """Evaluates `&` or `|` of patterns, or `and` or `or` of conditions. A mixer may be a term of `|`."""
        connective: type[ir.And | ir.Or] = ir.And if node.operator in ("&", "and") else ir.Or
        operands = []
        mixers = []
        size = 0
        for operand in node.operands:
            value = self._value(operand, scope)
            if value.kind is MIXER and node.operator == "|":
                mixers.append(value)
                if not value.parts:
                    continue
                value = value.parts[0]
            value = checks.operand(node.operator, value, scope.error_span(operand))
            operands.append(value)
            size += value.size - 1
            if size > limits.PATTERN_SIZE:
                raise scope.error_span(node).error(limits.TOO_LARGE)
            # A constant settles the rest, unless the rest may hold an `ahead`.
            settles = value.constant is not None and bool(value.constant) == (connective is ir.Or)
            if settles and node.operator != "|":
                break
        if mixers:
            return primitives.beside_mixer(operands, mixers, scope.error_span(node))
        if node.operator in ("&", "|"):
            return values.as_pattern(values.connect(connective, operands))
        return values.short_circuit(connective, operands)

    def _conditional(self, node: syntax.Conditional, scope: Scope) -> Value:
        test = checks.condition(*self._argument(node.test, scope))
        if test.constant is not None:
            return values.chosen(self._value(node.then if test.constant else node.otherwise, scope))
        then = self._argument(node.then, scope)
        otherwise = self._argument(node.otherwise, scope)
        if PATTERN in (then.value.kind, otherwise.value.kind):
            return values.choose(test, checks.inner_pattern(*then), checks.inner_pattern(*otherwise))
        number = values.select(test, checks.integer(*then), checks.integer(*otherwise))
        if then.value.kind is otherwise.value.kind is CONDITION:
            return values.choose(test, then.value, otherwise.value).as_kind(CONDITION, number)
        return number

    def _list(self, node: syntax.IntegerList, scope: Scope) -> Value:
        elements = []
        for element in node.elements:
            value = self._value(element, scope)
            if value.kind in (PATTERN, MAMBA, MIXER):
                fix = "separate them with ';' or a line end, inside parentheses"
                raise node.span.error("commas and square brackets do not make a list of layers", fix)
            elements.append(checks.integer(value, scope.error_span(element)))
            elements[-1].raise_fault()
        return replace(values.above(LIST, None, *elements), parts=tuple(elements))

    def _group(self, node: syntax.LayerList, scope: Scope) -> Value:
        """Refuses a list of layers within an expression. As a statement, `layers.py` unrolls it."""
        fix = "a list, a repeat or 'with' cannot be named or combined: use it as a statement"
        raise node.span.error("expected one value, but got layers", fix)


_RULES: dict[type, Callable[[Evaluator, Any, Scope], Value]] = {
    syntax.Number: Evaluator._number,
    syntax.Name: Evaluator._name,
    syntax.FunctionCall: Evaluator._call,
    syntax.Subscript: Evaluator._lookup,
    syntax.Unary: Evaluator._unary,
    syntax.Arithmetic: Evaluator._arithmetic,
    syntax.ComparisonChain: Evaluator._comparison,
    syntax.Connective: Evaluator._connective,
    syntax.Conditional: Evaluator._conditional,
    syntax.IntegerList: Evaluator._list,
    syntax.LayerList: Evaluator._group,
}


def _primitive_parameters(name: str) -> tuple[str, ...]:
    """Returns the names of a primitive's required parameters."""
    return ("axis", "pattern") if name == "along" else PRIMITIVES[name].required or ("a", "b")


def _within_limits(value: Value, span: Span) -> Value:
    """Returns the value, after checking the size and the depth of its tree."""
    if value.size > limits.PATTERN_SIZE:
        raise span.error(limits.TOO_LARGE)
    if value.depth > limits.PATTERN_DEPTH:
        raise span.error(limits.TOO_DEEP)
    return value


def _text(argument: Value) -> str:
    """Returns an argument as it prints within a call."""
    if argument.kind is PATTERN:
        return printer.pattern_text(argument.node)
    if argument.kind in (INTEGER, CONDITION):
        return printer.expression_text(argument.node)
    return str(argument.node or argument.kind.value)
