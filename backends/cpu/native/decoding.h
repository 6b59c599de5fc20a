// A decoding step with a KV cache, in two calls whose arguments cache.h describes.
//
// `append` writes the new tokens to spare slots of the cache. `decode` then finds each new query's keys
// there, makes a plan of them with a pass for each group of heads, and has forward.h run it. So a step needs
// nothing from the planner in Python.

// ---- Writing the new tokens ----

// Stores the mean key of the block that ends with the row's newest token. Every table lists all of that
// block.
inline void write_mean(const NewTokens& tokens, const Means& means, Index row, const Index* progress) {
    const CacheTables& cache = *tokens.cache;
    const Index block = progress[kLastOrdinal] / means.size - means.first[row];
    const Index key_bytes = row_bytes(cache.pages.key_dtype, cache.dim);
    for (Index head = 0; head < cache.kv_heads; ++head) {
        const Index table = cache.head_tables[head];
        const std::int32_t* end = cache.listed(table, row) + progress[kFirstEntries + table];
        double sums[kMaxDim] = {};
        alignas(64) float key[padded(kMaxDim)];
        for (const std::int32_t* slot = end - means.size; slot < end; ++slot) {
            read_stored(cache.pages.key_dtype, cache.pages.key(head, *slot, key_bytes), 1, cache.dim, key);
            for (Index d = 0; d < cache.dim; ++d) sums[d] += key[d];
        }
        float* mean = means.values + ((row * cache.kv_heads + head) * means.blocks + block) * cache.dim;
        for (Index d = 0; d < cache.dim; ++d) mean[d] = float(sums[d] / double(means.size));
    }
}

// Numbers one new token and, unless it is padding, writes it to a spare slot of each table.
inline void append_token(const NewTokens& tokens, Index row, Index token) {
    const CacheTables& cache = *tokens.cache;
    const Index column = *cache.length + token;
    const Index plane = cache.batch * tokens.count;
    const Index at = row * tokens.count + token;
    Index* progress = cache.progress_after(column + 1, row);
    std::copy_n(cache.progress_after(column, row), kFirstEntries + cache.table_count, progress);
    const auto field = [&](Index number) -> Index& { return tokens.queries[number * plane + at]; };
    for (Index number = 0; number < cache.field_count; ++number) field(number) = 0;
    for (Index number = 0; number < 2 * cache.means_count; ++number)
        tokens.candidates[number * plane + at] = 0;
    field(kOrdinal) = -1;
    field(cache.field_count) = token;
    if (!tokens.arrays[0].at(row, token, 1)) return;

    const Index id = tokens.arrays[1].at(row, token, progress[kLastId]);
    const Index position = id == progress[kLastId] ? progress[kLastPosition] + 1 : 0;
    const Index ordinal = ++progress[kLastOrdinal];
    progress[kLastPosition] = position;
    progress[kLastId] = id;
    field(kPosition) = position;
    field(kColumn) = column;
    field(kOrdinal) = ordinal;
    for (Index number = kFirstInput; number < cache.field_count; ++number)
        field(number) = tokens.arrays[2 + number - kFirstInput].at(row, token, 0);

    const auto slot_in = [&](Index table) {
        return cache.spare[(table * cache.batch + row) * cache.room + column - cache.start];
    };
    for (Index table = 0; table < cache.table_count; ++table) {
        cache.listed(table, row)[progress[kFirstEntries + table]++] = slot_in(table);
        for (Index number = 0; number < cache.field_count; ++number)
            cache.field(number, slot_in(table)) = field(number);
    }
    const Index size = item_size(tokens.dtype);
    const Pages& pages = cache.pages;
    const Index key_bytes = row_bytes(pages.key_dtype, cache.dim);
    const Index value_bytes = row_bytes(pages.value_dtype, cache.value_dim);
    for (Index head = 0; head < cache.kv_heads; ++head) {
        const Index slot = slot_in(cache.head_tables[head]);
        write_stored(tokens.dtype, tokens.k.row(row, head, token, size), cache.dim, pages.key_dtype,
                     pages.key(head, slot, key_bytes));
        if (cache.values_in_keys) continue;
        write_stored(tokens.dtype, tokens.v.row(row, head, token, size), cache.value_dim, pages.value_dtype,
                     pages.value(head, slot, value_bytes));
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
        for (Index table = 0; table < cache.table_count; ++table)
            tokens.entries[table * cache.batch + row] = progress[kFirstEntries + table];
    }
}

