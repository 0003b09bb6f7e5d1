/* Collects each step's offer, groups equal steps, and estimates each tactic along the ladder. */
#include <math.h>
#include <stdlib.h>

#include "build/tune/tune.h"

/* Past this many microseconds a step fills any GPU, and larger sizes would choose the same. */
static const double LONGEST_CONTEST = 300;

static void count_readers(const pc_plan *plan, const pc_block *block, int *readers) {
    for (int i = 0; i < block->steps.count; i++) {
        const pc_step *step = block->steps.items[i];
        pc_tensors reads = pc_step_reads(plan->arena, plan, step);
        for (int j = 0; j < reads.count; j++)
            readers[reads.items[j]->id]++;
        pc_block *blocks[2];
        for (int j = 0, count = pc_step_blocks(step, blocks); j < count; j++)
            count_readers(plan, blocks[j], readers);
    }
    for (int i = 0; i < block->results.count; i++)
        readers[block->results.items[i]->id]++;
}

static bool fits_a_launch(const pc_tactic *tactic) {
    for (int i = 0; i < tactic->launches.count; i++) {
        const pc_launch *launch = &tactic->launches.items[i];
        int bytes = 0;
        for (int j = 0; j < launch->args.count; j++)
            bytes = launch->args.items[j].kind == PC_ARG_TENSOR_MAP ? (bytes + 63) / 64 * 64 + PC_TENSOR_MAP_BYTES
                                                                    : bytes + 8;
        if (bytes > PC_MOST_PARAMETER_BYTES)
            return false;
    }
    return true;
}

static void drop_unusable(const precast_options *options, pc_offer *offer) {
    pc_tactics *tactics = &offer->tactics;
    const pc_ints *nodes = &offer->step->nodes;
    if (!fits_a_launch(tactics->items[tactics->count - 1]))
        pc_fail(PRECAST_LIMIT, "the kernel for node '%s' needs more sizes and tensors than the limit of %d",
                nodes->count ? offer->plan->nodes.items[nodes->items[nodes->count - 1]].name : "",
                PC_MOST_PARAMETER_BYTES / 8);
    int kept = 0;
    for (int i = 0; i < tactics->count; i++) {
        pc_tactic *tactic = tactics->items[i];
        bool disabled = pc_is_int(tactic->guard, false) || pc_matches_any(&options->disable_tactics, tactic->name);
        if (i == tactics->count - 1 || (!disabled && fits_a_launch(tactic)))
            tactics->items[kept++] = tactic;
    }
    tactics->count = kept;
}

void pc_write_offer(const pc_tuner *t, pc_member *member, const pc_strings *wanted) {
    pc_offer *offer = &member->offer;
    offer->wanted = wanted;
    offer->left_out = (pc_hash){0};
    offer->tactics = (pc_tactics){0};
    pc_offer_tactics(offer);
    offer->wanted = NULL;
    drop_unusable(t->builder->options, offer);
}

static bool may_round_to_tf32(const precast_options *options, const pc_plan *plan, const pc_step *step) {
    for (int i = 0; i < step->nodes.count; i++) {
        const pc_node_info *node = &plan->nodes.items[step->nodes.items[i]];
        if (pc_matches_any(&options->no_tf32, node->op_type) || pc_matches_any(&options->no_tf32, node->name))
            return false;
    }
    if (step->kind == PC_STEP_MATMUL && step->matmul.exact)
        return false;
    /* Who writes a Mul and a sum in float32 expects no rounding of the factors. */
    return plan->tf32 && !(options->precision == PC_TF32 && step->kind == PC_STEP_MATMUL && step->matmul.spelled_out);
}

/* ---- Contests ---- */

static double estimate_at(const pc_tactic *tactic, const pc_scalar *symbols) {
    double estimate = tactic->estimate ? pc_evaluate(tactic->estimate, symbols).f : 1e3;
    return estimate > 0.01 ? estimate : 0.01;
}

/* What it costs to run the steps before a member is worked out over so many of them. A tactic absorbs up to three, and
 * what it leaves may be absorbed by, or absorb, others. */
enum { LOOKBACK = 5 };

static const pc_contest *timed_contest(const pc_family *family, const pc_scalar *symbols) {
    const int64_t length = pc_evaluate(family->size.length, symbols).i,
                  work = pc_evaluate(family->size.work, symbols).i;
    for (int i = 0; i < family->contests.count; i++) {
        const pc_contest *contest = &family->contests.items[i];
        if (contest->length == length && contest->work == work)
            return pc_was_timed(contest) ? contest : NULL;
    }
    return NULL;
}

