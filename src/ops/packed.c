/* Codes that are packed more tightly than their tensor's type. */
#include "ops/common.h"

#include <string.h>

/* `width` bits of an integer, from bit `first`. */
static pc_expr bit_field(pc_expr x, pc_expr first, int width) {
    return pc_and(pc_binary(PC_SHR, x, first), pc_int(x->pool, ((int64_t)1 << width) - 1));
}

static pc_tensor *byte_input(pc_lower *l, int index) {
    return pc_input_of_type(l, index, PRECAST_UINT8);
}

/* ---- Pack and Unpack ---- */

/* `digits` codes in base `radix` make a group, which takes `width` bits of words of `word` bits. */
typedef struct packing {
    int64_t radix, digits, width, word;
} packing;

static packing packing_of(pc_lower *l, precast_dtype word) {
    if (word != PRECAST_UINT8 && word != PRECAST_UINT32)
        pc_invalid(l, "the words are %s, but must be uint8 or uint32", precast_dtype_name(word));
    packing p = {.digits = 1, .word = pc_dtype_bits(word)};
    if (pc_attr(l, "bits", PC_ATTRIBUTE_INTS)) {
        int64_t bits = pc_attr_count(l, "bits", 0);
        p.radix = bits <= 8 ? 1 << bits : 0;
    } else {
        p.radix = pc_attr_count(l, "radix", 0);
        p.digits = pc_attr_count(l, "group_size", 0);
    }
    if (p.radix < 2 || p.radix > 256)
        pc_invalid(l, "a code must have from 2 to 256 values");
    int64_t values = 1;
    for (int64_t i = 0; i < p.digits; i++)
        if (__builtin_mul_overflow(values, p.radix, &values))
            pc_invalid(l, "a group does not fit in 63 bits");
    p.width = 64 - __builtin_clzll((uint64_t)values - 1);
    return p;
}

static pc_expr word_count(const packing *p, pc_expr codes) {
    return pc_ceil_divi(pc_muli(pc_ceil_divi(codes, p->digits), p->width), p->word);
}

/* Regroups the bits along an axis from items of `from` bits into `count` items of `to` bits. */
static pc_tensor *emit_regrouped(pc_lower *l, const pc_tensor *x, int axis, int64_t from, int64_t to, pc_expr count,
                                 precast_dtype dtype) {
    pc_shape shape = x->shape;
    shape.dims[axis] = count;
    pc_index index = pc_vars(&shape);
    pc_expr k = pc_reduce_var(pc_int(l->pool, to)), position = pc_add(pc_muli(index.at[axis], to), k);
    index.at[axis] = pc_divi(position, from);
    pc_expr item = pc_at_if(l, x, index, pc_lt(index.at[axis], x->shape.dims[axis]));
    pc_expr bit = pc_binary(PC_SHL, bit_field(item, pc_modi(position, from), 1), k);
    return pc_emit_map(l, dtype, &shape, pc_reduce(PC_ADD, k, bit));
}

static void lower_pack(pc_lower *l) {
    pc_tensor *x = byte_input(l, 0);
    precast_dtype dtype = pc_attr_dtype(l, "output_type", PRECAST_UINT8);
    packing p = packing_of(l, dtype);
    int axis = pc_axis(l, pc_attr_int(l, "axis", -1), x->shape.rank);
    pc_expr size = x->shape.dims[axis];
    pc_shape shape = x->shape;
    shape.dims[axis] = pc_ceil_divi(size, p.digits);
    pc_index index = pc_vars(&shape);
    pc_expr k = pc_reduce_var(pc_int(l->pool, p.digits));
    index.at[axis] = pc_add(pc_muli(index.at[axis], p.digits), k);
    pc_expr term =
        pc_mul(pc_at_if(l, x, index, pc_lt(index.at[axis], size)), pc_binary(PC_POW, pc_int(l->pool, p.radix), k));
    pc_tensor *groups = pc_emit_map(l, PRECAST_INT64, &shape, pc_reduce(PC_ADD, k, term));
    pc_output(l, 0, emit_regrouped(l, groups, axis, p.width, p.word, word_count(&p, size), dtype));
}

