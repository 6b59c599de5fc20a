"""The pass whose keys come with the call. Its shape is planned; its links never are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from attnspec.compiler import ir
from attnspec.compiler.batch import Ints
from attnspec.compiler.plan.intervals import Indices

if TYPE_CHECKING:
    from attnspec.compiler.plan import Pass


class Draws(NamedTuple):
    """The arguments of `random_links.draw`, for each query. The row is `position // query_block`."""

    layer: int
    seed: Ints
    blocks: Ints
    links: Ints  # at most `blocks`


@dataclass(frozen=True, eq=False)
class LinkedPass:
    """Each query has a row of links, from a table or drawn. Link `x` stands for the keys of its document
    with `position // block == x`. The query sees such a key, once, unless:

    - it is in none of the query's intervals, which are as in a `Pass`, but may all be empty;
    - or a pass of `outside` has the pair;
    - or a pass of `earlier` has it, leaving aside that one's own `earlier`.

    Queries and keys are all those of the batch, in its order.
    """

    heads: tuple[int, ...]  # ascending; the passes of `outside` and `earlier` cover them all
    source: ir.Links | Draws
    block: int
    query_block: int
    lo: Indices  # (intervals, queries), C order
    hi: Indices
    outside: tuple[Pass, ...]
    earlier: tuple[LinkedPass, ...]

    @property
    def nbytes(self) -> int:
        return self.lo.nbytes + self.hi.nbytes
