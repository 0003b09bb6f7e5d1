/* Tells the formats of ranges apart, and fits ranges to a model's inputs. */
#include "ranges/range_text.h"

#include <string.h>
#include <unistd.h>

#include "base/log.h"
#include "ir/value.h"

enum { LARGEST_FILE = 64 << 20 };

/* ---- Reading ---- */

/* Blanks each comma that a closing bracket follows. */
static void drop_trailing_commas(char *text) {
    bool quoted = false;
    for (char *at = text; *at; at++) {
        if (quoted && *at == '\\' && at[1])
            at++;
        else if (*at == '"')
            quoted = !quoted;
        else if (!quoted && *at == ',' && at[1 + strspn(at + 1, " \n")] && strchr("]}", at[1 + strspn(at + 1, " \n")]))
            *at = ' ';
    }
}

typedef struct parsing {
    pc_arena *arena;
    pc_bytes bytes;
    const char *text;
    pc_ranges *ranges;
} parsing;

/* These steps do not know the origin, so their errors gain it afterwards. */
static void parse_if_json(void *user) {
    parsing *job = user;
    if (job->bytes.size > LARGEST_FILE)
        pc_fail(PRECAST_LIMIT, "it is larger than 64 MiB, which no range file is");
    job->text = pc_plain_text(job->arena, job->bytes);
    bool is_json = job->text[strspn(job->text, " \n")] == '{';
    if (!is_json || (strstr(job->text, "_shapes") && !strstr(job->text, "precast-ranges")))
        return;
    char *json = pc_format(job->arena, "%s", job->text);
    drop_trailing_commas(json);
    pc_bytes bytes = {(const uint8_t *)json, strlen(json)};
    job->ranges = pc_ranges_from_json(job->arena, pc_json_parse(job->arena, bytes, PRECAST_INVALID_ARGUMENT));
}

pc_ranges *pc_ranges_parse(pc_arena *arena, pc_bytes bytes, const char *origin) {
    parsing job = {arena, bytes};
    pc_check(pc_annotate(pc_catch(parse_if_json, &job), "%s", origin));
    if (!job.ranges)
        return (strstr(job.text, "shape_range_info") ? pc_parse_paddle : pc_parse_shape_file)(arena, job.text, origin);
    for (int i = 0; i < job.ranges->tensors.count; i++)
        job.ranges->tensors.items[i].place = pc_format(arena, "%s: %s", origin, job.ranges->tensors.items[i].place);
    return job.ranges;
}

pc_ranges *pc_ranges_read(pc_arena *arena, const char *path) {
    return pc_ranges_parse(arena, pc_map_file(arena, path), pc_format(arena, "%s", path));
}

/* ---- Writing ---- */

static const char *shape_list(pc_arena *arena, const pc_ranges *ranges, int bound, bool for_trtexec) {
    pc_text text = {.arena = arena};
    for (int i = 0; i < ranges->tensors.count; i++) {
        const pc_tensor_range *range = &ranges->tensors.items[i];
        const pc_numbers *sizes =
            (const pc_numbers *[]){&range->shape.min, &range->shape.opt, &range->shape.max}[bound];
        /* ONNX Runtime has no way to write a scalar. */
        if (!range->shape.known || (!sizes->count && !for_trtexec))
            continue;
        const char *quote = for_trtexec && strpbrk(range->name, ":, ") ? "'" : "";
        pc_print(&text, "%s%s%s%s:%s", text.length ? "," : "", quote, range->name, quote,
                 pc_format_sizes(arena, sizes));
    }
    return pc_text_string(&text);
}

static json_t *provider_options(pc_arena *arena, const pc_ranges *ranges) {
    static const char *const keys[] = {"trt_profile_min_shapes", "trt_profile_opt_shapes", "trt_profile_max_shapes"};
    json_t *object = pc_json(arena, "{}");
    for (int bound = 0; bound < PC_COUNT(keys); bound++)
        pc_json_set(object, keys[bound], pc_json_text(arena, shape_list(arena, ranges, bound, false)));
    return object;
}

