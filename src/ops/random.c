/* Random operators. A number is a hash of a seed and the element's position, so kernels keep no state. The seed
 * is the run's: a symbol, which reaches a CUDA graph as sizes do. A node with its own takes only the run's number. */
#include "ops/random.h"

#include <math.h>

#include "ops/common.h"
#include "ops/lowering.h"

pc_expr pc_mix_bits(pc_expr x) {
    static const uint64_t factors[] = {0xbf58476d1ce4e5b9U, 0x94d049bb133111ebU, 1};
    static const int shifts[] = {30, 27, 31};
    for (int i = 0; i < PC_COUNT(shifts); i++)
        x = pc_muli(pc_binary(PC_XOR, x, pc_binary(PC_SHR, x, pc_int(x->pool, shifts[i]))), (int64_t)factors[i]);
    return x;
}

static pc_expr run_seed(pc_lower *l) {
    pc_lowering *state = l->state;
    if (state->setup.evaluating)
        return pc_int(l->pool, state->setup.seed);
    if (!state->seed) {
        pc_scope *outermost = state->scope;
        while (outermost->parent)
            outermost = outermost->parent;
        state->seed = pc_new_symbol(l, outermost, PC_INT, INT64_MIN, INT64_MAX);
        l->plan->symbols.items[state->seed->value.i] = (pc_symbol_info){state->seed, "seed", -1, -1, .is_seed = true};
    }
    return state->seed;
}

/* Iterations differ by their occasion, and nodes without a seed also by their position. */
static pc_expr key_of(pc_lower *l, bool integer_seed) {
    const pc_walk *walk = l->state->walk;
    if (!pc_attr(l, "seed", integer_seed ? PC_ATTRIBUTE_INTS : PC_ATTRIBUTE_FLOATS))
        return pc_mix_bits(pc_binary(PC_XOR, run_seed(l), pc_inner_occasion(walk->occasion, walk->next - 1, NULL)));
    pc_expr seed = integer_seed ? pc_int(l->pool, pc_attr_int(l, "seed", 0))
                                : pc_bits(PRECAST_FLOAT32, pc_number(l->pool, PC_F32, pc_attr_float(l, "seed", 0)));
    pc_expr run = pc_mix_bits(pc_and(run_seed(l), pc_int(l->pool, PC_RUN_NUMBER_MASK)));
    return pc_mix_bits(pc_binary(PC_XOR, pc_binary(PC_XOR, seed, run), walk->occasion));
}

/* 64 random bits for each element of a map with this shape. */
static pc_expr random_bits(pc_lower *l, const pc_shape *shape, bool integer_seed) {
    pc_index index = pc_vars(shape);
    pc_expr position = pc_binary(PC_XOR, pc_ravel(l->pool, shape, index.at), key_of(l, integer_seed));
    return pc_mix_bits(pc_mix_bits(pc_binary(PC_XOR, position, pc_int(l->pool, (int64_t)0x9e3779b97f4a7c15U))));
}

/* A number in [0, 1) from the top of the bits. */
static pc_expr unit(pc_class type, pc_expr bits) {
    int digits = type == PC_F64 ? 53 : 24;
    return pc_scaled(pc_cast(type, pc_binary(PC_SHR, bits, pc_int(bits->pool, 64 - digits))), ldexp(1, -digits));
}

/* The variant says whether the result is like an input, or has attributes for its shape and type. */
static precast_dtype result_of(pc_lower *l, pc_shape *shape) {
    precast_dtype dtype = pc_attr_dtype(l, "dtype", l->variant ? pc_input(l, 0)->dtype : PRECAST_FLOAT32);
    if (!pc_is_float(dtype))
        pc_invalid(l, "the result must be of a floating type");
    const pc_attribute *sizes = pc_attr(l, "shape", PC_ATTRIBUTE_INTS);
    if (!l->variant && !sizes)
        pc_invalid(l, "the attribute 'shape' is missing");
    *shape = l->variant ? pc_input(l, 0)->shape : (pc_shape){0};
    for (int axis = 0; !l->variant && axis < sizes->count; axis++)
        pc_push_dim(l, shape, pc_as_dim(l, pc_int(l->pool, sizes->ints[axis]), "a size in the shape"));
    return dtype;
}

static void lower_uniform(pc_lower *l) {
    pc_shape shape;
    precast_dtype dtype = result_of(l, &shape);
    double low = pc_attr_float(l, "low", 0), high = pc_attr_float(l, "high", 1);
    pc_expr value = pc_shifted(pc_scaled(unit(pc_class_of(dtype), random_bits(l, &shape, false)), high - low), low);
    pc_output(l, 0, pc_emit_map(l, dtype, &shape, value));
}

