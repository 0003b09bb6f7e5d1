/* A small model for tests of whole builds and runs, with a count that the data decides:
 *
 *     y = Relu(x[N,16] w)[rows where keep[N]] w
 *
 * Its numbers are small integers, so that every device gives them exactly. */
#ifndef TESTS_SIEVE_MODEL_H
#define TESTS_SIEVE_MODEL_H

#include <string.h>

#include "backend/backend.h"
#include "onnx/onnx.h"

enum { SIEVE_WIDTH = 16, SIEVE_MOST_ROWS = 200 };

static inline float sieve_weight(int row, int column) {
    return (float)((3 * row + 5 * column) % 7 - 3);
}

static inline pc_node *sieve_node(pc_arena *arena, pc_graph *graph, const char *op_type, const char *first,
                                  const char *second, const char *output) {
    pc_node *node = PC_NEW(arena, pc_node);
    *node = (pc_node){.name = output, .op_type = op_type, .domain = "", .opset = 17};
    PC_PUSH(arena, node->inputs, first);
    if (second)
        PC_PUSH(arena, node->inputs, second);
    PC_PUSH(arena, node->outputs, output);
    PC_PUSH(arena, graph->nodes, node);
    return node;
}

static inline pc_graph sieve_graph(pc_arena *arena) {
    float *w = PC_ARRAY(arena, float, SIEVE_WIDTH *SIEVE_WIDTH);
    for (int i = 0; i < SIEVE_WIDTH * SIEVE_WIDTH; i++)
        w[i] = sieve_weight(i / SIEVE_WIDTH, i % SIEVE_WIDTH);
    pc_graph graph = {.name = "sieve"};
    precast_port rows = {"x", "tensor(float)", .dtype = PRECAST_FLOAT32, .rank = 2, .shape = {-1, SIEVE_WIDTH}};
    PC_PUSH(arena, graph.inputs, rows);
    PC_PUSH(arena, graph.inputs,
            (precast_port){"keep", "tensor(bool)", .dtype = PRECAST_BOOL, .rank = 1, .shape = {-1}});
    rows.name = "y";
    PC_PUSH(arena, graph.outputs, rows);
    PC_PUSH(arena, graph.initializers,
            (pc_initializer){"w", {PRECAST_FLOAT32, PRECAST_HOST, 2, {SIEVE_WIDTH, SIEVE_WIDTH}, w}});
    sieve_node(arena, &graph, "MatMul", "x", "w", "product");
    sieve_node(arena, &graph, "Relu", "product", NULL, "positive");
    pc_node *compress = sieve_node(arena, &graph, "Compress", "positive", "keep", "kept");
    static const int64_t first_axis = 0;
    PC_PUSH(arena, compress->attributes, (pc_attribute){"axis", PC_ATTRIBUTE_INTS, .count = 1, .ints = &first_axis});
    sieve_node(arena, &graph, "MatMul", "kept", "w", "y");
    return graph;
}

static inline pc_bytes sieve_export(pc_arena *arena, pc_graph graph) {
    return pc_onnx_export(arena, &(pc_model){&graph, {"", "", "", "sieve", ""}});
}

static inline pc_bytes sieve_model(pc_arena *arena) {
    return sieve_export(arena, sieve_graph(arena));
}

typedef struct sieve_request {
    int rows, kept;
    float x[SIEVE_MOST_ROWS][SIEVE_WIDTH], y[SIEVE_MOST_ROWS][SIEVE_WIDTH];
    bool keep[SIEVE_MOST_ROWS];
} sieve_request;

static inline int sieve_draw(uint64_t *seed, int bound) {
    *seed = *seed * 6364136223846793005U + 1442695040888963407U;
    return (int)((*seed >> 33) % (uint64_t)bound);
}

static inline void sieve_multiply(const float *row, float least, float *result) {
    for (int column = 0; column < SIEVE_WIDTH; column++) {
        float sum = 0;
        for (int k = 0; k < SIEVE_WIDTH; k++)
            sum += row[k] * sieve_weight(k, column);
        result[column] = PC_MAX(sum, least);
    }
}

/* Draws a request and works out its answer. */
static inline void sieve_make(sieve_request *request, int rows, uint64_t *seed) {
    request->rows = rows;
    request->kept = 0;
    int share = sieve_draw(seed, 10);
    for (int row = 0; row < rows; row++) {
        for (int column = 0; column < SIEVE_WIDTH; column++)
            request->x[row][column] = (float)(sieve_draw(seed, 9) - 4);
        request->keep[row] = sieve_draw(seed, 10) <= share;
        if (!request->keep[row])
            continue;
        float positive[SIEVE_WIDTH];
        sieve_multiply(request->x[row], 0, positive);
        sieve_multiply(positive, -1e9F, request->y[request->kept++]);
    }
}

/* A wrong answer is PRECAST_INTERNAL. */
static inline pc_status sieve_run(precast_context *context, sieve_request *request) {
    precast_tensor x = {PRECAST_FLOAT32, PRECAST_HOST, 2, {request->rows, SIEVE_WIDTH}, request->x};
    precast_tensor keep = {PRECAST_BOOL, PRECAST_HOST, 1, {request->rows}, request->keep};
    PC_TRY(precast_set_input(context, 0, &x));
    PC_TRY(precast_set_input(context, 1, &keep));
    PC_TRY(precast_run(context));
    precast_value *value = NULL;
    PC_TRY(precast_take_output(context, 0, &value));
    const precast_tensor *y = precast_value_tensor(value);
    bool right = y->rank == 2 && y->shape[0] == request->kept && y->shape[1] == SIEVE_WIDTH;
    for (int i = 0; right && i < request->kept * SIEVE_WIDTH; i++)
        right = ((const float *)y->data)[i] == request->y[i / SIEVE_WIDTH][i % SIEVE_WIDTH];
    precast_value_release(value);
    return right ? NULL : pc_error(PRECAST_INTERNAL, "a wrong answer for %d rows", request->rows);
}

/* `cache` is a folder, or NULL for none. */
static inline pc_status sieve_options(const char *device, const char *cache, precast_options **options) {
    const char *const settings[][2] = {{"device", device},
                                       {"precision", "fp32"},
                                       {"tactics", "own"},
                                       {"tuning_seconds", "0"},
                                       {"threads", "2"},
                                       {"log_level", "off"},
                                       {"cache_dir", cache ? cache : ""},
                                       {"cache_mode", cache ? "read-write" : "off"}};
    PC_TRY(precast_options_create(options));
    for (int i = 0; i < PC_COUNT(settings); i++)
        PC_TRY(precast_options_set(*options, settings[i][0], settings[i][1]));
    return NULL;
}

static inline pc_status sieve_open(pc_bytes model, const char *device, const char *cache, precast_engine **engine) {
    precast_options *options = NULL;
    pc_status status = sieve_options(device, cache, &options);
    if (!status)
        status = precast_engine_open_memory(model.data, model.size, options, engine);
    precast_options_free(options);
    return status;
}

static inline bool sieve_has_gpu(void) {
    int count = 0;
    precast_status_free(pc_gpu_count(&count));
    return count > 0;
}

#endif
