/* Lets a product absorb the step before it, where that makes a few numbers from the sum of each of the product's rows
 * and its spread, or from the sum of its squares. The pass that defers norms leaves such steps. */
#include "backend/cuda/codegen/code.h"
#include "backend/cuda/tactics/gemm/gemm.h"

typedef struct reader {
    const pc_moments *row;
    bool understood;
} reader;

static pc_expr replace_reduction(void *user, pc_expr x) {
    reader *r = user;
    const pc_moments *row = r->row;
    if (x->op != PC_REDUCE)
        return x;
    const pc_expr k = x->args[0], body = x->args[1];
    const pc_expr element = pc_load(row->plan, row->tensor, pc_add(row->start, k), pc_bool(x->pool, true));
    r->understood &= x->value.i == PC_ADD && k->args[0] == row->length;
    const pc_expr root = body->op == PC_MUL && body->args[0] == body->args[1] ? body->args[0] : NULL;
    if (row->squares) {
        r->understood &= root == element;
        return row->squares;
    }
    if (body == element)
        return row->sum;
    if (root != element && (!root || root->op != PC_SUB || root->args[0] != element || root->args[1]->vars)) {
        r->understood = false;
        return x;
    }
    const pc_expr count = pc_cast(PC_F32, row->length), mean = pc_div(row->sum, count);
    const pc_expr centre = root == element ? pc_like(x, 0) : root->args[1], distance = pc_sub(mean, centre);
    return centre == mean ? row->spread : pc_add(row->spread, pc_mul(count, pc_mul(distance, distance)));
}

pc_expr pc_from_moments(const pc_moments *row, pc_expr value) {
    reader r = {row, true};
    value = pc_rewrite(value, PC_HAS_REDUCE, 0, replace_reduction, &r);
    return r.understood && !value->vars && !(value->flags & PC_HAS_TENSOR) ? value : NULL;
}

/* The statistics' variable 0 is the product's row. */
static pc_expr row_start(const pc_gemm *product) {
    return pc_add(product->a.start, pc_mul(pc_var(0, product->rows), product->a.line_stride));
}

static pc_expr from_moments(const pc_gemm *product, pc_expr value, pc_expr sum, pc_expr spread, pc_expr squares) {
    pc_moments row = {product->offer->plan, product->a.tensor, row_start(product), product->depth, .squares = squares};
    const pc_expr rms = pc_from_moments(&row, value);
    row = (pc_moments){row.plan, row.tensor, row.start, row.length, sum, spread};
    value = rms ? rms : pc_from_moments(&row, value);
    sum = rms ? squares : sum;
    /* An exact division would stand between the last product and the first store. */
    if (value && pc_is_const(product->depth))
        value = pc_replace(value, pc_div(sum, pc_cast(PC_F32, product->depth)),
                           pc_mul(sum, pc_like(sum, 1 / (double)product->depth->value.i)));
    return value;
}

static pc_expr own_row_of(const pc_gemm *product, const pc_tensor *tensor) {
    return pc_load(product->offer->plan, tensor, pc_var(PC_VAR_ROW, product->rows), pc_bool(product->pool, true));
}

typedef struct load_check {
    const pc_gemm *product;
    const pc_tensor *tensor;
    bool other_rows;
} load_check;

static void check_load(void *user, pc_expr x) {
    load_check *c = user;
    c->other_rows |= x->op == PC_LOAD && x->value.i == c->tensor->id && x != own_row_of(c->product, c->tensor);
}

static bool can_absorb(const pc_gemm *product, const pc_store *store) {
    load_check check = {product, store->tensor, false};
    for (int i = 0; i < product->store_count; i++) {
        const pc_store *own = &product->stores[i];
        pc_visit((pc_expr[]){own->value, own->offset, own->guard}, 3, check_load, &check);
    }
    const pc_expr anything = pc_acc(product->pool, PC_F32);
    return !check.other_rows && store->tensor->dtype == PRECAST_FLOAT32 && pc_is_int(store->guard, 1) &&
           store->offset == pc_var(0, product->rows) &&
           from_moments(product, store->value, anything, anything, anything);
}

const pc_step *pc_find_statistics(const pc_gemm *product) {
    const pc_offer *offer = product->offer;
    if (offer->position <= product->absorbs || product->rank || !pc_is_half(product->dtype) ||
        !pc_is_int(product->batches, 1) || !pc_is_int(product->a.depth_stride, 1) || product->columns->lo < 1)
        return NULL;
    const pc_step *step = offer->block->steps.items[offer->position - 1 - product->absorbs];
    if (step->kind != PC_STEP_MAP || step->segment != offer->step->segment || !step->stores.count ||
        step->stores.count > 2 || pc_shape_elements(product->pool, &step->domain) != product->rows)
        return NULL;
    for (int i = 0; i < step->stores.count; i++)
        if (!can_absorb(product, &step->stores.items[i]))
            return NULL;
    return step;
}

void pc_write_statistics(pc_writer *w, const pc_gemm *product, const pc_step *step, pc_signature *epilogue) {
    pc_function *code = pc_function_create(w);
    const pc_expr sum = pc_function_given(code, PC_F32, "sum"), spread = pc_function_given(code, PC_F32, "spread");
    const pc_expr squares = pc_function_given(code, PC_F32, "squares");
    const int count = step->stores.count;
    pc_expr values[2];
    for (int i = 0; i < count; i++) {
        const pc_store *store = &step->stores.items[i];
        values[i] = from_moments(product, store->value, sum, spread, squares);
        pc_write_pointer(w, pc_format(w->arena, "statistic%d", i), store->tensor);
        epilogue->given[epilogue->given_count++] = own_row_of(product, store->tensor);
    }
    pc_function_expect(code, values, count, NULL, 0);
    for (int i = 0; i < count; i++)
        pc_function_line(code, "out[%d] = %s;", i, pc_function_value(code, values[i]));
    pc_function_end_function(code, "void find_statistics(float sum, float spread, float squares, float (&out)[2])");
    pc_write_pointer(w, "normed", product->a.tensor);
    pc_write_dim(w, "normed_rows", product->rows);
    pc_write_dim(w, "normed_depth", product->depth);
    pc_write_index(w, &(pc_signature){.name = "normed_row", .vars = {0}, .var_count = 1}, row_start(product));
}
