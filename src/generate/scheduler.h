/* Decides what each step computes. Sequences run in the order of their coming: each running one gets a token, and what
 * is left of the step goes to prompts, in chunks. When the pages run out, the youngest gives up its own, and is
 * computed again later. After a step has failed, its sequences are suspects, and each runs alone up to its next token.
 *
 * Steps run in the order in which they are planned. So a page counts as written, and as free, as soon as the step that
 * does it is planned, and a step can be planned before the tokens of the one before are known. */
#ifndef PC_GENERATE_SCHEDULER_H
#define PC_GENERATE_SCHEDULER_H

#include "generate/pages.h"
#include "generate/sequence.h"

/* Some positions of one sequence. */
typedef struct pc_token_run {
    pc_sequence *sequence; /* valid until the next step is planned, or while it awaits this one */
    int first, count;
    int previous_row; /* of the step before, which chooses the last of these tokens; -1 if that is known */
} pc_token_run;

typedef struct pc_batch {
    pc_token_run *runs; /* room for the most sequences, as has `sampled` */
    int run_count, tokens;
    int *sampled; /* by row: the runs that reach their sequences' ends, and so get a token */
    int rows;
    bool is_trial; /* it has a suspect alone, which is the last running sequence */
} pc_batch;

typedef struct pc_scheduler {
    pc_pages pages;
    int most_sequences, most_tokens; /* in a step */
    pc_sequence_list waiting, running;
    int64_t reused_tokens, preemptions;
} pc_scheduler;

/* The batch is empty if nothing can run until the steps under way have ended. */
void pc_plan_batch(pc_scheduler *scheduler, pc_batch *batch);
/* Takes a waiting or running sequence out, and frees it unless a step awaits it. */
void pc_finish_sequence(pc_scheduler *scheduler, pc_sequence *sequence);
/* Forgets all that the cache holds. No step may be under way. */
void pc_restart_sequences(pc_scheduler *scheduler);

#endif
