// Decides which weights dropout keeps, by the hash that backends/rules.py defines for all backends.
//
// The hash takes the seed, the batch row, the head, the query's ordinal and the key's position. So backward
// finds the same pairs as forward did, and no mask is stored.

// Scrambles the bits of a word, or of each lane's word.
template <class Word>
ATTNSPEC_INLINE Word mix(Word x) {
    x = (x ^ x >> 16) * 0x21F0AAADu;
    x = (x ^ x >> 15) * 0x735A2D97u;
    return x ^ x >> 15;
}

// A Dropout is the hash for one head of one batch row.
struct Dropout {
    bool drops;
    std::uint32_t head_stream, threshold;

    Dropout(const Problem& problem, Index batch_row, Index head)
        : drops(problem.dropout_threshold > 0),
          head_stream(
              mix(mix(mix(std::uint32_t(problem.seed) + std::uint32_t(batch_row)) + std::uint32_t(head)) +
                  std::uint32_t(problem.seed >> 32))),
          threshold(std::uint32_t(problem.dropout_threshold)) {}

    // Returns the part of the hash that all of a query's keys share.
    ATTNSPEC_INLINE Words stream(Ints ordinal) const { return mix(head_stream + Words(ordinal)); }

    // Returns whether each lane's pair keeps its weight.
    ATTNSPEC_INLINE Ints keeps(Words stream, Ints key_position) const {
        return Ints(mix(stream + Words(key_position) * 0x9E3779B9u) >> 8) >= std::int32_t(threshold);
    }
};
