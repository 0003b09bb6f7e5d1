/* Requests. Each is written before it runs. When it has ended it is kept if it is one of the first or has
 * failed, and otherwise only until a later one ends. */
#include <unistd.h>

#include "capture/recorder.h"
#include "run/context.h"

#define MAX_KEPT_FAILURES 1000
#define RECORD_BYTES 4096 /* what a JSON file is taken to cost */

struct pc_request_record {
    pc_recorder *recorder;
    precast_context *context;
    const precast_status *status;
    pc_arena scratch; /* until the request has ended */
    json_t *record;

    /* Under the recorder's lock. */
    pc_arena arena;
    long long number;
    const char *path;
    PC_VEC(pc_hash) blobs;
    int64_t bytes; /* beyond what is kept anyway */
    bool ended;
    pc_request_record *next;
};

static void with_lock(pc_recorder *recorder, void (*work)(void *user), void *user) {
    pthread_mutex_lock(&recorder->lock);
    pc_status status = pc_catch(work, user);
    pthread_mutex_unlock(&recorder->lock);
    pc_check(status);
}

static void free_request(pc_request_record *request) {
    pc_arena_free(&request->scratch);
    pc_arena_free(&request->arena);
    pc_free(request);
}

void pc_requests_free(pc_recorder *recorder) {
    while (recorder->passing) {
        pc_request_record *request = recorder->passing;
        recorder->passing = request->next;
        free_request(request);
    }
}

/* ---- Writing ---- */

typedef struct claim {
    pc_request_record *request;
    pc_hash hash;
    size_t size;
} claim;

static void add_claim(void *user) {
    const claim *c = user;
    PC_PUSH(&c->request->arena, c->request->blobs, c->hash);
    if (!pc_table_get(&c->request->recorder->kept_blobs, &c->hash, sizeof c->hash))
        c->request->bytes += (int64_t)c->size;
}

/* So that no other thread deletes the blob between the look for it and its use. */
static void claim_blob(void *user, pc_hash hash, size_t size) {
    pc_request_record *request = user;
    with_lock(request->recorder, add_claim, &(claim){request, hash, size});
}

/* Values that do not fit within the limit even alone leave only their shapes. */
static json_t *write_values(pc_request_record *request, const pc_ports *ports, bool with_data,
                            precast_value *(*peek)(pc_arena *arena, precast_context *context, int index)) {
    pc_arena *arena = &request->scratch;
    precast_value **values = PC_ARRAY(arena, precast_value *, ports->count);
    int64_t bytes = request->bytes;
    for (int i = 0; i < ports->count; i++) {
        values[i] = peek(arena, request->context, i);
        bytes += values[i] ? (int64_t)pc_value_bytes(values[i]) : 0;
    }
    pc_blobs blobs = {arena, request->recorder->folder, .claim = claim_blob, .user = request};
    json_t *list = pc_json(arena, "[]");
    for (int i = 0; i < ports->count; i++) {
        if (!values[i])
            continue;
        json_t *entry = pc_json(arena, "{sO}", "name", pc_json_text(arena, ports->items[i].name));
        if (json_object_update(entry,
                               pc_write_value(&blobs, values[i], with_data && bytes <= request->recorder->limit)))
            pc_raise(pc_out_of_memory());
        pc_json_append(list, entry);
    }
    return list;
}

static void write_inputs(void *user) {
    pc_request_record *request = user;
    pc_recorder *recorder = request->recorder;
    request->path = pc_format(&request->arena, "%s/" PC_REQUEST_RECORD, recorder->folder, request->number);
    json_t *inputs =
        write_values(request, &request->context->runner->program->inputs, !recorder->omit_inputs, pc_peek_input);
    request->record = pc_json(&request->scratch, "{sssO}", "state", "started", "inputs", inputs);
    if (request->context->runner->needs_seed)
        pc_json_set(request->record, "seed",
                    pc_json(&request->scratch, "I", (json_int_t)pc_next_seed(request->context)));
    pc_write_record(&request->scratch, request->path, request->record);
}

