/* The operators of ai.onnx.ml that prepare features, and its maps. */
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "ops/ml.h"
#include "ops/strings.h"

/* ---- Arithmetic on each feature ---- */

static pc_class float_class(const pc_tensor *x) {
    return x->dtype == PRECAST_FLOAT64 ? PC_F64 : PC_F32;
}

/* From a list that has one value for all features, or one for each. Features are x's last axis. */
static pc_expr for_feature(pc_lower *l, pc_class type, const pc_tensor *x, const char *name) {
    const pc_tensor *list = pc_ml_numbers(l, name, PC_ANY_LENGTH);
    if (pc_ml_length(list) == 1)
        return pc_ml_at(l, type, list, pc_int(l->pool, 0));
    int last = pc_axis(l, -1, x->shape.rank);
    pc_require_equal(l, x->shape.dims[last], list->shape.dims[0], "the counts of the input's and the node's features");
    return pc_ml_at(l, type, list, pc_vars(&x->shape).at[last]);
}

static void lower_scaler(pc_lower *l) {
    pc_tensor *x = pc_number_input(l, 0);
    pc_class type = float_class(x);
    pc_expr value = pc_cast(type, pc_at(l, x, pc_vars(&x->shape)));
    if (PC_ML_LIST(l, "offset"))
        value = pc_sub(value, for_feature(l, type, x, "offset"));
    if (PC_ML_LIST(l, "scale"))
        value = pc_mul(value, for_feature(l, type, x, "scale"));
    pc_output(l, 0, pc_emit_map(l, PRECAST_FLOAT32, &x->shape, pc_cast(PC_F32, value)));
}

static void lower_imputer(pc_lower *l) {
    pc_tensor *x = pc_number_input(l, 0);
    pc_expr value = pc_at(l, x, pc_vars(&x->shape)), missing;
    float replaced = pc_attr_float(l, "replaced_value_float", 0);
    bool floating = pc_is_float(x->dtype);
    if (floating)
        missing = isnan(replaced) ? pc_is_nan(value) : pc_eq(value, pc_like(value, replaced));
    else
        missing = pc_eq(value, pc_int(l->pool, pc_attr_int(l, "replaced_value_int64", 0)));
    pc_expr fill = for_feature(l, value->type, x, floating ? "imputed_value_floats" : "imputed_value_int64s");
    pc_output(l, 0, pc_emit_map(l, x->dtype, &x->shape, pc_select(missing, fill, value)));
}

static void lower_binarizer(pc_lower *l) {
    pc_tensor *x = pc_number_input(l, 0);
    pc_expr value = pc_at(l, x, pc_vars(&x->shape)), real = pc_cast(float_class(x), value);
    pc_expr above = pc_lt(pc_like(real, pc_attr_float(l, "threshold", 0)), real);
    pc_output(l, 0, pc_emit_map(l, x->dtype, &x->shape, pc_cast(value->type, above)));
}

static void lower_normalizer(pc_lower *l) {
    enum { MAX, L1, L2 };
    pc_tensor *x = pc_with_rank(l, pc_number_input(l, 0), 1, 2, "the input");
    int norm = PC_CHOICE(l, "norm", "MAX", "L1", "L2");
    pc_index here = pc_vars(&x->shape), there = here;
    pc_expr k = pc_sweep(l, &x->shape, 1U << (x->shape.rank - 1), &there);
    pc_expr value = pc_cast(float_class(x), pc_at(l, x, here)), other = pc_cast(value->type, pc_at(l, x, there));
    pc_expr size = norm == MAX  ? pc_reduce(PC_MAXIMUM, k, other)
                   : norm == L1 ? pc_reduce(PC_ADD, k, pc_unary(PC_ABS, other))
                                : pc_unary(PC_SQRT, pc_reduce(PC_ADD, k, pc_mul(other, other)));
    value = pc_select(pc_eq(size, pc_like(size, 0)), value, pc_div(value, size));
    pc_output(l, 0, pc_emit_map(l, PRECAST_FLOAT32, &x->shape, pc_cast(PC_F32, value)));
}

/* ---- Choosing and joining features ---- */