pc_bytes pc_ranges_print(pc_arena *arena, const pc_ranges *ranges, precast_ranges_format format) {
    pc_text text = {.arena = arena};
    switch (format) {
    case PRECAST_RANGES_JSON:
        return pc_json_print(arena, pc_ranges_to_json(arena, ranges));
    case PRECAST_RANGES_ONNXRUNTIME:
        return pc_json_print(arena, provider_options(arena, ranges));
    case PRECAST_RANGES_PADDLE:
        pc_print_paddle(&text, ranges);
        break;
    case PRECAST_RANGES_TRTEXEC:
        pc_print(&text, "--minShapes=%s --optShapes=%s --maxShapes=%s\n", shape_list(arena, ranges, 0, true),
                 shape_list(arena, ranges, 1, true), shape_list(arena, ranges, 2, true));
        break;
    case PRECAST_RANGES_TABLE:
        pc_print_range_table(&text, ranges);
        break;
    default:
        pc_fail(PRECAST_INVALID_ARGUMENT, "%d is not a format of ranges", (int)format);
    }
    return (pc_bytes){(const uint8_t *)pc_text_string(&text), text.length};
}

/* ---- Fitting to a model ---- */

typedef struct fitting {
    pc_arena *arena;
    const pc_ports *inputs;
    const pc_table *inner;
    int log_level;
    pc_ranges *result;
} fitting;

static const precast_port *find_input(const pc_ports *inputs, const char *name) {
    for (int i = 0; i < inputs->count; i++)
        if (strcmp(inputs->items[i].name, name) == 0)
            return &inputs->items[i];
    return NULL;
}

static pc_tensor_range fit_to_input(pc_tensor_range range, const precast_port *input) {
    range.name = input->name;
    pc_span *span = &range.shape;
    /* Paddle writes a scalar as [1]. */
    if (input->rank == 0 && span->min.count == 1 && span->min.items[0] == 1 && span->max.items[0] == 1)
        *span = (pc_span){.known = true};
    if (!span->known || input->rank < 0)
        return range;
    if (span->min.count != input->rank)
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s: '%s' is given the shape %s, of rank %d, but the model takes rank %d",
                range.place, range.name, pc_format_shape(span->opt.count, span->opt.items).text, span->min.count,
                input->rank);
    for (int axis = 0; axis < input->rank; axis++) {
        int64_t fixed = input->shape[axis];
        int64_t given = span->min.items[axis] == fixed ? span->max.items[axis] : span->min.items[axis];
        if (fixed >= 0 && given != fixed)
            pc_fail(PRECAST_INVALID_ARGUMENT, "%s: axis %d of '%s' is given as %lld, but the model fixes it at %lld",
                    range.place, axis, range.name, (long long)given, (long long)fixed);
    }
    return range;
}

/* A file may describe more than this model; what was typed for it may not. */
static void report_unknown(const fitting *f, const pc_tensor_range *range, const pc_ranges *given, bool typed) {
    const char **names = PC_ARRAY(f->arena, const char *, f->inputs->count);
    pc_text list = {.arena = f->arena};
    for (int i = 0; i < f->inputs->count; i++) {
        names[i] = f->inputs->items[i].name;
        pc_print(&list, "%s%s", i ? ", " : "", names[i]);
    }
    const char *guess = pc_suggest(range->name, names, f->inputs->count);
    const char *advice = guess ? pc_format(f->arena, "did you mean '%s'?", guess)
                               : pc_format(f->arena, "its inputs are %s", pc_text_string(&list));
    if (typed)
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s: the model has no input '%s'; %s", range->place, range->name, advice);
    if (guess && !pc_ranges_tensor(given, guess))
        pc_log(f->log_level, PRECAST_LOG_WARNING, "%s: the model has no input '%s'; %s", range->place, range->name,
               advice);
}

/* A name that is given in full wins over a wildcard. */
static void fit_tensor(const fitting *f, pc_ranges *fitted, const pc_ranges *given, int index, bool typed) {
    const pc_tensor_range *range = &given->tensors.items[index];
    bool wildcard = strchr(range->name, '*') && !find_input(f->inputs, range->name);
    bool known = f->inner && pc_table_get_text(f->inner, range->name);
    for (int i = 0; i < f->inputs->count; i++) {
        const precast_port *input = &f->inputs->items[i];
        if (wildcard ? !pc_matches(range->name, input->name) : strcmp(range->name, input->name) != 0)
            continue;
        known = true;
        if (wildcard && pc_ranges_tensor(given, input->name))
            continue;
        pc_tensor_range for_input = fit_to_input(*range, input);
        pc_ranges_add_tensor(f->arena, fitted, &for_input);
    }
    if (!known)
        report_unknown(f, range, given, typed);
}

