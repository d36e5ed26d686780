/* A stand-in for Horizon's libdnn 1.x, written from its manual. The test describes the tensors
 * and computes. The BPU has memory of its own here, so a missing flush gives wrong answers. */
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID = -6000001, INVALIDATE = 1, CLEAN = 2, MOST = 8 };
typedef struct { int32_t size[8], rank; } Shape;
typedef struct { int32_t count; uint8_t *data; } Shifts;
typedef struct { int32_t count; float *data; int32_t zeros; int8_t *zero_data; } Scales;
typedef struct {
    Shape valid, aligned;
    int32_t layout, type;
    Shifts shifts;
    Scales scales;
    int32_t quantization, axis, bytes, stride[8];
} Properties;
typedef struct { uint64_t physical; void *virtual; uint32_t size; } Memory;
typedef struct { Memory memory[4]; Properties properties; } Tensor;
typedef struct { int32_t bpu, dsp, priority, more; int64_t id; int32_t reserved[2]; } Control;

/* Side 0 is the inputs. Handles are addresses of statics, so one that lost its top half fails. */
static struct { int32_t count; char names[MOST][160]; Properties tensors[MOST]; } sides[2];
static char packed, model, task;
static void *addresses[2][MOST];
static int32_t padded[MOST];
char version[32] = "1.24.5";
int32_t alive;
void (*compute)(void **inputs, int32_t *padded, void **outputs);

void forget(void) { memset(sides, 0, sizeof sides); }

void describe(int side, const char *name, int type, int rank, int *valid, int *aligned, int bytes) {
    int index = sides[side].count++;
    Properties *each = &sides[side].tensors[index];
    strcpy(sides[side].names[index], name);
    memcpy(each->valid.size, valid, rank * sizeof(int));
    memcpy(each->aligned.size, aligned, rank * sizeof(int));
    each->valid.rank = each->aligned.rank = rank;
    each->type = type;
    each->bytes = bytes;
}

const char *hbDNNGetVersion(void) { return version; }

int32_t hbDNNInitializeFromFiles(void **handle, const char **files, int32_t count) {
    if (count != 1 || !strstr(files[0], ".bin")) return INVALID;
    *handle = &packed;
    alive++;
    return 0;
}

int32_t hbDNNRelease(void *handle) { return handle == &packed ? (alive--, 0) : INVALID; }

int32_t hbDNNGetModelNameList(const char ***names, int32_t *count, void *handle) {
    static const char *list[] = {"model"};
    *names = list;
    *count = 1;
    return handle == &packed ? 0 : INVALID;
}

int32_t hbDNNGetModelHandle(void **out, void *handle, const char *name) {
    *out = &model;
    return handle == &packed && !strcmp(name, "model") ? 0 : INVALID;
}

#define QUERIES(Side, side) \
    int32_t hbDNNGet##Side##Count(int32_t *count, void *handle) { \
        *count = sides[side].count; \
        return handle == &model ? 0 : INVALID; \
    } \
    int32_t hbDNNGet##Side##Name(const char **name, void *handle, int32_t index) { \
        *name = sides[side].names[index]; \
        return handle == &model ? 0 : INVALID; \
    } \
    int32_t hbDNNGet##Side##TensorProperties(Properties *out, void *handle, int32_t index) { \
        *out = sides[side].tensors[index]; \
        return handle == &model ? 0 : INVALID; \
    }
QUERIES(Input, 0)
QUERIES(Output, 1)

int32_t hbSysAllocCachedMem(Memory *memory, uint32_t size) {
    memory->virtual = memset(malloc(size), 0x55, size);
    memory->physical = (uintptr_t)memset(malloc(size), 0x55, size);
    memory->size = size;
    alive++;
    return 0;
}

int32_t hbSysFreeMem(Memory *memory) {
    free(memory->virtual);
    free((void *)(uintptr_t)memory->physical);
    alive--;
    return 0;
}

int32_t hbSysFlushMem(Memory *memory, int32_t flag) {
    void *own = (void *)(uintptr_t)memory->physical;
    if (flag == CLEAN) memcpy(own, memory->virtual, memory->size);
    else if (flag == INVALIDATE) memcpy(memory->virtual, own, memory->size);
    else return INVALID;
    return 0;
}

static int same(const Shape *one, const Shape *other) { return !memcmp(one, other, sizeof *one); }

int32_t hbDNNInfer(void **out, Tensor **outputs, const Tensor *inputs, void *handle, Control *how) {
    if (*out || handle != &model || how->more || how->bpu > 2) return INVALID;
    for (int side = 0; side < 2; side++)
        for (int index = 0; index < sides[side].count; index++) {
            const Tensor *given = side ? &(*outputs)[index] : &inputs[index];
            const Properties *own = &sides[side].tensors[index], *theirs = &given->properties;
            /* An input may come without its padding, if its aligned shape says so. */
            int aligned = same(&theirs->aligned, &own->aligned);
            if (!aligned && (side || !same(&theirs->aligned, &own->valid))) return INVALID;
            if (!same(&theirs->valid, &own->valid) || theirs->type != own->type) return INVALID;
            if (given->memory[0].size < (uint32_t)own->bytes) return INVALID;
            if (!side) padded[index] = aligned;
            addresses[side][index] = (void *)(uintptr_t)given->memory[0].physical;
        }
    *out = &task;
    alive++;
    return 0;
}

int32_t hbDNNWaitTaskDone(void *handle, int32_t milliseconds) {
    if (handle != &task || milliseconds > 0) return INVALID;
    compute(addresses[0], padded, addresses[1]);
    return 0;
}

int32_t hbDNNReleaseTask(void *handle) { return handle == &task ? (alive--, 0) : INVALID; }