static void lower_array_feature_extractor(pc_lower *l) {
    pc_tensor *x = pc_with_rank(l, pc_input(l, 0), 1, PRECAST_MAX_RANK, "the input"), *chosen = pc_integer_input(l, 1);
    int last = x->shape.rank - 1;
    pc_shape shape = last ? x->shape : PC_SHAPE(pc_int(l->pool, 1), NULL);
    shape.dims[shape.rank - 1] = pc_shape_elements(l->pool, &chosen->shape);
    pc_index from = pc_vars(&shape);
    pc_expr feature = pc_at_offset(l, chosen, from.at[shape.rank - 1]);
    from.at[last] = pc_position(l, feature, x->shape.dims[last], &chosen->shape, false);
    if (x->dtype == PRECAST_STRING)
        pc_ml_output_taken(l, 0, x, pc_emit_map(l, PRECAST_INT64, &shape, pc_ravel(l->pool, &x->shape, from.at)));
    else
        pc_output(l, 0, pc_emit_map(l, x->dtype, &shape, pc_at(l, x, from)));
}

/* Each input is cut, or padded with zeros, to its stated width. */
static void lower_feature_vectorizer(pc_lower *l) {
    int count = pc_input_count(l);
    if (!count)
        pc_invalid(l, "it has no input");
    int64_t *widths = PC_ARRAY(l->arena, int64_t, count);
    pc_ml_numbers(l, "inputdimensions", count);
    pc_attr_sizes(l, "inputdimensions", count, 0, widths);
    pc_tensor **parts = PC_ARRAY(l->arena, pc_tensor *, count);
    for (int i = 0; i < count; i++) {
        pc_tensor *x = pc_with_rank(l, pc_number_input(l, i), 1, PRECAST_MAX_RANK, "an input");
        int first = x->shape.rank > 1;
        pc_expr rows = pc_shape_product(l->pool, &x->shape, 0, first);
        x = pc_emit_reshape(l, x, &PC_SHAPE(rows, pc_shape_product(l->pool, &x->shape, first, x->shape.rank)));
        pc_shape shape = PC_SHAPE(rows, pc_int(l->pool, widths[i]));
        pc_index at = pc_vars(&shape);
        pc_expr value = pc_at_if(l, x, at, pc_lt(at.at[1], x->shape.dims[1]));
        parts[i] = pc_emit_map(l, PRECAST_FLOAT32, &shape, pc_cast(PC_F32, value));
    }
    pc_output(l, 0, pc_emit_concat(l, parts, count, 1));
}

/* ---- Categories ---- */

static pc_tensor *find_strings(pc_lower *l, pc_tensor *x, const pc_tensor *keys) {
    const precast_string *texts = x->data, *known = keys->data;
    pc_table places = {.arena = l->arena};
    for (int64_t i = 0; i < pc_ml_length(keys); i++)
        pc_table_put(&places, known[i].size ? known[i].data : "", known[i].size, &known[i]);
    int64_t count = pc_static_size(l, x), *positions = PC_ARRAY(l->arena, int64_t, count);
    for (int64_t i = 0; i < count; i++) {
        const precast_string *found = pc_table_get(&places, texts[i].size ? texts[i].data : "", texts[i].size);
        positions[i] = found ? found - known : pc_ml_length(keys);
    }
    return pc_plan_constant(l->plan, PRECAST_INT64, &x->shape, positions);
}

/* An integer that equal numbers share. So do the two zeros, and all NaNs. */
static pc_expr code_of(pc_expr x) {
    if (x->type == PC_INT)
        return x;
    pc_expr bits = pc_bits(x->type == PC_F64 ? PRECAST_FLOAT64 : PRECAST_FLOAT32, x);
    return pc_select(pc_is_nan(x), pc_like(bits, -1), pc_select(pc_eq(x, pc_like(x, 0)), pc_like(bits, 0), bits));
}

typedef struct coded_key {
    int64_t code, position;
} coded_key;

static int by_code_and_position(const void *first, const void *second) {
    const coded_key *a = first, *b = second;
    return a->code != b->code ? (a->code > b->code) - (a->code < b->code)
                              : (a->position > b->position) - (a->position < b->position);
}

