"""Layers by heads: how many keys one query sees on each."""

from __future__ import annotations

import math
from collections.abc import Hashable
from itertools import groupby

from attnspec.analysis.density import raster
from attnspec.analysis.heads import distinct_heads
from attnspec.analysis.layer_groups import same_pattern
from attnspec.analysis.link_bounds import unknown_links, without_links
from attnspec.analysis.sequence import TokenSequence
from attnspec.analysis.wording import counted, runs_text
from attnspec.compiler.layout import Layout
from attnspec.compiler.simplify.forms import head_forms

MAX_CELLS = 2**14
_LABELLED_LAYERS = 36  # past this the numbers do not fit

KeysByHead = list[list[int]]  # for each layer: nothing without attention, or one count if its heads are alike


def keys_by_head(layout: Layout, sequence: TokenSequence, query: int) -> KeysByHead:
    """Empty if no layer's heads differ, or there are more than MAX_CELLS. Unknown links are left out."""
    groups = [group for group in same_pattern(layout) if group[0].attends]
    layers = [without_links(first, unknown_links(first, sequence.widths)) for first, *_ in groups]
    heads = [distinct_heads(layer, sequence.heads, sequence.inputs) for layer in layers]
    if not 1 < max(heads, default=1) <= MAX_CELLS // len(layout):
        return []
    found: KeysByHead = [[] for _ in layout]
    counts: dict[Hashable, int] = {}
    for group, layer, count in zip(groups, layers, heads, strict=True):
        own = []
        for head, form in enumerate(head_forms(layer, count)):
            key = form, head if layer.table_inputs else None
            if key not in counts:
                seen = raster(layer, sequence, 1, head, range(query, query + 1))
                counts[key] = round(seen.share * sequence.n)
            own.append(counts[key])
        for each in group:
            found[each.number] = own
    # `random` draws other keys for each head, but about as many.
    is_drawn = all(len(set(own)) <= 1 or layer.uses_random for own, layer in zip(found, layout, strict=True))
    return [] if is_drawn else found


def table(keys: KeysByHead, n: int) -> str:
    """Neighbouring heads that are alike in every layer share a row."""
    heads = max(map(len, keys))
    columns = [own * heads if len(own) == 1 else own + [-1] * (heads - len(own)) for own in keys]
    fewest = min(max(count, 1) for own in keys for count in own)
    is_labelled = len(keys) <= _LABELLED_LAYERS
    step = 1 if is_labelled else -(-len(keys) // 16)

    def cell(layer: int, name: str, count: int) -> str:
        if count < 0:
            return "<td></td>"
        depth = 0.08 + 0.92 * math.log(max(count, 1) / fewest) / (math.log(n / fewest) or 1)
        label = (
            "all" if count == n else str(count) if count < 1000 else f"{count / 1024:.{int(count < 10240)}f}k"
        )
        ink = "#fff" if depth > 0.55 else "inherit"
        return (
            f'<td style="background:rgba(28,36,48,{depth:.2f});color:{ink}" '
            f'title="layer {layer}, {name}: {counted(count, "key")}">{label * is_labelled}</td>'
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
