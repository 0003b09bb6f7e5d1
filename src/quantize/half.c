/* Moves a float32 model to float16, but for its inputs and outputs and for what float16 would spoil. Products start the
 * narrowing, and it spreads through the nodes after them that keep their values in range. */
#include <math.h>
#include <string.h>

#include "backend/cpu/isa.h"
#include "ir/value.h"
#include "quantize/quantize.h"

#define PRODUCTS "Conv ConvTranspose Einsum Gemm MatMul "
/* Their results are about as large as their inputs. */
#define FOLLOWERS                                                                                                      \
    "Abs Add AveragePool BatchNormalization Clip Concat DepthToSpace Div Elu Expand Flatten Gather GatherElements "    \
    "GatherND Gelu GlobalAveragePool GlobalMaxPool HardSwish Identity LeakyRelu Max MaxPool Min Mul Neg PRelu Pad "    \
    "ReduceMax ReduceMean ReduceMin Relu Reshape Resize Slice SpaceToDepth Split Squeeze Sub Tile Transpose "          \
    "Unsqueeze Where "
/* Their results are small whatever their inputs are. The first ones may run in float16. */
#define BOUNDED "Erf GroupNormalization HardSigmoid InstanceNormalization LayerNormalization Sigmoid Softmax Tanh "
#define WIDE_BOUNDED                                                                                                   \
    "Attention Cos Div GRU GridSample GroupQueryAttention LSTM LpNormalization MultiHeadAttention RMSNormalization "   \
    "RNN RotaryEmbedding SimplifiedLayerNormalization Sin SkipLayerNormalization SkipSimplifiedLayerNormalization "    \
    "Softplus Sqrt "
/* They make much of a small error in an input. */
#define EXACT "Ceil Cos Equal Floor Log Mod NonMaxSuppression Range Round Sin TopK "

/* A sampled value must leave room for other inputs, and a constant must keep most of its bits. */
static const float LARGEST_SAMPLED = 16384, LARGEST_HALF = 65504, SMALLEST_USUAL = 0x1p-12F;

typedef struct value {
    bool large;   /* it may pass float16's range */
    bool inverse; /* it is large only where what it will multiply is small */
    bool exact;
    float peak;
    double elements; /* on the samples */
    pc_group *group; /* that makes it in float16 */
} value;

typedef struct finder {
    pc_quantizer *q;
    pc_table values; /* by name */
} finder;

static value *value_of(finder *f, const char *name) {
    value *v = pc_table_get_text(&f->values, name);
    if (!v)
        pc_table_put_text(&f->values, name, v = PC_NEW(f->q->arena, value));
    return v;
}

static precast_dtype dtype_of(const pc_quantizer *q, const pc_values *values, const char *name) {
    const precast_tensor *constant = pc_constant_named(values, name);
    const pc_tensor *tensor = pc_table_get_text(&q->tensors, name);
    return constant ? constant->dtype : tensor && tensor->storage != PC_BOXED ? tensor->dtype : PRECAST_UNDEFINED;
}

/* Resize's other inputs have types of their own. */
static bool is_data(const pc_quantizer *q, const pc_values *values, const pc_node *node, int input) {
    return (!input || !pc_is_op(node, "Resize")) && dtype_of(q, values, node->inputs.items[input]) == PRECAST_FLOAT32;
}

/* Infinities stay what they are. */
static float peak_of(const precast_tensor *tensor) {
    enum { PIECE = 4096 };
    float peak = 0, values[PIECE];
    for (int64_t first = 0, count = pc_tensor_elements(tensor); first < count; first += PIECE) {
        int size = (int)PC_MIN(PIECE, count - first);
        pc_read_floats(tensor, first, size, values);
        for (int i = 0; i < size; i++)
            peak = fabsf(values[i]) > peak && !isinf(values[i]) ? fabsf(values[i]) : peak;
    }
    return peak;
}

