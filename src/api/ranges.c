/* The public functions that read, merge and convert shape ranges. */
#include "ranges/range_text.h"

struct precast_ranges {
    pc_arena arena;
    pc_ranges ranges;
};

precast_status *precast_ranges_create(precast_ranges **ranges) {
    *ranges = pc_calloc(1, sizeof **ranges);
    return *ranges ? NULL : pc_out_of_memory();
}

void precast_ranges_free(precast_ranges *ranges) {
    if (ranges)
        pc_arena_free(&ranges->arena);
    pc_free(ranges);
}

typedef struct addition {
    precast_ranges *into;
    const char *path; /* or else the texts */
    const char *texts[3];
} addition;

/* Merges into a copy, so that a failure changes nothing. */
static void add(void *user) {
    const addition *job = user;
    pc_arena *arena = &job->into->arena;
    const pc_ranges *added =
        job->path
            ? pc_ranges_read(arena, job->path)
            : pc_parse_shape_texts(arena, job->texts, (const char *const[]){"min_shapes", "opt_shapes", "max_shapes"});
    if (job->path && !pc_map_file(arena, job->path).size)
        pc_fail(PRECAST_INVALID_ARGUMENT, "%s is empty", job->path);
    pc_ranges merged = {0};
    pc_ranges_merge(arena, &merged, &job->into->ranges);
    pc_ranges_merge(arena, &merged, added);
    job->into->ranges = merged;
}

precast_status *precast_ranges_add_file(precast_ranges *ranges, const char *path) {
    if (!path)
        return pc_error(PRECAST_INVALID_ARGUMENT, "the path is NULL");
    return pc_catch(add, &(addition){ranges, path});
}

precast_status *precast_ranges_add_shapes(precast_ranges *ranges, const char *min, const char *opt, const char *max) {
    return pc_catch(add, &(addition){ranges, NULL, {min, opt, max}});
}

typedef struct printing {
    const precast_ranges *ranges;
    precast_ranges_format format;
    const char *path; /* or else the text */
    char **text;
} printing;

static void print(pc_arena *arena, void *user) {
    const printing *job = user;
    pc_bytes bytes = pc_ranges_print(arena, &job->ranges->ranges, job->format);
    if (job->path) {
        pc_check(pc_write_file(job->path, &bytes, 1, 0644, true));
        return;
    }
    *job->text = pc_strdup((const char *)bytes.data);
    if (!*job->text)
        pc_raise(pc_out_of_memory());
}

precast_status *precast_ranges_print(const precast_ranges *ranges, precast_ranges_format format, char **text) {
    *text = NULL;
    return pc_with_arena(print, &(printing){ranges, format, NULL, text});
}

precast_status *precast_ranges_save(const precast_ranges *ranges, precast_ranges_format format, const char *path) {
    if (!path)
        return pc_error(PRECAST_INVALID_ARGUMENT, "the path is NULL");
    return pc_with_arena(print, &(printing){ranges, format, path});
}
