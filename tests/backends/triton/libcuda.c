// A stand-in for NVIDIA's driver, with an H100's limits. It runs nothing, and reports each launch.
#include <cuda.h>
#include <stdlib.h>

enum { kMostShared = 232448, kSharedWithoutAsking = 49152 };

struct CUfunc_st {
    int shared;
};

void (*on_launch)(const unsigned* grid_and_block, void** parameters);

CUresult cuLaunchKernelEx(const CUlaunchConfig* launch, CUfunction function, void** parameters,
                          void** extra) {
    const unsigned sizes[] = {launch->gridDimX,  launch->gridDimY,  launch->gridDimZ,
                              launch->blockDimX, launch->blockDimY, launch->blockDimZ};
    if (launch->sharedMemBytes > function->shared || sizes[0] >> 31 || sizes[1] >> 16 || sizes[2] >> 16 ||
        sizes[3] * sizes[4] * sizes[5] > 1024) {
        return CUDA_ERROR_INVALID_VALUE;
    }
    on_launch(sizes, parameters);
    return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
    *function = malloc(sizeof **function);
    (*function)->shared = kSharedWithoutAsking;
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute name, int value) {
    if (name != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
    function->shared = value;
    return value <= kMostShared ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction function) {
    *value = name == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice device) {
    *value = name == CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN ? kMostShared : 1;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute name, CUdeviceptr pointer) {
    *(CUdeviceptr*)value = pointer;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttributes(unsigned count, CUpointer_attribute* names, void** values,
                                CUdeviceptr pointer) {
    for (unsigned at = 0; at < count; ++at) {
        if (names[at] == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr*)values[at] = pointer;
        if (names[at] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE) *(unsigned*)values[at] = CU_MEMORYTYPE_DEVICE;
    }
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char** text) { return *text = "invalid value", CUDA_SUCCESS; }
CUresult cuCtxGetCurrent(CUcontext* context) { return *context = (CUcontext)1, CUDA_SUCCESS; }
CUresult cuCtxGetDevice(CUdevice* device) { return *device = 0, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int number) { return *device = number, CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return *version = CUDA_VERSION, CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule* module, const void* image) { return *module = (CUmodule)1, CUDA_SUCCESS; }
CUresult cuModuleUnload(CUmodule module) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction function, CUfunc_cache preference) { return CUDA_SUCCESS; }

// Triton links to these, and has no use for them here.
CUresult cuCtxGetLimit(size_t* value, CUlimit limit) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetLimit(CUlimit limit, size_t value) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuCtxSetCurrent(CUcontext context) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) { return CUDA_ERROR_NOT_SUPPORTED; }
CUresult cuStreamIsCapturing(CUstream stream, CUstreamCaptureStatus* status) {
    return CUDA_ERROR_NOT_SUPPORTED;
}