// ---- Attending to the cache ----

// A KeyFinder finds the keys of one query on one group of heads, as places in its row of the group's table.
// In a tree, the places past the row's entries are those of the query's own path.
class KeyFinder {
  public:
    KeyFinder(const DecodingStep& step, const Group& group, Index query)
        : step_(step),
          group_(group),
          query_(std::int32_t(query)),
          row_(query / step.queries),
          listed_(step.cache->listed(group.table, row_)),
          entries_(step.entries[group.table * step.batch + row_]),
          path_(step.paths ? step.paths + query * (1 + step.queries) : nullptr),
          count_(entries_ + (path_ ? path_[0] : 0)),
          ordinals_(&step.cache->field(kOrdinal, 0)),
          position_(field(kPosition)),
          document_(field(kOrdinal) - position_),
          end_(step.looks_ahead ? end_of_document() : position_ + 1),
          has_gaps_(count_ && ordinals_[slot_at(count_ - 1)] - ordinals_[slot_at(0)] >= count_) {}

    Index entries() const { return entries_; }

    // Writes the group's ranges as places, ascending and apart. Some may be empty.
    void find_ranges(Range* ranges) const {
        for (Index at = 0; at < group_.range_count; ++at)
            ranges[at] = {place_of(group_.bounds[2 * at].at(position_)),
                          place_of(group_.bounds[2 * at + 1].at(position_))};
        for (Index at = 1; at < group_.range_count; ++at) {
            for (Index before = at; before && ranges[before].begin < ranges[before - 1].begin; --before)
                std::swap(ranges[before], ranges[before - 1]);
        }
        for (Index at = 0, reached = 0; at < group_.range_count; ++at) {
            ranges[at].begin = std::max(ranges[at].begin, reached);
            reached = ranges[at].end = std::max(ranges[at].end, ranges[at].begin);
        }
    }

    // Lists the slots of the keys that the query sees, with its ranges cut to start at a place. Returns false
    // if a table of links has no row for it.
    bool find_slots(Index first_place, std::vector<std::int32_t>& keys) const {
        Range ranges[kMaxRanges];
        find_ranges(ranges);
        for (Index at = 0; at < group_.range_count; ++at)
            add({std::max(ranges[at].begin, first_place), ranges[at].end}, keys);
        keep_those_that_meet(group_.condition, 0, keys);
        for (const Linked* linked = group_.linked; linked < group_.linked + group_.linked_count; ++linked) {
            const Index before = Index(keys.size());
            if (!follow(*linked, keys)) return false;
            keep_those_that_meet(linked->condition, before, keys);
            std::inplace_merge(keys.begin(), keys.begin() + before, keys.end());
            keys.erase(std::unique(keys.begin(), keys.end()), keys.end());
        }
        for (std::int32_t& place : keys) place = slot_at(place);
        return true;
    }

    static constexpr Index kMaxRanges = 4;

  private:
    std::int32_t slot_at(Index place) const {
        return listed_[place < entries_ ? place : entries_ + path_[1 + place - entries_]];
    }

    Index field(Index number, Index later = 0) const {
        return step_.query_vectors[number * step_.query_tokens + query_ + later];
    }

    // Returns one past the last position that the call has of the query's document.
    Index end_of_document() const {
        Index end = position_ + 1;
        for (Index later = 1; later < step_.queries - query_ % step_.queries; ++later) {
            if (field(kOrdinal, later) - field(kPosition, later) == document_)
                end = field(kPosition, later) + 1;
        }
        return end;
    }

    // Returns the place of the first key from that position on.
    Index place_of(Index position) const {
        const Index ordinal = document_ + std::clamp<Index>(position, 0, end_);
        if (!has_gaps_) return count_ ? std::clamp<Index>(ordinal - ordinals_[slot_at(0)], 0, count_) : 0;
        const auto is_before = [&](std::int32_t slot) { return ordinals_[slot] < ordinal; };
        Index place = std::partition_point(listed_, listed_ + entries_, is_before) - listed_;
        while (place >= entries_ && place < count_ && is_before(slot_at(place))) ++place;
        return place;
    }

