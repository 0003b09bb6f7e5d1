/* Tensors made up from a seed. These raise, and the arena holds what they give. */
#ifndef PC_TENSORIO_SEED_H
#define PC_TENSORIO_SEED_H

#include "ir/graph.h"
#include "ir/plan.h"

/* Of the tensor's type and shape: uniform in [low, high), rounded down unless the type is floating. Strings stay
 * empty. */
precast_value *pc_seed_uniform(pc_arena *arena, precast_tensor tensor, uint64_t seed, double low, double high);

/* As precast_seed_inputs. `run` and `reduce` both come here, so that what fails in one fails in the other. The
 * sizes that it guesses meet what `plan` requires, where it can find such sizes; `plan` may be NULL. */
void pc_seed_inputs(pc_arena *arena, const pc_ports *ports, const pc_plan *plan, const precast_tensor *shapes,
                    uint64_t seed, precast_value **inputs);

#endif
