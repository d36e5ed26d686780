/* A stand-in for Rockchip's librknnrt, written from its manual. With SMALL it is librknnmrt. */
#include <rknn_api.h>
#include <stdlib.h>
#include <string.h>

#include "chip.h"

typedef struct context {
    chip_model model;
    struct context *parent;
    int memories, children;
    void *memory[MOST_TENSORS];
    char how[MOST_TENSORS + 1];
} context;

static context *of(rknn_context handle) { return (context *)(uintptr_t)handle; }

int rknn_init(rknn_context *handle, void *path, uint32_t size, uint32_t flags, void *more) {
    context *own = calloc(1, sizeof *own);
    if (size || flags || more || !chip_describe(&own->model, path)) {
        free(own);
        return RKNN_ERR_MODEL_INVALID;
    }
    *handle = (uintptr_t)own;
    chip_alive++;
    return 0;
}

int rknn_dup_context(rknn_context *from, rknn_context *to) {
    context *own = calloc(1, sizeof *own);
    own->model = (own->parent = of(*from))->model;
    own->parent->children++;
    *to = (uintptr_t)own;
    chip_alive++;
    return 0;
}

int rknn_destroy(rknn_context handle) {
    context *own = of(handle);
    chip_require(!own->memories && !own->children, "a context goes before its memory or its copy");
    if (own->parent) own->parent->children--;
    free(own);
    chip_alive--;
    return 0;
}

#ifndef SMALL
int rknn_set_core_mask(rknn_context handle, rknn_core_mask mask) {
    const char *chip = of(handle)->model.chip;
    unsigned cores = !strcmp(chip, "rk3588") ? 7 : !strcmp(chip, "rk3576") ? 3 : 0;
    return cores && !(mask & ~cores) ? 0 : RKNN_ERR_PARAM_INVALID;
}
#endif

static void describe(const chip_tensor *tensor, int native, rknn_tensor_attr *form) {
    strcpy(form->name, tensor->name);
    form->type = tensor->type;
    form->n_dims = tensor->rank;
    form->n_elems = 1;
    for (int axis = 0; axis < tensor->rank; axis++) form->n_elems *= form->dims[axis] = tensor->shape[axis];
    form->size = form->size_with_stride = tensor->bytes;
    form->qnt_type = tensor->scale ? RKNN_TENSOR_QNT_AFFINE_ASYMMETRIC : RKNN_TENSOR_QNT_NONE;
    form->scale = tensor->scale ? tensor->scale : 1;
    form->zp = tensor->zero_point;
    int last = !tensor->is_output && tensor->form != PLAIN;
    form->fmt = last ? RKNN_TENSOR_NHWC : tensor->rank == 4 ? RKNN_TENSOR_NCHW : RKNN_TENSOR_UNDEFINED;
    form->w_stride = last ? tensor->padded[2] : 0;
    if (native && tensor->form == BLOCKED) {
        const int32_t *s = tensor->shape;
        uint32_t channels = last ? s[3] : s[1];
        uint32_t dims[] = {s[0], (channels + 15) / 16, s[last ? 1 : 2], s[last ? 2 : 3], 16};
        memcpy(form->dims, dims, sizeof dims);
        form->n_dims = 5;
        form->fmt = RKNN_TENSOR_NC1HWC2;
    }
}

int rknn_query(rknn_context handle, rknn_query_cmd what, void *answer, uint32_t size) {
    const chip_model *model = &of(handle)->model;
    if (what == RKNN_QUERY_IN_OUT_NUM && size == sizeof(rknn_input_output_num)) {
        *(rknn_input_output_num *)answer = (rknn_input_output_num){model->inputs, model->count - model->inputs};
        return 0;
    }
    if (what == RKNN_QUERY_SDK_VERSION && size == sizeof(rknn_sdk_version)) {
        strcpy(((rknn_sdk_version *)answer)->api_version, model->version);
        return 0;
    }
    rknn_tensor_attr *form = answer;
    int output = what == RKNN_QUERY_OUTPUT_ATTR || what == RKNN_QUERY_NATIVE_OUTPUT_ATTR;
    if (size != sizeof *form || form->index >= (uint32_t)(output ? model->count - model->inputs : model->inputs))
        return RKNN_ERR_PARAM_INVALID;
    describe(&model->tensors[form->index + output * model->inputs], what >= RKNN_QUERY_NATIVE_INPUT_ATTR, form);
    return 0;
}

rknn_tensor_mem *rknn_create_mem(rknn_context handle, uint32_t size) {
    rknn_tensor_mem *memory = calloc(1, sizeof *memory);
    memory->virt_addr = memset(malloc(memory->size = size), 0x55, size);
    of(handle)->memories++;
    return memory;
}

int rknn_destroy_mem(rknn_context handle, rknn_tensor_mem *memory) {
    free(memory->virt_addr);
    free(memory);
    of(handle)->memories--;
    return 0;
}

/* It takes a tensor as the plain query describes it, or a picture as bytes. */
int rknn_set_io_mem(rknn_context handle, rknn_tensor_mem *memory, rknn_tensor_attr *given) {
    context *own = of(handle);
    for (int i = 0; i < own->model.count; i++) {
        const chip_tensor *tensor = &own->model.tensors[i];
        rknn_tensor_attr wanted = {0};
        describe(tensor, 0, &wanted);
        if (strcmp(tensor->name, given->name)) continue;
        int bytes = given->type == RKNN_TENSOR_UINT8 && tensor->form == CHANNELS_LAST;
        int converts = bytes || tensor->form == BLOCKED;
        if (given->fmt != wanted.fmt || given->w_stride != wanted.w_stride ||
            (given->type != wanted.type && !bytes) || (converts && given->pass_through) ||
            memory->size < wanted.size_with_stride)
            return RKNN_ERR_PARAM_INVALID;
        own->memory[i] = memory->virt_addr;
        own->how[i] = bytes ? 'b' : 'p';
        return 0;
    }
    return RKNN_ERR_PARAM_INVALID;
}

int rknn_run(rknn_context handle, void *more) {
    context *own = of(handle);
    if (more || strlen(own->how) != (size_t)own->model.count) return RKNN_ERR_PARAM_INVALID;
    chip_compute(&own->model, own->memory, own->how);
    return 0;
}
