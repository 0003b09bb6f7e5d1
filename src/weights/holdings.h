/* The weights that an open engine holds now. docs/weights.md has what users see of it. */
#ifndef PC_WEIGHTS_HOLDINGS_H
#define PC_WEIGHTS_HOLDINGS_H

#include "format/pieces.h"
#include "run/load/runner.h"
#include "weights/given.h"

/* One weight of the preparation. */
typedef struct pc_holding {
    void *device;     /* where runs read it; this never changes */
    const void *host; /* where they read it there */
    void *owned;      /* `host`, once a swap has given it memory of its own */
    bool swapped;     /* it differs from the engine's file */

    /* A source. */
    void *kept;  /* a copy, if the model lacks this value and runs do not read it as it is */
    bool hashed; /* not so after a swap from the device */
    pc_hash hash;
} pc_holding;

typedef struct pc_holdings {
    pc_arena arena;
    pc_runner *runner;
    const pc_preparation *preparation; /* NULL if no weight has a name */
    pc_bytes file;                     /* that the engine was loaded from */
    const char *manifest;
    const char *model_path; /* of the model that it was opened from, or NULL */
    pc_bytes model_bytes;   /* in place of that file, if the caller lends them */
    bool has_model;         /* it was opened from a model, in a file or not */
    pc_privacy privacy;     /* of all the files that its weights came from */

    pc_holding *weights; /* by index */
    PC_VEC(struct pc_kept_block) kept;
    pc_stream *stream;

    pc_latch swapping; /* held by a swap throughout */
    pc_latch changing; /* held while `weights` change, and by whoever else reads them */
} pc_holdings;

/* All that it is given must outlive it. `model_path` is copied. */
PC_MUST_USE pc_status pc_holdings_create(const pc_holdings *setup, pc_holdings **holdings);
/* Before the runner. Accepts NULL. */
void pc_holdings_free(pc_holdings *holdings);

/* swap.c. As precast_engine_update_weights. */
PC_MUST_USE pc_status pc_swap_weights(pc_holdings *holdings, const precast_weights *weights);

/* ---- Everything below raises ---- */

/* holdings.c */

/* Holds a latch for as long as the arena lasts. */
void pc_hold_latch(pc_arena *arena, pc_latch *latch);
const json_t *pc_manifest_of(pc_arena *arena, const pc_holdings *holdings);
/* The present bytes of a weight; NULL for one that is neither read by runs nor kept. */
const void *pc_held_bytes(pc_arena *arena, const pc_holdings *holdings, const pc_weight *weight);
/* Room for kept sources, which lasts as long as the holdings. Copies from a device are fastest to `pinned` memory. */
void *pc_room_to_keep(pc_holdings *holdings, size_t size, bool pinned);

/* origin.c: the model that the engine was opened from. */

typedef struct pc_origin_model {
    pc_model *model;               /* NULL if it is not to be had */
    pc_initializer **initializers; /* by source */
    const char *problem;           /* why it may lack a source */
} pc_origin_model;

pc_origin_model pc_find_origin(pc_arena *arena, const pc_holdings *holdings);
/* The model's value of a source, if that is the engine's too; otherwise NULL. */
const void *pc_origin_bytes(const pc_holdings *holdings, const pc_origin_model *origin, const pc_weight *source);

typedef struct pc_present_model {
    pc_model *model;
    const char *path;    /* of the file that holds its graph, or NULL */
    pc_strings replaced; /* the weights whose values are not that file's */
} pc_present_model;

/* That model with the engine's present weights, and the given ones over them. The caller holds `changing` for as long
 * as it uses the result. Raises PRECAST_UNSUPPORTED, with the reason, if there is no such model. */
pc_present_model pc_model_with_weights(pc_arena *arena, pc_holdings *holdings, const precast_weights *weights);
/* Gives a model of the engine's graph the weights that swaps have changed. The caller holds `swapping` meanwhile. */
void pc_apply_swaps(pc_arena *arena, const pc_holdings *holdings, pc_model *model);
/* For an engine that was just built from it: keeps what its file lacks. */
void pc_keep_replaced(pc_arena *scratch, pc_holdings *holdings, const pc_present_model *from);

/* rewrite.c: engine files with other weights. */

/* The engine's file, with its present weights and their names. The caller holds `changing` meanwhile. */
pc_pieces pc_present_file(pc_arena *arena, pc_holdings *holdings);
/* A file without the bytes that follow from named weights. `model` is where a load is to look for those. */
pc_pieces pc_strip_weights(pc_arena *arena, pc_bytes file, const char *model, pc_threads *threads);
bool pc_is_stripped(const json_t *manifest);
/* A stripped file made whole, from the weights in the file at `path`. */
pc_pieces pc_restore_weights(pc_arena *arena, pc_bytes file, const char *path, pc_threads *threads);

#endif
