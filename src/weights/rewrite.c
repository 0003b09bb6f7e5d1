/* Engine files with other weights than they were built with, or with none. */
#include <string.h>

#include "format/file.h"
#include "format/manifest.h"
#include "weights/evaluate.h"
#include "weights/holdings.h"

/* The key must not claim the old weights. No model has this one, so no cache takes the file for a build of its own. */
static void change_key(pc_arena *arena, json_t *manifest, const pc_preparation *p) {
    pc_hash all = p->rest;
    for (int i = 0; i < p->source_count; i++)
        pc_hash_add(&all, &p->weights.items[i]->source->hash, sizeof(pc_hash));
    json_t *key = json_object_get(manifest, "key");
    pc_json_set(key, "weights", pc_json_text(arena, pc_hash_hex(all).digits));
    pc_key_set_target(arena, key, pc_json_string(manifest, "target"));
}

static bool take_names(pc_preparation *to, const pc_preparation *from) {
    bool differ = false;
    for (int i = 0; i < to->source_count; i++) {
        pc_source_info *source = to->weights.items[i]->source;
        const pc_source_info *now = from->weights.items[i]->source;
        differ |= strcmp(source->name, now->name) != 0 || source->is_default != now->is_default;
        source->name = now->name;
        source->is_default = now->is_default;
    }
    to->unread = from->unread;
    return differ;
}

pc_pieces pc_present_file(pc_arena *arena, pc_holdings *h) {
    pc_pieces file = {0};
    pc_pieces_add(arena, &file, h->file);
    if (!h->preparation)
        return file;
    pc_program *program = pc_engine_file_read(arena, arena, h->file, false);
    pc_preparation *p = program->preparation;
    bool renamed = take_names(p, h->preparation), swapped = false;
    for (int i = 0; i < p->weights.count; i++) {
        pc_weight *weight = p->weights.items[i];
        const pc_holding *holding = &h->weights[i];
        if (!holding->swapped)
            continue;
        swapped = true;
        const void *bytes = pc_held_bytes(arena, h, weight);
        weight->data = weight->data ? bytes : NULL;
        if (weight->source)
            weight->source->hash = holding->hashed ? holding->hash : pc_hash_bytes(bytes, weight->size);
    }
    json_t *manifest = pc_engine_file_manifest(arena, h->file);
    if (swapped)
        change_key(arena, manifest, p);
    return swapped || renamed ? pc_engine_file_write(arena, program, manifest, h->runner->eval.threads) : file;
}

/* ---- Stripped files ---- */

bool pc_is_stripped(const json_t *manifest) {
    return json_object_get(manifest, "weights_from") != NULL;
}

pc_pieces pc_strip_weights(pc_arena *arena, pc_bytes file, const char *model, pc_threads *threads) {
    json_t *manifest = pc_engine_file_manifest(arena, file);
    pc_program *program = pc_engine_file_read(arena, arena, file, false);
    if (!program->preparation)
        pc_fail(PRECAST_INVALID_ARGUMENT, "there are no weights to strip: the engine has no named weights");
    for (int i = 0; i < program->preparation->weights.count; i++)
        program->preparation->weights.items[i]->data = NULL;
    pc_json_set(manifest, "weights_from", pc_json_text(arena, model));
    return pc_engine_file_write(arena, program, manifest, threads);
}

static void mark_read(pc_evaluation *e, const pc_plan *plan) {
    for (int i = 0; i < plan->tensors.count; i++)
        if (plan->tensors.items[i]->weight)
            e->values[plan->tensors.items[i]->weight->index].read_on_host = true;
}

/* Gives whether any differs from what the engine was built with. */
static bool take_sources(pc_evaluation *e, const pc_given *given, const char *path) {
    pc_weights fixed = {0}, lacking = {0};
    bool differ = false;
    for (int i = 0; i < e->preparation->source_count; i++) {
        pc_weight *weight = e->preparation->weights.items[i];
        if (!given->tensors[i]) {
            PC_PUSH(e->arena, lacking, weight);
            continue;
        }
        e->values[i].host = given->tensors[i]->data;
        e->values[i].is_new = true;
        pc_hash hash = pc_hash_bytes(given->tensors[i]->data, weight->size);
        if (!pc_hash_equal(hash, weight->source->hash) && weight->source->must_stay)
            PC_PUSH(e->arena, fixed, weight);
        differ |= !pc_hash_equal(hash, weight->source->hash);
        weight->source->hash = hash;
    }
    if (lacking.count)
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s lacks %s", path, pc_name_weights(e->arena, &lacking));
    if (fixed.count || given->others_differ)
        pc_fail(PRECAST_UNSUPPORTED, "%s needs a new build: the engine has the old values of %s built in", path,
                fixed.count ? pc_name_weights(e->arena, &fixed) : "its Constant nodes");
    return differ;
}

pc_pieces pc_restore_weights(pc_arena *arena, pc_bytes file, const char *path, pc_threads *threads) {
    json_t *manifest = pc_engine_file_manifest(arena, file);
    pc_program *program = pc_engine_file_read(arena, arena, file, false);
    pc_given given = pc_read_given(arena, program, manifest, &(precast_weights){.path = path}, PRECAST_HOST);
    const pc_preparation *p = program->preparation;
    pc_evaluation *e = pc_evaluation_create(arena, p, threads);
    for (int i = 0; i < program->plans.count; i++)
        mark_read(e, program->plans.items[i]);
    if (take_sources(e, &given, path))
        change_key(arena, manifest, p);
    pc_trace_changes(e);
    pc_evaluate_changes(e);
    for (int i = 0; i < p->weights.count; i++)
        p->weights.items[i]->data = e->values[i].read_on_host ? e->values[i].own_host : NULL;
    json_object_del(manifest, "weights_from");
    return pc_engine_file_write(arena, program, manifest, threads);
}