/* The least cost of a member and the `reach` steps before it, where before[i] is that of all but the nearest i. */
static double least_cost(const pc_member *member, const pc_scalar *symbols, const double *before, int reach) {
    const pc_tactics *tactics = pc_family_tactics(member->family);
    const pc_contest *contest = timed_contest(member->family, symbols);
    double least = INFINITY;
    for (int i = 0; i < (contest ? contest->candidates.count : 0); i++) {
        const pc_candidate *candidate = &contest->candidates.items[i];
        if (candidate->time > 0 && tactics->items[candidate->tactic]->absorbs <= reach)
            least = fmin(least, candidate->time + before[tactics->items[candidate->tactic]->absorbs]);
    }
    for (int i = 0; i < (contest ? contest->library_calls.count : 0); i++)
        if (contest->library_calls.items[i].time > 0)
            least = fmin(least, contest->library_calls.items[i].time + before[0]);
    if (least < INFINITY)
        return least;
    for (int i = 0; i < tactics->count; i++)
        if (tactics->items[i]->absorbs <= reach && pc_evaluate(tactics->items[i]->guard, symbols).i)
            least = fmin(least, estimate_at(tactics->items[i], symbols) + before[tactics->items[i]->absorbs]);
    return least;
}

/* Sets costs[i] to the least cost of the `count` steps before a member, but for the nearest i. */
static void cost_before(const pc_member *member, int count, const pc_scalar *symbols, double *costs) {
    if (!count || !member->previous)
        return;
    cost_before(member->previous, count - 1, symbols, costs + 1);
    costs[0] = least_cost(member->previous, symbols, costs + 1, count - 1);
}

void pc_set_charges(const pc_member *member, pc_contest *contest) {
    pc_tactic *const *tactics = member->offer.tactics.items;
    int most_absorbed = 0;
    for (int i = 0; i < contest->candidates.count; i++)
        most_absorbed = PC_MAX(most_absorbed, tactics[contest->candidates.items[i].tactic]->absorbs);
    if (!most_absorbed)
        return;
    double costs[LOOKBACK + 1] = {0};
    cost_before(member, PC_MIN(most_absorbed + 2, LOOKBACK), contest->point->symbols, costs);
    for (int i = 0; i < contest->candidates.count; i++) {
        pc_candidate *candidate = &contest->candidates.items[i];
        const int absorbs = PC_MIN(tactics[candidate->tactic]->absorbs, LOOKBACK);
        candidate->charge = fmax(costs[absorbs] - costs[PC_MIN(most_absorbed, LOOKBACK)], 0);
    }
}

static int compare_candidates(const void *left, const void *right) {
    const pc_candidate *a = left, *b = right;
    double difference = pc_candidate_estimate(a) - pc_candidate_estimate(b);
    return difference < 0 ? -1 : difference > 0 ? 1 : a->tactic - b->tactic;
}

/* Where a preferred tactic's guard holds, the others stay out. */
static void enter_tactics(const pc_tuner *t, const pc_member *member, pc_contest *contest) {
    const pc_scalar *symbols = contest->point->symbols;
    pc_tactic *const *tactics = member->offer.tactics.items;
    bool any_preferred = false;
    for (int i = 0; i < member->offer.tactics.count; i++) {
        bool preferred = pc_matches_any(&t->builder->options->prefer_tactics, tactics[i]->name);
        if ((any_preferred && !preferred) || !pc_evaluate(tactics[i]->guard, symbols).i)
            continue;
        if (preferred && !any_preferred)
            contest->candidates.count = 0;
        any_preferred |= preferred;
        PC_PUSH(t->plan->arena, contest->candidates, {.tactic = i, .estimate = estimate_at(tactics[i], symbols)});
    }
    pc_set_charges(member, contest);
    if (contest->candidates.count)
        qsort(contest->candidates.items, (size_t)contest->candidates.count, sizeof(pc_candidate), compare_candidates);
}

static int compare_contests(const void *left, const void *right) {
    const pc_contest *a = left, *b = right;
    if (a->length != b->length)
        return a->length < b->length ? -1 : 1;
    return (a->work > b->work) - (a->work < b->work);
}

/* A family whose sizes vary in two ways would have too many contests on the whole ladder. */
static bool is_wanted(const pc_family *family, const pc_contest *contest) {
    return contest->point->hinted || contest->point->coarse || pc_is_const(family->size.length) ||
           pc_is_const(family->size.work);
}

