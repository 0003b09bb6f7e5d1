/* Finds the times of the shortlisted tactics: in the store of timings, or on the device. */
#include "build/tune/measure.h"

#include "base/log.h"

/* A listed tactic is timed where its estimate is within this factor of the best. */
static const double WORTH_TIMING = 1.5;
/* Weights above this share of the device's cache are taken not to stay there from one run to the next. */
static const double CACHED_SHARE = 0.48;
static const int64_t TYPICAL_CACHE_BYTES = 50 << 20;
/* In microseconds. A library cannot win below this: its kernels do not overlap their neighbours. */
static const double SHORTEST_LIBRARY_CALL = 10;
enum { MOST_TIMED = 12 };

/* A trial that the store does not have. */
typedef struct pending {
    pc_stretch stretch;
    double estimate; /* 0 among neighbours */
    double *time;
    pc_hash key;
} pending;

typedef struct pc_measurement {
    pc_tuner *tuner;
    bool cold;
    PC_VEC(pending) pending;
    pc_table known;  /* this build's own times by key, for when there is no store */
    pc_arena *arena; /* of the timer */
    pc_timer *timer;
} measurement;

static bool weights_are_cold(const pc_tuner *t) {
    const pc_plan *plan = t->plan;
    const int *readers = t->families.items[0]->members.items[0]->offer.readers;
    int64_t bytes = 0;
    for (int i = 0; i < t->families.count; i++) {
        for (int j = 0; j < t->families.items[i]->members.count; j++) {
            const pc_step *step = t->families.items[i]->members.items[j]->step;
            pc_tensors reads = step->kind == PC_STEP_MAP ? (pc_tensors){0} : pc_step_reads(plan->arena, plan, step);
            for (int k = 0; k < reads.count; k++) {
                const pc_tensor *tensor = reads.items[k];
                if (tensor->storage == PC_CONSTANT)
                    bytes += pc_shape_elements(plan->pool, &tensor->shape)->value.i *
                             (int64_t)precast_dtype_size(tensor->dtype) / readers[tensor->id];
            }
        }
    }
    int64_t cache_bytes = t->builder->setup->card.cache_bytes;
    return (double)bytes > CACHED_SHARE * (double)(cache_bytes ? cache_bytes : TYPICAL_CACHE_BYTES);
}

static pc_stretch alone(const measurement *m, const pc_member *member, const pc_contest *contest,
                        const pc_tactic *tactic) {
    const double best = pc_candidate_estimate(contest->candidates.items);
    const int repeats = best < 8 ? 16 : best < 40 ? 8 : best < 200 ? 3 : 1;
    return (pc_stretch){{{tactic}, 1, contest->point->symbols, repeats, m->cold}, {member}};
}

bool pc_is_safe_to_time(const pc_member *member, int absorbs, const pc_scalar *symbols) {
    for (int i = 0; i <= absorbs; i++, member = member->previous)
        if (!member || !pc_step_is_safe(member->offer.plan, member->step, symbols))
            return false;
    return true;
}

static double microseconds(int64_t nanoseconds) {
    return nanoseconds == PC_UNTIMED ? 0 : 1e-3 * (double)PC_MAX(nanoseconds, 1);
}

static bool is_worth_timing(const pc_family *family, const pc_contest *contest, const pc_candidate *candidate) {
    return family->listed[candidate->tactic] &&
           pc_candidate_estimate(candidate) <= WORTH_TIMING * pc_candidate_estimate(contest->candidates.items);
}

static bool may_time(const pc_tuner *t) {
    return t->hot && pc_can_time(t->builder);
}

/* Gives the trial's key. */
static pc_hash ask_for(measurement *m, pending next) {
    const pc_builder *b = m->tuner->builder;
    int64_t nanoseconds = 0;
    next.key = pc_trial_key(m->tuner->plan, &next.stretch.trial);
    if (pc_timings_get(b->setup->timings, next.key, &nanoseconds)) {
        *next.time = microseconds(nanoseconds);
    } else if (may_time(m->tuner)) {
        PC_PUSH(b->arena, m->pending, next);
        for (int i = 0; i < next.stretch.trial.count; i++)
            pc_start_compiling(b->compiler, next.stretch.trial.tactics[i], PC_IN_TURN);
    }
    return next.key;
}

