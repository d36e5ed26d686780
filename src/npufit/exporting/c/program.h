/* A model as tables, and the calls that run them. Tensors go by their index in `tensors`. */
#ifndef NPUFIT_PROGRAM_H
#define NPUFIT_PROGRAM_H

#include "engine.h"

#define NPUFIT_NONE (-1)

typedef struct {
    npufit_tensor form;
    /* Whether its values stay in the memory of the caller, or of the engine that makes them. */
    bool borrowed;
    /* The file with its first values. Without one, they are zeros. */
    const char *file;
} npufit_declaration;

/* real = (raw - zero_point) * scale. Along an axis with one value for all, the stride is 0. */
typedef struct {
    const float *scales;
    int64_t scale_strides[NPUFIT_MAX_RANK];
    const int32_t *zero_points;
    int64_t zero_point_strides[NPUFIT_MAX_RANK];
} npufit_scales;

/* Some of a tensor's values, in another order. */
typedef struct {
    int64_t offset;
    int rank;
    int64_t shape[NPUFIT_MAX_RANK], strides[NPUFIT_MAX_RANK];
} npufit_view;

/* What a tensor's values must keep to, and the end of the error if they do not. */
typedef struct {
    /* The last is for its largest magnitude. */
    double least, most, least_peak;
    /* Whether it may be all zeros in spite of that. */
    int or_zeros;
    const char *refusal;
} npufit_bounds;

typedef enum {
    NPUFIT_RUN,
    NPUFIT_CAST,
    NPUFIT_DEQUANTIZE,
    NPUFIT_PICK,
    NPUFIT_CHECK_BOUNDS,
    NPUFIT_CHECK_INDEX,
    NPUFIT_CHECK_FINITE
} npufit_action;

typedef struct {
    npufit_action action;
    int part, from, to;
    const npufit_scales *scales;
    const npufit_view *view;
    const npufit_bounds *bounds;
} npufit_step;

/* What runs for one set of shapes. */
typedef struct {
    /* The tensor for each of the model's inputs, outputs and raw outputs. */
    const int *inputs, *outputs, *raw_outputs;
    /* The tensor with the next value of each state. */
    const int *next_state;
    const npufit_step *steps;
    /* The first so many make the raw outputs and the next state. */
    int step_count, raw_step_count;
} npufit_entry;

/* An input that the model keeps from one call to the next. */
typedef struct {
    int input;
    /* Of a decoder's cache: each call fills one more place along this axis. */
    int axis;
    /* Whether it has no first value, so that a stream's first call gives or computes it. */
    bool starts_empty;
} npufit_state;

typedef struct {
    const char *chip, *toolkit;
    int threads;
    int input_count, output_count, raw_output_count;
    int tensor_count, part_count, entry_count, state_count;
    const npufit_declaration *tensors;
    const npufit_part *parts;
    const npufit_entry *entries;
    const npufit_state *state;
    /* Of a decoder: the most tokens, the input that counts them, and what starts a stream. */
    int max_length, counter;
    const npufit_entry *start;
    /* The end of the error for an output that is not finite. */
    const char *not_finite;
} npufit_program;

typedef struct npufit_session npufit_session;

/* The model's own header says what these do. `original` is null, or the session to clone. */
int npufit_open(npufit_session **session, const npufit_program *program, const char *folder,
                const npufit_options *options, npufit_session *original);
/* An input's rank is NPUFIT_ANY if it has only one shape. */
int npufit_run(npufit_session *session, const npufit_tensor *inputs, npufit_tensor *outputs,
               bool raw);
void npufit_reset(npufit_session *session);
void npufit_close(npufit_session *session);
const char *npufit_error(const npufit_session *session);
const char *npufit_warning(const npufit_session *session);

#endif
