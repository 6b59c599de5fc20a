"""What `verify` found, what it covered, and what it could not."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from textwrap import indent
from typing import Any

from attnspec.compiler.layout import Layer
from attnspec.testing.case import Case
from attnspec.testing.checks import CHECKS
from attnspec.testing.checks.difference import Difference


@dataclass(frozen=True)
class Failure:
    """The smallest failing case that was found, and Python that repeats it."""

    backend: str
    layer: Layer
    case: Case
    difference: Difference
    snippet: str

    def __str__(self) -> str:
        heading = f"{self.backend} fails on layer {self.layer.number}, {self.layer}, with {self.case}:"
        return f"{heading}\n{self.difference}\n\nTo repeat it:\n\n{indent(self.snippet, '    ')}"


@dataclass(frozen=True)
class Outcome:
    """Of one case on one backend."""

    backend: str
    layer: int
    case: Case
    checks: frozenset[str] = frozenset()  # those that it passed
    failure: Failure | None = None
    refusal: str | None = None  # why the pattern cannot be run on the case
    may_be_our_inputs: bool = False  # that made it refuse
    is_telling: bool = True  # False: the score let any output pass


@dataclass(frozen=True)
class Coverage:
    """The cases that a backend passed on a layer."""

    layer: int
    backend: str
    cases: int
    lengths: tuple[int, ...]
    dtypes: tuple[str, ...]
    checks: tuple[str, ...]

    @staticmethod
    def of(outcomes: Iterable[Outcome]) -> tuple[Coverage, ...]:
        groups: dict[tuple[int, str], list[Outcome]] = {}
        for outcome in outcomes:
            if outcome.checks:
                groups.setdefault((outcome.layer, outcome.backend), []).append(outcome)
        return tuple(
            Coverage(
                layer,
                backend,
                len(passed),
                tuple(sorted({each.case.longest for each in passed})),
                tuple(sorted({each.case.dtype for each in passed})),
                tuple(check for check in CHECKS if any(check in each.checks for each in passed))
                + ("dropout",) * any(each.case.dropout_p > 0 for each in passed),
            )
            for (layer, backend), passed in sorted(groups.items())
        )

    def __str__(self) -> str:
        cases = f"{self.cases} cases of up to {self.lengths[-1]:,} tokens in {', '.join(self.dtypes)}"
        return f"layer {self.layer} on {self.backend}: {cases}; checked {', '.join(self.checks)}"


@dataclass(frozen=True)
class Report:
    seed: int
    covered: tuple[Coverage, ...]
    not_covered: tuple[str, ...]
    failures: tuple[Failure, ...]

    @property
    def ok(self) -> bool:
        return not self.failures

    def __bool__(self) -> bool:
        return self.ok

    @property
    def verdict(self) -> str:
        if self.ok:
            return f"ok: {sum(each.cases for each in self.covered)} cases passed (seed {self.seed})"
        return f"FAILED on {', '.join(sorted({each.backend for each in self.failures}))} (seed {self.seed})"

    def __str__(self) -> str:
        lines = [*map(str, self.covered), *(f"not covered: {gap}" for gap in self.not_covered)]
        return "\n".join([*lines, *(f"\n{failure}\n" for failure in self.failures), self.verdict])

    def as_dict(self) -> dict[str, Any]:
        """For JSON."""
        failures = [
            {"backend": each.backend, "layer": each.layer.number, "case": asdict(each.case)}
            | vars(each.difference)
            | {"snippet": each.snippet}
            for each in self.failures
        ]
        covered = [asdict(each) for each in self.covered]
        gaps = list(self.not_covered)
        return {
            "ok": self.ok,
            "seed": self.seed,
            "covered": covered,
            "not_covered": gaps,
            "failures": failures,
        }