static void watch(pc_quantizer *q, const char *name, const precast_tensor *tensor, void *user) {
    (void)q;
    if (tensor->dtype != PRECAST_FLOAT32)
        return;
    value *v = value_of(user, name);
    v->peak = fmaxf(v->peak, peak_of(tensor));
    v->elements += (double)pc_tensor_elements(tensor);
}

/* ---- Choosing ---- */

static void find_exact(finder *f, const pc_values *values, const pc_node *node) {
    bool exact = pc_is_among(node->op_type, EXACT) ||
                 (pc_is_op(node, "Cast") && pc_is_integer(dtype_of(f->q, values, node->outputs.items[0])));
    for (int i = 0; i < node->outputs.count && !pc_is_among(node->op_type, PRODUCTS); i++)
        exact |= value_of(f, node->outputs.items[i])->exact &&
                 dtype_of(f->q, values, node->outputs.items[i]) == PRECAST_FLOAT32;
    for (int i = 0; exact && i < node->inputs.count; i++)
        value_of(f, node->inputs.items[i])->exact = true;
}

static bool is_known(const pc_values *values, const pc_node *node) {
    const char **in = node->inputs.items;
    if (*node->domain || !pc_is_among(node->op_type, PRODUCTS FOLLOWERS BOUNDED) ||
        (node->outputs.count > 1 && !pc_is_op(node, "Split")))
        return false;
    if (pc_is_op(node, "Div"))
        return pc_constant_named(values, in[1]) != NULL;
    return !pc_is_op(node, "Mul") || strcmp(in[0], in[1]) != 0;
}

/* What a node's inputs and outputs say of it. */
typedef struct verdict {
    bool large, inverse, spoiled, table;
    pc_group *after;
} verdict;

static verdict judge(finder *f, const pc_values *values, const pc_node *node) {
    verdict v = {0};
    for (int i = 0; i < node->inputs.count; i++) {
        const char *name = node->inputs.items[i];
        const precast_tensor *constant = pc_constant_named(values, name);
        const value *in = value_of(f, name);
        v.spoiled |= *name && !dtype_of(f->q, values, name);
        if (!is_data(f->q, values, node, i))
            continue;
        float peak = constant ? peak_of(constant) : in->peak;
        bool small = peak > 0 && peak < SMALLEST_USUAL;
        v.large |=
            constant ? peak > LARGEST_HALF || (small && pc_is_op(node, "Div")) : in->large || peak > LARGEST_SAMPLED;
        v.inverse |= in->inverse;
        v.spoiled |= small;
        v.table |= constant && constant->rank > 1 && pc_is_op(node, "Gather");
        v.after = v.after ? v.after : in->group;
    }
    for (int i = 0; i < node->outputs.count; i++) {
        const value *out = value_of(f, node->outputs.items[i]);
        v.spoiled |= out->exact || out->peak > LARGEST_SAMPLED || (out->peak > 0 && out->peak < SMALLEST_USUAL);
    }
    return v;
}

static bool gives_large(const finder *f, const pc_values *values, const pc_node *node, bool known, const verdict *v) {
    if (pc_is_op(node, "Cast")) {
        precast_dtype from = dtype_of(f->q, values, node->inputs.items[0]);
        return from == PRECAST_FLOAT32 ? v->large : from != PRECAST_FLOAT16 && pc_dtype_bits(from) != 8;
    }
    if (known)
        return v->large && pc_is_among(node->op_type, FOLLOWERS);
    return !pc_is_op(node, "Constant") && !pc_is_among(node->op_type, WIDE_BOUNDED BOUNDED);
}

