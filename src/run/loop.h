/* Running a loop: loop.c takes one iteration at a time, and trips.c leaves many to the device. */
#ifndef PC_RUN_LOOP_H
#define PC_RUN_LOOP_H

#include "run/context.h"

/* A loop under way. Its stage's datums are its outputs so far, and then one for a result on its way to a stack. */
typedef struct pc_loop_run {
    precast_context *context;
    const pc_stage *stage;
    pc_datum *datums;
    int64_t done, limit;
    bool again;
} pc_loop_run;

/* loop.c */
PC_MUST_USE pc_status pc_run_loop(precast_context *context, const pc_stage *stage);
/* One iteration, after which the stacks should have room for `expected` more. */
PC_MUST_USE pc_status pc_iterate(pc_loop_run *run, int64_t expected);

/* stack.c. A stack is a datum with a first axis of iterations; zeroed, it has had none. */
PC_MUST_USE pc_status pc_stack_push(precast_context *context, pc_datum *stack, pc_place place, const pc_datum *item,
                                    int64_t expected);
/* Lets the next iteration's kernel write its result straight onto the stack. */
void pc_stack_offer_top(pc_frame *frame, const pc_datum *stack, const pc_tensor *result);
/* What a stacked output is after no iteration. */
PC_MUST_USE pc_status pc_stack_empty(precast_context *context, const pc_step *loop, const pc_tensor *output,
                                     pc_datum *stack);

/* trips.c */
/* Has the device run some iterations by itself, or none if the next needs the host. */
PC_MUST_USE pc_status pc_run_trips(pc_loop_run *run);

#endif
