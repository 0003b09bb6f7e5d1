#include "debug/tools.h"

void pc_note(pc_arena *arena, precast_note_fn *note, void *user, const char *format, ...) {
    if (!note)
        return;
    pc_text line = {.arena = arena};
    va_list arguments;
    va_start(arguments, format);
    pc_vprint(&line, format, arguments);
    va_end(arguments);
    /* Names and messages may come from a stranger's file, and the line may go to a terminal. */
    for (size_t i = 0; i < line.length; i++)
        if ((unsigned char)line.data[i] < ' ')
            line.data[i] = ' ';
    note(user, pc_text_string(&line));
}

static void free_engine(void *engine) {
    precast_engine_free(engine);
}

static void free_context(void *context) {
    precast_context_free(context);
}

precast_engine *pc_hold_engine(pc_arena *arena, precast_engine *engine) {
    pc_defer(arena, free_engine, engine);
    return engine;
}

precast_context *pc_make_context(pc_arena *arena, precast_engine *engine) {
    precast_context *context;
    pc_check(precast_context_create(engine, &context));
    pc_defer(arena, free_context, context);
    return context;
}
