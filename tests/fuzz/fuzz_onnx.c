/* An ONNX file, through the build to requests on the CPU. */
#include <signal.h>
#include <stdatomic.h>
#include <sys/time.h>

#include "fuzz.h"
#include "ir/dtype.h"
#include "ir/value.h"

#define MOST_INPUT_BYTES 65536

static _Atomic(precast_context *) running;

static void cancel(int number) {
    (void)number;
    precast_cancel(running); // NOLINT(bugprone-signal-handler): it only sets an atomic flag
}

/* A Loop may rightly never end. libFuzzer has taken SIGALRM. */
static bool run_briefly(precast_context *context) {
    sigaction(SIGVTALRM, &(struct sigaction){.sa_handler = cancel, .sa_flags = SA_RESTART}, NULL);
    running = context;
    setitimer(ITIMER_VIRTUAL, &(struct itimerval){{0, 100000}, {0, 100000}}, NULL);
    bool done = fuzz_accept(precast_run(context));
    setitimer(ITIMER_VIRTUAL, &(struct itimerval){0}, NULL);
    running = NULL;
    return done;
}

static precast_value *make_input(const precast_port *port, int64_t open_size) {
    precast_tensor tensor = {port->dtype, PRECAST_HOST, port->rank < 0 ? 2 : port->rank};
    for (int axis = 0; axis < tensor.rank; axis++)
        tensor.shape[axis] = port->rank < 0 || port->shape[axis] < 0 ? open_size : port->shape[axis];
    size_t bytes = 0;
    precast_value *value = NULL, *sequence = NULL;
    if (!fuzz_accept(pc_tensor_bytes(&tensor, &bytes)) || bytes > MOST_INPUT_BYTES ||
        !fuzz_accept(precast_value_create_tensor(&tensor, &value)))
        return NULL;
    for (int64_t i = 0; port->dtype != PRECAST_STRING && i < pc_tensor_elements(&tensor); i++) {
        pc_scalar element = {.i = (i + open_size) % 3 - (open_size == 1)};
        if (pc_is_float(port->dtype))
            element.f = (double)element.i * 0.75;
        pc_store_scalar(port->dtype, value->tensor.data, i, element);
    }
    if (port->kind != PRECAST_SEQUENCE)
        return value;
    fuzz_require(precast_value_create_sequence((precast_value *[]){value, value}, 2, &sequence));
    precast_value_release(value);
    return sequence;
}

/* Copying a tensor reads all of it. */
static void read_output(precast_context *context, size_t index) {
    precast_value *value = NULL, *copy = NULL;
    if (fuzz_accept(precast_take_output(context, index, &value)) && precast_value_tensor(value))
        fuzz_require(precast_value_create_tensor(precast_value_tensor(value), &copy));
    precast_value_release(copy);
    precast_value_release(value);
}

static void run_request(const precast_engine *engine, precast_context *context, int64_t open_size) {
    for (size_t i = 0; i < precast_engine_input_count(engine); i++) {
        precast_value *value = make_input(precast_engine_input(engine, i), open_size);
        fuzz_accept(precast_set_input_value(context, i, value));
        precast_value_release(value);
    }
    if (run_briefly(context))
        for (size_t i = 0; i < precast_engine_output_count(engine); i++)
            read_output(context, i);
}

static bool is_dynamic(const precast_engine *engine) {
    for (size_t i = 0; i < precast_engine_input_count(engine); i++) {
        const precast_port *port = precast_engine_input(engine, i);
        for (int axis = 0; axis < port->rank; axis++)
            if (port->shape[axis] < 0)
                return true;
    }
    return false;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    static const int64_t open_sizes[] = {6, 1, 0};
    precast_options *options = fuzz_options();
    if (size % 4 == 0)
        fuzz_require(precast_options_set(options, "precision", "fp16"));
    precast_engine *engine = NULL;
    precast_context *context = NULL;
    if (fuzz_accept(precast_engine_open_memory(data, size, options, &engine)) &&
        fuzz_accept(precast_context_create(engine, &context)))
        for (int i = 0; i < (is_dynamic(engine) ? PC_COUNT(open_sizes) : 1); i++)
            run_request(engine, context, open_sizes[i]);
    precast_context_free(context);
    precast_engine_free(engine);
    precast_options_free(options);
    return 0;
}
