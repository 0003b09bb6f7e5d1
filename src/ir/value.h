/* Counted values: what requests and late nodes pass around. */
#ifndef PC_IR_VALUE_H
#define PC_IR_VALUE_H

#include <stdatomic.h>

#include "base/memory.h"

struct precast_value {
    atomic_int references;
    precast_kind kind;
    precast_tensor tensor; /* of a sequence, only `dtype`: PRECAST_UNDEFINED if it is not known */
    precast_value **items;
    size_t count;
    void (*release)(void *owner); /* frees what `tensor.data` points to, or a sequence's items; may be NULL */
    void *owner;
};

int64_t pc_tensor_elements(const precast_tensor *tensor);
/* Fails on an unknown type, a rank or size out of range, or a size that overflows. */
PC_MUST_USE pc_status pc_tensor_bytes(const precast_tensor *tensor, size_t *bytes);

/* A value over memory that `release(owner)` frees at the end, or at once if this fails. */
PC_MUST_USE pc_status pc_value_wrap(const precast_tensor *tensor, void (*release)(void *owner), void *owner,
                                    precast_value **value);

/* A sequence with one more item, in constant time on average. It shares the items of `sequence`, which stays valid. */
PC_MUST_USE pc_status pc_value_append(precast_value *sequence, precast_value *item, precast_value **longer);

/* Hands a reference to the arena. This and the next raise. */
precast_value *pc_hold_value(pc_arena *arena, precast_value *value);
/* A copy of a host tensor; zeros if it has no data. */
precast_value *pc_make_value(pc_arena *arena, const precast_tensor *tensor);

/* "[2,3,4]", for messages. */
typedef struct pc_shape_text {
    char text[PRECAST_MAX_RANK * 21 + 3];
} pc_shape_text;

pc_shape_text pc_format_shape(int rank, const int64_t *shape);

#endif