static void lower_unpack(pc_lower *l) {
    pc_tensor *x = pc_input(l, 0);
    packing p = packing_of(l, x->dtype);
    int axis = pc_axis(l, pc_attr_int(l, "axis", -1), x->shape.rank);
    pc_shape shape = x->shape;
    pc_expr count = shape.dims[axis] = pc_as_dim(l, pc_host_value(l, pc_integer_input(l, 1)), "the count");
    pc_require_equal(l, x->shape.dims[axis], word_count(&p, count), "the numbers of words");
    pc_tensor *groups = emit_regrouped(l, x, axis, p.word, p.width, pc_ceil_divi(count, p.digits), PRECAST_INT64);
    pc_index index = pc_vars(&shape);
    pc_expr place = pc_binary(PC_POW, pc_int(l->pool, p.radix), pc_modi(index.at[axis], p.digits));
    index.at[axis] = pc_divi(index.at[axis], p.digits);
    pc_output(l, 0, pc_emit_map(l, PRECAST_UINT8, &shape, pc_modi(pc_div(pc_at(l, groups, index), place), p.radix)));
}

/* ---- MatMulNBits ---- */

static int code_bits(pc_lower *l) {
    int bits = (int)pc_attr_count(l, "bits", 4);
    if (bits != 2 && bits != 4 && bits != 8)
        pc_unsupported(l, "codes of %d bits are not supported", bits);
    return bits;
}

/* Code `position` of a row, for a tensor of `rows` rows of `length` codes, each filled up to whole bytes. */
static pc_expr packed_code(pc_lower *l, const pc_tensor *x, pc_expr rows, pc_expr length, int bits, pc_expr row,
                           pc_expr position) {
    int each = 8 / bits;
    pc_expr bytes = pc_ceil_divi(length, each);
    pc_require_equal(l, pc_shape_elements(l->pool, &x->shape), pc_mul(rows, bytes), "the numbers of packed bytes");
    pc_expr byte = pc_at_offset(l, x, pc_add(pc_mul(row, bytes), pc_divi(position, each)));
    return bit_field(byte, pc_muli(pc_modi(position, each), bits), bits);
}

static pc_expr block_value(pc_lower *l, int input, pc_expr rows, pc_expr blocks, pc_expr row, pc_expr block) {
    pc_tensor *values = pc_float_input(l, input);
    pc_require_equal(l, pc_shape_elements(l->pool, &values->shape), pc_mul(rows, blocks), "the numbers of blocks");
    return pc_cast(PC_F32, pc_at_offset(l, values, pc_add(pc_mul(row, blocks), block)));
}

static void lower_matmul_nbits(pc_lower *l) {
    if (pc_attr_int(l, "weight_prepacked", 0))
        pc_unsupported(l, "its weights are packed for ONNX Runtime's own kernels; quantise without 'weight_prepacked'");
    pc_tensor *a = pc_float_input(l, 0);
    int64_t size = pc_attr_count(l, "block_size", 0), depth = pc_attr_count(l, "K", 0);
    int bits = code_bits(l);
    pc_expr columns = pc_int(l->pool, pc_attr_count(l, "N", 0)), blocks = pc_int(l->pool, (depth + size - 1) / size);
    pc_shape shape = PC_SHAPE(pc_int(l->pool, depth), columns);
    pc_index i = pc_vars(&shape);
    pc_expr block = pc_divi(i.at[0], size), zero_point = pc_number(l->pool, PC_F32, 1 << (bits - 1));
    if (pc_optional_input(l, 4)) {
        pc_tensor *groups = pc_with_shape(l, pc_integer_input(l, 4), PC_SHAPE(shape.dims[0]), "the group indices");
        block = pc_position(l, pc_at(l, groups, i), blocks, &shape, false);
    }
    if (pc_optional_input(l, 3))
        zero_point = pc_is_float(pc_input(l, 3)->dtype)
                         ? block_value(l, 3, columns, blocks, i.at[1], block)
                         : pc_cast(PC_F32, packed_code(l, byte_input(l, 3), columns, blocks, bits, i.at[1], block));
    pc_expr code = packed_code(l, byte_input(l, 1), columns, pc_muli(blocks, size), bits, i.at[1], i.at[0]);
    pc_expr weight =
        pc_mul(pc_sub(pc_cast(PC_F32, code), zero_point), block_value(l, 2, columns, blocks, i.at[1], block));
    pc_class type = pc_class_of(a->dtype);
    pc_tensor *y = pc_emit_product(l, a->dtype, a, pc_emit_map(l, a->dtype, &shape, pc_cast(type, weight)));
    if (pc_optional_input(l, 5)) {
        i = pc_vars(&y->shape);
        pc_expr bias = pc_stretched(l, type, pc_float_input(l, 5), &y->shape, i);
        y = pc_emit_map(l, y->dtype, &y->shape, pc_add(pc_at(l, y, i), bias));
    }
    pc_output(l, 0, y);
}

