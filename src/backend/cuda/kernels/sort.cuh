// What the sorting kernels order. An entry holds its position after its key, so no two are equal and ties go to the
// lower position. Runs lie where their elements began, and only the first `kept` entries of each are maintained.
#pragma once

#if LONG_ENTRIES
struct alignas(16) Ranked {
    u64 key, place;
    static INLINE Ranked of(u64 key, u64 position) {
        return {key, position};
    }
    INLINE i64 position() const {
        return (i64)place;
    }
    INLINE bool operator<(Ranked other) const {
        return key < other.key || (key == other.key && place < other.place);
    }
};
#else
struct Ranked {
    u64 bits;
    static INLINE Ranked of(u64 key, u64 position) {
        return {key << 32 | (u32)position};
    }
    INLINE i64 position() const {
        return (u32)bits;
    }
    INLINE bool operator<(Ranked other) const {
        return bits < other.bits;
    }
};
#endif

INLINE Ranked greatest_entry() {
    return Ranked::of(~0ull, ~0ull);
}

// Writes the entry that has come `rank`-th in the run from `start` of a row.
INLINE void put_entry(const Step &s, index_t row, index_t start, index_t rank, Ranked entry) {
    if (s.last)
        s.positions[row * s.kept + rank] = entry.position();
    else
        ((Ranked *)s.output)[row * s.length + start + rank] = entry;
}
