/* The choice of tactics, in four stages:
 *
 *   survey     steps that are offered the same tactics form a family, compared at a few sizes
 *   shortlist  estimates pick the tactics that are worth a compile, within the budget
 *   measure    those are timed, unless their timings are stored; the closest again among their neighbours
 *   decide     the winners become each step's list of guarded tactics
 *
 * No stage reads the clock to decide anything, so the same timings give the same engine. */
#ifndef PC_BUILD_TUNE_TUNE_H
#define PC_BUILD_TUNE_TUNE_H

#include "backend/libraries.h"
#include "build/builder.h"
#include "build/tune/ladder.h"

/* One step and what it was offered. Only the first of a family is sure to have the whole offer. */
typedef struct pc_member {
    pc_step *step;
    pc_offer offer;
    struct pc_family *family;
    struct pc_member *previous, *next; /* the steps beside it in its block, if those are members too */
} pc_member;

/* A tactic at one size. */
typedef struct pc_candidate {
    int tactic; /* its position in the offer */
    /* Microseconds. A tactic is charged for the steps that a rival absorbs and it does not. */
    double estimate, charge;
    double time;     /* 0 if it was not timed */
    double crowding; /* what it gains or loses on its rivals among its neighbours */
    pc_hash key;     /* of its trial, if that was looked up */
} pc_candidate;

/* A library's call at one size. */
typedef struct pc_library_candidate {
    const pc_library_choice *choice;
    const pc_tactic *tactic; /* for the family's first member */
    double time;
} pc_library_candidate;

/* A family at one size. */
typedef struct pc_contest {
    const pc_sample_point *point;
    int64_t length, work;            /* as in pc_step_size */
    bool decodes;                    /* a point that `decodes` has this size, if not `point` itself */
    bool idles_in_trials;            /* as in pc_offer; estimates then decide */
    PC_VEC(pc_candidate) candidates; /* those whose guards hold, the best estimate first */
    PC_VEC(pc_library_candidate) library_calls;
} pc_contest;

typedef struct pc_family {
    PC_VEC(pc_member *) members;
    pc_step_size size;
    PC_VEC(pc_contest) contests; /* by length, then work */
    bool *listed;                /* by position in the offer: on the shortlist */
} pc_family;

typedef struct pc_tuner {
    pc_builder *builder;
    pc_plan *plan;
    bool hot;
    pc_ladder ladder;
    PC_VEC(pc_family *) families;
    struct pc_measurement *measurement;
} pc_tuner;

static inline const pc_tactics *pc_family_tactics(const pc_family *family) {
    return &family->members.items[0]->offer.tactics;
}

static inline bool pc_has_whole_offer(const pc_member *member) {
    return pc_hash_equal(member->offer.left_out, (pc_hash){0});
}

static inline double pc_candidate_estimate(const pc_candidate *candidate) {
    return candidate->estimate + candidate->charge;
}

static inline double pc_candidate_time(const pc_candidate *candidate) {
    return candidate->time + candidate->charge + candidate->crowding;
}

static inline bool pc_was_timed(const pc_contest *contest) {
    for (int i = 0; i < contest->candidates.count; i++)
        if (contest->candidates.items[i].time > 0)
            return true;
    return false;
}

static inline bool pc_can_time(const pc_builder *b) {
    return b->setup->device && b->options->tuning_seconds > 0;
}

void pc_survey(pc_tuner *t);
/* Writes the member's offer anew. `wanted` is as in pc_offer. */
void pc_write_offer(const pc_tuner *t, pc_member *member, const pc_strings *wanted);
/* From the times of the steps before the member where they are known by now, and otherwise from their estimates. */
void pc_set_charges(const pc_member *member, pc_contest *contest);
/* Lists what a family needs even without timing. The survey calls it at the first member, so that those kernels
 * compile while the rest of the plan is written. */
void pc_shortlist_needed(pc_tuner *t, pc_family *family);
/* Lists what else is worth a try. */
void pc_shortlist_promising(pc_tuner *t);
/* Looks the times up, and sets the compiler to work on the tactics that have none. */
void pc_start_measuring(pc_tuner *t);
/* Also sets the charges. */
void pc_finish_measuring(pc_tuner *t);

/* The contest whose winner takes this size; NULL if the family has none. */
const pc_contest *pc_contest_at(const pc_family *family, const pc_scalar *symbols);
/* `incumbent` has won the size before, or is -1. */
int pc_winner_of(const pc_family *family, const pc_contest *contest, int incumbent);
/* The library's call that beats the own kernels at this size, or is preferred; otherwise NULL. */
const pc_library_candidate *pc_winning_library_call(const pc_tuner *t, const pc_contest *contest);
/* The member's own tactic for one of its family's, which it writes if need be; or NULL. */
const pc_tactic *pc_listed_tactic(const pc_tuner *t, pc_member *member, int index);

#endif
