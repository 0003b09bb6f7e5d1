/* Turns the winners of a family's contests into each member's list of guarded tactics. */
#include "build/tune/tune.h"

#include <string.h>

#include "base/log.h"

/* A winner keeps the next size unless a rival is faster by this factor: fewer kernels, fewer graphs. */
static const double WORTH_A_CHANGE = 1.015;

/* A library must win by this factor, since it makes an engine slower to load, and by the microseconds
 * that the next kernel loses by not overlapping it. */
static const double WORTH_A_LIBRARY = 1.04, LOST_OVERLAP = 1;

/* "Up to this size, take this tactic." */
typedef struct rule {
    int tactic;
    pc_expr limit;
    bool tuned;
} rule;

typedef PC_VEC(rule) rules;

int pc_winner_of(const pc_family *family, const pc_contest *contest, int incumbent) {
    bool timed = pc_was_timed(contest);
    int winner = contest->candidates.items[0].tactic;
    double least = 0;
    for (int i = 0; i < contest->candidates.count; i++) {
        const pc_candidate *candidate = &contest->candidates.items[i];
        if (timed ? candidate->time == 0 : !family->listed[candidate->tactic])
            continue;
        double cost = timed ? pc_candidate_time(candidate) : pc_candidate_estimate(candidate);
        cost /= candidate->tactic == incumbent ? WORTH_A_CHANGE : 1;
        if (least == 0 || cost < least) {
            least = cost;
            winner = candidate->tactic;
        }
    }
    return winner;
}

/* For the sizes of a bucket at which the winner's guard fails, such as those that are not aligned. */
static int understudy_of(const pc_family *family, const pc_contest *contest) {
    for (int i = 0; i < contest->candidates.count; i++) {
        int tactic = contest->candidates.items[i].tactic;
        if (!pc_family_tactics(family)->items[tactic]->guard->is_exact)
            return tactic;
    }
    return -1;
}

/* A contest takes the sizes up to its own; the last of a row, and the last row, take all above. */
static bool limits_length(const pc_family *family, int index) {
    return family->contests.items[index].length < family->contests.items[family->contests.count - 1].length;
}

static bool limits_work(const pc_family *family, int index) {
    const pc_contest *contest = &family->contests.items[index];
    return index < family->contests.count - 1 && contest[1].length == contest->length;
}

static pc_expr limit_of(const pc_family *family, int index) {
    const pc_contest *contest = &family->contests.items[index];
    pc_pool *pool = family->size.length->pool;
    pc_expr limit = pc_bool(pool, true);
    if (limits_length(family, index))
        limit = pc_le(family->size.length, pc_int(pool, contest->length));
    if (limits_work(family, index))
        limit = pc_and(limit, pc_le(family->size.work, pc_int(pool, contest->work)));
    return limit;
}

const pc_contest *pc_contest_at(const pc_family *family, const pc_scalar *symbols) {
    if (!family->contests.count)
        return NULL;
    const int64_t length = pc_evaluate(family->size.length, symbols).i,
                  work = pc_evaluate(family->size.work, symbols).i;
    for (int i = 0; i < family->contests.count; i++)
        if ((!limits_length(family, i) || length <= family->contests.items[i].length) &&
            (!limits_work(family, i) || work <= family->contests.items[i].work))
            return &family->contests.items[i];
    return NULL;
}

static void extend_rule(rule *known, rule next, bool widens) {
    known->limit = widens ? next.limit : pc_or(known->limit, next.limit);
    known->tuned |= next.tuned;
}

static void add_rule(pc_arena *arena, rules *list, rule next, bool widens) {
    if (list->count && list->items[list->count - 1].tactic == next.tactic)
        extend_rule(&list->items[list->count - 1], next, widens);
    else
        PC_PUSH(arena, *list, next);
}

