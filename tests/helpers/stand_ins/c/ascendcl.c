/* A stand-in for Ascend's libascendcl, written from its manual. The host cannot follow an address
 * of the device's: it has all bits turned. */
#include <acl/acl.h>
#include <stdlib.h>
#include <string.h>

#include "chip.h"

enum { INVALID = 100000, NO_CONTEXT = 107002, OTHER_CHIP = 145001, MOST_MODELS = 16 };
struct aclmdlDesc { const chip_model *model; };
struct aclDataBuffer { void *address; size_t size; };
struct aclmdlDataset { int count; aclDataBuffer *buffers[MOST_TENSORS]; };

/* The machine has two cards. */
static int started, chosen = -1;
static __thread aclrtContext current;
static struct { chip_model *model; aclrtContext context; } models[MOST_MODELS];

static void *turned(const void *address) { return (void *)~(uintptr_t)address; }
static void *made(size_t size) { return chip_alive++, calloc(1, size + 1); }
static aclError destroyed(const void *thing) { return chip_alive--, free((void *)thing), 0; }

aclError aclInit(const char *settings) { return settings ? INVALID : started++ ? ACL_ERROR_REPEAT_INITIALIZE : 0; }
const char *aclrtGetSocName(void) { return getenv("STAND_IN_SOC") ? getenv("STAND_IN_SOC") : "Ascend310P3"; }
aclError aclrtSetDevice(int32_t device) { return started && device >= 0 && device < 2 ? chosen = device, 0 : INVALID; }
aclError aclrtSetCurrentContext(aclrtContext context) { return (current = context) ? 0 : INVALID; }
aclError aclrtDestroyContext(aclrtContext context) { return current = NULL, destroyed(context); }
aclError aclrtGetRunMode(aclrtRunMode *mode) { return *mode = ACL_HOST, 0; }

aclError aclrtCreateContext(aclrtContext *context, int32_t device) {
    if (device != chosen) return INVALID;
    current = *context = made(1);
    return 0;
}

aclError aclrtMalloc(void **address, size_t size, aclrtMemMallocPolicy policy) {
    if (!current || !size || policy) return current ? INVALID : NO_CONTEXT;
    *address = turned(made(size));
    return 0;
}

aclError aclrtFree(void *address) { return current ? destroyed(turned(address)) : NO_CONTEXT; }

aclError aclrtMemcpy(void *to, size_t room, const void *from, size_t size, aclrtMemcpyKind kind) {
    if (!current || size > room || kind == ACL_MEMCPY_DEVICE_TO_DEVICE) return INVALID;
    if (kind == ACL_MEMCPY_HOST_TO_DEVICE) memcpy(turned(to), from, size);
    else memcpy(to, turned(from), size);
    return 0;
}

aclError aclmdlLoadFromFile(const char *path, uint32_t *number) {
    if (!current) return NO_CONTEXT;
    chip_model *model = made(sizeof *model);
    if (!chip_describe(model, path) || strcmp(model->chip, aclrtGetSocName()))
        return destroyed(model), OTHER_CHIP;
    for (*number = 0; models[*number].model;) ++*number;
    models[*number].model = model;
    models[*number].context = current;
    return 0;
}

aclError aclmdlUnload(uint32_t number) {
    if (current != models[number].context) return NO_CONTEXT;
    destroyed(models[number].model);
    models[number].model = NULL;
    return 0;
}

aclError aclmdlExecute(uint32_t number, const aclmdlDataset *inputs, aclmdlDataset *outputs) {
    const chip_model *model = models[number].model;
    void *memory[MOST_TENSORS];
    char how[MOST_TENSORS + 1] = "";
    if (current != models[number].context) return NO_CONTEXT;
    if (inputs->count != model->inputs || inputs->count + outputs->count != model->count) return INVALID;
    for (int i = 0; i < model->count; i++) {
        const aclDataBuffer *buffer = i < model->inputs ? inputs->buffers[i] : outputs->buffers[i - model->inputs];
        if (buffer->size != (size_t)model->tensors[i].bytes) return INVALID;
        memory[i] = turned(buffer->address);
        how[i] = 'p';
    }
    chip_compute(model, memory, how);
    return 0;
}

aclmdlDesc *aclmdlCreateDesc(void) { return made(sizeof(aclmdlDesc)); }
aclError aclmdlDestroyDesc(aclmdlDesc *description) { return destroyed(description); }
aclError aclmdlGetDesc(aclmdlDesc *own, uint32_t number) { return (own->model = models[number].model) ? 0 : INVALID; }
size_t aclmdlGetNumInputs(aclmdlDesc *own) { return own->model->inputs; }
size_t aclmdlGetNumOutputs(aclmdlDesc *own) { return own->model->count - own->model->inputs; }

#define QUERIES(Side, first) \
    size_t aclmdlGet##Side##SizeByIndex(aclmdlDesc *own, size_t i) { return own->model->tensors[first + i].bytes; } \
    const char *aclmdlGet##Side##NameByIndex(const aclmdlDesc *own, size_t i) { return own->model->tensors[first + i].name; } \
    aclDataType aclmdlGet##Side##DataType(const aclmdlDesc *own, size_t i) { return own->model->tensors[first + i].type; }
QUERIES(Input, 0)
QUERIES(Output, own->model->inputs)

aclmdlDataset *aclmdlCreateDataset(void) { return made(sizeof(aclmdlDataset)); }
aclError aclmdlDestroyDataset(const aclmdlDataset *set) { return destroyed(set); }
aclError aclmdlAddDatasetBuffer(aclmdlDataset *set, aclDataBuffer *buffer) { return set->buffers[set->count++] = buffer, 0; }
aclError aclDestroyDataBuffer(const aclDataBuffer *buffer) { return destroyed(buffer); }

aclDataBuffer *aclCreateDataBuffer(void *address, size_t size) {
    aclDataBuffer *buffer = made(sizeof *buffer);
    *buffer = (aclDataBuffer){address, size};
    return buffer;
}
