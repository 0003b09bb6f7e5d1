/* The two ends of a generator's model: the inputs that a decoder expects, and the choice of tokens from its logits.
 * build/generator_model.h describes the tensors. */
#include "ops/common.h"
#include "ops/lowering.h"
#include "ops/random.h"

#include <math.h>

/* ---- Inputs ---- */

/* Each token is a row of a batch, whose sequence is padded on the left to the whole context. */
static void lower_generator_inputs(pc_lower *l) {
    enum { IDS, POSITION_IDS, MASK };
    pc_tensor *tokens = pc_with_rank(l, pc_integer_input(l, 0), 1, 1, "the tokens");
    pc_tensor *previous = pc_with_rank(l, pc_integer_input(l, 1), 1, 1, "the previous tokens");
    pc_tensor *positions = pc_with_shape(l, pc_integer_input(l, 2), tokens->shape, "the positions");
    pc_expr count = tokens->shape.dims[0], zero = pc_int(l->pool, 0), row = pc_var(0, count);
    pc_shape shape = pc_attr_int(l, "flat", 0) ? tokens->shape : PC_SHAPE(count, pc_int(l->pool, 1));
    pc_expr token = pc_at(l, tokens, PC_INDEX(row)), sampled = pc_sub(pc_int(l->pool, -1), token);
    pc_expr chosen = pc_at_if(l, previous, PC_INDEX(sampled), pc_within(sampled, previous->shape.dims[0]));
    chosen = pc_max(chosen, zero); /* the step before may have found no token */
    pc_output(l, IDS, pc_emit_map(l, PRECAST_INT64, &shape, pc_select(pc_lt(token, zero), chosen, token)));
    pc_expr position = pc_at(l, positions, PC_INDEX(row));
    pc_output(l, POSITION_IDS, pc_emit_map(l, PRECAST_INT64, &shape, position));
    shape = PC_SHAPE(count, pc_int(l->pool, pc_attr_count(l, "context_length", 0)));
    pc_expr is_filled = pc_le(pc_addi(shape.dims[1], -1), pc_add(pc_vars(&shape).at[1], position));
    pc_output(l, MASK, pc_emit_map(l, PRECAST_INT64, &shape, pc_cast(PC_INT, is_filled)));
}

/* A tensor with the shape of a past, for the nodes that ask for it. */
static void lower_generator_past(pc_lower *l) {
    pc_shape shape = pc_with_rank(l, pc_integer_input(l, 0), 1, 1, "the tokens")->shape;
    pc_push_dim(l, &shape, pc_int(l->pool, pc_attr_count(l, "heads", 0)));
    pc_push_dim(l, &shape, pc_int(l->pool, pc_attr_count(l, "context_length", 0) - 1));
    pc_push_dim(l, &shape, pc_int(l->pool, pc_attr_count(l, "width", 0)));
    pc_output(l, 0, pc_emit_fill(l, PRECAST_BOOL, shape, 0));
}

/* ---- Sampling ---- */

enum { SMALLEST_GROUP = 64 };
enum { LOGITS, EDITED, EDITS, SETTINGS, SEEDS, SCORED, PREVIOUS };
enum { CHOICES, LOG_PROBABILITIES, BEST_TOKENS, BEST_LOG_PROBABILITIES, LIMITS };

static pc_expr logit(pc_lower *l, const pc_tensor *logits, pc_expr row, pc_expr token) {
    return pc_at(l, logits, PC_INDEX(row, token));
}

static pc_expr column(pc_lower *l, const pc_tensor *table, int index) {
    return pc_at(l, table, PC_INDEX(pc_var(0, table->shape.dims[0]), pc_int(l->pool, index)));
}

