/* Weights that are stored in another type than they are multiplied in: packed, or 16-bit under float32 rows. */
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

pc_tensor *pc_scales_of(const pc_gemm *product) {
    const pc_expr scale = packing_of(product)->scale;
    return scale && scale->op == PC_LOAD ? pc_tensor_of(product->offer->plan, scale) : NULL;
}

double pc_weight_bytes(const pc_gemm *product) {
    const pc_tensor *scales = pc_scales_of(product);
    const double scale_bits = scales ? pc_dtype_bits(scales->dtype) / (double)packing_of(product)->block : 0;
    return (pc_dtype_bits(product->code) + scale_bits) / 8;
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
    const pc_tensor *scales = pc_scales_of(product);
    pc_write_type(w, "Code", product->code);
    pc_write_define(w, "CODE_BITS", pc_dtype_bits(product->code));
    pc_write_define(w, "GROUP", group);
    pc_write_define(w, "WHOLE_ZEROS", has_whole_zeros(product));
    pc_write_define(w, "SCALED", packing->scale != NULL);
    pc_write_define(w, "EXACT_SCALES", scales && scales->dtype == product->dtype);
    write_factor(w, product, "scale", packing->scale ? packing->scale : pc_int(product->pool, 1), group, width);
    write_factor(w, product, "zero", packing->zero ? packing->zero : pc_int(product->pool, 0), group, width);
}
