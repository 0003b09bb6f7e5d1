/* Fails the n-th allocation of a swap, on the host and on the device, for every n. The engine must then answer with
 * the old weights, and the next swap must work. */
#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/fault.h"
#include "sieve_model.h"

static pc_device real;
static int allocations_left;

static pc_status failing_allocate(pc_device *device, pc_memory_kind kind, size_t size, void **address) {
    return --allocations_left ? real.allocate(device, kind, size, address) : pc_out_of_memory();
}

static void expect(pc_status status, precast_code code) {
    if (precast_status_code(status) != code)
        fail_msg("%s", status ? precast_status_message(status) : "it succeeded");
    precast_status_free(status);
}

static pc_status swap(precast_engine *engine, float factor) {
    float w[SIEVE_WIDTH * SIEVE_WIDTH];
    for (int i = 0; i < PC_COUNT(w); i++)
        w[i] = factor * sieve_weight(i / SIEVE_WIDTH, i % SIEVE_WIDTH);
    precast_named_tensor tensor = {"w", {PRECAST_FLOAT32, PRECAST_HOST, 2, {SIEVE_WIDTH, SIEVE_WIDTH}, w}};
    return precast_engine_update_weights(engine, &(precast_weights){sizeof(precast_weights), NULL, &tensor, 1});
}

/* Gives whether the fault struck. The sieve knows only the first weights' answer. */
static bool attempt(pc_bytes model, const char *device, bool on_device, int n) {
    static sieve_request request;
    sieve_make(&request, 20, &(uint64_t){5});
    precast_engine *engine = NULL;
    precast_context *context = NULL;
    expect(sieve_open(model, device, NULL, &engine), PRECAST_OK);
    expect(precast_context_create(engine, &context), PRECAST_OK);
    expect(sieve_run(context, &request), PRECAST_OK);

    allocations_left = on_device ? n : 0;
    pc_fault_arm(PC_FAULT_ALLOCATION, on_device ? 0 : n);
    pc_status status = swap(engine, 2);
    bool struck = on_device ? allocations_left <= 0 : !pc_fault_pending(PC_FAULT_ALLOCATION);
    pc_fault_arm(PC_FAULT_ALLOCATION, allocations_left = 0);
    expect(sieve_run(context, &request), status ? PRECAST_OK : PRECAST_INTERNAL);
    expect(status, struck && status ? PRECAST_OUT_OF_MEMORY : PRECAST_OK);

    expect(swap(engine, 3), PRECAST_OK);
    expect(sieve_run(context, &request), PRECAST_INTERNAL);
    expect(swap(engine, 1), PRECAST_OK);
    expect(sieve_run(context, &request), PRECAST_OK);
    precast_context_free(context);
    precast_engine_free(engine);
    return struck;
}

static void sweep(const char *device, bool on_device) {
    pc_arena arena = {0};
    pc_bytes model = sieve_model(&arena);
    int n = 1;
    while (attempt(model, device, on_device, n))
        n++;
    assert_true(n > 1);
    pc_arena_free(&arena);
}

static void the_hosts_memory_runs_out(void **state) {
    (void)state;
    sweep("cpu", false);
    sweep("mirror", false);
}

static void the_devices_memory_runs_out(void **state) {
    (void)state;
    pc_device *mirror = pc_mirror_open();
    real = *mirror;
    mirror->allocate = failing_allocate;
    sweep("mirror", true);
    *mirror = real;
}

int main(void) {
    const struct CMUnitTest tests[] = {cmocka_unit_test(the_hosts_memory_runs_out),
                                       cmocka_unit_test(the_devices_memory_runs_out)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
