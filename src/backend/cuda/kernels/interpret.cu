// Any map of the weights' preparation, from a list of instructions that tactics/interpret.c writes. One kernel serves
// every model, so the preparation costs a build next to nothing. It is bound by its own overhead, which is still far
// below the time of a copy from the host.
//
// A thread's registers lie in shared memory. Each holds an i64, or a double for both floating classes: rounding a
// double's sum, product or quotient gives float's own.

struct alignas(16) Instruction {
    u8 operation;
    u8 encode, decode; // types: `a` becomes the bits of the first, and the result is read as the bits of the second
    u8 single;         // the result is rounded to float
    u8 to, a, b, c;    // registers
    i64 value;
};

// By ONNX's numbers.
#define EACH_TYPE(X)                                                                                                   \
    X(1, f32)                                                                                                          \
    X(2, u8) X(3, i8) X(4, u16) X(5, i16) X(6, i32) X(9, boolean) X(10, f16) X(12, u32) X(16, bf16) X(21, u4) X(22, i4)

INLINE double real(i64 x) {
    return reinterpret<double>(x);
}

template <typename T> INLINE i64 held(T x) {
    if constexpr (is_same<T, float> || is_same<T, double>)
        return reinterpret<i64>((double)x);
    else
        return x;
}

template <typename T> INLINE i64 encoded(i64 x) {
    if constexpr (is_same<ClassOf<T>, float>)
        return bits_of<T>((float)real(x));
    else
        return bits_of<T>(x);
}

// The types of 64 bits are held as they are stored.
INLINE i64 encode(int type, i64 x) {
#define ENCODE(number, T)                                                                                              \
    case number:                                                                                                       \
        return encoded<T>(x);
    switch (type) { EACH_TYPE(ENCODE) }
    return x;
}

INLINE i64 decode(int type, i64 bits) {
#define DECODE(number, T)                                                                                              \
    case number:                                                                                                       \
        return held(from_bits<T>(bits));
    switch (type) { EACH_TYPE(DECODE) }
    return bits;
}

INLINE i64 load_bits(const void *address, int bytes) {
    return bytes == 4   ? *(const u32 *)address
           : bytes == 2 ? *(const u16 *)address
           : bytes == 1 ? *(const u8 *)address
                        : *(const i64 *)address;
}

INLINE void store_bits(void *address, int bytes, i64 bits) {
    if (bytes == 2)
        *(u16 *)address = (u16)bits;
    else if (bytes == 4)
        *(u32 *)address = (u32)bits;
    else if (bytes == 1)
        *(u8 *)address = (u8)bits;
    else
        *(i64 *)address = bits;
}

INLINE i64 compute(int operation, i64 a, i64 b, i64 c) {
    const double x = real(a), y = real(b);
    // clang-format off
    switch (operation) {
    case SELECT: return a ? b : c;
    case TO_REAL: return held((double)a);
    case TO_SINGLE: return held((float)a);
    case TRUNCATE: return truncated(x);
    case ADD: return wrapping_sum(a, b);
    case MULTIPLY: return wrapping_product(a, b);
    case DIVIDE: return floor_quotient(a, b);
    case REMAINDER: return floor_remainder(a, b);
    case LEAST: return minimum(a, b);
    case GREATEST: return maximum(a, b);
    case ABSOLUTE: return a < 0 ? negated(a) : a;
    case EQUAL: return a == b;
    case LESS: return a < b;
    case NOT: return !a;
    case AND: return a & b;
    case OR: return a | b;
    case XOR: return a ^ b;
    case SHIFT_LEFT: return shifted_left(a, b);
    case SHIFT_RIGHT: return shifted_right(a, b);
    case REAL_ADD: return held(x + y);
    case REAL_SUBTRACT: return held(x - y);
    case REAL_MULTIPLY: return held(x * y);
    case REAL_DIVIDE: return held(x / y);
    case REAL_LEAST: return held(minimum(x, y));
    case REAL_GREATEST: return held(maximum(x, y));
    case REAL_ABSOLUTE: return held(fabs(x));
    case REAL_EQUAL: return x == y;
    case REAL_LESS: return x < y;
    case REAL_AT_MOST: return x <= y;
    case REAL_NEGATE: return held(-x);
    case REAL_FLOOR: return held(floor(x));
    case REAL_CEIL: return held(ceil(x));
    case REAL_ROUND: return held(rint(x));
    case REAL_ROOT: return held(sqrt(x));
    default: return a;
    }
    // clang-format on
}

INLINE void run(const Step &s) {
    void *const tensors[] = {s.t0, s.t1, s.t2,  s.t3,  s.t4,  s.t5,  s.t6,  s.t7,
                             s.t8, s.t9, s.t10, s.t11, s.t12, s.t13, s.t14, s.t15};
    const Instruction *code = (const Instruction *)s.code;
    const int threads = blockDim.x;
    wait_for_previous();
    i64 *registers = (i64 *)shared_memory() + threadIdx.x;
    for (int i = 0; i < s.constants; i++)
        registers[code[i].to * threads] = code[i].value;

    // The threads of a warp take the same branches, but for the last points.
    for (i64 thread = (i64)blockIdx.x * threads + threadIdx.x; thread < s.threads; thread += (i64)gridDim.x * threads) {
        registers[0] = thread;
        for (int next = (int)s.constants; next < s.instructions;) {
            const Instruction now = code[next++];
            i64 a = registers[now.a * threads], result;
            const i64 b = registers[now.b * threads], c = registers[now.c * threads];
            if (now.encode)
                a = encode(now.encode, a);
            if (now.operation == LOAD || now.operation == STORE) {
                // `b` is the guard and `c` the offset; `value` has the tensor, and above it the bytes of an element.
                const int bytes = (int)(now.value >> 8);
                char *address = (char *)tensors[now.value & 0xff] + c * bytes;
                if (now.operation == STORE) {
                    if (b)
                        store_bits(address, bytes, a);
                    continue;
                }
                result = b ? load_bits(address, bytes) : 0;
            } else if (now.operation == REPEAT) {
                next = a < b ? (int)now.value : next;
                continue;
            } else if (now.operation == EXCHANGE) {
                result = __shfl_xor_sync(ALL_LANES, a, (int)now.value);
            } else {
                result = compute(now.operation, a, b, c);
            }
            if (now.decode)
                result = decode(now.decode, result);
            registers[now.to * threads] = now.single ? held((float)real(result)) : result;
        }
    }
}