/* Penalties and biases touch a few logits, in place. */
static pc_tensor *emit_edited(pc_lower *l, pc_tensor *logits) {
    pc_expr count = pc_with_rank(l, pc_integer_input(l, EDITED), 2, 2, "the edited places")->shape.dims[0];
    pc_tensor *places = pc_with_shape(l, pc_input(l, EDITED), PC_SHAPE(count, pc_int(l->pool, 3)), "the edited places");
    pc_tensor *edits =
        pc_with_shape(l, pc_input_of_type(l, EDITS, PRECAST_FLOAT32), PC_SHAPE(count, pc_int(l->pool, 2)), "the edits");
    pc_tensor *previous = pc_with_rank(l, pc_integer_input(l, PREVIOUS), 1, 1, "the previous tokens");
    pc_expr row = column(l, places, 0), token = column(l, places, 1), source = column(l, places, 2);
    pc_expr has_last = pc_within(source, previous->shape.dims[0]), is_last = pc_lt(token, pc_like(token, 0));
    pc_expr last = pc_select(has_last, pc_at_if(l, previous, PC_INDEX(source), has_last), pc_like(token, -1));
    pc_index place = PC_INDEX(row, pc_select(is_last, last, token));
    pc_expr wanted = pc_or(is_last, pc_ne(token, last)), factor = column(l, edits, 0);
    for (int axis = 0; axis < 2; axis++)
        wanted = pc_and(wanted, pc_within(place.at[axis], logits->shape.dims[axis]));
    pc_expr old = pc_at_if(l, logits, place, wanted);
    pc_expr lowered = pc_select(pc_lt(old, pc_like(old, 0)), pc_mul(old, factor), pc_div(old, factor));
    return pc_emit_update(l, logits, &PC_SHAPE(count), place.at, pc_add(lowered, column(l, edits, 1)), wanted);
}

/* The first token with the greatest score, in one pass: a score's bits order as integers, above the token's. It is -1
 * if a score is NaN, or the greatest is infinite. */
static pc_tensor *emit_best(pc_lower *l, pc_expr rows, pc_expr token, pc_expr score) {
    const int64_t word = (int64_t)1 << 32, sign = word / 2, infinity = 0x7f800000;
    pc_expr bits = pc_bits(PRECAST_FLOAT32, score);
    pc_expr rank = pc_select(pc_lt(bits, pc_like(bits, (double)sign)), bits, pc_sub(pc_int(l->pool, sign), bits));
    rank = pc_select(pc_lt(rank, pc_int(l->pool, -infinity)), pc_neg(rank), rank);
    pc_expr best = pc_reduce(PC_MAXIMUM, token, pc_sub(pc_addi(pc_muli(rank, word), word - 1), token));
    pc_expr is_finite =
        pc_and(pc_le(pc_int(l->pool, (1 - infinity) * word), best), pc_lt(best, pc_int(l->pool, infinity * word)));
    pc_expr choice = pc_sub(pc_int(l->pool, word - 1), pc_modi(best, word));
    return pc_emit_map(l, PRECAST_INT32, &PC_SHAPE(rows), pc_select(is_finite, choice, pc_int(l->pool, -1)));
}

static pc_tensor *emit_cutoffs(pc_lower *l, pc_tensor *logits, pc_tensor *settings) {
    pc_step *step = pc_new_step(l, PC_STEP_CUTOFF);
    PC_PUSH(l->arena, step->inputs, logits);
    PC_PUSH(l->arena, step->inputs, settings);
    PC_PUSH(l->arena, step->outputs, pc_new_tensor(l, PRECAST_FLOAT32, &PC_SHAPE(settings->shape.dims[0])));
    pc_add_step(l, step);
    return step->outputs.items[0];
}

typedef struct sampler {
    pc_tensor *logits, *settings, *seeds, *cutoffs;
} sampler;

static pc_expr temperature_of(pc_lower *l, const sampler *s, pc_expr row) {
    return pc_at(l, s->settings, PC_INDEX(row, pc_int(l->pool, 0)));
}

/* Minus infinity for a token that is cut off, or past the vocabulary. */
static pc_expr kept_logit(pc_lower *l, const sampler *s, pc_expr row, pc_expr token) {
    pc_expr exists = pc_within(token, s->logits->shape.dims[1]);
    pc_expr x = pc_at_if(l, s->logits, PC_INDEX(row, token), exists);
    pc_expr is_cut = pc_or(pc_not(exists), pc_lt(x, pc_at(l, s->cutoffs, PC_INDEX(row))));
    return pc_select(is_cut, pc_like(x, -INFINITY), x);
}

