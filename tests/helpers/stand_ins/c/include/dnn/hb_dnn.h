/* As much of Horizon's libdnn 1.x as the stand-in has, with the numbers of its manual. */
#include <stdint.h>

enum {
    HB_DNN_IMG_TYPE_NV12 = 1, HB_DNN_IMG_TYPE_RGB = 4, HB_DNN_IMG_TYPE_BGR,
    HB_DNN_TENSOR_TYPE_S8 = 8, HB_DNN_TENSOR_TYPE_U8, HB_DNN_TENSOR_TYPE_F16, HB_DNN_TENSOR_TYPE_S16,
    HB_DNN_TENSOR_TYPE_U16, HB_DNN_TENSOR_TYPE_F32, HB_DNN_TENSOR_TYPE_S32, HB_DNN_TENSOR_TYPE_U32,
    HB_DNN_TENSOR_TYPE_F64, HB_DNN_TENSOR_TYPE_S64, HB_DNN_TENSOR_TYPE_U64
};
enum { HB_BPU_CORE_ANY, HB_BPU_CORE_0, HB_BPU_CORE_1 };
enum { HB_SYS_MEM_CACHE_INVALIDATE = 1, HB_SYS_MEM_CACHE_CLEAN };

typedef void *hbPackedDNNHandle_t, *hbDNNHandle_t, *hbDNNTaskHandle_t;
typedef struct { int32_t dimensionSize[8], numDimensions; } hbDNNTensorShape;
typedef struct { int32_t count; void *values; } hbNumbers;
typedef struct {
    hbDNNTensorShape validShape, alignedShape;
    int32_t tensorLayout, tensorType;
    hbNumbers shifts, scales, zero_points;
    int32_t quantiType, quantizeAxis, alignedByteSize;
#ifndef WITHOUT_STRIDES /* as in the RDK X3's earlier manual */
    int32_t stride[8];
#endif
} hbDNNTensorProperties;
typedef struct { uint64_t phyAddr; void *virAddr; uint32_t memSize; } hbSysMem;
typedef struct { hbSysMem sysMem[4]; hbDNNTensorProperties properties; } hbDNNTensor;
typedef struct {
    int32_t bpuCoreId, dspCoreId, priority, more;
    int64_t customId;
    int32_t reserved[2];
} hbDNNInferCtrlParam;
#define HB_DNN_INITIALIZE_INFER_CTRL_PARAM(control) (*(control) = (hbDNNInferCtrlParam){0})

const char *hbDNNGetVersion(void);
int32_t hbDNNInitializeFromFiles(hbPackedDNNHandle_t *, const char **, int32_t);
int32_t hbDNNRelease(hbPackedDNNHandle_t);
int32_t hbDNNGetModelNameList(const char ***, int32_t *, hbPackedDNNHandle_t);
int32_t hbDNNGetModelHandle(hbDNNHandle_t *, hbPackedDNNHandle_t, const char *);
int32_t hbDNNGetInputCount(int32_t *, hbDNNHandle_t);
int32_t hbDNNGetOutputCount(int32_t *, hbDNNHandle_t);
int32_t hbDNNGetInputName(const char **, hbDNNHandle_t, int32_t);
int32_t hbDNNGetOutputName(const char **, hbDNNHandle_t, int32_t);
int32_t hbDNNGetInputTensorProperties(hbDNNTensorProperties *, hbDNNHandle_t, int32_t);
int32_t hbDNNGetOutputTensorProperties(hbDNNTensorProperties *, hbDNNHandle_t, int32_t);
int32_t hbDNNInfer(hbDNNTaskHandle_t *, hbDNNTensor **, const hbDNNTensor *, hbDNNHandle_t,
                   hbDNNInferCtrlParam *);
int32_t hbDNNWaitTaskDone(hbDNNTaskHandle_t, int32_t);
int32_t hbDNNReleaseTask(hbDNNTaskHandle_t);
int32_t hbSysAllocCachedMem(hbSysMem *, uint32_t);
int32_t hbSysFlushMem(hbSysMem *, int32_t);
int32_t hbSysFreeMem(hbSysMem *);
