/* Finds the rows of a tail that may reach the threshold, in one pass along the tensor's memory. */
#include "tail.h"

#include <math.h>
#include <string.h>

/* What is this little under the threshold passes, as the score itself is rounded. */
#define MARGIN 1e-3

/* Few values pass, so this many are first looked at as a whole. */
#define CHUNK 128

/* Looks at `count` values that are `step` apart. They are of as many rows, or of `one_row`. */
#define MARK(T, lowest, highest) \
    { \
        const T *values = (const T *)tensor->data + start; \
        T least = (T)(bound < lowest ? lowest : bound > highest ? highest : bound); \
        for (int first = 0; first < count; first += CHUNK) { \
            int any = 0, end = count - first < CHUNK ? count : first + CHUNK; \
            for (int i = first; i < end; i++) any |= -(values[i * step] >= least); \
            if (any && one_row) *flags = 1; \
            for (int i = first; any && !one_row && i < end; i++) flags[i] |= values[i * step] >= least; \
        } \
    } \
    break

static void mark(uint8_t *restrict flags, const npufit_tensor *tensor, ptrdiff_t start,
                 ptrdiff_t step, int count, double bound, bool one_row) {
    switch (tensor->type) {
    case NPUFIT_FLOAT32: MARK(float, -INFINITY, INFINITY);
    case NPUFIT_INT8: MARK(int8_t, INT8_MIN, INT8_MAX);
    case NPUFIT_UINT8: MARK(uint8_t, 0, UINT8_MAX);
    case NPUFIT_INT16: MARK(int16_t, INT16_MIN, INT16_MAX);
    case NPUFIT_UINT16: MARK(uint16_t, 0, UINT16_MAX);
    case NPUFIT_INT32: MARK(int32_t, INT32_MIN, INT32_MAX);
    default: memset(flags, 1, one_row ? 1 : (size_t)count);
    }
}

static double as_stored(const npufit_operation *read, int value, double bound) {
    if (!read->scales) return bound;
    return read->scales[value] > 0 ? floor(bound / read->scales[value]) + read->zero_points[value]
                                   : -INFINITY;
}

void npufit_gate(const npufit_tensor *tensors, const npufit_level *level, float threshold,
                 uint8_t *flags) {
    const npufit_operation *read = level->gate;
    double least = threshold - MARGIN;
    memset(flags, !read || least <= 0, (size_t)level->rows);
    if (!read || least <= 0) return;

    const npufit_tensor *tensor = &tensors[read->tensor];
    const npufit_view *rows = &read->rows;
    double bound = level->gate_has_sigmoid ? log(least / (1 - least)) : least;
    int width = read->output.width, last = rows->rank - 1;
    if (!read->places && read->step == 1 && width > 1) { /* a row's values lie together */
        double lowest = INFINITY;
        for (int i = 0; i < width; i++) lowest = fmin(lowest, as_stored(read, i, bound));
        for (int row = 0; row < level->rows; row++)
            mark(flags + row, tensor, npufit_start_of(rows, row), 1, width, lowest, true);
        return;
    }
    for (int i = 0; i < width; i++)
        for (int row = 0; row < level->rows; row += (int)rows->shape[last])
            mark(flags + row, tensor, npufit_start_of(rows, row) + npufit_place_of(read, i),
                 (ptrdiff_t)rows->strides[last], (int)rows->shape[last], as_stored(read, i, bound),
                 false);
}
