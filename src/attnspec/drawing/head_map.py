"""Layers by heads: how many keys one query sees on each."""

from __future__ import annotations

import math
from collections.abc import Hashable
from itertools import groupby
from typing import Any, NamedTuple

from attnspec.analysis.counting import without_links
from attnspec.analysis.density import raster
from attnspec.analysis.sequence import TokenSequence, distinct_heads, same_pattern
from attnspec.analysis.wording import counted, runs_text
from attnspec.compiler import ir
from attnspec.compiler.inputs import Use
from attnspec.compiler.layout import Layout
from attnspec.compiler.simplify.forms import head_forms

MAX_CELLS = 2**14
_LABELLED_LAYERS = 36  # past this the numbers do not fit


class Seen(NamedTuple):
    keys: int
    has_links: bool  # more keys, which are drawn or which only a call settles


KeysByHead = list[list[Seen]]  # for each layer: nothing without attention, or one if its heads are alike


def keys_by_head(layout: Layout, sequence: TokenSequence, query: int) -> KeysByHead:
    """Empty if no layer's heads differ, or there are more than MAX_CELLS."""
    groups = [group for group in same_pattern(layout) if group[0].attends]
    heads = [distinct_heads(first, sequence.heads, sequence.inputs) for first, *_ in groups]
    if not 1 < max(heads, default=1) <= MAX_CELLS // len(layout):
        return []

    def is_uncounted(node: ir.Node) -> bool:
        return isinstance(node, ir.Random | ir.Top) or (
            isinstance(node, ir.Links) and node.table in sequence.widths
        )

    found: KeysByHead = [[] for _ in layout]
    known: dict[Hashable, Seen] = {}
    for group, count in zip(groups, heads, strict=True):
        links: list[Any] = [*filter(is_uncounted, ir.walk(group[0].predicate))]
        fixed, own = without_links(group[0], links), []
        for head, form in enumerate(head_forms(group[0], count)):
            key = form, head if fixed.inputs_for(Use.LINKS) else None
            if key not in known:
                share = raster(fixed, sequence, 1, head, range(query, query + 1)).share
                known[key] = Seen(
                    round(share * sequence.n), share < 1 and any(map(is_uncounted, ir.walk(form)))
                )
            own.append(known[key])
        for each in group:
            found[each.number] = own
    return found if any(len(set(own)) > 1 for own in found) else []


def table(keys: KeysByHead, n: int) -> str:
    """Neighbouring heads that are alike in every layer share a row."""
    heads = max(map(len, keys))
    columns = [own * heads if len(own) == 1 else own + [Seen(-1, False)] * (heads - len(own)) for own in keys]
    fewest = min(max(count, 1) for own in keys for count, _ in own)
    is_labelled = len(keys) <= _LABELLED_LAYERS
    step = 1 if is_labelled else -(-len(keys) // 16)

    def cell(layer: int, name: str, seen: Seen) -> str:
        count, has_links = seen
        if count < 0:
            return "<td></td>"
        depth = 0.08 + 0.92 * math.log(max(count, 1) / fewest) / (math.log(n / fewest) or 1)
        label = (
            "all" if count == n else str(count) if count < 1000 else f"{count / 1024:.{int(count < 10240)}f}k"
        )
        ink = "#fff" if depth > 0.55 else "inherit"
        return (
            f'<td style="background:rgba(28,36,48,{depth:.2f});color:{ink}" '
            f'title="layer {layer}, {name}: {counted(count, "key")}{" and its links" * has_links}">'
            f"{(label + '+' * has_links) * is_labelled}</td>"
        )

    numbers = (f'<th colspan="{min(step, len(keys) - at)}">{at}</th>' for at in range(0, len(keys), step))
    rows = ["<th>layer</th>" + "".join(numbers)]
    for counts, same in groupby(range(heads), lambda head: [own[head] for own in columns]):
        run = list(same)
        name = f"head{'s' * (len(run) > 1)} {runs_text(run)}"
        rows.append(f"<th>{name}</th>" + "".join(cell(at, name, count) for at, count in enumerate(counts)))
    return (
        f'<div class="table"><table class="heads">{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'
    )
