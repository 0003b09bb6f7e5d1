#include "engine/codec.h"

static bool is_load(pc_expr x) {
    return x->op == PC_LOAD;
}

bool pc_step_is_complete(const pc_step *s) {
    int inputs = s->inputs.count;
    int outputs = s->outputs.count;
    switch (s->kind) {
    case PC_STEP_MAP:
    case PC_STEP_REQUIRE:
    case PC_STEP_LATE:
    case PC_STEP_CUSTOM:
        return true;
    case PC_STEP_MATMUL:
        return s->domain.rank == 3 && is_load(s->matmul.a) && is_load(s->matmul.b);
    case PC_STEP_CONV:
        return s->domain.rank == 3 && inputs == 2 && s->inputs.items[0]->shape.rank == s->conv.rank + 2 &&
               s->inputs.items[1]->shape.rank == s->conv.rank + 2;
    case PC_STEP_ATTENTION:
        return s->domain.rank == 4 && is_load(s->attention.q) && is_load(s->attention.k) && is_load(s->attention.v);
    case PC_STEP_SCATTER:
        return inputs == 1 && outputs == 1 && s->stores.count == 1;
    case PC_STEP_SCAN:
        return inputs == 1 && outputs == 1 && s->inputs.items[0]->shape.rank == 3;
    case PC_STEP_SORT:
        return inputs == 1 && outputs == 1 && s->inputs.items[0]->shape.rank == 2 &&
               s->outputs.items[0]->shape.rank == 2;
    case PC_STEP_COMPACT:
        return inputs == 1 && outputs == 2 && s->inputs.items[0]->shape.rank == 1;
    case PC_STEP_NMS:
        return inputs == 4 && outputs == 1 && s->inputs.items[0]->shape.rank == 3;
    case PC_STEP_FETCH:
        return inputs == s->symbols.count && inputs == s->fetch.offsets.count;
    case PC_STEP_COPY:
        return inputs == 1 && outputs == 1;
    case PC_STEP_IF:
        return s->branch.then.results.count == outputs && s->branch.otherwise.results.count == outputs;
    case PC_STEP_LOOP:
        return s->loop.parameters.count == inputs && s->loop.body.results.count == outputs && inputs <= outputs;
    }
    return false;
}
