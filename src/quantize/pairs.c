/* Writes the choices into the graph, as QuantizeLinear and DequantizeLinear nodes. */
#include <math.h>
#include <string.h>

#include "quantize/quantize.h"

/* A zero point costs a convolution work at each border, so a range is stretched this far to do without one. */
static const float SYMMETRIC_STRETCH = 1.15F;

/* A group's names in one graph; each is NULL until it is made. */
typedef struct names {
    const char *scale, *zero;
    const char *rounded;  /* the input, divided by its factors and through the pair */
    const char *restored; /* and with its factors again */
} names;

static names *names_of(pc_editor *e, const pc_group *g) {
    names *n = pc_table_get(&e->made, &g, sizeof(uintptr_t));
    if (n)
        return n;
    n = PC_NEW(e->arena, names);
    pc_table_put(&e->made, &g, sizeof(uintptr_t), n);
    precast_tensor scale = pc_blank_tensor(e->arena, g->dtype, 0, NULL),
                   zero = pc_blank_tensor(e->arena, e->q->to, 0, NULL);
    float extent = fmaxf(-g->lowest, g->highest), step;
    if (e->q->to != PRECAST_INT8) {
        step = pc_stored_scale(g->dtype, extent / (float)pc_dtype_highest(e->q->to).f);
    } else if (2 * extent <= SYMMETRIC_STRETCH * (g->highest - g->lowest)) {
        step = pc_stored_scale(g->dtype, extent / INT8_MAX);
    } else {
        step = pc_stored_scale(g->dtype, (g->highest - g->lowest) / UINT8_MAX);
        *(int8_t *)zero.data = (int8_t)(INT8_MIN + fminf(rintf(-g->lowest / step), UINT8_MAX));
    }
    pc_store_scalar(g->dtype, scale.data, 0, (pc_scalar){.f = step});
    n->scale = pc_add_constant(e, g->input, "scale", scale);
    /* ONNX Runtime drops a Relu before a QuantizeLinear that has an 8-bit float for a zero point. */
    n->zero = e->q->to == PRECAST_INT8 ? pc_add_constant(e, g->input, "zero_point", zero) : NULL;
    return n;
}

/* `x`, which has `count` of the channels from `first` on, times their factors or the inverses. */
static const char *with_factors(pc_editor *e, const pc_group *g, const char *x, int64_t first, int64_t count,
                                bool inverse) {
    if (!g->factors)
        return x;
    int64_t shape[PRECAST_MAX_RANK] = {count};
    int rank = g->channels_first ? g->rank - 1 : 1;
    for (int axis = 1; axis < rank; axis++)
        shape[axis] = 1;
    precast_tensor factors = pc_blank_tensor(e->arena, g->dtype, rank, shape);
    for (int64_t c = 0; c < count; c++)
        pc_store_scalar(g->dtype, factors.data, c,
                        (pc_scalar){.f = inverse ? 1 / g->factors[first + c] : g->factors[first + c]});
    const char *name = pc_add_constant(e, g->input, inverse ? "inverse_factors" : "factors", factors);
    const char *product = pc_fresh_name(e, g->input, inverse ? "balanced" : "restored");
    PC_ADD_NODE(e, "Mul", product, x, name);
    return product;
}

/* 0 if that is not known. */
static int64_t channels_of(const pc_editor *e, const char *image) {
    const pc_tensor *tensor = pc_table_get_text(&e->q->tensors, image);
    bool known = tensor && tensor->storage != PC_BOXED && tensor->shape.rank > 1 && pc_is_const(tensor->shape.dims[1]);
    return known ? tensor->shape.dims[1]->value.i : 0;
}

/* Whether a node takes the maximum of its input's pixels, or joins known numbers of channels. */
static bool commutes_with_rounding(const pc_editor *e, const pc_group *g, const pc_node *node) {
    if (!pc_is_op(node, "Concat") && !(pc_is_op(node, "MaxPool") && node->outputs.count == 1))
        return false;
    int64_t channels = 0;
    for (int i = 0; i < node->inputs.count; i++)
        channels += channels_of(e, node->inputs.items[i]);
    return channels == g->channel_count && (pc_node_int(node, "axis", 1) + g->rank) % g->rank == 1;
}

