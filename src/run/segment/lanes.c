#include "run/segment/lanes.h"

#include <math.h>

#include "base/memory.h"

/* In microseconds. */
#define KERNEL_LATENCY 3.0 /* what a small kernel takes beyond its work, during which others can run */
#define CROSSING_COST 2.5  /* of waiting for another lane, which rules out dependent launch */
#define GRAPH_COST 10.0    /* of launching a graph that is not a chain */
#define WORTHWHILE 0.9     /* of the time in order */

typedef struct dealer {
    pc_job *jobs;
    int lanes;
    int tails[PC_LANES]; /* the last job of each, or -1 */
} dealer;

static int present(const pc_job *jobs, int position) {
    while (jobs[position].absent)
        position++;
    return position;
}

/* The last job of each lane that the jobs from `first` to `last` need. */
static void latest_needs(const pc_job *jobs, int first, int last, int needs[PC_LANES]) {
    for (int lane = 0; lane < PC_LANES; lane++)
        needs[lane] = -1;
    for (int position = first; position <= last; position++)
        for (int i = 0; i < jobs[position].need_count; i++) {
            int need = present(jobs, jobs[position].needs[i]);
            if (need < first)
                needs[jobs[need].lane] = PC_MAX(needs[jobs[need].lane], need);
        }
}

static bool has_seen(const dealer *d, int lane, int other, int position) {
    return position < 0 || (d->tails[lane] >= 0 && d->jobs[d->tails[lane]].seen[other] >= position);
}

static double start_on(const dealer *d, int lane, const int needs[PC_LANES]) {
    double start = d->tails[lane] < 0 ? 0 : d->jobs[d->tails[lane]].finish;
    bool crosses = false;
    for (int other = 0; other < PC_LANES; other++)
        if (!has_seen(d, lane, other, needs[other])) {
            start = fmax(start, d->jobs[needs[other]].finish);
            crosses = true;
        }
    return start + (crosses ? CROSSING_COST : 0);
}

/* A job leaves the lane of its latest need only to gain more than coming back will cost. */
static int best_lane(const dealer *d, const int needs[PC_LANES]) {
    int home = 0;
    for (int lane = 1; lane < PC_LANES; lane++)
        home = needs[lane] > needs[home] ? lane : home;
    int best = home;
    double earliest = start_on(d, home, needs) - CROSSING_COST;
    for (int lane = 0; lane < d->lanes; lane++) {
        double start = start_on(d, lane, needs);
        if (start < earliest) {
            earliest = start;
            best = lane;
        }
    }
    return best;
}

static void append(dealer *d, int position, int lane, const int needs[PC_LANES]) {
    pc_job *job = &d->jobs[position];
    job->lane = lane;
    job->finish = start_on(d, lane, needs) + KERNEL_LATENCY + job->work;
    for (int other = 0; other < PC_LANES; other++)
        job->seen[other] = d->tails[lane] < 0 ? -1 : d->jobs[d->tails[lane]].seen[other];
    for (int other = 0; other < PC_LANES; other++) {
        job->waits[other] = needs[other] > job->seen[other] ? needs[other] : -1;
        if (job->waits[other] < 0)
            continue;
        pc_job *needed = &d->jobs[needs[other]];
        needed->awaited = true;
        for (int i = 0; i < PC_LANES; i++)
            job->seen[i] = PC_MAX(job->seen[i], needed->seen[i]);
    }
    job->seen[lane] = position;
    d->tails[lane] = position;
}

static void find_joins(pc_job *jobs, int count) {
    for (int lane = 1; lane < PC_LANES; lane++)
        for (int position = 0, join = 0; position < count; position++) {
            if (jobs[position].absent || jobs[position].lane != lane)
                continue;
            while (join < count && (jobs[join].absent || jobs[join].lane || jobs[join].seen[lane] < position))
                join++;
            jobs[position].joined = join;
        }
}

bool pc_deal_jobs(pc_job *jobs, int count, int lanes) {
    dealer d = {jobs, PC_MIN(lanes, PC_LANES)};
    for (int lane = 0; lane < PC_LANES; lane++)
        d.tails[lane] = -1;
    double in_order = 0, work = 0, side_by_side = 0;
    for (int first = 0, last = 0; first < count; first = last + 1) {
        last = present(jobs, first);
        int needs[PC_LANES];
        latest_needs(jobs, first, last, needs);
        append(&d, last, best_lane(&d, needs), needs);
        work += jobs[last].work;
        in_order += KERNEL_LATENCY + jobs[last].work;
        side_by_side = fmax(side_by_side, jobs[last].finish);
    }
    find_joins(jobs, count);
    return fmax(side_by_side, work) + GRAPH_COST < WORTHWHILE * in_order;
}

/* ---- Memory ---- */

/* A job of lane 0 has an odd moment of its own. Any other runs at some time between the last one that
 * it follows and the first one that follows it. */
void pc_add_use(pc_lifetime *lifetime, const pc_job *jobs, int position) {
    position = present(jobs, position);
    const pc_job *job = &jobs[position];
    if (!lifetime->lanes) {
        lifetime->first = position;
        lifetime->earliest = job->lane ? 2 * job->seen[0] + 2 : 2 * position + 1;
    }
    int latest = job->lane ? 2 * job->joined : 2 * position + 1;
    lifetime->lanes |= 1U << job->lane;
    lifetime->last = position;
    lifetime->latest = PC_MAX(lifetime->latest, latest);
}

/* What only one lane beside the first uses has a part of the arena to itself, and is reused in that
 * lane's order. */
static int part_of(const pc_lifetime *lifetime) {
    for (int lane = 1; lane < PC_LANES; lane++)
        if (lifetime->lanes == 1U << lane)
            return lane;
    return 0;
}

static pc_status lay_out_part(pc_extent *extents, const pc_lifetime *lifetimes, int count, int part, pc_extent *chosen,
                              size_t *total) {
    int chosen_count = 0;
    for (int i = 0; i < count; i++) {
        const pc_lifetime *lifetime = &lifetimes[i];
        if (part_of(lifetime) == part)
            chosen[chosen_count++] = part ? (pc_extent){lifetime->first, lifetime->last, extents[i].size}
                                          : (pc_extent){lifetime->earliest, lifetime->latest, extents[i].size};
    }
    size_t size = 0;
    PC_TRY(pc_lay_out(chosen, chosen_count, &size));
    for (int i = 0, next = 0; i < count; i++)
        if (part_of(&lifetimes[i]) == part)
            extents[i].offset = *total + chosen[next++].offset;
    *total += size;
    return NULL;
}

pc_status pc_lay_out_lanes(pc_extent *extents, const pc_lifetime *lifetimes, int count, size_t *total) {
    pc_extent *chosen = pc_calloc((size_t)count, sizeof *chosen);
    pc_status status = chosen ? NULL : pc_out_of_memory();
    *total = 0;
    for (int part = 0; part < PC_LANES && !status; part++)
        status = lay_out_part(extents, lifetimes, count, part, chosen, total);
    pc_free(chosen);
    return status;
}
