/* Random numbers as expressions. */
#ifndef PC_OPS_RANDOM_H
#define PC_OPS_RANDOM_H

#include "ir/expr.h"

/* SplitMix64's mixing function. */
pc_expr pc_mix_bits(pc_expr x);

#endif
