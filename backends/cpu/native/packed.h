// Rows of K and V in 8 or 4 bits a number: `pack` makes them, and `read_stored` reads one as floats.
//
// backends/rounding.py defines the format, and its terms: a group of a row has a step, a middle and codes.

constexpr Index kGroup = 128;
constexpr Index kHeaderBytes = 4;

constexpr Index group_count(Index dim) { return std::max<Index>((dim + kGroup / 2) / kGroup, 1); }
constexpr Index code_bytes(Index width, Index bits) { return ceil_div(width * bits, 32) * 4; }

// Calls `visit(start, width, offset)` for each group of a row: its columns, and the byte where it begins.
template <class Visit>
ATTNSPEC_INLINE void for_each_group(Index dim, Index bits, Visit visit) {
    const Index count = group_count(dim);
    for (Index group = 0; group < count; ++group) {
        const Index start = group * kGroup;
        visit(start, group + 1 < count ? kGroup : dim - start, group * (kHeaderBytes + kGroup * bits / 8));
    }
}

// Returns the bytes of a row of that dtype, packed or not.
constexpr Index row_bytes(Index dtype, Index dim) {
    if (!is_packed(dtype) || !dim) return dim * item_size(dtype);
    return group_count(dim) * kHeaderBytes + code_bytes(dim, bits_of(dtype));
}

// A group's header is two bfloat16 in one word. These take a word in each lane.
ATTNSPEC_INLINE Floats steps_of(Words headers) { return Floats(headers << 16); }
ATTNSPEC_INLINE Floats middles_of(Words headers) { return Floats(headers & 0xffff0000); }

// Loads kLanes bytes, with their signs.
ATTNSPEC_INLINE Ints widen_bytes(const char* from) {
#ifdef ATTNSPEC_WIDEN_BYTES
    return Ints(ATTNSPEC_WIDEN_BYTES(from));
#else
    typedef std::int8_t Bytes __attribute__((vector_size(kLanes)));
    return __builtin_convertvector(load<Bytes>(from), Ints);
#endif
}

// Returns the codes of 4 bits that are in the low or the high half of each byte.
ATTNSPEC_INLINE Floats half_bytes(Ints bytes, bool is_high) {
    if (is_high) return __builtin_convertvector(bytes >> 4, Floats);
#ifdef ATTNSPEC_LOOK_UP_16
    return ATTNSPEC_LOOK_UP_16(bytes, (Floats{0, 1, 2, 3, 4, 5, 6, 7, -8, -7, -6, -5, -4, -3, -2, -1}));
#else
    return __builtin_convertvector(Ints(Words(bytes) << 28) >> 28, Floats);
#endif
}

// Converts a packed row to floats. It may write up to a vector past them.
inline void unpack_row(Index bits, const char* row, Index dim, float* to) {
    for_each_group(dim, bits, [&](Index start, Index width, Index offset) {
        const Words header = load<std::uint32_t>(row + offset) + Words{};
        const Index bytes = code_bytes(width, bits);
        const char* codes = row + offset + kHeaderBytes;
        char whole_vectors[2 * kGroup];
        if (bytes % kLanes) {  // a vector would read past the row
            std::memset(whole_vectors + bytes, 0, kLanes);
            codes = static_cast<const char*>(std::memcpy(whole_vectors, codes, bytes));
        }
        for (Index first = 0; first < width; first += bytes) {
            for (Index at = 0; at < std::min(bytes, width - first); at += kLanes) {
                const Ints wide = widen_bytes(codes + at);
                const Floats code =
                    bits == 8 ? __builtin_convertvector(wide, Floats) : half_bytes(wide, first);
                store(to + start + first + at, code * steps_of(header) + middles_of(header));
            }
        }
    });
}

// Reads a row of K or V, packed or not, as floats padded with zeros to a whole vector. `to` is `padded(dim)`.
ATTNSPEC_INLINE void read_stored(Index dtype, const char* row, Index column_stride, Index dim, float* to) {
    if (!is_packed(dtype) || !dim) return read_columns(dtype, row, column_stride, dim, to);
    unpack_row(bits_of(dtype), row, dim, to);
    if (dim % kLanes) store(to + dim, Floats{});
}

