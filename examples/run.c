/* Runs a model on zeros and prints the shapes of its outputs.
 *
 *     cc run.c $(pkg-config --cflags --libs precast) -o run
 *     ./run model.onnx input_ids:2x16,attention_mask:2x16
 */
#include <stdio.h>
#include <stdlib.h>

#include <precast.h>

static void check(precast_status *status) {
    if (!status)
        return;
    (void)fprintf(stderr, "%s\n", precast_status_message(status));
    precast_status_free(status);
    exit(1);
}

/* An input that the text leaves out has the model's shape, with 1 for each dynamic axis. */
static void bind_zeros(precast_engine *engine, precast_context *context, const char *shapes) {
    size_t count = precast_engine_input_count(engine);
    precast_tensor *inputs = calloc(count + 1, sizeof *inputs);
    if (!inputs)
        exit(1);
    for (size_t i = 0; i < count; i++) {
        const precast_port *port = precast_engine_input(engine, i);
        inputs[i] = (precast_tensor){.dtype = port->dtype, .device = PRECAST_HOST, .rank = port->rank};
        for (int axis = 0; axis < port->rank; axis++)
            inputs[i].shape[axis] = port->shape[axis] < 0 ? 1 : port->shape[axis];
    }
    check(precast_parse_shapes(engine, shapes, inputs));
    for (size_t i = 0; i < count; i++) {
        /* With data of your own, on the host or the GPU, pass the tensor to precast_set_input. */
        precast_value *zeros = NULL;
        check(precast_value_create_tensor(&inputs[i], &zeros));
        check(precast_set_input_value(context, i, zeros));
        precast_value_release(zeros);
    }
    free(inputs);
}

int main(int argc, char **argv) {
    if (argc < 2) {
        (void)fprintf(stderr, "usage: %s MODEL [SHAPES]\n", argv[0]);
        return 2;
    }
    precast_options *options = NULL;
    precast_engine *engine = NULL;
    precast_context *context = NULL;
    check(precast_options_create(&options));
    check(precast_options_set(options, "precision", "fp16"));
    check(precast_engine_open(argv[1], options, &engine));
    check(precast_context_create(engine, &context));

    bind_zeros(engine, context, argc > 2 ? argv[2] : "");
    check(precast_run(context));
    for (size_t i = 0; i < precast_engine_output_count(engine); i++) {
        precast_tensor output;
        check(precast_get_output(context, i, &output));
        printf("%s: %s", precast_engine_output(engine, i)->name, precast_dtype_name(output.dtype));
        for (int axis = 0; axis < output.rank; axis++)
            printf("%c%lld", axis ? 'x' : ' ', (long long)output.shape[axis]);
        printf("\n");
    }

    precast_context_free(context);
    precast_engine_free(engine);
    precast_options_free(options);
    return 0;
}
