/* A GPU's memory: allocations, and pages mapped into reserved addresses. */
#include "backend/cuda/driver/gpu.h"

static pc_status allocate(pc_device *device, pc_memory_kind kind, size_t size, void **address) {
    *address = NULL;
    size = PC_MAX(size, 1);
    if (kind == PC_MEMORY_PINNED)
        return PC_CUDA(device, cuMemHostAlloc, address, size, CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP);
    CUdeviceptr pointer = 0;
    PC_TRY(pc_annotate(PC_CUDA(device, cuMemAlloc, &pointer, size), "allocating %zu bytes", size));
    *address = pc_address_of(pointer);
    return NULL;
}

static void release(pc_device *device, pc_memory_kind kind, void *address) {
    if (address && kind == PC_MEMORY_PINNED)
        PC_CUDA_RELEASE(device, cuMemFreeHost, address);
    else if (address)
        PC_CUDA_RELEASE(device, cuMemFree, pc_device_pointer(address));
}

static pc_status free_memory(pc_device *device, size_t *bytes) {
    size_t total = 0;
    return PC_CUDA(device, cuMemGetInfo, bytes, &total);
}

static pc_status reserve(pc_device *device, size_t size, void **address) {
    CUdeviceptr pointer = 0;
    PC_TRY(PC_CUDA(device, cuMemAddressReserve, &pointer, size, 0, 0, 0));
    *address = pc_address_of(pointer);
    return NULL;
}

static void unreserve(pc_device *device, void *address, size_t size) {
    PC_CUDA_RELEASE(device, cuMemAddressFree, pc_device_pointer(address), size);
}

static void unmap(pc_device *device, void *address, size_t size) {
    PC_CUDA_RELEASE(device, cuMemUnmap, pc_device_pointer(address), size);
}

static CUmemLocation location_of(const pc_device *device) {
    return (CUmemLocation){.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device->ordinal};
}

static pc_status create_pages(pc_device *device, size_t size, pc_pages **pages) {
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED, .location = location_of(device)};
    CUmemGenericAllocationHandle handle = 0;
    PC_TRY(pc_annotate(PC_CUDA(device, cuMemCreate, &handle, size, &properties, 0), "allocating %zu bytes", size));
    *pages = pc_address_of(handle);
    return NULL;
}

static void release_pages(pc_device *device, pc_pages *pages) {
    PC_CUDA_RELEASE(device, cuMemRelease, pc_device_pointer(pages));
}

static pc_status map_pages(pc_device *device, void *address, size_t size, pc_pages *pages) {
    return PC_CUDA(device, cuMemMap, pc_device_pointer(address), size, 0, pc_device_pointer(pages), 0);
}

static pc_status open_pages(pc_device *device, void *address, size_t size) {
    CUmemAccessDesc access = {.location = location_of(device), .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return PC_CUDA(device, cuMemSetAccess, pc_device_pointer(address), size, &access, 1);
}

static pc_status map(pc_device *device, void *address, size_t size) {
    pc_pages *pages = NULL;
    PC_TRY(pc_annotate(create_pages(device, size, &pages), "growing the arena"));
    pc_status status = map_pages(device, address, size, pages);
    /* The mapping keeps the pages. */
    release_pages(device, pages);
    PC_TRY(status);
    status = open_pages(device, address, size);
    if (status)
        unmap(device, address, size);
    return status;
}

void pc_gpu_add_memory(pc_device *device) {
    device->allocate = allocate;
    device->release = release;
    device->free_memory = free_memory;
    device->reserve = reserve;
    device->unreserve = unreserve;
    device->map = map;
    device->unmap = unmap;
    device->create_pages = create_pages;
    device->release_pages = release_pages;
    device->map_pages = map_pages;
    device->open_pages = open_pages;
}
