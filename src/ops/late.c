/* Late nodes: each becomes a model of one node, which a run evaluates on the host. */
#include <string.h>

#include "ops/ml.h"

#define BOXING_OPSET 18

/* ---- What is known of a late node's outputs ---- */

typedef enum rank_rule {
    SAME_RANK, /* as the first input */
    ONE_MORE,
    BROADCAST_RANK,
    SCALAR,
    VECTOR,
    REDUCED,
    SQUEEZED,
    UNSQUEEZED,
    RESHAPED,
    GATHERED,
    SPLIT,
    JOINED,
    NO_VECTOR, /* a vector becomes one row */
    MATRIX,
    ANY_RANK
} rank_rule;

typedef struct output_rule {
    const char *operators; /* each between spaces */
    int output;            /* -1 for all */
    rank_rule rank;
    precast_dtype dtype; /* PRECAST_UNDEFINED for the first input's */
    bool sequence;
} output_rule;

static const output_rule rules[] = {
    {" Slice Pad Resize Upsample CumSum CumProd Tile Split Concat Transpose Trilu CenterCropPad Softmax LogSoftmax "
     "Relu Sigmoid Tanh Abs Neg Exp Log Sqrt Clip SequenceAt OptionalGetElement ",
     -1, SAME_RANK},
    {" Add Sub Mul Div Pow Min Max Sum Mean StringConcat ", 0, BROADCAST_RANK},
    {" Equal Less LessOrEqual Greater GreaterOrEqual And Or Xor Not RegexFullMatch ", 0, BROADCAST_RANK, PRECAST_BOOL},
    {" ReduceSum ReduceMean ReduceMax ReduceMin ReduceProd ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp "
     "ReduceSumSquare ",
     0, REDUCED},
    {" Squeeze ", 0, SQUEEZED},
    {" Unsqueeze ", 0, UNSQUEEZED},
    {" Reshape ", 0, RESHAPED},
    {" Gather ", 0, GATHERED},
    {" Expand ", 0, ANY_RANK},
    {" Shape ", 0, VECTOR, PRECAST_INT64},
    {" Size SequenceLength ", 0, SCALAR, PRECAST_INT64},
    {" OptionalHasElement ", 0, SCALAR, PRECAST_BOOL},
    {" TfIdfVectorizer ", 0, SAME_RANK, PRECAST_FLOAT32},
    {" StringNormalizer ", 0, SAME_RANK},
    {" StringSplit Tokenizer ", 0, ONE_MORE},
    {" StringSplit ", 1, SAME_RANK, PRECAST_INT64},
    {" SplitToSequence ", 0, SPLIT, PRECAST_UNDEFINED, true},
    {" SequenceErase ", 0, SAME_RANK, PRECAST_UNDEFINED, true},
    {" SequenceInsert SequenceConstruct ", 0, ANY_RANK, PRECAST_UNDEFINED, true},
    {" ConcatFromSequence ", 0, JOINED},
    {" Flatten ", 0, MATRIX},
    {" ArrayFeatureExtractor ", 0, NO_VECTOR},
    {" OneHotEncoder ", 0, ONE_MORE, PRECAST_FLOAT32},
};

static const pc_item *second_input(const pc_lower *l) {
    return pc_input_count(l) > 1 ? l->inputs[1] : NULL;
}

/* How many axes or sizes the second input lists; -1 if that is not known. */
static int listed_count(pc_lower *l) {
    const pc_attribute *axes = pc_attr(l, "axes", PC_ATTRIBUTE_INTS);
    const pc_item *list = second_input(l);
    if (axes)
        return axes->count;
    if (!list || list->kind != PC_ITEM_TENSOR)
        return -1;
    pc_expr count = pc_shape_elements(l->pool, &list->tensor->shape);
    return pc_is_const(count) && count->value.i <= PRECAST_MAX_RANK ? (int)count->value.i : -1;
}

static int broadcast_rank(const pc_lower *l) {
    int rank = 0;
    for (int i = 0; i < pc_input_count(l) && rank >= 0; i++)
        rank = l->inputs[i] && l->inputs[i]->rank >= 0 ? PC_MAX(rank, l->inputs[i]->rank) : -1;
    return rank;
}