/* A winner and its understudy. The same two at the size before are extended. */
static void add_pair(pc_arena *arena, rules *list, rule winner, rule understudy, bool widens) {
    rule *pair = list->count >= 2 ? &list->items[list->count - 2] : NULL;
    if (pair && pair[0].tactic == winner.tactic && pair[1].tactic == understudy.tactic &&
        pair[0].limit == pair[1].limit) {
        extend_rule(&pair[0], winner, widens);
        extend_rule(&pair[1], understudy, widens);
        return;
    }
    add_rule(arena, list, winner, widens);
    add_rule(arena, list, understudy, widens);
}

static rules make_rules(const pc_tuner *t, const pc_family *family) {
    pc_arena *arena = t->plan->arena;
    const pc_tactics *tactics = pc_family_tactics(family);
    pc_expr always = pc_bool(t->plan->pool, true);
    rules list = {0};
    int winner = -1;
    bool any_preferred = false, one_row = pc_is_const(family->size.work);
    for (int i = 0; i < family->contests.count; i++) {
        const pc_contest *contest = &family->contests.items[i];
        winner = pc_winner_of(family, contest, winner);
        any_preferred |= pc_matches_any(&t->builder->options->prefer_tactics, tactics->items[winner]->name);
        rule next = {winner, limit_of(family, i), pc_was_timed(contest)};
        int understudy = tactics->items[winner]->guard->is_exact ? understudy_of(family, contest) : -1;
        if (understudy >= 0)
            add_pair(arena, &list, next, (rule){understudy, next.limit, false}, one_row);
        else
            add_rule(arena, &list, next, one_row);
    }
    /* No size of the ladder has suited the preferred tactics, or any at all: try them as offered. */
    rules first = {0};
    for (int i = 0; i < tactics->count - 1 && !any_preferred; i++)
        if (pc_matches_any(&t->builder->options->prefer_tactics, tactics->items[i]->name) || (!list.count && !i))
            PC_PUSH(arena, first, {i, always, false});
    for (int i = 0; i < list.count; i++)
        PC_PUSH(arena, first, list.items[i]);
    add_rule(arena, &first, (rule){tactics->count - 1, always, false}, true);
    return first;
}

/* The member's own tactic for one of its family's, or NULL. */
static const pc_tactic *counterpart(const pc_member *member, int index) {
    const pc_tactics *all = pc_family_tactics(member->family), *own = &member->offer.tactics;
    if (index == all->count - 1)
        return own->items[own->count - 1];
    int namesakes = 0;
    for (int i = 0; i < index; i++)
        namesakes += !strcmp(all->items[i]->name, all->items[index]->name);
    for (int i = 0; i < own->count; i++)
        if (!strcmp(own->items[i]->name, all->items[index]->name) && !namesakes--)
            return own->items[i];
    return NULL;
}

const pc_tactic *pc_listed_tactic(const pc_tuner *t, pc_member *member, int index) {
    const pc_tactics *all = pc_family_tactics(member->family);
    if (!counterpart(member, index) && !pc_has_whole_offer(member)) {
        pc_strings names = {0};
        for (int i = 0; i < all->count; i++)
            if (member->family->listed[i] || i == index)
                PC_PUSH(t->plan->arena, names, all->items[i]->name);
        pc_write_offer(t, member, &names);
    }
    return counterpart(member, index);
}

static void apply_rules(const pc_tuner *t, pc_member *member, const rules *list) {
    pc_arena *arena = t->plan->arena;
    pc_strings names = {0};
    for (int i = 0; i < list->count; i++)
        PC_PUSH(arena, names, pc_family_tactics(member->family)->items[list->items[i].tactic]->name);
    if (!pc_has_whole_offer(member))
        pc_write_offer(t, member, &names);
    for (int i = 0; i < list->count; i++) {
        const pc_tactic *offered = counterpart(member, list->items[i].tactic);
        if (!offered)
            continue;
        pc_tactic *tactic = pc_copy(arena, offered, sizeof *tactic);
        tactic->guard = pc_and(list->items[i].limit, tactic->guard);
        tactic->tuned = list->items[i].tuned;
        if (!pc_is_int(tactic->guard, false))
            PC_PUSH(arena, member->step->tactics, tactic);
        if (pc_is_int(tactic->guard, true))
            return;
    }
}

