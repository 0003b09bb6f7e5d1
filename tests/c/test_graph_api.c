/* Graphs built node by node, through the public header alone. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#include <cmocka.h>

#include "precast.h"

static void succeeds(precast_status *status) {
    if (status)
        fail_msg("%s", precast_status_message(status));
}

static void fails(precast_status *status, precast_code code, const char *words) {
    assert_int_equal(precast_status_code(status), code);
    if (!strstr(precast_status_message(status), words))
        fail_msg("'%s' is not in: %s", words, precast_status_message(status));
    precast_status_free(status);
}

static precast_port matrix(const char *name, int64_t side) {
    return (precast_port){name, .dtype = PRECAST_FLOAT32, .rank = 2, .shape = {side, side}};
}

/* `b` may be NULL. */
static void add(precast_graph *graph, const char *op_type, const char *a, const char *b, const char *result,
                const precast_attribute *attributes, size_t attribute_count) {
    const char *inputs[] = {a, b};
    precast_node node = {sizeof node, NULL, NULL,       op_type,        21, inputs, b ? 2 : 1,
                         &result,     1,    attributes, attribute_count};
    succeeds(precast_graph_add_node(graph, &node));
}

static precast_graph *start(int64_t side) {
    precast_graph *graph;
    precast_port x = matrix("x", side), y = matrix("y", side);
    succeeds(precast_graph_create(&graph));
    succeeds(precast_graph_add_input(graph, &x));
    succeeds(precast_graph_add_output(graph, &y));
    return graph;
}

static precast_status *open_on_cpu(precast_graph *graph, precast_engine **engine) {
    precast_options *options;
    succeeds(precast_options_create(&options));
    succeeds(precast_options_set(options, "device", "cpu"));
    succeeds(precast_options_set(options, "cache_mode", "off"));
    precast_status *status = precast_engine_open_graph(graph, options, engine);
    precast_options_free(options);
    return status;
}

static precast_attribute branch(precast_graph *parent, const char *name, const char *op_type) {
    precast_graph *nested;
    succeeds(precast_graph_create_nested(parent, &nested));
    add(nested, op_type, "sum", NULL, "result", NULL, 0);
    succeeds(precast_graph_add_output(nested, &(precast_port){"result"}));
    return (precast_attribute){name, PRECAST_ATTRIBUTE_GRAPH, .values = nested};
}

static void nodes_in_any_order_run_after_the_graph_is_gone(void **state) {
    (void)state;
    precast_graph *graph = start(2);
    float bias = 10, x[] = {1, 2, 3, 4};
    bool condition = false;
    precast_attribute branches[] = {branch(graph, "then_branch", "Abs"), branch(graph, "else_branch", "Neg")};
    add(graph, "If", "condition", NULL, "y", branches, 2);
    add(graph, "Add", "flipped", "bias", "sum", NULL, 0);
    add(graph, "Transpose", "x", NULL, "flipped",
        &(precast_attribute){"perm", PRECAST_ATTRIBUTE_INT, true, 2, (int64_t[]){1, 0}}, 1);
    succeeds(precast_graph_add_constant(graph, "bias", &(precast_tensor){PRECAST_FLOAT32, PRECAST_HOST, .data = &bias},
                                        false));
    succeeds(precast_graph_add_constant(graph, "condition",
                                        &(precast_tensor){PRECAST_BOOL, PRECAST_HOST, .data = &condition}, true));
    bias = 0;

    precast_engine *engine;
    precast_context *context;
    precast_tensor y;
    succeeds(open_on_cpu(graph, &engine));
    precast_graph_free(graph);
    succeeds(precast_context_create(engine, &context));
    succeeds(precast_set_input(context, 0, &(precast_tensor){PRECAST_FLOAT32, PRECAST_HOST, 2, {2, 2}, x}));
    succeeds(precast_run(context));
    succeeds(precast_get_output(context, 0, &y));
    assert_memory_equal(y.data, ((float[]){-11, -13, -12, -14}), sizeof x);
    precast_context_free(context);
    precast_engine_free(engine);
}

static void parts_go_around_what_precast_lacks(void **state) {
    (void)state;
    precast_graph *graph = start(256);
    int32_t parts[3];
    add(graph, "MatMul", "odd", "square", "y", NULL, 0);
    add(graph, "Oddity", "square", NULL, "odd", NULL, 0);
    add(graph, "MatMul", "x", "x", "square", NULL, 0);

    succeeds(precast_graph_partition(graph, NULL, parts));
    assert_memory_equal(parts, ((int32_t[]){-1, -1, -1}), sizeof parts);
    assert_non_null(strstr(precast_graph_reason(graph, 2), "'square' is not a plain tensor"));

    precast_port square = matrix("square", 256), odd = matrix("odd", 256);
    succeeds(precast_graph_describe(graph, &square));
    succeeds(precast_graph_describe(graph, &odd));
    succeeds(precast_graph_partition(graph, NULL, parts));
    assert_memory_equal(parts, ((int32_t[]){1, -1, 0}), sizeof parts);
    assert_null(precast_graph_reason(graph, 0));
    assert_non_null(strstr(precast_graph_reason(graph, 1), "unknown operator: Oddity"));
    precast_graph_free(graph);
}

static void mistakes_are_named_and_can_be_mended(void **state) {
    (void)state;
    precast_graph *graph = start(2);
    precast_engine *engine;
    fails(precast_graph_add_input(graph, &(precast_port){0}), PRECAST_INVALID_ARGUMENT, "no name");
    fails(precast_graph_add_input(graph, &(precast_port){"deep", .rank = 13}), PRECAST_LIMIT, "'deep'");
    fails(precast_graph_add_node(graph, &(precast_node){0}), PRECAST_INVALID_ARGUMENT, "size");
    fails(precast_graph_add_constant(graph, "w", &(precast_tensor){PRECAST_FLOAT32, PRECAST_HOST}, false),
          PRECAST_INVALID_ARGUMENT, "'w' must have its elements");
    precast_attribute itself = {"body", PRECAST_ATTRIBUTE_GRAPH, .values = graph};
    fails(precast_graph_add_node(graph, &(precast_node){sizeof(precast_node), .op_type = "Loop", .opset = 21,
                                                        .attributes = &itself, .attribute_count = 1}),
          PRECAST_INVALID_ARGUMENT, "a graph of its own");

    add(graph, "Neg", "missing", NULL, "y", NULL, 0);
    fails(open_on_cpu(graph, &engine), PRECAST_INVALID_MODEL, "'missing', which nothing defines");
    add(graph, "Abs", "x", NULL, "missing", NULL, 0);
    succeeds(open_on_cpu(graph, &engine));
    precast_engine_free(engine);
    precast_graph_free(graph);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(nodes_in_any_order_run_after_the_graph_is_gone),
        cmocka_unit_test(parts_go_around_what_precast_lacks),
        cmocka_unit_test(mistakes_are_named_and_can_be_mended),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
