#include "tensor.h"

#include <math.h>
#include <string.h>

/* Values go through a block of doubles, so that the type is looked at once for each block. */
#define BLOCK 256

size_t npufit_type_size(npufit_type type) {
    switch (type) {
    case NPUFIT_BOOL: case NPUFIT_INT8: case NPUFIT_UINT8: return 1;
    case NPUFIT_FLOAT16: case NPUFIT_INT16: case NPUFIT_UINT16: return 2;
    case NPUFIT_FLOAT32: case NPUFIT_INT32: case NPUFIT_UINT32: return 4;
    case NPUFIT_FLOAT64: case NPUFIT_INT64: case NPUFIT_UINT64: return 8;
    default: return 0;
    }
}

bool npufit_is_float(npufit_type type) {
    return type == NPUFIT_FLOAT16 || type == NPUFIT_FLOAT32 || type == NPUFIT_FLOAT64;
}

bool npufit_is_fixed(const npufit_tensor *tensor) {
    for (int axis = 0; axis < tensor->rank; axis++)
        if (tensor->shape[axis] == NPUFIT_ANY) return false;
    return tensor->rank != NPUFIT_ANY;
}

size_t npufit_count(int rank, const int64_t *shape) {
    size_t count = 1;
    for (int axis = 0; axis < rank; axis++) count *= (size_t)shape[axis];
    return count;
}

size_t npufit_bytes(const npufit_tensor *tensor) {
    return npufit_count(tensor->rank, tensor->shape) * npufit_type_size(tensor->type);
}

npufit_array npufit_dense(npufit_type type, void *data, int rank, const int64_t *sizes) {
    npufit_array array = {.type = type, .data = data};
    int64_t stride = 1;
    for (int axis = rank - 1; axis >= 0; axis--) {
        array.strides[axis] = stride;
        stride *= sizes[axis];
    }
    return array;
}

bool npufit_next(int rank, const int64_t *shape, int64_t *index) {
    for (int axis = rank - 1; axis >= 0; axis--) {
        if (++index[axis] < shape[axis]) return true;
        index[axis] = 0;
    }
    return false;
}

int64_t npufit_offset(int rank, const int64_t *index, const int64_t *strides) {
    int64_t offset = 0;
    for (int axis = 0; axis < rank; axis++) offset += index[axis] * strides[axis];
    return offset;
}

static float from_half(npufit_half half) {
    uint32_t bits = (uint32_t)(half & 0x7fff) << 13;
    float value;
    if ((half & 0x7c00) == 0x7c00) bits |= 0x7f800000;
    memcpy(&value, &bits, sizeof value);
    value *= 0x1p112f; /* the exponents' biases differ by 112 */
    return half & 0x8000 ? -value : value;
}

/* To the nearest, and from a tie to the even one. */
static npufit_half to_half(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    uint32_t sign = (bits >> 16) & 0x8000;
    float size = fabsf(value);
    if (isnan(value)) return (npufit_half)(sign | 0x7e00);
    if (size >= 65520.0f) return (npufit_half)(sign | 0x7c00);
    if (size < 0x1p-14f) return (npufit_half)(sign | (uint32_t)lrintf(size * 0x1p24f));
    bits = (bits & 0x7fffffff) - (112u << 23);
    return (npufit_half)(sign | ((bits + 0xfff + ((bits >> 13) & 1)) >> 13));
}

static double nearest(double value, double least, double most) {
    return value >= most ? most : value > least ? rint(value) : least;
}

#define LOAD(T, convert) \
    for (int64_t i = 0; i < count; i++) block[i] = convert(((const T *)data)[i * stride]); \
    break
#define STORE(T, value) \
    for (int64_t i = 0; i < count; i++) ((T *)data)[i * stride] = (T)(value); \
    break

static void load(double *block, npufit_type type, const void *data, int64_t stride, int64_t count) {
    switch (type) {
    case NPUFIT_FLOAT16: LOAD(npufit_half, from_half);
    case NPUFIT_FLOAT32: LOAD(float, (double));
    case NPUFIT_FLOAT64: LOAD(double, (double));
    case NPUFIT_INT8: LOAD(int8_t, (double));
    case NPUFIT_INT16: LOAD(int16_t, (double));
    case NPUFIT_INT32: LOAD(int32_t, (double));
    case NPUFIT_INT64: LOAD(int64_t, (double));
    case NPUFIT_UINT16: LOAD(uint16_t, (double));
    case NPUFIT_UINT32: LOAD(uint32_t, (double));
    case NPUFIT_UINT64: LOAD(uint64_t, (double));
    default: LOAD(uint8_t, (double));
    }
}

