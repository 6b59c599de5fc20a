// A decoding step: finds each new query's keys in the cache, makes a plan of them, and runs that.

// The keys of one query on one group of heads, as places in its row of the group's table.
class KeyFinder {
  public:
    struct Range {
        Index begin, end;
    };

    KeyFinder(const DecodingStep& step, const Group& group, Index query)
        : step_(step),
          group_(group),
          query_(std::int32_t(query)),
          row_(query / step.queries),
          listed_(step.cache->listed(group.table, row_)),
          count_(step.entries[group.table * step.batch + row_]),
          ordinals_(&step.cache->field(kOrdinal, 0)),
          position_(field(kPosition)),
          document_(field(kOrdinal) - position_),
          end_(step.looks_ahead ? end_of_document() : position_ + 1),
          has_gaps_(count_ && ordinals_[listed_[count_ - 1]] - ordinals_[listed_[0]] >= count_) {}

    // Ascending and apart; some may be empty.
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

    // Lists their slots. False if a table of links has no row for the query.
    bool find_slots(std::vector<std::int32_t>& found) const {
        Range ranges[kMaxRanges];
        find_ranges(ranges);
        for (Index at = 0; at < group_.range_count; ++at) add(ranges[at], found);
        keep_those_that_meet(group_.condition, 0, found);
        for (const Linked* linked = group_.linked; linked < group_.linked + group_.linked_count; ++linked) {
            const Index before = Index(found.size());
            if (!follow(*linked, found)) return false;
            keep_those_that_meet(linked->condition, before, found);
            std::inplace_merge(found.begin(), found.begin() + before, found.end());
            found.erase(std::unique(found.begin(), found.end()), found.end());
        }
        for (std::int32_t& place : found) place = listed_[place];
        return true;
    }

    static constexpr Index kMaxRanges = 4;

  private:
    Index field(Index number, Index later = 0) const {
        return step_.query_vectors[number * step_.query_tokens + query_ + later];
    }

    // One past the last position that the call has of the query's document.
    Index end_of_document() const {
        Index end = position_ + 1;
        for (Index later = 1; later < step_.queries - query_ % step_.queries; ++later) {
            if (field(kOrdinal, later) - field(kPosition, later) == document_)
                end = field(kPosition, later) + 1;
        }
        return end;
    }

    // Of the first key from that position on.
    Index place_of(Index position) const {
        const Index ordinal = document_ + std::clamp<Index>(position, 0, end_);
        if (!has_gaps_) return count_ ? std::clamp<Index>(ordinal - ordinals_[listed_[0]], 0, count_) : 0;
        const auto is_before = [&](std::int32_t slot) { return ordinals_[slot] < ordinal; };
        return std::partition_point(listed_, listed_ + count_, is_before) - listed_;
    }

    static void add(Range range, std::vector<std::int32_t>& found) {
        for (Index place = range.begin; place < range.end; ++place) found.push_back(std::int32_t(place));
    }

    bool follow(const Linked& linked, std::vector<std::int32_t>& found) const {
        const Term& term = step_.terms[linked.term];
        const bool has_call_rows =
            term.rows == step_.call_queries && (term.by_slot || linked.query_block == 1);
        const Index row = has_call_rows  ? field(step_.cache->fields)
                          : term.by_slot ? field(kColumn)
                                         : position_ / linked.query_block;
        if (!term.is_drawn && row >= term.rows) return false;
        if (!term.is_drawn && !term.links.width) return true;
        const Index blocks = row + 1, count = std::min(linked.links, blocks);
        const LinkedPass pass{
            {}, linked.block, linked.query_block, 0, nullptr, step_.layer, &linked.seed, &blocks, &count};
        Links links = term.links;
        links.pass = &pass, links.rows = &row;
        for (const Index block : Scratch::of_this_thread().blocks.read(links, row_, group_.heads[0], 0,
                                                                       (end_ - 1) / linked.block + 1))
            add({place_of(block * linked.block), place_of((block + 1) * linked.block)}, found);
        return true;
    }

