/* Two linear layers with nothing between them are one. That holds too where the first one's output is
 * one side of a Concat: the other side then gets a product of its own, which may join its siblings. */
#include "build/passes/weight_range.h"

enum { MAX_VIEWS = 8, MAX_NODES = 256, MAX_WEIGHTS = 1 << 22 };

/* A run of a matmul's depth. */
typedef struct part {
    pc_expr a, b, depth;
} part;

static pc_expr row_var(const pc_step *step) {
    return pc_var(PC_VAR_ROW, step->domain.dims[PC_VAR_ROW]);
}

static bool is_layer(pc_pass *pass, pc_step *step) {
    return step && step->kind == PC_STEP_MATMUL && pc_weights_of(pass, step) && !pc_is_fixed(pass, step) &&
           pc_is_int(step->domain.dims[PC_VAR_BATCH], 1) && pc_is_const(step->matmul.depth) &&
           pc_is_const(step->domain.dims[PC_VAR_COLUMN]) && !pc_step_matches(pass, step, &pass->options->keep_fp32);
}

/* The writer of what `read` reads, if nothing else needs that. */
static pc_step *private_writer(pc_pass *pass, pc_expr read) {
    if (read->op != PC_READ || !pc_is_int(read->args[0], true))
        return NULL;
    const pc_tensor *tensor = pc_tensor_of(pass->plan, read);
    const pc_usage *usage = pc_usage_of(pass, tensor);
    return usage->readers.count == 1 && !pc_must_stay(pass, tensor) ? usage->writer : NULL;
}

/* The layer whose output is the part's left operand, if composing the two saves arithmetic and is safe; or NULL. */
static pc_step *layer_before(pc_pass *pass, const pc_step *step, const part *p) {
    pc_expr read = p->a, scale, shift;
    pc_step *writer = private_writer(pass, read);
    for (int i = 0; i < MAX_VIEWS && pc_is_view(writer) && pc_may_fuse(pass, step, writer); i++) {
        read = pc_expand(pass, &writer->stores.items[0], read);
        writer = private_writer(pass, read);
    }
    if (!is_layer(pass, writer) || writer->nodes.count > MAX_NODES || !pc_stores_in_order(pass, writer) ||
        !pc_may_fuse(pass, step, writer) || !pc_split_affine(pass, writer->stores.items[0].value, &scale, &shift) ||
        pc_tensor_of(pass->plan, writer->matmul.a)->dtype != pc_tensor_of(pass->plan, p->b)->dtype)
        return NULL;
    double inputs = pc_typical(writer->matmul.depth), middle = pc_typical(p->depth);
    double outputs = pc_typical(step->domain.dims[PC_VAR_COLUMN]);
    bool whole = writer->domain.dims[PC_VAR_ROW] == step->domain.dims[PC_VAR_ROW] &&
                 writer->domain.dims[PC_VAR_COLUMN] == p->depth &&
                 pc_offset_of(pass, read) == pc_add(pc_mul(row_var(step), p->depth), pc_var(PC_VAR_DEPTH, p->depth));
    bool pays = inputs * outputs <= middle * (inputs + outputs) && inputs * outputs <= MAX_WEIGHTS &&
                inputs * middle * outputs <= PC_MAX_FOLDED_OPERATIONS;
    return whole && pays && pc_may_compose(pass, writer, scale, p->b, step->domain.dims[PC_VAR_COLUMN]) ? writer : NULL;
}

/* Appends the product of `a` and `b`, over [rows, columns], and returns its element there. */
static pc_expr add_product(pc_pass *pass, const pc_shape *domain, const part *p, precast_dtype dtype, pc_steps *steps) {
    pc_step *step = pc_step_create(pass->plan, PC_STEP_MATMUL);
    step->domain = *domain;
    step->matmul = (pc_matmul){p->a, p->b, p->depth};
    pc_index at = pc_index_of_domain(domain);
    /* With the input's own leading axes, so that it has the shape of its siblings. */
    const pc_shape *input = &pc_tensor_of(pass->plan, p->a)->shape;
    pc_shape shape = PC_SHAPE(domain->dims[PC_VAR_ROW], domain->dims[PC_VAR_COLUMN]);
    if (input->rank && pc_shape_product(pass->pool, input, 0, input->rank - 1) == shape.dims[0]) {
        shape = *input;
        shape.dims[shape.rank - 1] = domain->dims[PC_VAR_COLUMN];
    }
    pc_tensor *tensor = pc_plan_tensor(pass->plan, dtype, &shape);
    at = pc_reshape_index(pass->pool, domain, at.at, &shape);
    pc_step_store(pass->plan, step, tensor, at.at, pc_acc(pass->pool, PC_F32));
    PC_PUSH(pass->arena, *steps, step);
    pc_usage_of(pass, tensor)->fixed = pc_is_fixed(pass, step);
    return pc_element(pass, tensor, at.at);
}