const pc_library_candidate *pc_winning_library_call(const pc_tuner *t, const pc_contest *contest) {
    double own = 0;
    for (int i = 0; i < contest->candidates.count; i++) {
        const pc_candidate *candidate = &contest->candidates.items[i];
        if (candidate->time > 0 && (own == 0 || pc_candidate_time(candidate) < own))
            own = pc_candidate_time(candidate);
    }
    const pc_library_candidate *best = NULL;
    for (int i = 0; i < contest->library_calls.count; i++) {
        const pc_library_candidate *library_call = &contest->library_calls.items[i];
        bool wins = library_call->time * WORTH_A_LIBRARY + LOST_OVERLAP < own ||
                    pc_matches_any(&t->builder->options->prefer_tactics, library_call->tactic->name);
        if (library_call->time > 0 && wins && (!best || library_call->time < best->time))
            best = library_call;
    }
    return best;
}

/* These come first, and the own tactics remain behind them for where the library is missing. */
static void apply_library_calls(const pc_tuner *t, pc_member *member) {
    const pc_family *family = member->family;
    for (int i = 0; i < family->contests.count; i++) {
        const pc_library_candidate *library_call = pc_winning_library_call(t, &family->contests.items[i]);
        pc_tactic *tactic = library_call ? pc_library_tactic(&member->offer, library_call->choice) : NULL;
        if (!tactic)
            continue;
        tactic->tuned = true;
        PC_PUSH(t->plan->arena, member->step->tactics, tactic);
    }
}

/* A step's general tactic is seldom a neighbour in a trial, and a plan that is not hot has no trials. */
static void start_compiling(const pc_tuner *t, const pc_step *step) {
    for (int i = 0; i < step->tactics.count; i++) {
        const bool is_spare = !t->hot || (i && i == step->tactics.count - 1);
        pc_start_compiling(t->builder->compiler, step->tactics.items[i], is_spare ? PC_IN_RESERVE : PC_IN_TURN);
    }
}

/* For the family's first `count` members. */
static void decide(const pc_tuner *t, const pc_family *family, int count) {
    const rules list = make_rules(t, family);
    for (int i = 0; i < count; i++) {
        pc_member *member = family->members.items[i];
        member->step->tactics.count = 0;
        apply_library_calls(t, member);
        apply_rules(t, member, &list);
        start_compiling(t, member->step);
    }
}

/* Deciding before the times are in lets the kernels that no timing will change compile meanwhile. */
pc_tuner *pc_start_tuning(pc_builder *b, pc_plan *plan, bool hot) {
    pc_tuner *t = PC_NEW(b->arena, pc_tuner);
    *t = (pc_tuner){.builder = b,
                    .plan = plan,
                    .hot = hot,
                    .ladder = pc_make_ladder(plan, b->setup->ranges, b->options->context_length > 0)};
    pc_survey(t);
    if (hot && pc_can_time(b))
        pc_shortlist_promising(t);
    if (hot)
        pc_start_measuring(t);
    for (int i = 0; i < t->families.count; i++)
        decide(t, t->families.items[i], 1);
    int done = 0, queued = 0;
    pc_compiler_progress(b->compiler, &done, &queued);
    pc_log(b->options->log_level, PRECAST_LOG_VERBOSE, "%d kinds of step; %d kernels to compile so far",
           t->families.count, queued);
    return t;
}

void pc_finish_tuning(pc_tuner *tuner) {
    if (!tuner->hot)
        pc_start_measuring(tuner); /* by now the first plan's times are stored */
    pc_finish_measuring(tuner);
    for (int i = 0; i < tuner->families.count; i++) {
        const pc_family *family = tuner->families.items[i];
        decide(tuner, family, family->members.count);
    }
}