    static void add(Range range, std::vector<std::int32_t>& keys) {
        for (Index place = range.begin; place < range.end; ++place) keys.push_back(std::int32_t(place));
    }

    // Appends the places of the keys that the query links to. Returns false if the table has no row for it.
    bool follow(const Linked& linked, std::vector<std::int32_t>& keys) const {
        const Term& term = step_.terms[linked.term];
        if (term.way != Way::kLinks) return search(linked, term, keys), true;
        const bool has_call_rows =
            term.row_count == step_.call_queries && (term.by_slot || linked.query_block == 1);
        const Index row = has_call_rows  ? field(step_.cache->field_count)
                          : term.by_slot ? field(kColumn)
                                         : position_ / linked.query_block;
        if (!term.is_drawn && row >= term.row_count) return false;
        if (!term.is_drawn && !term.links.width) return true;
        const Index blocks = row + 1;
        const Index count = std::min(linked.most_links, blocks);
        const LinkedPass pass{
            {}, linked.block, linked.query_block, 0, nullptr, step_.layer, &linked.seed, &blocks, &count};
        Links links = term.links;
        links.pass = &pass;
        links.rows = &row;
        for (const Index block : Scratch::of_this_thread().block_reader.read(links, row_, group_.heads[0], 0,
                                                                             (end_ - 1) / linked.block + 1))
            add({place_of(block * linked.block), place_of((block + 1) * linked.block)}, keys);
        return true;
    }

    // Appends the places of a search's candidates, ascending.
    void search(const Linked& linked, const Term& term, std::vector<std::int32_t>& keys) const {
        const auto add_key = [&](Index position) { add({place_of(position), place_of(position + 1)}, keys); };
        if (term.way == Way::kOffsets) {
            const Links& table = term.links;
            const Index* first = reinterpret_cast<const Index*>(table.table) +
                                 group_.heads[0] / table.heads_per_table_head * table.head_stride;
            const Index* end = first + linked.most_links;
            const auto is_too_far = [&](Index offset) { return offset > position_; };
            for (auto offset = std::partition_point(first, end, is_too_far); offset < end; ++offset)
                add_key(position_ - *offset);
        } else if (term.way == Way::kStride) {
            const Index period = linked.period.at(position_);
            const Index first = (linked.through.at(position_) % period + period) % period;
            for (Index position = first; position < end_; position += period) add_key(position);
        } else {
            const Index* positions = &step_.cache->field(kPosition, 0);
            std::vector<std::int32_t> first_keys;
            for (Index start = 0, place = place_of(0); start < end_; start += linked.block) {
                const Index next = place_of(start + linked.block);
                if (place < next) first_keys.push_back(std::int32_t(place));
                place = next;
            }
            keep_those_that_meet(term.screen, 0, first_keys);
            for (const Index place : first_keys)
                add({place, place_of((positions[slot_at(place)] / linked.block + 1) * linked.block)}, keys);
        }
    }

    // Drops those of the places from index `from` on whose keys fail the condition.
    void keep_those_that_meet(Index condition, Index from, std::vector<std::int32_t>& keys) const {
        if (condition < 0) return;
        Problem problem = step_;
        problem.programs = step_.conditions[condition].programs;
        problem.tables = step_.conditions[condition].tables;
        Interpreter interpreter(problem, Scratch::of_this_thread(), kKeysAcross);
        Index kept = from;
        for (Index first = from; first < Index(keys.size()); first += kTile) {
            const Index lanes = std::min(kTile, Index(keys.size()) - first);
            std::int32_t slots[kTile];
            for (Index lane = 0; lane < lanes; ++lane) slots[lane] = slot_at(keys[first + lane]);
            const float* holds = interpreter.forward({row_, group_.heads, &query_, slots, lanes, 1});
            for (Index lane = 0; lane < lanes; ++lane) {
                keys[kept] = keys[first + lane];
                kept += holds[lane] != 0;
            }
        }
        keys.resize(kept);
    }

