/* The decoder runs with each token as a row of its batch and a sequence of length 1, so all but attention stays as it
 * is. To the nodes that ask, every sequence seems padded on the left to the whole context. */
#include "build/generator_model.h"

#include <string.h>

#include "base/log.h"
#include "ir/dtype.h"
#include "ops/table.h"

#define NO_DECODER "the model is no decoder that can generate text: "

static const struct {
    const char *name, *axis;
    precast_dtype dtype;
    int columns; /* 0 for a vector */
} own_inputs[PC_IN_CACHES] = {
    {"generator.tokens", "tokens", PRECAST_INT32},      {"generator.positions", "tokens", PRECAST_INT32},
    {"generator.first_pages", "tokens", PRECAST_INT32}, {"generator.pages", "entries", PRECAST_INT32},
    {"generator.starts", "starts", PRECAST_INT32},      {"generator.previous", "sequences", PRECAST_INT32},
    {"generator.rows", "rows", PRECAST_INT32},          {"generator.edited", "edits", PRECAST_INT32, 2},
    {"generator.edits", "edits", PRECAST_FLOAT32, 2},   {"generator.settings", "drawn", PRECAST_FLOAT32, 3},
    {"generator.seeds", "drawn", PRECAST_INT64},        {"generator.scored", "scored", PRECAST_INT32},
};

static const struct {
    const char *name;
    precast_dtype dtype;
    int rank;
} own_outputs[PC_OUT_CACHES] = {
    {"generator.choices", PRECAST_INT32, 1},     {"generator.log_probabilities", PRECAST_FLOAT32, 1},
    {"generator.best_tokens", PRECAST_INT32, 2}, {"generator.best_log_probabilities", PRECAST_FLOAT32, 2},
    {PC_LIMITS_NAME, PRECAST_BOOL, 3},
};

typedef struct rewriter {
    pc_arena *arena;
    const precast_options *options;
    const pc_graph *old;
    pc_graph *graph;
    int64_t context;
    pc_table inputs;       /* the old ports, by name */
    pc_table makers;       /* nodes by their outputs: the old graph's, and once they are rewritten the new one's */
    pc_table constants;    /* the tensors of initializers and Constant nodes, by name */
    bool counts_positions; /* and has been given the true ones */
} rewriter;

/* ---- Nodes ---- */

static bool is(const pc_node *node, const char *type) {
    return node && !strcmp(node->op_type, type);
}

static const char *item(const pc_strings *names, int index) {
    return index < names->count ? names->items[index] : "";
}

static bool is_one_integer(const rewriter *r, const char *name, int64_t *value) {
    const precast_tensor *tensor = pc_table_get_text(&r->constants, name);
    if (!tensor || !pc_is_integer(tensor->dtype) || tensor->rank > 1 || (tensor->rank && tensor->shape[0] != 1))
        return false;
    *value = pc_load_scalar(tensor->dtype, tensor->data, 0).i;
    return true;
}

static void set_number(rewriter *r, pc_node *node, const char *name, int64_t value) {
    PC_PUSH(r->arena, node->attributes, {name, PC_ATTRIBUTE_INTS, false, 1, pc_copy(r->arena, &value, sizeof value)});
}

/* A node with no inputs or outputs yet. One of ONNX's own has the type as it is. */
static pc_node *add_node(rewriter *r, const char *type, const char *name) {
    enum { OPSET = 21 };
    bool own = !strncmp(type, "Generator", strlen("Generator"));
    pc_node *node = PC_NEW(r->arena, pc_node);
    *node = (pc_node){name, type, own ? PC_OWN_DOMAIN : "", own ? 1 : OPSET};
    if (own)
        set_number(r, node, "context_length", r->context);
    PC_PUSH(r->arena, r->graph->nodes, node);
    return node;
}

static void add_inputs(rewriter *r, pc_node *node, pc_generator_input first, pc_generator_input last) {
    for (pc_generator_input i = first; i <= last; i++)
        PC_PUSH(r->arena, node->inputs, own_inputs[i].name);
}