/* A binary search, written out. */
static pc_tensor *find_numbers(pc_lower *l, const pc_tensor *x, const pc_tensor *keys) {
    int64_t count = pc_ml_length(keys);
    pc_class type = pc_class_of(keys->dtype);
    coded_key *sorted = PC_ARRAY(l->arena, coded_key, count);
    for (int64_t i = 0; i < count; i++)
        sorted[i] =
            (coded_key){code_of(pc_const(l->pool, type, pc_load_scalar(keys->dtype, keys->data, i)))->value.i, i};
    qsort(sorted, (size_t)count, sizeof *sorted, by_code_and_position);
    pc_expr zero = pc_int(l->pool, 0), found = zero;
    const pc_tensor *table =
        pc_plan_constant(l->plan, PRECAST_INT64, &PC_SHAPE(keys->shape.dims[0], pc_int(l->pool, 2)), sorted);
    pc_expr code = code_of(pc_cast(type, pc_at(l, x, pc_vars(&x->shape))));
    for (int64_t left = count; left > 1; left -= left / 2) {
        pc_expr middle = pc_addi(found, left / 2);
        found = pc_select(pc_lt(code, pc_at(l, table, PC_INDEX(middle, zero))), found, middle);
    }
    pc_expr position = pc_select(pc_eq(pc_at(l, table, PC_INDEX(found, zero)), code),
                                 pc_at(l, table, PC_INDEX(found, pc_int(l->pool, 1))), keys->shape.dims[0]);
    return pc_emit_map(l, PRECAST_INT64, &x->shape, position);
}

/* The int64 position of each element among the keys: the last of equal ones, or their count if it is none of them. */
static pc_tensor *find_keys(pc_lower *l, pc_tensor *x, const pc_tensor *keys) {
    if (!keys)
        pc_invalid(l, "it has no categories");
    if ((x->dtype == PRECAST_STRING) != (keys->dtype == PRECAST_STRING) || keys->dtype == PRECAST_BOOL)
        pc_invalid(l, "the input is %s, but the categories are %s", precast_dtype_name(x->dtype),
                   precast_dtype_name(keys->dtype));
    return x->dtype == PRECAST_STRING ? find_strings(l, x, keys) : find_numbers(l, x, keys);
}

static void lower_one_hot_encoder(pc_lower *l) {
    const pc_tensor *categories = PC_ML_LIST(l, "cats_strings", "cats_int64s");
    pc_tensor *positions = find_keys(l, pc_input(l, 0), categories);
    pc_shape shape = positions->shape;
    pc_push_dim(l, &shape, categories->shape.dims[0]);
    pc_index i = pc_vars(&shape);
    pc_expr position = pc_at(l, positions, i);
    if (!pc_attr_int(l, "zeros", 1))
        position = pc_position(l, position, categories->shape.dims[0], &positions->shape, false);
    pc_output(l, 0, pc_emit_map(l, PRECAST_FLOAT32, &shape, pc_cast(PC_F32, pc_eq(position, i.at[shape.rank - 1]))));
}

/* The values, and after them the one for a key that is not found. */
static pc_tensor *with_default(pc_lower *l, const pc_tensor *values) {
    static const precast_string unused = {"_Unused", sizeof "_Unused" - 1};
    precast_dtype dtype = values->dtype;
    const char *name = dtype == PRECAST_STRING ? "default_string"
                       : pc_is_float(dtype)    ? "default_float"
                                               : "default_int64";
    const pc_tensor *given = PC_ML_LIST(l, "default_tensor", name);
    if (given &&
        (pc_class_of(given->dtype) != pc_class_of(dtype) && !(pc_is_float(given->dtype) && pc_is_float(dtype))))
        pc_invalid(l, "the default is not of the values' type");
    if (given && (given->dtype == PRECAST_STRING) != (dtype == PRECAST_STRING))
        pc_invalid(l, "the default is not of the values' type");
    int64_t count = pc_ml_length(values);
    size_t size = precast_dtype_size(dtype);
    char *all = pc_alloc(l->arena, (size_t)count + 1, size);
    memcpy(all, values->data, (size_t)count * size);
    if (dtype == PRECAST_STRING)
        memcpy(all + (size_t)count * size, given ? given->data : &unused, size);
    else if (given)
        pc_store_scalar(dtype, all, count, pc_load_scalar(given->dtype, given->data, 0));
    else
        pc_store_scalar(dtype, all, count, pc_is_float(dtype) ? (pc_scalar){.f = -0.0} : (pc_scalar){.i = -1});
    return pc_borrow_tensor(l->plan, &(precast_tensor){dtype, PRECAST_HOST, 1, {count + 1}, all});
}

typedef struct encoding {
    pc_tensor *keys, *values;
} encoding;

