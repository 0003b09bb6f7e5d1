/* Matmul, conv and attention kernels against their definitions as maps. */
#include "cpu_rig.h"

static const precast_dtype operand_types[] = {PRECAST_FLOAT32, PRECAST_FLOAT32,  PRECAST_FLOAT32,
                                              PRECAST_FLOAT16, PRECAST_BFLOAT16, PRECAST_INT16,
                                              PRECAST_UINT8,   PRECAST_INT8,     PRECAST_FLOAT64};

static void check_against_map(rig *r, pc_step *step, double tolerance) {
    pc_step_flatten(r->plan, step);
    void *before = rig_snapshot(r, step->stores.items[0].tensor);
    rig_run(r, pc_cpu_prepare(r->plan, pc_step_as_map(r->plan, step), false), NULL);
    rig_check_kernels(r, step, &before, rig_below(r, 3), tolerance);
}

/* Stores max(ACC + bias, 0) + residual. */
static void add_epilogue(rig *r, pc_step *step, precast_dtype dtype) {
    pc_expr index[PRECAST_MAX_RANK];
    pc_domain_vars(&step->domain, index);
    pc_expr bias = pc_read(r->plan, rig_tensor(r, dtype, PC_SHAPE(step->domain.dims[2])), &index[2]);
    pc_expr value = pc_max(pc_add(pc_acc(r->pool, bias->type), bias), pc_like(bias, 0));
    value = pc_add(value, pc_read(r->plan, rig_tensor(r, dtype, step->domain), index));
    rig_store(r, step, pc_is_float(dtype) ? dtype : PRECAST_INT64, value);
}

/* An element of a new tensor whose axes are these variables', in a random order. */
static pc_expr operand(rig *r, precast_dtype dtype, int rank, const int *ids, const pc_expr *extents) {
    pc_shape shape = {.rank = rank};
    pc_expr index[PRECAST_MAX_RANK];
    int turn = rig_below(r, rank);
    for (int i = 0; i < rank; i++) {
        int id = ids[(i + turn) % rank];
        shape.dims[i] = extents[id];
        index[i] = pc_var(id, extents[id]);
    }
    pc_tensor *tensor = rig_tensor(r, dtype, shape);
    pc_expr element = pc_read(r->plan, tensor, index);
    rig_make_constant(r, tensor);
    return element;
}

static pc_step *make_matmul(rig *r, precast_dtype dtype, int batch, int rows, int columns, int depth) {
    pc_expr extents[] = {rig_dim(r, batch), rig_dim(r, rows), rig_dim(r, columns), rig_dim(r, depth)};
    pc_step *step = pc_step_create(r->plan, PC_STEP_MATMUL);
    step->domain = PC_SHAPE(extents[0], extents[1], extents[2]);
    step->matmul.depth = extents[PC_VAR_DEPTH];
    step->matmul.a = operand(r, dtype, 3, (int[]){PC_VAR_BATCH, PC_VAR_ROW, PC_VAR_DEPTH}, extents);
    step->matmul.b = operand(r, dtype, 2 + !rig_below(r, 4), (int[]){PC_VAR_DEPTH, PC_VAR_COLUMN, 0}, extents);
    add_epilogue(r, step, dtype);
    return step;
}

static void products_are_exact(void **state) {
    (void)state;
    static const int rows[] = {0, 1, 1, 2, 3, 5, 7, 32, 150}, columns[] = {1, 3, 16, 70, 270};
    static const int depths[] = {0, 1, 6, 64, 259, 530};
    for (uint64_t seed = 0; seed < 150; seed++) {
        rig r;
        rig_open(&r, seed);
        precast_dtype dtype = RIG_PICK(&r, operand_types);
        int m = RIG_PICK(&r, rows), n = RIG_PICK(&r, columns), k = RIG_PICK(&r, depths);
        check_against_map(&r, make_matmul(&r, dtype, 1 + rig_below(&r, 2), m, n, k), 0);
        rig_close(&r);
    }
}

static void integer_products_stay_exact_past_float32(void **state) {
    (void)state;
    static const int64_t magnitudes[] = {255, 257, 1000003};
    for (int trial = 0; trial < PC_COUNT(magnitudes); trial++) {
        rig r;
        rig_open(&r, 0);
        pc_step *step = make_matmul(&r, PRECAST_INT32, 1, 7, 20, 1001);
        for (int id = 0; id < 2; id++)
            for (int64_t i = 0; i < r.elements[id]; i++)
                ((int32_t *)r.data[id])[i] = (int32_t)magnitudes[trial] - rig_below(&r, 2);
        check_against_map(&r, step, 0);
        rig_close(&r);
    }
}

/* With `mild`, nearly all are so near the middle of their range that no pair of them saturates. */
static void fill_bytes(rig *r, const pc_tensor *tensor, bool mild) {
    uint8_t *bytes = r->data[tensor->id], middle = tensor->dtype == PRECAST_UINT8 ? 0x80 : 0;
    for (int64_t i = 0; i < r->elements[tensor->id]; i++) {
        bytes[i] = rig_below(r, 2) ? (uint8_t)rig_below(r, 256) : 0xff - 0x80 * (i / 64 % 2);
        if (mild)
            bytes[i] = (uint8_t)(middle + (rig_below(r, 2) ? 1 : -1) * (rig_below(r, 100) ? 64 : 65));
    }
}

