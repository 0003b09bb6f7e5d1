// A block sorts RUN elements of a row in shared memory, by a bitonic network with a thread for each pair.
#include "sort.cuh"

// A number that orders as the element does, in 32 bits unless the element has 64. NaN is the greatest.
template <typename T> INLINE u64 key_of(T element) {
    typedef Unsigned<sizeof(T) == 8 ? 8 : 4> Key;
    constexpr Key TOP = (Key)1 << (8 * sizeof(Key) - 1);
    const ClassOf<T> value = widen(element);
    Key key;
    if constexpr (is_same<ClassOf<T>, float> || is_same<ClassOf<T>, double>) {
        const Key bits = value == 0 ? 0 : reinterpret<Key>(value);
        key = value != value ? ~(Key)0 : bits & TOP ? ~bits : bits | TOP;
    } else {
        key = is_same<T, u32> || is_same<T, u64> ? (Key)value : (Key)value ^ TOP;
    }
    return DESCENDING ? (Key)~key : key;
}

INLINE void run(const Step &s) {
    let_next_start();
    Ranked *entries = (Ranked *)shared_memory();
    const index_t runs = maximum<index_t>(ceil_div<index_t>(s.length, RUN), 1);
    const index_t row = blockIdx.x / runs, start = blockIdx.x % runs * RUN;
    const int thread = threadIdx.x, count = (int)minimum<index_t>(s.length - start, RUN);
    wait_for_previous();
    if (row >= s.rows)
        return;
#pragma unroll
    for (int i = thread; i < RUN; i += RUN / 2)
        entries[i] = i < count ? Ranked::of(key_of(s.values[row * s.length + start + i]), start + i) : greatest_entry();
    __syncthreads();

    // Each round sorts stretches of `size`, all ascending. Pairs up to a warp's width apart stay inside one warp.
    for (int size = 2; size / 2 < count; size *= 2) {
        for (int distance = size / 2; distance > 0; distance /= 2) {
            const int low = 2 * thread - (thread & (distance - 1));
            const int high = 2 * distance == size ? low ^ (size - 1) : low + distance;
            const Ranked a = entries[low], b = entries[high];
            if (b < a) {
                entries[low] = b;
                entries[high] = a;
            }
            if (distance > WARP || (distance == 1 && size > WARP))
                __syncthreads();
            else
                __syncwarp();
        }
    }
    __syncthreads();
    for (int i = thread; i < count && i < s.kept; i += RUN / 2)
        put_entry(s, row, start, i, entries[i]);
}