/* Negative if it is not known. */
static int output_rank(pc_lower *l, rank_rule rule) {
    int rank = l->inputs[0]->rank;
    if (rule == SCALAR || rule == VECTOR)
        return rule == VECTOR;
    if (rule == MATRIX)
        return 2;
    if (rule == RESHAPED)
        return listed_count(l);
    if (rank < 0 || rule == ANY_RANK)
        return -1;
    switch (rule) {
    case ONE_MORE:
        return rank + 1;
    case BROADCAST_RANK:
        return broadcast_rank(l);
    case REDUCED:
        return pc_attr_int(l, "keepdims", 1) ? rank : output_rank(l, SQUEEZED);
    case SQUEEZED:
        return listed_count(l) > 0 ? rank - listed_count(l) : -1;
    case UNSQUEEZED:
        return listed_count(l) >= 0 ? rank + listed_count(l) : -1;
    case GATHERED:
        return second_input(l) && second_input(l)->rank >= 0 ? rank + second_input(l)->rank - 1 : -1;
    case SPLIT:
        return second_input(l) || pc_attr_int(l, "keepdims", 1) ? rank : rank - 1;
    case NO_VECTOR:
        return PC_MAX(rank, 2);
    case JOINED:
        return rank + (pc_attr_int(l, "new_axis", 0) != 0);
    default:
        return rank;
    }
}

static pc_item known_output(pc_lower *l, int output) {
    const pc_node *node = l->node;
    pc_item known = {.rank = -1};
    bool is_ml = !strcmp(node->domain, PC_ML);
    bool is_tokenizer = !strcmp(node->domain, PC_MICROSOFT) && !strcmp(node->op_type, "Tokenizer");
    if ((*node->domain && !is_ml && !is_tokenizer) || !pc_input_count(l) || !l->inputs[0] ||
        pc_find_custom(&l->state->setup, node))
        return known;
    if (!strcmp(node->op_type, "Cast"))
        return (pc_item){.dtype = pc_dtype_numbered(pc_attr_int(l, "to", 0)), .rank = l->inputs[0]->rank};
    const char *word = pc_format(l->arena, " %s ", node->op_type);
    if (is_ml && strstr(" CategoryMapper LabelEncoder ", word))
        return (pc_item){.dtype = pc_encoded_dtype(l, l->inputs[0]->dtype), .rank = l->inputs[0]->rank};
    for (const output_rule *rule = rules; rule < rules + PC_COUNT(rules); rule++) {
        if (!strstr(rule->operators, word) || (rule->output >= 0 && rule->output != output))
            continue;
        int rank = output_rank(l, rule->rank);
        known.rank = rank >= 0 && rank <= PRECAST_MAX_RANK ? rank : -1;
        known.dtype = rule->dtype ? rule->dtype : l->inputs[0]->dtype;
        known.sequence = rule->sequence || (l->inputs[0]->sequence && !strcmp(node->op_type, "OptionalGetElement"));
    }
    return known;
}

/* ---- Steps ---- */

typedef struct late_node {
    pc_step *step;
    pc_graph graph;
} late_node;

const pc_item *pc_boxed_item(pc_lower *l, pc_item known) {
    known.kind = PC_ITEM_BOXED;
    known.tensor = pc_new_tensor(l, known.dtype, &(pc_shape){0});
    known.tensor->storage = PC_BOXED;
    known.elements = (pc_tensors){0};
    return pc_copy(l->arena, &known, sizeof known);
}

static precast_port port_for(pc_lower *l, const char *name, const pc_item *item) {
    return pc_make_port(l->arena, name, item->sequence ? PRECAST_SEQUENCE : PRECAST_TENSOR, item->dtype, -1);
}

static void add_input(pc_lower *l, late_node *late, const char *name, const pc_item *item) {
    if (item->kind == PC_ITEM_TENSOR && item->dtype == PRECAST_STRING) {
        precast_tensor strings = {PRECAST_STRING, PRECAST_HOST, item->rank, .data = (void *)item->tensor->data};
        for (int axis = 0; axis < item->rank; axis++)
            strings.shape[axis] = item->tensor->shape.dims[axis]->value.i;
        PC_PUSH(l->arena, late->graph.initializers, (pc_initializer){name, strings});
        return;
    }
    PC_PUSH(l->arena, late->step->inputs, item->kind == PC_ITEM_TENSOR ? item->tensor : pc_box(l, item));
    PC_PUSH(l->arena, late->graph.inputs, port_for(l, name, item));
}