static pc_node *copy_node(rewriter *r, const pc_node *old) {
    pc_node *node = pc_copy(r->arena, old, sizeof *old);
    node->inputs = (pc_strings){0};
    for (int i = 0; i < old->inputs.count; i++)
        PC_PUSH(r->arena, node->inputs, old->inputs.items[i]);
    PC_PUSH(r->arena, r->graph->nodes, node);
    return node;
}

/* ---- Caches ---- */

static const precast_port *past_port(const rewriter *r, const char *name) {
    const precast_port *port = pc_table_get_text(&r->inputs, name);
    return port && port->rank == 4 && pc_is_float(port->dtype) ? port : NULL;
}

/* Gives the names of the cache's input and output. */
static void add_cache(rewriter *r, const pc_node *node, const char *past, const char *names[2]) {
    const precast_port *old = past_port(r, past);
    if (!old)
        pc_fail(PRECAST_UNSUPPORTED, NO_DECODER "the past of node '%s' is no floating input of the model", node->name);
    pc_precision precision = r->options->precision;
    precast_dtype dtype = precision == PC_FP32 ? PRECAST_FLOAT32 : old->dtype;
    if (dtype == PRECAST_FLOAT32 && (precision == PC_FP16 || precision == PC_BF16))
        dtype = precision == PC_FP16 ? PRECAST_FLOAT16 : PRECAST_BFLOAT16;
    names[0] = pc_format(r->arena, "generator.cache.%s", past);
    names[1] = pc_format(r->arena, "generator.updated.%s", past);
    precast_port port = pc_make_port(r->arena, names[0], PRECAST_TENSOR, dtype, 4);
    port.axis_names[0] = "pages";
    port.shape[1] = PC_PAGE_TOKENS;
    PC_PUSH(r->arena, r->graph->inputs, port);
    PC_PUSH(r->arena, r->graph->outputs, pc_make_port(r->arena, names[1], PRECAST_TENSOR, dtype, 4));
}

/* `sources` has, for each input of GroupQueryAttention, the node's own, or -1 for one that the pages replace. */
static void page_attention(rewriter *r, const pc_node *old, const int sources[16]) {
    enum { KEY_CACHE = 3, SCALES = 12 };
    pc_node *node = add_node(r, "GeneratorAttention", old->name);
    for (int i = 0; i < old->attributes.count; i++) {
        const pc_attribute *a = &old->attributes.items[i];
        if ((!strcmp(a->name, "causal") || !strcmp(a->name, "is_causal")) && a->ints && !a->ints[0])
            pc_fail(PRECAST_UNSUPPORTED, NO_DECODER "node '%s' is not causal", old->name);
        if (!strcmp(a->name, "rotary_offset") && a->ints && a->ints[0])
            pc_fail(PRECAST_UNSUPPORTED, NO_DECODER "node '%s' has a 'rotary_offset'", old->name);
        PC_PUSH(r->arena, node->attributes, *a);
    }
    for (int i = 0; i < 16; i++)
        PC_PUSH(r->arena, node->inputs, sources[i] < 0 ? "" : item(&old->inputs, sources[i]));
    if (*node->inputs.items[SCALES])
        pc_fail(PRECAST_UNSUPPORTED, NO_DECODER "node '%s' has a quantised cache", old->name);
    add_inputs(r, node, PC_IN_POSITIONS, PC_IN_STARTS);
    PC_PUSH(r->arena, node->outputs, item(&old->outputs, 0));
    for (int i = KEY_CACHE; i < KEY_CACHE + 2; i++) {
        const char *names[2];
        add_cache(r, old, node->inputs.items[i], names);
        node->inputs.items[i] = names[0];
        PC_PUSH(r->arena, node->outputs, names[1]);
    }
}

