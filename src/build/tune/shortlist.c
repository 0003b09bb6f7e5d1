/* Picks the tactics that are worth compiling. */
#include <math.h>
#include <stdlib.h>

#include "build/tune/tune.h"

/* One core compiles about this many kernels a second. */
static const double KERNELS_PER_CORE_SECOND = 1;
/* A tactic with less promise is not tried. */
static const double LEAST_PROMISE = 2.5e-3;
/* A rival with the best estimate saves about this share when it is timed. Estimates are off by a sixth or so, and its
 * chance falls by e for each such gap behind the best, and by a factor for each tactic ahead of it. */
static const double LIKELY_SAVING = 0.1, ESTIMATES_ERROR = 0.15, CHANCE_BY_RANK = 0.8;
/* How far behind the best estimate a listed tactic may be, and still serve a size. The rarer the size or the plan, the
 * fewer kernels it is worth: few engines ever run their wide plan. */
static const double SLACK_ON_THE_LADDER = 1.15, SLACK_BESIDE_HINTS = 1.4, SLACK_OUTSIDE_RANGES = 1.6,
                    SLACK_OF_GENERAL_PLAN = 2.5, SLACK_OF_WIDE_PLAN = 4;

static int new_kernels(const pc_builder *b, const pc_tactic *tactic) {
    int count = 0;
    for (int i = 0; i < tactic->launches.count; i++)
        count += !pc_table_get(&b->wanted, &tactic->launches.items[i].kernel->key, sizeof(pc_hash));
    return count;
}

static void list_tactic(pc_builder *b, pc_family *family, int index) {
    pc_kernels unused = {0};
    family->listed[index] = true;
    pc_list_kernels(&b->wanted, &unused, pc_family_tactics(family)->items[index]);
}

/* ---- What a build needs even without timing ---- */

/* A map that could absorb the product before it shares most of its cost with the tactics that do. So what it loses by
 * standing alone is surer than a difference between estimates usually is. */
static bool is_close(const pc_tuner *t, const pc_contest *contest, const pc_candidate *candidate, double slack) {
    if (t->hot && !t->ladder.items[0].hinted && contest->point->weight > 0 &&
        candidate->charge > 3 * candidate->estimate)
        slack = 1 + (slack - 1) / 3;
    return pc_candidate_estimate(candidate) <= slack * pc_candidate_estimate(&contest->candidates.items[0]);
}

static double slack_for(const pc_tuner *t, const pc_family *family, const pc_contest *contest) {
    if (!t->hot)
        return t->plan->wide ? SLACK_OF_WIDE_PLAN : SLACK_OF_GENERAL_PLAN;
    if (contest->point->weight == 0)
        return SLACK_OUTSIDE_RANGES;
    if (t->ladder.items[0].hinted)
        return contest->point->hinted ? 1 : SLACK_BESIDE_HINTS;
    /* A single request, which is the smallest, and a decoder's steps are too common for any slack. A size that is not
     * timed gets no second chance. */
    return contest == family->contests.items || contest->decodes || contest->idles_in_trials ? 1 : SLACK_ON_THE_LADDER;
}

static bool is_covered(const pc_tuner *t, const pc_family *family, const pc_contest *contest) {
    for (int i = 0; i < contest->candidates.count; i++) {
        const pc_candidate *candidate = &contest->candidates.items[i];
        if (family->listed[candidate->tactic] && is_close(t, contest, candidate, slack_for(t, family, contest)))
            return true;
    }
    return false;
}

/* Lists few tactics such that each size has one near its best estimate: greedily, the one that serves
 * the most sizes, or one that is compiled anyway. A plan that is not timed has all of the latter. */
void pc_shortlist_needed(pc_tuner *t, pc_family *family) {
    const pc_tactics *tactics = pc_family_tactics(family);
    for (int i = 0; i < tactics->count && !t->hot; i++)
        family->listed[i] = !new_kernels(t->builder, tactics->items[i]);
    double *served = PC_ARRAY(t->plan->arena, double, tactics->count);
    for (;;) {
        for (int i = 0; i < tactics->count; i++)
            served[i] = 0;
        for (int c = 0; c < family->contests.count; c++) {
            const pc_contest *contest = &family->contests.items[c];
            const pc_candidate *candidates = contest->candidates.items;
            if (is_covered(t, family, contest))
                continue;
            for (int i = 0;
                 i < contest->candidates.count && is_close(t, contest, &candidates[i], slack_for(t, family, contest));
                 i++)
                served[candidates[i].tactic] +=
                    pc_candidate_estimate(candidates) / pc_candidate_estimate(&candidates[i]);
        }
        int best = 0;
        for (int i = 0; i < tactics->count; i++) {
            served[i] *= new_kernels(t->builder, tactics->items[i]) ? 1 : 100;
            best = served[i] > served[best] ? i : best;
        }
        if (served[best] == 0)
            return;
        list_tactic(t->builder, family, best);
        if (t->hot && pc_can_time(t->builder))
            pc_start_compiling(t->builder->compiler, tactics->items[best], PC_IN_TURN);
    }
}

