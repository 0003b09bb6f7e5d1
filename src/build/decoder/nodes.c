/* Reading a decoder's nodes, and adding those of its rewritten form. */
#include <string.h>

#include "build/decoder/rewriter.h"
#include "ir/dtype.h"
#include "ops/table.h"

bool pc_node_is(const pc_node *node, const char *type) {
    return node && !strcmp(node->op_type, type);
}

const char *pc_name_at(const pc_strings *names, int index) {
    return index < names->count ? names->items[index] : "";
}

pc_node *pc_maker_of(const pc_rewriter *r, const pc_node *node, int input) {
    const char *name = pc_name_at(&node->inputs, input);
    return *name ? pc_table_get_text(&r->makers, name) : NULL;
}

bool pc_is_one_integer(const pc_rewriter *r, const char *name, int64_t *value) {
    const precast_tensor *tensor = pc_table_get_text(&r->constants, name);
    if (!tensor || !pc_is_integer(tensor->dtype) || tensor->rank > 1 || (tensor->rank && tensor->shape[0] != 1))
        return false;
    *value = pc_load_scalar(tensor->dtype, tensor->data, 0).i;
    return true;
}

int64_t pc_number_of(const pc_node *node, const char *attribute, int64_t fallback) {
    const pc_attribute *a = pc_find_attribute(node, attribute);
    return a && a->kind == PC_ATTRIBUTE_INTS && a->count == 1 ? a->ints[0] : fallback;
}

pc_node *pc_new_node(pc_rewriter *r, const char *type, const char *name) {
    enum { OPSET = 21 };
    bool own = !strncmp(type, "Generator", strlen("Generator"));
    pc_node *node = PC_NEW(r->arena, pc_node);
    *node = (pc_node){name, type, own ? PC_OWN_DOMAIN : "", own ? 1 : OPSET};
    if (own)
        pc_set_number(r, node, "context_length", r->context);
    PC_PUSH(r->arena, r->graph->nodes, node);
    return node;
}

pc_node *pc_keep_node(pc_rewriter *r, const pc_node *old) {
    pc_node *node = PC_NEW(r->arena, pc_node);
    *node = (pc_node){old->name, old->op_type, old->domain, old->opset};
    for (int i = 0; i < old->inputs.count; i++)
        PC_PUSH(r->arena, node->inputs, old->inputs.items[i]);
    for (int i = 0; i < old->outputs.count; i++)
        PC_PUSH(r->arena, node->outputs, old->outputs.items[i]);
    for (int i = 0; i < old->attributes.count; i++)
        PC_PUSH(r->arena, node->attributes, old->attributes.items[i]);
    PC_PUSH(r->arena, r->graph->nodes, node);
    return node;
}

void pc_set_number(pc_rewriter *r, pc_node *node, const char *attribute, int64_t value) {
    pc_attribute made = {attribute, PC_ATTRIBUTE_INTS, false, 1, pc_copy(r->arena, &value, sizeof value)};
    const pc_attribute *old = pc_find_attribute(node, attribute);
    if (old)
        node->attributes.items[old - node->attributes.items] = made;
    else
        PC_PUSH(r->arena, node->attributes, made);
}

void pc_read_own_inputs(pc_rewriter *r, pc_node *node, pc_generator_input first, pc_generator_input last) {
    for (pc_generator_input i = first; i <= last; i++)
        PC_PUSH(r->arena, node->inputs, r->graph->inputs.items[i].name);
}
