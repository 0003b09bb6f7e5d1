/* Gives products their operands as codes: both of them where it can, and otherwise a matmul's weights alone. */
#include "build/passes/codes.h"
#include "build/passes/conclude.h"

enum {
    VECTOR_CODES = 16,    /* the 8-bit codes of one wide load */
    EXACT_FLOAT_SUM = 256 /* the products of two codes whose sum is sure to be exact in float32 */
};

static bool is_fixed_expr(pc_pass *pass, pc_expr x) {
    pc_exprs reads = pc_find_all(pass, x, PC_READ);
    for (int i = 0; i < reads.count; i++)
        if (!pc_usage_of(pass, pc_tensor_of(pass->plan, reads.items[i]))->fixed)
            return false;
    return !(x->flags & ~PC_HAS_TENSOR);
}

static bool is_fp8(precast_dtype dtype) {
    return dtype == PRECAST_FLOAT8_E4M3FN || dtype == PRECAST_FLOAT8_E5M2;
}

static bool has_no_zero(const pc_coded *c) {
    return c->zero == pc_like(c->zero, 0);
}

static bool is_among_codes(const pc_coded *c) {
    return c->zero->type == PC_INT && c->zero->lo >= pc_dtype_lowest(c->dtype).i &&
           c->zero->hi <= pc_dtype_highest(c->dtype).i;
}

static pc_expr equals(void *user, pc_expr element) {
    return pc_eq(element, *(pc_expr *)user);
}

static pc_expr read_if_uniform(void *user, pc_expr x) {
    pc_pass *pass = user;
    const pc_tensor *tensor = x->op == PC_READ ? pc_tensor_of(pass->plan, x) : NULL;
    if (!tensor || !x->vars || !pc_is_int(x->args[0], true) || !pc_usage_of(pass, tensor)->fixed ||
        pc_typical_elements(&tensor->shape) == 0)
        return x;
    pc_index origin;
    for (int axis = 0; axis < tensor->shape.rank; axis++)
        origin.at[axis] = pc_int(pass->pool, 0);
    pc_expr first = pc_const(pass->pool, x->type, pc_measure(pass, pc_element(pass, tensor, origin.at)));
    return pc_conclude(pass, pc_all(pass, tensor, equals, &first), "the zero points are all as they were") ? first : x;
}

/* Files give each channel a zero point even where all are the same. Bit fields are left as they are. */
static void settle_zero(pc_pass *pass, pc_coded *c) {
    if (c->zero->op != PC_AND)
        c->zero = pc_rewrite(c->zero, PC_HAS_TENSOR, 0, read_if_uniform, pass);
}

static bool find_operand(pc_pass *pass, const pc_step *step, int which, pc_coded *coded) {
    pc_expr x = which ? step->matmul.b : step->matmul.a;
    if (step->kind == PC_STEP_CONV) {
        const pc_tensor *tensor = step->inputs.items[which];
        x = pc_element(pass, tensor, pc_index_of_domain(&tensor->shape).at);
    }
    if (!pc_find_coded(pass, step, x, coded))
        return false;
    settle_zero(pass, coded);
    return true;
}

static void take_work(pc_pass *pass, pc_step *step, const pc_coded *coded) {
    for (int i = 0; i < coded->maps.count; i++)
        pc_add_nodes(pass, step, coded->maps.items[i]);
}

static bool sums_integers(const pc_step *step) {
    return step->kind == PC_STEP_MATMUL ? step->matmul.a->type == PC_INT : pc_is_integer(step->inputs.items[0]->dtype);
}

/* ---- Both operands ---- */

static bool has_narrow_groups(const pc_step *step) {
    return step->kind == PC_STEP_CONV && step->conv.groups > 1 &&
           pc_divisor(step->inputs.items[1]->shape.dims[step->conv.rank + 1]) % VECTOR_CODES;
}

/* NULL if the product can be of the bare codes. */
static const char *why_not_codes(pc_pass *pass, const pc_step *step, const pc_coded *a, const pc_coded *b) {
    bool conv = step->kind == PC_STEP_CONV, exact = sums_integers(step);
    uint64_t along_a = a->zero->vars | a->scale->vars, along_b = b->zero->vars | b->scale->vars;
    if (is_fp8(a->dtype) && is_fp8(b->dtype)) {
        if (!pass->setup->has_fp8)
            return "the device does not multiply 8-bit floats";
        if (!has_no_zero(a) || !has_no_zero(b))
            return "its 8-bit floats have zero points";
    } else if (!pc_is_integer(a->dtype) || !pc_is_integer(b->dtype) ||
               (!exact && (!pc_is_byte_code(a->dtype) || !pc_is_byte_code(b->dtype)))) {
        return "no kernel multiplies codes of these two types";
    } else if (!is_among_codes(a) || !is_among_codes(b)) {
        return "its zero points are not codes";
    } else if (exact ? step->stores.items[0].tensor->dtype != PRECAST_INT32 : pc_depth_of(step)->lo > PC_LONGEST_SUM) {
        return "its sums may pass 32 bits";
    }
    if (conv ? along_a || along_b & ~PC_VAR_BIT(0) : (along_a | along_b) & PC_VAR_BIT(PC_VAR_DEPTH))
        return "a scale or zero point changes along the sum";
    if (conv && !pc_shape_is_static(&step->inputs.items[1]->shape))
        return "its weights have no fixed shape";
    if (has_narrow_groups(step) && (!exact || pc_depth_of(step)->hi <= EXACT_FLOAT_SUM))
        return "its groups are not multiples of 16 channels";
    return NULL;
}

