/* The operators that ONNX Runtime's quantiser writes, each as its floating-point original on dequantised inputs. */
#include <string.h>

#include "ops/quantize.h"

#define FLOAT_OPSET 21 /* whose operators they stand for */

/* NULL if the codes are omitted. */
static pc_tensor *dequantized(pc_lower *l, int codes, int scale, int zero_point, int axis) {
    if (!pc_optional_input(l, codes))
        return NULL;
    pc_quantized q = pc_quantized_input(l, codes, scale, zero_point);
    return pc_emit_dequantized(l, &q, axis);
}

/* ---- The QLinear operators: each input is followed by its scale and zero point ---- */

enum { TRIPLE = 3 };

static void add_operands(pc_lower *l, pc_tensors *operands, int first, int count) {
    for (int input = first; input < first + TRIPLE * count; input += TRIPLE) {
        pc_quantized q = pc_quantized_input(l, input, input + 1, input + 2);
        PC_PUSH(l->arena, *operands, pc_emit_dequantized(l, &q, -1));
    }
}

/* The result of the operator that is named after "QLinear". */
static pc_tensor *float_result(pc_lower *l, pc_tensors operands) {
    /* QLinearSoftmax's axis is the last by default, whichever opset it names. */
    int opset = pc_attr(l, "axis", PC_ATTRIBUTE_INTS) ? (int)pc_attr_count(l, "opset", FLOAT_OPSET) : FLOAT_OPSET;
    return pc_lower_as(l, NULL, l->node->op_type + strlen("QLinear"), opset, operands.items, operands.count);
}

/* The variant is the number of operands. */
static void lower_qlinear(pc_lower *l) {
    pc_tensors operands = {0};
    add_operands(l, &operands, 0, (int)l->variant);
    pc_tensor *y = float_result(l, operands);
    pc_output(l, 0, pc_emit_quantized(l, y, TRIPLE * operands.count, pc_input(l, 0)->dtype));
}

static void lower_qlinear_pool(pc_lower *l) {
    int last = pc_with_rank(l, pc_input(l, 0), 3, PRECAST_MAX_RANK, "the input")->shape.rank - 1;
    int channels = pc_attr_int(l, "channels_last", 0) ? last : 1;
    pc_tensor *x = pc_move_axis(l, dequantized(l, 0, 1, 2, -1), channels, 1);
    pc_tensor *y = pc_move_axis(l, float_result(l, (pc_tensors){&x, 1}), 1, channels);
    pc_output(l, 0, pc_emit_quantized(l, y, TRIPLE, pc_input(l, 0)->dtype));
}

/* Its result's scale and zero point come first. */
static void lower_qlinear_concat(pc_lower *l) {
    precast_dtype dtype = pc_input(l, 2)->dtype;
    pc_tensors operands = {0};
    add_operands(l, &operands, 2, pc_input_count(l) / TRIPLE); /* a triple that is cut short counts */
    pc_output(l, 0, pc_emit_quantized(l, float_result(l, operands), 0, dtype));
}

static void lower_qlinear_where(pc_lower *l) {
    pc_tensors operands = {0};
    PC_PUSH(l->arena, operands, pc_input(l, 0));
    add_operands(l, &operands, 1, 2);
    pc_output(l, 0, pc_emit_quantized(l, float_result(l, operands), 1 + 2 * TRIPLE, pc_input(l, 1)->dtype));
}

/* ---- Operators with floating results ---- */

static void lower_quantized_attention(pc_lower *l) {
    enum { INPUT, WEIGHTS, BIAS, INPUT_SCALE, WEIGHT_SCALE, MASK, INPUT_ZERO, WEIGHT_ZERO, PAST };
    pc_with_rank(l, pc_input(l, WEIGHTS), 2, 2, "the weights");
    pc_tensor *inputs[5] = {dequantized(l, INPUT, INPUT_SCALE, INPUT_ZERO, -1)};
    inputs[1] = dequantized(l, WEIGHTS, WEIGHT_SCALE, WEIGHT_ZERO, 1);
    inputs[2] = pc_optional_input(l, BIAS);
    inputs[3] = pc_optional_input(l, MASK);
    inputs[4] = pc_optional_input(l, PAST);
    pc_lower_as(l, PC_MICROSOFT, "Attention", l->opset, inputs, PC_COUNT(inputs));
}

/* Three tables and the norm's two parameters are codes. Their scales follow the mask, and then their zero points. */
static void lower_quantized_embedding(pc_lower *l) {
    enum { CODES = 2, MASK = 7, SCALES = 8, ZEROS = 13 };
    pc_tensor *inputs[MASK + 1];
    for (int i = 0; i <= MASK; i++)
        inputs[i] = i < CODES || i == MASK ? pc_optional_input(l, i)
                                           : dequantized(l, i, SCALES + i - CODES, ZEROS + i - CODES, -1);
    pc_lower_as(l, PC_MICROSOFT, "EmbedLayerNormalization", l->opset, inputs, PC_COUNT(inputs));
}

/* The codes are [directions, width, gates], the transpose of LSTM's, with a scale for each direction or for each
 * direction and gate. */
static pc_tensor *lstm_weights(pc_lower *l, int codes, int scale) {
    pc_quantized q = pc_quantized_input(l, codes, scale, scale + 1);
    q.codes = pc_emit_swap(l, pc_with_rank(l, q.codes, 3, 3, "the weights"), 0, 1);
    return pc_move_axis(l, pc_emit_dequantized(l, &q, 1), 0, 2);
}

static void lower_quantized_lstm(pc_lower *l) {
    enum { W = 1, R = 2, W_SCALE = 8, R_SCALE = 10 };
    pc_tensor *inputs[W_SCALE];
    for (int i = 0; i < W_SCALE; i++)
        inputs[i] = i == W || i == R ? lstm_weights(l, i, i == W ? W_SCALE : R_SCALE) : pc_optional_input(l, i);
    pc_lower_as(l, NULL, "LSTM", FLOAT_OPSET, inputs, PC_COUNT(inputs));
}

const pc_operator pc_dequantized_operators[] = {
    {"DynamicQuantizeLSTM", lower_quantized_lstm, 0, PC_MICROSOFT,
     "Leaves its input and state unquantised, so it is nearer the original LSTM than ONNX Runtime is."},
    {"QAttention", lower_quantized_attention, 0, PC_MICROSOFT,
     "No `do_rotary`, shared cache buffer or mask of rank 4."},
    {"QEmbedLayerNormalization", lower_quantized_embedding, 0, PC_MICROSOFT},
    {"QLinearAdd", lower_qlinear, 2, PC_MICROSOFT},
    {"QLinearAveragePool", lower_qlinear_pool, 0, PC_MICROSOFT},
    {"QLinearConcat", lower_qlinear_concat, 0, PC_MICROSOFT},
    {"QLinearGlobalAveragePool", lower_qlinear_pool, 0, PC_MICROSOFT},
    {"QLinearLeakyRelu", lower_qlinear, 1, PC_MICROSOFT},
    {"QLinearMul", lower_qlinear, 2, PC_MICROSOFT},
    {"QLinearSigmoid", lower_qlinear, 1, PC_MICROSOFT},
    {"QLinearSoftmax", lower_qlinear, 1, PC_MICROSOFT},
    {"QLinearWhere", lower_qlinear_where, 0, PC_MICROSOFT},
    {0},
};
