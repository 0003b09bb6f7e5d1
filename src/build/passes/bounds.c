/* Gives each read of an integer tensor the bounds of what was stored there. Positions from a sort or a
 * NonZero then need no test for a negative index, and often no check at all. */
#include "build/passes/maps.h"
#include "ir/pool.h"

typedef struct interval {
    bool known;
    int64_t lo, hi;
} interval;

static pc_expr bound_read(void *user, pc_expr x) {
    const interval *intervals = user;
    if (x->op != PC_READ || !intervals[x->value.i].known)
        return x;
    /* A read whose guard fails gives 0. */
    const interval *stored = &intervals[x->value.i];
    return pc_make_access(PC_READ, x->type, (int)x->value.i, x->args, x->count, PC_MIN(stored->lo, 0),
                          PC_MAX(stored->hi, 0));
}

static void bound_step(pc_pass *pass, pc_step *step, void *user) {
    (void)pass;
    interval *intervals = user;
    if (step->kind == PC_STEP_MAP || step->kind == PC_STEP_SCATTER)
        pc_rewrite_step(step, PC_HAS_TENSOR, bound_read, intervals);
    if (pc_kind_of(step)->gives_positions) {
        const pc_shape *shape = &step->inputs.items[0]->shape;
        intervals[step->outputs.items[0]->id] = (interval){true, 0, shape->dims[shape->rank - 1]->hi - 1};
    }
    const pc_store *store = pc_plain_store(step);
    if (store && store->value->type == PC_INT && store->tensor->dtype != PRECAST_UINT64) {
        pc_expr stored = pc_narrow(store->tensor->dtype, store->value);
        intervals[store->tensor->id] = (interval){true, stored->lo, stored->hi};
    }
}

void pc_bound_indices(pc_pass *pass) {
    pc_each_step(pass, bound_step, PC_ARRAY(pass->arena, interval, pass->plan->tensors.count));
}
