/* What `explain` says. The report is JSON, which docs/explain.md describes; the text and the page are
 * drawn from that alone. These functions raise. */
#ifndef PC_EXPLAIN_REPORT_H
#define PC_EXPLAIN_REPORT_H

#include "base/json.h"
#include "ir/program.h"

/* `profile` is what precast_profile gave, or NULL. */
json_t *pc_report(pc_arena *arena, const pc_program *program, const json_t *manifest, const json_t *profile);
void pc_report_text(pc_text *text, const json_t *report);
void pc_report_html(pc_text *text, const json_t *report);

/* "1.5 MiB" */
const char *pc_format_bytes(pc_arena *arena, double bytes);
/* "MatMul, Add x2": the types of a step's nodes. */
const char *pc_report_operators(pc_arena *arena, const json_t *step);
/* "12 kernel steps in 1 segment, ..." */
const char *pc_report_totals(pc_arena *arena, const json_t *plan);
/* "int8 x int8", with the reason if a quantised step multiplies floats; "" for a step that is no product. */
const char *pc_report_operands(pc_arena *arena, const json_t *step);
/* The tensors that a step writes, with their types and shapes. */
const char *pc_report_outputs(pc_arena *arena, const json_t *step);

static inline const json_t *pc_member(const json_t *object, const char *key) {
    return json_object_get(object, key);
}

#endif
