#include "tensor.h"

#include <math.h>
#include <string.h>

/* Values are converted a block at a time, so that the type is looked at once for each block. */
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

static inline float from_half(npufit_half half) {
    uint32_t bits = (uint32_t)(half & 0x7fff) << 13 | (uint32_t)(half & 0x8000) << 16;
    float value;
    bits |= (half & 0x7c00) == 0x7c00 ? 0x7f800000 : 0;
    memcpy(&value, &bits, sizeof value);
    return value * 0x1p112f; /* the exponents' biases differ by 112 */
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
    npufit_extremes found = {INFINITY, -INFINITY};
    size_t count = npufit_count(tensor->rank, tensor->shape), size = npufit_type_size(tensor->type);
    for (size_t start = 0; start < count; start += BLOCK) {
        double block[BLOCK];
        int64_t length = count - start < BLOCK ? (int64_t)(count - start) : BLOCK;
        load(block, tensor->type, (const char *)tensor->data + start * size, 1, length);
        for (int64_t i = 0; i < length; i++) {
            if (block[i] < found.least) found.least = block[i];
            if (block[i] > found.most) found.most = block[i];
        }
    }
    return found;
}

/* An exponent with all its bits set, and no other, carries over into the sign's bit. */
#define ALL_FINITE(T, exponent, lowest) \
    { \
        T carried = 0, bits; \
        for (size_t i = 0; i < count; i++) { \
            memcpy(&bits, (const char *)tensor->data + i * sizeof bits, sizeof bits); \
            carried |= (T)((bits & exponent) + lowest); \
        } \
        return carried <= exponent; \
    }

bool npufit_is_finite(const npufit_tensor *tensor) {
    size_t count = tensor->data ? npufit_count(tensor->rank, tensor->shape) : 0;
    switch (tensor->type) {
    case NPUFIT_FLOAT16: ALL_FINITE(uint16_t, 0x7c00, 0x400)
    case NPUFIT_FLOAT32: ALL_FINITE(uint32_t, 0x7f800000, 0x800000)
    case NPUFIT_FLOAT64: ALL_FINITE(uint64_t, 0x7ff0000000000000, 0x10000000000000)
    default: return true;
    }
}

/* Values along one axis of an array. */
typedef struct {
    const npufit_array *array;
    void *data;
    ptrdiff_t stride;
} row;

#define MOVE(size) \
    for (ptrdiff_t i = 0; i < count; i++) \
        memcpy((char *)to.data + i * to.stride * size, (char *)from.data + i * from.stride * size, size); \
    break

static void move_row(row to, row from, ptrdiff_t count) {
    size_t size = npufit_type_size(to.array->type);
    switch (to.stride == 1 && from.stride == 1 ? 0 : size) {
    case 0: memcpy(to.data, from.data, (size_t)count * size); break;
    case 1: MOVE(1);
    case 2: MOVE(2);
    case 4: MOVE(4);
    default: MOVE(8);
    }
}

/* The types at an NPU's edges. A float holds all their values, and is faster than a double. */
static bool fits_a_float(npufit_type type) {
    return type == NPUFIT_FLOAT32 || (npufit_type_size(type) <= 2 && type != NPUFIT_BOOL);
}

/* Unlike lrintf, a compiler can do this for several values at once. The sum ends in that integer. */
static inline int32_t nearest_small(float value, float least, float most) {
    float above = value > least ? value : least, sum = (above < most ? above : most) + 0x1.8p23f;
    int32_t bits;
    memcpy(&bits, &sum, sizeof bits);
    return bits - 0x4b400000;
}

#define TO_FLOATS(T, convert) \
    for (ptrdiff_t i = 0; i < count; i++) \
        block[i] = (convert(((const T *)from.data)[i * from.stride]) - zero) * scale; \
    break
#define FROM_FLOATS(T, value) \
    for (ptrdiff_t i = 0; i < count; i++) ((T *)to.data)[i * to.stride] = (T)(value); \
    break
#define QUANTIZE(T, least, most) \
    FROM_FLOATS(T, nearest_small(block[i] / scale, least - zero, most - zero) + (int32_t)zero)

static void convert_by_floats(row to, row from, ptrdiff_t count) {
    float block[BLOCK], scale = from.array->scale ? from.array->scale : 1;
    float zero = from.array->scale ? (float)from.array->zero_point : 0;
    switch (from.array->type) {
    case NPUFIT_FLOAT16: TO_FLOATS(npufit_half, from_half);
    case NPUFIT_FLOAT32: TO_FLOATS(float, (float));
    case NPUFIT_INT8: TO_FLOATS(int8_t, (float));
    case NPUFIT_INT16: TO_FLOATS(int16_t, (float));
    case NPUFIT_UINT8: TO_FLOATS(uint8_t, (float));
    default: TO_FLOATS(uint16_t, (float));
    }
    scale = to.array->scale ? to.array->scale : 1;
    zero = to.array->scale ? (float)to.array->zero_point : 0;
    switch (to.array->type) {
    case NPUFIT_FLOAT16: FROM_FLOATS(npufit_half, to_half(block[i]));
    case NPUFIT_FLOAT32: FROM_FLOATS(float, block[i]);
    case NPUFIT_INT8: QUANTIZE(int8_t, INT8_MIN, INT8_MAX);
    case NPUFIT_INT16: QUANTIZE(int16_t, INT16_MIN, INT16_MAX);
    case NPUFIT_UINT8: QUANTIZE(uint8_t, 0, UINT8_MAX);
    default: QUANTIZE(uint16_t, 0, UINT16_MAX);
    }
}

static void convert_by_doubles(row to, row from, ptrdiff_t count) {
    double block[BLOCK];
    load(block, from.array->type, from.data, from.stride, count);
    for (ptrdiff_t i = 0; from.array->scale && i < count; i++)
        block[i] = (float)(block[i] - from.array->zero_point) * from.array->scale;
    for (ptrdiff_t i = 0; to.array->scale && i < count; i++)
        block[i] = rint((float)block[i] / to.array->scale) + to.array->zero_point;
    store(block, to.array->type, to.data, to.stride, count);
}

/* `count` values from these offsets on, along `axis`. */
static void copy_row(const npufit_array *to, int64_t to_offset, const npufit_array *from,
                     int64_t from_offset, int axis, int64_t count) {
    bool is_same = to->type == from->type && !to->scale && !from->scale;
    bool is_narrow = fits_a_float(to->type) && fits_a_float(from->type);
    int64_t most = is_same ? count : BLOCK;
    for (int64_t start = 0; start < count; start += most) {
        row target = {to, npufit_at(to, to_offset + start * to->strides[axis]), to->strides[axis]};
        row source = {from, npufit_at(from, from_offset + start * from->strides[axis]), from->strides[axis]};
        (is_same ? move_row : is_narrow ? convert_by_floats : convert_by_doubles)(
            target, source, (ptrdiff_t)(count - start < most ? count - start : most));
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
    if (from->data) npufit_copy(to, &source, rank, shape);
}

void npufit_fetch(npufit_tensor *to, const npufit_array *from, int rank, const int64_t *shape) {
    npufit_array target = npufit_dense(to->type, to->data, rank, shape);
    npufit_copy(&target, from, rank, shape);
}
