"""Writes the manual's gallery: each example with its picture and its paper. `make gallery` runs it."""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs/reference/gallery.md"
INTRODUCTION = """\
# Gallery

Published patterns, as files. `attnspec example NAME > NAME.attn` saves one. Pictures are drawn at small
sizes, so that the shapes show: queries run down and keys across, or on a grid, they show what one query sees.
`make gallery` writes this page.
"""

# For each example: its title, the arXiv number of its paper, and the options of `attnspec show`.
EXAMPLES = {
    "mistral": ("Mistral", "2310.06825", "--set w=16 --seq 64"),
    "streaming_llm": ("StreamingLLM", "2309.17453", "--set w=16 --seq 64"),
    "gpt3": ("GPT-3", "2005.14165", "--set w=16 --seq 64"),
    "gemma2": ("Gemma 2", "2408.00118", "--set w=16 --seq 64"),
    "gemma3": ("Gemma 3", "2503.19786", "--set w=16 --seq 64"),
    "gpt_oss": ("gpt-oss", "2508.10925", "--set w=16 --seq 64"),
    "llama4": ("Llama 4", None, "--seq 32k"),
    "jamba": ("Jamba", "2403.19887", "--seq 64"),
    "sparse_transformer": ("Sparse Transformer, strided", "1904.10509", "--set stride=8 --seq 64"),
    "sparse_transformer_fixed": ("Sparse Transformer, fixed", "1904.10509", "--seq 1k"),
    "log_sparse": ("LogSparse", "1907.00235", "--seq 128"),
    "moba": ("MoBA", "2502.13189", "--set w=16 --seq 64"),
    "minference": ("MInference", "2407.02490", "--seq 64"),
    "forgetting": ("Forgetting attention", "2503.02130", "--seq 64"),
    "longformer": ("Longformer", "2004.05150", "--set w=16 --seq 64"),
    "bigbird": ("BigBird", "2007.14062", "--seq 2k"),
    "modernbert": ("ModernBERT", "2412.13663", "--set w=16 --seq 64"),
    "t5": ("T5", "1910.10683", "--seq 64"),
    "natten": ("Neighborhood attention", "2204.07143", "--set side=28 --at y=2,x=12"),
    "swin": ("Swin", "2103.14030", "--set side=28 --at y=8,x=12"),
    "swin_bias": ("Swin, with its bias", "2103.14030", "--set side=28 --at y=8,x=12"),
    "sliding_tile": ("Sliding tile attention", "2502.04507", "--at t=14,y=20,x=30"),
    "radial": ("Radial attention", "2506.19852", ""),
}
# Made-up inputs, for the patterns that read any.
INPUTS = {
    "longformer": {"hub": [int(token in (0, 40)) for token in range(64)]},
    "minference": {
        "vertical": [[int(key in (0, 1, 9, 30)) for key in range(64)]],
        "slash": [[int(distance in (1, 2, 12, 35)) for distance in range(64)]],
    },
}


def page():
    sections = [INTRODUCTION]
    for name, (title, paper, _) in EXAMPLES.items():
        text = (ROOT / f"examples/{name}.attn").read_text(encoding="utf-8")
        source = f"Paper: [arXiv:{paper}](https://arxiv.org/abs/{paper})." if paper else "It has no paper."
        picture = f"![The pairs that {title} sees](../img/gallery/{name}.png)"
        sections.append(
            f"## {title}\n\n`attnspec example {name}`. {source}\n\n```attn\n{text}```\n\n{picture}\n"
        )
    return "\n".join(sections)


def draw(name, options):
    with tempfile.TemporaryDirectory() as folder:
        if name in INPUTS:
            inputs = Path(folder, "inputs.json")
            inputs.write_text(json.dumps(INPUTS[name]))
            options = [*options, "--inputs", inputs]
        command = sys.executable, "-m", "attnspec", "show", f"examples/{name}.attn", *options
        subprocess.run([*command, "-o", f"docs/img/gallery/{name}.png"], cwd=ROOT, check=True)


if __name__ == "__main__":
    for name, (_, _, options) in EXAMPLES.items():
        draw(name, options.split())
    PAGE.write_text(page(), encoding="utf-8")