static bool extends_past(const rewriter *r, const pc_node *node) {
    const pc_attribute *axis = pc_find_attribute(node, "axis");
    return is(node, "Concat") && node->inputs.count == 2 && past_port(r, node->inputs.items[0]) && axis && axis->ints &&
           (axis->ints[0] == 2 || axis->ints[0] == -2);
}

static void page_concat(rewriter *r, const pc_node *old) {
    const char *names[2];
    add_cache(r, old, old->inputs.items[0], names);
    pc_node *node = add_node(r, "GeneratorConcat", old->name);
    PC_PUSH(r->arena, node->inputs, old->inputs.items[1]);
    PC_PUSH(r->arena, node->inputs, names[0]);
    add_inputs(r, node, PC_IN_POSITIONS, PC_IN_STARTS);
    PC_PUSH(r->arena, node->outputs, item(&old->outputs, 0));
    PC_PUSH(r->arena, node->outputs, names[1]);
}

/* Gives the name of a tensor with the shape that the past seems to have. */
static const char *add_past_shape(rewriter *r, const precast_port *past) {
    const char *name = pc_format(r->arena, "generator.shape.%d", r->graph->nodes.count);
    if (past->shape[1] <= 0 || past->shape[3] <= 0)
        pc_fail(PRECAST_UNSUPPORTED, NO_DECODER "input '%s' does not state its heads and their size", past->name);
    pc_node *node = add_node(r, "GeneratorPast", name);
    set_number(r, node, "heads", past->shape[1]);
    set_number(r, node, "width", past->shape[3]);
    add_inputs(r, node, PC_IN_TOKENS, PC_IN_TOKENS);
    PC_PUSH(r->arena, node->outputs, name);
    return name;
}

/* ---- Positions ---- */

/* Whether the node makes [1, tokens] of a count from the past's length. */
static bool counts_from_past(const rewriter *r, const pc_node *node) {
    const pc_node *range = is(node, "Unsqueeze") ? pc_table_get_text(&r->makers, item(&node->inputs, 0)) : NULL;
    if (!is(range, "Range") || pc_table_get_text(&r->constants, item(&range->inputs, 0)))
        return false;
    int64_t axis = -1;
    return is_one_integer(r, item(&node->inputs, 1), &axis) && axis == 0;
}

static bool takes_position(const rewriter *r, const pc_node *node, int input) {
    const precast_tensor *table = is(node, "Gather") ? pc_table_get_text(&r->constants, item(&node->inputs, 0)) : NULL;
    return is(node, "Cos") || is(node, "Sin") || (input == 1 && table && pc_is_float(table->dtype));
}

static int counted_input(const rewriter *r, const pc_node *node) {
    for (int i = 0; i < node->inputs.count; i++)
        if (counts_from_past(r, pc_table_get_text(&r->makers, node->inputs.items[i])))
            return i;
    return -1;
}

/* Whether what the node at `first` makes goes to rotary angles or a table of positions, and to no mask. */
static bool leads_to_positions(const rewriter *r, int first, int input) {
    pc_table reached = {.arena = r->arena};
    bool found = false;
    for (int i = first; i < r->old->nodes.count; i++) {
        const pc_node *node = r->old->nodes.items[i];
        for (int j = 0; j < node->inputs.count && !is(node, "Shape"); j++) {
            if (i == first ? j != input : !pc_table_get_text(&reached, node->inputs.items[j]))
                continue;
            if (!strncmp(node->op_type, "Less", 4) || !strncmp(node->op_type, "Greater", 7))
                return false;
            found |= takes_position(r, node, j);
            if (!takes_position(r, node, j))
                pc_table_put_text(&reached, item(&node->outputs, 0), node);
        }
    }
    return found;
}

/* An export with no `position_ids` counts on from the past's length, which is the same for all padded sequences. That
 * suits its mask, but its embeddings need the true positions. */
static void give_true_positions(rewriter *r, int index, pc_node *copy) {
    int input = pc_table_get_text(&r->inputs, "position_ids") ? -1 : counted_input(r, copy);
    if (input >= 0 && leads_to_positions(r, index, input)) {
        copy->inputs.items[input] = "generator.position_ids";
        r->counts_positions = true;
    }
}

