/* Chooses which groups stay wide. The errors of groups are nearly independent, so their squares nearly add up: that
 * ranks them, and every choice is then measured. */
#include <math.h>
#include <stdlib.h>

#include "quantize/quantize.h"

#define OVER_BUDGET "the error would pass the budget"

typedef struct choice {
    pc_group *group;
    double alone; /* the error with only this group narrowed */
    double merit; /* of leaving it wide */
    int position;
} choice;

typedef struct trial {
    pc_quantizer *q;
    double error;
} trial;

pc_model *pc_narrow_model(pc_arena *arena, pc_quantizer *q) {
    return q->to == PRECAST_FLOAT16 ? pc_narrow_to_halves(arena, q) : pc_narrow_products(arena, q);
}

static void run_trial(pc_arena *arena, void *user) {
    trial *t = user;
    t->error = pc_measure_error(arena, t->q, pc_narrow_model(arena, t->q));
}

static double measure(pc_quantizer *q, const char *stage, int done, int total) {
    trial t = {q};
    pc_quantize_progress(q, stage, done, total);
    pc_check(pc_with_arena(run_trial, &t));
    return t.error;
}

static int by_merit(const void *left, const void *right) {
    const choice *a = left, *b = right;
    return a->merit != b->merit ? (a->merit < b->merit ? 1 : -1) : a->position - b->position;
}

static void widen_first(choice *choices, int count, int wide) {
    for (int i = 0; i < count; i++)
        choices[i].group->reason = i < wide ? OVER_BUDGET : NULL;
}

/* A group costs its share of the work, and as much again as an average one for being one more. */
static void rank(pc_quantizer *q, choice *choices, int count) {
    double usual = 0;
    for (int i = 0; i < count; i++)
        usual += choices[i].group->cost / count;
    for (int i = 0; i < count; i++) {
        widen_first(choices, count, count);
        choices[i].group->reason = NULL;
        choices[i].alone = measure(q, "trying each node", i, count);
        choices[i].merit = choices[i].alone * choices[i].alone / (usual > 0 ? choices[i].group->cost + usual : 1);
    }
    qsort(choices, (size_t)count, sizeof *choices, by_merit);
}

double pc_meet_budget(pc_quantizer *q, double budget) {
    double error = measure(q, "measuring the error", 0, 1);
    if (budget == 0 || error <= budget)
        return error;
    choice *choices = PC_ARRAY(q->arena, choice, q->groups.count);
    int count = 0;
    for (int i = 0; i < q->groups.count; i++)
        if (!q->groups.items[i]->reason && !q->groups.items[i]->leader) {
            choices[count] = (choice){q->groups.items[i], .position = count};
            count++;
        }
    rank(q, choices, count);

    int failing = 0, wide = count;
    for (error = 0; wide - failing > 1;) {
        int middle = (failing + wide) / 2;
        widen_first(choices, count, middle);
        double found = measure(q, "meeting the budget", count - (wide - failing), count);
        *(found <= budget ? &wide : &failing) = middle;
        error = found <= budget ? found : error;
    }
    widen_first(choices, count, wide);
    /* The last one that was widened may have made earlier ones needless. */
    int narrowed = count - wide;
    double least = INFINITY;
    for (int i = wide - 1; i >= 0; i--) {
        least = fmin(least, choices[i].alone);
        if (choices[i].alone > budget)
            continue;
        choices[i].group->reason = NULL;
        double found = measure(q, "narrowing what fits", wide - 1 - i, wide);
        choices[i].group->reason = found <= budget ? NULL : OVER_BUDGET;
        narrowed += found <= budget;
        error = found <= budget ? found : error;
    }
    if (!narrowed)
        pc_fail(PRECAST_INVALID_ARGUMENT,
                "the budget of %g cannot be met: even one node in %s gives an error of %.3g; allow more, or choose a "
                "wider type",
                budget, precast_dtype_name(q->to), least);
    return error;
}
