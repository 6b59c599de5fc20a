"""The words of the records that kernels read. "At" marks an offset in the table that holds them."""

# A program of the forward or backward pass.
ROW = 0  # of the plan's batch
HEAD = 1  # of the held side
HELD_SLOTS = 2  # at the slots of the held order
HELD_START = 3  # the tile, as places in that order
HELD_COUNT = 4
STREAMED_SLOTS = 5
STEP = 6
FULL_RUN = 7  # at the first run
FULL_SKIP = 8  # tiles of that run that belong to the program before
FULL_VISITS = 9
EDGE_RUN = 10
EDGE_SKIP = 11
EDGE_VISITS = 12
OVERLAP_RUN = 13  # edge tiles that several intervals reach
OVERLAP_SKIP = 14
OVERLAP_VISITS = 15
MEMBERS = 16  # at the query heads that add to a KV head's gradient
MEMBER_COUNT = 17
MASK_OFFSETS = 18
MASK_BITS = 19
PART = 20  # where a program that shares its tile leaves its result; -1 if it has the tile to itself
PART_COUNT = 21
RESUMES = 22  # an earlier launch may have a share of these results
CONTINUES = 23  # a later launch may have
INTERVAL_WORDS = 24  # from a query's (lo, hi) to its next
HELD_BANDS = 25  # at the packed bands of the held order
STREAMED_BANDS = 26  # at those of this row's slots
GUARDS = 27  # at the guard bits of each word of bands
CHUNK_BITS = 28  # a chunk has 2**this places
WORDS = 29
SEQUENCES = FULL_RUN, EDGE_RUN, OVERLAP_RUN

# A run: its start, its stop, its first slot, at its queries' first (lo, hi), and how many intervals to test.
# An edge run of bands is a list: it starts at 0, and its fourth word is at the first place of each chunk.
RUN_WORDS = 5
