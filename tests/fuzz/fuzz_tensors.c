/* An .npy or .npz file. What is read must be written in a form that reads back. */
#include "fuzz.h"
#include "tensorio/npy.h"
#include "tensorio/zip.h"

static void read_back(pc_arena *arena, void *tensor) {
    pc_zip_member member = {"x.npy", pc_npy_write(arena, tensor)};
    pc_zip_members members = pc_zip_read(arena, pc_zip_write(arena, &(pc_zip_members){&member, 1, 1}));
    precast_tensor again = pc_npy_read(arena, members.items[0].contents);
    const precast_tensor *first = tensor;
    if (again.rank != first->rank || memcmp(again.shape, first->shape, (size_t)again.rank * sizeof(int64_t)) != 0)
        fuzz_report("a round trip", "the shape changed");
}

static void read_array(pc_arena *arena, void *bytes) {
    precast_tensor tensor = pc_npy_read(arena, *(pc_bytes *)bytes);
    fuzz_require(pc_with_arena(read_back, &tensor));
}

static void read_archive(pc_arena *arena, void *bytes) {
    pc_zip_members members = pc_zip_read(arena, *(pc_bytes *)bytes);
    for (int i = 0; i < members.count; i++)
        read_array(arena, &members.items[i].contents);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    fuzz_try(pc_is_zip((pc_bytes){data, size}) ? read_archive : read_array, data, size);
    return 0;
}