/* ---- MatMulBnb4 ---- */

/* What each code stands for, in units of its block's largest size. */
static pc_tensor *bnb_levels(pc_lower *l) {
    static const float fp4[16] = {0, 1 / 192.F,  2 / 3.F,  1,  1 / 3.F,  0.5F,  1 / 6.F,  0.25F,
                                  0, -1 / 192.F, -2 / 3.F, -1, -1 / 3.F, -0.5F, -1 / 6.F, -0.25F};
    static const float nf4[16] = {
        -1,         -0.6961928F, -0.52507305F, -0.3949175F, -0.28444138F, -0.18477343F, -0.091050036F, 0,
        0.0795803F, 0.1609302F,  0.2461123F,   0.33791524F, 0.44070983F,  0.562617F,    0.72295684F,   1};
    int64_t type = pc_attr_int(l, "quant_type", -1);
    if (type != 0 && type != 1)
        pc_invalid(l, "'quant_type' must be 0 for FP4 or 1 for NF4");
    return pc_constant(l, PRECAST_FLOAT32, &PC_SHAPE(pc_int(l->pool, PC_COUNT(fp4))), type ? nf4 : fp4);
}

/* Blocks run through all of [N, K] with no regard for rows, and a byte's high half comes first. */
static void lower_matmul_bnb4(pc_lower *l) {
    if (!pc_attr_int(l, "transB", 1))
        pc_unsupported(l, "'transB' at 0, which is for training, is not supported");
    pc_tensor *a = pc_float_input(l, 0), *bytes = byte_input(l, 1);
    int64_t size = pc_attr_count(l, "block_size", 0);
    pc_shape shape = PC_SHAPE(pc_int(l->pool, pc_attr_count(l, "N", 0)), pc_int(l->pool, pc_attr_count(l, "K", 0)));
    pc_expr count = pc_shape_elements(l->pool, &shape), offset = pc_ravel(l->pool, &shape, pc_vars(&shape).at);
    pc_require_equal(l, pc_shape_elements(l->pool, &bytes->shape), pc_ceil_divi(count, 2),
                     "the numbers of packed bytes");
    pc_expr code =
        bit_field(pc_at_offset(l, bytes, pc_divi(offset, 2)), pc_addi(pc_muli(pc_modi(offset, 2), -4), 4), 4);
    pc_expr largest =
        block_value(l, 2, pc_int(l->pool, 1), pc_ceil_divi(count, size), pc_int(l->pool, 0), pc_divi(offset, size));
    pc_expr weight = pc_mul(pc_at(l, bnb_levels(l), PC_INDEX(code)), largest);
    pc_tensor *b = pc_emit_map(l, a->dtype, &shape, pc_cast(pc_class_of(a->dtype), weight));
    pc_output(l, 0, pc_emit_product(l, a->dtype, a, pc_emit_swap(l, b, 0, 1)));
}

/* ---- GatherBlockQuantized ---- */

/* A code of a tensor whose last axis holds `each` of them in an element. */
static pc_expr table_code(pc_lower *l, const pc_tensor *x, pc_index index, int each) {
    pc_expr *last = &index.at[x->shape.rank - 1], first_bit = pc_muli(pc_modi(*last, each), 8 / each);
    *last = pc_divi(*last, each);
    return pc_cast(PC_F32, each == 1 ? pc_at(l, x, index) : bit_field(pc_at(l, x, index), first_bit, 8 / each));
}

