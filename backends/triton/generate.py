"""Writes a score's program as the source of Triton functions, which the kernels call on each tile.

A score is the formula for a pair's logit, such as `qk + table[h, i - j]`, with any softcap and ALiBi.
`compiler/program.py` has lowered it to a list of instructions, in which a **value** is the index of the
one that computes it. Here each instruction becomes one line:

    x0 = dots * weighting.factor
    x1 = tl.full((1, 1), 2.0, tl.float32)
    x2 = x0 + x1

The lines may call the helpers in `kernels/operations.py` and `kernels/sums.py`. A function is stored in the
module `generated`, and kernels get its name as a compile-time option. Its source holds numbers, and nothing
that a user has named.
"""

from __future__ import annotations

import hashlib
import linecache
import math
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import Any

import numpy as np
import triton
import triton.language as tl

from attnspec.backends.triton.kernels import operations, sums
from attnspec.backends.triton.kernels.scores import generated
from attnspec.compiler.program import Instruction, Program, Varies

# The jit functions that generated code may call.
_HELPERS = {
    name: function
    for module in (operations, sums)
    for name, function in vars(module).items()
    if isinstance(function, triton.KernelInterface)
}
_SIGNS = {"add": "+", "sub": "-", "distance": "-", "mul": "*", "div": "/"}
_SIGNS |= {"lt": "<", "le": "<=", "eq": "==", "and": "&", "or": "|"}
# The source for each op. `{0}` and so on are its operands, and `{type}` is its dtype.
_FORMS = {
    **{op: f"{{0}} {sign} {{1}}" for op, sign in _SIGNS.items()},
    **{op: f"tl.{op}({{0}})" for op in ("abs", "floor", "exp", "log", "sqrt", "sigmoid", "erf")},
    "qk": "dots * weighting.factor",
    "gradient": "gradient",
    "cap": "spread(weighting.cap, {type})",
    "row": "spread(program.batch, {type})",
    "head": "spread(visit.head, {type})",
    "first": "spread(decode_unspecialized(weighting.first), {type})",
    "real": "{0}.to({type})",
    "min": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "max": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "pow": "real_power({0}, {1})",
    "floordiv": "floor_divide({0}, {1})",
    "mod": "{0} - floor_divide({0}, {1}) * {1}",
    "tanh": "fast_tanh({0}) if V.fast_tanh else tanh({0})",
    "tanh_slope": "1.0 - {0} * {0}",
    "chain": "tl.where({0} == 0, 0.0, {0} * {1})",
    "not": "~{0}",
    "select": "tl.where({0}, {1}, {2})",
}
_ON_INTEGERS = {"min": "tl.minimum({0}, {1})", "max": "tl.maximum({0}, {1})", "pow": "whole_power({0}, {1})"}
# The fast forms may miss by a last digit, which a floor or a comparison would make a whole step.
_ROUNDED = {"div": "tl.div_rn({0}, {1})", "sqrt": "tl.sqrt_rn({0})"}
_STEPS = "floor", "lt", "le", "eq"  # what these are computed from takes the rounded forms
_CONTEXT = "weighting, sizes, program, visit, V: tl.constexpr"  # every function's last parameters


@lru_cache(maxsize=4096)
def score_function(program: Program) -> str:
    """Returns the name in `generated` of a function from a tile's products, `dots`, to its scores."""
    *lines, result = _returning(program, program.score)
    # Every kernel must round a score alike, so a last product may not be fused with what follows.
    if program.instructions[program.score].op in ("qk", "mul"):
        result += " + 0.0"
    return _define("dots", (*lines, result))


@lru_cache(maxsize=4096)
def gradient_function(program: Program) -> str:
    """Returns the name of a function from each score's gradient to its scaled product's.

    It repeats some of the score's lines, which Triton's compiler merges again.
    """
    assert program.grad_qk is not None
    return _define("dots, gradient", _returning(program, program.grad_qk))


@lru_cache(maxsize=4096)
def accumulating_function(program: Program, long_places: bool) -> str:
    """Returns the name of a function that adds a tile's terms to the gradients of the score's tables.

    Its `sums` has an item for each table. `long_places` says that one has 2**31 entries or more.
    """
    adding = [instruction for instruction in program.instructions if instruction.op == "accumulate"]
    names, lines = _compute(program, (value for instruction in adding for value in instruction.operands))
    dtype = "tl.int64" if long_places else "tl.int32"
    for _, _, varies, (terms, *indices), number in adding:
        table = f"weighting.tables[{int(number)}]"
        # The entry's index in the flattened table.
        place = f"tl.full((1, 1), 0, {dtype})"
        for axis, index in enumerate(indices):
            size = f"(decode_unspecialized({table}.lasts[{axis}]) + 1).to({dtype})"
            place = f"({place}) * {size} + clamped({table}, {axis}, {names[index]}).to({dtype})"
        by_distance = varies == Varies.DISTANCE
        lines.append(f"accumulate(sums[{int(number)}], {place}, {names[terms]}, counted, {by_distance})")
    return _define("dots, gradient, counted, sums", tuple(lines))


