/* What the operators of ai.onnx.ml share: attributes that hold a model's numbers, and the way from scores to outputs.
 */
#ifndef PC_OPS_ML_H
#define PC_OPS_ML_H

#include "ops/common.h"
#include "ops/lowering.h"

#define PC_ML "ai.onnx.ml"

/* The first of the named attributes that the node has, as a constant vector of int64, float32, strings or a tensor's
 * own type. NULL if it has none, or only empty ones. */
pc_tensor *pc_ml_list(pc_lower *l, const char *const *names);
#define PC_ML_LIST(l, ...) pc_ml_list(l, (const char *const[]){__VA_ARGS__, NULL})
/* 0 for NULL. */
int64_t pc_ml_length(const pc_tensor *list);
/* A list of numbers that must have this length, or with PC_ANY_LENGTH must only be there. */
pc_tensor *pc_ml_numbers(pc_lower *l, const char *name, int64_t length);
enum { PC_ANY_LENGTH = -1 };
double pc_ml_number(const pc_tensor *list, int64_t index);
/* An element of a list, in the class `type`. */
pc_expr pc_ml_at(pc_lower *l, pc_class type, const pc_tensor *list, pc_expr index);

/* Input 0 as [rows, features]. A vector is one row. */
pc_tensor *pc_ml_rows(pc_lower *l);

/* Sets an output to the elements of `table`, which may hold strings, at row-major offsets that are known to be valid.
 */
void pc_ml_output_taken(pc_lower *l, int index, pc_tensor *table, pc_tensor *offsets);

/* [rows, columns] scores after the node's post_transform. */
pc_tensor *pc_ml_transform(pc_lower *l, pc_tensor *scores);
/* Whether that transform leaves them as they are. */
bool pc_ml_is_untransformed(pc_lower *l);
/* The int64 column of each row's first greatest score. */
pc_tensor *pc_ml_best(pc_lower *l, const pc_tensor *scores);
/* The scores of two classes from [rows, 1] of the second: s gives (total - s, s). */
pc_tensor *pc_ml_both_classes(pc_lower *l, const pc_tensor *scores, double total);

/* A classifier's labels. */
pc_tensor *pc_ml_labels(pc_lower *l);
/* Its two outputs, from each row's chosen class and its scores before the transform. */
void pc_ml_classify(pc_lower *l, pc_tensor *chosen, pc_tensor *scores);

/* ---- With late.c ---- */

/* Has the run take the strings at row-major offsets of a constant. */
const pc_item *pc_emit_late_take(pc_lower *l, const pc_tensor *strings, pc_tensor *offsets);
/* What a LabelEncoder or a CategoryMapper gives for this type of input; or PRECAST_UNDEFINED. */
precast_dtype pc_encoded_dtype(pc_lower *l, precast_dtype input);

#endif