/* Codes less their zero points are exact in every floating type of a product, and so are short sums of them. */
static void convolve_in_floats(pc_pass *pass, pc_step *step, pc_steps *before) {
    for (int i = 0; i < 2; i++) {
        const pc_tensor *whole = step->inputs.items[i];
        pc_expr value = pc_cast(PC_F32, pc_element(pass, whole, pc_index_of_domain(&whole->shape).at));
        step->inputs.items[i] = pc_new_map(pass, before, PRECAST_FLOAT32, &whole->shape, value);
    }
    pc_store *store = &step->stores.items[0];
    store->value = pc_replace(store->value, pc_acc(pass->pool, PC_INT), pc_cast(PC_INT, pc_acc(pass->pool, PC_F32)));
}

/* ---- Weights alone ---- */

static pc_expr at_depth(pc_expr x, pc_expr depth) {
    return pc_substitute_var(x, PC_VAR_DEPTH, depth);
}

pc_expr pc_store_by_block(pc_pass *pass, pc_steps *steps, const pc_step *matmul, precast_dtype dtype, pc_expr x,
                          int64_t block) {
    pc_expr which = pc_var(PC_VAR_DEPTH, pc_ceil_divi(matmul->matmul.depth, block));
    x = at_depth(x, pc_muli(which, block));
    pc_expr stored = pc_materialize(pass, steps, dtype, x, &PC_SHAPE(pc_column_var(matmul), which));
    return pc_element(pass, pc_tensor_of(pass->plan, stored),
                      (pc_expr[]){pc_column_var(matmul), pc_divi(pc_depth_var(matmul), block)});
}

/* The longest stretch of the depth that shares a scale and a zero point; 1 if their indices show none. */
static int64_t find_block(pc_pass *pass, const pc_step *step, const pc_coded *b) {
    enum { INSIDE = PC_VAR_DEPTH + 1 };
    pc_expr both = pc_add(b->scale, pc_cast(PC_F32, b->zero)), depth = step->matmul.depth;
    if (!pc_uses_var(both, PC_VAR_DEPTH))
        return depth->value.i;
    int64_t block = 1;
    pc_exprs divisions = pc_find_all(pass, both, PC_DIV);
    for (int i = 0; i < divisions.count; i++) {
        pc_expr size = divisions.items[i]->args[1];
        if (size->type != PC_INT || !pc_is_const(size) || size->value.i <= block)
            continue;
        pc_expr k = pc_add(pc_mul(pc_var(PC_VAR_DEPTH, pc_ceil_div(depth, size)), size), pc_var(INSIDE, size));
        block = pc_uses_var(at_depth(both, k), INSIDE) ? block : size->value.i;
    }
    return block;
}

/* The byte whose two halves these are, or NULL. */
static pc_expr byte_of(pc_expr low, pc_expr high) {
    if (low->op != PC_AND || high->op != PC_AND || !pc_is_int(low->args[1], 15) || !pc_is_int(high->args[1], 15))
        return NULL;
    pc_expr first = low->args[0], second = high->args[0];
    bool halves = first->op == PC_SHR && second->op == PC_SHR && first->args[0] == second->args[0] &&
                  pc_is_int(first->args[1], 0) && pc_is_int(second->args[1], 4);
    return halves && first->args[0]->op == PC_READ ? first->args[0] : NULL;
}

static pc_expr pack_pairs(pc_pass *pass, const pc_step *step, pc_expr code, pc_steps *steps) {
    pc_expr first = pc_muli(pc_var(PC_VAR_DEPTH, pc_divi(step->matmul.depth, 2)), 2);
    pc_expr low = at_depth(code, first), high = at_depth(code, pc_addi(first, 1)), byte = byte_of(low, high);
    byte = at_depth(byte ? byte : pc_add(low, pc_muli(high, 16)), pc_divi(pc_depth_var(step), 2));
    return pc_store_by_block(pass, steps, step, PRECAST_UINT8, byte, 2);
}

/* The type of the file's own numbers. */
static precast_dtype float_dtype(const pc_pass *pass, pc_expr x) {
    precast_dtype dtype = x->op == PC_READ ? pc_tensor_of(pass->plan, x)->dtype : PRECAST_FLOAT32;
    return pc_is_half(dtype) ? dtype : PRECAST_FLOAT32;
}

