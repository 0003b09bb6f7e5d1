/* Running a loop from the host, an iteration at a time. */
#include "run/loop.h"

pc_status pc_iterate(pc_loop_run *run, int64_t expected) {
    precast_context *context = run->context;
    pc_frame *frame = context->frame;
    const pc_body *body = run->stage->bodies[0];
    const pc_step *step = run->stage->tasks->step;
    const pc_loop *loop = &step->loop;
    pc_datum *datums = run->datums, *item = &datums[step->outputs.count];
    if (loop->iteration && loop->iteration->op == PC_SYMBOL)
        frame->symbols[loop->iteration->value.i].i = run->done;
    PC_TRY(pc_datums_write(context, step, &loop->parameters, datums));
    for (int i = loop->parameters.count; i < step->outputs.count; i++)
        if (body->computed[i])
            pc_stack_offer_top(frame, &datums[i], loop->body.results.items[i]);
    PC_TRY(pc_run_body(context, body));
    run->again = pc_value_of(frame, loop->again).i;
    for (int i = 0; i < step->outputs.count; i++) {
        const pc_tensor *result = loop->body.results.items[i], *output = step->outputs.items[i];
        if (i < loop->parameters.count) {
            datums[i] = pc_datum_read(context, result);
        } else if (output) {
            *item = pc_datum_read(context, result);
            PC_TRY(pc_blame(context, step, pc_stack_push(context, &datums[i], output->place, item, expected)));
            pc_datum_release(item);
        }
    }
    pc_release_tensors(frame, &body->releases);
    run->done++;
    return NULL;
}

pc_status pc_run_loop(precast_context *context, const pc_stage *stage) {
    const pc_step *step = stage->tasks->step;
    const pc_loop *loop = &step->loop;
    const pc_frame *frame = context->frame;
    pc_loop_run run = {.context = context,
                       .stage = stage,
                       .datums = &frame->datums[stage->first_datum],
                       .limit = pc_value_of(frame, loop->limit).i,
                       .again = pc_value_of(frame, loop->enter).i};
    for (int i = 0; i < loop->parameters.count; i++)
        run.datums[i] = pc_datum_read(context, step->inputs.items[i]);
    while (run.again && run.done < run.limit) {
        const int64_t before = run.done;
        PC_TRY(pc_check_cancelled(context));
        PC_TRY(pc_run_trips(&run));
        if (run.done == before)
            PC_TRY(pc_iterate(&run, pc_is_int(loop->again, 1) ? run.limit - run.done - 1 : 0));
    }
    for (int i = loop->parameters.count; !run.done && i < step->outputs.count; i++)
        if (step->outputs.items[i])
            PC_TRY(pc_stack_empty(context, step, step->outputs.items[i], &run.datums[i]));
    return pc_datums_write(context, step, &step->outputs, run.datums);
}