/* Adds Gumbel noise, so that the greatest score is a draw from their softmax. Each `name` has noise of its own. */
static pc_expr perturbed(pc_lower *l, const sampler *s, pc_expr row, pc_expr name, pc_expr score) {
    pc_expr bits = pc_mix_bits(pc_add(pc_at(l, s->seeds, PC_INDEX(row)), pc_muli(name, (int64_t)0x9e3779b97f4a7c15U)));
    /* The small numbers give the rare tokens their chance, so those keep all their digits. */
    pc_expr uniform =
        pc_scaled(pc_shifted(pc_cast(PC_F32, pc_binary(PC_SHR, bits, pc_int(l->pool, 33))), 0.5), 0x1p-31);
    pc_expr noise =
        pc_neg(pc_unary(PC_LOG, pc_neg(pc_unary(PC_LOG1P, pc_neg(pc_min(uniform, pc_like(uniform, 1 - 0x1p-24)))))));
    return pc_add(score, pc_mul(noise, temperature_of(l, s, row)));
}

/* For each `size` tokens in a row, the logit that has their probability together. */
static pc_tensor *emit_group_logits(pc_lower *l, const sampler *s, int64_t size) {
    int64_t groups = (s->logits->shape.dims[1]->value.i + size - 1) / size;
    pc_shape shape = PC_SHAPE(s->settings->shape.dims[0], pc_int(l->pool, groups));
    pc_expr row = pc_vars(&shape).at[0], first = pc_muli(pc_vars(&shape).at[1], size);
    pc_expr one = pc_reduce_var(pc_int(l->pool, size)), other = pc_reduce_var(pc_int(l->pool, size));
    pc_expr top = pc_reduce(PC_MAXIMUM, one, kept_logit(l, s, row, pc_add(first, one)));
    pc_expr x = kept_logit(l, s, row, pc_add(first, other)), temperature = temperature_of(l, s, row);
    pc_expr weight = pc_unary(PC_EXP, pc_mul(pc_sub(x, top), pc_div(pc_like(x, 1), temperature)));
    pc_expr total = pc_reduce(PC_ADD, other, pc_select(pc_lt(x, top), weight, pc_like(x, 1)));
    return pc_emit_map(l, PRECAST_FLOAT32, &shape, pc_add(top, pc_mul(temperature, pc_unary(PC_LOG, total))));
}

/* Draws a group and then one of its tokens, so that few need noise, which costs more than all else. */
static pc_tensor *emit_draws(pc_lower *l, pc_tensor *logits, pc_tensor *settings) {
    pc_expr rows = settings->shape.dims[0], row = pc_var(0, rows), none = pc_int(l->pool, -1);
    pc_tensor *seeds = pc_with_shape(l, pc_input_of_type(l, SEEDS, PRECAST_INT64), PC_SHAPE(rows), "the seeds");
    const sampler s = {logits, settings, seeds, emit_cutoffs(l, logits, settings)};
    int64_t size = SMALLEST_GROUP;
    while (2 * size * size < logits->shape.dims[1]->value.i)
        size *= 2;
    pc_tensor *groups = emit_group_logits(l, &s, size);
    pc_expr group = pc_reduce_var(groups->shape.dims[1]), place = pc_reduce_var(pc_int(l->pool, size));
    pc_expr score = perturbed(l, &s, row, pc_sub(none, group), pc_at(l, groups, PC_INDEX(row, group)));
    pc_expr first = pc_muli(pc_at(l, emit_best(l, rows, group, score), PC_INDEX(row)), size);
    pc_expr token = pc_add(first, place);
    score = perturbed(l, &s, row, token, kept_logit(l, &s, row, token));
    token = pc_add(first, pc_at(l, emit_best(l, rows, place, score), PC_INDEX(row)));
    return pc_emit_map(l, PRECAST_INT32, &PC_SHAPE(rows), pc_max(token, none));
}