static void lower_gather_block_quantized(pc_lower *l) {
    pc_tensor *codes = pc_with_rank(l, pc_number_input(l, 0), 1, PRECAST_MAX_RANK, "the data");
    int rank = codes->shape.rank, axis = pc_axis(l, pc_attr_int(l, "quantize_axis", 1), rank);
    bool in_bytes = codes->dtype == PRECAST_UINT8;
    int bits = in_bytes ? code_bits(l) : 8, each = 8 / bits;
    if (each > 1 && axis != rank - 1)
        pc_unsupported(l, "codes that share bytes must be quantised along the last axis");
    pc_shape shape = codes->shape;
    shape.dims[axis] = pc_muli(shape.dims[axis], each);
    pc_shape blocks = shape;
    pc_index index = pc_vars(&shape), block = index;
    int64_t size = pc_attr_int(l, "block_size", 128) ? pc_attr_count(l, "block_size", 128) : 0;
    blocks.dims[axis] = size ? pc_ceil_divi(shape.dims[axis], size) : pc_int(l->pool, 1);
    block.at[axis] = size ? pc_divi(index.at[axis], size) : pc_int(l->pool, 0);

    pc_expr zero_point = pc_number(l->pool, PC_F32, in_bytes ? 1 << (bits - 1) : 0);
    if (pc_optional_input(l, 3)) {
        pc_shape packed = blocks;
        packed.dims[axis] = pc_ceil_divi(blocks.dims[axis], each);
        zero_point =
            table_code(l, pc_with_shape(l, pc_input_like(l, 3, codes), packed, "the zero points"), block, each);
    }
    pc_tensor *scales = pc_float_input(l, 2);
    pc_expr value = pc_sub(table_code(l, codes, index, each), zero_point);
    value = pc_mul(value, pc_stretched(l, PC_F32, scales, &blocks, block));
    pc_tensor *table = pc_emit_map(l, scales->dtype, &shape, pc_cast(pc_class_of(scales->dtype), value));
    int gathered = pc_axis(l, pc_attr_int(l, "gather_axis", 0), rank);
    pc_output(l, 0, pc_emit_gather(l, table, gathered, pc_integer_input(l, 1)));
}

/* ---- GGUF blocks ---- */

/* One element of a block. Offsets below are in bytes from the block's start. */
typedef struct block {
    pc_lower *l;
    const pc_tensor *bytes;
    pc_expr start, element;
} block;

static pc_expr byte_at(const block *b, int first, pc_expr offset) {
    return pc_at(b->l, b->bytes, PC_INDEX(pc_addi(pc_add(b->start, offset), first)));
}

static pc_expr float_at(const block *b, int first, precast_dtype dtype) {
    pc_expr bits = pc_int(b->l->pool, 0);
    for (int i = (int)precast_dtype_size(dtype) - 1; i >= 0; i--)
        bits = pc_add(pc_muli(bits, 256), byte_at(b, first, pc_int(b->l->pool, i)));
    return pc_unbits(dtype, bits);
}

/* Item `n` of `bits`-wide items that fill the low bits of `run` bytes first, then their next bits, and so on. */
static pc_expr item_at(const block *b, int first, int run, int bits, pc_expr n) {
    int each = 8 / bits;
    pc_expr layer = pc_divi(n, run), offset = pc_add(pc_muli(pc_divi(layer, each), run), pc_modi(n, run));
    return bit_field(byte_at(b, first, offset), pc_muli(pc_modi(layer, each), bits), bits);
}

static pc_expr code_at(const block *b, int first, int run, int bits) {
    return item_at(b, first, run, bits, b->element);
}

static pc_expr signed_byte(pc_expr byte) {
    return pc_narrow(PRECAST_INT8, byte);
}

static pc_expr times(pc_expr scale, pc_expr code) {
    return pc_mul(scale, pc_cast(PC_F32, code));
}

static pc_expr half_times(const block *b, int first, pc_expr code) {
    return times(float_at(b, first, PRECAST_FLOAT16), code);
}

static pc_expr non_linear(const block *b, pc_expr code) {
    static const int8_t levels[] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
    pc_shape shape = PC_SHAPE(pc_int(b->l->pool, PC_COUNT(levels)));
    return pc_at(b->l, pc_constant(b->l, PRECAST_INT8, &shape, levels), PC_INDEX(code));
}

static pc_expr five_bits(const block *b, int first) {
    return pc_add(code_at(b, first + 4, 16, 4), pc_muli(code_at(b, first, 1, 1), 16));
}

