#include "backend/cpu/isa.h"

#include <string.h>

const pc_isa *pc_usable_isa(int index) {
    const pc_isa *usable[3];
    int count = 0;
#ifdef __x86_64__
    /* Every processor with AVX2 and FMA also has F16C. */
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
        usable[count++] = &pc_isa_avx512;
    if (avx2)
        usable[count++] = &pc_isa_avx2;
#endif
    usable[count++] = &pc_isa_portable;
    return index >= 0 && index < count ? usable[index] : NULL;
}

pc_scalar pc_vector_get(pc_class type, const void *vector, int64_t index) {
    switch (type) {
    case PC_BOOL:
        return (pc_scalar){.i = ((const uint8_t *)vector)[index]};
    case PC_INT:
        return (pc_scalar){.i = ((const int64_t *)vector)[index]};
    case PC_F32:
        return (pc_scalar){.f = ((const float *)vector)[index]};
    default:
        return (pc_scalar){.f = ((const double *)vector)[index]};
    }
}

void pc_vector_set(pc_class type, void *vector, int64_t index, pc_scalar value) {
    switch (type) {
    case PC_BOOL:
        ((uint8_t *)vector)[index] = (uint8_t)value.i;
        break;
    case PC_INT:
        ((int64_t *)vector)[index] = value.i;
        break;
    case PC_F32:
        ((float *)vector)[index] = (float)value.f;
        break;
    default:
        ((double *)vector)[index] = value.f;
    }
}

void pc_decode(const pc_isa *isa, precast_dtype dtype, int count, void *vector, const void *stored) {
    if (isa->elements->decode[dtype]) {
        isa->elements->decode[dtype](count, vector, stored);
    } else if (pc_is_native(dtype)) {
        memcpy(vector, stored, (size_t)count * precast_dtype_size(dtype));
    } else {
        pc_class type = pc_class_of(dtype);
        for (int i = 0; i < count; i++)
            pc_vector_set(type, vector, i, pc_load_scalar(dtype, stored, i));
    }
}

void pc_encode(const pc_isa *isa, precast_dtype dtype, int count, void *stored, const void *vector) {
    if (isa->elements->encode[dtype]) {
        isa->elements->encode[dtype](count, stored, vector);
    } else if (pc_is_native(dtype) || dtype == PRECAST_BOOL) {
        memcpy(stored, vector, (size_t)count * precast_dtype_size(dtype));
    } else {
        pc_class type = pc_class_of(dtype);
        for (int i = 0; i < count; i++)
            pc_store_scalar(dtype, stored, i, pc_vector_get(type, vector, i));
    }
}
