#include "tail.h"

#include <math.h>

#define GATHER(value) \
    for (int row = 0; row < batch->count; row++) { \
        ptrdiff_t at = starts[row] + place; \
        to[row] = (float)((value) - zero_point) * scale; \
    } \
    break

static void read_values(const npufit_batch *batch, const npufit_operation *read) {
    const npufit_tensor *tensor = &batch->tensors[read->tensor];
    ptrdiff_t starts[NPUFIT_BATCH];
    for (int row = 0; row < batch->count; row++)
        starts[row] = npufit_start_of(&read->rows, batch->rows[row]);
    for (int i = 0; i < read->output.width; i++) {
        float *to = npufit_column(batch, read->output.first + i);
        float scale = read->scales ? read->scales[i] : 1;
        int32_t zero_point = read->scales ? read->zero_points[i] : 0;
        ptrdiff_t place = npufit_place_of(read, i);
        switch (tensor->type) {
        case NPUFIT_FLOAT32: GATHER(((const float *)tensor->data)[at]);
        case NPUFIT_INT8: GATHER(((const int8_t *)tensor->data)[at]);
        case NPUFIT_UINT8: GATHER(((const uint8_t *)tensor->data)[at]);
        case NPUFIT_INT32: GATHER((int64_t)((const int32_t *)tensor->data)[at]);
        default: GATHER(npufit_value(tensor->type, tensor->data, (size_t)at));
        }
    }
}

/* Unlike fmaxf and fminf, these keep a NaN. */
static inline float larger(float a, float b) { return a > b || isnan(a) ? a : b; }
static inline float smaller(float a, float b) { return a < b || isnan(a) ? a : b; }

static void compute_groups(const npufit_batch *batch, const npufit_operation *own) {
    int count = batch->count, end = own->group * count;
    for (int first = 0; first < own->inputs[0].width; first += own->group)
        for (int row = 0; row < count; row++) {
            const float *from = npufit_column(batch, own->inputs[0].first + first) + row;
            int place = own->kind == TAIL_SOFTMAX ? first : first / own->group;
            float *to = npufit_column(batch, own->output.first + place) + row;
            float most = -INFINITY, sum = 0;
            for (int i = 0; i < end; i += count) most = larger(from[i], most);
            for (int i = 0; i < end; i += count)
                sum += own->kind == TAIL_SOFTMAX ? (to[i] = expf(from[i] - most)) : from[i];
            if (own->kind != TAIL_SOFTMAX) *to = own->kind == TAIL_REDUCEMAX ? most : sum;
            for (int i = 0; own->kind == TAIL_SOFTMAX && i < end; i += count) to[i] /= sum;
        }
}

#define EACH(value) \
    for (int i = 0; i < count; i++) to[i] = (value); \
    break

static void compute_values(npufit_operator kind, float *restrict to, const float *a, const float *b,
                           int count) {
    switch (kind) {
    case TAIL_ABS: EACH(fabsf(a[i]));
    case TAIL_ADD: EACH(a[i] + b[i]);
    case TAIL_DIV: EACH(a[i] / b[i]);
    case TAIL_EXP: EACH(expf(a[i]));
    case TAIL_LOG: EACH(logf(a[i]));
    case TAIL_MAX: EACH(larger(a[i], b[i]));
    case TAIL_MIN: EACH(smaller(a[i], b[i]));
    case TAIL_MUL: EACH(a[i] * b[i]);
    case TAIL_NEG: EACH(-a[i]);
    case TAIL_POW: EACH(powf(a[i], b[i]));
    case TAIL_SIGMOID: EACH(1 / (1 + expf(-a[i])));
    case TAIL_SQRT: EACH(sqrtf(a[i]));
    case TAIL_SUB: EACH(a[i] - b[i]);
    case TAIL_TANH: EACH(tanhf(a[i]));
    default: EACH(a[i]); /* PICK */
    }
}

/* An input of width 1 is repeated. */
static const float *input_of(const npufit_batch *batch, const npufit_operation *own, int input, int i) {
    if (own->kind == TAIL_PICK) return npufit_column(batch, own->places[i]);
    return npufit_column(batch, own->inputs[input].first + (own->inputs[input].width > 1 ? i : 0));
}

void npufit_compute(const npufit_batch *batch) {
    for (int number = 0; number < batch->level->operation_count; number++) {
        const npufit_operation *own = &batch->level->operations[number];
        if (own->kind == TAIL_READ) read_values(batch, own);
        else if (own->group) compute_groups(batch, own);
        else
            for (int i = 0; i < own->output.width; i++)
                compute_values(own->kind, npufit_column(batch, own->output.first + i),
                               input_of(batch, own, 0, i), input_of(batch, own, 1, i), batch->count);
    }
}

void npufit_all_scores(npufit_batch *batch, const npufit_level *levels, int count, float *scores) {
    for (const npufit_level *level = levels; level < levels + count; level++)
        for (int next = 0; next < level->rows;) {
            batch->level = level;
            for (batch->count = 0; batch->count < NPUFIT_BATCH && next < level->rows;)
                batch->rows[batch->count++] = next++;
            npufit_compute(batch);
            for (int row = 0; row < batch->count; row++)
                for (int i = 0; i < level->scores.width; i++)
                    *scores++ = npufit_column(batch, level->scores.first + i)[row];
        }
}