static void add_library_calls(measurement *m, pc_member *member, pc_contest *contest) {
    const pc_builder *b = m->tuner->builder;
    const precast_options *options = b->options;
    double estimate = contest->candidates.items[0].estimate;
    if (options->own_tactics || (estimate < SHORTEST_LIBRARY_CALL && !options->prefer_tactics.count))
        return;
    pc_library_choices choices = pc_find_library_choices(&member->offer, b->setup->device, contest->point->symbols);
    for (int i = 0; i < choices.count; i++) {
        const pc_tactic *tactic = pc_library_tactic(&member->offer, choices.items[i]);
        if (pc_evaluate(tactic->guard, contest->point->symbols).i &&
            !pc_matches_any(&options->disable_tactics, tactic->name))
            PC_PUSH(b->arena, contest->library_calls, {choices.items[i], tactic});
    }
    for (int i = 0; i < contest->library_calls.count; i++) {
        pc_library_candidate *library_call = &contest->library_calls.items[i];
        ask_for(m, (pending){alone(m, member, contest, library_call->tactic), estimate, &library_call->time});
    }
}

/* Without a device, any stored time counts for the first plan. Otherwise only those that it would have taken itself. */
static void look_up(measurement *m, const pc_family *family, pc_contest *contest) {
    if (contest->idles_in_trials)
        return;
    pc_member *member = family->members.items[0];
    const bool timing = may_time(m->tuner), listed_only = timing || !m->tuner->hot;
    int rivals = 0, absorbs = 0;
    for (int i = 0; i < contest->candidates.count; i++) {
        rivals += is_worth_timing(family, contest, &contest->candidates.items[i]);
        absorbs = PC_MAX(absorbs, member->offer.tactics.items[contest->candidates.items[i].tactic]->absorbs);
    }
    if (timing) {
        if (contest->point->weight == 0 || !pc_is_safe_to_time(member, absorbs, contest->point->symbols))
            return;
        add_library_calls(m, member, contest);
        if (rivals + contest->library_calls.count < 2)
            return;
    }
    for (int i = 0, taken = 0; i < contest->candidates.count && taken < MOST_TIMED; i++) {
        pc_candidate *candidate = &contest->candidates.items[i];
        if (listed_only && !is_worth_timing(family, contest, candidate))
            continue;
        taken += listed_only;
        const pc_tactic *tactic = member->offer.tactics.items[candidate->tactic];
        candidate->key =
            ask_for(m, (pending){alone(m, member, contest, tactic), candidate->estimate, &candidate->time});
    }
}

static void add_tensors(pc_arena *arena, pc_tensors *all, pc_tensors more) {
    for (int i = 0; i < more.count; i++)
        PC_PUSH(arena, *all, more.items[i]);
}

static pc_trial_tensors tensors_of(pc_arena *arena, const pc_stretch *stretch) {
    pc_trial_tensors all = {0};
    for (int i = 0; i < stretch->trial.count; i++) {
        const pc_member *member = stretch->members[i];
        for (int j = 0; j <= stretch->trial.tactics[i]->absorbs; j++, member = member->previous) {
            add_tensors(arena, &all.read, pc_step_reads(arena, member->offer.plan, member->step));
            add_tensors(arena, &all.written, pc_step_writes(arena, member->step));
        }
    }
    return all;
}

static void log_time(const measurement *m, const pending *trial) {
    const pc_stretch *stretch = &trial->stretch;
    const pc_builder *b = m->tuner->builder;
    if (!pc_log_enabled(b->options->log_level, PRECAST_LOG_VERBOSE))
        return;
    const pc_step *step = stretch->members[stretch->judged]->step;
    pc_text size = {.arena = b->arena};
    for (int i = 0; i < step->domain.rank; i++)
        pc_print(&size, "%s%lld", i ? "x" : "", (long long)pc_evaluate(step->domain.dims[i], stretch->trial.symbols).i);
    pc_log(b->options->log_level, PRECAST_LOG_VERBOSE, "timed %s %s (%s): %s took %.2f us%s",
           pc_step_kind_name(step->kind), pc_text_string(&size),
           step->nodes.count ? m->tuner->plan->nodes.items[step->nodes.items[0]].name : "",
           stretch->trial.tactics[stretch->judged]->name, *trial->time,
           trial->estimate > 0 ? pc_format(b->arena, ", estimated %.2f", trial->estimate) : " with its neighbours");
}

