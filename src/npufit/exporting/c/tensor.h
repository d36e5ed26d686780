/* Tensors, and copies between any two types and layouts. */
#ifndef NPUFIT_TENSOR_H
#define NPUFIT_TENSOR_H

#include "npufit.h"

/* These are ONNX's numbers. */
typedef enum {
    NPUFIT_NO_TYPE = 0,
    NPUFIT_FLOAT32 = 1,
    NPUFIT_UINT8 = 2,
    NPUFIT_INT8 = 3,
    NPUFIT_UINT16 = 4,
    NPUFIT_INT16 = 5,
    NPUFIT_INT32 = 6,
    NPUFIT_INT64 = 7,
    NPUFIT_BOOL = 9,
    NPUFIT_FLOAT16 = 10,
    NPUFIT_FLOAT64 = 11,
    NPUFIT_UINT32 = 12,
    NPUFIT_UINT64 = 13
} npufit_type;

/* A rank or a size that is not known before a run. */
#define NPUFIT_ANY (-1)

/* Dense, in row order. */
typedef struct {
    const char *name;
    npufit_type type;
    int rank;
    int64_t shape[NPUFIT_MAX_RANK];
    void *data;
} npufit_tensor;

/* Values in any layout. With a scale, each stands for (value - zero_point) * scale. */
typedef struct {
    npufit_type type;
    void *data;
    /* Counted in values. */
    int64_t strides[NPUFIT_MAX_RANK];
    float scale;
    int32_t zero_point;
} npufit_array;

size_t npufit_type_size(npufit_type type);
bool npufit_is_float(npufit_type type);
bool npufit_is_fixed(const npufit_tensor *tensor);
size_t npufit_count(int rank, const int64_t *shape);
size_t npufit_bytes(const npufit_tensor *tensor);
double npufit_value(npufit_type type, const void *data, size_t index);

/* Of a tensor's values other than NaN. With none, `least` is above `most`. */
typedef struct {
    double least, most;
} npufit_extremes;

npufit_extremes npufit_extremes_of(const npufit_tensor *tensor);
bool npufit_is_finite(const npufit_tensor *tensor);

/* An array in row order whose axes have room for `sizes` values. */
npufit_array npufit_dense(npufit_type type, void *data, int rank, const int64_t *sizes);

/* The address of the value at this offset. */
static inline void *npufit_at(const npufit_array *array, int64_t offset) {
    return (char *)array->data + offset * (int64_t)npufit_type_size(array->type);
}

/* Steps through a shape in row order. False: that was the last index. */
bool npufit_next(int rank, const int64_t *shape, int64_t *index);
int64_t npufit_offset(int rank, const int64_t *index, const int64_t *strides);

/* Integers are rounded to the nearest, and kept within their range. */
void npufit_copy(const npufit_array *to, const npufit_array *from, int rank, const int64_t *shape);

/* Between a tensor and a device's array, which may divide the same values into other axes. */
void npufit_send(const npufit_array *to, const npufit_tensor *from, int rank, const int64_t *shape);
void npufit_fetch(npufit_tensor *to, const npufit_array *from, int rank, const int64_t *shape);

#endif
