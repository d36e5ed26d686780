/* The few declarations of Sophgo's libcviruntime that an export uses. The tests link the real one. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef void *CVI_MODEL_HANDLE;
typedef enum {
    CVI_FMT_FP32, CVI_FMT_INT32, CVI_FMT_UINT32, CVI_FMT_BF16,
    CVI_FMT_INT16, CVI_FMT_UINT16, CVI_FMT_INT8, CVI_FMT_UINT8
} CVI_FMT;
typedef struct {
    char *name;
    int32_t sizes[6];
    size_t rank;
    CVI_FMT fmt;
    size_t count;
    char unused[112];
} CVI_TENSOR;

int CVI_NN_RegisterModel(const char *path, CVI_MODEL_HANDLE *model);
int CVI_NN_CloneModel(CVI_MODEL_HANDLE model, CVI_MODEL_HANDLE *clone);
int CVI_NN_GetInputOutputTensors(CVI_MODEL_HANDLE model, CVI_TENSOR **taken, int32_t *inputs,
                                 CVI_TENSOR **given, int32_t *outputs);
void *CVI_NN_TensorPtr(CVI_TENSOR *tensor);
int CVI_NN_Forward(CVI_MODEL_HANDLE model, CVI_TENSOR *taken, int32_t inputs, CVI_TENSOR *given,
                   int32_t outputs);
int CVI_NN_CleanupModel(CVI_MODEL_HANDLE model);
