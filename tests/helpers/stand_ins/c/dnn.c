/* A stand-in for Horizon's libdnn 1.x, written from its manual. The BPU has memory of its own here,
 * so a missing flush gives wrong answers. */
#include <dnn/hb_dnn.h>
#include <stdlib.h>
#include <string.h>

#include "chip.h"

enum { INVALID = -6000001 };

typedef struct {
    const chip_model *model;
    void *memory[MOST_TENSORS];
    char how[MOST_TENSORS + 1];
} task;

const char *hbDNNGetVersion(void) {
    return getenv("STAND_IN_VERSION") ? getenv("STAND_IN_VERSION") : "1.24.5";
}

int32_t hbDNNInitializeFromFiles(void **handle, const char **files, int32_t count) {
    chip_model *model = calloc(1, sizeof *model);
    if (count != 1 || !chip_describe(model, files[0])) {
        free(model);
        return INVALID;
    }
    *handle = model;
    chip_alive++;
    return 0;
}

int32_t hbDNNRelease(void *handle) {
    free(handle);
    chip_alive--;
    return 0;
}

int32_t hbDNNGetModelNameList(const char ***names, int32_t *count, void *handle) {
    static const char *list[] = {"model"};
    *names = list;
    *count = 1;
    return handle ? 0 : INVALID;
}

int32_t hbDNNGetModelHandle(void **model, void *handle, const char *name) {
    *model = handle;
    return strcmp(name, "model") ? INVALID : 0;
}

static hbDNNTensorProperties properties(const chip_tensor *tensor) {
    hbDNNTensorProperties made = {.tensorType = tensor->type, .alignedByteSize = tensor->bytes};
    memcpy(made.validShape.dimensionSize, tensor->shape, sizeof tensor->shape);
    memcpy(made.alignedShape.dimensionSize, tensor->padded, sizeof tensor->padded);
    made.validShape.numDimensions = made.alignedShape.numDimensions = tensor->rank;
#ifndef WITHOUT_STRIDES
    for (int axis = 0, bytes = tensor->bytes; axis < tensor->rank; axis++)
        made.stride[axis] = bytes /= tensor->padded[axis];
#endif
    return made;
}

#define QUERIES(Side, first, end) \
    int32_t hbDNNGet##Side##Count(int32_t *count, void *handle) { \
        const chip_model *model = handle; \
        *count = (end) - (first); \
        return 0; \
    } \
    int32_t hbDNNGet##Side##Name(const char **name, void *handle, int32_t index) { \
        const chip_model *model = handle; \
        *name = model->tensors[(first) + index].name; \
        return (first) + index < (end) ? 0 : INVALID; \
    } \
    int32_t hbDNNGet##Side##TensorProperties(hbDNNTensorProperties *out, void *handle, int32_t index) { \
        const chip_model *model = handle; \
        *out = properties(&model->tensors[(first) + index]); \
        return (first) + index < (end) ? 0 : INVALID; \
    }
QUERIES(Input, 0, model->inputs)
QUERIES(Output, model->inputs, model->count)

int32_t hbSysAllocCachedMem(hbSysMem *memory, uint32_t size) {
    memory->virAddr = memset(malloc(size), 0x55, size);
    memory->phyAddr = (uintptr_t)memset(malloc(size), 0x55, size);
    memory->memSize = size;
    chip_alive++;
    return 0;
}

int32_t hbSysFreeMem(hbSysMem *memory) {
    free(memory->virAddr);
    free((void *)(uintptr_t)memory->phyAddr);
    chip_alive--;
    return 0;
}

int32_t hbSysFlushMem(hbSysMem *memory, int32_t flag) {
    void *own = (void *)(uintptr_t)memory->phyAddr;
    if (flag == HB_SYS_MEM_CACHE_CLEAN) memcpy(own, memory->virAddr, memory->memSize);
    else if (flag == HB_SYS_MEM_CACHE_INVALIDATE) memcpy(memory->virAddr, own, memory->memSize);
    else return INVALID;
    return 0;
}

static int same(const hbDNNTensorShape *one, const hbDNNTensorShape *other) {
    return !memcmp(one, other, sizeof *one);
}

int32_t hbDNNInfer(void **handle, hbDNNTensor **outputs, const hbDNNTensor *inputs, void *dnn,
                   hbDNNInferCtrlParam *control) {
    task made = {.model = dnn};
    int cores = strcmp(made.model->chip, "bayes-e") ? 2 : 1;
    if (*handle || control->more || control->bpuCoreId > cores) return INVALID;
    for (int i = 0; i < made.model->count; i++) {
        int output = i >= made.model->inputs;
        const hbDNNTensor *given = output ? &(*outputs)[i - made.model->inputs] : &inputs[i];
        const hbDNNTensorProperties own = properties(&made.model->tensors[i]), *theirs = &given->properties;
        /* An input may come without its padding, if its aligned shape says so. */
        int aligned = same(&theirs->alignedShape, &own.alignedShape);
        if (!aligned && (output || !same(&theirs->alignedShape, &own.validShape))) return INVALID;
        if (!same(&theirs->validShape, &own.validShape) || theirs->tensorType != own.tensorType ||
            given->sysMem[0].memSize < (uint32_t)own.alignedByteSize)
            return INVALID;
        made.how[i] = aligned ? 'p' : 'd';
        made.memory[i] = (void *)(uintptr_t)given->sysMem[0].phyAddr;
    }
    *handle = memcpy(malloc(sizeof made), &made, sizeof made);
    chip_alive++;
    return 0;
}

int32_t hbDNNWaitTaskDone(void *handle, int32_t milliseconds) {
    task *own = handle;
    if (milliseconds > 0) return INVALID;
    chip_compute(own->model, own->memory, own->how);
    return 0;
}

int32_t hbDNNReleaseTask(void *handle) { return hbDNNRelease(handle); }
