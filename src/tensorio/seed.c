#include "tensorio/seed.h"

#include <string.h>

#include "ir/dtype.h"
#include "ir/value.h"
#include "tensorio/sizes.h"

/* SplitMix64, as a number in [0, 1). */
static double next_uniform(uint64_t *state) {
    uint64_t z = *state += 0x9e3779b97f4a7c15U;
    z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9U;
    z = (z ^ z >> 27) * 0x94d049bb133111ebU;
    return (double)((z ^ z >> 31) >> 11) * 0x1p-53;
}

precast_value *pc_seed_uniform(pc_arena *arena, precast_tensor tensor, uint64_t seed, double low, double high) {
    tensor.device = PRECAST_HOST;
    tensor.data = NULL;
    precast_value *value = pc_make_value(arena, &tensor);
    int64_t count = tensor.dtype == PRECAST_STRING ? 0 : pc_tensor_elements(&tensor);
    for (int64_t i = 0; i < count; i++) {
        double x = low + (high - low) * next_uniform(&seed);
        pc_store_scalar(tensor.dtype, value->tensor.data, i,
                        pc_is_float(tensor.dtype) ? (pc_scalar){.f = x} : (pc_scalar){.i = (int64_t)x});
    }
    return value;
}

/* Integers are often indices, for which 0 and 1 are safest. A mask lets everything through. */
static precast_value *seed_port(pc_arena *arena, const precast_port *port, precast_tensor tensor, uint64_t seed) {
    tensor.dtype = port->dtype;
    if (strcasestr(port->name, "mask"))
        return pc_seed_uniform(arena, tensor, seed, 1, 1);
    if (pc_is_float(port->dtype))
        return pc_seed_uniform(arena, tensor, seed, -1, 1);
    return pc_seed_uniform(arena, tensor, seed, 0, port->dtype == PRECAST_UINT8 ? 256 : 2);
}

void pc_seed_inputs(pc_arena *arena, const pc_ports *ports, const pc_plan *plan, const precast_tensor *shapes,
                    uint64_t seed, precast_value **inputs) {
    precast_tensor *known = PC_ARRAY(arena, precast_tensor, ports->count);
    bool *wanted = PC_ARRAY(arena, bool, ports->count);
    for (int i = 0; i < ports->count; i++) {
        const precast_port *port = &ports->items[i];
        known[i] = inputs[i] && inputs[i]->kind == PRECAST_TENSOR ? inputs[i]->tensor : shapes[i];
        wanted[i] = !inputs[i] && port->dtype != PRECAST_UNDEFINED && !(port->optional && known[i].rank < 0);
    }
    pc_guess_shapes(arena, ports, plan, wanted, known);
    for (int i = 0; i < ports->count; i++) {
        const precast_port *port = &ports->items[i];
        if (!wanted[i])
            continue;
        precast_value *value = seed_port(arena, port, known[i], seed << 32 ^ (uint64_t)i), *sequence;
        if (port->kind == PRECAST_SEQUENCE) {
            pc_check(precast_value_create_sequence(&value, 1, &sequence));
            value = pc_hold_value(arena, sequence);
        }
        inputs[i] = value;
    }
}
