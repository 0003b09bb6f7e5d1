/* Times the closest rivals again, each between the kernels that are around it in the model.
 *
 * A short kernel starts beside the one before it, as far as both leave room on a multiprocessor, and may load its
 * weights meanwhile. So what it costs depends on its neighbours, by more than rivals differ when each is timed alone.
 */
#include <math.h>

#include "build/tune/measure.h"

/* Microseconds. A longer kernel hardly notices its neighbours, and their noise would hide its own differences. */
static const double LONGEST_FINALIST = 25;
/* A finalist is at most so far behind when alone: a share, and microseconds. */
static const double FINALISTS_SHARE = 0.25, FINALISTS_MARGIN = 0.5;
/* Long stretches say less of a whole run, in which the clock falls under load. So of a difference that a stretch shows,
 * the square of its microseconds over this is put down to chance: 0.2 of 20, and 4 of 90. */
static const double DOUBTFUL_STRETCH = 2000;
/* A second round sees what the first has changed in the later neighbours. */
enum { ROUNDS = 2 };
enum { MOST_FINALISTS = 8, KERNELS_EACH_SIDE = 2 };
/* The steps on each side that are looked at, since some are absorbed. */
enum { REACH = 12, SPAN = 2 * REACH + 1 };

/* A member of a family among its neighbours, at one size. Those past the ends of its segment are NULL. */
typedef struct scene {
    const pc_tuner *tuner;
    const pc_scalar *symbols;
    pc_member *members[SPAN];
} scene;

/* By place in a scene: the tactic that runs there, or one of these. */
typedef struct cast {
    int tactics[SPAN];
} cast;

enum { ABSORBED = -1, UNKNOWN = -2 };

/* ---- Who runs ---- */

static const pc_tactic *tactic_at(const scene *s, int place, int tactic) {
    return pc_family_tactics(s->members[place]->family)->items[tactic];
}

static int winner_at(const scene *s, int place) {
    const pc_family *family = s->members[place]->family;
    const pc_contest *contest = pc_contest_at(family, s->symbols);
    if (contest && pc_winning_library_call(s->tuner, contest))
        return UNKNOWN;
    const int winner = contest ? pc_winner_of(family, contest, -1) : 0;
    return pc_evaluate(tactic_at(s, place, winner)->guard, s->symbols).i ? winner : UNKNOWN;
}

/* From the last to the first, as a run decides. The step in the middle takes `own`, unless a later one absorbs it. */
static cast cast_with(const scene *s, int own) {
    cast c;
    for (int place = SPAN - 1, absorbed = 0; place >= 0; place--) {
        c.tactics[place] = absorbed             ? ABSORBED
                           : !s->members[place] ? UNKNOWN
                           : place == REACH     ? own
                                                : winner_at(s, place);
        absorbed = c.tactics[place] >= 0 ? tactic_at(s, place, c.tactics[place])->absorbs : PC_MAX(absorbed - 1, 0);
    }
    return c;
}

/* Whether no tactic of any of the casts reaches from `place` to before it. */
static bool starts_a_tactic(const cast *casts, int count, int place) {
    for (int i = 0; i < count; i++)
        if (casts[i].tactics[place - 1] == ABSORBED)
            return false;
    return true;
}

static bool can_run(const scene *s, const cast *c, int place) {
    const int tactic = c->tactics[place];
    if (tactic < 0)
        return false;
    const int absorbs = tactic_at(s, place, tactic)->absorbs;
    return absorbs <= place && pc_step_has_work(s->members[place]->step, s->symbols) &&
           pc_is_safe_to_time(s->members[place], absorbs, s->symbols);
}

/* Finds the places from `first` to before `end`: where the casts differ, and a few kernels on each side. False if any
 * of the former cannot be timed. The latter are then just left out. */
static bool find_stretch(const scene *s, const cast *casts, int count, int *first, int *end) {
    *first = REACH;
    for (int i = 0; i < count; i++)
        for (int place = 1; place < REACH; place++)
            *first = casts[i].tactics[place] != casts->tactics[place] ? PC_MIN(*first, place) : *first;
    while (*first > 1 && !starts_a_tactic(casts, count, *first))
        --*first;
    for (int i = 0; i < count; i++)
        for (int place = *first; place <= REACH; place++)
            if (casts[i].tactics[place] != ABSORBED && !can_run(s, &casts[i], place))
                return false;
    for (int kernels = 0; *first > 1 && kernels < KERNELS_EACH_SIDE;)
        kernels += casts->tactics[--*first] != ABSORBED;
    *end = REACH + 1;
    for (int kernels = 0; *end < SPAN && kernels < KERNELS_EACH_SIDE;)
        kernels += casts->tactics[(*end)++] != ABSORBED;
    return true;
}

/* ---- One contest ---- */

