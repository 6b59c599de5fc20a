"""Numbers as people read them, and the notes that explain a cost. The commands and the report share these.

Every function returns plain text. A figure that is None, because a size is unknown, reads as `?`.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from attnspec.analysis.costs import Cost, Figures
from attnspec.compiler import ir
from attnspec.compiler.layout import Layer, Layout

UNKNOWN = "?"

_SHORTEST_SERIES = 5  # fewer runs are as short when written out


def counted(count: int, noun: str) -> str:
    """Returns a text such as `1 token` or `4,096 tokens`."""
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def direction(layout: Layout) -> str:
    """Returns "causal", "cross" or "bidirectional"."""
    if layout.causal:
        return "causal"
    return "cross" if layout.cross else "bidirectional"


def lengths_text(n: int, queries: int, cross: bool) -> str:
    """Returns a text such as `8 tokens` or `4 queries on 8 keys`."""
    if queries == n and not cross:
        return counted(n, "token")
    return f"{queries:,} {'query' if queries == 1 else 'queries'} on {counted(n, 'key')}"


def runs_text(ascending: ArrayLike, width: int | None = None) -> str:
    """Returns a text that reads back as just these numbers, such as `0-4, 6-10, …, 24-28, 33`.

    `…` stands only in a series of equally long runs at equal steps: the two runs before it give the step,
    and the one after it is the last. Past about `width` characters, the rest are counted: `3, 9 and 7 more`.

    >>> runs_text([0, 1, 2, 5, 10, 15, 20, 25, 30])
    '0-2, 5, 10, …, 30'
    """
    numbers = np.asarray(ascending)
    gaps = np.flatnonzero(np.diff(numbers) > 1)  # between runs of consecutive numbers
    firsts = numbers[np.append(0, gaps + 1)]
    lasts = numbers[np.append(gaps, -1)]
    # A series can go on from runs n and n + 1 to run n + 2, unless n is listed here.
    steps = np.diff(firsts)
    is_regular = (steps[:-1] == steps[1:]) & (np.diff(lasts)[:-1] == steps[1:])
    is_regular &= np.diff(lasts)[1:] == steps[1:]
    breaks = np.append(np.flatnonzero(~is_regular), len(firsts) - 2)

    def run_text(run: int) -> str:
        return str(firsts[run]) if firsts[run] == lasts[run] else f"{firsts[run]}-{lasts[run]}"

    parts: list[str] = []
    run = 0
    while run < len(firsts):
        if width is not None and len(", ".join(parts)) > width:
            return f"{', '.join(parts)} and {np.count_nonzero(numbers >= firsts[run]):,} more"
        last = breaks[np.searchsorted(breaks[:-1], run)] + 1
        if last - run + 1 >= _SHORTEST_SERIES:
            parts += [run_text(run), run_text(run + 1), "…", run_text(last)]
            run = last + 1
        else:
            parts.append(run_text(run))
            run += 1
    return ", ".join(parts)


def numbers_text(layers: list[Layer], width: int | None = None) -> str:
    """Returns the layers' numbers, such as `0-4, 6`."""
    return runs_text([layer.number for layer in layers], width)


def layers_name(layers: list[Layer], width: int | None = None) -> str:
    """Returns a text such as `layer 5` or `layers 0-4, 6`."""
    noun = "layers" if len(layers) > 1 else "layer"
    return f"{noun} {numbers_text(layers, width)}"


def length_text(n: int) -> str:
    """Returns a length as the language writes it: 32k, 1M, 10,000."""
    for suffix, unit in (("M", 2**20), ("k", 2**10)):
        if n and n % unit == 0:
            return f"{n // unit}{suffix}"
    return f"{n:,}"


def rough_text(count: float) -> str:
    """Returns a text such as `33 million`."""
    return _scaled(count, 1000, ("", "thousand", "million", "billion", "trillion")).rstrip()


def flops_text(flops: float | None) -> str:
    return _scaled(flops, 1000, ("FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP", "EFLOP"))


def bytes_text(size: float | None) -> str:
    return _scaled(size, 1024, ("B", "KiB", "MiB", "GiB", "TiB", "PiB"))


def share_text(part: float, whole: float = 1) -> str:
    """Returns a percentage in three digits. Only the whole reads as `100%`."""
    if not whole:
        return "-"
    percent = _three_digits(100 * part / whole)
    return ">99.9%" if percent == "100" and part < whole else f"{percent}%"


def bounded(figures: Figures, text: str) -> str:
    """Returns the text of a figure that grows with the pairs, with `≤` before it if they are a bound."""
    if not figures.at_most or text in (UNKNOWN, "-"):
        return text
    return "≤" + text.replace(">99.9%", "100%")


def unknown_links_text(node: ir.Links) -> str:
    """Returns why these links are unknown until a call."""
    return f"`{node.table}` " + ("chooses from q and k" if isinstance(node, ir.Top) else "is not given")


