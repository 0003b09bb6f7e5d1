/* What the attention operators share. */
#ifndef PC_OPS_ATTENTION_H
#define PC_OPS_ATTENTION_H

#include "ops/common.h"

/* Each is [batch, heads, positions, width]. */
typedef struct pc_heads {
    pc_tensor *q, *k, *v;
} pc_heads;

pc_expr pc_head_count(pc_lower *l, const char *attribute);
/* `count` heads of `width` from column `first` on, of [batch, positions, columns]. */
pc_tensor *pc_take_heads(pc_lower *l, pc_tensor *x, pc_expr first, pc_expr count, pc_expr width);
/* All of its columns as `count` heads. */
pc_tensor *pc_split_heads(pc_lower *l, pc_tensor *x, pc_expr count);
pc_tensor *pc_merge_heads(pc_lower *l, pc_tensor *x);

/* Scores over [batch, heads, queries, keys], while their expression is being built. */
typedef struct pc_scores {
    precast_dtype dtype;
    pc_shape shape;
    pc_index index;
    pc_expr value;
} pc_scores;

/* These apply the attributes "scale" and "softcap", and an optional input. */
void pc_scale_scores(pc_lower *l, pc_scores *s, pc_expr width);
void pc_cap_scores(pc_lower *l, pc_scores *s);
void pc_bias_scores(pc_lower *l, pc_scores *s, int input);

typedef struct pc_rotation {
    pc_tensor *cosines, *sines; /* [positions, pairs], or [batch, queries, pairs] without `positions` */
    pc_tensor *positions;       /* broadcasts to [batch, queries] */
    pc_expr width;              /* of the part of a head that turns; NULL for all of it */
    bool interleaved;
} pc_rotation;

pc_tensor *pc_emit_rotation(pc_lower *l, pc_tensor *x, const pc_rotation *r);

#endif
