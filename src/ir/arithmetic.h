/* The integer operations that C leaves undefined at their edges, as expressions define them. */
#ifndef PC_IR_ARITHMETIC_H
#define PC_IR_ARITHMETIC_H

#include <math.h>
#include <stdint.h>

/* Saturates, and takes NaN to 0. */
static inline int64_t pc_truncate(double x) {
    if (x >= 0x1p63)
        return INT64_MAX;
    if (x <= -0x1p63)
        return INT64_MIN;
    return isnan(x) ? 0 : (int64_t)x;
}

/* Rounds down. A divisor of 0 gives 0, and INT64_MIN / -1 wraps. */
static inline int64_t pc_floor_divide(int64_t a, int64_t b) {
    if (b == 0 || b == -1)
        return (int64_t)((uint64_t)a * (uint64_t)b);
    return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

/* Has the divisor's sign. A divisor of 0 gives 0. */
static inline int64_t pc_floor_remainder(int64_t a, int64_t b) {
    if (b == 0 || b == -1)
        return 0;
    int64_t rest = a % b;
    return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

#endif