/* CategoryMapper, and LabelEncoder's first version, go between strings and integers as their input says. */
static encoding encoding_of(pc_lower *l, precast_dtype input) {
    pc_tensor *strings = PC_ML_LIST(l, "cats_strings", "classes_strings"), *numbers = PC_ML_LIST(l, "cats_int64s");
    if (!strings)
        return (encoding){PC_ML_LIST(l, "keys_tensor", "keys_strings", "keys_int64s", "keys_floats"),
                          PC_ML_LIST(l, "values_tensor", "values_strings", "values_int64s", "values_floats")};
    if (!numbers) {
        int64_t *positions = PC_ARRAY(l->arena, int64_t, pc_ml_length(strings));
        for (int64_t i = 0; i < pc_ml_length(strings); i++)
            positions[i] = i;
        numbers = pc_plan_constant(l->plan, PRECAST_INT64, &strings->shape, positions);
    }
    return input == PRECAST_STRING ? (encoding){strings, numbers} : (encoding){numbers, strings};
}

precast_dtype pc_encoded_dtype(pc_lower *l, precast_dtype input) {
    const pc_tensor *values = input ? encoding_of(l, input).values : NULL;
    return values ? values->dtype : PRECAST_UNDEFINED;
}

static void lower_label_encoder(pc_lower *l) {
    encoding e = encoding_of(l, pc_input_item(l, 0)->dtype);
    if (!e.keys || pc_ml_length(e.keys) != pc_ml_length(e.values))
        pc_invalid(l, "it has %" PRId64 " keys and %" PRId64 " values", pc_ml_length(e.keys), pc_ml_length(e.values));
    pc_ml_output_taken(l, 0, with_default(l, e.values), find_keys(l, pc_input(l, 0), e.keys));
}

/* ---- Maps: each stands for the tensor of its values, and its port holds the keys (onnx/maps.h) ---- */

static pc_tensor *map_values(pc_lower *l) {
    const pc_walk *around = l->state->walk->parent; /* the model's own graph lies inside one walk */
    if (around && around->parent)
        pc_unsupported(l, "a map must be an input or an output of the model itself");
    return pc_ml_rows(l);
}

static void lower_map(pc_lower *l) {
    const pc_tensor *keys =
        PC_ML_LIST(l, "classlabels_strings", "classlabels_int64s", "string_vocabulary", "int64_vocabulary");
    if (!keys)
        pc_invalid(l, "it has no keys");
    pc_tensor *x = map_values(l);
    pc_require_equal(l, x->shape.dims[1], keys->shape.dims[0], "the counts of values and keys");
    pc_output(l, 0, x);
}

static void lower_cast_map(pc_lower *l) {
    enum { TO_FLOAT, TO_INT64, TO_STRING };
    int to = PC_CHOICE(l, "cast_to", "TO_FLOAT", "TO_INT64", "TO_STRING");
    if (to == TO_STRING)
        pc_unsupported(l, "a map's values must stay numbers");
    PC_CHOICE(l, "map_form", "DENSE", "SPARSE"); /* which the port has applied */
    pc_output(l, 0, pc_emit_cast(l, map_values(l), to == TO_FLOAT ? PRECAST_FLOAT32 : PRECAST_INT64));
}

#define STRINGS_NOTE "Late on strings."
#define MAP_NOTE "Only as the one reader of an input of the model, whose values are numbers."

const pc_operator pc_feature_operators[] = {
    {"ArrayFeatureExtractor", lower_array_feature_extractor, 0, PC_ML, STRINGS_NOTE},
    {"Binarizer", lower_binarizer, 0, PC_ML},
    {"CastMap", lower_cast_map, 0, PC_ML, MAP_NOTE " Not to strings."},
    {"CategoryMapper", lower_label_encoder, 0, PC_ML, STRINGS_NOTE},
    {"DictVectorizer", lower_map, 0, PC_ML, MAP_NOTE},
    {"FeatureVectorizer", lower_feature_vectorizer, 0, PC_ML},
    {"Imputer", lower_imputer, 0, PC_ML},
    {"LabelEncoder", lower_label_encoder, 0, PC_ML, STRINGS_NOTE},
    {"Normalizer", lower_normalizer, 0, PC_ML},
    {"OneHotEncoder", lower_one_hot_encoder, 0, PC_ML,
     STRINGS_NOTE " With `zeros=0`, an unknown category is an index out of range."},
    {"Scaler", lower_scaler, 0, PC_ML},
    {"ZipMap", lower_map, 0, PC_ML, "Only for an output of the model."},
    {0},
};
