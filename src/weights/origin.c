/* The model that an engine was opened from. It is read again when it is needed, and may have changed since. */
#include <string.h>

#include "resolve/model.h"
#include "weights/holdings.h"

typedef struct search {
    pc_arena *arena;
    const pc_holdings *holdings;
    pc_origin_model found;
} search;

static void import(void *user) {
    search *s = user;
    const pc_holdings *h = s->holdings;
    pc_source source = {h->model_path, h->model_path ? pc_map_file(s->arena, h->model_path) : h->model_bytes};
    pc_model *model = pc_read_model(s->arena, &source, h->runner->options);
    s->found.initializers = pc_match_initializers(s->arena, h->runner->program, pc_manifest_of(s->arena, h), model);
    s->found.model = s->found.initializers ? model : NULL;
}

pc_origin_model pc_find_origin(pc_arena *arena, const pc_holdings *h) {
    if (!h->model_path && !h->model_bytes.size)
        return (pc_origin_model){.problem = h->has_model ? "the engine was not lent its model"
                                                         : "an engine file does not hold its model"};
    search s = {arena, h};
    pc_status status = pc_catch(import, &s);
    s.found.problem =
        status ? pc_keep_message(arena, status)
               : pc_format(arena, "%s has changed since it was opened", h->model_path ? h->model_path : "the model");
    return s.found;
}

const void *pc_origin_bytes(const pc_holdings *h, const pc_origin_model *origin, const pc_weight *source) {
    const pc_holding *holding = &h->weights[source->index];
    const void *data = origin->model ? origin->initializers[source->index]->tensor.data : NULL;
    return data && holding->hashed && pc_hash_equal(pc_hash_bytes(data, source->size), holding->hash) ? data : NULL;
}

static const void *given_bytes(pc_arena *arena, const pc_holdings *h, const pc_weight *source,
                               const precast_tensor *given) {
    if (given->device == PRECAST_HOST)
        return given->data;
    pc_holdings lent = {.runner = h->runner, .weights = &(pc_holding){.device = given->data}};
    return pc_held_bytes(arena, &lent, &(pc_weight){.size = source->size});
}

pc_present_model pc_model_with_weights(pc_arena *arena, pc_holdings *h, const precast_weights *weights) {
    const pc_runner *runner = h->runner;
    const json_t *manifest = pc_manifest_of(arena, h);
    pc_given given = pc_read_given(arena, runner->program, manifest, weights,
                                   runner->device ? runner->device->ordinal : PRECAST_HOST);
    pc_origin_model origin = {given.model};
    if (given.model && h->has_model)
        origin.initializers = pc_match_initializers(arena, runner->program, manifest, given.model);
    else
        origin = pc_find_origin(arena, h);
    if (!origin.model || !h->has_model)
        pc_fail(PRECAST_UNSUPPORTED, "it cannot be built again: %s",
                h->has_model ? origin.problem : "it was loaded from an engine file");

    pc_present_model present = {origin.model, given.model ? weights->path : h->model_path};
    origin.model->privacy = pc_join_privacy(h->privacy, pc_join_privacy(origin.model->privacy, given.privacy));
    pc_weights lacking = {0};
    for (int i = 0; h->preparation && i < h->preparation->source_count; i++) {
        pc_weight *source = h->preparation->weights.items[i];
        pc_initializer *initializer = origin.initializers[i];
        if (given.tensors[i] ? given.tensors[i] == &initializer->tensor : pc_origin_bytes(h, &origin, source) != NULL)
            continue;
        const void *data =
            given.tensors[i] ? given_bytes(arena, h, source, given.tensors[i]) : pc_held_bytes(arena, h, source);
        initializer->tensor.data = (void *)data;
        PC_PUSH(arena, present.replaced, initializer->name);
        if (!data)
            PC_PUSH(arena, lacking, source);
    }
    if (lacking.count)
        pc_fail(PRECAST_UNSUPPORTED, "it cannot be built again without %s: %s", pc_name_weights(arena, &lacking),
                origin.problem);
    return present;
}

void pc_apply_swaps(pc_arena *arena, const pc_holdings *h, pc_model *model) {
    pc_initializer **found =
        h->preparation ? pc_match_initializers(arena, h->runner->program, pc_manifest_of(arena, h), model) : NULL;
    for (int i = 0; found && i < h->preparation->source_count; i++)
        if (h->weights[i].swapped || h->weights[i].kept)
            found[i]->tensor.data = (void *)pc_held_bytes(arena, h, h->preparation->weights.items[i]);
}

void pc_keep_replaced(pc_arena *scratch, pc_holdings *h, const pc_present_model *from) {
    pc_named named = pc_named_initializers(scratch, from->model->graph);
    pc_table replaced = {.arena = scratch};
    for (int i = 0; i < from->replaced.count; i++)
        pc_table_put_text(&replaced, from->replaced.items[i],
                          pc_table_get_text(&named.by_name, from->replaced.items[i]));
    for (int i = 0; h->preparation && i < h->preparation->source_count; i++) {
        const pc_weight *source = h->preparation->weights.items[i];
        const pc_initializer *initializer = pc_table_get_text(&replaced, source->source->name);
        pc_holding *holding = &h->weights[i];
        if (initializer && !holding->host && !holding->device)
            holding->kept = memcpy(pc_room_to_keep(h, source->size, false), initializer->tensor.data, source->size);
    }
}
