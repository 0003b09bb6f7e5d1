/* As much of ONNX Runtime's binary interface as the provider uses, at version 24.
 *
 * Neither its Python package nor a distribution's carries its headers, and with these declarations the provider builds
 * anywhere. They stay right, since ONNX Runtime only appends to its tables and structs, and reads no more of a struct
 * than `ort_version_supported` promises. Its onnxruntime_c_api.h and onnxruntime_ep_c_api.h say what each call means.
 */
#ifndef PRECAST_PROVIDER_ABI_H
#define PRECAST_PROVIDER_ABI_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define PROVIDER_API_VERSION 24

typedef struct OrtAllocator OrtAllocator;
typedef struct OrtDataTransferImpl OrtDataTransferImpl;
typedef struct OrtEp OrtEp;
typedef struct OrtEpDevice OrtEpDevice;
typedef struct OrtEpFactory OrtEpFactory;
typedef struct OrtEpGraphSupportInfo OrtEpGraphSupportInfo;
typedef struct OrtGraph OrtGraph;
typedef struct OrtHardwareDevice OrtHardwareDevice;
typedef struct OrtKernelContext OrtKernelContext;
typedef struct OrtKeyValuePairs OrtKeyValuePairs;
typedef struct OrtLogger OrtLogger;
typedef struct OrtMemoryInfo OrtMemoryInfo;
typedef struct OrtNode OrtNode;
typedef struct OrtNodeComputeContext OrtNodeComputeContext;
typedef struct OrtNodeComputeInfo OrtNodeComputeInfo;
typedef struct OrtOpAttr OrtOpAttr;
typedef struct OrtSessionOptions OrtSessionOptions;
typedef struct OrtStatus OrtStatus;
typedef struct OrtTensorTypeAndShapeInfo OrtTensorTypeAndShapeInfo;
typedef struct OrtTypeInfo OrtTypeInfo;
typedef struct OrtValue OrtValue;
typedef struct OrtValueInfo OrtValueInfo;

typedef enum OrtErrorCode { ORT_FAIL = 1, ORT_INVALID_ARGUMENT = 2 } OrtErrorCode;
typedef enum OrtLoggingLevel { ORT_LOGGING_LEVEL_INFO = 1 } OrtLoggingLevel;
typedef enum OrtHardwareDeviceType { OrtHardwareDeviceType_CPU = 0 } OrtHardwareDeviceType;
typedef unsigned ONNXTensorElementDataType;

typedef enum OrtOpAttrType {
    ORT_OP_ATTR_UNDEFINED = 0,
    ORT_OP_ATTR_INT = 1,
    ORT_OP_ATTR_INTS = 2,
    ORT_OP_ATTR_FLOAT = 3,
    ORT_OP_ATTR_FLOATS = 4,
    ORT_OP_ATTR_STRING = 5,
    ORT_OP_ATTR_STRINGS = 6,
    ORT_OP_ATTR_GRAPH = 7,
    ORT_OP_ATTR_TENSOR = 8,
} OrtOpAttrType;

/* ---- What the provider fills in. Each `unused` holds optional functions, and stays NULL. ---- */

struct OrtEpFactory {
    uint32_t ort_version_supported;
    const char *(*GetName)(const OrtEpFactory *);
    const char *(*GetVendor)(const OrtEpFactory *);
    OrtStatus *(*GetSupportedDevices)(OrtEpFactory *, const OrtHardwareDevice *const *, size_t, OrtEpDevice **, size_t,
                                      size_t *);
    OrtStatus *(*CreateEp)(OrtEpFactory *, const OrtHardwareDevice *const *, const OrtKeyValuePairs *const *, size_t,
                           const OrtSessionOptions *, const OrtLogger *, OrtEp **);
    void (*ReleaseEp)(OrtEpFactory *, OrtEp *);
    uint32_t (*GetVendorId)(const OrtEpFactory *);
    const char *(*GetVersion)(const OrtEpFactory *);
    void *unused_validation;
    OrtStatus *(*CreateAllocator)(OrtEpFactory *, const OrtMemoryInfo *, const OrtKeyValuePairs *, OrtAllocator **);
    void (*ReleaseAllocator)(OrtEpFactory *, OrtAllocator *);
    OrtStatus *(*CreateDataTransfer)(OrtEpFactory *, OrtDataTransferImpl **);
    bool (*IsStreamAware)(const OrtEpFactory *);
    void *unused[5];
};

