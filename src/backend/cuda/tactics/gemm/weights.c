/* A product's weights: how they are widened where they are stored in another type, and when they are prefetched. */
#include "backend/cuda/tactics/gemm/gemm.h"

static const pc_matmul *packing_of(const pc_gemm *product) {
    static const pc_matmul none = {0};
    return pc_has_packed_weights(product->step) ? &product->step->matmul : &none;
}

int pc_weight_group(const pc_gemm *product, int most) {
    const pc_matmul *packing = packing_of(product);
    const bool varies = packing->scale || (packing->zero && !pc_is_const(packing->zero));
    while (varies && packing->block % most)
        most /= 2;
    return most;
}

int pc_widening_group(const pc_gemm *product) {
    const int in_a_vector = 128 / pc_dtype_bits(product->code);
    if (pc_has_packed_weights(product->step))
        return pc_weight_group(product, PC_MIN(in_a_vector, PC_GEMM_ROW_BYTES / product->element_bytes));
    /* Half a vector asks no more of the sizes than float32 weights would. */
    const pc_expr run = product->rank ? product->channels : product->depth;
    return pc_divisor(run) % in_a_vector ? in_a_vector / 2 : in_a_vector;
}

static precast_dtype loaded_dtype(const pc_gemm *product, pc_expr factor) {
    return factor && factor->op == PC_LOAD ? pc_tensor_of(product->offer->plan, factor)->dtype : PRECAST_UNDEFINED;
}

static int loaded_bytes(const pc_gemm *product, pc_expr factor) {
    const precast_dtype dtype = loaded_dtype(product, factor);
    return dtype ? (int)precast_dtype_size(dtype) : 0;
}

int pc_scale_bytes(const pc_gemm *product) {
    return loaded_bytes(product, packing_of(product)->scale);
}

int pc_zero_bytes(const pc_gemm *product) {
    return loaded_bytes(product, packing_of(product)->zero);
}

double pc_weight_bytes(const pc_gemm *product) {
    const int factors = pc_scale_bytes(product) + pc_zero_bytes(product);
    return pc_dtype_bits(product->code) / 8.0 + (factors ? factors / (double)packing_of(product)->block : 0);
}

/* Each half of an H100's 50 MB keeps its own copy of what its multiprocessors read. */
bool pc_weights_fit_cache(const pc_gemm *product) {
    const double most_bytes = 20 << 20;
    return (double)product->b.lines->hi * (double)product->depth->hi * pc_weight_bytes(product) <= most_bytes;
}

/* While large weights stream past few rows, memory has no time to spare, and the next kernel is loading its own. */
pc_tensor *pc_weights_to_prefetch(const pc_gemm *product, int reach, int64_t *bytes) {
    *bytes = 0;
    return pc_weights_fit_cache(product) ? pc_next_weights(product->offer, reach, bytes) : NULL;
}

/* Whether every code less its zero is an integer that a 16-bit float holds, even beside the bias of the conversion. */
static bool has_whole_zeros(const pc_gemm *product) {
    const pc_expr zero = packing_of(product)->zero;
    if (!zero || pc_is_float(product->code))
        return !zero;
    if (pc_is_const(zero) && zero->type >= PC_F32)
        return zero->value.f >= -128 && zero->value.f <= 255 && zero->value.f == (int)zero->value.f;
    return zero->type == PC_INT && zero->lo >= -128 && zero->hi <= 255;
}

static void write_factor(pc_writer *w, const pc_gemm *product, const char *name, pc_expr factor, int group, int width) {
    const pc_expr first = pc_muli(pc_var(PC_VAR_DEPTH, pc_ceil_divi(product->depth, group)), group);
    const pc_signature signature = {name, {PC_VAR_COLUMN, PC_VAR_DEPTH}, 2, PC_VAR_DEPTH, width};
    pc_write_values(w, &signature, pc_substitute_var(pc_cast(PC_F32, factor), PC_VAR_DEPTH, first), false);
}

void pc_write_weights(pc_writer *w, const pc_gemm *product, int group, int width) {
    const pc_matmul *packing = packing_of(product);
    pc_write_type(w, "Code", product->code);
    pc_write_define(w, "CODE_BITS", pc_dtype_bits(product->code));
    pc_write_define(w, "GROUP", group);
    pc_write_define(w, "WHOLE_ZEROS", has_whole_zeros(product));
    pc_write_define(w, "SCALED", packing->scale != NULL);
    pc_write_define(w, "EXACT_SCALES", loaded_dtype(product, packing->scale) == product->dtype);
    write_factor(w, product, "scale", packing->scale ? packing->scale : pc_int(product->pool, 1), group, width);
    write_factor(w, product, "zero", packing->zero ? packing->zero : pc_int(product->pool, 0), group, width);
}