static pc_expr decode_q4_0(const block *b) {
    return half_times(b, 0, pc_addi(code_at(b, 2, 16, 4), -8));
}

static pc_expr decode_q4_1(const block *b) {
    return pc_add(half_times(b, 0, code_at(b, 4, 16, 4)), float_at(b, 2, PRECAST_FLOAT16));
}

static pc_expr decode_q5_0(const block *b) {
    return half_times(b, 0, pc_addi(five_bits(b, 2), -16));
}

static pc_expr decode_q5_1(const block *b) {
    return pc_add(half_times(b, 0, five_bits(b, 4)), float_at(b, 2, PRECAST_FLOAT16));
}

static pc_expr decode_q8_0(const block *b) {
    return half_times(b, 0, signed_byte(byte_at(b, 2, b->element)));
}

static pc_expr decode_q8_1(const block *b) {
    return half_times(b, 0, signed_byte(byte_at(b, 4, b->element)));
}

static pc_expr decode_q2_k(const block *b) {
    pc_expr scales = byte_at(b, 0, pc_divi(b->element, 16));
    return pc_sub(times(half_times(b, 80, pc_modi(scales, 16)), code_at(b, 16, 32, 2)),
                  half_times(b, 82, pc_divi(scales, 16)));
}

static pc_expr decode_q3_k(const block *b) {
    pc_expr part = pc_divi(b->element, 16);
    pc_expr scale = pc_addi(pc_add(item_at(b, 96, 8, 4, part), pc_muli(item_at(b, 104, 4, 2, part), 16)), -32);
    return times(half_times(b, 108, scale),
                 pc_addi(pc_add(code_at(b, 32, 32, 2), pc_muli(code_at(b, 0, 32, 1), 4)), -4));
}

/* Twelve bytes hold a 6-bit scale and a 6-bit offset for each of eight parts. */
static pc_expr scale_and_offset(const block *b, pc_expr code) {
    pc_expr part = pc_divi(b->element, 32), column = pc_modi(part, 4), factors[2];
    for (int i = 0; i < 2; i++) {
        pc_expr head = byte_at(b, 4 + 4 * i, column), tail = byte_at(b, 12, column);
        pc_expr late = pc_add(i ? pc_divi(tail, 16) : pc_modi(tail, 16), pc_muli(pc_divi(head, 64), 16));
        factors[i] = half_times(b, 2 * i, pc_select(pc_lt(part, pc_like(part, 4)), pc_modi(head, 64), late));
    }
    return pc_sub(times(factors[0], code), factors[1]);
}

static pc_expr decode_q4_k(const block *b) {
    return scale_and_offset(b, code_at(b, 16, 32, 4));
}

static pc_expr decode_q5_k(const block *b) {
    return scale_and_offset(b, pc_add(code_at(b, 48, 32, 4), pc_muli(code_at(b, 16, 32, 1), 16)));
}

static pc_expr decode_q6_k(const block *b) {
    pc_expr code = pc_addi(pc_add(code_at(b, 0, 64, 4), pc_muli(code_at(b, 128, 32, 2), 16)), -32);
    return times(half_times(b, 208, signed_byte(byte_at(b, 192, pc_divi(b->element, 16)))), code);
}

static pc_expr decode_q8_k(const block *b) {
    return times(float_at(b, 0, PRECAST_FLOAT32), signed_byte(byte_at(b, 4, b->element)));
}

static pc_expr decode_iq4_nl(const block *b) {
    return half_times(b, 0, non_linear(b, code_at(b, 2, 16, 4)));
}

static pc_expr decode_iq4_xs(const block *b) {
    pc_expr part = pc_divi(b->element, 32);
    pc_expr scale = pc_addi(pc_add(item_at(b, 4, 1, 4, part), pc_muli(item_at(b, 2, 1, 2, part), 16)), -32);
    return times(half_times(b, 0, scale), non_linear(b, code_at(b, 8, 16, 4)));
}

static pc_expr decode_tq2_0(const block *b) {
    return half_times(b, 64, pc_addi(code_at(b, 0, 32, 2), -1));
}