static precast_dtype zero_dtype(const pc_pass *pass, pc_expr zero) {
    if (zero->type == PC_INT && zero->lo >= 0 && zero->hi <= UINT8_MAX)
        return PRECAST_UINT8;
    return zero->type == PC_INT && zero->lo >= INT8_MIN && zero->hi <= INT8_MAX ? PRECAST_INT8
                                                                                : float_dtype(pass, zero);
}

/* NULL if the matmul's weights can stay packed. */
static const char *why_not_packed(pc_pass *pass, const pc_step *step, const pc_coded *b) {
    pc_expr all = pc_mul(pc_sub(pc_cast(PC_F32, b->code), pc_cast(PC_F32, b->zero)), b->scale);
    int bits = pc_dtype_bits(b->dtype);
    if (!is_fixed_expr(pass, all) || pc_uses_var(all, PC_VAR_BATCH) || !pc_is_const(step->matmul.depth) ||
        !pc_is_const(step->domain.dims[PC_VAR_COLUMN]))
        return "its second operand is not one constant matrix";
    if (pc_is_float(b->dtype) ? !is_fp8(b->dtype) : bits < 4)
        return "no kernel reads codes of this type";
    if (step->matmul.depth->value.i * bits % (8 * VECTOR_CODES))
        return "the codes of a column do not fill a multiple of 16 bytes";
    return find_block(pass, step, b) % VECTOR_CODES ? "its blocks are not multiples of 16 codes" : NULL;
}

static void pack(pc_pass *pass, pc_step *step, pc_coded *b, pc_steps *steps) {
    pc_matmul *m = &step->matmul;
    m->block = PC_MIN(find_block(pass, step, b), m->depth->value.i);
    if (b->dtype == PRECAST_INT4) {
        b->code = pc_addi(b->code, 8);
        b->zero = pc_add(b->zero, pc_like(b->zero, 8));
    }
    m->code = pc_dtype_bits(b->dtype) == 4 ? PRECAST_UINT4 : b->dtype;
    m->b = m->code == PRECAST_UINT4 ? pack_pairs(pass, step, b->code, steps)
                                    : pc_store_by_block(pass, steps, step, m->code, b->code, 1);
    if (pc_is_const(b->zero)) {
        m->zero = has_no_zero(b) ? NULL : pc_cast(PC_F32, b->zero);
    } else {
        precast_dtype dtype = zero_dtype(pass, b->zero);
        m->zero = pc_store_by_block(pass, steps, step, dtype, pc_cast(pc_class_of(dtype), b->zero), m->block);
    }
    if (pc_uses_var(b->scale, PC_VAR_DEPTH)) {
        m->scale = pc_store_by_block(pass, steps, step, float_dtype(pass, b->scale), b->scale, m->block);
    } else {
        pc_expr acc = pc_acc(pass->pool, PC_F32), *value = &step->stores.items[0].value;
        *value = pc_replace(*value, acc, pc_mul(acc, b->scale));
    }
}

/* ---- The choice ---- */

static void note_attention(pc_pass *pass, pc_step *step) {
    pc_coded keys;
    if (pc_find_coded(pass, step, step->attention.k, &keys))
        step->float_reason = "attention multiplies floats";
}

static void choose(pc_pass *pass, pc_step *step, pc_steps *before, pc_steps *after) {
    (void)after;
    if (step->kind == PC_STEP_ATTENTION)
        note_attention(pass, step);
    if ((step->kind != PC_STEP_MATMUL && step->kind != PC_STEP_CONV) || step->stores.count != 1 ||
        pc_is_int(pc_depth_of(step), 0) || pc_is_fixed(pass, step))
        return;
    pc_coded a, b;
    bool has_a = find_operand(pass, step, 0, &a), has_b = find_operand(pass, step, 1, &b);
    const char *reason = has_a && has_b ? why_not_codes(pass, step, &a, &b)
                         : has_a        ? "its second operand is not quantised"
                                        : "its first operand is not quantised";
    if (!reason) {
        pc_multiply_codes(pass, step, &a, &b, before);
        take_work(pass, step, &a);
        take_work(pass, step, &b);
        return;
    }
    if (sums_integers(step)) {
        if (!has_a || !has_b || !has_narrow_groups(step) || pc_depth_of(step)->hi > EXACT_FLOAT_SUM)
            return;
        convolve_in_floats(pass, step, before);
    } else if (has_b && step->kind == PC_STEP_MATMUL) {
        const char *unpacked = why_not_packed(pass, step, &b);
        reason = has_a ? reason : unpacked;
        if (!unpacked) {
            pack(pass, step, &b, before);
            take_work(pass, step, &b);
        }
    }
    step->float_reason = has_a || has_b ? reason : NULL;
}

void pc_type_operands(pc_pass *pass) {
    pc_index_usage(pass);
    pc_edit_steps(pass, choose);
}
