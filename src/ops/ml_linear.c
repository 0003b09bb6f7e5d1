/* Linear models and support vector machines. Their sums are maps, not products: they have few columns, and features
 * of very different sizes would not bear TF32. */
#include <inttypes.h>

#include "ops/ml.h"

/* The functions that compare a row with a vector of the model's. */
typedef enum kernel { LINEAR, POLYNOMIAL, RADIAL, SIGMOID } kernel;

/* [rows, count]: the kernel of each row with each of the `count` vectors that an attribute lists. */
static pc_tensor *emit_kernels(pc_lower *l, pc_tensor *x, const char *name, int64_t count, kernel kind) {
    const pc_tensor *vectors = pc_ml_numbers(l, name, PC_ANY_LENGTH);
    if (pc_ml_length(vectors) % count)
        pc_invalid(l, "'%s' has %" PRId64 " values, which do not make %" PRId64 " vectors", name, pc_ml_length(vectors),
                   count);
    int64_t width = pc_ml_length(vectors) / count;
    pc_require_equal(l, x->shape.dims[1], pc_int(l->pool, width), "the counts of the input's and the model's features");
    pc_shape shape = PC_SHAPE(x->shape.dims[0], pc_int(l->pool, count));
    pc_index i = pc_vars(&shape);
    pc_expr k = pc_reduce_var(pc_int(l->pool, width)), feature = pc_cast(PC_F32, pc_at(l, x, PC_INDEX(i.at[0], k)));
    pc_expr own = pc_ml_at(l, PC_F32, vectors, pc_add(pc_muli(i.at[1], width), k)), gap = pc_sub(feature, own);
    pc_expr value = pc_reduce(PC_ADD, k, kind == RADIAL ? pc_mul(gap, gap) : pc_mul(feature, own));
    if (kind != LINEAR) {
        const pc_tensor *settings = pc_ml_numbers(l, "kernel_params", 3);
        double gamma = pc_ml_number(settings, 0), degree = pc_ml_number(settings, 2);
        pc_expr affine = pc_shifted(pc_scaled(value, gamma), pc_ml_number(settings, 1));
        value = kind == RADIAL    ? pc_unary(PC_EXP, pc_scaled(value, -gamma))
                : kind == SIGMOID ? pc_unary(PC_TANH, affine)
                                  : pc_power(affine, degree);
    }
    return pc_emit_map(l, PRECAST_FLOAT32, &shape, value);
}

/* `intercepts` has one for each column, or else its first is for all. It may be NULL. */
static pc_tensor *emit_linear(pc_lower *l, pc_tensor *x, int64_t columns, const pc_tensor *intercepts) {
    pc_tensor *sums = emit_kernels(l, x, "coefficients", columns, LINEAR);
    if (!intercepts)
        return sums;
    pc_index i = pc_vars(&sums->shape);
    pc_expr own = pc_ml_at(l, PC_F32, intercepts, pc_ml_length(intercepts) == columns ? i.at[1] : pc_int(l->pool, 0));
    return pc_emit_map(l, PRECAST_FLOAT32, &sums->shape, pc_add(pc_at(l, sums, i), own));
}

static void lower_linear_regressor(pc_lower *l) {
    int64_t targets = pc_attr_count(l, "targets", 1);
    const pc_tensor *intercepts = PC_ML_LIST(l, "intercepts") ? pc_ml_numbers(l, "intercepts", targets) : NULL;
    pc_output(l, 0, pc_ml_transform(l, emit_linear(l, pc_ml_rows(l), targets, intercepts)));
}

static void lower_linear_classifier(pc_lower *l) {
    int64_t classes = pc_ml_length(pc_ml_labels(l)), given = pc_ml_length(PC_ML_LIST(l, "intercepts"));
    int64_t columns = classes == 2 && given == 1 ? 1 : classes;
    pc_tensor *scores = emit_linear(l, pc_ml_rows(l), columns, given ? pc_ml_numbers(l, "intercepts", columns) : NULL);
    if (columns < classes)
        scores = pc_ml_both_classes(l, scores, 0);
    pc_ml_classify(l, pc_ml_best(l, scores), scores);
}

