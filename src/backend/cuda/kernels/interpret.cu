// Any map of the weights' preparation, from a list of instructions that tactics/interpret.c writes. One kernel serves
// every model, so the preparation costs a build next to nothing. Choosing an instruction costs more than doing it, so a
// thread does it for WIDTH *lanes*, a warp apart.
//
// The lanes' registers lie in shared memory. Each holds an i64, or a double for both floating classes: rounding a
// double's sum, product or quotient gives float's own.

struct alignas(16) Instruction {
    u8 operation;
    u8 encode, decode; // types: `a` becomes the bits of the first, and the result is read as the bits of the second
    u8 single;         // the result is rounded to float
    u8 to, a, b, c;    // the constants come first, then the registers
    i64 value;
};

struct Lanes {
    i64 values[WIDTH];
};

// Sets each lane of `to` to an expression of that lane's `i`.
#define EACH_LANE(to, expression) _Pragma("unroll") for (int i = 0; i < WIDTH; i++)(to).values[i] = (expression)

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
INLINE void encode(int type, Lanes &x) {
#define ENCODE(number, T)                                                                                              \
    case number:                                                                                                       \
        EACH_LANE(x, encoded<T>(x.values[i]));                                                                         \
        break;
    switch (type) { EACH_TYPE(ENCODE) }
}

INLINE void decode(int type, Lanes &x) {
#define DECODE(number, T)                                                                                              \
    case number:                                                                                                       \
        EACH_LANE(x, held(from_bits<T>(x.values[i])));                                                                 \
        break;
    switch (type) { EACH_TYPE(DECODE) }
}

template <typename T> INLINE void move(bool stores, T *elements, Lanes &x, const Lanes &guards, const Lanes &offsets) {
    if (!stores) {
        EACH_LANE(x, guards.values[i] ? elements[offsets.values[i]] : 0);
        return;
    }
#pragma unroll
    for (int i = 0; i < WIDTH; i++)
        if (guards.values[i])
            elements[offsets.values[i]] = (T)x.values[i];
}

INLINE void move_bits(bool stores, void *tensor, int bytes, Lanes &x, const Lanes &guards, const Lanes &offsets) {
    if (bytes == 4)
        move(stores, (u32 *)tensor, x, guards, offsets);
    else if (bytes == 2)
        move(stores, (u16 *)tensor, x, guards, offsets);
    else if (bytes == 1)
        move(stores, (u8 *)tensor, x, guards, offsets);
    else
        move(stores, (i64 *)tensor, x, guards, offsets);
}

// Leaves the result in `first`.
INLINE void compute(int operation, Lanes &first, const Lanes &second, const Lanes &third) {
#define CASE(name, expression)                                                                                         \
    case name:                                                                                                         \
        EACH_LANE(first, [](i64 a, i64 b, i64 c, double x, double y) -> i64 {                                          \
            return expression;                                                                                         \
        }(first.values[i], second.values[i], third.values[i], real(first.values[i]), real(second.values[i])));         \
        break;
    switch (operation) {
        CASE(SELECT, a ? b : c)
        CASE(TO_REAL, held((double)a))
        CASE(TO_SINGLE, held((float)a))
        CASE(TRUNCATE, truncated(x))
        CASE(ADD, wrapping_sum(a, b))
        CASE(MULTIPLY, wrapping_product(a, b))
        CASE(DIVIDE, floor_quotient(a, b))
        CASE(REMAINDER, floor_remainder(a, b))
        CASE(LEAST, minimum(a, b))
        CASE(GREATEST, maximum(a, b))
        CASE(ABSOLUTE, a < 0 ? negated(a) : a)
        CASE(EQUAL, a == b)
        CASE(LESS, a < b)
        CASE(NOT, !a)
        CASE(AND, a & b)
        CASE(OR, a | b)
        CASE(XOR, a ^ b)
        CASE(SHIFT_LEFT, shifted_left(a, b))
        CASE(SHIFT_RIGHT, shifted_right(a, b))
        CASE(REAL_ADD, held(x + y))
        CASE(REAL_SUBTRACT, held(x - y))
        CASE(REAL_MULTIPLY, held(x * y))
        CASE(REAL_DIVIDE, held(x / y))
        CASE(REAL_LEAST, held(minimum(x, y)))
        CASE(REAL_GREATEST, held(maximum(x, y)))
        CASE(REAL_ABSOLUTE, held(fabs(x)))
        CASE(REAL_EQUAL, x == y)
        CASE(REAL_LESS, x < y)
        CASE(REAL_AT_MOST, x <= y)
        CASE(REAL_NEGATE, held(-x))
        CASE(REAL_FLOOR, held(floor(x)))
        CASE(REAL_CEIL, held(ceil(x)))
        CASE(REAL_ROUND, held(rint(x)))
        CASE(REAL_ROOT, held(sqrt(x)))
    }
}