static void store(const double *block, npufit_type type, void *data, int64_t stride, int64_t count) {
    switch (type) {
    case NPUFIT_FLOAT16: STORE(npufit_half, to_half((float)block[i]));
    case NPUFIT_FLOAT32: STORE(float, block[i]);
    case NPUFIT_FLOAT64: STORE(double, block[i]);
    case NPUFIT_INT8: STORE(int8_t, nearest(block[i], INT8_MIN, INT8_MAX));
    case NPUFIT_INT16: STORE(int16_t, nearest(block[i], INT16_MIN, INT16_MAX));
    case NPUFIT_INT32: STORE(int32_t, nearest(block[i], INT32_MIN, INT32_MAX));
    case NPUFIT_INT64: STORE(int64_t, nearest(block[i], -0x1p63, 0x1p63 - 1024));
    case NPUFIT_UINT8: STORE(uint8_t, nearest(block[i], 0, UINT8_MAX));
    case NPUFIT_UINT16: STORE(uint16_t, nearest(block[i], 0, UINT16_MAX));
    case NPUFIT_UINT32: STORE(uint32_t, nearest(block[i], 0, UINT32_MAX));
    case NPUFIT_UINT64: STORE(uint64_t, nearest(block[i], 0, 0x1p64 - 2048));
    default: STORE(uint8_t, block[i] != 0);
    }
}

double npufit_value(npufit_type type, const void *data, size_t index) {
    double value;
    load(&value, type, (const char *)data + index * npufit_type_size(type), 1, 1);
    return value;
}

npufit_extremes npufit_extremes_of(const npufit_tensor *tensor) {
    npufit_extremes found = {INFINITY, -INFINITY, false};
    size_t count = npufit_count(tensor->rank, tensor->shape), size = npufit_type_size(tensor->type);
    for (size_t start = 0; start < count; start += BLOCK) {
        double block[BLOCK];
        int64_t length = count - start < BLOCK ? (int64_t)(count - start) : BLOCK;
        load(block, tensor->type, (const char *)tensor->data + start * size, 1, length);
        for (int64_t i = 0; i < length; i++) {
            if (block[i] < found.least) found.least = block[i];
            if (block[i] > found.most) found.most = block[i];
            found.has_nan |= isnan(block[i]) != 0;
        }
    }
    return found;
}

/* `count` values from these offsets on, along `axis`. */
static void copy_row(const npufit_array *to, int64_t to_offset, const npufit_array *from,
                     int64_t from_offset, int axis, int64_t count) {
    int64_t to_size = (int64_t)npufit_type_size(to->type), to_stride = to->strides[axis];
    int64_t from_size = (int64_t)npufit_type_size(from->type), from_stride = from->strides[axis];
    char *target = (char *)to->data + to_offset * to_size;
    const char *source = (const char *)from->data + from_offset * from_size;

    if (to->type == from->type && !to->scale && !from->scale) {
        int64_t run = to_stride == 1 && from_stride == 1 ? count : 1;
        for (int64_t i = 0; i < count; i += run)
            memcpy(target + i * to_stride * to_size, source + i * from_stride * from_size,
                   (size_t)(run * to_size));
        return;
    }
    for (int64_t start = 0; start < count; start += BLOCK) {
        double block[BLOCK];
        int64_t length = count - start < BLOCK ? count - start : BLOCK;
        load(block, from->type, source + start * from_stride * from_size, from_stride, length);
        for (int64_t i = 0; from->scale && i < length; i++)
            block[i] = (float)(block[i] - from->zero_point) * from->scale;
        for (int64_t i = 0; to->scale && i < length; i++)
            block[i] = rint((float)block[i] / to->scale) + to->zero_point;
        store(block, to->type, target + start * to_stride * to_size, to_stride, length);
    }
}

void npufit_copy(const npufit_array *to, const npufit_array *from, int rank, const int64_t *shape) {
    int64_t index[NPUFIT_MAX_RANK] = {0};
    int last = rank ? rank - 1 : 0;
    while (last && shape[last] == 1) last--;
    /* Axes that follow each other in both arrays make one long row. */
    int outer = last;
    int64_t length = rank ? shape[last] : 1;
    while (outer && to->strides[outer - 1] == length * to->strides[last] &&
           from->strides[outer - 1] == length * from->strides[last])
        length *= shape[--outer];

    if (!npufit_count(rank, shape)) return;
    do {
        copy_row(to, npufit_offset(outer, index, to->strides), from,
                 npufit_offset(outer, index, from->strides), last, length);
    } while (npufit_next(outer, shape, index));
}

void npufit_send(const npufit_array *to, const npufit_tensor *from, int rank, const int64_t *shape) {
    npufit_array source = npufit_dense(from->type, from->data, rank, shape);
    npufit_copy(to, &source, rank, shape);
}

void npufit_fetch(npufit_tensor *to, const npufit_array *from, int rank, const int64_t *shape) {
    npufit_array target = npufit_dense(to->type, to->data, rank, shape);
    npufit_copy(&target, from, rank, shape);
}
