// Walks down decision trees, with a thread for each row and tree. Neighbouring threads take one tree, so they share its
// upper nodes and end at about the same depth.

struct alignas(16) Node {
    Element column, bound, at_most, above;
};

INLINE void run(const Step &s) {
    let_next_start();
    const index_t walk = (index_t)blockIdx.x * THREADS + threadIdx.x;
    wait_for_previous();
    if (walk >= s.rows * s.trees)
        return;
    const index_t row = walk % s.rows, tree = walk / s.rows;
    const Element *keys = s.keys + row * s.columns;
    Element at = s.roots[tree];
    while (at >= 0) {
        const Node node = ((const Node *)s.nodes)[at];
        at = keys[node.column] <= node.bound ? node.at_most : node.above;
    }
    s.leaves[row * s.trees + tree] = (i32)~at;
}