/* ---- Support vector machines, with libsvm's layouts ---- */

static pc_tensor *emit_support(pc_lower *l, int64_t count) {
    kernel kind = (kernel)PC_CHOICE(l, "kernel_type", "LINEAR", "POLY", "RBF", "SIGMOID");
    return emit_kernels(l, pc_ml_rows(l), "support_vectors", count, kind);
}

static void lower_svm_regressor(pc_lower *l) {
    const pc_tensor *rho = pc_ml_numbers(l, "rho", 1);
    pc_tensor *features =
        pc_attr_int(l, "n_supports", 0) ? emit_support(l, pc_attr_count(l, "n_supports", 0)) : pc_ml_rows(l);
    pc_tensor *y = emit_linear(l, features, 1, rho);
    if (pc_attr_int(l, "one_class", 0)) {
        pc_expr score = pc_at(l, y, pc_vars(&y->shape));
        y = pc_emit_map(l, y->dtype, &y->shape,
                        pc_select(pc_lt(pc_like(score, 0), score), pc_like(score, 1), pc_like(score, -1)));
    }
    pc_output(l, 0, pc_ml_transform(l, y));
}

/* Each pair of classes has a classifier, in the order (0, 1), (0, 2)... (1, 2)... It is positive for the first. */
static pc_expr pair_of(pc_expr a, pc_expr b, int64_t classes) {
    pc_expr low = pc_min(a, b), high = pc_max(a, b);
    pc_expr before = pc_divi(pc_mul(low, pc_addi(pc_neg(low), 2 * classes - 1)), 2);
    pc_expr pair = pc_addi(pc_add(before, pc_sub(high, low)), -1);
    return pc_clamp(pair, pc_like(a, 0), pc_int(a->pool, classes * (classes - 1) / 2 - 1));
}

/* [rows, pairs]. The support vectors lie class after class, and row r of the coefficients weighs a class's vectors
 * against the r-th of the other classes. */
static pc_tensor *emit_decisions(pc_lower *l, int64_t classes) {
    int64_t *sizes = PC_ARRAY(l->arena, int64_t, classes), *starts = PC_ARRAY(l->arena, int64_t, classes + 1), most = 0;
    pc_attr_sizes(l, "vectors_per_class", (int)classes, 0, sizes);
    for (int64_t i = 0; i < classes; i++) {
        starts[i + 1] = starts[i] + sizes[i];
        most = PC_MAX(most, sizes[i]);
    }
    int64_t total = starts[classes], pairs = classes * (classes - 1) / 2;
    if (!total || total > PC_MAX_COUNT)
        pc_invalid(l, "it has %" PRId64 " support vectors", total);
    const pc_tensor *weights = pc_ml_numbers(l, "coefficients", (classes - 1) * total),
                    *rho = pc_ml_numbers(l, "rho", pairs);
    pc_tensor *kernels = emit_support(l, total);

    /* For each side of each pair: its first vector, the end of its vectors, and the start of its coefficients. */
    enum { FIRST, END, WEIGHTS, FIELDS };
    int64_t(*sides)[FIELDS] = pc_alloc(l->arena, 2 * (size_t)pairs, sizeof *sides), (*side)[FIELDS] = sides;
    for (int64_t a = 0; a < classes; a++)
        for (int64_t b = a + 1; b < classes; b++)
            for (int which = 0; which < 2; which++, side++) {
                (*side)[FIRST] = starts[which ? b : a];
                (*side)[END] = starts[(which ? b : a) + 1];
                (*side)[WEIGHTS] = (which ? a : b - 1) * total;
            }
    pc_shape table_shape = pc_static_shape(l->pool, 3, (int64_t[]){pairs, 2, FIELDS});
    const pc_tensor *table = pc_plan_constant(l->plan, PRECAST_INT64, &table_shape, sides);

    pc_shape shape = PC_SHAPE(kernels->shape.dims[0], pc_int(l->pool, pairs));
    pc_index i = pc_vars(&shape);
    pc_expr decision = pc_ml_at(l, PC_F32, rho, i.at[1]), field[FIELDS];
    for (int which = 0; which < 2; which++) {
        for (int f = 0; f < FIELDS; f++)
            field[f] = pc_at(l, table, PC_INDEX(i.at[1], pc_int(l->pool, which), pc_int(l->pool, f)));
        pc_expr k = pc_reduce_var(pc_int(l->pool, most)), vector = pc_add(field[FIRST], k),
                is_own = pc_lt(vector, field[END]);
        pc_expr weight = pc_cast(PC_F32, pc_at_if(l, weights, PC_INDEX(pc_add(field[WEIGHTS], vector)), is_own));
        decision = pc_add(
            decision, pc_reduce(PC_ADD, k, pc_mul(weight, pc_at_if(l, kernels, PC_INDEX(i.at[0], vector), is_own))));
    }
    return pc_emit_map(l, PRECAST_FLOAT32, &shape, decision);
}

