"""The instructions of a score's backward pass, by reverse-mode differentiation."""

from __future__ import annotations

from collections.abc import Container

from attnspec.compiler.score.program import Builder, Varies

# These keep finite operands finite, short of overflow.
_TAME = frozenset("qk cap real add sub mul min max abs floor tanh sigmoid tanh_slope select".split())  # noqa: SIM905


def differentiate(code: Builder, score: int, learned: Container[float]) -> int:
    """Returns the gradient of `qk`, and accumulates those of the tables with these numbers."""
    forward = range(len(code.instructions))
    active: set[int] = set()
    for value in forward:
        op, kind, _, operands, number = code[value]
        is_source = op == "qk" or (op == "load" and number in learned)
        if is_source or (kind == "real" and op != "floor" and not active.isdisjoint(operands)):
            active.add(value)

    rules = _Rules(code)
    gradients = {score: code.emit("gradient", kind="real", varies=Varies.PAIR)}
    grad_qk = None
    for value in reversed(forward):
        if value not in active or value not in gradients:
            continue
        op, _, varies, operands, number = code[value]
        if op == "qk":
            grad_qk = gradients[value]
        elif op == "load":
            code.emit("accumulate", gradients[value], *operands, kind="real", varies=varies, number=number)
        for place, operand in enumerate(operands):
            if operand in active:
                share = rules.share(value, place, gradients[value])
                gradients[operand] = (
                    code.emit("add", gradients[operand], share) if operand in gradients else share
                )
    return code.constant(0) if grad_qk is None else grad_qk


class _Rules:
    def __init__(self, code: Builder) -> None:
        self.code = code
        self._tame: dict[int, bool] = {}

    def share(self, value: int, place: int, gradient: int) -> int:
        """What the gradient of `value` gives its operand at that place."""
        emit, constant, (op, _, _, operands, _) = self.code.emit, self.code.constant, self.code[value]
        a, b = operands[0], operands[-1]
        match op, place:
            case ("add", _) | ("sub", 0):
                return gradient
            case "sub", 1:
                return emit("sub", constant(0), gradient)
            case "mul", 0 if self.code[b].op == "cap":  # it cancels the division that `qk` has had
                return gradient
            case "mul", _:
                return self._times(gradient, operands[1 - place])
            case "div", _:
                share = self._times(gradient, emit("div", constant(1), b))
                return share if place == 0 else emit("sub", constant(0), self._times(share, value))
            case "pow", 0:
                slope = emit("chain", b, emit("pow", a, emit("sub", b, constant(1))))
                return self._times(gradient, slope)
            case "pow", 1:
                return self._times(gradient, emit("chain", value, emit("log", a)))
            case "min" | "max", _:  # a tie goes to the first, as a clamp's bound leaves its gradient to x
                is_first = emit("le", *((a, b) if op == "min" else (b, a)), kind="bool")
                return self._where(is_first, gradient, place == 0)
            case "select", _:
                return self._where(a, gradient, place == 1)
            case "abs", _:
                above, below = (
                    emit("lt", *ends, kind="bool") for ends in ((constant(0), a), (a, constant(0)))
                )
                return emit("sub", self._where(above, gradient, True), self._where(below, gradient, True))
            case "exp", _:
                return self._times(gradient, value)
            case "log", _:
                return self._times(gradient, emit("div", constant(1), a))
            case "sqrt", _:
                return self._times(gradient, emit("div", constant(0.5), value))
            case "tanh", _:
                return self._times(gradient, emit("tanh_slope", value))
            case "sigmoid", _:
                return self._times(gradient, emit("mul", value, emit("sub", constant(1), value)))
        raise TypeError(f"cannot differentiate {op}")

    def _where(self, test: int, gradient: int, wanted: bool) -> int:
        zero = self.code.constant(0)
        return self.code.emit("select", test, *((gradient, zero) if wanted else (zero, gradient)))

    def _times(self, gradient: int, slope: int) -> int:
        """A pair that is hidden, or a branch not taken, has a gradient of 0 and may have any slope."""
        return self.code.emit("mul" if self._is_tame(slope) else "chain", gradient, slope)

    def _is_tame(self, value: int) -> bool:
        if value not in self._tame:
            op, kind, _, operands, number = self.code[value]
            is_finite_constant = op == "constant" and abs(number) < 1e30
            self._tame[value] = (
                kind != "real" or is_finite_constant or (op in _TAME and all(map(self._is_tame, operands)))
            )
        return self._tame[value]