static bool has_node(const pc_graph *graph, const char *type) {
    for (int i = 0; i < graph->nodes.count; i++)
        if (is(graph->nodes.items[i], type))
            return true;
    return false;
}

/* A running sum of the mask gives the right positions too. */
static void check_positions(const rewriter *r, const pc_table *needed) {
    bool is_given = pc_table_get_text(&r->inputs, "position_ids") && pc_table_get_text(needed, "position_ids");
    if (has_node(r->graph, "GeneratorConcat") && !is_given && !r->counts_positions && !has_node(r->graph, "CumSum"))
        pc_fail(PRECAST_UNSUPPORTED,
                NO_DECODER "it has no input 'position_ids', so its sequences cannot differ in length");
}

static void rewrite_node(rewriter *r, int index) {
    const pc_node *old = r->old->nodes.items[index];
    const precast_port *past = past_port(r, item(&old->inputs, 0));
    if (is(old, "GroupQueryAttention")) {
        page_attention(r, old, (int[]){0, 1, 2, 3, 4, -1, -1, 7, 8, -1, 10, 11, 12, 13, 14, 15});
    } else if (is(old, "PagedAttention")) {
        page_attention(r, old, (int[]){0, 1, 2, 3, 4, -1, -1, 8, 9, -1, -1, 11, 14, 15, 12, 13});
    } else if (extends_past(r, old)) {
        page_concat(r, old);
    } else if (is(old, "Shape") && past) {
        const char *stand_in = add_past_shape(r, past);
        copy_node(r, old)->inputs.items[0] = stand_in;
    } else {
        give_true_positions(r, index, copy_node(r, old));
    }
}

/* ---- The logits ---- */

static bool has_constant_operands(const rewriter *r, const pc_node *node) {
    for (int i = 1; i < node->inputs.count; i++) {
        const precast_tensor *constant = pc_table_get_text(&r->constants, node->inputs.items[i]);
        if (!constant || constant->rank > 1)
            return false;
    }
    return true;
}

static bool is_elementwise(const rewriter *r, const pc_node *node) {
    static const char *const types[] = {"Add", "Cast", "Div", "Identity", "Mul", "Tanh"};
    for (int i = 0; i < PC_COUNT(types); i++)
        if (is(node, types[i]) && node->inputs.count)
            return has_constant_operands(r, node);
    return false;
}

static const char *add_row_gather(rewriter *r, const char *source) {
    pc_node *node = add_node(r, "Gather", "generator.sampled");
    PC_PUSH(r->arena, node->inputs, source);
    add_inputs(r, node, PC_IN_ROWS, PC_IN_ROWS);
    PC_PUSH(r->arena, node->outputs, node->name);
    return node->name;
}

/* Picks the sampled rows before the last product where it is found, so that the others get no logits. */
static void add_sampler(rewriter *r) {
    const char *logits = r->old->outputs.count ? r->old->outputs.items[0].name : "";
    for (int i = 0; i < r->old->outputs.count; i++)
        logits = strcmp(r->old->outputs.items[i].name, "logits") ? logits : "logits";
    pc_node *maker = pc_table_get_text(&r->makers, logits);
    while (is_elementwise(r, maker))
        maker = pc_table_get_text(&r->makers, maker->inputs.items[0]);
    bool is_product = (is(maker, "MatMul") || is(maker, "MatMulNBits")) && maker->inputs.count;
    if (!is_product && strcmp(logits, "logits") != 0)
        pc_fail(PRECAST_UNSUPPORTED, NO_DECODER "no output is named 'logits' or comes from a product");
    if (is_product)
        maker->inputs.items[0] = add_row_gather(r, maker->inputs.items[0]);
    else
        logits = add_row_gather(r, logits);

    pc_node *node = add_node(r, "GeneratorSample", "generator.sample");
    set_number(r, node, "best", PC_BEST_TOKENS);
    PC_PUSH(r->arena, node->inputs, logits);
    add_inputs(r, node, PC_IN_EDITED, PC_IN_SCORED);
    for (int i = 0; i < PC_OUT_CACHES; i++)
        PC_PUSH(r->arena, node->outputs, own_outputs[i].name);
}