    void keep_those_that_meet(Index condition, Index from, std::vector<std::int32_t>& found) const {
        if (condition < 0) return;
        Problem problem = step_;
        problem.programs = step_.conditions[condition].programs,
        problem.tables = step_.conditions[condition].tables;
        Interpreter interpreter(problem, Scratch::of_this_thread(), kKeysAcross);
        Index kept = from;
        for (Index first = from; first < Index(found.size()); first += kTile) {
            const Index lanes = std::min(kTile, Index(found.size()) - first);
            std::int32_t slots[kTile];
            for (Index lane = 0; lane < lanes; ++lane) slots[lane] = listed_[found[first + lane]];
            const float* holds = interpreter.forward({row_, group_.heads, &query_, slots, lanes, 1});
            for (Index lane = 0; lane < lanes; ++lane)
                found[kept] = found[first + lane], kept += holds[lane] != 0;
        }
        found.resize(kept);
    }

    const DecodingStep& step_;
    const Group& group_;
    const std::int32_t query_;
    const Index row_;
    const std::int32_t* const listed_;
    const Index count_;
    const Index* const ordinals_;
    const Index position_, document_;  // the ordinal of its document's first token
    const Index end_;                  // of the positions that it may see
    const bool has_gaps_;
};

// A group's pass. Exact ranges become intervals of the table itself; else each query gets a list of its own.
class GroupPass {
  public:
    GroupPass(const DecodingStep& step, const Group& group, const std::vector<std::int32_t>& queries)
        : step_(step),
          group_(group),
          queries_(queries),
          lists_(group.condition >= 0 || group.linked_count ? queries.size() : 0),
          intervals_(lists_.empty() ? group.range_count : 1),
          lo_(intervals_ * queries.size()),
          hi_(lo_.size()) {}

    bool has_lists() const { return !lists_.empty(); }

    bool find_keys(Index number) {
        const KeyFinder finder(step_, group_, queries_[number]);
        if (has_lists()) return finder.find_slots(lists_[number]);
        KeyFinder::Range ranges[KeyFinder::kMaxRanges];
        finder.find_ranges(ranges);
        const Index first = queries_[number] / step_.queries * step_.cache->capacity;
        for (Index s = 0, at = number; s < intervals_; ++s, at += Index(queries_.size()))
            lo_[at] = std::int32_t(first + ranges[s].begin), hi_[at] = std::int32_t(first + ranges[s].end);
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

  private:
    const DecodingStep& step_;
    const Group& group_;
    const std::vector<std::int32_t>& queries_;
    std::vector<std::vector<std::int32_t>> lists_;
    Index intervals_;
    std::vector<std::int32_t> lo_, hi_, keys_;
};

inline void decode(const DecodingStep& step, ThreadGroup& thread_group) {
    const Index* ordinals = step.query_vectors + kOrdinal * step.query_tokens;
    std::vector<std::int32_t> queries;
    std::vector<Index> rows(step.query_tokens), slots(step.query_tokens);
    for (Index at = 0; at < step.query_tokens; ++at) {
        rows[at] = at / step.queries, slots[at] = at % step.queries;
        if (ordinals[at] >= 0) queries.push_back(std::int32_t(at));
    }

    std::vector<GroupPass> groups;
    for (Index at = 0; at < step.group_count + step.check_count; ++at)
        groups.emplace_back(step, step.groups[at], queries);
    const Index count = Index(groups.size() * queries.size());
    std::atomic<bool> lacks_row{false};
    const auto find_keys = [&](Index at) {
        if (!groups[at / queries.size()].find_keys(at % queries.size())) lacks_row = true;
    };
    if (std::any_of(groups.begin(), groups.end(), [&](const GroupPass& each) { return each.has_lists(); })) {
        thread_group.for_each(count, find_keys);
    } else {
        for (Index at = 0; at < count; ++at) find_keys(at);
    }

    std::vector<Pass> passes;
    *step.found = lacks_row;
    for (Index at = 0; at < Index(groups.size()); ++at) {
        const Pass pass = groups[at].finish();
        if (!groups[at].has_pairs()) continue;
        if (at >= step.group_count) *step.found = true;
        passes.push_back(pass);
    }
    if (*step.found) return;
    const Plan plan{false,
                    rows.data(),
                    slots.data(),
                    ordinals,
                    rows.data(),
                    nullptr,
                    &step.cache->field(kPosition, 0),
                    nullptr,
                    0,
                    Index(passes.size()),
                    passes.data()};
    Problem problem = step;
    problem.plan = &plan, problem.pages = &step.cache->pages;
    forward(problem, thread_group);
}
