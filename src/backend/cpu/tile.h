/* The tile interpreter: kernel expressions, compiled to a register program and run a tile at a time.
 *
 * A program is a nest of loops. Two of them step by more than one and span the tile: its *rows* and
 * its *lanes*. A value has only the extent of the variables that it uses, and is computed in the
 * outermost loop that binds them. A reduction that uses no lane variable takes the lanes for its own
 * variable; any other loops around whole tiles. */
#ifndef PC_BACKEND_CPU_TILE_H
#define PC_BACKEND_CPU_TILE_H

#include "backend/cpu/cpu.h"
#include "backend/cpu/isa.h"

/* The most elements in a tile: a few registers of it fit the first-level cache. */
#define PC_TILE 1024
/* A domain's variables, and stand-ins for a missing row and lane. */
#define PC_MAX_LEVELS (PRECAST_MAX_RANK + 2)
#define PC_NO_VAR (-1)

/* The tile axes along which a value varies, or the one that a loop spans. */
typedef enum pc_form { PC_SINGLE = 0, PC_LANES = 1, PC_ROWS = 2, PC_WHOLE = 3 } pc_form;

typedef struct pc_level {
    int var; /* or PC_NO_VAR, for a loop of one step */
    pc_form axis;
} pc_level;

typedef struct pc_tile_source {
    pc_level levels[PC_MAX_LEVELS]; /* outermost first; one spans the rows and one the lanes */
    int level_count;
    const pc_store *stores;
    int store_count;
    pc_op combine;   /* as in pc_scatter */
    pc_expr new_acc; /* if not NULL, it replaces the accumulator */
} pc_tile_source;

typedef struct pc_tile_program pc_tile_program;
/* One thread's registers for a program. */
typedef struct pc_machine pc_machine;

/* Raises. The program lives in the plan's arena. */
const pc_tile_program *pc_tile_compile(pc_plan *plan, const pc_isa *isa, const pc_tile_source *source);

/* A multiple of 64. */
size_t pc_machine_size(const pc_tile_program *program);
/* The greatest extent among the reductions that take the lanes; 0 if there is none. */
int64_t pc_tile_reduced_width(const pc_tile_program *program, const pc_scalar *symbols);
/* About how many element operations a run takes, given each level's extent. */
double pc_tile_work(const pc_tile_program *program, const pc_scalar *symbols, const int64_t *extents);

/* Sets a machine up in aligned `memory`. Reductions take up to `width` lanes at once. */
pc_machine *pc_machine_start(void *memory, const pc_tile_program *program, const pc_cpu_call *call, int width);
/* Runs the tile whose first point is at `position`, which has an entry for each level. Loops that
 * are where the last tile left them are not run again. */
void pc_machine_run(pc_machine *machine, const int64_t *position, int rows, int lanes);

/* Computed values of PC_ACC, as many as a product has ready. */
typedef struct pc_sums {
    void *data;
    pc_class type;
    int64_t pitch;
    int rows, columns; /* at most PC_TILE columns */
} pc_sums;

/* Runs all tiles of a block, for a program whose last two levels span the rows and the lanes. */
void pc_machine_run_block(pc_machine *machine, const int64_t *position, const pc_sums *sums);

#endif
