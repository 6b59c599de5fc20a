"""Expressions to IR: names expand, and whatever is known before a call is folded."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from attnspec.compiler import ir
from attnspec.compiler.ir import printer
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
        # These three are keyed by a name or a call, and by `Scope.along`.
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
        """The value of a statement's expression; `layer` is given where the expression uses it."""
        self._start(node.span, layer)
        value = self._value(node, Scope(counted=layer is not None))
        value.raise_fault()
        if self.grid and value.kind is MIXER:
            parts = (_within_limits(grids.expand_axes(part, self.grid), node.span) for part in value.parts)
            return replace(value, parts=tuple(parts))
        if self.grid and value.kind is PATTERN:
            return _within_limits(grids.expand_axes(value, self.grid), node.span)
        return value

    def constant(self, node: Syntax, what: str, layer: int | None = None, least: int | None = None) -> int:
        value = checks.integer(self.evaluate(node, layer), node.span)
        value.require_integers()
        if value.constant is None:
            raise node.span.error(f"{what} must be a constant", "it cannot use i, j, h, n or an input")
        if least is not None and value.constant < least:
            raise node.span.error(f"{what} must be at least {least}, but is {value.constant}")
        return value.constant

    def score(self, node: Syntax, layer: int | None) -> Value:
        value = checks.integer(self.evaluate(node, layer), node.span)
        if value.size > limits.SCORE_SIZE:
            raise node.span.error(limits.SCORE_TOO_LARGE)
        return _within_limits(grids.expand_axes(value, self.grid) if self.grid else value, node.span)

    def charge(self, steps: int) -> None:
        """Count work that the length of the text does not bound."""
        self._pattern_steps += steps
        self._file_steps += steps
        if self._pattern_steps > limits.STEPS_PER_PATTERN:
            raise self._statement.error(limits.TOO_MANY_PATTERN_STEPS)
        if self._file_steps > limits.STEPS_PER_FILE:
            raise self._statement.error(limits.TOO_MANY_FILE_STEPS)

    def _start(self, statement: Span, layer: int | None) -> None:
        self._statement = statement
        self._pattern_steps = 0
        self._layer = layer
        self._lets_in_layer = {}

    def _value(self, node: Syntax, scope: Scope) -> Value:
        if scope.counted:
            self.charge(1)
        self._depth += 1
        if self._depth > limits.EVALUATION_DEPTH:
            raise self._statement.error(limits.TOO_DEEP)
        value = _RULES[type(node)](self, node, scope)
        self._depth -= 1
        is_small = value.size <= limits.PATTERN_DEPTH  # then it is within both limits
        return value if is_small else _within_limits(value, scope.error_span(node))

    def _number(self, node: syntax.Number, scope: Scope) -> Value:
        if isinstance(node.value, float):
            return primitives.decimal(node.value, node.span)
        if not values.fits(node.value):
            raise node.span.error("integer overflow: this number does not fit in 64 bits")
        return values.integer(node.value)

    def _name(self, node: syntax.Name, scope: Scope) -> Value:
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
                raise node.span.error(
                    "'layer' has no value here", "only a layer's pattern and options can use it"
                )
            return values.integer(self._layer)
        is_own, definition = self._is_own(name, scope), self._definition(name, scope)
        if is_own and definition is None:
            return Value(INPUT, name)
        if not is_own and (word := primitives.word(name, node.span)):
            return word
        if not is_own and name == "mixer":
            return primitives.mixer()
        if definition is None or definition.parameters is not None:
            signature = ", ".join(definition.required if definition else _primitive_parameters(name))
            raise node.span.error(f"'{name}' has to be called", f"write '{name}({signature})'")
        if not is_own:
            return self._builtin(
                definition, name, Scope({}, scope.error_span(node), scope.counted, scope.along)
            )
        if value := self._lets.get((name, scope.along)) or self._lets_in_layer.get((name, scope.along)):
            self.charge(value.size // _NODES_PER_STEP)
            return value
        return self._let(definition, Scope(counted=name in self._names.per_layer, along=scope.along))

    def _let(self, definition: Definition, scope: Scope) -> Value:
        lets = self._lets_in_layer if definition.name in self._names.per_layer else self._lets
        self._check_requirements(definition, scope, definition.span)
        value = lets[definition.name, scope.along] = self._value(definition.body, scope)
        return value

    def _is_own(self, name: str, scope: Scope) -> bool:
        return scope.site is None and name in self._names.own

    def _definition(self, name: str, scope: Scope) -> Definition | None:
        return (self._names.definitions if self._is_own(name, scope) else builtins()).get(name)

    def _call(self, node: syntax.FunctionCall, scope: Scope) -> Value:
        name = node.function.text
        is_own, definition = self._is_own(name, scope), self._definition(name, scope)
        if not (is_own or name in scope.parameters):
            if name in PRIMITIVES:
                return self._primitive(node, scope)
            if name == "along":
                return self._along(node, scope)
            if name == "mixer":
                given = match_arguments(node, (), primitives.PARAMETERS).items()
                return primitives.mixer(**{key: (self._value(each, scope), each.span) for key, each in given})
        if definition is None or definition.parameters is None or name in scope.parameters:
            raise not_callable(node, hides=is_own or name in scope.parameters)
        bound, arguments = {}, {}
        for key, argument in match_arguments(node, definition.required, definition.defaults).items():
            bound[key], arguments[key] = self._value(argument, scope), (argument, scope)

        span = scope.error_span(node)
        if not is_own:
            return self._builtin_call(definition, bound, Scope(bound, span, scope.counted, scope.along))
        inner = Scope(bound, None, True, scope.along, {} if scope.along else arguments)
        for key, default in definition.defaults.items():
            if key not in bound:
                bound[key], arguments[key] = self._value(default, inner), (default, inner)
        self._check_requirements(definition, inner, span)
        return self._value(definition.body, inner)

    def _along(self, node: syntax.FunctionCall, scope: Scope) -> Value:
        if scope.along:
            raise node.span.error("'along' cannot stand inside another", "join them with '&'")
        arguments = match_arguments(node, _primitive_parameters("along"), ())
        if isinstance(arguments["axis"], syntax.IntegerList):
            raise arguments["axis"].span.error("'along' takes one axis", "write 'along(y, p) & along(x, p)'")
        axis = checks.exactly(INPUT, self._value(arguments["axis"], scope), arguments["axis"].span)
        pattern = self._value(arguments["pattern"], scope._replace(along=True))
        pattern = checks.inner_pattern(pattern, arguments["pattern"].span)
        pattern.raise_fault()
        self.charge(pattern.size if scope.counted else 0)
        return grids.along(axis.node, pattern.node, self.grid, node.span)

    def _builtin_call(self, definition: Definition, bound: dict[str, Value], scope: Scope) -> Value:
        """Its name is in one form however the call was written: by position, and without defaults."""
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
        """Its body. A pattern is put under the name `call`, by which it prints."""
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
        for requirement in definition.requirements:
            holds = checks.condition(self._value(requirement, scope), scope.error_span(requirement))
            holds.raise_fault()
            if holds.constant == 0:
                used = dict.fromkeys(name.text for name in syntax.names_in(requirement))
                found = [
                    f"{key} is {_text(scope.parameters[key])}" for key in used if key in scope.parameters
                ]
                if self._layer is not None:
                    found.append(f"this is layer {self._layer}")
                raise call.error(f"'{definition.name}' requires {requirement.span.brief}", ", ".join(found))

    def _primitive(self, node: syntax.FunctionCall, scope: Scope) -> Value:
        name, span = node.function.text, scope.error_span(node)
        build, required, optional = PRIMITIVES[name]
        if name == "ahead" and scope.along:
            raise span.error("'ahead' cannot stand inside 'along'", "write 'ahead(along(...))'")
        if name == "ahead" and not self._names.causal:
            raise span.error("'ahead' is for causal files", "a bidirectional pattern looks ahead without it")
        if required is None:
            if node.keywords or len(node.arguments) < 2:
                raise span.error(f"'{name}' takes two or more integers", f"write '{name}(a, b)'")
            operands = []
            for operand in node.arguments:
                operands.append(Argument(self._value(operand, scope), scope.error_span(operand)))
            return build(span, *operands)
        arguments = {}
        for key, argument in match_arguments(node, required, optional).items():
            arguments[key] = Argument(self._value(argument, scope), scope.error_span(argument))
        if name == "links" and self.grid and arguments["table"].value.node in self.grid.axes:
            raise arguments["table"].span.error("expected a table of links, but got an axis of the grid")
        return build(span, **arguments)

    def _lookup(self, node: syntax.Lookup, scope: Scope) -> Value:
        word = node.input.text
        if word in builtins() and not (word in scope.parameters or self._is_own(word, scope)):
            fix = f"write '{word}({node.indices[0].span.to(node.indices[-1].span).brief})'"
            raise node.span.error("a pattern's arguments go in parentheses", fix)
        name = checks.exactly(INPUT, self._value(node.input, scope), scope.error_span(node.input)).node
        indices = [checks.integer(self._value(each, scope), scope.error_span(each)) for each in node.indices]
        value = primitives.read(name, indices, scope.error_span(node))
        if self.grid and name in self.grid.axes and not isinstance(value.node, ir.Lookup):
            raise node.span.error("an axis is read at i or j only", f"write '{name}[i]' or '{name}[j]'")
        return value

    def _unary(self, node: syntax.Unary, scope: Scope) -> Value:
        value, span = self._value(node.operand, scope), scope.error_span(node.operand)
        if node.operator in ("~", "not"):
            return values.negate(values.as_condition(checks.operand(node.operator, value, span)))
        value = checks.integer(value, span)
        return (
            value
            if node.operator == "+"
            else values.arithmetic("-", values.integer(0), value, scope.error_span(node))
        )

    def _arithmetic(self, node: syntax.Arithmetic, scope: Scope) -> Value:
        before = first = node.operands[0]
        left = self._value(first, scope)
        for operator, operand in zip(node.operators, node.operands[1:], strict=True):
            right = self._value(operand, scope)
            if not (left.kind is right.kind is INTEGER):
                checks.check_arithmetic(operator, left, right, scope.site or before.span.find_after(operator))
                left, right = (
                    checks.integer(left, scope.error_span(first)),
                    checks.integer(right, scope.error_span(operand)),
                )
            span = before.span.find_after(operator) if operator == "/" else first.span.to(operand.span)
            left = values.arithmetic(operator, left, right, scope.site or span)
            before = operand
        return left

    def _comparison(self, node: syntax.Comparison, scope: Scope) -> Value:
        left, span = self._value(node.operands[0], scope), scope.error_span(node.operands[0])
        links = []
        for operator, operand in zip(node.operators, node.operands[1:], strict=True):
            left = checks.integer(left, span)
            right, span = self._value(operand, scope), scope.error_span(operand)
            if operator in ("in", "not in"):
                # `(3)` is an integer, but means what `(3,)` does.
                elements = right.parts if right.kind is LIST else (checks.integer(right, span),)
                found = values.connect(ir.Or, [values.compare("==", left, element) for element in elements])
                links.append(found if operator == "in" else values.negate(found))
            else:
                links.append(values.compare(operator, left, checks.integer(right, span)))
            if links[-1].constant == 0:
                break
            left = right
        return values.connect(ir.And, links) if len(links) > 1 else links[0]

    def _connective(self, node: syntax.Connective, scope: Scope) -> Value:
        connective: Any = ir.And if node.operator in ("&", "and") else ir.Or
        operands, beside = [], []
        size = 0
        for operand in node.operands:
            value = self._value(operand, scope)
            if value.kind is MIXER and node.operator == "|":
                beside.append(value)
                if not value.parts:
                    continue
                value = value.parts[0]
            value = checks.operand(node.operator, value, scope.error_span(operand))
            operands.append(value)
            if (size := size + value.size - 1) > limits.PATTERN_SIZE:
                raise scope.error_span(node).error(limits.TOO_LARGE)
            # A constant settles the rest, unless the rest may hold an `ahead`.
            settles = value.constant is not None and bool(value.constant) == (connective is ir.Or)
            if settles and node.operator != "|":
                break
        if beside:
            return primitives.beside(operands, beside, scope.error_span(node))
        if node.operator in ("&", "|"):
            return values.as_pattern(values.connect(connective, operands))
        return values.short_circuit(connective, operands)

    def _conditional(self, node: syntax.Conditional, scope: Scope) -> Value:
        test = checks.condition(self._value(node.test, scope), scope.error_span(node.test))
        if test.constant is not None:
            return values.chosen(self._value(node.then if test.constant else node.otherwise, scope))
        then = self._value(node.then, scope), scope.error_span(node.then)
        otherwise = self._value(node.otherwise, scope), scope.error_span(node.otherwise)
        if PATTERN in (then[0].kind, otherwise[0].kind):
            return values.choose(test, checks.inner_pattern(*then), checks.inner_pattern(*otherwise))
        number = values.select(test, checks.integer(*then), checks.integer(*otherwise))
        if then[0].kind is otherwise[0].kind is CONDITION:
            return values.choose(test, then[0], otherwise[0]).as_kind(CONDITION, number)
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

    def _group(self, node: syntax.Group, scope: Scope) -> Value:
        fix = "a list, a repeat or 'with' cannot be named or combined: use it as a statement"
        raise node.span.error("expected one value, but got layers", fix)


_RULES: dict[type, Callable[[Evaluator, Any, Scope], Value]] = {
    syntax.Number: Evaluator._number,
    syntax.Name: Evaluator._name,
    syntax.FunctionCall: Evaluator._call,
    syntax.Lookup: Evaluator._lookup,
    syntax.Unary: Evaluator._unary,
    syntax.Arithmetic: Evaluator._arithmetic,
    syntax.Comparison: Evaluator._comparison,
    syntax.Connective: Evaluator._connective,
    syntax.Conditional: Evaluator._conditional,
    syntax.IntegerList: Evaluator._list,
    syntax.Group: Evaluator._group,
}


def _primitive_parameters(name: str) -> tuple[str, ...]:
    return ("axis", "pattern") if name == "along" else PRIMITIVES[name].required or ("a", "b")


def _within_limits(value: Value, span: Span) -> Value:
    if value.size > limits.PATTERN_SIZE:
        raise span.error(limits.TOO_LARGE)
    if value.depth > limits.PATTERN_DEPTH:
        raise span.error(limits.TOO_DEEP)
    return value


def _text(argument: Value) -> str:
    if argument.kind is PATTERN:
        return printer.pattern_text(argument.node)
    if argument.kind in (INTEGER, CONDITION):
        return printer.expression_text(argument.node)
    return str(argument.node or argument.kind.value)
