/* Reading a capture. These functions raise as those of capture/format.h do. */
#ifndef PC_DEBUG_RECORDING_H
#define PC_DEBUG_RECORDING_H

#include "capture/format.h"

typedef PC_VEC(long long) pc_record_numbers;

typedef struct pc_recorded_engine {
    int number;
    const char *root, *folder;
    json_t *record;
    pc_record_numbers requests; /* ascending */
} pc_recorded_engine;

/* The resolved path of a capture, and the numbers of its engines in order. There is at least one. */
const char *pc_open_capture(pc_arena *arena, const char *folder, pc_record_numbers *engines);
pc_recorded_engine pc_read_engine(pc_arena *arena, const char *root, int number);
json_t *pc_read_request(pc_arena *arena, const pc_recorded_engine *engine, long long number);

bool pc_record_has_state(const json_t *record, const char *state);
bool pc_record_omits(const json_t *record, const char *what);
/* Whether its model is an engine file. */
bool pc_recorded_as_engine(const pc_recorded_engine *engine);
/* A self-contained ONNX file, or an engine file. */
pc_bytes pc_recorded_model(pc_arena *arena, const pc_recorded_engine *engine);
/* The recorded options that decide results, under those that `given` sets. They name no file outside the
 * capture, and record nothing. `engine` and `given` may be NULL. */
precast_options *pc_recorded_options(pc_arena *arena, const pc_recorded_engine *engine, const precast_options *given);
/* The entry for a name in a request's "inputs" or "outputs" as a value; NULL if there is none. */
precast_value *pc_recorded_value(pc_arena *arena, const pc_recorded_engine *engine, const json_t *list,
                                 const char *name, bool *seeded);

#endif