/* By Box and Muller's transform. */
static void lower_normal(pc_lower *l) {
    pc_shape shape;
    precast_dtype dtype = result_of(l, &shape);
    pc_class type = pc_class_of(dtype);
    pc_expr bits = random_bits(l, &shape, false);
    pc_expr radius = pc_unary(PC_SQRT, pc_scaled(pc_unary(PC_LOG1P, pc_neg(unit(type, bits))), -2));
    pc_expr value = pc_mul(radius, pc_unary(PC_COS, pc_scaled(unit(type, pc_mix_bits(bits)), 2 * M_PI)));
    value = pc_shifted(pc_scaled(value, pc_attr_float(l, "scale", 1)), pc_attr_float(l, "mean", 0));
    pc_output(l, 0, pc_emit_map(l, dtype, &shape, value));
}

static void lower_bernoulli(pc_lower *l) {
    pc_tensor *x = pc_float_input(l, 0);
    precast_dtype dtype = pc_attr_dtype(l, "dtype", x->dtype);
    pc_expr chance = pc_at(l, x, pc_vars(&x->shape));
    pc_expr hit = pc_lt(unit(chance->type, random_bits(l, &x->shape, false)), chance);
    pc_output(l, 0, pc_emit_map(l, dtype, &x->shape, pc_cast(pc_class_of(dtype), hit)));
}

static void lower_multinomial(pc_lower *l) {
    pc_tensor *x = pc_with_rank(l, pc_float_input(l, 0), 2, 2, "the input");
    precast_dtype dtype = pc_attr_dtype(l, "dtype", PRECAST_INT32);
    pc_expr classes = x->shape.dims[1], last = pc_addi(classes, -1);
    pc_require_that(l, pc_le(pc_int(l->pool, 0), last), "there is no class to draw");
    pc_tensor *totals =
        pc_emit_scan(l, pc_emit_softmax(l, pc_emit_cast(l, x, PRECAST_FLOAT64), 1U << 1, false), 1, PC_ADD);
    pc_shape shape = PC_SHAPE(x->shape.dims[0], pc_int(l->pool, pc_attr_count(l, "sample_size", 1)));
    pc_expr row = pc_vars(&shape).at[0], k = pc_reduce_var(classes);
    pc_expr drawn = pc_mul(unit(PC_F64, random_bits(l, &shape, false)), pc_at(l, totals, PC_INDEX(row, last)));
    pc_expr passed = pc_reduce(PC_ADD, k, pc_cast(PC_INT, pc_le(pc_at(l, totals, PC_INDEX(row, k)), drawn)));
    pc_output(l, 0, pc_emit_map(l, dtype, &shape, pc_cast(pc_class_of(dtype), pc_min(passed, last))));
}

static void lower_dropout(pc_lower *l) {
    pc_tensor *x = pc_float_input(l, 0);
    pc_expr training = pc_optional_input(l, 2) ? pc_cast(PC_BOOL, pc_only(l, pc_numeric_input(l, 2))) : NULL;
    if (!training || pc_is_int(training, 0)) {
        pc_output(l, 0, x);
        if (pc_wants_output(l, 1))
            pc_output(l, 1, pc_emit_fill(l, l->opset < 10 ? x->dtype : PRECAST_BOOL, x->shape, 1));
        return;
    }
    pc_expr value = pc_at(l, x, pc_vars(&x->shape)), zero = pc_like(value, 0);
    pc_expr ratio =
        pc_optional_input(l, 1) ? pc_cast(value->type, pc_only(l, pc_float_input(l, 1))) : pc_like(value, 0.5);
    ratio = pc_select(training, ratio, zero);
    pc_expr kept = pc_le(ratio, unit(value->type, random_bits(l, &x->shape, true)));
    value = pc_select(kept, pc_div(value, pc_sub(pc_like(value, 1), ratio)), zero);
    pc_output(l, 0, pc_emit_map(l, x->dtype, &x->shape, value));
    pc_output(l, 1, pc_emit_map(l, PRECAST_BOOL, &x->shape, kept));
}

const pc_operator pc_random_operators[] = {
    {"Bernoulli", lower_bernoulli},
    {"Dropout", lower_dropout},
    {"Multinomial", lower_multinomial},
    {"RandomNormal", lower_normal, false},
    {"RandomNormalLike", lower_normal, true},
    {"RandomUniform", lower_uniform, false},
    {"RandomUniformLike", lower_uniform, true},
    {0},
};
