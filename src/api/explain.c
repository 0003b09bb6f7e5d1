#include <string.h>

#include "api/engine.h"
#include "explain/report.h"
#include "format/file.h"

typedef struct request {
    const precast_engine *engine;
    const char *path;
    const char *manifest, *profile; /* JSON */
    precast_explain_format format;
    char **text;
} request;

static json_t *parse(pc_arena *arena, const char *json) {
    return json ? pc_json_parse(arena, (pc_bytes){(const uint8_t *)json, strlen(json)}, PRECAST_INVALID_ARGUMENT)
                : NULL;
}

static const pc_program *read_program(pc_arena *arena, const char *path) {
    pc_bytes file = pc_map_file(arena, path);
    pc_engine_file_verify(arena, file, NULL);
    return pc_engine_file_read(arena, arena, file, false);
}

static void explain(pc_arena *arena, void *user) {
    const request *r = user;
    const pc_program *program = r->engine ? r->engine->program : read_program(arena, r->path);
    json_t *report = pc_report(arena, program, parse(arena, r->manifest), parse(arena, r->profile));
    pc_text text = {.arena = arena};
    if (r->format == PRECAST_EXPLAIN_JSON)
        pc_print(&text, "%s", (const char *)pc_json_print(arena, report).data);
    else if (r->format == PRECAST_EXPLAIN_HTML)
        pc_report_html(&text, report);
    else
        pc_report_text(&text, report);
    *r->text = pc_strdup(pc_text_string(&text));
    if (!*r->text)
        pc_raise(pc_out_of_memory());
}

static pc_status check_arguments(const void *subject, precast_explain_format format, char **text) {
    if (!subject || !text)
        return pc_error(PRECAST_INVALID_ARGUMENT, "explain needs an engine or a path, and a place for its text");
    *text = NULL;
    if ((unsigned)format > PRECAST_EXPLAIN_HTML)
        return pc_error(PRECAST_INVALID_ARGUMENT, "explain has no format %d", (int)format);
    return NULL;
}

precast_status *precast_explain(const precast_engine *engine, const char *profile, precast_explain_format format,
                                char **text) {
    PC_TRY(check_arguments(engine, format, text));
    return pc_with_arena(explain, &(request){engine, NULL, precast_engine_manifest(engine), profile, format, text});
}

precast_status *precast_explain_file(const char *path, const precast_options *options, precast_explain_format format,
                                     char **text) {
    PC_TRY(check_arguments(path, format, text));
    char *manifest = NULL;
    PC_TRY(precast_inspect(path, options, &manifest));
    pc_status status = pc_with_arena(explain, &(request){NULL, path, manifest, NULL, format, text});
    precast_free(manifest);
    return status;
}
