/* Einsum, as products of two operands at a time from the left. */
#include "ops/common.h"

#include <string.h>

/* Labels are the letters in ASCII order, then the axes of an ellipsis, aligned at its end. */
enum { LETTERS = 52, LABELS = LETTERS + PRECAST_MAX_RANK };
typedef uint64_t label_set;

typedef struct term {
    pc_tensor *tensor;
    int rank, labels[PRECAST_MAX_RANK];
    label_set set;
} term;

typedef struct einsum {
    pc_lower *l;
    pc_expr sizes[LABELS];
} einsum;

static label_set bit(int label) {
    return (label_set)1 << label;
}

static void add_label(pc_lower *l, term *t, int label) {
    if (t->rank == PRECAST_MAX_RANK)
        pc_fail(PRECAST_LIMIT, "%s would make a tensor of more than %d axes", l->node->op_type, PRECAST_MAX_RANK);
    t->labels[t->rank++] = label;
    t->set |= bit(label);
}

/* ---- The equation ---- */

static int count_letters(const char *text, size_t length) {
    int count = 0;
    for (size_t i = 0; i < length; i++)
        count += text[i] != '.' && text[i] != ' ';
    return count;
}

/* An ellipsis stands for `hidden` axes. */
static term parse_term(pc_lower *l, const char *text, size_t length, int hidden) {
    term t = {0};
    bool seen = false;
    for (size_t i = 0; i < length; i++) {
        char c = text[i];
        if (c >= 'A' && c <= 'Z') {
            add_label(l, &t, c - 'A');
        } else if (c >= 'a' && c <= 'z') {
            add_label(l, &t, c - 'a' + LETTERS / 2);
        } else if (!seen && length - i >= 3 && strncmp(text + i, "...", 3) == 0) {
            for (int label = LABELS - hidden; label < LABELS; label++)
                add_label(l, &t, label);
            seen = true;
            i += 2;
        } else if (c != ' ') {
            pc_invalid(l, "the equation '%s' is malformed", pc_attr_string(l, "equation", ""));
        }
    }
    return t;
}

static term parse_operand(einsum *e, const char *text, size_t length, pc_tensor *x) {
    term t = parse_term(e->l, text, length, PC_MAX(x->shape.rank - count_letters(text, length), 0));
    if (t.rank != x->shape.rank)
        pc_invalid(e->l, "'%.*s' does not fit an input of rank %d", (int)length, text, x->shape.rank);
    t.tensor = x;
    for (int axis = 0; axis < t.rank; axis++) {
        pc_expr *size = &e->sizes[t.labels[axis]];
        *size =
            *size ? pc_broadcast(e->l, &PC_SHAPE(*size), &PC_SHAPE(x->shape.dims[axis])).dims[0] : x->shape.dims[axis];
    }
    return t;
}

/* `text` is NULL in the implicit form: the ellipsis, then the letters that occur once. */
static term parse_result(einsum *e, const char *text, const term *terms, int count) {
    int uses[LABELS] = {0}, hidden = 0;
    for (int i = 0; i < count; i++)
        for (int axis = 0; axis < terms[i].rank; axis++)
            uses[terms[i].labels[axis]]++;
    for (int label = LETTERS; label < LABELS; label++)
        hidden += uses[label] > 0;
    term t = parse_term(e->l, text ? text : "...", text ? strlen(text) : 3, hidden);
    for (int label = 0; !text && label < LETTERS; label++)
        if (uses[label] == 1)
            add_label(e->l, &t, label);
    for (int axis = 0; axis < t.rank; axis++)
        if (!uses[t.labels[axis]] || __builtin_popcountll(t.set) != t.rank)
            pc_invalid(e->l, "the result '%s' repeats a letter or has one that no input has", text ? text : "");
    return t;
}

/* ---- Contraction ---- */

static pc_shape shape_of(const einsum *e, const term *t) {
    pc_shape shape = {.rank = t->rank};
    for (int axis = 0; axis < t->rank; axis++)
        shape.dims[axis] = e->sizes[t->labels[axis]];
    return shape;
}

/* Appends those labels of `source` that are in `set`, once each. */
static void add_labels(pc_lower *l, term *t, const term *source, label_set set) {
    for (int axis = 0; axis < source->rank; axis++)
        if (set & ~t->set & bit(source->labels[axis]))
            add_label(l, t, source->labels[axis]);
}

