/* The bundle's tail, as a program for one row: a candidate box, a step of a text, or a pixel of a
 * mask. Only the rows that may be a result are computed. */
#ifndef NPUFIT_TAIL_H
#define NPUFIT_TAIL_H

#include "program.h"

#define NPUFIT_BATCH 32

/* From ABS on, these are ONNX's operators. */
typedef enum {
    TAIL_READ, TAIL_PICK, TAIL_SOFTMAX, TAIL_REDUCESUM, TAIL_REDUCEMAX,
    TAIL_ABS, TAIL_ADD, TAIL_DIV, TAIL_EXP, TAIL_LOG, TAIL_MAX, TAIL_MIN, TAIL_MUL, TAIL_NEG,
    TAIL_POW, TAIL_SIGMOID, TAIL_SQRT, TAIL_SUB, TAIL_TANH
} npufit_operator;

/* Some of a row's floats, which follow each other. */
typedef struct {
    int first, width;
} npufit_span;

typedef struct {
    npufit_operator kind;
    npufit_span output, inputs[2];
    /* Of SOFTMAX and the reductions: how many values belong together. */
    int group;
    /* Of READ: where each row starts in the tensor, and each value's place from there. Of PICK:
     * the places among the row's floats. Without `places`, they are `step` apart. */
    int tensor;
    npufit_view rows;
    const int32_t *places;
    int step;
    /* Of a READ of quantized values: one of each for every place. */
    const float *scales;
    const int32_t *zero_points;
} npufit_operation;

/* Rows that share one program, such as the cells of one feature map. */
typedef struct {
    int rows, operation_count;
    const npufit_operation *operations;
    /* Null, or a READ. No score of a row is over its largest value, or over the Sigmoid of that. */
    const npufit_operation *gate;
    bool gate_has_sigmoid;
    /* An output that it lacks has no width. Prototypes, and classes alone, count as `scores`. */
    npufit_span scores, boxes, classes, keypoints, coefficients;
} npufit_level;

/* Rows that are computed together. */
typedef struct {
    const npufit_tensor *tensors;
    const npufit_level *level;
    int count, rows[NPUFIT_BATCH];
    float *values;
} npufit_batch;

/* The float at this place of a row, for each row of the batch. */
static inline float *npufit_column(const npufit_batch *batch, int place) {
    return batch->values + (size_t)place * (size_t)batch->count;
}

void npufit_compute(const npufit_batch *batch);

/* Writes the scores of all rows of these levels, one row after another. */
void npufit_all_scores(npufit_batch *batch, const npufit_level *levels, int count, float *scores);

/* For each row: 0 if it cannot reach the threshold. Integers are compared as they are. */
void npufit_gate(const npufit_tensor *tensors, const npufit_level *level, float threshold,
                 uint8_t *flags);

static inline ptrdiff_t npufit_place_of(const npufit_operation *read, int value) {
    return read->places ? read->places[value] : (ptrdiff_t)value * read->step;
}

static inline ptrdiff_t npufit_start_of(const npufit_view *rows, int row) {
    int64_t start = rows->offset;
    for (int axis = rows->rank - 1; axis >= 0; row /= (int)rows->shape[axis--])
        start += row % (int)rows->shape[axis] * rows->strides[axis];
    return (ptrdiff_t)start;
}

#endif
