/* Loading a program: its constants and its routines. */
#include "run/load/runner.h"

static void load(pc_arena *scratch, void *user) {
    pc_runner *runner = user;
    const pc_program *program = runner->program;
    if (!program->plans.count)
        pc_fail(PRECAST_DAMAGED, "the engine has no plan");
    runner->gate = PC_NEW(&runner->arena, pc_gate);
    runner->seeds_drawn = PC_NEW(&runner->arena, atomic_llong);
    runner->widened = PC_NEW(&runner->arena, atomic_bool);
    runner->has_wide_plan = program->plans.items[program->plans.count - 1]->wide;
    runner->kernels = PC_ARRAY(&runner->arena, pc_executable *, program->kernels.count);
    runner->routines = PC_ARRAY(&runner->arena, pc_routine, program->plans.count);
    for (int i = 0; i < program->plans.count; i++) {
        runner->routines[i].plan = program->plans.items[i];
        pc_load_routine(runner, &runner->routines[i], scratch);
    }
    pc_load_constants(runner, scratch);
}

static void unload(pc_runner *runner) {
    pc_device *device = runner->device;
    for (int i = 0; i < runner->library_calls.count; i++)
        if (runner->library_calls.items[i])
            device->unload(device, runner->library_calls.items[i]);
    for (int i = 0; runner->kernels && i < runner->program->kernels.count; i++)
        if (runner->kernels[i])
            device->unload(device, runner->kernels[i]);
    pc_residence_free(runner->residence);
    pc_arena_free(&runner->arena);
    pc_free(runner);
}

pc_status pc_runner_create(const pc_runner_setup *setup, pc_runner **runner) {
    *runner = NULL;
    pc_runner *made = pc_malloc(sizeof *made);
    if (!made)
        return pc_out_of_memory();
    const precast_options *options = setup->options;
    *made = (pc_runner){.program = setup->program,
                        .options = options,
                        .device = setup->device,
                        .stats = setup->stats,
                        .monitor = setup->monitor,
                        .eval = {options->custom_ops.items, options->custom_ops.count, setup->threads}};
    pc_status status = pc_with_arena(load, made);
    if (status) {
        unload(made);
        return status;
    }
    atomic_fetch_add(&made->stats->weight_bytes, (long long)made->weight_bytes);
    *runner = made;
    return NULL;
}

void pc_runner_free(pc_runner *runner) {
    if (runner) {
        atomic_fetch_sub(&runner->stats->weight_bytes, (long long)runner->weight_bytes);
        unload(runner);
    }
}