/* ---- The decoder's own inputs ---- */

/* Drops the nodes that no output needs, and gives the names of all that the others read. */
static pc_table prune(rewriter *r) {
    pc_table needed = {.arena = r->arena}, kept = {.arena = r->arena};
    pc_strings waiting = {0};
    for (int i = 0; i < r->graph->outputs.count; i++)
        PC_PUSH(r->arena, waiting, r->graph->outputs.items[i].name);
    while (waiting.count) {
        const char *name = waiting.items[--waiting.count];
        const pc_node *maker = *name ? pc_table_get_text(&r->makers, name) : NULL;
        pc_table_put_text(&needed, name, name);
        if (!maker || pc_table_get(&kept, &maker, sizeof maker))
            continue;
        pc_table_put(&kept, &maker, sizeof maker, maker);
        pc_strings reads = pc_node_reads(r->arena, maker);
        for (int i = 0; i < reads.count; i++)
            PC_PUSH(r->arena, waiting, reads.items[i]);
    }
    int count = 0;
    for (int i = 0; i < r->graph->nodes.count; i++)
        if (pc_table_get(&kept, &r->graph->nodes.items[i], sizeof(pc_node *)))
            r->graph->nodes.items[count++] = r->graph->nodes.items[i];
    r->graph->nodes.count = count;
    return needed;
}

static void make_inputs(rewriter *r, const pc_table *needed) {
    enum { IDS, POSITION_IDS, MASK, ROLES };
    static const char *const names[ROLES] = {"input_ids", "position_ids", "attention_mask"};
    const precast_port *ports[ROLES];
    for (int role = 0; role < ROLES; role++)
        ports[role] = pc_table_get_text(&r->inputs, names[role]);
    for (int i = 0; i < r->old->inputs.count; i++) {
        const precast_port *port = &r->old->inputs.items[i];
        if (!pc_table_get_text(needed, port->name) || pc_table_get_text(&r->constants, port->name) ||
            port == ports[IDS] || port == ports[POSITION_IDS] || port == ports[MASK])
            continue;
        if (ports[IDS] || !pc_is_integer(port->dtype) || port->rank != 2)
            pc_fail(PRECAST_UNSUPPORTED,
                    NO_DECODER "it needs the input '%s', which is no token, position, mask or cache", port->name);
        ports[IDS] = port;
    }
    if (!ports[IDS])
        pc_fail(PRECAST_UNSUPPORTED, NO_DECODER "it has no input for tokens");
    pc_node *node = add_node(r, "GeneratorInputs", "generator.inputs");
    set_number(r, node, "flat", ports[IDS]->rank == 1);
    add_inputs(r, node, PC_IN_TOKENS, PC_IN_TOKENS);
    add_inputs(r, node, PC_IN_PREVIOUS, PC_IN_PREVIOUS);
    add_inputs(r, node, PC_IN_POSITIONS, PC_IN_POSITIONS);
    for (int role = 0; role < ROLES; role++) {
        PC_PUSH(r->arena, node->outputs, pc_format(r->arena, "generator.%s", names[role]));
        if (!ports[role])
            continue;
        pc_node *cast = add_node(r, "Cast", pc_format(r->arena, "generator.cast_%s", names[role]));
        set_number(r, cast, "to", ports[role]->dtype);
        PC_PUSH(r->arena, cast->inputs, node->outputs.items[role]);
        PC_PUSH(r->arena, cast->outputs, ports[role]->name);
    }
}

/* ---- The whole ---- */

