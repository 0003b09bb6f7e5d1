#include "capture/omit.h"

#include <string.h>

#include "capture/format.h"
#include "ir/dtype.h"
#include "ir/value.h"
#include "onnx/onnx.h"

#define MOST_SHAPE_ELEMENTS 32

/* Operators for which every input is just data. Of any other, only the first is. */
static const char ARITHMETIC[] =
    " Add Sub Mul Div Mod Min Max Sum Mean Clip Where Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor Concat "
    "BitwiseAnd BitwiseOr BitwiseXor PRelu QuantizeLinear DequantizeLinear StringConcat SequenceConstruct ";
/* Those whose results are valid whatever their inputs hold. */
static const char OPAQUE[] =
    " Shape Size MatMul Gemm Conv ConvTranspose Einsum NonZero ArgMax ArgMin BatchNormalization LayerNormalization "
    "InstanceNormalization GroupNormalization RMSNormalization QLinearConv QLinearMatMul MatMulInteger ConvInteger ";
/* Those whose first input is a size or a condition too. */
static const char DIRECTED[] =
    " Range ConstantOfShape If Loop HannWindow HammingWindow BlackmanWindow MelWeightMatrix ";

typedef struct omitter {
    pc_arena *arena;
    /* By name: values that may decide a size, an index or a branch; the scales of resizes; divisors. */
    pc_table decisive, scales, divisors;
    pc_table stays;     /* tensors, by address */
    pc_table stand_ins; /* precast_string by the text that it replaces, so that equal strings stay equal */
    json_t *kept;
} omitter;

static bool is_among(pc_arena *arena, const pc_node *node, const char *list) {
    return strstr(list, pc_format(arena, " %s ", node->op_type)) != NULL;
}

static void mark(pc_table *names, const char *name) {
    pc_table_put_text(names, name, (void *)name);
}

static bool any_output_in(const pc_table *names, const pc_node *node) {
    for (int i = 0; i < node->outputs.count; i++)
        if (*node->outputs.items[i] && pc_table_get_text(names, node->outputs.items[i]))
            return true;
    return false;
}

static void mark_inputs(omitter *o, const pc_node *node, bool decides) {
    bool arithmetic = is_among(o->arena, node, ARITHMETIC), opaque = is_among(o->arena, node, OPAQUE);
    bool directed = is_among(o->arena, node, DIRECTED), resizes = is_among(o->arena, node, " Resize Upsample ");
    bool passes_on = !strcmp(node->op_type, "Identity"), divides = is_among(o->arena, node, " Div Mod ");
    for (int i = 0; i < node->inputs.count; i++) {
        const char *name = node->inputs.items[i];
        if (!opaque && (decides || directed || (i && !arithmetic)))
            mark(&o->decisive, name);
        if ((resizes && i) || (passes_on && any_output_in(&o->scales, node)))
            mark(&o->scales, name);
        if ((divides && i) || (passes_on && any_output_in(&o->divisors, node)))
            mark(&o->divisors, name);
    }
}

/* ---- Stand-ins ---- */

static const precast_string *replace_strings(omitter *o, const precast_string *strings, int64_t count) {
    precast_string *replaced = PC_ARRAY(o->arena, precast_string, count + 1);
    for (int64_t i = 0; i < count; i++) {
        precast_string *known = pc_table_get(&o->stand_ins, strings[i].data, strings[i].size);
        if (!known) {
            const char *text = pc_format(o->arena, "%d", (int)o->stand_ins.count);
            known = pc_copy(o->arena, &(precast_string){text, strlen(text)}, sizeof *known);
            pc_table_put(&o->stand_ins, strings[i].data, strings[i].size, known);
        }
        replaced[i] = *known;
    }
    return replaced;
}

static void keep(omitter *o, const char *name, const precast_tensor *tensor) {
    pc_table_put(&o->stays, &tensor, sizeof tensor, (void *)tensor);
    pc_json_append(o->kept, pc_json_text(o->arena, name));
}

