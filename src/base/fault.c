#include "base/fault.h"

#include <stdatomic.h>

static atomic_llong countdown[PC_FAULT_KINDS];

void pc_fault_arm(pc_fault_kind kind, int64_t n) {
    atomic_store(&countdown[kind], n);
}

bool pc_fault_pending(pc_fault_kind kind) {
    return atomic_load_explicit(&countdown[kind], memory_order_relaxed) > 0;
}

bool pc_fault_strikes(pc_fault_kind kind) {
    return pc_fault_pending(kind) && atomic_fetch_sub(&countdown[kind], 1) == 1;
}
