/* Finds the products with constant weights, and groups them by the tensor that they read. */
#include <string.h>

#include "ir/value.h"
#include "quantize/quantize.h"

enum { GROUP_CHANNELS = 16 }; /* what the 8-bit kernels need of a grouped convolution */

pc_group *pc_add_group(pc_quantizer *q) {
    PC_PUSH(q->arena, q->groups, PC_NEW(q->arena, pc_group));
    return q->groups.items[q->groups.count - 1];
}

pc_site *pc_add_site(pc_quantizer *q, pc_group *group, const pc_node *node) {
    pc_site *site = pc_copy(q->arena, &(pc_site){node, group}, sizeof *site);
    PC_PUSH(q->arena, group->sites, site);
    pc_table_put(&q->sites, &node, sizeof(uintptr_t), site);
    return site;
}

pc_site *pc_site_of(const pc_quantizer *q, const pc_node *node) {
    return pc_table_get(&q->sites, &node, sizeof(uintptr_t));
}

/* Weights that are tied to a table come through a Transpose. */
static bool find_weights(const pc_values *values, const pc_node *node, pc_site *site) {
    const pc_node *writer = pc_writer_of(values, node->inputs.items[1]);
    site->transposed = pc_is_op(writer, "Transpose") && writer->inputs.count && pc_node_int(writer, "perm", 1) == 1;
    const precast_tensor *w =
        pc_constant_named(values, site->transposed ? writer->inputs.items[0] : node->inputs.items[1]);
    bool conv = pc_is_op(node, "Conv");
    if (!w || (w->dtype != PRECAST_FLOAT32 && !pc_is_half(w->dtype)) || !pc_tensor_elements(w) ||
        (conv ? w->rank < 3 || site->transposed : w->rank != 2))
        return false;
    site->source = w;
    site->columns_last = !conv && !(pc_is_op(node, "Gemm") && pc_node_int(node, "transB", 0));
    site->columns = w->shape[site->columns_last != site->transposed];
    site->channels = w->shape[site->columns_last == site->transposed];
    site->taps = pc_tensor_elements(w) / site->columns / site->channels;
    return true;
}

static const char *why_wide(const pc_quantizer *q, const pc_node *node, const pc_site *site) {
    if (q->to == PRECAST_INT4) {
        if (pc_is_op(node, "Conv"))
            return "no kernel convolves with 4-bit weights";
        return site->channels % PC_INT4_BLOCK ? "its depth is not a multiple of 32" : NULL;
    }
    if (pc_node_int(node, "group", 1) > 1 && site->channels % GROUP_CHANNELS)
        return "its groups are not multiples of 16 channels";
    return NULL;
}

static pc_group *start_group(pc_quantizer *q, const char *input, precast_dtype dtype, int image_rank) {
    pc_group *group = pc_add_group(q);
    *group = (pc_group){.input = input, .dtype = dtype, .rank = image_rank, .channels_first = image_rank > 0};
    return group;
}

static void add_product(pc_quantizer *q, const pc_values *values, pc_table *groups, const pc_node *node) {
    pc_site found = {node};
    if (node->inputs.count < 2 || !find_weights(values, node, &found) || pc_node_int(node, "transA", 0) ||
        pc_constant_named(values, node->inputs.items[0]))
        return;
    const char *input = node->inputs.items[0], *reason = why_wide(q, node, &found);
    int image_rank = pc_is_op(node, "Conv") ? found.source->rank : 0;
    const char *key = pc_format(q->arena, "%d %s", image_rank, input);
    pc_group *group = reason ? NULL : pc_table_get_text(groups, key);
    if (!group) {
        group = start_group(q, input, found.source->dtype, image_rank);
        group->reason = reason;
        group->channel_count = found.channels * pc_node_int(node, "group", 1);
        if (!reason)
            pc_table_put_text(groups, key, group);
    }
    found.group = group;
    *pc_add_site(q, group, node) = found;
    group->cost += (double)pc_tensor_elements(found.source);
}

/* The convolution that makes a tensor for an Add alone, or NULL. */
static const pc_site *branch_of(const pc_quantizer *q, const pc_values *values, const char *name) {
    const pc_node *writer = pc_writer_of(values, name);
    const pc_site *site = pc_is_op(writer, "Conv") ? pc_site_of(q, writer) : NULL;
    return site && !site->group->reason && pc_readers_of(values, name).count == 1 ? site : NULL;
}

static int position_of(const pc_graph *graph, const pc_node *node) {
    int position = 0;
    while (graph->nodes.items[position] != node)
        position++;
    return position;
}

/* The later of two convolutions takes their sum, so the earlier one's result waits in memory: as codes, if it has a
 * group of its own. A residual that convolutions read too has its codes already. */
static void add_residual(pc_quantizer *q, const pc_values *values, const pc_table *groups, const pc_node *add) {
    const pc_site *branches[2];
    for (int i = 0; i < 2; i++)
        branches[i] = branch_of(q, values, add->inputs.items[i]);
    if (branches[0] && branches[1]) {
        int first = position_of(values->graph, branches[1]->node) < position_of(values->graph, branches[0]->node);
        const pc_group *leader = branches[first]->group;
        pc_group *group = start_group(q, add->inputs.items[first], leader->dtype, leader->rank);
        group->leader = leader;
        group->has_residual = true;
        group->channel_count = branches[first]->columns;
        pc_table_put(&q->sites, &add, sizeof(uintptr_t), pc_copy(q->arena, &(pc_site){add, group}, sizeof(pc_site)));
        return;
    }
    for (int i = 0; i < 2; i++) {
        const char *key =
            branches[i] ? pc_format(q->arena, "%d %s", branches[i]->group->rank, add->inputs.items[1 - i]) : "";
        pc_group *group = pc_table_get_text(groups, key);
        if (!group)
            continue;
        group->has_residual = true;
        pc_table_put(&q->sites, &add, sizeof(uintptr_t), pc_copy(q->arena, &(pc_site){add, group}, sizeof(pc_site)));
    }
}

static void find_in_graph(void *user, const pc_values *values) {
    pc_quantizer *q = user;
    pc_table groups = {.arena = q->arena};
    const pc_graph *graph = values->graph;
    for (int i = 0; i < graph->nodes.count; i++)
        if (!*graph->nodes.items[i]->domain && pc_is_among(graph->nodes.items[i]->op_type, "Conv Gemm MatMul "))
            add_product(q, values, &groups, graph->nodes.items[i]);
    /* A residual would take an 8-bit float's coarse rounding into every later layer. */
    for (int i = 0; q->to == PRECAST_INT8 && i < graph->nodes.count; i++)
        if (pc_is_op(graph->nodes.items[i], "Add") && graph->nodes.items[i]->inputs.count == 2)
            add_residual(q, values, &groups, graph->nodes.items[i]);
}

void pc_find_products(pc_quantizer *q) {
    pc_each_graph(q->arena, q->model->graph, NULL, find_in_graph, q);
}