static void index_constants(rewriter *r) {
    for (int i = 0; i < r->old->initializers.count; i++)
        pc_table_put_text(&r->constants, r->old->initializers.items[i].name, &r->old->initializers.items[i].tensor);
    for (int i = 0; i < r->old->nodes.count; i++) {
        const pc_node *node = r->old->nodes.items[i];
        const pc_attribute *value = is(node, "Constant") ? pc_find_attribute(node, "value") : NULL;
        if (value && value->tensor)
            pc_table_put_text(&r->constants, item(&node->outputs, 0), value->tensor);
    }
}

static void index_makers(rewriter *r, const pc_graph *graph) {
    for (int i = 0; i < graph->nodes.count; i++)
        for (int j = 0; j < graph->nodes.items[i]->outputs.count; j++)
            pc_table_put_text(&r->makers, graph->nodes.items[i]->outputs.items[j], graph->nodes.items[i]);
}

/* Some models change their rotary tables once the longest sequence of a batch passes a length. One step cannot do that
 * for each sequence apart, so the context ends there. */
static void limit_context(rewriter *r) {
    for (int i = 0; i < r->old->nodes.count; i++) {
        const pc_node *branch = r->old->nodes.items[i];
        const pc_node *test = is(branch, "If") ? pc_table_get_text(&r->makers, item(&branch->inputs, 0)) : NULL;
        int64_t length = 0;
        if (!is(test, "Greater") || !is_one_integer(r, item(&test->inputs, 1), &length) || length <= 1 ||
            length >= r->context)
            continue;
        pc_log(r->options->log_level, PRECAST_LOG_WARNING,
               "node '%s' changes the model for sequences of over %lld tokens, so the context ends there", branch->name,
               (long long)length);
        r->context = length;
    }
}

static void add_own_ports(rewriter *r) {
    for (int i = 0; i < PC_IN_CACHES; i++) {
        precast_port port = pc_make_port(r->arena, own_inputs[i].name, PRECAST_TENSOR, own_inputs[i].dtype,
                                         own_inputs[i].columns ? 2 : 1);
        port.axis_names[0] = own_inputs[i].axis;
        if (own_inputs[i].columns)
            port.shape[1] = own_inputs[i].columns;
        PC_PUSH(r->arena, r->graph->inputs, port);
    }
    for (int i = 0; i < PC_OUT_CACHES; i++)
        PC_PUSH(r->arena, r->graph->outputs,
                pc_make_port(r->arena, own_outputs[i].name, PRECAST_TENSOR, own_outputs[i].dtype, own_outputs[i].rank));
}

const pc_model *pc_generator_model(pc_arena *arena, const pc_model *model, const precast_options *options) {
    const pc_graph *old = model->graph;
    pc_model *result = pc_copy(arena, model, sizeof *model);
    pc_graph *graph = result->graph = PC_NEW(arena, pc_graph);
    *graph = (pc_graph){.name = old->name, .initializers = old->initializers};
    rewriter r = {arena, options, old, graph, options->context_length, {arena}, {arena}, {arena}};
    for (int i = 0; i < old->inputs.count; i++)
        pc_table_put_text(&r.inputs, old->inputs.items[i].name, &old->inputs.items[i]);
    index_constants(&r);
    index_makers(&r, old);
    limit_context(&r);
    add_own_ports(&r);
    for (int i = 0; i < old->nodes.count; i++)
        rewrite_node(&r, i);
    if (graph->inputs.count == PC_IN_CACHES)
        pc_fail(PRECAST_UNSUPPORTED,
                NO_DECODER "it takes no past keys and values through GroupQueryAttention, "
                           "PagedAttention or Concat. Optimum's task is text-generation-with-past");
    r.makers = (pc_table){arena};
    index_makers(&r, graph);
    add_sampler(&r);
    index_makers(&r, graph);
    pc_table needed = prune(&r);
    check_positions(&r, &needed);
    make_inputs(&r, &needed);
    pc_graph_sort(arena, graph, false);
    return result;
}