static void fit(const fitting *f, const pc_ranges *given, bool typed) {
    pc_ranges fitted = {.runs = given->runs, .counts = given->counts};
    for (int i = 0; i < given->tensors.count; i++)
        fit_tensor(f, &fitted, given, i, typed);
    for (int i = 0; i < given->requests.count; i++) {
        const pc_request *request = &given->requests.items[i];
        pc_request kept = {.seen = request->seen};
        for (int j = 0; j < request->inputs.count; j++)
            if (find_input(f->inputs, request->inputs.items[j].name))
                PC_PUSH(f->arena, kept.inputs, request->inputs.items[j]);
        if (kept.inputs.count)
            PC_PUSH(f->arena, fitted.requests, kept);
    }
    pc_ranges_merge(f->arena, f->result, &fitted);
}

static bool is_dynamic(const precast_port *input) {
    for (int axis = 0; axis < input->rank; axis++)
        if (input->shape[axis] < 0)
            return true;
    return false;
}

/* ONNX Runtime reads a repeated name as a second profile, so the slip goes unnoticed there. */
static void warn_of_repeats(const fitting *f) {
    const pc_tensor_range *repeated = NULL;
    for (int i = 0; i < f->result->tensors.count && !repeated; i++)
        repeated = f->result->tensors.items[i].repeated ? &f->result->tensors.items[i] : NULL;
    for (int i = 0; repeated && i < f->inputs->count; i++) {
        const precast_port *input = &f->inputs->items[i];
        if (is_dynamic(input) && !pc_ranges_tensor(f->result, input->name)) {
            pc_log(f->log_level, PRECAST_LOG_WARNING,
                   "%s: '%s' is given twice, which starts a second profile, while '%s' has no range", repeated->place,
                   repeated->name, input->name);
            return;
        }
    }
}

pc_ranges *pc_ranges_from_options(pc_arena *arena, const precast_options *options, const pc_ports *inputs,
                                  const pc_table *inner) {
    fitting f = {arena, inputs, inner, options->log_level, PC_NEW(arena, pc_ranges)};
    const char *const texts[] = {options->min_shapes, options->opt_shapes, options->max_shapes};
    fit(&f, pc_parse_shape_texts(arena, texts, (const char *const[]){"min_shapes", "opt_shapes", "max_shapes"}), true);
    /* A service that records into the file that it tunes from starts without one. */
    const char *path = options->ranges;
    bool to_come = path && options->record_ranges && strcmp(path, options->record_ranges) == 0;
    if (path && !(to_come && access(path, F_OK) != 0)) {
        const pc_ranges *saved = pc_ranges_read(arena, path);
        fit(&f, saved, false);
        if (saved->unused_flags)
            pc_log(
                f.log_level, PRECAST_LOG_WARNING,
                "%s: only the shapes are read, so these flags are not applied: %s. docs/migrating.md has Precast's own",
                path, saved->unused_flags);
        if (!f.result->tensors.count && !to_come)
            pc_log(f.log_level, PRECAST_LOG_WARNING, "%s has no range for any input of the model", path);
    }
    warn_of_repeats(&f);
    return f.result->tensors.count ? f.result : NULL;
}

pc_ranges *pc_ranges_from_shapes(pc_arena *arena, const char *text, const pc_ports *inputs) {
    fitting f = {arena, inputs, NULL, PC_LOG_DEFAULT, PC_NEW(arena, pc_ranges)};
    fit(&f,
        pc_parse_shape_texts(arena, (const char *const[]){NULL, text, NULL}, (const char *const[]){"", "shapes", ""}),
        true);
    for (int i = 0; i < f.result->tensors.count; i++)
        if (f.result->tensors.items[i].repeated)
            pc_fail(PRECAST_INVALID_ARGUMENT, "shapes: '%s' is given twice", f.result->tensors.items[i].name);
    return f.result;
}