def figure_texts(figures: Figures, is_estimate: bool = False) -> list[str]:
    """Returns a row of a table: pairs, density, attention FLOPs, weight FLOPs, cached tokens and bytes."""
    pairs = f"{figures.pairs:,}" if isinstance(figures.pairs, int) else f"{figures.pairs:,.1f}"
    if is_estimate and not figures.at_most:
        pairs = "≈" + pairs
    return [
        bounded(figures, pairs),
        bounded(figures, share_text(figures.density)),
        bounded(figures, flops_text(figures.attention_flops)),
        flops_text(figures.weight_flops),
        f"{figures.cache_tokens:,}",
        bytes_text(figures.cache_bytes),
    ]


def cost_notes(layout: Layout, costs: list[Cost]) -> list[str]:
    """Returns what a reader needs in order to trust the figures, or to get those that are missing.

    `costs` are the layout's, at one length or several.
    """
    notes = []
    if missing := _missing_sizes(layout, costs[0]):
        statement = ", ".join(f"{size}=N" for size in missing)
        options = " ".join(f"--{size.replace('_', '-')} N" for size in missing)
        notes.append(f"{UNKNOWN} needs sizes: add `{statement}` to the file's `model`, or pass {options}.")
    notes += assumption_notes(costs[0].assumed_zero)
    if any(cost.at_most for cost in costs):
        notes.append(
            "≤ is an upper bound: the links that a call chooses may repeat or fall on keys seen anyway."
        )
    has_indexer = any(layer.model.index_dim for layer in layout)
    if has_indexer:
        notes.append("Cache bytes include the indexer's keys: index_dim values for every token.")
    if any(layer.model.index_dim and not layer.model.index_heads for layer in layout):
        notes.append("Attention FLOPs need the indexer's heads: add `index_heads=N`.")
    if any(cost.choice_flops for cost in costs):
        last = costs[-1]
        lengths = lengths_text(last.n, last.queries, layout.cross)
        chooser = "the indexer's scores" if has_indexer else "the choice of `top`"
        notes.append(f"Attention includes {chooser}: {flops_text(last.choice_flops)} at {lengths}.")
    if any(cost.sampled for cost in costs):
        notes.append(
            "≈ is counted on a sample of the heads that `random` draws for. --exact counts them all."
        )
    if any(layer.is_mamba for layer in layout):
        notes.append(
            "Cache bytes include each mamba layer's state, which does not grow with the length. "
            "It is taken to have expansion 2, state 16 and convolution 4."
        )
    if any(layer.mixer and not layer.mixer.has_known_state for layer in layout):
        notes.append("Cache bytes need each mixer's state, as in `mixer(state=512k)`.")
    elif any(layer.mixer for layer in layout):
        notes.append("Cache bytes include each mixer's state, which does not grow with the length.")
    if any(layer.model.latent_dim for layer in layout):
        notes.append("A layer with latent_dim caches that many values a token, whatever its heads' sizes.")
    if any(layer.model.kv_from is not None for layer in layout):
        notes.append("A layer with kv_from caches nothing; the layer that it names keeps what either needs.")
    if layout.cross:
        notes.append(
            "A cross layer caches all its keys. Their projections count the keys' tokens, taken to be "
            "d_model wide, and all other weights the queries'."
        )
    elif any(cost.queries != cost.n for cost in costs):
        notes.append(
            "The queries are the last tokens, and the weights count only those: the rest are cached."
        )
    if not (layout.causal or layout.cross):
        notes.append(
            "A bidirectional model does not decode, and keeps no cache: the figure is only the keys that "
            "the last query, or a later one, could see."
        )
    return notes


def _missing_sizes(layout: Layout, cost: Cost) -> list[str]:
    """Returns the names of the sizes that the cost's unknown figures need."""
    lacks_params = not cost.sizes.layer_params and any(layer.model.layer_params is None for layer in layout)
    weights_need_heads = cost.weight_flops is None and not lacks_params
    missing = []
    if weights_need_heads or None in (cost.attention_flops, cost.cache_bytes):
        missing += [size for size in ("heads", "head_dim") if getattr(cost.sizes, size) is None]
    if lacks_params:
        missing.append("layer_params")
    return missing


def assumption_notes(assumed_zero: tuple[str, ...]) -> list[str]:
    """Returns a note for each optional input that was left out."""
    return [
        f"Assumed: `{name}` is 0 at every token, so nothing looks ahead. Give yours with --inputs FILE."
        for name in assumed_zero
    ]


def _scaled(value: float | None, step: int, units: tuple[str, ...]) -> str:
    """Returns the value in the largest unit that it reaches. Each unit is `step` times the one before."""
    if value is None:
        return UNKNOWN
    power = sum(value >= step**power for power in range(1, len(units)))
    return f"{_three_digits(value / step**power)} {units[power]}"


def _three_digits(value: float) -> str:
    """Returns the value to three significant digits, or to all of its whole ones: 0.0123, 1.5, 1,234."""
    _, _, exponent = f"{value:.2e}".partition("e")
    decimals = 2 - int(exponent)
    if decimals <= 0 or not value:
        return f"{value:,.0f}"
    return f"{value:.{decimals}f}".rstrip("0").rstrip(".")
