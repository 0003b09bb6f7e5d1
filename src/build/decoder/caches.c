/* Gives a decoder caches in pages, in place of its past keys and values. */
#include "build/decoder/rewriter.h"
#include "ir/dtype.h"
#include "ops/table.h"

/* ---- Pasts ---- */

typedef struct past {
    const precast_port *port; /* NULL for a value that is no past */
    precast_dtype dtype;      /* in which the model uses it */
} past;

/* To fill one of transformers' caches from the inputs leaves a Concat of each alone. */
static bool is_copy(const pc_node *node) {
    return (pc_node_is(node, "Concat") || pc_node_is(node, "Identity")) && node->inputs.count == 1;
}

/* A float16 model may have float32 inputs, with casts behind them. */
static past past_behind(const pc_rewriter *r, const pc_node *node, int input) {
    const pc_node *maker = pc_maker_of(r, node, input);
    for (; is_copy(maker); input = 0) {
        node = maker;
        maker = pc_maker_of(r, node, 0);
    }
    bool is_cast = pc_node_is(maker, "Cast");
    const precast_port *port =
        pc_table_get_text(&r->inputs, is_cast ? pc_name_at(&maker->inputs, 0) : pc_name_at(&node->inputs, input));
    if (!port || port->rank != 4 || !pc_is_float(port->dtype))
        return (past){0};
    int64_t dtype = is_cast ? pc_number_of(maker, "to", 0) : port->dtype;
    bool is_usual = dtype == PRECAST_FLOAT32 || dtype == PRECAST_FLOAT16 || dtype == PRECAST_BFLOAT16;
    return is_usual || !is_cast ? (past){port, (precast_dtype)dtype} : (past){0};
}

static int64_t stated_size(const precast_port *port, int axis) {
    if (port->shape[axis] <= 0)
        pc_fail(PRECAST_UNSUPPORTED, PC_NO_DECODER "input '%s' does not state its heads and their size", port->name);
    return port->shape[axis];
}

/* Gives the name of a cache for the past at an input of `old`. Its update is the next output of `node`. */
static const char *add_cache(pc_rewriter *r, const pc_node *old, int input, pc_node *node) {
    past source = past_behind(r, old, input);
    if (!source.port)
        pc_fail(PRECAST_UNSUPPORTED, PC_NO_DECODER "the past of node '%s' is no floating input of the model",
                old->name);
    pc_precision precision = r->options->precision;
    precast_dtype dtype = precision == PC_FP32 ? PRECAST_FLOAT32 : source.dtype;
    if (dtype == PRECAST_FLOAT32 && (precision == PC_FP16 || precision == PC_BF16))
        dtype = precision == PC_FP16 ? PRECAST_FLOAT16 : PRECAST_BFLOAT16;
    const char *name = pc_format(r->arena, "generator.cache.%s", source.port->name);
    const char *updated = pc_format(r->arena, "generator.updated.%s", source.port->name);
    precast_port port = pc_make_port(r->arena, name, PRECAST_TENSOR, dtype, 4);
    port.axis_names[0] = "pages";
    port.shape[2] = PC_PAGE_TOKENS;
    PC_PUSH(r->arena, r->graph->inputs, port);
    PC_PUSH(r->arena, r->graph->outputs, pc_make_port(r->arena, updated, PRECAST_TENSOR, dtype, 4));
    PC_PUSH(r->arena, node->outputs, updated);
    return name;
}

/* Has the node ask a tensor with the shape that the past seems to have. */
static void stand_in_for_past(pc_rewriter *r, const pc_node *old) {
    const precast_port *port = past_behind(r, old, 0).port;
    pc_node *node = pc_new_node(r, "GeneratorPast", pc_format(r->arena, "generator.shape.%d", r->graph->nodes.count));
    pc_set_number(r, node, "heads", stated_size(port, 1));
    pc_set_number(r, node, "width", stated_size(port, 3));
    pc_read_own_inputs(r, node, PC_IN_TOKENS, PC_IN_TOKENS);
    PC_PUSH(r->arena, node->outputs, node->name);
    pc_keep_node(r, old)->inputs.items[0] = node->name;
}

/* ---- Operators that keep a cache ---- */

