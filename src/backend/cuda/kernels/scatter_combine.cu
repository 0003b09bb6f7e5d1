// `order` lists the writers by their slice, and within one as they come. The threads of a slice's first writer apply
// all of its writers, each thread to one element.

template <typename T> INLINE T combined(T old, T value) {
    if constexpr (is_same<T, bool>)
        return is_same<Operation, Add> || is_same<Operation, Maximum> ? old | value : old & value;
    else if constexpr (is_same<Element, u64>)
        return (T)Operation::join((u64)old, (u64)value);
    else
        return Operation::join(old, value);
}

INLINE void run(const Step &s) {
    let_next_start();
    const index_t point = (index_t)blockIdx.x * THREADS + threadIdx.x;
    const index_t first = point / s.slice_size, within = point % s.slice_size;
    wait_for_previous();
    if (first >= s.writers)
        return;
    const index_t slice = s.targets[s.order[first]];
    if (slice >= s.slices || (first > 0 && s.targets[s.order[first - 1]] == slice))
        return;
    Element *target = s.output + slice * s.slice_size + within, element = *target;
    for (index_t at = first; at < s.writers && s.targets[s.order[at]] == slice; at++) {
        ClassOf<Element> value[1];
        s.value((index_t)s.order[at], within, value);
        element = narrow<Element>(combined(widen(element), value[0]));
    }
    *target = element;
}