    const DecodingStep& step_;
    const Group& group_;
    const std::int32_t query_;
    const Index row_;
    const std::int32_t* const listed_;
    const Index entries_;
    const std::int32_t* const path_;
    const Index count_;  // of places
    const Index* const ordinals_;
    const Index position_, document_;  // `document_` is the ordinal of its document's first token
    const Index end_;                  // one past the last position that it may see
    const bool has_gaps_;
};

// SharedPrefixes finds the runs of batch rows that list the same first keys, as samples of one prompt do. The
// queries of such a **family** take those keys together, in tiles, and so read them once.
class SharedPrefixes {
  public:
    explicit SharedPrefixes(const DecodingStep& step) : step_(step), first_rows_(step.batch) {
        std::iota(first_rows_.begin(), first_rows_.end(), 0);
        const Program& score = step.programs[kQueriesAcross];
        const auto is_row = [](const Instruction& instruction) { return instruction.op == Op::kRow; };
        if (step.pages->ids || step.weights || std::any_of(score.code, score.code + score.count, is_row))
            return;
        for (Index row = 1; row < step.batch; ++row) {
            for (const Group* group = step.groups; group < step.groups + step.group_count; ++group) {
                if (common_keys(group->table, row - 1, row, kLeastKeys) == kLeastKeys)
                    first_rows_[row] = first_rows_[row - 1];
            }
        }
    }

    // Returns the first row of a row's family.
    Index first_row(Index row) const { return first_rows_[row]; }

    // Returns, for each row, how many of its first keys in a table all of its family list.
    std::vector<Index> lengths(Index table) const {
        std::vector<Index> lengths(step_.batch);
        for (Index first = 0, end = 1; first < step_.batch; first = end++) {
            Index length = std::numeric_limits<Index>::max();
            for (; end < step_.batch && first_rows_[end] == first; ++end)
                length = common_keys(table, first, end, length);
            if (end > first + 1) std::fill(lengths.begin() + first, lengths.begin() + end, length);
        }
        return lengths;
    }

  private:
    static constexpr Index kLeastKeys = 128;  // that are worth a pass of their own

    Index common_keys(Index table, Index row, Index other, Index most) const {
        const Index* entries = step_.entries + table * step_.batch;
        const Index count = std::min({entries[row], entries[other], most});
        const std::int32_t* slots = step_.cache->listed(table, row);
        return std::mismatch(slots, slots + count, step_.cache->listed(table, other)).first - slots;
    }

    const DecodingStep& step_;
    std::vector<Index> first_rows_;
};

// A GroupPass makes one group's pass. Plain ranges become intervals of the cache's table itself. With a
// condition or links, each query gets a list of keys. A path is no interval of the table, so in a tree plain
// ranges take a second pass, of lists.
class GroupPass {
  public:
    enum Form { kIntervals, kLists, kListsOfPaths };

    GroupPass(const DecodingStep& step, const Group& group, const std::vector<std::int32_t>& queries,
              Form form)
        : step_(step),
          group_(group),
          queries_(queries),
          form_(form),
          lists_(form == kIntervals ? 0 : queries.size()),
          intervals_(lists_.empty() ? group.range_count : 1),
          lo_(intervals_ * queries.size()),
          hi_(lo_.size()) {}

    bool has_lists() const { return !lists_.empty(); }

    bool find_keys(Index number) {
        const KeyFinder finder(step_, group_, queries_[number]);
        const Index entries = finder.entries();
        if (has_lists()) return finder.find_slots(form_ == kListsOfPaths ? entries : 0, lists_[number]);
        Range ranges[KeyFinder::kMaxRanges];
        finder.find_ranges(ranges);
        const Index first = queries_[number] / step_.queries * step_.cache->row_stride;
        for (Index s = 0, at = number; s < intervals_; ++s, at += Index(queries_.size())) {
            lo_[at] = std::int32_t(first + std::min(ranges[s].begin, entries));
            hi_[at] = std::int32_t(first + std::min(ranges[s].end, entries));
        }
        return true;
    }

    Pass finish() {
        for (size_t number = 0; number < lists_.size(); ++number) {
            lo_[number] = std::int32_t(keys_.size());
            keys_.insert(keys_.end(), lists_[number].begin(), lists_[number].end());
            hi_[number] = std::int32_t(keys_.size());
        }
        const std::int32_t* keys = has_lists() ? keys_.data() : step_.cache->listed(group_.table, 0);
        return {group_.head_count, Index(queries_.size()),
                intervals_,        group_.heads,
                queries_.data(),   keys,
                lo_.data(),        hi_.data()};
    }

