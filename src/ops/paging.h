/* A cache in pages, for the operators that use one and the pass that gives one to attention. */
#ifndef PC_OPS_PAGING_H
#define PC_OPS_PAGING_H

#include "ir/plan.h"

/* A flat axis of tokens, in which each sequence has one run. A cache is [pages, rows of a page, heads, width], or
 * with `heads_first` [pages, heads, rows of a page, width]. */
typedef struct pc_paging {
    pc_tensor *positions;   /* [tokens]: in their sequences */
    pc_tensor *first_pages; /* [tokens]: where their sequences' entries start in `pages` */
    pc_tensor *pages;       /* of any shape */
    pc_tensor *starts;      /* [runs + 1]: the first token of each run */
    pc_expr context;        /* a dim: no sequence is longer */
    pc_tensor *slots;       /* [tokens]: the rows that take them, or -1; NULL where the pages decide */
    bool is_private;        /* no run reads a row that another appends in the same step */
    bool heads_first;
} pc_paging;

/* Gives an attention step its keys and values from the caches. Its queries are the tokens, and `shared_head` is the
 * caches' head for its own. */
void pc_attend_over_pages(pc_plan *plan, pc_step *step, pc_expr shared_head, const pc_tensor *keys,
                          const pc_tensor *values, const pc_paging *paging);

#endif