static pc_tensor *emit_votes(pc_lower *l, const pc_tensor *decisions, int64_t classes) {
    pc_shape shape = PC_SHAPE(decisions->shape.dims[0], pc_int(l->pool, classes));
    pc_index i = pc_vars(&shape);
    pc_expr own = i.at[1], rival = pc_reduce_var(shape.dims[1]);
    pc_expr decision = pc_at(l, decisions, PC_INDEX(i.at[0], pair_of(own, rival, classes)));
    pc_expr first_wins = pc_lt(pc_like(decision, 0), decision);
    pc_expr wins = pc_select(first_wins, pc_lt(own, rival), pc_lt(rival, own));
    return pc_emit_map(l, PRECAST_INT64, &shape, pc_reduce(PC_ADD, rival, pc_cast(PC_INT, wins)));
}

/* ---- Probabilities from the pairs': the second method of Wu, Lin and Weng (2004) ----
 *
 * It minimises pQp over the p that sum to 1, a coordinate at a time. It stops well short of the minimum, so to agree
 * with the model as it was trained, each row stops by libsvm's rule. */

enum { MOST_SWEEPS = 12 }; /* a row seldom takes more than 5 */
#define STOP_TOLERANCE 0.005
#define LEAST_PROBABILITY 1e-7

/* The probability that class a beats class b; 0 against itself. */
static pc_expr beats(pc_lower *l, const pc_tensor *pairwise, pc_expr row, pc_expr a, pc_expr b, int64_t classes) {
    pc_expr first = pc_at(l, pairwise, PC_INDEX(row, pair_of(a, b, classes)));
    return pc_select(pc_lt(a, b), first, pc_select(pc_lt(b, a), pc_shifted(pc_neg(first), 1), pc_like(first, 0)));
}

static pc_tensor *emit_coupling(pc_lower *l, const pc_tensor *decisions, int64_t classes) {
    int64_t pairs = decisions->shape.dims[1]->value.i;
    pc_index i = pc_vars(&decisions->shape);
    pc_expr logit =
        pc_add(pc_mul(pc_at(l, decisions, i), pc_ml_at(l, PC_F32, pc_ml_numbers(l, "prob_a", pairs), i.at[1])),
               pc_ml_at(l, PC_F32, pc_ml_numbers(l, "prob_b", pairs), i.at[1]));
    pc_expr p =
        pc_clamp(pc_sigmoid(pc_neg(logit)), pc_like(logit, LEAST_PROBABILITY), pc_like(logit, 1 - LEAST_PROBABILITY));
    const pc_tensor *pairwise = pc_emit_map(l, PRECAST_FLOAT32, &decisions->shape, p);

    pc_expr count = pc_int(l->pool, classes), rival = pc_reduce_var(count);
    pc_shape shape = PC_SHAPE(decisions->shape.dims[0], count, count);
    i = pc_vars(&shape);
    pc_expr row = i.at[0], a = i.at[1], b = i.at[2], loss = beats(l, pairwise, row, rival, a, classes);
    pc_expr crossed = pc_neg(pc_mul(beats(l, pairwise, row, a, b, classes), beats(l, pairwise, row, b, a, classes)));
    return pc_emit_map(l, PRECAST_FLOAT32, &shape,
                       pc_select(pc_eq(a, b), pc_reduce(PC_ADD, rival, pc_mul(loss, loss)), crossed));
}

