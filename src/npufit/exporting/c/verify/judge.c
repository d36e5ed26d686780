#include "judge.h"

#include <math.h>
#include <stdio.h>
#include <stdlib.h>

/* npufit's verdict/limits_for_c.py says what each of these is. */
typedef struct {
    int rank, row_axis, class_axis;
    const int64_t *shape, *row_counts, *kept;
    int64_t kept_count;
    size_t weight_count, level_count;
    const void *low, *high;
    const float *units, *faints, *weights;
    const int32_t *levels;
    const uint8_t *standings;
    const double *bounds, *slices, *level_sums;
} limits;

enum { LARGEST, WHOLE, ABSOLUTE, MOST_CHANGED, MOST_WITH_TIES };
enum { TOP, TIED, BEHIND };

static limits read_limits(sample *from) {
    limits own;
    own.rank = (int)next_number(from);
    own.row_axis = (int)next_number(from);
    own.kept_count = next_number(from);
    own.class_axis = (int)next_number(from);
    own.weight_count = (size_t)next_number(from);
    own.level_count = (size_t)next_number(from);
    own.shape = next_array(from);
    own.row_counts = next_array(from);
    own.kept = next_array(from);
    own.low = next_array(from);
    own.high = next_array(from);
    own.units = next_array(from);
    own.faints = next_array(from);
    own.weights = next_array(from);
    own.levels = next_array(from);
    own.standings = next_array(from);
    own.bounds = next_array(from);
    own.slices = next_array(from);
    own.level_sums = next_array(from);
    if (!own.high) own.high = own.low;
    return own;
}

static void note(verdict *worst, double share, const char *where, long long a, long long b) {
    if (share <= worst->share) return;
    worst->share = isnan(share) ? INFINITY : share;
    snprintf(worst->where, sizeof worst->where, where, a, b);
}

static double logit(double value, double faint) {
    return log(value + faint) - log(1 - value + faint);
}

/* How far `got` lies outside what near-ties allow for value `i`. */
static double distance(const limits *own, npufit_type type, size_t i, double got, bool as_logit) {
    double low = npufit_value(type, own->low, i), high = npufit_value(type, own->high, i);
    if ((low <= got && got <= high) || (isnan(low) && isnan(got))) return 0;
    if (!npufit_is_float(type)) return 1;
    if (!isfinite(got) || !isfinite(low)) return INFINITY;
    double start = got < low ? low : high, faint = as_logit && own->faints ? own->faints[i] : 0;
    if (!faint || start < 0 || start > 1) return fabs(got - start);
    /* Rounding moves a probability's logit, so that is where its errors are alike. */
    double inside = fmin(fmax(got, 0), 1), slope = 1 / (start + faint) + 1 / (1 - start + faint);
    return fabs((logit(inside, faint) - logit(start, faint)) / slope + got - inside);
}

static void judge_in_place(const limits *own, const npufit_tensor *output, int kept_axis,
                           verdict *worst) {
    size_t starts[NPUFIT_MAX_RANK + 1] = {0}, count = npufit_count(own->rank, own->shape);
    for (int axis = 0; axis < own->rank; axis++)
        starts[axis + 1] = starts[axis] + (size_t)own->shape[axis];
    size_t regions = starts[own->rank] + own->level_count + own->weight_count;
    double whole = 0, *sums = calloc(regions + 1, sizeof *sums);
    if (!sums) {
        note(worst, INFINITY, "there is too little memory to compare it", 0, 0);
        return;
    }
    double *by_level = sums + starts[own->rank], *lost = by_level + own->level_count;
    npufit_array array = npufit_dense(output->type, NULL, output->rank, output->shape);
    int64_t index[NPUFIT_MAX_RANK] = {0};
    for (size_t i = 0; i < count; i++, npufit_next(own->rank, own->shape, index)) {
        int64_t place = npufit_offset(own->rank, index, array.strides);
        if (own->kept)
            place += (own->kept[index[kept_axis]] - index[kept_axis]) * array.strides[kept_axis];
        double got = npufit_value(output->type, output->data, (size_t)place);
        double error = distance(own, output->type, i, got, true), units = error / own->units[i];
        note(worst, fmax(units / own->bounds[LARGEST], error / own->bounds[ABSOLUTE]),
             "at value %lld", place, 0);
        if (!isfinite(error)) note(worst, INFINITY, "NaN or infinity at value %lld", place, 0);
        whole += units * units;
        for (int axis = 0; axis < own->rank; axis++)
            sums[starts[axis] + (size_t)index[axis]] += units * units;
        if (own->levels) by_level[own->levels[i]] += units * units;
        double plain = distance(own, output->type, i, got, false);
        for (size_t k = 0; isfinite(plain) && k < own->weight_count; k++)
            lost[k] += pow(plain * own->weights[k * count + i], 2);
    }
    if (whole) note(worst, sqrt(whole / own->bounds[WHOLE]), "as a whole", 0, 0);
    for (int axis = 0; axis < own->rank; axis++)
        for (size_t i = starts[axis]; i < starts[axis + 1]; i++)
            if (sums[i])
                note(worst, sqrt(sums[i] / own->slices[i]), "at %lld of axis %lld",
                     (long long)(i - starts[axis]), axis);
    /* These name no place, so they speak only if nothing above has failed. */
    for (size_t level = 0; level < own->level_count && worst->share <= 1; level++)
        note(worst, sqrt(by_level[level] / own->level_sums[level]), "in values of one size", 0, 0);
    for (size_t k = 0; k < own->weight_count && worst->share <= 1; k++)
        note(worst, sqrt(lost[k]), "in the noise over the spread", 0, 0);
    free(sums);
}

