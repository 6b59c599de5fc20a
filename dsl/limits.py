"""The limits on what a pattern file may hold, and the messages for a file that is past one.

They lie far above real use, and keep a short text from taking unbounded time or memory as its names expand.
A file past any of them is refused before the work is done. docs/reference/language.md lists them for users.
"""

TEXT_BYTES = 2**20
NAME_LENGTH = 100
NESTING = 100
LAYERS = 10_000
GRID_AXES = 8
GRID_END = 2**31  # its start plus its cells
HEADS = 4096  # a pattern that reads `h` is planned head by head

# One pattern, once its names are expanded. The compiler's passes recurse over its depth.
PATTERN_SIZE = 10_000
PATTERN_DEPTH = 120

SCORE_SIZE = 1_000  # a score becomes code in a kernel
INPUT_AXES = 8

# The work of expanding names, which a result that folds to a constant does not show.
STEPS_PER_PATTERN = 100_000
STEPS_PER_FILE = 1_000_000

# These two leave room for any pattern of the size and depth above to be written out in full.
STATEMENT_TOKENS = 10 * PATTERN_SIZE
EVALUATION_DEPTH = PATTERN_DEPTH + 30

TOO_LONG = "the text is longer than the limit of 1 MiB"
TOO_MANY_LAYERS = f"more layers than the limit of {LAYERS:,}"
TOO_NESTED = f"nesting is deeper than the limit of {NESTING}"
TOO_LARGE = f"the pattern is too large: the limit on its size is {PATTERN_SIZE:,} nodes after names expand"
SCORE_TOO_LARGE = f"the score is too large: the limit on its size is {SCORE_SIZE:,} nodes after names expand"
TOO_DEEP = f"the pattern is nested too deeply: the limit on its depth is {PATTERN_DEPTH} after names expand"
TOO_MANY_PATTERN_STEPS = f"the pattern is too large: it expands past the limit of {STEPS_PER_PATTERN:,} steps"
TOO_MANY_FILE_STEPS = (
    f"the file is too large: it expands past the limit of {STEPS_PER_FILE:,} steps over all layers"
)
