/* Finding a segment's variant by its key, and keeping a bounded number of variants and graphs.
 *
 * A key is cheap to compute, but it holds every bucket that any of the segment's tactics asks about. Keys
 * that come to the same launches and sizes share one variant, and so one graph. */
#include "run/context.h"

#define FEWEST_ROUTES 1024 /* that a context may keep; they are small without their graphs */

/* One value of a segment's key, and where it leads. */
typedef struct pc_route {
    struct pc_route *next; /* in its chain */
    pc_variant *variant;
    uint64_t hash, last_used;
    int64_t key[];
} pc_route;

/* ---- Dropping ---- */

static int count_recordings(const pc_variant *variant) {
    return (variant->recording != NULL) + (variant->loop != NULL);
}

static void drop_recordings(precast_context *context, pc_variant *variant) {
    const int count = count_recordings(variant);
    if (!count)
        return;
    context->device->destroy_recording(context->device, variant->recording);
    context->device->destroy_recording(context->device, variant->loop);
    variant->recording = variant->loop = NULL;
    context->variants.recorded -= count;
    pc_count(&context->runner->stats->live_graphs, -count);
}

/* A variant goes with its last route. */
static void drop_route(precast_context *context, pc_route **link) {
    pc_route *route = *link;
    pc_variant *variant = route->variant;
    pc_segment_state *state = &context->segments[variant->segment->index];
    if (state->route == route)
        state->route = NULL;
    *link = route->next;
    context->variants.route_count--;
    pc_free(route);
    if (--variant->route_count)
        return;
    pc_variant **place = &state->variants;
    while (*place != variant)
        place = &(*place)->next;
    *place = variant->next;
    drop_recordings(context, variant);
    pc_variant_free(variant);
}

static void evict_route(precast_context *context) {
    pc_route **oldest = NULL;
    for (int i = 0; i < PC_ROUTE_CHAINS; i++)
        for (pc_route **link = &context->variants.chains[i]; *link; link = &(*link)->next)
            if (!oldest || (*link)->last_used < (*oldest)->last_used)
                oldest = link;
    if (!oldest)
        return;
    const pc_variant *variant = (*oldest)->variant;
    pc_count(&context->runner->stats->graph_evictions, variant->route_count == 1 ? count_recordings(variant) : 0);
    drop_route(context, oldest);
}

static void evict_recording(precast_context *context) {
    pc_variant *oldest = NULL;
    for (int i = 0; i < PC_ROUTE_CHAINS; i++)
        for (const pc_route *route = context->variants.chains[i]; route; route = route->next)
            if (count_recordings(route->variant) && (!oldest || route->variant->last_used < oldest->last_used))
                oldest = route->variant;
    if (!oldest)
        return;
    pc_count(&context->runner->stats->graph_evictions, count_recordings(oldest));
    drop_recordings(context, oldest);
}

void pc_keep_recording(precast_context *context, pc_recording **place, pc_recording *recording) {
    if (context->variants.recorded >= context->runner->options->max_graphs)
        evict_recording(context);
    *place = recording;
    context->variants.recorded++;
    pc_count(&context->runner->stats->graph_captures, 1);
    pc_count(&context->runner->stats->live_graphs, 1);
}

void pc_drop_variants(precast_context *context) {
    for (int i = 0; i < PC_ROUTE_CHAINS; i++)
        while (context->variants.chains[i])
            drop_route(context, &context->variants.chains[i]);
}

/* ---- Finding ---- */

static uint64_t hash_key(const pc_segment *segment, const pc_scalar *registers) {
    const uint64_t golden_ratio = 0x9e3779b97f4a7c15;
    uint64_t hash = (uint64_t)(segment->index + 1) * golden_ratio;
    for (int i = 0; i < segment->key.count; i++)
        hash = (hash + (uint64_t)registers[segment->key.items[i]].i) * golden_ratio;
    return hash >> 32;
}

static bool has_key(const pc_route *route, const pc_segment *segment, const pc_scalar *registers) {
    if (route->variant->segment != segment)
        return false;
    for (int i = 0; i < segment->key.count; i++)
        if (route->key[i] != registers[segment->key.items[i]].i)
            return false;
    return true;
}

static pc_status share_or_make_variant(precast_context *context, const pc_stage *stage, pc_variant **variant) {
    pc_segment_state *state = &context->segments[stage->segment->index];
    pc_variant *made = NULL, *twin = state->variants;
    PC_TRY(pc_variant_create(context, stage, &made));
    while (twin && !pc_hash_equal(twin->signature, made->signature))
        twin = twin->next;
    pc_status status = twin ? NULL : pc_variant_complete(context, stage, made);
    if (twin || status) {
        pc_variant_free(made);
        *variant = twin;
        return status;
    }
    made->next = state->variants;
    *variant = state->variants = made;
    return NULL;
}

static pc_status find_route(precast_context *context, const pc_stage *stage, pc_route **route) {
    const pc_segment *segment = stage->segment;
    const pc_runner *runner = context->runner;
    const pc_scalar *registers = context->frame->registers;
    pc_variants *all = &context->variants;
    uint64_t hash = hash_key(segment, registers);
    pc_route **chain = &all->chains[hash % PC_ROUTE_CHAINS];
    for (pc_route *known = *chain; known; known = known->next)
        if (known->hash == hash && has_key(known, segment, registers)) {
            *route = known;
            return NULL;
        }
    pc_route *made = pc_calloc(1, sizeof *made + (size_t)segment->key.count * sizeof(int64_t));
    if (!made)
        return pc_out_of_memory();
    pc_status status = share_or_make_variant(context, stage, &made->variant);
    if (status) {
        pc_free(made);
        return status;
    }
    made->variant->route_count++;
    if (all->route_count >= PC_MAX(runner->options->max_graphs, FEWEST_ROUTES + runner->segment_count))
        evict_route(context);
    for (int i = 0; i < segment->key.count; i++)
        made->key[i] = registers[segment->key.items[i]].i;
    made->hash = hash;
    made->next = *chain;
    *route = *chain = made;
    all->route_count++;
    return NULL;
}

pc_status pc_find_variant(precast_context *context, const pc_stage *stage, pc_variant **variant) {
    pc_segment_state *state = &context->segments[stage->segment->index];
    pc_update update = pc_formulas_update(&stage->formulas, context->frame->symbols, context->frame->registers);
    if (update != PC_UNCHANGED)
        state->route = NULL;
    if (update == PC_OVERFLOWED)
        return pc_error(PRECAST_LIMIT, "the request makes a tensor of more than 2^63 elements");
    if (!state->route)
        PC_TRY(find_route(context, stage, &state->route));
    *variant = state->route->variant;
    state->route->last_used = (*variant)->last_used = ++context->variants.clock;
    return NULL;
}