struct OrtEp {
    uint32_t ort_version_supported;
    const char *(*GetName)(const OrtEp *);
    OrtStatus *(*GetCapability)(OrtEp *, const OrtGraph *, OrtEpGraphSupportInfo *);
    OrtStatus *(*Compile)(OrtEp *, const OrtGraph **, const OrtNode **, size_t, OrtNodeComputeInfo **, OrtNode **);
    void (*ReleaseNodeComputeInfos)(OrtEp *, OrtNodeComputeInfo **, size_t);
    void *unused[10];
};

struct OrtNodeComputeInfo {
    uint32_t ort_version_supported;
    OrtStatus *(*CreateState)(OrtNodeComputeInfo *, OrtNodeComputeContext *, void **);
    OrtStatus *(*Compute)(OrtNodeComputeInfo *, void *, OrtKernelContext *);
    void (*ReleaseState)(OrtNodeComputeInfo *, void *);
};

typedef struct OrtNodeFusionOptions {
    uint32_t ort_version_supported;
    bool drop_constant_initializers;
} OrtNodeFusionOptions;

/* ---- ONNX Runtime's tables of functions ---- */

/* A member of a union that lies `index` pointers from its start. */
#define AT(index, result, name, ...)                                                                                   \
    struct {                                                                                                           \
        void *before_##name[index];                                                                                    \
        result (*name)(__VA_ARGS__);                                                                                   \
    }

typedef union OrtEpApi {
    OrtStatus *(*CreateEpDevice)(OrtEpFactory *, const OrtHardwareDevice *, const OrtKeyValuePairs *,
                                 const OrtKeyValuePairs *, OrtEpDevice **);
    AT(2, OrtStatus *, EpGraphSupportInfo_AddNodesToFuse, OrtEpGraphSupportInfo *, const OrtNode *const *, size_t,
       const OrtNodeFusionOptions *);
} OrtEpApi;

