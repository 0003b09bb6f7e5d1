/* The largest extent goes first, each into the lowest gap that its placed neighbours in time leave. An
 * interval tree finds those neighbours, so that the cost grows with the extents that are live together
 * and not with the length of the segment. */
#include "run/segment/layout.h"

#include <stdlib.h>

#include "base/memory.h"

#define MOST_BYTES ((size_t)1 << 60)
#define FEW 48 /* an insertion sort is the faster one up to here */

typedef struct keyed {
    size_t key;
    int index;
} keyed;

typedef struct planner {
    pc_extent *extents;
    keyed *by_start; /* the tree: a range's root is its middle */
    int *reach;      /* by position in the tree: the latest moment of any placed extent under it */
    int *position;   /* by extent */
    bool *placed;
    keyed *neighbours; /* by offset */
    int count, neighbour_count;
} planner;

static int compare_keyed(const void *left, const void *right) {
    const keyed *a = left, *b = right;
    return a->key != b->key ? (a->key > b->key) - (a->key < b->key) : a->index - b->index;
}

static void sort(keyed *items, int count) {
    if (count > FEW) {
        qsort(items, (size_t)count, sizeof *items, compare_keyed);
        return;
    }
    for (int i = 1; i < count; i++) {
        keyed item = items[i];
        int j = i;
        for (; j > 0 && items[j - 1].key > item.key; j--)
            items[j] = items[j - 1];
        items[j] = item;
    }
}

static void find_neighbours(planner *p, const pc_extent *extent, int from, int to) {
    while (from < to) {
        int middle = from + (to - from) / 2, index = p->by_start[middle].index;
        if (p->reach[middle] < extent->first)
            return;
        find_neighbours(p, extent, from, middle);
        const pc_extent *other = &p->extents[index];
        if (other->first > extent->last)
            return;
        if (p->placed[index] && other->last >= extent->first)
            p->neighbours[p->neighbour_count++] = (keyed){other->offset, index};
        from = middle + 1;
    }
}

static void mark_placed(planner *p, int index) {
    p->placed[index] = true;
    for (int from = 0, to = p->count;;) {
        int middle = from + (to - from) / 2;
        p->reach[middle] = PC_MAX(p->reach[middle], p->extents[index].last);
        if (middle == p->position[index])
            return;
        if (middle > p->position[index])
            to = middle;
        else
            from = middle + 1;
    }
}

static size_t end_of(const pc_extent *extent) {
    return (extent->offset + extent->size + PC_ARENA_ALIGNMENT - 1) / PC_ARENA_ALIGNMENT * PC_ARENA_ALIGNMENT;
}

static void place(planner *p, int index) {
    pc_extent *extent = &p->extents[index];
    p->neighbour_count = 0;
    find_neighbours(p, extent, 0, p->count);
    sort(p->neighbours, p->neighbour_count);
    for (int i = 0; i < p->neighbour_count; i++) {
        const pc_extent *other = &p->extents[p->neighbours[i].index];
        if (end_of(extent) <= other->offset)
            break;
        extent->offset = PC_MAX(extent->offset, end_of(other));
    }
    mark_placed(p, index);
}

static size_t place_all(planner *p, keyed *by_size) {
    for (int i = 0; i < p->count; i++) {
        p->extents[i].offset = 0;
        p->by_start[i] = (keyed){(size_t)p->extents[i].first, i};
        by_size[i] = (keyed){SIZE_MAX - p->extents[i].size, i};
        p->reach[i] = -1;
    }
    sort(p->by_start, p->count);
    sort(by_size, p->count);
    for (int i = 0; i < p->count; i++)
        p->position[p->by_start[i].index] = i;
    size_t total = 0;
    for (int i = 0; i < p->count && total <= MOST_BYTES; i++) {
        const pc_extent *extent = &p->extents[by_size[i].index];
        if (extent->size > MOST_BYTES)
            return SIZE_MAX;
        if (!extent->size)
            break;
        place(p, by_size[i].index);
        total = PC_MAX(total, end_of(extent));
    }
    return total;
}

pc_status pc_lay_out(pc_extent *extents, int count, size_t *total) {
    size_t n = (size_t)count;
    keyed *lists = pc_calloc(n, 3 * sizeof(keyed) + 2 * sizeof(int) + sizeof(bool));
    if (!lists)
        return pc_out_of_memory();
    int *numbers = (int *)(lists + 3 * n);
    planner p = {extents, lists, numbers, numbers + n, (bool *)(numbers + 2 * n), lists + n, count, 0};
    *total = place_all(&p, lists + 2 * n);
    pc_free(lists);
    return *total > MOST_BYTES ? pc_error(PRECAST_OUT_OF_MEMORY, "the request needs more memory than any machine has")
                               : NULL;
}
