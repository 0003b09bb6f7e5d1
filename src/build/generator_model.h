/* A decoder as a generator runs it: one step over a flat axis of tokens, with a cache in pages, that ends in the choice
 * of the next tokens. The option `context_length` asks for it. */
#ifndef PC_BUILD_GENERATOR_MODEL_H
#define PC_BUILD_GENERATOR_MODEL_H

#include "ir/graph.h"
#include "options/options.h"

enum { PC_PAGE_TOKENS = 64, PC_BEST_TOKENS = 20 };

static inline int64_t pc_pages_for(int64_t tokens) {
    return tokens / PC_PAGE_TOKENS + (tokens % PC_PAGE_TOKENS != 0);
}

/* The model's inputs, int32 unless said. The caches follow, each [pages, heads, PC_PAGE_TOKENS, width]: a block that
 * streams one head then reads long runs of memory. */
typedef enum pc_generator_input {
    PC_IN_TOKENS,      /* [tokens]: an id, or -1 - n for previous[n] */
    PC_IN_POSITIONS,   /* [tokens]; this and the next three are as in ops/paging.h */
    PC_IN_FIRST_PAGES, /* [tokens] */
    PC_IN_PAGES,
    PC_IN_STARTS,
    PC_IN_PREVIOUS, /* the choices of the step before */
    PC_IN_ROWS,     /* [rows]: the tokens whose successors are wanted */
    /* [edits, 3]: a row, or -1 for no edit; a token, each at most once in a row; and n if the row's last token is
     * previous[n], otherwise -1. The token -1 stands for that one, and its edit then replaces any other of it. */
    PC_IN_EDITED,
    PC_IN_EDITS,    /* float32 [edits, 2]: the factor by which its logit gets worse, and a term to add then */
    PC_IN_SETTINGS, /* float32 [drawn, 3]: temperature, top-k and top-p of the first rows; the others take the best */
    PC_IN_SEEDS,    /* int64 [drawn] */
    PC_IN_SCORED,   /* [scored]: only its size counts. That many rows get log probabilities */
    PC_IN_CACHES
} pc_generator_input;

/* Its outputs. The caches follow, to be bound onto their inputs. */
typedef enum pc_generator_output {
    PC_OUT_CHOICES,                /* int32 [rows]; -1 where the logits are not finite */
    PC_OUT_LOG_PROBABILITIES,      /* float32 [scored] */
    PC_OUT_BEST_TOKENS,            /* int32 [scored, at most PC_BEST_TOKENS] */
    PC_OUT_BEST_LOG_PROBABILITIES, /* float32, likewise */
    PC_OUT_LIMITS,                 /* empty: [0, the size of the vocabulary, the context's length] */
    PC_OUT_CACHES
} pc_generator_output;

#define PC_LIMITS_NAME "generator.limits"

/* Raises, with the cause, for a model that is no decoder of a form that it knows. The result shares most of `model`. */
const pc_model *pc_generator_model(pc_arena *arena, const pc_model *model, const precast_options *options);

#endif