pc_request_record *pc_request_begin(pc_recorder *recorder, precast_context *context) {
    pc_request_record *request = atomic_load(&recorder->stopped) ? NULL : pc_calloc(1, sizeof *request);
    if (!request)
        return NULL;
    *request = (pc_request_record){.recorder = recorder, .context = context, .bytes = RECORD_BYTES};
    pthread_mutex_lock(&recorder->lock);
    request->number = ++recorder->requests;
    request->next = recorder->passing;
    recorder->passing = request;
    pthread_mutex_unlock(&recorder->lock);
    pc_recorder_try(recorder, write_inputs, request);
    return request;
}

/* What a wait would report of a run that was only enqueued. The caller's own wait still reports it. */
static pc_status pending_failure(precast_context *context) {
    if (!context->pending)
        return NULL;
    PC_TRY(context->device->wait(context->device, context->stream));
    if (context->fault[PC_OVERFLOW_FLAG])
        return NULL; /* a replay waits for its run, and so repeats it */
    return context->fault[PC_INDEX_FLAG] ? pc_index_error(context, context->fault[PC_INDEX_FLAG]) : NULL;
}

static void write_outcome(pc_request_record *request) {
    const pc_recorder *recorder = request->recorder;
    if (!request->status) {
        pc_status pending = pending_failure(request->context);
        pc_take_message(&request->scratch, pending);
        request->status = pending;
    }
    pc_record_outcome(&request->scratch, request->record, request->status);
    /* Outputs can repeat the bytes of weights and inputs. */
    bool with_data = !recorder->omit_weights && !recorder->omit_inputs;
    if (!request->status)
        pc_json_set(request->record, "outputs",
                    write_values(request, &request->context->runner->program->outputs, with_data, pc_peek_output));
    pc_write_record(&request->scratch, request->path, request->record);
}

/* ---- Keeping and dropping ---- */

static bool is_blob_needed(const pc_recorder *recorder, pc_hash hash) {
    for (const pc_request_record *other = recorder->passing; other; other = other->next)
        for (int i = 0; i < other->blobs.count; i++)
            if (pc_hash_equal(other->blobs.items[i], hash))
                return true;
    return pc_table_get(&recorder->kept_blobs, &hash, sizeof hash) != NULL;
}

static void unlist(pc_request_record *request) {
    pc_request_record **link = &request->recorder->passing;
    while (*link && *link != request)
        link = &(*link)->next;
    if (*link)
        *link = request->next;
}

static void free_listed(void *request) {
    free_request(request);
}

static void drop(pc_arena *scratch, pc_request_record *request) {
    const pc_recorder *recorder = request->recorder;
    unlist(request);
    pc_defer(scratch, free_listed, request);
    unlink(request->path);
    for (int i = 0; i < request->blobs.count; i++)
        if (!is_blob_needed(recorder, request->blobs.items[i]))
            unlink(pc_blob_path(scratch, recorder->folder, pc_hash_hex(request->blobs.items[i]).digits));
}

static void settle(void *user) {
    pc_request_record *request = user;
    pc_recorder *recorder = request->recorder;
    bool wanted =
        request->status ? recorder->kept_failures < MAX_KEPT_FAILURES : request->number <= recorder->first_requests;
    if (wanted && request->bytes <= recorder->limit - recorder->kept_bytes) {
        for (int i = 0; i < request->blobs.count; i++)
            pc_table_put(&recorder->kept_blobs, &request->blobs.items[i], sizeof(pc_hash), recorder);
        recorder->kept_bytes += request->bytes;
        recorder->kept_failures += request->status != NULL;
        request->path = NULL;
    }
    for (pc_request_record *other = recorder->passing, *next; other; other = next) {
        next = other->next;
        if (other->ended)
            drop(&request->scratch, other);
    }
}

static void finish(void *user) {
    write_outcome(user);
    with_lock(((pc_request_record *)user)->recorder, settle, user);
}

void pc_request_end(pc_request_record *request, const precast_status *status) {
    if (!request)
        return;
    pc_recorder *recorder = request->recorder;
    request->status = status;
    pc_recorder_try(recorder, finish, request);
    pc_arena_free(&request->scratch);
    /* One that is kept, or whose recorder has stopped, will never be dropped. */
    bool stays = !request->path || atomic_load(&recorder->stopped);
    pthread_mutex_lock(&recorder->lock);
    request->ended = true;
    if (stays)
        unlist(request);
    pthread_mutex_unlock(&recorder->lock);
    if (stays)
        free_request(request);
}
