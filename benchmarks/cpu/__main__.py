"""python -m benchmarks.cpu [SECTION ...]"""

import argparse
from importlib.metadata import version

import torch

from attnspec.backends.cpu import backend as cpu
from benchmarks.cpu import (
    cliffs,
    decoding,
    grids,
    kernels,
    links,
    models,
    pages,
    planning,
    scores,
    sequences,
    small_cache,
    trees,
)

SECTIONS = {
    "forward": [kernels.forward],
    "dtypes": [kernels.dtypes],
    "models": [models.smollm2],
    "training": [kernels.training],
    "shapes": [kernels.shapes],
    "grids": [grids.grids],
    "links": [links.links],
    "scores": [scores.scores, scores.masks],
    "sequences": [sequences.cross, sequences.ragged_and_large],
    "short": [kernels.short, planning.overhead],
    "cliffs": [cliffs.rules, cliffs.steps, cliffs.top],
    "papers": [cliffs.papers],
    "planning": [planning.planning],
    "decoding": [decoding.steps, decoding.step_kinds, decoding.flat, decoding.sizes, decoding.held],
    "small-cache": [small_cache.bits, small_cache.prefixes, small_cache.mass],
    "trees": [trees.rates, trees.planning, trees.drafts],
    "tree-training": [trees.training],
    "paged": [pages.paged],
    "chunks": [pages.chunks],
    "lengths": [kernels.lengths],
}

parser = argparse.ArgumentParser(description="Time the cpu backend beside its peers.")
parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; by default all")
parser.add_argument("--instruction-set", default=cpu.instruction_set, help="of our kernel, such as avx2")
arguments = parser.parse_args()
chosen, cpu.instruction_set = arguments.sections or list(SECTIONS), arguments.instruction_set
if unknown := set(chosen) - set(SECTIONS):
    parser.error(f"unknown sections {sorted(unknown)}")
versions = f"torch {torch.__version__}, ONNX Runtime {version('onnxruntime')}"
print(f"{versions}, {torch.get_num_threads()} threads, {cpu.instruction_set}")
torch.manual_seed(0)
for name in chosen:
    for section in SECTIONS[name]:
        section()
