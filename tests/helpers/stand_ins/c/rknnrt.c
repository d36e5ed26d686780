/* A stand-in for Rockchip's librknnrt, written from its manual, the RKNNRT API Reference 2.3.2.
 * With SMALL it is librknnmrt, which lacks the calls that table 4-1 says. */
#include <rknn_api.h>
#include <stdlib.h>
#include <string.h>

#include "chip.h"

typedef struct context {
    chip_model model;
    struct context *parent;
    int memories, children;
    void *memory[MOST_TENSORS];
    rknn_tensor_attr given[MOST_TENSORS];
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

#ifndef SMALL
int rknn_dup_context(rknn_context *from, rknn_context *to) {
    context *own = calloc(1, sizeof *own);
    own->model = (own->parent = of(*from))->model;
    own->parent->children++;
    *to = (uintptr_t)own;
    chip_alive++;
    return 0;
}
#endif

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

static int size_of(const chip_tensor *tensor) { return tensor->type == RKNN_TENSOR_INT8 ? 1 : 2; }

static void describe(const chip_tensor *tensor, rknn_query_cmd what, rknn_tensor_attr *form) {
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
    if (what < RKNN_QUERY_NATIVE_INPUT_ATTR || tensor->form != BLOCKED) return;

    const int32_t *s = tensor->shape;
    uint32_t channels = s[last ? 3 : 1], height = s[last ? 1 : 2], width = s[last ? 2 : 3];
    if (what == RKNN_QUERY_NATIVE_NHWC_OUTPUT_ATTR) {
        memcpy(form->dims, (uint32_t[]){s[0], height, width, channels}, 4 * sizeof(uint32_t));
        form->fmt = RKNN_TENSOR_NHWC;
        return;
    }
    /* Boards show an even number of blocks, such as [1, 6, 80, 80, 16] for 80 channels. */
    uint32_t block = 16 / size_of(tensor), blocks = (channels + 2 * block - 1) / (2 * block) * 2;
    memcpy(form->dims, (uint32_t[]){s[0], blocks, height, width, block}, 5 * sizeof(uint32_t));
    form->n_dims = 5;
    form->n_elems = s[0] * blocks * height * width * block;
    form->size = form->size_with_stride = form->n_elems * size_of(tensor);
    form->fmt = RKNN_TENSOR_NC1HWC2;
}

/* As the README of rknn-toolkit2's rknn_mobilenet_demo says. */
static int lacks_nhwc_outputs(const chip_model *model) {
    return !strcmp(model->chip, "rv1103b") || !strcmp(model->chip, "rv1106b");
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
    if (what == RKNN_QUERY_NATIVE_NHWC_OUTPUT_ATTR && lacks_nhwc_outputs(model)) return RKNN_ERR_PARAM_INVALID;
    rknn_tensor_attr *form = answer;
    int output = what != RKNN_QUERY_INPUT_ATTR && what != RKNN_QUERY_NATIVE_INPUT_ATTR;
    if (size != sizeof *form || form->index >= (uint32_t)(output ? model->count - model->inputs : model->inputs))
        return RKNN_ERR_PARAM_INVALID;
    describe(&model->tensors[form->index + output * model->inputs], what, form);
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

/* An input that passes through has the NPU's own form (page 12). */
static rknn_query_cmd form_for(const chip_model *model, const chip_tensor *tensor, const rknn_tensor_attr *given) {
    if (!tensor->is_output) return given->pass_through ? RKNN_QUERY_NATIVE_INPUT_ATTR : RKNN_QUERY_INPUT_ATTR;
    if (lacks_nhwc_outputs(model)) return RKNN_QUERY_NATIVE_OUTPUT_ATTR;
#ifdef SMALL /* as runtime 1.6.0, in issue 433 of rknn-toolkit2 */
    return RKNN_QUERY_NATIVE_NHWC_OUTPUT_ATTR;
#else
    return RKNN_QUERY_OUTPUT_ATTR;
#endif
}

int rknn_set_io_mem(rknn_context handle, rknn_tensor_mem *memory, rknn_tensor_attr *given) {
    context *own = of(handle);
    for (int i = 0; i < own->model.count; i++) {
        const chip_tensor *tensor = &own->model.tensors[i];
        rknn_tensor_attr wanted = {0};
        describe(tensor, form_for(&own->model, tensor, given), &wanted);
        if (strcmp(tensor->name, given->name)) continue;
        int bytes = given->type == RKNN_TENSOR_UINT8 && tensor->form == CHANNELS_LAST;
        if (given->fmt != wanted.fmt || given->w_stride != wanted.w_stride ||
            (given->type != wanted.type && !bytes) ||
            ((bytes || tensor->is_output) && given->pass_through) || memory->size < wanted.size_with_stride)
            return RKNN_ERR_PARAM_INVALID;
        own->memory[i] = memory->virt_addr;
        own->given[i] = *given;
        own->how[i] = bytes ? 'b' : 'p';
        return 0;
    }
    return RKNN_ERR_PARAM_INVALID;
}

/* The server takes NHWC. What does not pass through counts as real values, and is quantized. */
static void take_input(const chip_tensor *tensor, const rknn_tensor_attr *given, const char *from, char *to) {
    int size = size_of(tensor), channels = tensor->shape[3], pixels = tensor->shape[1] * tensor->shape[2];
    if (given->fmt != RKNN_TENSOR_NC1HWC2) memcpy(to, from, tensor->bytes);
    for (int i = 0; given->fmt == RKNN_TENSOR_NC1HWC2 && i < tensor->bytes / size; i++) {
        int channel = i % channels, pixel = i / channels % pixels, block = given->dims[4];
        int plane = i / channels / pixels * given->dims[1] + channel / block;
        memcpy(to + i * size, from + ((plane * pixels + pixel) * block + channel % block) * size, size);
    }
    for (int i = 0; !given->pass_through && given->type == RKNN_TENSOR_INT8 && i < tensor->bytes; i++) {
        float step = (int8_t)to[i] / tensor->scale + tensor->zero_point + 128.5f;
        to[i] = (step < 0 ? 0 : step > 255 ? 255 : (int)step) - 128;
    }
}

/* The server gives NCHW. */
static void give_output(const chip_tensor *tensor, const rknn_tensor_attr *given, const char *from, char *to) {
    int size = size_of(tensor), channels = tensor->shape[1], pixels = tensor->shape[2] * tensor->shape[3];
    if (given->fmt != RKNN_TENSOR_NHWC && given->fmt != RKNN_TENSOR_NC1HWC2) memcpy(to, from, tensor->bytes);
    for (int i = 0; given->fmt == RKNN_TENSOR_NC1HWC2 && i < tensor->bytes / size; i++) {
        int channel = i / pixels % channels, block = given->dims[4];
        int plane = i / pixels / channels * given->dims[1] + channel / block;
        memcpy(to + ((plane * pixels + i % pixels) * block + channel % block) * size, from + i * size, size);
    }
    for (int i = 0; given->fmt == RKNN_TENSOR_NHWC && i < tensor->bytes / size; i++) {
        int plane = i / channels / pixels * channels + i % channels;
        memcpy(to + i * size, from + (plane * pixels + i / channels % pixels) * size, size);
    }
}

int rknn_run(rknn_context handle, void *more) {
    context *own = of(handle);
    const chip_model *model = &own->model;
    void *plain[MOST_TENSORS];
    if (more || strlen(own->how) != (size_t)model->count) return RKNN_ERR_PARAM_INVALID;
    for (int i = 0; i < model->count; i++) {
        plain[i] = malloc(model->tensors[i].bytes);
        if (i < model->inputs) take_input(&model->tensors[i], &own->given[i], own->memory[i], plain[i]);
    }
    chip_compute(model, plain, own->how);
    for (int i = 0; i < model->count; i++) {
        if (i >= model->inputs) give_output(&model->tensors[i], &own->given[i], plain[i], own->memory[i]);
        free(plain[i]);
    }
    return 0;
}
