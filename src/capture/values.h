/* Host values for capture, replay, check and reduce. These raise, and an arena holds what they give. */
#ifndef PC_CAPTURE_VALUES_H
#define PC_CAPTURE_VALUES_H

#include "ir/graph.h"
#include "ir/value.h"
#include "options/options.h"

/* What is bound to an input, or NULL; and an output of the last run. They may borrow the context's memory. */
precast_value *pc_peek_input(pc_arena *arena, precast_context *context, int index);
precast_value *pc_peek_output(pc_arena *arena, precast_context *context, int index);

/* Stand-ins of the tensor's type and shape, which depend on `seed` alone. Weights are scaled so that a
 * network keeps its activations in range. */
precast_value *pc_seed_input(pc_arena *arena, precast_tensor tensor, uint64_t seed);
precast_value *pc_seed_weight(pc_arena *arena, precast_tensor tensor, uint64_t seed);

typedef struct pc_comparison {
    const char *mismatch; /* how the structure, type or shape differs; NULL if it does not */
    bool same_bits;
    bool not_finite; /* one is NaN or infinite where the other is not the same */
    bool has_nan;    /* the value is NaN somewhere, whatever was expected */
    double error;    /* the relative norm; for other than floats the share of elements that differ */
} pc_comparison;

pc_comparison pc_compare_values(pc_arena *arena, const precast_value *value, const precast_value *expected);
/* How the comparison fails, such as "has a relative error of 0.3"; NULL if it passes. */
const char *pc_describe_departure(pc_arena *arena, const pc_comparison *comparison, double tolerance);
/* The error that rounding explains. `narrowest` is the model's narrowest floating type. */
double pc_usual_tolerance(pc_precision precision, bool on_gpu, precast_dtype narrowest);
/* The narrower of two types, for that purpose. */
precast_dtype pc_narrower_float(precast_dtype a, precast_dtype b);

#endif
