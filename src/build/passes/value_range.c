/* Guesses from an expression's form whether its values pass float16's range, as squares, exponentials, long sums and
 * masks do. A wrong guess costs only speed, since narrowed stores are checked. */
#include <math.h>

#include "build/passes/precision.h"

enum {
    EXACT_COUNT = 2048, /* float16 holds every integer up to this */
    SHORT_SUM = 16,
};

typedef struct survey {
    const pc_plan *plan;
    bool (*is_out_of_range)(void *user, const pc_tensor *tensor);
    void *user;
    pc_table classes; /* by the id of a node; absent for PC_ORDINARY */
} survey;

static pc_value_range class_of(const survey *s, pc_expr x) {
    const pc_value_range *found = pc_table_get(&s->classes, &x->id, sizeof x->id);
    return found ? *found : PC_ORDINARY;
}

static bool is_bounded_function(pc_expr x) {
    return x->op == PC_SIN || x->op == PC_COS || x->op == PC_TANH || x->op == PC_ERF;
}

static bool is_capped(pc_expr x, double limit) {
    return x->op == PC_MINIMUM && pc_is_const(x->args[1]) && x->args[1]->value.f <= limit;
}

static pc_value_range classify_binary(const survey *s, pc_expr x) {
    pc_expr a = x->args[0], b = x->args[1];
    pc_value_range larger = PC_MAX(class_of(s, a), class_of(s, b));
    switch (x->op) {
    case PC_POW:
        return is_bounded_function(a) ? PC_ORDINARY : PC_OUT_OF_RANGE;
    case PC_MUL:
        if (a == b && !is_bounded_function(a))
            return PC_OUT_OF_RANGE;
        return larger == PC_COUNTING && !pc_is_host(b) ? PC_ORDINARY : larger;
    case PC_DIV: /* by anything but a constant, it normalises */
        return pc_is_host(b) ? class_of(s, a) : PC_ORDINARY;
    case PC_SUB: {
        bool is_fraction = b->op == PC_FLOOR || b->op == PC_CAST, is_elu = a->op == PC_EXP && pc_is_const(b);
        return is_fraction || is_elu ? PC_ORDINARY : larger;
    }
    case PC_MINIMUM:
        return is_capped(x, PC_HALF_MAX) && a->op == PC_MAXIMUM ? PC_ORDINARY : larger;
    case PC_ADD:
    case PC_MAXIMUM:
        return larger;
    default:
        return PC_ORDINARY;
    }
}

static pc_value_range classify(const survey *s, pc_expr x) {
    switch (x->op) {
    case PC_CONST:
        return fabs(x->value.f) > PC_HALF_MAX && !isinf(x->value.f) ? PC_OUT_OF_RANGE : PC_ORDINARY;
    case PC_READ:
        return s->is_out_of_range(s->user, pc_tensor_of(s->plan, x)) ? PC_OUT_OF_RANGE : PC_ORDINARY;
    case PC_CAST:
        if (x->args[0]->type == PC_INT)
            return x->args[0]->lo < -EXACT_COUNT || x->args[0]->hi > EXACT_COUNT ? PC_COUNTING : PC_ORDINARY;
        return class_of(s, x->args[0]);
    case PC_EXP:
        return is_capped(x->args[0], log(PC_HALF_MAX)) ? PC_ORDINARY : PC_OUT_OF_RANGE;
    case PC_SINH:
    case PC_COSH:
        return PC_OUT_OF_RANGE;
    case PC_REDUCE:
        return class_of(s, x->args[1]);
    case PC_SELECT:
        return PC_MAX(class_of(s, x->args[1]), class_of(s, x->args[2]));
    case PC_NARROW:
        return x->value.i == PRECAST_BFLOAT16 ? class_of(s, x->args[0]) : PC_ORDINARY;
    case PC_NEG:
    case PC_ABS:
        return class_of(s, x->args[0]);
    default:
        return x->op >= PC_ADD ? classify_binary(s, x) : PC_ORDINARY;
    }
}

static void note_class(void *user, pc_expr x) {
    static const pc_value_range classes[] = {PC_ORDINARY, PC_COUNTING, PC_OUT_OF_RANGE};
    survey *s = user;
    pc_value_range found = x->type >= PC_F32 ? classify(s, x) : PC_ORDINARY;
    if (found)
        pc_table_put(&s->classes, &x->id, sizeof x->id, &classes[found]);
}

static bool is_long_sum(pc_expr x) {
    return x->op == PC_REDUCE && (x->value.i == PC_ADD || x->value.i == PC_MUL) &&
           pc_typical(x->args[0]->args[0]) > SHORT_SUM;
}

pc_value_range pc_classify_value(pc_pass *pass, pc_expr value,
                                 bool (*is_out_of_range)(void *user, const pc_tensor *tensor), void *user) {
    survey s = {pass->plan, is_out_of_range, user, {.arena = pass->arena}};
    pc_visit(&value, 1, note_class, &s);
    return PC_MAX(class_of(&s, value), is_long_sum(value) ? PC_COUNTING : PC_ORDINARY);
}
