/* The device's memory, which is the host's, and tensor maps over it. New memory holds NaNs, and an
 * allocation is followed by a page that faults. */
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "emulator.h"

enum { PAGE = 4096, GRANULE = 64 << 10, MOST_POISONED = 64 << 20 };

// NOLINTBEGIN(performance-no-int-to-ptr): the driver's device addresses are integers

static size_t round_up(size_t size, size_t unit) {
    return (size + unit - 1) / unit * unit;
}

static char *reserve(void *at, size_t size) {
    char *start = mmap(at, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | (at ? MAP_FIXED : 0), -1, 0);
    return start == MAP_FAILED ? NULL : start;
}

static void commit(char *start, size_t size) {
    mprotect(start, size, PROT_READ | PROT_WRITE);
    memset(start, 0xff, size < MOST_POISONED ? size : MOST_POISONED);
}

static const size_t TOTAL_BYTES = (size_t)16 << 30;
static atomic_size_t used_bytes;

static bool take_memory(size_t size) {
    if (size > TOTAL_BYTES)
        return false;
    if (atomic_fetch_add(&used_bytes, size) + size <= TOTAL_BYTES)
        return true;
    atomic_fetch_sub(&used_bytes, size);
    return false;
}

CUresult cuMemGetInfo(size_t *free, size_t *total) {
    *total = TOTAL_BYTES;
    *free = TOTAL_BYTES - atomic_load(&used_bytes);
    return CUDA_SUCCESS;
}

/* The page before the data holds the size of the whole. */
CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize) {
    size_t size = round_up(bytesize, 256), whole = round_up(size, PAGE) + (size_t)2 * PAGE;
    char *start = !bytesize || bytesize > TOTAL_BYTES || !take_memory(whole) ? NULL : reserve(NULL, whole);
    if (!start)
        return bytesize ? CUDA_ERROR_OUT_OF_MEMORY : CUDA_ERROR_INVALID_VALUE;
    commit(start, whole - PAGE);
    memcpy(start, &whole, sizeof whole);
    *dptr = (CUdeviceptr)(start + whole - PAGE - size);
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr dptr) {
    size_t *start = (size_t *)(dptr / PAGE * PAGE - PAGE);
    if (dptr) {
        atomic_fetch_sub(&used_bytes, *start);
        munmap(start, *start);
    }
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned Flags) {
    (void)Flags;
    CUdeviceptr address = 0;
    CUresult result = cuMemAlloc(&address, bytesize);
    *pp = (void *)address;
    return result;
}

CUresult cuMemFreeHost(void *p) {
    return cuMemFree((CUdeviceptr)p);
}

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *prop,
                                       CUmemAllocationGranularity_flags option) {
    (void)prop, (void)option;
    *granularity = GRANULE;
    return CUDA_SUCCESS;
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr addr,
                             unsigned long long flags) {
    (void)alignment, (void)addr, (void)flags;
    *ptr = size % GRANULE ? 0 : (CUdeviceptr)reserve(NULL, size);
    return *ptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size) {
    return munmap((void *)ptr, size) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

/* Shared memory, so that it can lie behind several addresses. */
typedef struct pages {
    char *start;
    size_t size;
    int maps;
    bool released;
} pages;

typedef struct mapping {
    struct mapping *next;
    char *start;
    pages *pages;
} mapping;

static mapping *mappings;

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *prop,
                     unsigned long long flags) {
    (void)prop, (void)flags;
    if (size % GRANULE || !take_memory(size))
        return size % GRANULE ? CUDA_ERROR_INVALID_VALUE : CUDA_ERROR_OUT_OF_MEMORY;
    pages *made = malloc(sizeof *made);
    *made = (pages){mmap(NULL, size, PROT_NONE, MAP_SHARED | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0), size};
    commit(made->start, size);
    *handle = (CUmemGenericAllocationHandle)made;
    return CUDA_SUCCESS;
}

static void free_if_unused(pages *p) {
    if (p->maps || !p->released)
        return;
    atomic_fetch_sub(&used_bytes, p->size);
    munmap(p->start, p->size);
    free(p);
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
    pthread_mutex_lock(&device_lock);
    ((pages *)handle)->released = true;
    free_if_unused((pages *)handle);
    pthread_mutex_unlock(&device_lock);
    return CUDA_SUCCESS;
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags) {
    pages *p = (pages *)handle;
    if (ptr % PAGE || offset || flags || size != p->size ||
        mremap(p->start, 0, size, MREMAP_MAYMOVE | MREMAP_FIXED, (void *)ptr) == MAP_FAILED)
        return CUDA_ERROR_INVALID_VALUE;
    mprotect((void *)ptr, size, PROT_NONE);
    mapping *added = malloc(sizeof *added);
    pthread_mutex_lock(&device_lock);
    *added = (mapping){mappings, (char *)ptr, p};
    mappings = added;
    p->maps++;
    pthread_mutex_unlock(&device_lock);
    return CUDA_SUCCESS;
}