/* Neighbouring products of such codes pass 16 bits, where the instructions before VNNI saturate. */
static void codes_of_either_sign_are_exact(void **state) {
    (void)state;
    static const int depths[] = {3, 64, 1030};
    for (uint64_t seed = 0; seed < 48; seed++) {
        rig r;
        rig_open(&r, seed);
        pc_step *step = make_matmul(&r, PRECAST_INT8, 1, 1 + rig_below(&r, 14), 70, RIG_PICK(&r, depths));
        for (int id = 0; id < 2; id++) {
            r.plan->tensors.items[id]->dtype = seed >> id & 1 ? PRECAST_UINT8 : PRECAST_INT8;
            fill_bytes(&r, r.plan->tensors.items[id], id && seed & 4);
        }
        check_against_map(&r, step, 0);
        rig_close(&r);
    }
}

/* Element (column, depth / block) of a new tensor. */
static pc_expr by_block(rig *r, const pc_step *step, precast_dtype dtype, int64_t block) {
    pc_expr columns = step->domain.dims[PC_VAR_COLUMN], depth = step->matmul.depth;
    pc_expr index[] = {pc_var(PC_VAR_COLUMN, columns), pc_divi(pc_var(PC_VAR_DEPTH, depth), block)};
    return pc_read(r->plan, rig_tensor(r, dtype, PC_SHAPE(columns, pc_ceil_divi(depth, block))), index);
}

static void packed_weights_are_exact(void **state) {
    (void)state;
    static const precast_dtype codes[] = {PRECAST_UINT4, PRECAST_UINT4, PRECAST_INT8, PRECAST_FLOAT8_E4M3FN};
    static const int rows[] = {1, 2, 7, 24, 30}, columns[] = {3, 70}, depths[] = {32, 288, 1600},
                     blocks[] = {16, 32, 96};
    for (uint64_t seed = 0; seed < 60; seed++) {
        rig r;
        rig_open(&r, seed);
        pc_step *step = pc_step_create(r.plan, PC_STEP_MATMUL);
        pc_matmul *m = &step->matmul;
        step->domain =
            PC_SHAPE(pc_int(r.pool, 1), rig_dim(&r, RIG_PICK(&r, rows)), pc_int(r.pool, RIG_PICK(&r, columns)));
        m->depth = pc_int(r.pool, RIG_PICK(&r, depths));
        m->a = operand(&r, seed % 3 ? PRECAST_FLOAT32 : PRECAST_FLOAT16, 2, (int[]){PC_VAR_ROW, PC_VAR_DEPTH},
                       (pc_expr[]){NULL, step->domain.dims[PC_VAR_ROW], NULL, m->depth});
        m->code = RIG_PICK(&r, codes);
        m->block = RIG_PICK(&r, blocks);
        m->b = m->code == PRECAST_UINT4 ? by_block(&r, step, PRECAST_UINT8, 2) : by_block(&r, step, m->code, 1);
        if (m->code == PRECAST_UINT4)
            fill_bytes(&r, pc_tensor_of(r.plan, m->b), false);
        m->scale = rig_below(&r, 4) ? by_block(&r, step, seed % 2 ? PRECAST_FLOAT32 : PRECAST_FLOAT16, m->block) : NULL;
        m->zero =
            rig_below(&r, 2) ? by_block(&r, step, PRECAST_UINT8, m->block) : pc_number(r.pool, PC_F32, 8 * (seed % 2));
        add_epilogue(&r, step, PRECAST_FLOAT32);
        check_against_map(&r, step, 0);
        rig_close(&r);
    }
}