/* The state is p, [rows, classes], and whether each row has stopped. */
static void update_coordinate(pc_lower *l, void *user, pc_expr iteration, pc_tensor **state, pc_tensor **stacked) {
    (void)stacked;
    const pc_tensor *q = user, *p = state[0];
    pc_expr classes = p->shape.dims[1], t = pc_mod(iteration, classes), k = pc_reduce_var(classes);
    pc_index i = pc_vars(&p->shape);
    pc_expr row = i.at[0], term = pc_mul(pc_at(l, q, PC_INDEX(row, i.at[1], k)), pc_at(l, p, PC_INDEX(row, k)));
    const pc_tensor *qp = pc_emit_map(l, PRECAST_FLOAT32, &p->shape, pc_reduce(PC_ADD, k, term));

    k = pc_reduce_var(classes);
    pc_expr pqp = pc_reduce(PC_ADD, k, pc_mul(pc_at(l, p, PC_INDEX(row, k)), pc_at(l, qp, PC_INDEX(row, k))));
    k = pc_reduce_var(classes);
    pc_expr error = pc_reduce(PC_MAXIMUM, k, pc_unary(PC_ABS, pc_sub(pc_at(l, qp, PC_INDEX(row, k)), pqp)));
    pc_expr stops =
        pc_and(pc_eq(t, pc_like(t, 0)), pc_lt(error, pc_like(error, STOP_TOLERANCE / (double)classes->value.i)));
    state[1] = pc_emit_map(l, PRECAST_BOOL, &state[1]->shape, pc_or(pc_at(l, state[1], i), stops));

    pc_expr step = pc_div(pc_sub(pqp, pc_at(l, qp, PC_INDEX(row, t))), pc_at(l, q, PC_INDEX(row, t, t)));
    pc_expr old = pc_at(l, p, i),
            moved = pc_div(pc_select(pc_eq(i.at[1], t), pc_add(old, step), old), pc_shifted(step, 1));
    state[0] = pc_emit_map(l, PRECAST_FLOAT32, &p->shape, pc_select(pc_at(l, state[1], i), old, moved));
}

static pc_tensor *emit_probabilities(pc_lower *l, const pc_tensor *decisions, int64_t classes) {
    pc_expr rows = decisions->shape.dims[0];
    pc_tensor *state[] = {
        pc_emit_fill(l, PRECAST_FLOAT32, PC_SHAPE(rows, pc_int(l->pool, classes)), 1 / (double)classes),
        pc_emit_fill(l, PRECAST_BOOL, PC_SHAPE(rows), 0)};
    pc_emit_loop(l, pc_int(l->pool, MOST_SWEEPS * classes), state, 2, NULL, 0, update_coordinate,
                 emit_coupling(l, decisions, classes));
    return state[0];
}

static void lower_svm_classifier(pc_lower *l) {
    int64_t classes = pc_ml_length(pc_ml_labels(l));
    if (!PC_ML_LIST(l, "support_vectors")) {
        pc_tensor *scores = emit_linear(l, pc_ml_rows(l), classes, pc_ml_numbers(l, "rho", PC_ANY_LENGTH));
        pc_ml_classify(l, pc_ml_best(l, scores), scores);
        return;
    }
    if (classes < 2 || classes > UINT16_MAX)
        pc_invalid(l, "it has %" PRId64 " classes, and needs 2 to %d", classes, UINT16_MAX);
    pc_tensor *decisions = emit_decisions(l, classes), *scores = decisions;
    if (PC_ML_LIST(l, "prob_a"))
        scores = emit_probabilities(l, decisions, classes);
    else if (classes == 2)
        scores = pc_ml_both_classes(l, decisions, 0);
    pc_ml_classify(l, pc_ml_best(l, emit_votes(l, decisions, classes)), scores);
}

const pc_operator pc_linear_operators[] = {
    {"LinearClassifier", lower_linear_classifier, 0, PC_ML},
    {"LinearRegressor", lower_linear_regressor, 0, PC_ML},
    {"SVMClassifier", lower_svm_classifier, 0, PC_ML,
     "Probabilities take a loop that the host directs, of 12 steps for each class."},
    {"SVMRegressor", lower_svm_regressor, 0, PC_ML},
    {0},
};
