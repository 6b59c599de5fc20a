// Dropout, as backends/rules.py defines it.

template <class Word>
ATTNSPEC_INLINE Word mix(Word x) {
    x = (x ^ x >> 16) * 0x21F0AAADu;
    x = (x ^ x >> 15) * 0x735A2D97u;
    return x ^ x >> 15;
}

struct Dropout {
    bool drops;
    std::uint32_t head_stream, threshold;

    Dropout(const Problem& problem, Index batch_row, Index head)
        : drops(problem.dropout_threshold > 0),
          head_stream(
              mix(mix(mix(std::uint32_t(problem.seed) + std::uint32_t(batch_row)) + std::uint32_t(head)) +
                  std::uint32_t(problem.seed >> 32))),
          threshold(std::uint32_t(problem.dropout_threshold)) {}

    ATTNSPEC_INLINE Words stream(Ints ordinal) const { return mix(head_stream + Words(ordinal)); }

    ATTNSPEC_INLINE Ints keeps(Words stream, Ints key_position) const {
        return Ints(mix(stream + Words(key_position) * 0x9E3779B9u) >> 8) >= std::int32_t(threshold);
    }
};