/* `sources` has, for each input of GroupQueryAttention, the node's own, or -1 for one that the pages replace. */
static void page_attention(pc_rewriter *r, const pc_node *old, const int sources[16]) {
    enum { KEY_CACHE = 3, SCALES = 12 };
    if (!pc_number_of(old, "causal", 1) || !pc_number_of(old, "is_causal", 1))
        pc_fail(PRECAST_UNSUPPORTED, PC_NO_DECODER "node '%s' is not causal", old->name);
    if (pc_number_of(old, "rotary_offset", 0))
        pc_fail(PRECAST_UNSUPPORTED, PC_NO_DECODER "node '%s' has a 'rotary_offset'", old->name);
    if (*pc_name_at(&old->inputs, sources[SCALES]))
        pc_fail(PRECAST_UNSUPPORTED, PC_NO_DECODER "node '%s' has a quantised cache", old->name);
    const char *unknown = pc_unknown_microsoft_attribute(old);
    if (unknown)
        pc_fail(PRECAST_UNSUPPORTED, PC_NO_DECODER "node '%s' has the attribute '%s', which Precast does not know",
                old->name, unknown);
    pc_node *node = pc_new_node(r, "GeneratorAttention", old->name);
    for (int i = 0; i < old->attributes.count; i++)
        PC_PUSH(r->arena, node->attributes, old->attributes.items[i]);
    for (int i = 0; i < 16; i++)
        PC_PUSH(r->arena, node->inputs, sources[i] < 0 ? "" : pc_name_at(&old->inputs, sources[i]));
    pc_read_own_inputs(r, node, PC_IN_POSITIONS, PC_IN_STARTS);
    PC_PUSH(r->arena, node->outputs, pc_name_at(&old->outputs, 0));
    for (int i = KEY_CACHE; i < KEY_CACHE + 2; i++)
        node->inputs.items[i] = add_cache(r, old, sources[i], node);
}

/* ---- Joins of a past and new rows ---- */

/* `joined` names the result, for two inputs of `old`. */
static pc_node *page_join(pc_rewriter *r, const pc_node *old, int past_input, int fresh_input, const char *joined) {
    pc_node *node = pc_new_node(r, "GeneratorConcat", old->name);
    PC_PUSH(r->arena, node->outputs, joined);
    PC_PUSH(r->arena, node->inputs, pc_name_at(&old->inputs, fresh_input));
    const char *cache = add_cache(r, old, past_input, node);
    PC_PUSH(r->arena, node->inputs, cache);
    pc_read_own_inputs(r, node, PC_IN_POSITIONS, PC_IN_STARTS);
    return node;
}

static bool extends_past(const pc_rewriter *r, const pc_node *node) {
    int64_t axis = pc_number_of(node, "axis", 0);
    return pc_node_is(node, "Concat") && node->inputs.count == 2 && past_behind(r, node, 0).port &&
           (axis == 2 || axis == -2);
}

/* Attention that joins its past itself gets the joined keys and values instead. Its one query is the last, and so sees
 * all of them but the padding. */
static void join_before(pc_rewriter *r, const pc_node *old, int past_keys, const char *causal_attribute) {
    enum { KEYS = 1 };
    if (!*pc_name_at(&old->inputs, KEYS) || !*pc_name_at(&old->inputs, KEYS + 1))
        pc_fail(PRECAST_UNSUPPORTED, PC_NO_DECODER "node '%s' has its keys and values packed together", old->name);
    if (pc_number_of(old, "left_window_size", -1) >= 0)
        pc_fail(PRECAST_UNSUPPORTED, PC_NO_DECODER "node '%s' has a 'left_window_size'", old->name);
    const char *joined[2];
    for (int i = 0; i < 2; i++) {
        joined[i] = pc_format(r->arena, "generator.joined.%d", r->graph->nodes.count);
        pc_node *join = page_join(r, old, past_keys + i, KEYS + i, joined[i]);
        pc_set_number(r, join, "heads", stated_size(past_behind(r, old, past_keys + i).port, 1));
    }
    pc_node *node = pc_keep_node(r, old);
    for (int i = 0; i < 2; i++) {
        node->inputs.items[KEYS + i] = joined[i];
        node->inputs.items[past_keys + i] = "";
    }
    pc_set_number(r, node, causal_attribute, 0);
}

bool pc_page_node(pc_rewriter *r, const pc_node *old) {
    enum { MULTI_HEAD_PAST = 6, ATTENTION_PAST = 4 };
    if (pc_node_is(old, "GroupQueryAttention"))
        page_attention(r, old, (int[]){0, 1, 2, 3, 4, -1, -1, 7, 8, -1, 10, 11, 12, 13, 14, 15});
    else if (pc_node_is(old, "PagedAttention"))
        page_attention(r, old, (int[]){0, 1, 2, 3, 4, -1, -1, 8, 9, -1, -1, 11, 14, 15, 12, 13});
    else if (pc_node_is(old, "MultiHeadAttention") && past_behind(r, old, MULTI_HEAD_PAST).port)
        join_before(r, old, MULTI_HEAD_PAST, "unidirectional");
    else if (pc_node_is(old, "Attention") && !*old->domain && past_behind(r, old, ATTENTION_PAST).port)
        join_before(r, old, ATTENTION_PAST, "is_causal");
    else if (extends_past(r, old))
        page_join(r, old, 0, 1, pc_name_at(&old->outputs, 0));
    else if (pc_node_is(old, "Shape") && past_behind(r, old, 0).port)
        stand_in_for_past(r, old);
    else
        return false;
    return true;
}
