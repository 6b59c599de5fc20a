"""From the patterns that a caller gives `apply` to the layout that each part of the model runs.

A part is a model's encoder, decoder or cross-attention (`discover.py`). `fit_to_parts` cycles each pattern
to its part's layers: that layout is what a checkpoint stores. `to_run` then adds what the model brings under
any pattern. A model's **own** layout is the one that `importer/` reads from its config.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from torch import Tensor
from transformers import PreTrainedConfig

from attnspec import dsl
from attnspec.compiler import ir
from attnspec.compiler.heads import alibi_as_score
from attnspec.compiler.layout import Grid, Layer, Layout, Model
from attnspec.compiler.rewriting import rewrite
from attnspec.dsl import reading
from attnspec.hf.adapters import relative_bias, spans
from attnspec.hf.attention import GRID_ADVICE
from attnspec.hf.discover import CROSS, DECODER, ENCODER, Part, main_input
from attnspec.hf.families.registry import family_of
from attnspec.hf.importer.layout import own_layout

PatternSource = Layout | Layer | str

# Inputs that `to_run` adds to a layout, and that `patterns.py` fills in for each call.
QUERY_POSITION = "attnspec_query_position"
IS_REAL = "attnspec_is_real"

_GLOBAL = dsl.as_layer("global").pattern


def sources_by_part(
    parts: Mapping[str, Part],
    positional: PatternSource | None,
    by_keyword: Mapping[str, PatternSource | None],
    model: str,
) -> dict[str, PatternSource]:
    """Returns the patterns of a call of `apply`, by the parts that they are for. `model` is for errors."""
    sources = {name: source for name, source in by_keyword.items() if source is not None}
    if missing := [name for name in sources if name not in parts]:
        raise ValueError(f"got {missing[0]}=, but the parts of {model} are {list(parts)}")
    if positional is None:
        return sources
    if ENCODER in parts and DECODER in parts:
        raise ValueError(f"{model} is an encoder-decoder: give its patterns as encoder=, decoder= and cross=")
    first = next(iter(parts))
    if first in sources:
        raise ValueError(f"got a pattern twice: as the second argument, and as {first}=")
    return {first: positional} | sources


def fit_to_parts(
    parts: Mapping[str, Part], sources: Mapping[str, PatternSource], config: PreTrainedConfig, has_spans: bool
) -> dict[str, Layout]:
    """Returns each part's pattern, or else its own, cycled to its layers.

    With `has_spans`, a decoder's images or prefix see each other as in its own, unless the pattern decides.
    """
    fitted = {}
    for name, part in parts.items():
        model = type(part.body).__name__
        if name in sources:
            source = sources[name]
        elif name == CROSS:
            source = "cross; global"
        else:
            source = _own(parts, config, name, is_to_run=True)
            if source.causal != (name == DECODER):
                raise ValueError(f"{model} is not supported: whether it is causal depends on its arguments")

        attends = [number in part.attention for number in range(part.depth)]
        if elsewhere := part.elsewhere:  # only the config can tell what those layers are
            own = _own(parts, config, name)
            for number in elsewhere:
                attends[number] = own[number].attends
        layout = reading.to_model(source, attends, name == DECODER, model, cross=name == CROSS)
        for number, module in part.attention.items():
            if layout[number].options.sink_logits and getattr(module, "sinks", None) is None:
                raise ValueError(f"layer {number} is declared `with sink_logits`, but {model} has none")
        if has_spans and name == DECODER and name in sources and spans.input_of(layout) is None:
            layout = spans.with_spans_of(_own(parts, config, name), layout)
        fitted[name] = layout
    return fitted


def check_against_own(
    parts: Mapping[str, Part], fitted: Mapping[str, Layout], config: PreTrainedConfig
) -> None:
    """Raises unless a layout is right on where the model's patches start, and which layers have mixers."""
    for name, layout in fitted.items():
        model = type(parts[name].body).__name__
        with_mixers = [layer for layer in layout if layer.mixer and layer.attends]
        grid = layout.grid if main_input(parts[name].body) == "pixel_values" else None
        if not (with_mixers or grid):
            continue
        own = _own(parts, config, name)
        if grid and own.grid and len(grid.shape) == len(own.grid.shape) and grid.start != own.grid.start:
            raise ValueError(
                f"`{grid}` starts at token {grid.start}, but {model}'s patches at {own.grid.start}: "
                f"write `from {own.grid.start}`"
            )
        for layer in with_mixers:
            if own[layer.number].mixer is None:
                raise ValueError(f"layer {layer.number} is `{layer}`, but {model} has no mixer there")