static void record_time(measurement *m, const pending *trial, const int64_t *nanoseconds) {
    const pc_builder *b = m->tuner->builder;
    pc_table_put(&m->known, &trial->key, sizeof trial->key, pc_copy(b->arena, nanoseconds, sizeof *nanoseconds));
    pc_timings_put(b->setup->timings, trial->key, *nanoseconds);
    b->setup->stats->tactics_timed++;
}

static const int64_t *known_time(const measurement *m, const pending *trial) {
    return pc_table_get(&m->known, &trial->key, sizeof trial->key);
}

static void time_rivals(measurement *m, const pending *trials, int count) {
    const pc_builder *b = m->tuner->builder;
    pc_rival *rivals = PC_ARRAY(m->arena, pc_rival, count);
    const pending **origins = PC_ARRAY(m->arena, const pending *, count);
    int unknown = 0;
    for (const pending *next = trials; next < trials + count; next++) {
        if (known_time(m, next))
            continue;
        for (int i = 0; i < next->stretch.trial.count; i++)
            pc_finish_compiling(b, next->stretch.trial.tactics[i]);
        rivals[unknown] = (pc_rival){next->stretch.trial, tensors_of(m->arena, &next->stretch)};
        origins[unknown++] = next;
    }
    if (unknown && !m->timer)
        m->timer = pc_timer_create(m->arena, b->setup->device, m->tuner->plan);
    if (unknown)
        pc_time_rivals(m->timer, rivals, unknown);
    for (int i = 0; i < unknown; i++)
        record_time(m, origins[i], &rivals[i].nanoseconds);
    for (const pending *next = trials; next < trials + count; next++) {
        *next->time = microseconds(*known_time(m, next));
        log_time(m, next);
    }
}

static bool are_rivals(const pending *a, const pending *b) {
    return a->stretch.trial.symbols == b->stretch.trial.symbols && a->stretch.members[0] == b->stretch.members[0];
}

static void time_pending(measurement *m) {
    const pc_builder *b = m->tuner->builder;
    double flushed = pc_seconds();
    for (int first = 0, end = 0; first < m->pending.count; first = end) {
        while (end < m->pending.count && are_rivals(&m->pending.items[first], &m->pending.items[end]))
            end++;
        pc_check_progress(b, "timing", first, m->pending.count);
        time_rivals(m, &m->pending.items[first], end - first);
        if (pc_seconds() > flushed + 5) {
            pc_timings_flush(b->setup->timings);
            flushed = pc_seconds();
        }
    }
}

void pc_time_stretches(measurement *m, const pc_stretch *stretches, int count, double *times) {
    m->pending.count = 0;
    for (int i = 0; i < count; i++) {
        pending next = {stretches[i], .time = &times[i]};
        next.stretch.trial.cold = m->cold;
        times[i] = 0;
        ask_for(m, next);
    }
    time_rivals(m, m->pending.items, m->pending.count);
}

static void time_all(pc_arena *arena, void *user) {
    measurement *m = user;
    const pc_tuner *t = m->tuner;
    const double start = pc_seconds();
    m->arena = arena;
    time_pending(m);
    for (int i = 0; i < t->families.count; i++) {
        const pc_family *family = t->families.items[i];
        for (int j = 0; j < family->contests.count; j++)
            if (pc_was_timed(&family->contests.items[j]))
                pc_set_charges(family->members.items[0], &family->contests.items[j]);
    }
    const double middle = pc_seconds();
    const int count = m->pending.count;
    pc_time_among_neighbours(t, m);
    if (m->timer)
        pc_log(t->builder->options->log_level, PRECAST_LOG_VERBOSE,
               "timed %d tactics in %.1f s, and the closest among their neighbours in %.1f s", count, middle - start,
               pc_seconds() - middle);
}

void pc_start_measuring(pc_tuner *t) {
    pc_builder *b = t->builder;
    if (!t->families.count)
        return;
    measurement *m = t->measurement = PC_NEW(b->arena, measurement);
    *m = (measurement){.tuner = t, .cold = weights_are_cold(t), .known.arena = b->arena};
    for (int i = 0; i < t->families.count; i++) {
        for (int j = 0; j < t->families.items[i]->contests.count; j++) {
            pc_check_progress(b, "surveying", i, t->families.count);
            look_up(m, t->families.items[i], &t->families.items[i]->contests.items[j]);
        }
    }
}

void pc_finish_measuring(pc_tuner *t) {
    if (t->measurement)
        pc_check(pc_with_arena(time_all, t->measurement));
}