/* The scale is half of an E8M0 whose last code is a number too, and the values are doubled to match. */
static pc_expr decode_mxfp4(const block *b) {
    pc_expr exponent = byte_at(b, 0, pc_int(b->l->pool, 0)),
            tiny = pc_binary(PC_SHL, pc_like(exponent, 1 << 21), exponent);
    pc_expr bits = pc_select(pc_lt(exponent, pc_like(exponent, 2)), tiny, pc_muli(pc_addi(exponent, -1), 1 << 23));
    pc_expr doubled = pc_cast(PC_INT, pc_scaled(pc_unbits(PRECAST_FLOAT4_E2M1, code_at(b, 1, 16, 4)), 2));
    return times(pc_unbits(PRECAST_FLOAT32, bits), doubled);
}

static const struct {
    const char *name;
    int elements, bytes;
    pc_expr (*decode)(const block *b);
} formats[] = {
    {"gguf:q4_0", 32, 18, decode_q4_0},     {"gguf:q4_1", 32, 20, decode_q4_1},
    {"gguf:q5_0", 32, 22, decode_q5_0},     {"gguf:q5_1", 32, 24, decode_q5_1},
    {"gguf:q8_0", 32, 34, decode_q8_0},     {"gguf:q8_1", 32, 36, decode_q8_1},
    {"gguf:q2_k", 256, 84, decode_q2_k},    {"gguf:q3_k", 256, 110, decode_q3_k},
    {"gguf:q4_k", 256, 144, decode_q4_k},   {"gguf:q5_k", 256, 176, decode_q5_k},
    {"gguf:q6_k", 256, 210, decode_q6_k},   {"gguf:q8_k", 256, 292, decode_q8_k},
    {"gguf:iq4_nl", 32, 18, decode_iq4_nl}, {"gguf:iq4_xs", 256, 136, decode_iq4_xs},
    {"gguf:tq2_0", 256, 66, decode_tq2_0},  {"gguf:mxfp4", 32, 17, decode_mxfp4},
};

static void lower_dequantize_packed(pc_lower *l) {
    pc_tensor *x = pc_with_rank(l, byte_input(l, 0), 1, 1, "the input");
    const char *name = pc_attr_string(l, "format", "");
    int format = 0;
    while (format < PC_COUNT(formats) && strcmp(name, formats[format].name) != 0)
        format++;
    if (format == PC_COUNT(formats))
        pc_unsupported(l, "the format '%s' is not supported", name);
    const pc_attribute *sizes = pc_attr(l, "shape", PC_ATTRIBUTE_INTS);
    if (!sizes || sizes->count == 0)
        pc_invalid(l, "the attribute 'shape' is missing");
    pc_shape shape = {0};
    for (int axis = 0; axis < sizes->count; axis++)
        pc_push_dim(l, &shape, pc_as_dim(l, pc_int(l->pool, sizes->ints[axis]), "a size in the shape"));
    int elements = formats[format].elements, bytes = formats[format].bytes;
    pc_split_dim(l, shape.dims[shape.rank - 1], pc_int(l->pool, elements), "the last size");
    pc_with_shape(l, x, PC_SHAPE(pc_muli(pc_divi(pc_shape_elements(l->pool, &shape), elements), bytes)), "the input");
    pc_index index = pc_vars(&shape);
    pc_expr offset = pc_ravel(l->pool, &shape, index.at);
    block b = {l, x, pc_muli(pc_divi(offset, elements), bytes), pc_modi(offset, elements)};
    precast_dtype dtype = pc_attr_dtype(l, "output_dtype", PRECAST_FLOAT32);
    pc_output(l, 0, pc_emit_map(l, dtype, &shape, pc_cast(pc_class_of(dtype), formats[format].decode(&b))));
}

const pc_operator pc_packed_operators[] = {
    {"DequantizePacked", lower_dequantize_packed, 0, NULL,
     "Not the `iq1`, `iq2` and `iq3` formats, `tq1_0`, `nvfp4`, `q1_0` or `q2_0`."},
    {"Pack", lower_pack},
    {"Unpack", lower_unpack},
    {"GatherBlockQuantized", lower_gather_block_quantized, 0, PC_MICROSOFT},
    {"MatMulBnb4", lower_matmul_bnb4, 0, PC_MICROSOFT,
     "Constant weights are expanded to the input's type at build time."},
    {"MatMulNBits", lower_matmul_nbits, 0, PC_MICROSOFT, "No `weight_prepacked`."},
    {0},
};