static const char *through_pair(pc_editor *e, const pc_group *g, const char *x) {
    const names *n = names_of(e, g);
    const char *codes = pc_fresh_name(e, x, "codes");
    pc_node *node = PC_ADD_NODE(e, "QuantizeLinear", codes, x, n->scale, n->zero);
    if (!n->zero)
        pc_set_node_int(e, node, "output_dtype", e->q->to);
    return PC_ADD_NODE(e, "DequantizeLinear", pc_fresh_name(e, x, "rounded"), codes, n->scale, n->zero)
        ->outputs.items[0];
}

/* A maximum and a Concat commute with rounding, so they can work on codes. This repeats the node that makes the input
 * with the pair before it too; the first one goes if nothing else reads it. */
static const char *balance_early(pc_editor *e, const pc_group *g) {
    const pc_node *writer = pc_writer_of(e->values, g->input);
    if (!g->channels_first || e->q->to != PRECAST_INT8 || !commutes_with_rounding(e, g, writer))
        return NULL;
    pc_readers readers = pc_readers_of(e->values, g->input);
    for (int i = 0; i < readers.count; i++) {
        const pc_site *site = readers.items[i] ? pc_site_of(e->q, readers.items[i]) : NULL;
        if (!site || site->group != g)
            return NULL;
    }
    const char **inputs = PC_ARRAY(e->arena, const char *, writer->inputs.count + 1);
    for (int64_t i = 0, first = 0; i < writer->inputs.count; i++) {
        int64_t count = channels_of(e, writer->inputs.items[i]);
        inputs[i] = through_pair(e, g, with_factors(e, g, writer->inputs.items[i], first, count, true));
        first += count;
    }
    pc_node *twin = pc_add_node(e, writer->op_type, pc_fresh_name(e, g->input, "early"), inputs);
    twin->name = writer->name;
    twin->attributes = writer->attributes;
    return twin->outputs.items[0];
}

static const char *rounded_input(pc_editor *e, const pc_group *g) {
    names *n = names_of(e, g);
    if (!n->rounded) {
        const char *early = balance_early(e, g);
        n->rounded = through_pair(e, g, early ? early : with_factors(e, g, g->input, 0, g->channel_count, true));
    }
    return n->rounded;
}

static const char *dequantized_weights(pc_editor *e, const pc_site *site, const char *name) {
    const char *codes = pc_add_constant(e, name, "codes", site->codes);
    const char *scales = pc_add_constant(e, name, "scale", site->scales);
    const char *zeros = pc_add_constant(e, name, "zero_point", site->zeros);
    pc_node *node = PC_ADD_NODE(e, "DequantizeLinear", pc_fresh_name(e, name, "rounded"), codes, scales, zeros);
    bool by_block = e->q->to == PRECAST_INT4;
    pc_set_node_int(e, node, "axis", site->columns_last != by_block);
    if (by_block)
        pc_set_node_int(e, node, "block_size", PC_INT4_BLOCK);
    return node->outputs.items[0];
}

static void narrow(pc_editor *e, const pc_node *original, pc_node *node) {
    const pc_site *site = pc_site_of(e->q, original);
    const pc_group *g = site && pc_is_narrowed(site->group) ? site->group : NULL;
    const char **inputs = node->inputs.items;
    if (g && site->source) {
        inputs[0] = e->q->to == PRECAST_INT4 ? inputs[0] : rounded_input(e, g);
        inputs[1] = dequantized_weights(e, site, inputs[1]);
    } else if (g) {
        names *n = names_of(e, g);
        n->restored = n->restored ? n->restored : with_factors(e, g, rounded_input(e, g), 0, g->channel_count, false);
        inputs[strcmp(inputs[0], g->input) != 0] = n->restored;
    }
    PC_PUSH(e->arena, e->graph->nodes, node);
}

pc_model *pc_narrow_products(pc_arena *arena, pc_quantizer *q) {
    return pc_edit_model(arena, q, q->model, narrow);
}