    bool has_pairs() const { return lo_ != hi_; }

    // Takes the keys that families share out of this pass, and returns a pass of those. There each query
    // sees them in the list of its family's first row.
    GroupPass split_off(const SharedPrefixes& prefixes) {
        GroupPass shared = *this;
        const std::vector<Index> lengths = prefixes.lengths(group_.table);
        for (size_t at = 0; at < lo_.size(); ++at) {
            const Index row = queries_[at % queries_.size()] / step_.queries;
            const auto end = std::int32_t(row * step_.cache->row_stride + lengths[row]);
            const auto shift = std::int32_t((row - prefixes.first_row(row)) * step_.cache->row_stride);
            shared.lo_[at] = std::min(lo_[at], end) - shift;
            shared.hi_[at] = std::min(hi_[at], end) - shift;
            lo_[at] = std::max(lo_[at], end);
            hi_[at] = std::max(hi_[at], end);
        }
        return shared;
    }

  private:
    const DecodingStep& step_;
    const Group& group_;
    const std::vector<std::int32_t>& queries_;
    const Form form_;
    std::vector<std::vector<std::int32_t>> lists_;
    Index intervals_;
    std::vector<std::int32_t> lo_, hi_, keys_;
};

inline void decode(const DecodingStep& step, ThreadGroup& thread_group) {
    const Index* ordinals = step.query_vectors + kOrdinal * step.query_tokens;
    std::vector<std::int32_t> queries;
    const SharedPrefixes prefixes(step);
    std::vector<Index> rows(step.query_tokens), slots(step.query_tokens), families(step.query_tokens);
    for (Index at = 0; at < step.query_tokens; ++at) {
        rows[at] = at / step.queries;
        slots[at] = at % step.queries;
        families[at] = prefixes.first_row(rows[at]);
        if (ordinals[at] >= 0) queries.push_back(std::int32_t(at));
    }

    std::vector<GroupPass> groups;
    const Index checks_end = step.group_count + step.check_count;
    for (Index at = 0; at < checks_end; ++at) {
        const Group& group = step.groups[at];
        const bool is_plain = group.condition < 0 && !group.linked_count && at < step.group_count;
        groups.emplace_back(step, group, queries, is_plain ? GroupPass::kIntervals : GroupPass::kLists);
    }
    for (Index at = 0; step.paths && at < step.group_count; ++at) {
        if (!groups[at].has_lists())
            groups.emplace_back(step, step.groups[at], queries, GroupPass::kListsOfPaths);
    }
    const Index count = Index(groups.size() * queries.size());
    std::atomic<bool> lacks_row{false};
    const auto find_keys = [&](Index at) {
        if (!groups[at / queries.size()].find_keys(at % queries.size())) lacks_row = true;
    };
    if (std::any_of(groups.begin(), groups.end(),
                    [&](const GroupPass& group) { return group.has_lists(); })) {
        thread_group.for_each(count, find_keys);
    } else {
        for (Index at = 0; at < count; ++at) find_keys(at);
    }

    for (Index at = 0; families != rows && at < step.group_count; ++at) {
        if (!groups[at].has_lists()) groups.push_back(groups[at].split_off(prefixes));
    }

    std::vector<Pass> passes;
    *step.found_fault = lacks_row;
    for (Index at = 0; at < Index(groups.size()); ++at) {
        const Pass pass = groups[at].finish();
        if (!groups[at].has_pairs()) continue;
        if (at >= step.group_count && at < checks_end) *step.found_fault = true;
        passes.push_back(pass);
    }
    if (*step.found_fault) return;
    const Plan plan{false,
                    rows.data(),
                    slots.data(),
                    ordinals,
                    families.data(),  // a task's queries are of one document
                    nullptr,
                    &step.cache->field(kPosition, 0),
                    nullptr,
                    0,
                    Index(passes.size()),
                    passes.data()};
    Problem problem = step;
    problem.plan = &plan;
    forward(problem, thread_group);
    if (problem.weights) weigh(problem, thread_group);
}