typedef union OrtApi {
    OrtStatus *(*CreateStatus)(OrtErrorCode, const char *);
    AT(51, OrtStatus *, GetTensorMutableData, OrtValue *, void **);
    AT(55, OrtStatus *, CastTypeInfoToTensorInfo, const OrtTypeInfo *, const OrtTensorTypeAndShapeInfo **);
    AT(60, OrtStatus *, GetTensorElementType, const OrtTensorTypeAndShapeInfo *, ONNXTensorElementDataType *);
    AT(61, OrtStatus *, GetDimensionsCount, const OrtTensorTypeAndShapeInfo *, size_t *);
    AT(62, OrtStatus *, GetDimensions, const OrtTensorTypeAndShapeInfo *, int64_t *, size_t);
    AT(63, OrtStatus *, GetSymbolicDimensions, const OrtTensorTypeAndShapeInfo *, const char **, size_t);
    AT(65, OrtStatus *, GetTensorTypeAndShape, const OrtValue *, OrtTensorTypeAndShapeInfo **);
    AT(90, OrtStatus *, KernelContext_GetInput, const OrtKernelContext *, size_t, const OrtValue **);
    AT(91, OrtStatus *, KernelContext_GetOutput, OrtKernelContext *, size_t, const int64_t *, size_t, OrtValue **);
    AT(93, void, ReleaseStatus, OrtStatus *);
    AT(96, void, ReleaseValue, OrtValue *);
    AT(99, void, ReleaseTensorTypeAndShapeInfo, OrtTensorTypeAndShapeInfo *);
    AT(127, OrtStatus *, GetStringTensorElementLength, const OrtValue *, size_t, size_t *);
    AT(128, OrtStatus *, GetStringTensorElement, const OrtValue *, size_t, size_t, void *);
    AT(247, OrtStatus *, Logger_LogMessage, const OrtLogger *, OrtLoggingLevel, const char *, const char *, int,
       const char *);
    AT(272, OrtStatus *, ReadOpAttr, const OrtOpAttr *, OrtOpAttrType, void *, size_t, size_t *);
    AT(289, OrtStatus *, GetValueInfoName, const OrtValueInfo *, const char **);
    AT(290, OrtStatus *, GetValueInfoTypeInfo, const OrtValueInfo *, const OrtTypeInfo **);
    AT(298, void, GetKeyValuePairs, const OrtKeyValuePairs *, const char *const **, const char *const **, size_t *);
    AT(300, void, ReleaseKeyValuePairs, OrtKeyValuePairs *);
    AT(307, OrtHardwareDeviceType, HardwareDevice_Type, const OrtHardwareDevice *);
    AT(317, const OrtEpApi *, GetEpApi, void);
    AT(318, OrtStatus *, GetTensorSizeInBytes, const OrtValue *, size_t *);
    AT(326, OrtStatus *, ValueInfo_GetInitializerValue, const OrtValueInfo *, const OrtValue **);
    AT(331, OrtStatus *, ValueInfo_IsConstantInitializer, const OrtValueInfo *, bool *);
    AT(338, OrtStatus *, Graph_GetNumInputs, const OrtGraph *, size_t *);
    AT(339, OrtStatus *, Graph_GetInputs, const OrtGraph *, const OrtValueInfo **, size_t);
    AT(340, OrtStatus *, Graph_GetNumOutputs, const OrtGraph *, size_t *);
    AT(341, OrtStatus *, Graph_GetOutputs, const OrtGraph *, const OrtValueInfo **, size_t);
    AT(342, OrtStatus *, Graph_GetNumInitializers, const OrtGraph *, size_t *);
    AT(343, OrtStatus *, Graph_GetInitializers, const OrtGraph *, const OrtValueInfo **, size_t);
    AT(344, OrtStatus *, Graph_GetNumNodes, const OrtGraph *, size_t *);
    AT(345, OrtStatus *, Graph_GetNodes, const OrtGraph *, const OrtNode **, size_t);
    AT(346, OrtStatus *, Graph_GetParentNode, const OrtGraph *, const OrtNode **);
    AT(349, OrtStatus *, Node_GetName, const OrtNode *, const char **);
    AT(350, OrtStatus *, Node_GetOperatorType, const OrtNode *, const char **);
    AT(351, OrtStatus *, Node_GetDomain, const OrtNode *, const char **);
    AT(352, OrtStatus *, Node_GetSinceVersion, const OrtNode *, int *);
    AT(353, OrtStatus *, Node_GetNumInputs, const OrtNode *, size_t *);
    AT(354, OrtStatus *, Node_GetInputs, const OrtNode *, const OrtValueInfo **, size_t);
    AT(355, OrtStatus *, Node_GetNumOutputs, const OrtNode *, size_t *);
    AT(356, OrtStatus *, Node_GetOutputs, const OrtNode *, const OrtValueInfo **, size_t);
    AT(359, OrtStatus *, Node_GetNumAttributes, const OrtNode *, size_t *);
    AT(360, OrtStatus *, Node_GetAttributes, const OrtNode *, const OrtOpAttr **, size_t);
    AT(362, OrtStatus *, OpAttr_GetTensorAttributeAsOrtValue, const OrtOpAttr *, OrtValue **);
    AT(363, OrtStatus *, OpAttr_GetType, const OrtOpAttr *, OrtOpAttrType *);
    AT(364, OrtStatus *, OpAttr_GetName, const OrtOpAttr *, const char **);
    AT(365, OrtStatus *, Node_GetNumSubgraphs, const OrtNode *, size_t *);
    AT(366, OrtStatus *, Node_GetSubgraphs, const OrtNode *, const OrtGraph **, size_t, const char **);
    AT(378, OrtStatus *, GetTensorData, const OrtValue *, const void **);
    AT(379, OrtStatus *, GetSessionOptionsConfigEntries, const OrtSessionOptions *, OrtKeyValuePairs **);
    AT(390, bool, TensorTypeAndShape_HasShape, const OrtTensorTypeAndShapeInfo *);
} OrtApi;

#undef AT

typedef struct OrtApiBase {
    const OrtApi *(*GetApi)(uint32_t version);
} OrtApiBase;

#endif
