/* Plans and makes the library calls that an engine stores. */
#include <dlfcn.h>
#include <string.h>

#include "backend/cuda/libraries/adapter.h"

struct pc_library_call {
    const pc_adapter *adapter;
    void *plan;
};

bool pc_load_functions(pc_nvidia_library library, const char *const *names, void **table, int count) {
    void *handle = pc_nvidia_open(library);
    for (int i = 0; handle && i < count; i++) {
        table[i] = dlsym(handle, names[i]);
        if (!table[i])
            return false;
    }
    return handle != NULL;
}

typedef struct rehearsal {
    const pc_library_call *call;
    pc_stream *stream;
} rehearsal;

/* The graph never runs, so any aligned addresses will do. */
static pc_status call_on_nothing(void *user) {
    const rehearsal *r = user;
    pc_scalar args[PC_LIBRARY_ARGS];
    for (int i = 0; i < PC_LIBRARY_ARGS; i++)
        args[i].i = (int64_t)(i + 1) << 40;
    return pc_library_run(r->call, args, (CUstream)r->stream);
}

/* A library loads a kernel in its first call, which takes milliseconds. Recording a call keeps that out of
 * the requests; if it fails, the first real call loads the kernel. */
static void rehearse(pc_device *device, const pc_library_call *call) {
    rehearsal r = {call};
    pc_recording *recording = NULL;
    pc_status status = device->create_stream(device, &r.stream);
    precast_status_free(status ? status : device->record(device, r.stream, call_on_nothing, &r, &recording));
    device->destroy_recording(device, recording);
    device->destroy_stream(device, r.stream);
}

pc_status pc_library_plan(pc_device *device, const pc_launch *launch, pc_library_call **call) {
    const pc_adapter *adapter = strcmp(launch->library, pc_cudnn.name) ? &pc_cublaslt : &pc_cudnn;
    pc_library_recipe recipe;
    *call = NULL;
    if (strcmp(launch->library, adapter->name) != 0 || !adapter->plan || launch->call.size != sizeof recipe ||
        launch->args.count != PC_LIBRARY_ARGS)
        return NULL;
    memcpy(&recipe, launch->call.data, sizeof recipe);
    void *plan = adapter->plan(device->ordinal, &recipe);
    if (!plan)
        return NULL;
    *call = pc_malloc(sizeof **call);
    if (!*call) {
        adapter->free(plan);
        return pc_out_of_memory();
    }
    **call = (pc_library_call){adapter, plan};
    rehearse(device, *call);
    return NULL;
}

pc_status pc_library_run(const pc_library_call *call, const pc_scalar *args, CUstream stream) {
    void *addresses[PC_LIBRARY_ARGS];
    _Static_assert(sizeof *addresses == sizeof *args, "an address is 8 bytes");
    memcpy(addresses, args, sizeof addresses);
    int result = call->adapter->run(call->plan, addresses, stream);
    return result ? pc_error(PRECAST_INTERNAL, "%s failed with status %d; tactics=own builds an engine without it",
                             call->adapter->name, result)
                  : NULL;
}

void pc_library_free(pc_library_call *call) {
    if (call)
        call->adapter->free(call->plan);
    pc_free(call);
}
