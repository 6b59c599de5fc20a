"""The docs' list of families."""

import re
import textwrap
from collections import Counter, defaultdict

import transformers as tf

from tools.families import arguments, compare, sizes, tiny

INTRODUCTION = """\
# Model families

Which families of transformers {version} take a pattern with [`attnspec.hf.apply`](models.md).
`make families` writes this page, in about five minutes on one core.
`python -m tools.families llama t5 --traceback` tries the families that it names.

Each family is its default config, cut down to a few layers with random weights. Windows, chunks and top-k
are about {window} tokens. It runs a padded batch (of {length} tokens or more, if it takes text) and, where it
can, generates {new} tokens through its cache: once with its eager attention, and once after `apply(model)`.
It is **equal** if the outputs agree to {tolerance} of their largest value, and stop agreeing when attnspec's
scores are made a tenth too large. A checkpoint may switch on something that the default config does not.
A causal model must also take a tree of tokens as it takes its paths, or refuse it.
A family's second class, for causal text, is listed by its own name.

| Equal | Refused by `apply` | Different | Failing after `apply` | Not run |
| --- | --- | --- | --- | --- |
| {counts} |
"""


def write(path, results):
    counts, families = Counter(result.outcome for result in results), tiny.families()
    equal, refused, others = defaultdict(lambda: defaultdict(list)), defaultdict(list), defaultdict(list)
    for result in results:
        if result.outcome == compare.EQUAL:
            equal[families[result.family][0]][result.detail].append(result.family)
        elif result.outcome == compare.REFUSED:
            refused[_reason(result)].append(result.family)
        else:
            others[result.outcome].append(result.family)
    lines = [
        INTRODUCTION.format(
            version=tf.__version__,
            window=sizes.WINDOW,
            length=arguments.LENGTH,
            new=compare.NEW_TOKENS,
            tolerance=compare.TOLERANCE,
            counts=" | ".join(str(counts[outcome]) for outcome in compare.OUTCOMES),
        ),
        "## Equal\n",
    ]
    for kind in dict.fromkeys(tiny.HEADS.values()):
        lines += [
            f"- **{kind}, compared on {what}:** {_list(names)}" for what, names in _by_size(equal[kind])
        ]
    lines += ["\n## Refused\n"]
    lines += [f"- **{reason}:** {_list(names)}" for reason, names in _by_size(refused)]
    for outcome, names in others.items():
        lines.append(f"\n## {outcome.capitalize()}\n")
        if outcome == compare.NOT_RUN:
            lines.append(
                "These do not build or run as tiny stock models, or their outputs hardly need attention.\n"
                "Most need another library, or inputs that the sweep does not make.\n"
            )
        lines.append(textwrap.fill(_list(names), 130, break_on_hyphens=False))
    path.write_text("\n".join(lines) + "\n")


def _by_size(groups):
    return sorted(groups.items(), key=lambda group: (-len(group[1]), group[0]))


def _list(names):
    return ", ".join(f"`{name}`" for name in names)


def _reason(result):
    """Without the model's own names and numbers, so that families share a row."""
    reason = re.sub(r"^(\S+ is not supported|cannot import this \S+ model): ", "", result.detail)
    reason = re.sub(r"(suggests|under a pattern) \(.*", r"\1", reason)  # the model's own error
    reason = re.sub(rf"\b{re.escape(result.family)}\w*", "the model", reason)
    return re.sub(r"\b\d+\b", "N", reason).replace("|", r"\|")