static void judge_classes(const limits *own, const npufit_tensor *output, verdict *worst) {
    int axis = own->class_axis;
    size_t classes = (size_t)own->shape[axis];
    size_t stride = npufit_count(own->rank - axis - 1, own->shape + axis + 1);
    double taken[BEHIND + 1] = {0};
    for (size_t row = 0; row < npufit_count(axis, own->shape) * stride; row++) {
        size_t first = row / stride * classes * stride + row % stride, best = first;
        for (size_t i = first; i < first + classes * stride; i += stride)
            if (npufit_value(output->type, output->data, i) >
                npufit_value(output->type, output->data, best))
                best = i;
        taken[own->standings[best]]++;
    }
    double changed = taken[TIED] + taken[BEHIND];
    double share = fmax(taken[BEHIND] / (own->bounds[MOST_CHANGED] + 0.5),
                        changed / (own->bounds[MOST_WITH_TIES] + 0.5));
    note(worst, share, "the top class changes in %lld of its rows", (long long)changed, 0);
}

/* Rows that a selection chose. Each one that no near-tie can take away must be among them. */
static void judge_rows(const limits *own, const npufit_tensor *output, verdict *worst) {
    int axis = own->row_axis;
    size_t ours = (size_t)own->shape[axis], theirs = (size_t)output->shape[axis];
    size_t width = npufit_count(own->rank - axis - 1, own->shape + axis + 1);
    for (size_t row = 0; width && row < npufit_count(axis + 1, own->shape); row++) {
        double nearest = isinf(own->units[row * width]) ? 0 : INFINITY;
        for (size_t other = 0; other < theirs && nearest; other++) {
            double largest = 0;
            for (size_t i = 0; i < width && largest < nearest; i++) {
                size_t place = (row / ours * theirs + other) * width + i;
                double got = npufit_value(output->type, output->data, place);
                double error = distance(own, output->type, row * width + i, got, true);
                largest = fmax(largest, error / own->units[row * width + i]);
            }
            nearest = fmin(nearest, largest);
        }
        note(worst, nearest / own->bounds[LARGEST], "row %lld of axis %lld is not among its rows",
             (long long)(row % ours), axis);
    }
}

void judge(sample *from, const npufit_tensor *output, verdict *worst) {
    limits own = read_limits(from);
    int longest = 0;
    bool fits = output->rank == own.rank;
    for (int axis = 0; fits && axis < own.rank; axis++)
        if (output->shape[axis] > output->shape[longest]) longest = axis;
    for (int axis = 0; fits && axis < own.rank; axis++) {
        int64_t size = output->shape[axis];
        if (axis == own.row_axis) fits = own.row_counts[0] <= size && size <= own.row_counts[1];
        else if (own.kept && axis == longest) fits = own.kept[own.kept_count - 1] < size;
        else fits = size == own.shape[axis];
    }
    if (!fits || (own.kept && own.kept_count != own.shape[longest]))
        note(worst, INFINITY, "it has another shape", 0, 0);
    else if (own.row_axis >= 0) judge_rows(&own, output, worst);
    else {
        judge_in_place(&own, output, longest, worst);
        if (own.standings && !own.kept) judge_classes(&own, output, worst);
    }
}