static void choose(finder *f, const pc_values *values, const pc_node *node) {
    if (!node->outputs.count || dtype_of(f->q, values, node->outputs.items[0]) != PRECAST_FLOAT32 ||
        pc_constant_named(values, node->outputs.items[0]))
        return;
    verdict v = judge(f, values, node);
    bool known = is_known(values, node), starts = known && (pc_is_among(node->op_type, PRODUCTS) || v.table);
    bool inverts = pc_is_op(node, "Reciprocal") ||
                   (pc_is_op(node, "Div") && !known && pc_constant_named(values, node->inputs.items[0]));
    bool narrow = known && !v.large && !v.inverse && !v.spoiled;
    pc_group *group = starts ? pc_add_group(f->q) : narrow ? v.after : NULL;
    if (group)
        pc_add_site(f->q, group, node);
    if (starts && !narrow)
        group->reason = "float16 may not hold its values";
    for (int i = 0; i < node->outputs.count; i++) {
        value *out = value_of(f, node->outputs.items[i]);
        out->group = narrow ? group : NULL;
        out->inverse = inverts || (v.inverse && known && !pc_is_op(node, "Mul"));
        out->large = !inverts && gives_large(f, values, node, known, &v);
        if (group)
            group->cost += out->elements;
    }
}

static void find_in_graph(void *user, const pc_values *values) {
    const pc_graph *graph = values->graph;
    for (int i = graph->nodes.count - 1; i >= 0; i--)
        if (graph->nodes.items[i]->outputs.count)
            find_exact(user, values, graph->nodes.items[i]);
    for (int i = 0; i < graph->nodes.count; i++)
        choose(user, values, graph->nodes.items[i]);
}

void pc_find_halves(pc_quantizer *q) {
    finder f = {q, {.arena = q->arena}};
    if (q->samples.count)
        pc_watch_samples(q, "measuring ranges", &(pc_strings){(const char *[]){"*"}, 1}, watch, &f);
    pc_each_graph(q->arena, q->model->graph, NULL, find_in_graph, &f);
}

/* ---- Rewriting ---- */

static const char *add_cast(pc_editor *e, const char *output, const char *input, precast_dtype dtype) {
    pc_set_node_int(e, PC_ADD_NODE(e, "Cast", output, input), "to", dtype);
    return output;
}

static const char *half_of(pc_editor *e, const char *name) {
    enum { PIECE = 4096 };
    const char *half = pc_table_get_text(&e->made, name);
    const precast_tensor *constant = pc_constant_named(e->values, name);
    if (half)
        return half;
    if (constant) {
        precast_tensor narrow = pc_blank_tensor(e->arena, PRECAST_FLOAT16, constant->rank, constant->shape);
        for (int64_t first = 0, count = pc_tensor_elements(constant); first < count; first += PIECE) {
            float values[PIECE];
            int size = (int)PC_MIN(PIECE, count - first);
            pc_read_floats(constant, first, size, values);
            pc_encode(pc_usable_isa(0), PRECAST_FLOAT16, size, (uint16_t *)narrow.data + first, values);
        }
        half = pc_add_constant(e, name, "fp16", narrow);
    } else {
        half = add_cast(e, pc_fresh_name(e, name, "fp16"), name, PRECAST_FLOAT16);
    }
    pc_table_put_text(&e->made, name, half);
    return half;
}

/* Each narrow value keeps its name for a float32 copy, which goes if nothing reads it. */
static void narrow_node(pc_editor *e, const pc_node *original, pc_node *node) {
    const pc_site *site = pc_site_of(e->q, original);
    bool narrow = site && pc_is_narrowed(site->group);
    if ((pc_is_op(node, "Shape") || pc_is_op(node, "Size")) && pc_table_get_text(&e->made, node->inputs.items[0]))
        node->inputs.items[0] = half_of(e, node->inputs.items[0]);
    for (int i = 0; narrow && i < node->inputs.count; i++)
        if (is_data(e->q, e->values, original, i))
            node->inputs.items[i] = half_of(e, node->inputs.items[i]);
    PC_PUSH(e->arena, e->graph->nodes, node);
    for (int i = 0; narrow && i < node->outputs.count; i++) {
        const char *name = node->outputs.items[i];
        if (!*name)
            continue;
        node->outputs.items[i] = pc_fresh_name(e, name, "fp16");
        pc_table_put_text(&e->made, name, node->outputs.items[i]);
        add_cast(e, name, node->outputs.items[i], PRECAST_FLOAT32);
    }
}

pc_model *pc_narrow_to_halves(pc_arena *arena, pc_quantizer *q) {
    return pc_edit_model(arena, q, q->model, narrow_node);
}