static void treat_constant(omitter *o, const char *name, precast_tensor *tensor) {
    int64_t count = pc_tensor_elements(tensor);
    if (tensor->dtype == PRECAST_STRING) {
        tensor->data = (void *)replace_strings(o, tensor->data, count);
        return;
    }
    bool may_be_shape =
        tensor->dtype == PRECAST_INT64 || tensor->dtype == PRECAST_INT32 || pc_table_get_text(&o->scales, name);
    bool is_small = count <= (may_be_shape && tensor->rank <= 1 ? MOST_SHAPE_ELEMENTS : 1);
    /* A seeded integer may be 0. */
    bool divides = !pc_is_float(tensor->dtype) && pc_table_get_text(&o->divisors, name);
    if (is_small && (divides || pc_table_get_text(&o->decisive, name)))
        keep(o, name, tensor);
}

static const pc_graph *copy_graph(omitter *o, const pc_graph *graph, bool decides);

/* Classical models have their coefficients, thresholds and vocabularies in lists of attributes. */
static void treat_attribute(omitter *o, const pc_node *node, pc_attribute *attribute, bool decides) {
    bool is_mode = !strcmp(attribute->name, "nodes_modes") || !strcmp(attribute->name, "activations");
    bool is_learned = !strcmp(node->domain, "ai.onnx.ml") || !strcmp(node->op_type, "TfIdfVectorizer");
    if (attribute->graph) {
        attribute->graph = copy_graph(o, attribute->graph, decides || !strcmp(node->op_type, "Loop"));
    } else if (attribute->tensor) {
        precast_tensor *tensor = pc_copy(o->arena, attribute->tensor, sizeof *tensor);
        const char *name = node->outputs.count ? node->outputs.items[0] : "";
        attribute->tensor = tensor;
        if (is_mode)
            keep(o, name, tensor);
        else
            treat_constant(o, name, tensor);
    } else if (attribute->kind == PC_ATTRIBUTE_STRINGS && attribute->is_list && !is_mode) {
        attribute->strings = replace_strings(o, attribute->strings, attribute->count);
    } else if (attribute->kind == PC_ATTRIBUTE_FLOATS && attribute->is_list && is_learned) {
        float *floats = PC_ARRAY(o->arena, float, attribute->count + 1);
        for (int i = 0; i < attribute->count; i++)
            floats[i] = (float)(i + 1) / (float)attribute->count;
        attribute->floats = floats;
    }
}

/* Readers come after what they read, so it goes backwards. */
static const pc_graph *copy_graph(omitter *o, const pc_graph *graph, bool decides) {
    pc_graph *copy = pc_copy(o->arena, graph, sizeof *graph);
    copy->nodes.items = PC_ARRAY(o->arena, pc_node *, graph->nodes.count);
    copy->initializers.items = PC_ARRAY(o->arena, pc_initializer, graph->initializers.count);
    for (int i = 0; decides && i < graph->outputs.count; i++)
        mark(&o->decisive, graph->outputs.items[i].name);
    for (int i = graph->nodes.count - 1; i >= 0; i--) {
        const pc_node *node = graph->nodes.items[i];
        pc_node *own = copy->nodes.items[i] = pc_copy(o->arena, node, sizeof *node);
        bool is_decisive = any_output_in(&o->decisive, node);
        mark_inputs(o, node, is_decisive);
        own->attributes.items = PC_ARRAY(o->arena, pc_attribute, node->attributes.count);
        for (int j = 0; j < node->attributes.count; j++) {
            own->attributes.items[j] = node->attributes.items[j];
            treat_attribute(o, node, &own->attributes.items[j], is_decisive);
        }
    }
    for (int i = 0; i < graph->initializers.count; i++) {
        copy->initializers.items[i] = graph->initializers.items[i];
        treat_constant(o, copy->initializers.items[i].name, &copy->initializers.items[i].tensor);
    }
    return copy;
}

static const char *locate(void *user, const precast_tensor *tensor, pc_bytes stored) {
    const omitter *o = user;
    return !stored.size || pc_table_get(&o->stays, &tensor, sizeof tensor) ? NULL : PC_OMITTED_WEIGHT;
}

pc_bytes pc_export_without_weights(pc_arena *arena, const pc_model *model, json_t *kept) {
    omitter o = {.arena = arena, .kept = kept};
    o.decisive = o.scales = o.divisors = o.stays = o.stand_ins = (pc_table){.arena = arena};
    pc_model bare = {.graph = (pc_graph *)copy_graph(&o, model->graph, false),
                     .metadata = {model->metadata.producer, "", "", model->metadata.graph_name, ""}};
    return pc_onnx_export_to(arena, &bare, &(pc_tensor_store){locate, NULL, &o});
}