def _returning(program: Program, result: int) -> tuple[str, ...]:
    """Returns the lines of a function that computes one value, and returns it for every pair."""
    names, lines = _compute(program, [result])
    return *lines, f"return tl.broadcast_to({names[result]}, dots.shape)"


def _compute(program: Program, results: Iterable[int]) -> tuple[dict[int, str], list[str]]:
    """Returns the variable's name for each value that the results need, and the lines that assign them."""
    code = program.instructions
    names = {value: f"x{number}" for number, value in enumerate(_sources(program, results))}
    rounded = _sources(program, (value for value, instruction in enumerate(code) if instruction.op in _STEPS))
    return names, [
        f"{name} = {_expression(program, code[value], names, value in rounded)}"
        for value, name in names.items()
    ]


def _sources(program: Program, values: Iterable[int]) -> list[int]:
    """Returns the values and all that they are computed from, in the program's order."""
    needed = set(values)
    for value in reversed(range(len(program.instructions))):
        if value in needed:
            needed.update(program.instructions[value].operands)
    return sorted(needed)


def _expression(program: Program, instruction: Instruction, names: dict[int, str], rounded: bool) -> str:
    """Returns the source of one instruction. If it is `rounded`, a division or a root is exact."""
    op, kind, varies, operands, number = instruction
    bits = 64 if program.wide else 32
    dtype = {"real": "tl.float32", "int": f"tl.int{bits}", "bool": "tl.int1"}[kind]
    arguments = [names[operand] for operand in operands]
    operands_vary = [program.instructions[operand].varies for operand in operands]
    if operands_vary and max(operands_vary) < Varies.DISTANCE <= varies:
        # A query and a key first meet here, so the result must be laid out as the tile's products are.
        of_key = operands_vary.index(Varies.KEY)
        arguments[of_key] = f"like_pairs({arguments[of_key]}, dots)"
    match op:
        case "constant":
            half = 2 ** (bits - 1)  # an integer wraps into its dtype
            literal = _real(number) if kind == "real" else (int(number) + half) % (2 * half) - half
            return f"tl.full((1, 1), {literal}, {dtype})"
        case "query" | "key":
            vectors, length, held = {
                "query": (program.query_vectors, "sizes.queries", "not V.transpose"),
                "key": (program.key_vectors, "sizes.keys", "V.transpose"),
            }[op]
            start = f"(program.row.to(tl.int64) * {len(vectors)} + {int(number)}) * {length}"
            vector = f"vector(weighting.{op}_vectors + {start}, program, visit, {int(number)}, {held}, V)"
            return f"{vector}.to({dtype})"  # a cache's have 64 bits
        case "load":
            table = f"weighting.tables[{int(number)}]"
            # What varies least comes first, so that a pair has one addition.
            axes = sorted(range(len(arguments)), key=operands_vary.__getitem__)
            offsets = " + ".join(f"offset({table}, {axis}, {arguments[axis]})" for axis in axes)
            return f"read({table}.data.to(tl.int64) + {offsets}, {table}.data.dtype.element_ty).to({dtype})"
    forms = _FORMS
    if kind == "int":
        forms = _FORMS | _ON_INTEGERS
    elif rounded:
        forms = _FORMS | _ROUNDED
    return forms[op].format(*arguments, type=dtype)


def _real(number: float) -> str:
    """Returns the source of a number, rounded to float32."""
    with np.errstate(over="ignore"):
        single = float(np.float32(number))
    return repr(single) if math.isfinite(single) else f"float('{single}')"


@cache
def _define(parameters: str, lines: tuple[str, ...]) -> str:
    """Defines a jit function with that body in `generated`, and returns its name.

    Triton's caches know the function by its name alone. So the name is a hash of its source and its helpers'.
    """
    rest = "\n    ".join([f"({parameters}, {_CONTEXT}):", *lines]) + "\n"
    helpers = "".join(getattr(helper, "cache_key", "") for helper in _HELPERS.values())
    name = f"score_{hashlib.sha256((rest + helpers).encode()).hexdigest()[:32]}"
    source = f"def {name}{rest}"
    file = f"<attnspec {name}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file  # Triton reads it there
    scope: dict[str, Any] = {"__name__": generated.__name__, "tl": tl, **_HELPERS}
    exec(compile(source, file, "exec"), scope)
    setattr(generated, name, triton.jit(scope[name]))
    return name