static void give_log_probabilities(pc_lower *l, pc_tensor *logits, const pc_tensor *choices) {
    pc_expr rows = pc_with_rank(l, pc_input(l, SCORED), 1, 1, "the scored rows")->shape.dims[0];
    pc_expr words = logits->shape.dims[1], zero = pc_int(l->pool, 0), last = pc_addi(words, -1);
    pc_require_that(l, pc_le(rows, logits->shape.dims[0]), "more rows are scored than sampled");
    pc_tensor *wide = pc_emit_cast(l, pc_emit_slice(l, logits, 0, zero, rows), PRECAST_FLOAT32);
    pc_tensor *scores = pc_emit_softmax(l, wide, 1U << 1, true);
    pc_expr row = pc_var(0, rows), choice = pc_clamp(pc_at(l, choices, PC_INDEX(row)), zero, last);
    pc_output(l, LOG_PROBABILITIES, pc_emit_map(l, PRECAST_FLOAT32, &PC_SHAPE(rows), logit(l, scores, row, choice)));
    pc_tensor *best = pc_emit_sort(l, scores, 1, pc_min(pc_int(l->pool, pc_attr_count(l, "best", 0)), words), true);
    pc_expr token = pc_at(l, best, pc_vars(&best->shape));
    pc_output(l, BEST_TOKENS, pc_emit_map(l, PRECAST_INT32, &best->shape, token));
    pc_output(l, BEST_LOG_PROBABILITIES,
              pc_emit_map(l, PRECAST_FLOAT32, &best->shape, logit(l, scores, row, pc_clamp(token, zero, last))));
}

/* The parts that a step does not need have no rows, and so launch nothing. */
static void lower_generator_sample(pc_lower *l) {
    pc_tensor *logits = pc_with_rank(l, pc_float_input(l, LOGITS), 2, 3, "the logits");
    int last = logits->shape.rank - 1;
    pc_expr rows = pc_shape_product(l->pool, &logits->shape, 0, last), words = logits->shape.dims[last];
    if (logits->dtype == PRECAST_FLOAT64 || !pc_is_const(words) || words->value.i < 1 || words->value.i > INT32_MAX)
        pc_unsupported(l, "the logits must have 16 or 32 bits, and a vocabulary of a fixed size");
    logits = emit_edited(l, pc_emit_reshape(l, logits, &PC_SHAPE(rows, words)));

    pc_tensor *settings = pc_with_rank(l, pc_input_of_type(l, SETTINGS, PRECAST_FLOAT32), 2, 2, "the settings");
    pc_expr drawn = settings->shape.dims[0], row = pc_var(0, rows), token = pc_reduce_var(words);
    pc_with_shape(l, settings, PC_SHAPE(drawn, pc_int(l->pool, 3)), "the settings");
    pc_require_that(l, pc_le(drawn, rows), "more rows have settings than are sampled");
    pc_expr is_drawn = pc_lt(row, drawn);
    pc_expr others = pc_max(pc_sub(rows, drawn), pc_int(l->pool, 0));
    pc_tensor *best = emit_best(l, others, token, logit(l, logits, pc_add(drawn, pc_var(0, others)), token));
    pc_expr greedy = pc_at_if(l, best, PC_INDEX(pc_sub(row, drawn)), pc_not(is_drawn));
    pc_expr choice = pc_select(is_drawn, pc_at_if(l, emit_draws(l, logits, settings), PC_INDEX(row), is_drawn), greedy);
    pc_tensor *choices = pc_emit_map(l, PRECAST_INT32, &PC_SHAPE(rows), choice);
    pc_output(l, CHOICES, choices);
    give_log_probabilities(l, logits, choices);
    pc_expr context = pc_int(l->pool, pc_attr_count(l, "context_length", 0));
    pc_output(l, LIMITS, pc_emit_fill(l, PRECAST_BOOL, PC_SHAPE(pc_int(l->pool, 0), words, context), 0));
}

const pc_operator pc_generator_operators[] = {
    {"GeneratorInputs", lower_generator_inputs, 0, PC_OWN_DOMAIN, PC_GENERATOR_NOTE},
    {"GeneratorPast", lower_generator_past, 0, PC_OWN_DOMAIN, PC_GENERATOR_NOTE},
    {"GeneratorSample", lower_generator_sample, 0, PC_OWN_DOMAIN, PC_GENERATOR_NOTE},
    {0},
};
