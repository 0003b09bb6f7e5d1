#include "base/budget.h"

#include <stdatomic.h>

#include "base/memory.h"

/* An open budget counts one byte more than was taken, so whoever brings the count to 0 frees it. */
enum { WHILE_OPEN = 1 };

struct pc_budget {
    size_t limit, wanted;
    atomic_size_t count;
};

pc_status pc_budget_open(size_t limit, pc_budget **budget) {
    *budget = pc_calloc(1, sizeof **budget);
    if (!*budget)
        return pc_out_of_memory();
    (*budget)->limit = limit;
    atomic_init(&(*budget)->count, WHILE_OPEN);
    return NULL;
}

void pc_budget_close(pc_budget *budget) {
    pc_budget_give(budget, WHILE_OPEN);
}

void pc_budget_set_limit(pc_budget *budget, size_t limit) {
    budget->limit = limit;
    budget->wanted = 0;
}

size_t pc_budget_held(const pc_budget *budget) {
    return budget ? atomic_load(&budget->count) - WHILE_OPEN : 0;
}

bool pc_budget_take(pc_budget *budget, size_t bytes) {
    if (!budget)
        return true;
    size_t held = pc_budget_held(budget);
    if (held > budget->limit || bytes > budget->limit - held) {
        budget->wanted = held + PC_MIN(bytes, SIZE_MAX - held);
        return false;
    }
    atomic_fetch_add(&budget->count, bytes);
    return true;
}

void pc_budget_give(pc_budget *budget, size_t bytes) {
    if (budget && bytes && atomic_fetch_sub(&budget->count, bytes) == bytes)
        pc_free(budget);
}

size_t pc_budget_wanted(const pc_budget *budget) {
    return budget ? budget->wanted : 0;
}
