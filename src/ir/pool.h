/* What the files that implement expr.h share. */
#ifndef PC_IR_POOL_H
#define PC_IR_POOL_H

#include "ir/expr.h"

/* A reduction's variable has an *open* id while its body is being made, and then a *closed* one that
 * depends only on how deeply reductions nest inside it, so that equal reductions are one node. */
enum { PC_FIRST_OPEN_VAR = PC_STEP_VARS, PC_FIRST_CLOSED_VAR = 48, PC_VAR_IDS = 64 };

enum { PC_MAX_ARGS = PRECAST_MAX_RANK + 1 };

struct pc_pool {
    pc_arena *arena;
    pc_expr *slots; /* the interned nodes: open addressing, at most half full */
    size_t capacity;
    int size;

    int64_t opened[PC_FIRST_CLOSED_VAR]; /* when each open variable was handed out; 0 if it is free */
    int64_t clock;
    struct pc_memo *idle_memos;
    PC_VEC(uint32_t) input_axes; /* for each input with several dynamic axes, a bit for each one's symbol */
};

/* The node exactly as given, with bounds worked out from its arguments. */
pc_expr pc_intern(pc_pool *pool, pc_op op, pc_class type, pc_scalar value, const pc_expr *args, int count);
/* A symbol or tensor element, whose bounds are part of its identity. */
pc_expr pc_intern_bounded(pc_pool *pool, pc_op op, pc_class type, pc_scalar value, const pc_expr *args, int count,
                          int64_t lo, int64_t hi);
/* A tensor element, simplified. */
pc_expr pc_make_access(pc_op op, pc_class type, int tensor, const pc_expr *args, int count, int64_t lo, int64_t hi);
/* An operation on one or two arguments, or the constant that its bounds pin it to. */
pc_expr pc_node_of(pc_op op, pc_class type, pc_expr a, pc_expr b);

bool pc_well_formed(pc_op op, pc_class type, pc_scalar value, const pc_expr *args, int count);

/* Sets `lo`, `hi` and `is_size`. */
void pc_bound_node(struct pc_expr_node *node);
/* Then sets an integer's `scale` and `axes`. */
void pc_scale_node(struct pc_expr_node *node);

/* The one order of the operands of commutative operations: outer variables first, constants last. */
int pc_compare_exprs(pc_expr a, pc_expr b);

/* Whether an integer's value is the true one, with no wrap-around on the way. */
static inline bool pc_never_wraps(pc_expr x) {
    return x->is_size || (x->lo > INT64_MIN / 4 && x->hi < INT64_MAX / 4);
}

/* For what a rewrite of `size` makes anew: whether a * b surely fits if that does, and whether `x` may not. */
bool pc_product_fits(pc_expr a, pc_expr b, pc_expr size);
bool pc_outgrows(pc_expr x, pc_expr size);

/* Integer operations in normal form. */
pc_expr pc_integer_add(pc_expr a, pc_expr b);
pc_expr pc_integer_mul(pc_expr a, pc_expr b);
pc_expr pc_integer_div(pc_expr a, pc_expr b);
pc_expr pc_integer_mod(pc_expr a, pc_expr b);
pc_expr pc_integer_compare(pc_op op, pc_expr a, pc_expr b);
/* Whether a <= b can be shown for all values. */
bool pc_proves_le(pc_expr a, pc_expr b);

#endif
