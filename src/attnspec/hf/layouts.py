"""From the caller's files to what each part of a model runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from attnspec import dsl
from attnspec.compiler import ir
from attnspec.compiler.ir.rewriting import rewrite
from attnspec.compiler.layout import Layer, Layout, Model
from attnspec.dsl import reading
from attnspec.hf import alibi, patches
from attnspec.hf.adapters import relative_bias, spans
from attnspec.hf.discover import CROSS, DECODER, ENCODER, Part, main_input
from attnspec.hf.families.registry import family_of
from attnspec.hf.importer.layout import own_layout

Source = Layout | Layer | str

QUERY_POSITION = "attnspec_query_position"
IS_REAL = "attnspec_is_real"
_DIRECTIONS = {ENCODER: "bidirectional", DECODER: "", CROSS: "cross"}


def name_files(
    parts: Mapping[str, Part], layout: Source | None, named: Mapping[str, Source | None], model: str
) -> dict[str, Source]:
    """The files of a call of `apply`, by the parts that they are for."""
    files = {name: file for name, file in named.items() if file is not None}
    if missing := [name for name in files if name not in parts]:
        raise ValueError(f"got {missing[0]}=, but the parts of {model} are {list(parts)}")
    if layout is None:
        return files
    if ENCODER in parts and DECODER in parts:
        raise ValueError(f"{model} is an encoder-decoder: give its patterns as encoder=, decoder= and cross=")
    if (first := next(iter(parts))) in files:
        raise ValueError(f"got a pattern twice: as the second argument, and as {first}=")
    return {first: layout} | files


def fit(
    parts: Mapping[str, Part], files: Mapping[str, Source], config: Any, has_spans: bool
) -> dict[str, Layout]:
    """Each part's file, or else its own pattern, cycled to its layers."""

    own, layouts = partial(_own, parts, config), {}
    for name, part in parts.items():
        file = files[name] if name in files else "cross; global" if name == CROSS else own(name, True)
        model = type(part.body).__name__
        if isinstance(file, Layout) and name not in files and file.causal != (name == DECODER):
            raise ValueError(f"{model} is not supported: whether it is causal depends on its arguments")
        layout = reading.to_model(file, part.attends, name == DECODER, model, cross=name == CROSS)
        for layer in layout:
            if layer.options.sink_logits and getattr(part.attention[layer.number], "sinks", None) is None:
                raise ValueError(f"layer {layer.number} is declared `with sink_logits`, but {model} has none")
        if has_spans and name == DECODER and name in files and spans.input_of(layout) is None:
            layout = spans.with_spans_of(own(name), layout)
        layouts[name] = layout
    return layouts


def check_against_own(parts: Mapping[str, Part], fitted: Mapping[str, Layout], config: Any) -> None:
    """What a file says of the model must be so: where its patches start, and which layers have mixers."""
    for name, layout in fitted.items():
        body, mixing = parts[name].body, [layer for layer in layout if layer.mixer and layer.attends]
        model, grid = type(body).__name__, layout.grid if main_input(body) == "pixel_values" else None
        if not (mixing or grid):
            continue
        own = _own(parts, config, name)
        if grid:
            patches.check_start(grid, own.grid, model)
        for layer in mixing:
            if own[layer.number].mixer is None:
                raise ValueError(f"layer {layer.number} is `{layer}`, but {model} has no mixer there")


def _own(parts: Mapping[str, Part], config: Any, name: str, is_to_run: bool = False) -> Layout:
    return own_layout(config, name if config.is_encoder_decoder or CROSS in parts else None, is_to_run)


def dense(layout: Layout) -> Layout:
    """With `global` for each pattern, and no score: it runs on any tokens, and needs no input."""
    direction = _DIRECTIONS[CROSS if layout.cross else DECODER if layout.causal else ENCODER]
    everything = dsl.as_layer(f"{direction}\nglobal").pattern
    layers = (
        replace(x, pattern=x.pattern and everything, options=replace(x.options, score=None), grid=None)
        for x in layout
    )
    return Layout(tuple(layers))


def to_run(layout: Layout, part: Part) -> Layout:
    """With what the model brings whatever the file says: its bias, and which layers share their keys."""
    owners = _key_owners(part)
    layers = [replace(layer, model=Model(kv_from=owners.get(layer.number))) for layer in layout]
    # A grid that is left is checked against each image, and `global` fits them all.
    pairs = zip(layers, dense(layout), strict=True)
    layers = [
        replace(x, grid=None) if (x.pattern, x.options) == (y.pattern, y.options) else x for x, y in pairs
    ]
    if layout.cross:
        layers = [_with_query_positions(layer) for layer in layers]
    elif (reach := relative_bias.reach_of(part.attention.values())) is not None:
        layers = [relative_bias.with_bias(layer, reach) for layer in layers]
    if family_of(part.body.config.model_type).reads_padding:
        real = ir.Compare("!=", ir.Lookup(IS_REAL, "j"), ir.Const(0))
        layers = [
            replace(x, pattern=x.pattern and ir.all_of(x.pattern, real), inputs=(*x.inputs, IS_REAL))
            for x in layers
        ]
    return Layout(tuple(layers))


def _key_owners(part: Part) -> dict[int, int]:
    """For each layer that projects no keys, the last one of its type that does."""
    types = getattr(part.body.config, "layer_types", None) or [None] * part.depth
    modes = getattr(part.body.config, "kv_sharing_modes", None) or [None] * part.depth
    owners, last = {}, {}
    for number, module in part.attention.items():
        if modes[number] != "reuse" and not getattr(module, "is_kv_shared_layer", False):
            last[types[number]] = number
        elif types[number] in last:
            owners[number] = last[types[number]]
    return owners


def _with_query_positions(layer: Layer) -> Layer:
    """A cross call counts its queries from 0, but a decoder's go on from its cached tokens."""

    def position(node: ir.Node) -> ir.Node | None:
        return ir.Lookup(QUERY_POSITION, "i") if node == ir.QUERY else None

    layer = alibi.as_score(layer)
    pattern = layer.pattern and rewrite(layer.pattern, position)
    score = layer.options.score and rewrite(layer.options.score, position)
    options = replace(layer.options, score=score)
    return replace(layer, pattern=pattern, options=options, inputs=(*layer.inputs, QUERY_POSITION))