/* An arena lets go of its pages' handle once they are mapped. Weights keep theirs, to share. */
void hide_arenas(bool hidden) {
    for (const mapping *m = mappings; m; m = m->next)
        if (m->pages->released)
            mprotect(m->start, m->pages->size, hidden ? PROT_NONE : PROT_READ | PROT_WRITE);
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count) {
    (void)desc, (void)count;
    return mprotect((void *)ptr, size, PROT_READ | PROT_WRITE) ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size) {
    pthread_mutex_lock(&device_lock);
    for (mapping **link = &mappings; *link;) {
        mapping *m = *link;
        if ((CUdeviceptr)m->start - ptr < size) {
            *link = m->next;
            m->pages->maps--;
            free_if_unused(m->pages);
            free(m);
        } else {
            link = &m->next;
        }
    }
    pthread_mutex_unlock(&device_lock);
    return reserve((void *)ptr, size) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

// NOLINTEND(performance-no-int-to-ptr)

/* ---- Tensor maps, with the limits that the driver documents ---- */

_Static_assert(sizeof(emulator_tensor_map) <= sizeof(CUtensorMap), "a map must fit");

static int element_bytes(CUtensorMapDataType type) {
    switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8:
        return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT16:
    case CU_TENSOR_MAP_DATA_TYPE_BFLOAT16:
        return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT64:
    case CU_TENSOR_MAP_DATA_TYPE_INT64:
    case CU_TENSOR_MAP_DATA_TYPE_FLOAT64:
        return 8;
    default:
        return 4;
    }
}

static bool describe(emulator_tensor_map *map, CUtensorMapDataType type, unsigned rank, void *base,
                     const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *steps,
                     CUtensorMapSwizzle swizzle, unsigned row) {
    *map = (emulator_tensor_map){.base = base,
                                 .rank = (unsigned char)rank,
                                 .element_bytes = (unsigned char)element_bytes(type),
                                 .swizzle_bytes = (unsigned char)(swizzle ? 16 << swizzle : 0),
                                 .rounds_to_tf32 = type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32};
    unsigned row_bytes = row * map->element_bytes;
    bool valid = rank >= 1 && rank <= 5 && (uintptr_t)map % 64 == 0 && base && (uintptr_t)base % 16 == 0 &&
                 row_bytes % 16 == 0 && (!swizzle || row_bytes <= map->swizzle_bytes);
    for (unsigned i = 0; i < rank && valid; i++) {
        map->sizes[i] = sizes[i];
        map->strides[i] = i ? strides[i - 1] : map->element_bytes;
        map->steps[i] = (unsigned char)steps[i];
        valid = sizes[i] >= 1 && sizes[i] <= 1ull << 32 && steps[i] >= 1 && steps[i] <= 8 &&
                (!i || (strides[i - 1] % 16 == 0 && strides[i - 1] < 1ull << 40));
    }
    return valid;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *tensorMap, CUtensorMapDataType tensorDataType, cuuint32_t tensorRank,
                                void *globalAddress, const cuuint64_t *globalDim, const cuuint64_t *globalStrides,
                                const cuuint32_t *boxDim, const cuuint32_t *elementStrides,
                                CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                                CUtensorMapL2promotion l2Promotion, CUtensorMapFloatOOBfill oobFill) {
    (void)l2Promotion;
    emulator_tensor_map *map = (emulator_tensor_map *)tensorMap;
    bool valid = !interleave && !oobFill &&
                 describe(map, tensorDataType, tensorRank, globalAddress, globalDim, globalStrides, elementStrides,
                          swizzle, boxDim[0]);
    for (unsigned i = 0; i < tensorRank && valid; i++) {
        map->box[i] = (unsigned short)boxDim[i];
        valid = boxDim[i] >= 1 && boxDim[i] <= 256;
    }
    return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuTensorMapEncodeIm2col(CUtensorMap *tensorMap, CUtensorMapDataType tensorDataType, cuuint32_t tensorRank,
                                 void *globalAddress, const cuuint64_t *globalDim, const cuuint64_t *globalStrides,
                                 const int *pixelBoxLowerCorner, const int *pixelBoxUpperCorner,
                                 cuuint32_t channelsPerPixel, cuuint32_t pixelsPerColumn,
                                 const cuuint32_t *elementStrides, CUtensorMapInterleave interleave,
                                 CUtensorMapSwizzle swizzle, CUtensorMapL2promotion l2Promotion,
                                 CUtensorMapFloatOOBfill oobFill) {
    (void)l2Promotion;
    emulator_tensor_map *map = (emulator_tensor_map *)tensorMap;
    bool valid = !interleave && !oobFill && tensorRank >= 3 && channelsPerPixel <= 256 && pixelsPerColumn <= 1024 &&
                 describe(map, tensorDataType, tensorRank, globalAddress, globalDim, globalStrides, elementStrides,
                          swizzle, channelsPerPixel);
    map->im2col = true;
    map->box[0] = (unsigned short)channelsPerPixel;
    map->box[1] = (unsigned short)pixelsPerColumn;
    int reach = tensorRank == 3 ? 1 << 15 : tensorRank == 4 ? 128 : 16;
    for (unsigned i = 0; i + 2 < tensorRank && valid; i++) {
        int lower = pixelBoxLowerCorner[i], upper = pixelBoxUpperCorner[i];
        map->lower[i] = (short)lower;
        map->upper[i] = (short)upper;
        valid = lower >= -reach && lower < reach && upper >= -reach && upper < reach;
    }
    return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}
