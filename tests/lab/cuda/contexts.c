/* The model's one device, its context, and what it reports. */
#include "model.h"

#include <dlfcn.h>

pthread_mutex_t model_lock = PTHREAD_MUTEX_INITIALIZER;
const CUcontext model_context = (CUcontext)&model_lock;

static bool is_started;
static __thread CUcontext stack[16];
static __thread int depth;

bool model_has(const char *word) {
    const char *words = getenv("CUDA_MODEL");
    return words && strstr(words, word);
}

bool model_is_current(void) { return depth > 0; }

/* Says, the first time, that something has happened. */
void model_count(const char *counter) {
    static const char *seen[32];
    size_t at = 0;
    while (seen[at] && strcmp(seen[at], counter))
        at++;
    if (!seen[at])
        fprintf(stderr, "cuda model: %s\n", seen[at] = counter);
}

void model_violation(const char *what) {
    fprintf(stderr, "cuda model: VIOLATION: %s\n", what);
    abort();
}

CUresult cuInit(unsigned flags) {
    NEED(!model_has("no_device"), NO_DEVICE);
    is_started = true;
    model_count("started");
    return flags ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **text) {
    *text = error == CUDA_ERROR_NO_DEVICE       ? "no CUDA-capable device is detected"
            : error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory"
                                                : "an error of the model";
    return CUDA_SUCCESS;
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    char versioned[128];
    snprintf(versioned, sizeof versioned, "%s_v2", name);
    void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
    *function = dlsym(self, versioned) ?: dlsym(self, name);
    if (status)
        *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}

/* Defines a function that only gives an answer about device 0. */
#define ANSWER(signature, device, answer)   \
    CUresult signature {                    \
        NEED(is_started, NOT_INITIALIZED);  \
        NEED(device == 0, INVALID_DEVICE);  \
        answer;                             \
        return CUDA_SUCCESS;                \
    }

ANSWER(cuDriverGetVersion(int *version), 0, *version = 13000)
ANSWER(cuDeviceGetCount(int *count), 0, *count = 1)
ANSWER(cuDeviceGet(CUdevice *device, int ordinal), ordinal, *device = 0)
ANSWER(cuDeviceGetName(char *name, int size, CUdevice it), it, snprintf(name, size, "model"))
ANSWER(cuDeviceGetUuid(CUuuid *uuid, CUdevice it), it, memset(uuid, 7, sizeof *uuid))
ANSWER(cuDeviceTotalMem(size_t *size, CUdevice it), it, *size = (size_t)8 << 30)
ANSWER(cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice it), it, *context = model_context)
ANSWER(cuDevicePrimaryCtxRelease(CUdevice it), it, )
ANSWER(cuDevicePrimaryCtxGetState(CUdevice it, unsigned *flags, int *is_on), it, (*flags = 0, *is_on = 1))
ANSWER(cuCtxGetCurrent(CUcontext *context), 0, *context = depth ? stack[depth - 1] : NULL)
ANSWER(cuCtxGetDevice(CUdevice *device), 0, NEED(depth, INVALID_CONTEXT); *device = 0)
ANSWER(cuCtxGetId(CUcontext context, unsigned long long *id), 0, NEED(context || depth, INVALID_CONTEXT); *id = 1)
ANSWER(cuCtxSetFlags(unsigned flags), 0, NEED(depth, INVALID_CONTEXT))

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
    NEED(device == 0, INVALID_DEVICE);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
        *value = !model_has("no_dma_buf");
        break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
        *value = CU_GPU_DIRECT_RDMA_WRITES_ORDERING_OWNER;
        break;
    default:
        *value = attribute == CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING;
    }
    return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
    NEED(context == model_context, INVALID_CONTEXT);
    if (depth == sizeof stack / sizeof *stack)
        model_violation("contexts are pushed and never popped");
    stack[depth++] = context;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *context) {
    NEED(depth, INVALID_CONTEXT);
    depth--;
    if (context)
        *context = stack[depth];
    return CUDA_SUCCESS;
}

/* UCX links to these, and does without them. */
#define REFUSED(name, ...) \
    CUresult name(__VA_ARGS__) { return CUDA_ERROR_NOT_SUPPORTED; }

REFUSED(cuMemPoolDestroy, CUmemoryPool a)
REFUSED(cuMemPoolExportPointer, CUmemPoolPtrExportData *a, CUdeviceptr b)
REFUSED(cuMemPoolExportToShareableHandle, void *a, CUmemoryPool b, CUmemAllocationHandleType c, unsigned long long d)
REFUSED(cuMemPoolImportFromShareableHandle, CUmemoryPool *a, void *b, CUmemAllocationHandleType c, unsigned long long d)
REFUSED(cuMemPoolImportPointer, CUdeviceptr *a, CUmemoryPool b, CUmemPoolPtrExportData *c)
REFUSED(cuMemPoolSetAccess, CUmemoryPool a, const CUmemAccessDesc *b, size_t c)
REFUSED(cuMemRangeGetAttribute, void *a, size_t b, CUmem_range_attribute c, CUdeviceptr d, size_t e)
REFUSED(cuMemGetAllocationPropertiesFromHandle, CUmemAllocationProp *a, CUmemGenericAllocationHandle b)
REFUSED(cuStreamAddCallback, CUstream a, CUstreamCallback b, void *c, unsigned d)
