/* Ranges as text and files: Precast's own, Paddle's, and the shape text of trtexec and ONNX Runtime.
 * Bad text raises PRECAST_INVALID_ARGUMENT, with its place. */
#ifndef PC_RANGES_RANGE_TEXT_H
#define PC_RANGES_RANGE_TEXT_H

#include "base/json.h"
#include "options/options.h"
#include "ranges/ranges.h"

/* A file in any of the formats, told apart by content. */
pc_ranges *pc_ranges_read(pc_arena *arena, const char *path);
/* The same from bytes; `origin` names them in messages. */
pc_ranges *pc_ranges_parse(pc_arena *arena, pc_bytes bytes, const char *origin);
/* Also terminated. */
pc_bytes pc_ranges_print(pc_arena *arena, const pc_ranges *ranges, precast_ranges_format format);

/* The ranges that the options give for these inputs, checked against them, with wildcards expanded and
 * inner tensors dropped; NULL if there are none. `inner` holds the names of the model's other values. */
pc_ranges *pc_ranges_from_options(pc_arena *arena, const precast_options *options, const pc_ports *inputs,
                                  const pc_table *inner);
/* Shape text as ranges that are each one shape, checked in the same way. */
pc_ranges *pc_ranges_from_shapes(pc_arena *arena, const char *text, const pc_ports *inputs);

/* ---- The formats one by one ---- */

json_t *pc_ranges_to_json(pc_arena *arena, const pc_ranges *ranges);
pc_ranges *pc_ranges_from_json(pc_arena *arena, const json_t *json);

/* Text as people save it, made plain: UTF-8 with no byte-order mark, comments or carriage returns. Line
 * numbers stay. It takes UTF-8, and UTF-16 that starts with its mark. */
const char *pc_plain_text(pc_arena *arena, pc_bytes bytes);

/* The three texts are min, opt and max; any may be NULL. `origins` names each in messages. */
pc_ranges *pc_parse_shape_texts(pc_arena *arena, const char *const texts[3], const char *const origins[3]);
/* These take plain text. A command line or options with the three texts, or bare shapes. */
pc_ranges *pc_parse_shape_file(pc_arena *arena, const char *text, const char *origin);
pc_ranges *pc_parse_paddle(pc_arena *arena, const char *text, const char *origin);
void pc_print_paddle(pc_text *text, const pc_ranges *ranges);
void pc_print_range_table(pc_text *text, const pc_ranges *ranges);

/* "1x3x224", or "scalar". */
const char *pc_format_sizes(pc_arena *arena, const pc_numbers *sizes);
/* Makes a span of lists of which any may be NULL, as trtexec does, and checks their order. `what` is
 * "shape" or "value". */
pc_span pc_make_span(const pc_numbers *const given[3], const char *place, const char *name, const char *what);

#endif
