/* Replay, check and reduce, as precast.h describes them. Each raises, and gives its report. */
#ifndef PC_DEBUG_TOOLS_H
#define PC_DEBUG_TOOLS_H

#include "base/json.h"
#include "capture/values.h"

json_t *pc_replay(pc_arena *arena, const char *folder, const precast_options *options,
                  const precast_replay_setup *setup);
json_t *pc_check_request(pc_arena *arena, precast_context *context, const char *path, double tolerance);
json_t *pc_reduce_failure(pc_arena *arena, const char *path, const precast_options *options,
                          const precast_reduce_setup *setup);

/* ---- What they share ---- */

/* Gives a formatted line to `note`, which may be NULL. */
void pc_note(pc_arena *arena, precast_note_fn *note, void *user, const char *format, ...) PC_PRINTF(4, 5);
/* These hand the object to the arena. */
precast_engine *pc_hold_engine(pc_arena *arena, precast_engine *engine);
precast_context *pc_make_context(pc_arena *arena, precast_engine *engine);

typedef struct pc_verdict {
    const char *problem; /* with the first output that is wrong, or NULL */
    bool not_finite;     /* that problem is a NaN or an infinity */
} pc_verdict;

/* Compares the outputs of the context's last run with the model's on these inputs. It widens the model's
 * half types in place. */
pc_verdict pc_judge_outputs(pc_arena *arena, precast_context *context, pc_model *model, precast_value *const *inputs,
                            double tolerance);

#endif
