// Writes a step's tokens to the cache.

// Of the block that ends with the row's newest token. Every table lists all of that block.
inline void write_mean(const NewTokens& tokens, const Means& means, Index row, const Index* progress) {
    const CacheTables& cache = *tokens.cache;
    const Index block = progress[kLastOrdinal] / means.size - means.first[row];
    const Index row_bytes = cache.dim * item_size(tokens.dtype);
    for (Index head = 0; head < cache.kv_heads; ++head) {
        const Index table = cache.head_tables[head];
        const std::int32_t* end = cache.listed(table, row) + progress[kFirstEntries + table];
        double sums[kMaxDim] = {};
        alignas(64) float key[kMaxDim];
        for (const std::int32_t* slot = end - means.size; slot < end; ++slot) {
            read_row(tokens.dtype, cache.pages.key(head, *slot, row_bytes), cache.dim, key);
            for (Index d = 0; d < cache.dim; ++d) sums[d] += key[d];
        }
        float* mean = means.values + ((row * cache.kv_heads + head) * means.blocks + block) * cache.dim;
        for (Index d = 0; d < cache.dim; ++d) mean[d] = float(sums[d] / double(means.size));
    }
}

inline void append_token(const NewTokens& tokens, Index row, Index token) {
    const CacheTables& cache = *tokens.cache;
    const Index column = *cache.length + token, plane = cache.batch * tokens.count,
                at = row * tokens.count + token;
    Index* progress = cache.progress_after(column + 1, row);
    std::copy_n(cache.progress_after(column, row), kFirstEntries + cache.tables, progress);
    const auto field = [&](Index number) -> Index& { return tokens.queries[number * plane + at]; };
    for (Index number = 0; number < cache.fields; ++number) field(number) = 0;
    for (Index number = 0; number < 2 * cache.means_count; ++number)
        tokens.candidates[number * plane + at] = 0;
    field(kOrdinal) = -1, field(cache.fields) = token;
    if (!tokens.arrays[0].at(row, token, 1)) return;

    const Index id = tokens.arrays[1].at(row, token, progress[kLastId]);
    const Index position = id == progress[kLastId] ? progress[kLastPosition] + 1 : 0;
    const Index ordinal = ++progress[kLastOrdinal];
    progress[kLastPosition] = position, progress[kLastId] = id;
    field(kPosition) = position, field(kColumn) = column, field(kOrdinal) = ordinal;
    for (Index number = kFirstInput; number < cache.fields; ++number)
        field(number) = tokens.arrays[2 + number - kFirstInput].at(row, token, 0);

    const auto slot_in = [&](Index table) {
        return cache.spare[(table * cache.batch + row) * cache.room + column - cache.start];
    };
    for (Index table = 0; table < cache.tables; ++table) {
        cache.listed(table, row)[progress[kFirstEntries + table]++] = slot_in(table);
        for (Index number = 0; number < cache.fields; ++number)
            cache.field(number, slot_in(table)) = field(number);
    }
    const Index size = item_size(tokens.dtype), key_bytes = cache.dim * size,
                value_bytes = cache.value_dim * size;
    for (Index head = 0; head < cache.kv_heads; ++head) {
        const Index slot = slot_in(cache.head_tables[head]);
        std::memcpy(cache.pages.key(head, slot, key_bytes), tokens.k.row(row, head, token, size), key_bytes);
        if (!cache.values_in_keys)
            std::memcpy(cache.pages.value(head, slot, value_bytes), tokens.v.row(row, head, token, size),
                        value_bytes);
    }
    for (Index number = 0; number < cache.means_count; ++number) {
        const Means& means = cache.means[number];
        const Index first = (ordinal - position + means.size - 1) / means.size - means.first[row];
        tokens.candidates[2 * number * plane + at] = std::int32_t(first);
        tokens.candidates[(2 * number + 1) * plane + at] = std::int32_t(position / means.size);
        if ((position + 1) % means.size == 0) write_mean(tokens, means, row, progress);
    }
}

inline void append(const NewTokens& tokens, ThreadGroup&) {
    const CacheTables& cache = *tokens.cache;
    for (Index row = 0; row < cache.batch; ++row) {
        for (Index token = 0; token < tokens.count; ++token) append_token(tokens, row, token);
        const Index* progress = cache.progress_after(*cache.length + tokens.count, row);
        for (Index table = 0; table < cache.tables; ++table)
            tokens.entries[table * cache.batch + row] = progress[kFirstEntries + table];
    }
}