/* Makes `step` multiply the first layer's input, and returns what the first layer's bias adds. */
static pc_expr compose(pc_pass *pass, pc_step *step, const pc_step *first, const part *p, pc_steps *steps) {
    pc_expr scale, shift, middle = pc_var(PC_VAR_DEPTH, p->depth), input = pc_var(PC_VAR_ROW, first->matmul.depth);
    pc_split_affine(pass, first->stores.items[0].value, &scale, &shift);
    pc_expr values[] = {NULL, NULL, middle, input}, one = pc_int(pass->pool, 1), column = pc_column_var(step);
    pc_expr scaled = pc_substitute(pc_mul(first->matmul.b, scale), values, PC_COUNT(values));
    part weights = {pc_materialize(pass, steps, PRECAST_FLOAT32, scaled, &PC_SHAPE(input, middle)),
                    pc_materialize(pass, steps, PRECAST_FLOAT32, p->b, &PC_SHAPE(middle, column)), p->depth};
    pc_expr columns = step->domain.dims[PC_VAR_COLUMN];
    pc_expr joined = add_product(pass, &PC_SHAPE(one, first->matmul.depth, columns), &weights,
                                 pc_tensor_of(pass->plan, p->b)->dtype, steps);
    step->matmul = first->matmul;
    step->matmul.b = pc_substitute_var(joined, PC_VAR_ROW, pc_depth_var(first));
    pc_add_nodes(pass, step, first);
    if (shift == pc_like(shift, 0))
        return shift;
    shift = pc_substitute(shift, values, PC_COUNT(values));
    weights.a = pc_materialize(pass, steps, PRECAST_FLOAT32, shift, &PC_SHAPE(middle));
    return add_product(pass, &PC_SHAPE(one, one, columns), &weights, PRECAST_FLOAT32, steps);
}

static bool take_part(pc_pass *pass, const pc_step *step, pc_expr joined, int64_t start, int64_t end, part *p) {
    p->depth = pc_int(pass->pool, end - start);
    pc_expr depth = pc_addi(pc_var(PC_VAR_DEPTH, p->depth), start);
    p->a = pc_substitute_var(joined, PC_VAR_DEPTH, depth);
    p->b = pc_substitute_var(step->matmul.b, PC_VAR_DEPTH, depth);
    return pc_fits_operand(pass, &(pc_operand_slot){NULL, PC_VAR_ROW, PC_VAR_DEPTH}, p->a) &&
           pc_tensor_of(pass->plan, p->a)->dtype == pc_tensor_of(pass->plan, p->b)->dtype;
}

static bool split_concat(pc_pass *pass, const pc_step *step, part parts[2]) {
    const pc_step *concat = private_writer(pass, step->matmul.a);
    if (!pc_plain_store(concat) || !pc_may_fuse(pass, step, concat))
        return false;
    pc_expr joined = pc_expand(pass, &concat->stores.items[0], step->matmul.a),
            test = joined->count ? joined->args[0] : joined;
    if (joined->op != PC_SELECT || test->op != PC_LT || test->args[0] != pc_depth_var(step) ||
        !pc_is_const(test->args[1]))
        return false;
    int64_t border = test->args[1]->value.i;
    return take_part(pass, step, joined, 0, border, &parts[0]) &&
           take_part(pass, step, joined, border, step->matmul.depth->value.i, &parts[1]) &&
           parts[0].a->value.i != parts[1].a->value.i;
}

/* The term of 0 makes NaN of an infinite sum, as the two products would have. */
static void add_to_accumulator(pc_pass *pass, pc_step *step, pc_expr term) {
    pc_expr acc = pc_acc(pass->pool, PC_F32), sum = pc_add(pc_add(acc, pc_mul(acc, pc_like(acc, 0))), term);
    step->stores.items[0].value = pc_replace(step->stores.items[0].value, acc, sum);
}

static void compose_step(pc_pass *pass, pc_step *step, pc_steps *before, pc_steps *after) {
    (void)after;
    if (!is_layer(pass, step))
        return;
    part parts[2] = {{step->matmul.a, step->matmul.b, step->matmul.depth}};
    const pc_step *first = layer_before(pass, step, &parts[0]);
    if (first) {
        add_to_accumulator(pass, step, compose(pass, step, first, &parts[0], before));
        return;
    }
    for (int side = split_concat(pass, step, parts) ? 0 : 2; side < 2; side++) {
        first = layer_before(pass, step, &parts[side]);
        if (!first)
            continue;
        pc_add_nodes(pass, step, private_writer(pass, step->matmul.a));
        /* The step's own tensor may be narrower, and hold the sum only after scaling. */
        const precast_dtype dtype = pc_tensor_of(pass->plan, step->matmul.b)->dtype;
        pc_expr other = add_product(pass, &step->domain, &parts[1 - side], dtype, before);
        add_to_accumulator(pass, step, pc_add(other, compose(pass, step, first, &parts[side], before)));
        return;
    }
}

void pc_compose_matmuls(pc_pass *pass) {
    pc_index_usage(pass);
    pc_edit_steps(pass, compose_step);
}