/* `source` with the axes of `layout`: transposed, with diagonals taken, and summed over its other labels. */
static pc_tensor *arrange(einsum *e, const term *source, const term *layout) {
    pc_lower *l = e->l;
    term dropped = {0};
    add_labels(l, &dropped, source, ~layout->set);
    pc_shape shape = shape_of(e, layout), summed = shape_of(e, &dropped), full = shape_of(e, source);
    pc_index kept = pc_vars(&shape), swept = {0}, from = {0};
    pc_expr k = dropped.rank ? pc_sweep(l, &summed, ~0U, &swept) : NULL, by_label[LABELS] = {0};
    for (int axis = 0; axis < layout->rank; axis++)
        by_label[layout->labels[axis]] = kept.at[axis];
    for (int axis = 0; axis < dropped.rank; axis++)
        by_label[dropped.labels[axis]] = swept.at[axis];
    for (int axis = 0; axis < source->rank; axis++)
        from.at[axis] = by_label[source->labels[axis]];
    pc_expr value = pc_read_broadcast(l, source->tensor, &full, from.at);
    return pc_emit_map(l, source->tensor->dtype, &shape, k ? pc_wrapping(pc_reduce(PC_ADD, k, value)) : value);
}

/* `source` as [batch..., rows, columns]. */
static pc_tensor *as_matrices(einsum *e, const term *source, const term *batch, const term *rows, const term *columns) {
    term layout = *batch;
    add_labels(e->l, &layout, rows, rows->set);
    add_labels(e->l, &layout, columns, columns->set);
    pc_tensor *x = arrange(e, source, &layout);
    pc_shape shape = shape_of(e, batch);
    pc_push_dim(e->l, &shape, pc_shape_product(e->l->pool, &x->shape, batch->rank, batch->rank + rows->rank));
    pc_push_dim(e->l, &shape, pc_shape_product(e->l->pool, &x->shape, batch->rank + rows->rank, layout.rank));
    return pc_emit_reshape(e->l, x, &shape);
}

static term contract(einsum *e, const term *a, const term *b, label_set needed) {
    pc_lower *l = e->l;
    term batch = {0}, rows = {0}, columns = {0}, depth = {0};
    add_labels(l, &batch, a, b->set & needed);
    add_labels(l, &depth, a, b->set & ~needed);
    add_labels(l, &rows, a, ~b->set & needed);
    add_labels(l, &columns, b, ~a->set & needed);
    pc_tensor *left = as_matrices(e, a, &batch, &rows, &depth), *right = as_matrices(e, b, &batch, &depth, &columns);
    term result = batch;
    add_labels(l, &result, &rows, rows.set);
    add_labels(l, &result, &columns, columns.set);
    pc_shape shape = shape_of(e, &result);
    result.tensor = pc_emit_reshape(l, pc_emit_matmul(l, left->dtype, left, right), &shape);
    return result;
}

static void lower_einsum(pc_lower *l) {
    einsum e = {l};
    pc_tensor *first = pc_number_input(l, 0);
    const char *text = pc_attr_string(l, "equation", ""), *arrow = strstr(text, "->");
    const char *end = arrow ? arrow : text + strlen(text);
    int count = pc_input_count(l);
    term *terms = PC_ARRAY(l->arena, term, count);
    for (int i = 0; i < count; i++) {
        const char *comma = memchr(text, ',', (size_t)(end - text));
        if ((comma != NULL) != (i + 1 < count))
            pc_invalid(l, "the equation must have a term for each of %d inputs", count);
        terms[i] = parse_operand(&e, text, (size_t)((comma ? comma : end) - text), pc_input_like(l, i, first));
        text = comma ? comma + 1 : end;
    }
    term result = parse_result(&e, arrow ? arrow + 2 : NULL, terms, count), product = terms[0];
    label_set *needed_after = PC_ARRAY(l->arena, label_set, count);
    for (int i = count - 1; i >= 0; i--)
        needed_after[i] = i + 1 < count ? needed_after[i + 1] | terms[i + 1].set : result.set;
    for (int i = 1; i < count; i++)
        product = contract(&e, &product, &terms[i], needed_after[i]);
    pc_output(l, 0, arrange(&e, &product, &result));
}

const pc_operator pc_einsum_operators[] = {
    {"Einsum", lower_einsum, 0, NULL, "Operands are joined from left to right."},
    {0},
};