/* The cheapest first. */
static int find_finalists(const pc_contest *contest, pc_candidate **finalists) {
    int count = 0;
    for (int i = 0; i < contest->candidates.count; i++) {
        pc_candidate *next = &contest->candidates.items[i];
        if (next->time == 0)
            continue;
        for (int place = 0; place < count; place++) {
            pc_candidate *held = finalists[place];
            if (pc_candidate_time(next) < pc_candidate_time(held)) {
                finalists[place] = next;
                next = held;
            }
        }
        if (count < MOST_FINALISTS)
            finalists[count++] = next;
    }
    while (count > 1 && pc_candidate_time(finalists[count - 1]) >
                            (1 + FINALISTS_SHARE) * pc_candidate_time(finalists[0]) + FINALISTS_MARGIN)
        count--;
    return count;
}

/* False if it cannot be timed. */
static bool fill_stretch(pc_stretch *stretch, const scene *s, const cast *c, int first, int end) {
    for (int place = first; place < end; place++) {
        if (!can_run(s, c, place))
            continue;
        const pc_tactic *tactic = pc_listed_tactic(s->tuner, s->members[place], c->tactics[place]);
        if (!tactic || stretch->trial.count == PC_MOST_IN_A_TRIAL)
            return false;
        stretch->judged = place == REACH ? stretch->trial.count : stretch->judged;
        stretch->members[stretch->trial.count] = s->members[place];
        stretch->trial.tactics[stretch->trial.count++] = tactic;
    }
    return true;
}

/* The leader keeps its time, and its rivals move to where their stretches put them. */
static void judge(pc_measurement *m, const scene *s, const pc_contest *contest) {
    pc_candidate *finalists[MOST_FINALISTS];
    const int count = find_finalists(contest, finalists);
    if (count < 2 || pc_candidate_time(finalists[0]) > LONGEST_FINALIST || pc_winning_library_call(s->tuner, contest))
        return;
    cast casts[MOST_FINALISTS];
    for (int i = 0; i < count; i++)
        casts[i] = cast_with(s, finalists[i]->tactic);
    int first = 0, end = 0;
    if (casts->tactics[REACH] == ABSORBED || !find_stretch(s, casts, count, &first, &end))
        return;
    const double leader = pc_candidate_time(finalists[0]);
    pc_stretch stretches[MOST_FINALISTS];
    for (int i = 0; i < count; i++) {
        stretches[i] = (pc_stretch){.trial = {.symbols = s->symbols, .repeats = leader < 8 ? 6 : 3}};
        if (!fill_stretch(&stretches[i], s, &casts[i], first, end))
            return;
    }
    double times[MOST_FINALISTS];
    pc_time_stretches(m, stretches, count, times);
    for (int i = 0; i < count; i++)
        if (times[i] == 0)
            return;
    for (int i = 1; i < count; i++) {
        pc_candidate *rival = finalists[i];
        const double surprise = leader + times[i] - times[0] - pc_candidate_time(rival);
        rival->crowding += copysign(fmax(fabs(surprise) - times[0] * times[0] / DOUBTFUL_STRETCH, 0), surprise);
        pc_table_put(&s->tuner->builder->crowding, &rival->key, sizeof rival->key, &rival->crowding);
    }
}

/* A family's first member often has unusual neighbours, such as an embedding. */
static scene scene_of(const pc_tuner *t, const pc_family *family) {
    scene s = {.tuner = t, .members[REACH] = family->members.items[family->members.count / 2]};
    for (int i = 1; i <= REACH; i++) {
        s.members[REACH - i] = s.members[REACH - i + 1] ? s.members[REACH - i + 1]->previous : NULL;
        s.members[REACH + i] = s.members[REACH + i - 1] ? s.members[REACH + i - 1]->next : NULL;
    }
    return s;
}

/* A plan that is not timed takes what the first has found for the same kernels. */
static void recall(const pc_builder *b, const pc_contest *contest) {
    for (int i = 0; i < contest->candidates.count; i++) {
        pc_candidate *candidate = &contest->candidates.items[i];
        const double *crowding = pc_table_get(&b->crowding, &candidate->key, sizeof candidate->key);
        candidate->crowding = crowding ? *crowding : 0;
    }
}

void pc_time_among_neighbours(const pc_tuner *t, pc_measurement *m) {
    const int turns = (t->hot ? ROUNDS : 1) * t->families.count;
    for (int i = 0; i < turns; i++) {
        const pc_family *family = t->families.items[i % t->families.count];
        scene s = scene_of(t, family);
        for (int j = 0; j < family->contests.count; j++) {
            const pc_contest *contest = &family->contests.items[j];
            if (!pc_was_timed(contest))
                continue;
            pc_check_progress(t->builder, "comparing", i, turns);
            s.symbols = contest->point->symbols;
            if (t->hot)
                judge(m, &s, contest);
            else
                recall(t->builder, contest);
        }
    }
}