def check_image_fits(grid: Grid | None, pixels: object, config: PreTrainedConfig) -> None:
    """Raises unless the image has the grid's rows and columns. A count cannot tell 14×20 from 20×14."""
    size = getattr(config, "patch_size", None)
    if grid is None or size is None or not isinstance(pixels, Tensor) or pixels.ndim != len(grid.shape) + 2:
        return
    height, width = (size, size) if isinstance(size, int) else size[-2:]
    rows = pixels.shape[-2] // height
    columns = pixels.shape[-1] // width
    if len(grid.shape) > 1 and grid.shape[-2:] != (rows, columns):
        raise ValueError(f"got {rows} rows of {columns} patches for `{grid}`: {GRID_ADVICE}")


def _own(parts: Mapping[str, Part], config: PreTrainedConfig, name: str, is_to_run: bool = False) -> Layout:
    has_several_parts = config.is_encoder_decoder or CROSS in parts
    return own_layout(config, name if has_several_parts else None, is_to_run)


def dense(layout: Layout) -> Layout:
    """Returns the layout with `global` for each pattern, and no score or bits: it runs on any tokens."""
    layers = []
    for layer in layout:
        options = replace(layer.options, score=None, key_bits=None, value_bits=None)
        layers.append(replace(layer, pattern=layer.pattern and _GLOBAL, options=options, grid=None))
    return Layout(tuple(layers))


def to_run(layout: Layout, part: Part) -> Layout:
    """Returns the layout with what the model brings under any pattern, such as its bias and shared keys."""
    owners = _key_owners(part)
    reach = relative_bias.reach_of(part.attention.values())
    reads_padding = family_of(part.body.config.model_type).reads_padding
    layers = []
    for layer in layout:
        layer = replace(layer, model=Model(kv_from=owners.get(layer.number)))
        if layer.pattern in (None, _GLOBAL) and layer.options.score is None:
            layer = replace(layer, grid=None)  # a grid is checked against each image, and `global` fits all
        if layout.cross:
            layer = _with_query_positions(layer)
        elif reach is not None:
            layer = relative_bias.with_bias(layer, reach)
        if reads_padding:
            is_real = ir.Compare("!=", ir.Lookup(IS_REAL, "j"), ir.Const(0))
            pattern = layer.pattern and ir.all_of(layer.pattern, is_real)
            layer = replace(layer, pattern=pattern, inputs=(*layer.inputs, IS_REAL))
        layers.append(layer)
    return Layout(tuple(layers))


def _key_owners(part: Part) -> dict[int, int]:
    """Returns, for each layer that projects no keys, the last one of its type that does."""
    types = getattr(part.body.config, "layer_types", None) or [None] * part.depth
    modes = getattr(part.body.config, "kv_sharing_modes", None) or [None] * part.depth
    owners = {}
    last_of_type = {}
    for number, module in part.attention.items():
        if modes[number] != "reuse" and not getattr(module, "is_kv_shared_layer", False):
            last_of_type[types[number]] = number
        elif types[number] in last_of_type:
            owners[number] = last_of_type[types[number]]
    return owners


def _with_query_positions(layer: Layer) -> Layer:
    """Returns a cross layer that reads `i` from an input, as a decoder's go on from its cached tokens."""

    def position(node: ir.Node) -> ir.Node | None:
        return ir.Lookup(QUERY_POSITION, "i") if node == ir.QUERY else None

    layer = alibi_as_score(layer)
    pattern = layer.pattern and rewrite(layer.pattern, position)
    score = layer.options.score and rewrite(layer.options.score, position)
    options = replace(layer.options, score=score)
    return replace(layer, pattern=pattern, options=options, inputs=(*layer.inputs, QUERY_POSITION))
