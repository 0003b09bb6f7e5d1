/* Shape ranges: what traffic looks like. They are hints for tuning; an engine runs every shape. */
#ifndef PC_RANGES_RANGES_H
#define PC_RANGES_RANGES_H

#include "ir/program.h"
#include "options/options.h"

/* A shape, or the elements of a small integer tensor. */
typedef struct pc_numbers {
    int count;
    int64_t items[PRECAST_MAX_RANK];
} pc_numbers;

/* Three lists of one length, with min <= opt <= max at each position. */
typedef struct pc_span {
    bool known;
    pc_numbers min, opt, max;
} pc_span;

/* The most elements of an integer input whose values are recorded. */
#define PC_RANGE_VALUES 8

/* How many runs had a size in the bucket (pc_bucket) that ends at `up_to`. */
typedef struct pc_bin {
    int64_t up_to, seen;
} pc_bin;

typedef PC_VEC(pc_bin) pc_histogram; /* ascending */

typedef struct pc_tensor_range {
    const char *name; /* of an input, or of an inner tensor in a file from another tool */
    pc_span shape, values;
    pc_histogram axes[PRECAST_MAX_RANK]; /* empty unless it was recorded */
    const char *place;                   /* where it was read, for messages; may be NULL */
    bool repeated;                       /* shape text gave it more than once */
} pc_tensor_range;

/* A size that the data decides, by the name of its symbol. */
typedef struct pc_count_range {
    const char *name;
    int64_t min, opt, max;
    pc_histogram histogram;
} pc_count_range;

typedef struct pc_request_input {
    const char *name;
    pc_numbers shape;
    pc_numbers values; /* empty unless they are recorded */
} pc_request_input;

/* The shapes of all inputs together, as they occurred. */
typedef struct pc_request {
    int64_t seen;
    PC_VEC(pc_request_input) inputs;
} pc_request;

/* Zeroed, it is empty. */
typedef struct pc_ranges {
    int64_t runs; /* recorded; 0 for ranges that were typed */
    PC_VEC(pc_tensor_range) tensors;
    PC_VEC(pc_count_range) counts;
    PC_VEC(pc_request) requests; /* the most frequent first */
    pc_table tensor_index, count_index;
    const char *unused_flags; /* those of a saved command line that give no shapes, as a list; or NULL */
} pc_ranges;

/* NULL if there is none. */
pc_tensor_range *pc_ranges_tensor(const pc_ranges *ranges, const char *name);

/* These widen `ranges`, which then shares their strings. They raise if a tensor has two ranks. */
pc_tensor_range *pc_ranges_add_tensor(pc_arena *arena, pc_ranges *ranges, const pc_tensor_range *tensor);
void pc_ranges_add_count(pc_arena *arena, pc_ranges *ranges, const pc_count_range *count);
/* It also keeps only the most frequent requests, and sets each opt from them. */
void pc_ranges_merge(pc_arena *arena, pc_ranges *ranges, const pc_ranges *other);
void pc_histogram_add(pc_arena *arena, pc_histogram *histogram, int64_t size, int64_t seen);

bool pc_span_holds(const pc_span *span, const pc_numbers *numbers);
/* Whether an engine tuned for `outer` is as good as one for `inner`: each range lies inside, and each
 * opt that was typed is the same. Either may be NULL. */
bool pc_ranges_cover(const pc_ranges *outer, const pc_ranges *inner);

/* ---- For a build ---- */

/* Sizes worth tuning for. Both arrays go by the index of the plan's symbol. */
typedef struct pc_range_point {
    double weight; /* its share of the traffic; the weights sum to 1 */
    pc_scalar *symbols;
    bool *known; /* false where the ranges say nothing; the symbol is then 0 */
} pc_range_point;

typedef PC_VEC(pc_range_point) pc_range_points;

/* At most `limit` distinct points, heaviest first: the most frequent requests or else opt, then max
 * and min. None if `ranges` is NULL or empty. It does not look at the plan's assumption. */
pc_range_points pc_ranges_points(pc_arena *arena, const pc_ranges *ranges, const pc_plan *plan, int limit);

/* The range of one of the plan's symbols; false if there is none. `ranges` may be NULL. */
bool pc_ranges_of_symbol(const pc_ranges *ranges, const pc_plan *plan, int symbol, pc_count_range *range);

/* ---- For a run ---- */

/* Watches an engine's requests: counts or refuses those outside its ranges, and collects the rest
 * for `record_ranges`. Any thread may call these, and both accept a NULL monitor.
 *
 * `inputs` has an entry for each input of the model, with the type PRECAST_UNDEFINED for one that is
 * unbound or no tensor. Only small integer tensors on the host have their data read. */
typedef struct pc_monitor pc_monitor;

/* Raises, as when the file for `record_ranges` cannot be written. The monitor lives as long as the
 * arena, and borrows the rest. NULL if there is nothing to watch. `ranges` may be NULL. */
pc_monitor *pc_monitor_create(pc_arena *arena, const pc_program *program, const pc_ranges *ranges,
                              const precast_options *options, pc_stats *stats);

/* Before a run. Adds to `runs_out_of_range`, and fails under out_of_range=refuse. */
PC_MUST_USE pc_status pc_monitor_admit(pc_monitor *monitor, const precast_tensor *inputs);
/* After a run that succeeded, with the values that it gave its plan's symbols. */
void pc_monitor_record(pc_monitor *monitor, const precast_tensor *inputs, const pc_plan *plan,
                       const pc_scalar *symbols);

#endif