static void add_output(pc_lower *l, late_node *late, const char *name, const pc_item *item) {
    PC_PUSH(l->arena, late->step->outputs, item->tensor);
    PC_PUSH(l->arena, late->graph.outputs, port_for(l, name, item));
}

static void finish(pc_lower *l, late_node *late, const pc_node *node, const char *reason) {
    PC_PUSH(l->arena, late->graph.nodes, (pc_node *)node);
    late->step->late.model = l->state->setup.serialize(l->arena, &(pc_model){.graph = &late->graph});
    late->step->place_reason = reason;
    pc_add_step(l, late->step);
}

void pc_emit_late(pc_lower *l, const char *reason) {
    late_node late = {.step = pc_new_step(l, PC_STEP_LATE)};
    pc_strings reads = pc_node_reads(l->arena, l->node);
    pc_table seen = {.arena = l->arena};
    for (int i = 0; i < l->node->attributes.count; i++)
        if (l->node->attributes.items[i].graph)
            pc_pin_sources(l->state->setup.preparation, l->node->attributes.items[i].graph);
    for (int i = 0; i < reads.count; i++) {
        if (!pc_table_get_text(&seen, reads.items[i]))
            add_input(l, &late, reads.items[i], pc_lookup(l->state->walk, reads.items[i]));
        pc_table_put_text(&seen, reads.items[i], &seen);
    }
    for (int i = 0; i < pc_output_count(l); i++) {
        if (!pc_wants_output(l, i))
            continue;
        pc_item known = known_output(l, i);
        if (!known.sequence && known.rank >= 0 && known.dtype != PRECAST_UNDEFINED && known.dtype != PRECAST_STRING)
            pc_output(l, i, pc_bound_tensor(l, late.step, known.dtype, known.rank));
        else
            pc_output_item(l, i, pc_boxed_item(l, known));
        add_output(l, &late, l->node->outputs.items[i], l->outputs[i]);
    }
    finish(l, &late, l->node, reason);
}

const pc_item *pc_emit_late_take(pc_lower *l, const pc_tensor *strings, pc_tensor *offsets) {
    late_node late = {.step = pc_new_step(l, PC_STEP_LATE)};
    pc_node node = {.name = "take", .op_type = "Gather", .domain = "", .opset = BOXING_OPSET};
    pc_tensor flat = *strings;
    flat.shape = PC_SHAPE(pc_shape_elements(l->pool, &strings->shape));
    PC_PUSH(l->arena, node.inputs, "strings");
    PC_PUSH(l->arena, node.inputs, "offsets");
    PC_PUSH(l->arena, node.outputs, "taken");
    add_input(l, &late, "strings", pc_tensor_item(l->arena, &flat));
    add_input(l, &late, "offsets", pc_tensor_item(l->arena, offsets));
    const pc_item *taken = pc_boxed_item(l, (pc_item){.dtype = PRECAST_STRING, .rank = offsets->shape.rank});
    add_output(l, &late, "taken", taken);
    finish(l, &late, &node, "it gives text");
    return taken;
}

pc_tensor *pc_box(pc_lower *l, const pc_item *item) {
    if (item->kind == PC_ITEM_BOXED)
        return item->tensor;
    late_node late = {.step = pc_new_step(l, PC_STEP_LATE)};
    pc_node node = {.name = "box", .op_type = "Optional", .domain = "", .opset = BOXING_OPSET};
    int64_t dtype = item->dtype;
    if (item->kind == PC_ITEM_TENSOR) {
        PC_PUSH(l->arena, node.inputs, "tensor");
        add_input(l, &late, "tensor", item);
    } else if (item->kind == PC_ITEM_SEQUENCE && !item->elements.count) {
        node.op_type = "SequenceEmpty";
        if (dtype)
            PC_PUSH(l->arena, node.attributes, (pc_attribute){"dtype", PC_ATTRIBUTE_INTS, .count = 1, .ints = &dtype});
    }
    for (int i = 0; i < item->elements.count; i++) {
        node.op_type = "SequenceConstruct";
        PC_PUSH(l->arena, node.inputs, pc_format(l->arena, "element%d", i));
        add_input(l, &late, node.inputs.items[i], pc_tensor_item(l->arena, item->elements.items[i]));
    }
    const pc_item *boxed = pc_boxed_item(l, *item);
    PC_PUSH(l->arena, node.outputs, "value");
    add_output(l, &late, "value", boxed);
    finish(l, &late, &node, "it makes a value that has no planned shape");
    return boxed->tensor;
}