/* ---- What is worth a try ---- */

/* A decoder spends nearly all its life on a few sizes, at which dozens of tactics are bound by memory, and so have
 * the same estimate. */
static const double STAKE_OF_DECODING = 3;

/* How much a size matters to one kind of traffic. */
typedef double weighing(const pc_contest *contest);

static double in_all_traffic(const pc_contest *contest) {
    return contest->point->weight;
}

/* A decoder takes these steps hundreds of times for each prompt, but they are a few of the ladder's many sizes. */
static double in_decoding(const pc_contest *contest) {
    return contest->decodes && contest->point->weight > 0;
}

typedef struct prospect {
    pc_family *family;
    int tactic, position;
    double promise;
} prospect;

typedef PC_VEC(prospect) prospects;

static int compare_prospects(const void *left, const void *right) {
    const prospect *a = left, *b = right;
    return a->promise > b->promise ? -1 : a->promise < b->promise ? 1 : a->position - b->position;
}

static double total_weight(const pc_family *family, weighing *weight) {
    double sum = 0;
    for (int i = 0; i < family->contests.count; i++)
        sum += weight(&family->contests.items[i]);
    return sum;
}

/* A family's typical time in one run: the weighted geometric mean over its sizes. */
static double typical_time(const pc_family *family, weighing *weight) {
    double sum = 0, total = total_weight(family, weight);
    for (int i = 0; i < family->contests.count; i++) {
        const pc_contest *contest = &family->contests.items[i];
        sum += weight(contest) * log(contest->candidates.items[0].estimate);
    }
    return total > 0 ? family->members.count * exp(sum / total) : 0;
}

/* The share of a family's time that trying a tactic may save. */
static double promise_of(const pc_family *family, int tactic, weighing *weight) {
    double sum = 0;
    for (int c = 0; c < family->contests.count; c++) {
        const pc_contest *contest = &family->contests.items[c];
        const pc_candidate *candidates = contest->candidates.items;
        for (int i = 0; i < contest->candidates.count; i++) {
            if (candidates[i].tactic != tactic || contest->idles_in_trials)
                continue;
            double behind = pc_candidate_estimate(&candidates[i]) / pc_candidate_estimate(candidates) - 1;
            sum += weight(contest) * LIKELY_SAVING * exp(-behind / ESTIMATES_ERROR) * pow(CHANCE_BY_RANK, i);
        }
    }
    return sum > 0 ? sum / total_weight(family, weight) : 0;
}

/* Promise grows with the root of a family's share of the time, so that a model of many kinds of step gets
 * more trials than a model of few. */
static void add_prospects(const pc_tuner *t, prospects *list, weighing *weight, double stake) {
    double model_time = 0;
    for (int i = 0; i < t->families.count; i++)
        model_time += typical_time(t->families.items[i], weight);
    for (int i = 0; i < t->families.count; i++) {
        pc_family *family = t->families.items[i];
        double time = typical_time(family, weight);
        for (int j = 0; j < pc_family_tactics(family)->count && time > 0; j++)
            if (!family->listed[j])
                PC_PUSH(t->builder->arena, *list,
                        {family, j, list->count, stake * promise_of(family, j, weight) * sqrt(time / model_time)});
    }
}

void pc_shortlist_promising(pc_tuner *t) {
    pc_builder *b = t->builder;
    prospects list = {0};
    add_prospects(t, &list, in_all_traffic, 1);
    add_prospects(t, &list, in_decoding, STAKE_OF_DECODING);
    if (list.count)
        qsort(list.items, (size_t)list.count, sizeof(prospect), compare_prospects);
    double budget = b->options->tuning_seconds * pc_core_count() * KERNELS_PER_CORE_SECOND;
    for (int i = 0; i < list.count && list.items[i].promise >= LEAST_PROMISE; i++) {
        const prospect *next = &list.items[i];
        if ((double)b->wanted.count < budget || !new_kernels(b, pc_family_tactics(next->family)->items[next->tactic]))
            list_tactic(b, next->family, next->tactic);
    }
}
