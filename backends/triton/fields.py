"""The layout of the records that `schedule.py` writes, and that the forward and backward kernels read.

A launch has a **record** of int32 words for each **program** (thread block). A program keeps one tile of the
**held** side in registers (queries, or keys for dK and dV), and **visits** tiles of the **streamed** side. A
**run** is a stretch of consecutive streamed tiles. A **full** tile needs no mask, and an **edge** tile does.

The plan lists each side's tokens in some order. A **place** is an index into that order, and a **slot** is
one along the tensors' sequence axis. All records and arrays lie in one table, and a comment that starts with
"at" marks a word that holds an offset into it.
"""

ROW = 0  # of the plan's batch
HEAD = 1  # of the held side
HELD_SLOTS = 2  # at the slots of the held order
HELD_START = 3  # the tile, as places in that order
HELD_COUNT = 4
STREAMED_SLOTS = 5  # at the slots of the streamed order, unless they are evenly spaced
STEP = 6  # from one of those slots to the next, if they are

# Three words for each kind of tile.
FULL_RUN = 7  # at the first run
FULL_SKIP = 8  # tiles of that run that belong to the program before
FULL_VISITS = 9  # tiles to visit, through as many runs as that takes
EDGE_RUN = 10
EDGE_SKIP = 11
EDGE_VISITS = 12
OVERLAP_RUN = 13  # edge tiles that several intervals reach
OVERLAP_SKIP = 14
OVERLAP_VISITS = 15

MEMBERS = 16  # at the query heads that add to a KV head's gradient
MEMBER_COUNT = 17
MASK_OFFSETS = 18  # at each query's offset into the bit mask, of int64
MASK_BITS = 19  # at the bit mask
PART = 20  # where a program that shares its tile leaves its result; -1 if it has the tile to itself
PART_COUNT = 21  # programs that share the tile
RESUMES = 22  # an earlier launch may have a share of these results
CONTINUES = 23  # a later launch may have
INTERVAL_WORDS = 24  # from a query's (lo, hi) to its next
HELD_BANDS = 25  # at the packed bands of the held order
STREAMED_BANDS = 26  # at those of this row's slots
KEY_NUMBERS = 26  # with bits and no bands: at each key's number, which is added to a query's offset
GUARDS = 27  # at the guard bits of each word of bands
CHUNK_BITS = 28  # edge tiles of bands are gathered in chunks of 2**this consecutive places
WORDS = 29  # in a record
SEQUENCES = FULL_RUN, EDGE_RUN, OVERLAP_RUN  # the first word of each kind of tile

# A run: its start, its stop, its first slot, at its queries' first (lo, hi), and how many intervals to test.
# An edge run of bands is a list: it starts at 0, and its fourth word is at the first place of each chunk.
RUN_WORDS = 5