/* With `square`, it has the form that Winograd's method takes. */
static pc_step *random_conv(rig *r, bool square) {
    static const int groups[] = {1, 1, 1, 2, 5, 40}, group_inputs[] = {1, 3, 8, 35}, group_outputs[] = {1, 1, 4, 20};
    pc_step *step = pc_step_create(r->plan, PC_STEP_CONV);
    pc_conv *conv = &step->conv;
    static const int wide[] = {24, 35, 35, 261};
    conv->rank = square ? 2 : 1 + rig_below(r, 3);
    conv->groups = square ? 1 : RIG_PICK(r, groups);
    int64_t inputs = conv->groups > 2 ? 1 : RIG_PICK(r, group_inputs);
    int64_t outputs = conv->groups * (conv->groups > 5 ? 1 : RIG_PICK(r, group_outputs));
    if (square) {
        inputs = RIG_PICK(r, wide);
        outputs = inputs > 256 ? 24 : RIG_PICK(r, wide);
    }
    pc_shape image = {conv->rank + 2, {rig_dim(r, 1 + rig_below(r, 2))}};
    pc_shape weights = {conv->rank + 2, {pc_int(r->pool, outputs)}};
    pc_expr pixels = image.dims[0];
    for (int axis = 0; axis < conv->rank; axis++) {
        int taps = square ? 3 : 1 + rig_below(r, conv->rank == 1 ? 80 : 3);
        int before = rig_below(r, 4), after = rig_below(r, 4);
        conv->strides[axis] = square ? 1 : 1 + rig_below(r, 2);
        conv->dilations[axis] = square ? 1 : 1 + !rig_below(r, 4);
        int64_t span = (taps - 1) * conv->dilations[axis] + 1;
        int64_t size = PC_MAX(1, span - before - after) + rig_below(r, conv->rank == 3 ? 3 : 14) +
                       (!square && axis == conv->rank - 1 && !rig_below(r, 4) ? 70 : 0);
        image.dims[axis + 1] = rig_dim(r, size);
        weights.dims[axis + 1] = pc_int(r->pool, taps);
        conv->pads[axis] = rig_dim(r, before);
        conv->output[axis] = rig_dim(r, (size + before + after - span) / conv->strides[axis] + 1);
        pixels = pc_mul(pixels, conv->output[axis]);
    }
    image.dims[conv->rank + 1] = pc_int(r->pool, inputs * conv->groups);
    weights.dims[conv->rank + 1] = pc_int(r->pool, inputs);
    precast_dtype dtype = square ? PRECAST_FLOAT32 : RIG_PICK(r, operand_types);
    PC_PUSH(&r->arena, step->inputs, rig_tensor(r, dtype, image));
    PC_PUSH(&r->arena, step->inputs, rig_tensor(r, dtype, weights));
    for (int64_t output = 0; square && output < outputs; output++) /* it leaves filters of round numbers alone */
        ((float *)r->data[step->inputs.items[1]->id])[output * 9 * inputs] = 4.25F;
    rig_make_constant(r, step->inputs.items[1]);
    step->domain = PC_SHAPE(pc_int(r->pool, 1), pixels, weights.dims[0]);
    add_epilogue(r, step, dtype);
    return step;
}

static void convolutions_are_exact(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 150; seed++) {
        rig r;
        rig_open(&r, seed);
        check_against_map(&r, random_conv(&r, seed % 6 == 0), 0);
        rig_close(&r);
    }
}

static pc_step *random_attention(rig *r) {
    static const int queries[] = {1, 2, 9, 150}, keys[] = {0, 1, 31, 300, 520}, widths[] = {1, 8, 20};
    static const precast_dtype dtypes[] = {PRECAST_FLOAT32, PRECAST_FLOAT16, PRECAST_BFLOAT16};
    pc_expr extents[] = {rig_dim(r, 1 + rig_below(r, 2)),  rig_dim(r, 1 + rig_below(r, 2)),
                         rig_dim(r, RIG_PICK(r, queries)), pc_int(r->pool, RIG_PICK(r, widths)),
                         rig_dim(r, RIG_PICK(r, keys)),    pc_int(r->pool, RIG_PICK(r, widths))};
    precast_dtype dtype = RIG_PICK(r, dtypes);
    pc_step *step = pc_step_create(r->plan, PC_STEP_ATTENTION);
    step->domain = PC_SHAPE(extents[0], extents[1], extents[2], extents[3]);
    pc_attention *attention = &step->attention;
    *attention = (pc_attention){.keys = extents[PC_VAR_KEY], .features = extents[PC_VAR_FEATURE], .group = 1};
    attention->q = operand(r, dtype, 4, (int[]){PC_VAR_BATCH, PC_VAR_HEAD, PC_VAR_QUERY, PC_VAR_FEATURE}, extents);
    attention->k = operand(r, dtype, 3, (int[]){PC_VAR_HEAD, PC_VAR_KEY, PC_VAR_FEATURE}, extents);
    attention->v = operand(r, dtype, 4, (int[]){PC_VAR_BATCH, PC_VAR_HEAD, PC_VAR_KEY, PC_VAR_CHANNEL}, extents);
    attention->zero_empty_rows = rig_below(r, 2);

    /* Later queries see fewer keys, and only late ones: some rows are empty, or start with an empty block. */
    pc_expr acc = pc_acc(r->pool, PC_F32), query = pc_var(PC_VAR_QUERY, extents[PC_VAR_QUERY]);
    pc_expr visible = pc_le(pc_muli(query, 40), pc_var(PC_VAR_KEY, attention->keys));
    attention->score = pc_select(visible, pc_mul(acc, pc_like(acc, 0.5)), pc_like(acc, -INFINITY));
    rig_store(r, step, PRECAST_FLOAT32, acc);
    return step;
}

static void attention_matches_its_definition(void **state) {
    (void)state;
    for (uint64_t seed = 0; seed < 60; seed++) {
        rig r;
        rig_open(&r, seed);
        check_against_map(&r, random_attention(&r), 1e-5);
        rig_close(&r);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(products_are_exact),       cmocka_unit_test(codes_of_either_sign_are_exact),
        cmocka_unit_test(packed_weights_are_exact), cmocka_unit_test(integer_products_stay_exact_past_float32),
        cmocka_unit_test(convolutions_are_exact),   cmocka_unit_test(attention_matches_its_definition),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