static void hold_contests(pc_tuner *t, pc_family *family) {
    const pc_member *first = family->members.items[0];
    for (int i = 0; i < t->ladder.count && first->offer.tactics.count > 1; i++) {
        const pc_sample_point *point = &t->ladder.items[i];
        pc_contest contest = {.point = point,
                              .length = pc_evaluate(family->size.length, point->symbols).i,
                              .work = pc_evaluate(family->size.work, point->symbols).i};
        int at = 0;
        while (at < family->contests.count && compare_contests(&family->contests.items[at], &contest))
            at++;
        bool is_new = at == family->contests.count;
        contest.decodes = is_new ? point->decodes : (family->contests.items[at].decodes |= point->decodes);
        if ((!is_new && family->contests.items[at].point->weight >= point->weight) || !is_wanted(family, &contest) ||
            !pc_step_has_work(first->step, point->symbols))
            continue;
        contest.idles_in_trials =
            first->offer.idles_in_trials && pc_evaluate(first->offer.idles_in_trials, point->symbols).i;
        enter_tactics(t, first, &contest);
        if (!contest.candidates.count ||
            (!point->hinted && family->contests.count && contest.candidates.items[0].estimate > LONGEST_CONTEST))
            continue;
        if (is_new)
            PC_PUSH(t->plan->arena, family->contests, contest);
        else
            family->contests.items[at] = contest;
    }
    if (family->contests.count)
        qsort(family->contests.items, (size_t)family->contests.count, sizeof(pc_contest), compare_contests);
}

/* ---- Families ---- */

/* Expressions are interned, so equal ones have equal ids. */
static pc_hash family_key(const pc_member *member, pc_step_size size) {
    pc_hash key = member->offer.left_out;
    pc_hash_add_int(&key, (int64_t)size.length->id << 32 | size.work->id);
    for (int i = 0; i < member->offer.tactics.count; i++) {
        const pc_tactic *tactic = member->offer.tactics.items[i];
        pc_hash_add_text(&key, tactic->name);
        pc_hash_add_int(&key, (int64_t)tactic->guard->id << 32 | (tactic->estimate ? tactic->estimate->id : 0));
        for (int j = 0; j < tactic->launches.count; j++)
            pc_hash_add(&key, &tactic->launches.items[j].kernel->key, sizeof(pc_hash));
    }
    return key;
}

static pc_family *family_of(pc_tuner *t, pc_table *families, const pc_member *member, pc_step_size size) {
    pc_arena *arena = t->plan->arena;
    const pc_hash key = family_key(member, size);
    pc_family *family = pc_table_get(families, &key, sizeof key);
    if (!family) {
        family = PC_NEW(arena, pc_family);
        family->size = size;
        family->listed = PC_ARRAY(arena, bool, member->offer.tactics.count);
        pc_table_put(families, &key, sizeof key, family);
        PC_PUSH(arena, t->families, family);
    }
    return family;
}

/* A product has a hundred tactics or more, and most steps repeat an earlier layer's. So a step is first offered the
 * least. If that, and the step before it, are like an earlier one's, it joins that one's family, and later writes only
 * the winners. */
static void join_family(pc_tuner *t, pc_table *families, pc_member *member) {
    const pc_step_size size = pc_size_of_step(t->plan, member->step);
    pc_write_offer(t, member, &(pc_strings){0});
    pc_hash likeness = family_key(member, size);
    pc_hash_add_int(&likeness, member->previous ? (intptr_t)member->previous->family : 0);
    pc_family *family = pc_table_get(families, &likeness, sizeof likeness);
    if (!family) {
        if (!pc_has_whole_offer(member))
            pc_write_offer(t, member, NULL);
        family = family_of(t, families, member, size);
        pc_table_put(families, &likeness, sizeof likeness, family);
    }
    member->family = family;
    PC_PUSH(t->plan->arena, family->members, member);
    if (family->members.count == 1) {
        hold_contests(t, family);
        pc_shortlist_needed(t, family);
    }
}

static void survey_block(pc_tuner *t, pc_table *families, const pc_block *block, const int *readers) {
    pc_builder *b = t->builder;
    pc_member *previous = NULL;
    for (int i = 0; i < block->steps.count; i++) {
        pc_step *step = block->steps.items[i];
        pc_block *blocks[2];
        for (int j = 0, count = pc_step_blocks(step, blocks); j < count; j++)
            survey_block(t, families, blocks[j], readers);
        if (!pc_is_kernel(step) || step->place != PC_ON_DEVICE) {
            previous = NULL;
            continue;
        }
        if (block == &t->plan->main)
            pc_check_progress(b, "writing kernels", i, block->steps.count);
        pc_member *member = PC_NEW(b->arena, pc_member);
        *member = (pc_member){.step = step, .previous = previous};
        member->offer = (pc_offer){.plan = t->plan,
                                   .target = &b->target,
                                   .block = block,
                                   .position = i,
                                   .step = step,
                                   .readers = readers,
                                   .kernels = &b->kernels,
                                   .tf32 = may_round_to_tf32(b->options, t->plan, step),
                                   .tf32_before = previous && previous->offer.tf32};
        join_family(t, families, member);
        if (previous)
            previous->next = member;
        previous = member;
    }
}

void pc_survey(pc_tuner *t) {
    int *readers = PC_ARRAY(t->plan->arena, int, t->plan->tensors.count);
    count_readers(t->plan, &t->plan->main, readers);
    pc_table families = {.arena = t->plan->arena};
    survey_block(t, &families, &t->plan->main, readers);
}
