/* Compiles a build's kernels side by side, through the store of compiled kernels. */
#include <stdatomic.h>

#include "base/log.h"
#include "build/builder.h"

void pc_list_kernels(pc_table *seen, pc_kernels *list, const pc_tactic *tactic) {
    for (int i = 0; i < tactic->launches.count; i++) {
        pc_kernel *kernel = tactic->launches.items[i].kernel;
        if (!kernel || pc_table_get(seen, &kernel->key, sizeof kernel->key))
            continue;
        pc_table_put(seen, &kernel->key, sizeof kernel->key, kernel);
        PC_PUSH(seen->arena, *list, kernel);
    }
}

typedef struct compilation {
    pc_kernel *kernel;
    void *image;
    size_t size;
    pc_status status;
} compilation;

typedef struct batch {
    const pc_builder *builder;
    const char *compiler;
    PC_VEC(compilation) items;
    atomic_int done, compiled;
    atomic_bool stopped, cancelled;
} batch;

static void free_batch(void *resource) {
    const batch *all = resource;
    for (int i = 0; i < all->items.count; i++) {
        pc_free(all->items.items[i].image);
        precast_status_free(all->items.items[i].status);
    }
}

static void compile_one(void *user, int64_t task, int worker) {
    batch *all = user;
    const pc_builder *b = all->builder;
    compilation *item = &all->items.items[task];
    /* Worker 0 is the building thread, the only one that may call the user. */
    if (!worker && !all->stopped && !pc_report_progress(b, "compiling", all->done, all->items.count))
        all->stopped = all->cancelled = true;
    if (all->stopped)
        return;
    pc_hash key = item->kernel->key;
    pc_hash_add_text(&key, all->compiler);
    if (!pc_kernel_store_get(b->setup->kernels, key, &item->image, &item->size)) {
        item->status = pc_compile_kernel(&b->target, item->kernel, &item->image, &item->size);
        if (item->status) {
            all->stopped = true;
            return;
        }
        pc_kernel_store_put(b->setup->kernels, key, (pc_bytes){item->image, item->size});
        all->compiled++;
    }
    all->done++;
}

void pc_compile_kernels(pc_builder *b, pc_kernels kernels) {
    batch *all = PC_NEW(b->arena, batch);
    all->builder = b;
    pc_defer(b->arena, free_batch, all);
    for (int i = 0; i < kernels.count; i++)
        if (!kernels.items[i]->image.data)
            PC_PUSH(b->arena, all->items, {.kernel = kernels.items[i]});
    if (!all->items.count)
        return;

    double start = pc_seconds();
    pc_check(pc_compiler_version(&all->compiler));
    pc_parallel_for(b->threads, all->items.count, compile_one, all);
    b->setup->stats->kernels_compiled += all->compiled;
    if (all->cancelled)
        pc_fail(PRECAST_CANCELLED, "the build was cancelled");
    for (int i = 0; i < all->items.count; i++) {
        compilation *item = &all->items.items[i];
        pc_status status = item->status;
        item->status = NULL;
        pc_check(status);
        item->kernel->image = (pc_bytes){item->image, item->size};
    }
    pc_log(b->options->log_level, PRECAST_LOG_VERBOSE, "compiled %d of %d kernels in %.1f s", all->compiled,
           all->items.count, pc_seconds() - start);
    pc_check_progress(b, "compiling", all->items.count, all->items.count);
}
