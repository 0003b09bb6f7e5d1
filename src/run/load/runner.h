/* Inside a runner: each plan as a *routine*, whose blocks are lists of stages. A stage is a segment of
 * kernel steps, a batch of fetches or of requirements, or one other step that the host directs. */
#ifndef PC_RUN_LOAD_RUNNER_H
#define PC_RUN_LOAD_RUNNER_H

#include "backend/cpu/cpu.h"
#include "eval/eval.h"
#include "run/gate.h"
#include "run/load/formulas.h"
#include "run/load/residence.h"
#include "run/run.h"

/* A tactic that this machine can run. */
typedef struct pc_choice {
    const pc_tactic *tactic;
    const pc_executable **code; /* by launch */
} pc_choice;

/* A tensor that a hook may be shown, as a node's input or output. */
typedef struct pc_tap {
    precast_hook_point point;
    int node;
    const pc_tensor *tensor;
    int local; /* its index in the segment's locals, or -1 */
} pc_tap;

/* A step made ready. */
typedef struct pc_task {
    const pc_step *step;
    int index; /* among all tasks of the runner */
    PC_VEC(pc_tap) taps;
    /* A kernel step: the ids of the tensors that it reads or writes, the indices of those that are local,
     * and the positions of the tasks of its segment whose results it reads. */
    pc_ints touched, locals, needs;
    union {
        const pc_cpu_kernel *cpu;  /* a kernel step on the CPU or the mirror */
        PC_VEC(pc_choice) choices; /* a kernel step on a GPU */
        int condition;             /* a requirement or an if: its register */
        const pc_model *model;     /* a late step */
        const precast_custom_op *custom;
    };
} pc_task;

/* A tensor that a segment writes. */
typedef struct pc_written {
    int id;
    int elements; /* a register: its capacity if it is local, else its true count */
    int element_bytes;
    int first, last; /* local: the positions of the tasks that write it and that last read it */
    int output;      /* lasting: the model's output that it is, or -1 */
} pc_written;

typedef struct pc_segment {
    int index; /* in the runner */
    pc_place place;
    bool launches; /* its tasks have tactics, not CPU kernels */
    bool direct;   /* never recorded */
    bool branches; /* enough of its tasks are independent to try them side by side */
    PC_VEC(pc_written) locals, lasting;

    pc_ints key; /* registers whose values fix its tactics, grids and offsets */
    pc_slots slots;
    pc_ints sources; /* by slot: a register, or the complement of a tensor's id */
    int first_slot;  /* in a context's block; a multiple of PC_MAP_SLOTS */
    int most_maps;   /* that any choice of its tactics has in the block */
} pc_segment;

typedef struct pc_body pc_body;

typedef struct pc_stage {
    pc_step_kind kind; /* PC_STEP_MAP for a segment */
    pc_task *tasks;
    int task_count;
    pc_formulas formulas; /* of a segment, of requirements, or of an if's condition */
    pc_segment *segment;
    pc_body *bodies[2];
    /* Of a loop that the device can run by itself: its body's one segment. Otherwise NULL. */
    const struct pc_stage *trip;
    int first_datum;  /* in its frame: room for the values that it has in hand */
    pc_ints releases; /* the ids of the tensors whose last use this is */
} pc_stage;

struct pc_body {
    const pc_block *block;
    PC_VEC(pc_stage) stages;
    pc_ints releases; /* its own tensors that are still held at its end */
    bool *computed;   /* by result: one of its own segments writes it */
};

/* The registers of an input's or output's dims. */
typedef struct pc_edge {
    const pc_tensor *tensor;
    int dims[PRECAST_MAX_RANK];
    bool used; /* an input whose elements are read */
} pc_edge;

typedef struct pc_routine {
    pc_plan *plan;
    pc_body main;
    pc_registers registers;
    void **constants;         /* by tensor id: the address in its place */
    const pc_step **definers; /* by symbol; NULL for an input's axis */
    pc_ints axes;             /* the symbols that are inputs' axes */
    pc_formulas entry, exit;  /* for `inputs` and `assumption`, and for `outputs` */
    pc_edge *inputs, *outputs;
    int assumption;
    int seed;        /* the symbol that takes a run's seed, or -1 */
    int apart;       /* the symbol with `is_apart`, or -1 */
    pc_ints updated; /* by output: the input that it updates, or -1 */
    int datum_count;
    const pc_step *host_step; /* one that keeps a run out of a caller's graph, or NULL */
} pc_routine;

/* A task on the CPU that reads named weights. Its kernel may keep a packed copy, so a swap prepares it again. */
typedef struct pc_weight_reader {
    pc_task *task;
    const pc_plan *plan;
    pc_ints weights; /* their indices */
    pc_arena arena;  /* of the kernel */
} pc_weight_reader;

struct pc_runner {
    pc_arena arena;
    pc_program *program;
    const precast_options *options;
    pc_device *device;
    pc_stats *stats;
    pc_monitor *monitor;
    pc_eval_setup eval;
    atomic_llong *seeds_drawn; /* by all contexts, so far */
    atomic_bool *widened;      /* a plan has overflowed, and the wide one serves in its place */

    pc_residence *residence; /* NULL with no constant on a device */
    pc_gate *gate;
    PC_VEC(pc_weight_reader *) weight_readers;
    size_t weight_bytes;
    pc_executable **kernels; /* by index, loaded on first use by a routine */
    PC_VEC(pc_executable *) library_calls;

    pc_routine *routines; /* by plan */
    int segment_count, task_count, slot_count;
    int most_fetched;   /* values in one stage */
    int most_operands;  /* inputs and outputs of one late or custom step */
    bool has_wide_plan; /* it is the last */
    bool needs_seed;    /* a plan has a symbol for it, or a late step */
};

/* What loading one routine has in hand. Everything that takes it raises. */
typedef struct pc_loader {
    pc_runner *runner;
    pc_routine *routine;
    pc_arena *scratch;
    pc_tensors *reads, *writes; /* by task, from the routine's first */
    int first_task;
    int *outputs; /* by tensor id: the first output that it is, or -1 */
    int *writers; /* by tensor id: the index of the last task that writes it */
    int *marks;   /* by tensor id: for any one function's use */
    int *locals;  /* by tensor id: its index in its segment's locals, or -1 */
} pc_loader;

static inline const pc_tensors *pc_task_reads(const pc_loader *loader, const pc_task *task) {
    return &loader->reads[task->index - loader->first_task];
}

static inline const pc_tensors *pc_task_writes(const pc_loader *loader, const pc_task *task) {
    return &loader->writes[task->index - loader->first_task];
}

/* routine.c: fills a routine whose plan is set. */
void pc_load_routine(pc_runner *runner, pc_routine *routine, pc_arena *scratch);
/* segment.c: fills a stage of kernel steps. */
void pc_load_segment(pc_loader *loader, pc_stage *stage);
/* constants.c: gives every routine's constants their addresses; prepares a kernel step for the CPU. */
void pc_load_constants(pc_runner *runner, pc_arena *scratch);
void pc_load_cpu_task(pc_loader *loader, pc_task *task);
/* pc_cpu_prepare, but into an arena other than the plan's. */
const pc_cpu_kernel *pc_prepare_apart(pc_arena *arena, const pc_plan *plan, const pc_step *step, bool reused);
/* hooks.c: finds what each task of a loaded routine can show. */
void pc_load_taps(pc_loader *loader);

#endif