// Rounds each lane to the nearest whole number, and ties to the even one. It is for lanes under 2²².
ATTNSPEC_INLINE Floats round_to_whole(Floats x) { return x + 12582912.f - 12582912.f; }

// Packs one group, whose numbers are padded with zeros to a whole vector.
inline void pack_group(const float* numbers, Index width, Index bits, bool is_float16, char* to) {
    const Index bytes = code_bytes(width, bits);
    Floats lowest = {}, highest = {};
    Ints is_invalid = {};
    for (Index at = 0; at < width; at += kLanes) {
        const Floats x = load(numbers + at);
        lowest = -larger(-lowest, -x);
        highest = larger(highest, x);
        is_invalid |= ~(magnitude(x) <= 0x1p120f);
    }
    const bool is_valid = !lane_bits(is_invalid);
    const float least = is_valid ? -largest_lane(-lowest) : 0;
    const float greatest = is_valid ? largest_lane(highest) : 0;
    const float most = float((1 << bits) - 1);
    const std::uint32_t mask = bits == 8 ? 0x7fffff : 0xfffff;
    const Floats exact_step = splat(std::max((greatest - least) / most, is_float16 ? 0x1p-21f : 0x1p-120f));
    const Floats step = Floats((Words(exact_step) + mask) & ~mask);
    const Floats first = round_to_whole(least / step);
    const Floats middle = first + float(1 << (bits - 1));
    const Floats finite = is_float16 ? round_down(65504.f / step) : splat(most);
    const Floats from = larger(first, -finite);
    const Floats up_to = -larger(-first - most, -finite);

    alignas(64) std::int32_t codes[2 * kGroup];
    for (Index at = 0; at < width; at += kLanes) {
        const Floats multiple = round_to_whole(is_valid ? load(numbers + at) / step : Floats{});
        const Ints code = __builtin_convertvector(-larger(-up_to, -larger(from, multiple)) - middle, Ints);
        std::memcpy(codes + at, &code, sizeof code);
    }
    std::fill(codes + width, codes + bytes * 8 / bits, 0);
    const std::uint32_t header = (is_valid ? Words(step)[0] >> 16 : 0x7fc0) | Words(middle * step)[0];
    std::memcpy(to, &header, kHeaderBytes);
    to += kHeaderBytes;
    for (Index at = 0; bits == 8 && at < bytes; ++at) to[at] = char(codes[at]);
    for (Index at = 0; bits == 4 && at < bytes; ++at)
        to[at] = char((codes[at] & 15) + codes[bytes + at] * 16);
}

// Copies a row of K or V to where it is kept, which is packed if `stored_dtype` is.
inline void write_stored(Index dtype, const char* row, Index dim, Index stored_dtype, char* to) {
    if (!is_packed(stored_dtype)) return void(std::memcpy(to, row, dim * item_size(dtype)));
    const Index bits = bits_of(stored_dtype);
    for_each_group(dim, bits, [&](Index start, Index width, Index offset) {
        alignas(64) float numbers[2 * kGroup];
        read_row(dtype, row + start * item_size(dtype), width, numbers);
        pack_group(numbers, width, bits, dtype == kFloat16, to + offset);
    });
}

inline void pack(const RowsToPack& rows, ThreadGroup& thread_group) {
    constexpr Index kRows = 512;
    const Index count = rows.batch * rows.heads * rows.length;
    const Index bytes = row_bytes(rows.packed_dtype, rows.dim);
    thread_group.for_each(ceil_div(count, kRows), [&](Index block) {
        for (Index at = block * kRows; at < std::min(count, (block + 1) * kRows); ++at) {
            const Index plane = at / rows.length;
            const char* row =
                rows.x.row(plane / rows.heads, plane % rows.heads, at % rows.length, item_size(rows.dtype));
            alignas(64) char packed[row_bytes(kPacked8, kMaxDim)];
            write_stored(rows.dtype, row, rows.dim, rows.packed_dtype,
                         rows.unpacks ? packed : rows.result + at * bytes);
            if (!rows.unpacks) continue;
            alignas(64) float numbers[kMaxDim + kLanes];
            unpack_row(bits_of(rows.packed_dtype), packed, rows.dim, numbers);
            write_row(rows.dtype, numbers, 1, rows.dim, rows.result + at * row_bytes(rows.dtype, rows.dim));
        }
    });
}
