/* What ONNX Runtime finds when it loads the library. */
#include <stdlib.h>

#include "provider.h"

static const char *get_name(const OrtEpFactory *factory) {
    (void)factory;
    return PROVIDER_NAME;
}

static const char *get_vendor(const OrtEpFactory *factory) {
    (void)factory;
    return "Precast";
}

static uint32_t get_vendor_id(const OrtEpFactory *factory) {
    (void)factory;
    return 0;
}

static const char *get_version(const OrtEpFactory *factory) {
    (void)factory;
    return precast_version();
}

/* The provider is listed once, with the CPU: its tensors are the host's, and in a container ONNX Runtime may
 * see no GPU. The `device` option says where it computes. */
static OrtStatus *get_devices(OrtEpFactory *factory, const OrtHardwareDevice *const *devices, size_t device_count,
                              OrtEpDevice **chosen, size_t room, size_t *count) {
    *count = 0;
    for (size_t i = 0; i < device_count && room && !*count; i++) {
        if (ort->HardwareDevice_Type(devices[i]) == OrtHardwareDeviceType_CPU) {
            TRY(ort_ep->CreateEpDevice(factory, devices[i], NULL, NULL, &chosen[0]));
            *count = 1;
        }
    }
    return NULL;
}

static OrtStatus *create_provider(OrtEpFactory *factory, const OrtHardwareDevice *const *devices,
                                  const OrtKeyValuePairs *const *metadata, size_t device_count,
                                  const OrtSessionOptions *session_options, const OrtLogger *logger, OrtEp **provider) {
    (void)factory, (void)devices, (void)metadata, (void)device_count;
    return provider_create(session_options, logger, provider);
}

static void release_provider(OrtEpFactory *factory, OrtEp *provider) {
    (void)factory;
    provider_free(provider);
}

/* It has no memory, copies or streams of its own. */
static OrtStatus *create_allocator(OrtEpFactory *factory, const OrtMemoryInfo *memory, const OrtKeyValuePairs *options,
                                   OrtAllocator **allocator) {
    (void)factory, (void)memory, (void)options;
    *allocator = NULL;
    return NULL;
}

static void release_allocator(OrtEpFactory *factory, OrtAllocator *allocator) {
    (void)factory, (void)allocator;
}

static OrtStatus *create_data_transfer(OrtEpFactory *factory, OrtDataTransferImpl **transfer) {
    (void)factory;
    *transfer = NULL;
    return NULL;
}

static bool is_stream_aware(const OrtEpFactory *factory) {
    (void)factory;
    return false;
}

PRECAST_API OrtStatus *CreateEpFactories(const char *registered_name, const OrtApiBase *base, const OrtLogger *logger,
                                         OrtEpFactory **factories, size_t room, size_t *count);
PRECAST_API OrtStatus *ReleaseEpFactory(OrtEpFactory *factory);

OrtStatus *CreateEpFactories(const char *registered_name, const OrtApiBase *base, const OrtLogger *logger,
                             OrtEpFactory **factories, size_t room, size_t *count) {
    (void)registered_name, (void)logger;
    ort = base->GetApi(PROVIDER_API_VERSION);
    if (!ort)
        return base->GetApi(1)->CreateStatus(ORT_FAIL, "Precast's provider needs ONNX Runtime 1.24 or later");
    ort_ep = ort->GetEpApi();
    OrtEpFactory *factory = room ? malloc(sizeof *factory) : NULL;
    if (!factory)
        return failure(ORT_FAIL, "Precast: there is no room for the provider's factory");
    *factory = (OrtEpFactory){.ort_version_supported = PROVIDER_API_VERSION,
                              .GetName = get_name,
                              .GetVendor = get_vendor,
                              .GetVendorId = get_vendor_id,
                              .GetVersion = get_version,
                              .GetSupportedDevices = get_devices,
                              .CreateEp = create_provider,
                              .ReleaseEp = release_provider,
                              .CreateAllocator = create_allocator,
                              .ReleaseAllocator = release_allocator,
                              .CreateDataTransfer = create_data_transfer,
                              .IsStreamAware = is_stream_aware};
    factories[0] = factory;
    *count = 1;
    return NULL;
}

OrtStatus *ReleaseEpFactory(OrtEpFactory *factory) {
    free(factory);
    return NULL;
}
