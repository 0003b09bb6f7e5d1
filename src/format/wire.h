/* The encoding of an engine file's program. Each function works in both directions: a writer reads
 * the field that it is given, and a reader fills it. So one description of a struct serves both.
 *
 * A *record* is a length and then fields in a fixed order. Zero bytes at its end are left out and read
 * as zero. A later release may therefore append a field whose zero means "as before": it reads old
 * files, and old releases read the files that do not use the field and refuse those that do. */
#ifndef PC_FORMAT_WIRE_H
#define PC_FORMAT_WIRE_H

#include "base/file.h"
#include "base/hash.h"
#include "base/text.h"

/* Things that are written once and then referred to by number. Zeroed, it is empty. */
typedef struct pc_wire_shared {
    pc_table numbers;           /* a writer's: 1 + the number, by address */
    PC_VEC(const void *) items; /* by number */
} pc_wire_shared;

typedef struct pc_wire {
    bool reading;
    pc_arena *arena;   /* for what is read */
    pc_arena *scratch; /* for the rest */
    int depth;
    pc_wire_shared strings;

    pc_text output;
    size_t kept; /* the output up to here stays, zero or not */

    const uint8_t *next, *end; /* the rest of the record that is being read */
} pc_wire;

pc_wire pc_wire_writer(pc_arena *scratch);
pc_wire pc_wire_reader(pc_arena *arena, pc_arena *scratch, pc_bytes input);

/* Raises PRECAST_DAMAGED unless the condition holds. `what` completes "the program has". */
void pc_wire_expect(bool condition, const char *what);
/* Raises PRECAST_UNSUPPORTED unless a number has a meaning in this release. */
void pc_wire_expect_known(bool known);

void pc_wire_u64(pc_wire *wire, uint64_t *value);
void pc_wire_i64(pc_wire *wire, int64_t *value);
void pc_wire_int(pc_wire *wire, int *value);
void pc_wire_ints(pc_wire *wire, int *values, int count);
void pc_wire_bool(pc_wire *wire, bool *value);
/* A number from `low` to `high`. */
void pc_wire_bounded(pc_wire *wire, int *value, int low, int high);
/* A number of an enum, up to `last`. A greater one is from a later release. */
int pc_wire_code(pc_wire *wire, int code, int last);
/* A reader's copy is terminated. */
void pc_wire_bytes(pc_wire *wire, pc_bytes *bytes);
void pc_wire_text(pc_wire *wire, const char **text);
void pc_wire_text_or_null(pc_wire *wire, const char **text);

/* The count of a PC_VEC. A reader allocates zeroed items; the caller then visits each. */
#define PC_WIRE_LIST(wire, vec)                                                                                        \
    ((vec).items = pc_wire_list(wire, (vec).items, &(vec).count, &(vec).capacity, sizeof *(vec).items))
void *pc_wire_list(pc_wire *wire, void *items, int *count, int *capacity, size_t item_size);

/* Gives what pc_wire_end needs. */
size_t pc_wire_begin(pc_wire *wire);
void pc_wire_end(pc_wire *wire, size_t record);

/* A reference to a shared thing, or NULL. True at its first use: the caller then visits its fields and
 * calls pc_wire_define. Otherwise a reader's `*item` is set. */
bool pc_wire_refer(pc_wire *wire, pc_wire_shared *shared, const void **item);
void pc_wire_define(pc_wire *wire, pc_wire_shared *shared, const void *item);

#endif