INLINE Lanes exchange(const Lanes &x, int distance) {
    static_assert(WIDTH == 4);
    Lanes other;
    if (distance < WARP)
        EACH_LANE(other, __shfl_xor_sync(ALL_LANES, x.values[i], distance));
    else
        EACH_LANE(other, distance == WARP ? x.values[i ^ 1] : x.values[i ^ 2]);
    return other;
}

// Shared memory has the tensors' addresses, the constants, and then each warp's registers.
struct Machine {
    void **tensors;
    i64 *constants, *registers;
    int constant_count;

    INLINE explicit Machine(const Step &s) : constant_count((int)s.constants) {
        tensors = (void **)shared_memory();
        constants = (i64 *)(tensors + TENSORS);
        registers =
            constants + constant_count + threadIdx.x / WARP * (int)s.registers * WIDTH * WARP + threadIdx.x % WARP;
    }

    INLINE i64 *place_of(int number) const {
        return registers + (number - constant_count) * WIDTH * WARP;
    }

    INLINE Lanes read(int number) const {
        const bool is_constant = number < constant_count;
        const i64 *place = is_constant ? constants + number : place_of(number);
        const int stride = is_constant ? 0 : WARP;
        Lanes x;
        EACH_LANE(x, place[i * stride]);
        return x;
    }

    INLINE void write(int number, const Lanes &x) const {
#pragma unroll
        for (int i = 0; i < WIDTH; i++)
            place_of(number)[i * WARP] = x.values[i];
    }

    // Gives the number of the next instruction. For a load or a store, `b` is the guard and `c` the offset; `value` has
    // the tensor, and above it the bytes of an element.
    INLINE int execute(const Instruction &now, int next) const {
        Lanes a = read(now.a);
        const Lanes b = read(now.b), c = read(now.c);
        if (now.encode)
            encode(now.encode, a);
        if (now.operation == REPEAT)
            return a.values[0] < b.values[0] ? (int)now.value : next;
        if (now.operation == LOAD || now.operation == STORE)
            move_bits(now.operation == STORE, tensors[now.value & 0xff], (int)now.value >> 8, a, b, c);
        else if (now.operation == EXCHANGE)
            a = exchange(a, (int)now.value);
        else
            compute(now.operation, a, b, c);
        if (now.operation == STORE)
            return next;
        if (now.decode)
            decode(now.decode, a);
        if (now.single)
            EACH_LANE(a, held((float)real(a.values[i])));
        write(now.to, a);
        return next;
    }
};

INLINE void run(const Step &s) {
    const Instruction *code = (const Instruction *)s.code;
    const Machine machine(s);
    wait_for_previous();
    if (threadIdx.x == 0) {
        void *const tensors[TENSORS] = {s.t0, s.t1, s.t2,  s.t3,  s.t4,  s.t5,  s.t6,  s.t7,
                                        s.t8, s.t9, s.t10, s.t11, s.t12, s.t13, s.t14, s.t15};
#pragma unroll
        for (int i = 0; i < TENSORS; i++)
            machine.tensors[i] = tensors[i];
    }
    for (int i = threadIdx.x; i < s.constants; i += blockDim.x)
        machine.constants[i] = code[i].value;
    __syncthreads();

    // All lanes of a warp take the same branches. Those past the end repeat the last one's work.
    const i64 warp = ((i64)blockIdx.x * blockDim.x + threadIdx.x) / WARP;
    for (i64 first = warp * WIDTH * WARP; first < s.lanes; first += (i64)gridDim.x * blockDim.x * WIDTH) {
        Lanes numbers;
        EACH_LANE(numbers, minimum<i64>(first + i * WARP + threadIdx.x % WARP, s.lanes - 1));
        machine.write(machine.constant_count, numbers);
        for (int next = machine.constant_count; next < s.instructions;) {
            const Instruction now = code[next];
            next = machine.execute(now, next + 1);
        }
    }
}
