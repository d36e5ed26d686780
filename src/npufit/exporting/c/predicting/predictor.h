/* From a frame to its result. The model's own header says what the calls do. */
#ifndef NPUFIT_PREDICTOR_H
#define NPUFIT_PREDICTOR_H

#include "canvas.h"
#include "tail.h"

#define NPUFIT_MOST_ITEMS 300

/* All that the bundle says about its pictures and its results. */
typedef struct {
    npufit_camera camera;
    /* The input's tensor and its shape, and the one part and port that read it, if nothing else does. */
    int input, part, port;
    int64_t shape[4];
    /* The steps that make what the tail reads. */
    const npufit_entry *entry;

    npufit_result_kind kind;
    npufit_thresholds thresholds;
    const npufit_level *levels, *prototypes;
    int level_count, prototype_count;
    /* The rows of all `levels`, and the most floats that a batch needs. */
    int rows, batch_values;
    /* Of a mask's scores, or of the prototypes. */
    int map_height, map_width;
    /* Whether the model gives the class of each step or pixel in place of its scores. */
    bool is_chosen;
    int point_size;
    const char *const *names;
    int name_count, longest_text;
} npufit_pipeline;

typedef struct {
    float box[4], score;
    int class_id, level, row;
} npufit_candidate;

typedef struct npufit_predictor {
    const npufit_pipeline *pipeline;
    npufit_canvas canvas;
    npufit_batch batch;
    /* The input's values, unless they are written to an engine's memory. */
    void *values;
    /* What the caller fills, and whether it has got that for the next call. */
    npufit_buffer buffer;
    bool is_lent;

    /* Of the last call. */
    npufit_placement place;
    npufit_thresholds thresholds;
    npufit_result result;
    npufit_item *items;
    uint8_t *flags;
    npufit_candidate *candidates;
    /* `scores` has a row for each of the tail's rows. For a detector those are the prototypes. */
    float *scores, *keypoints, *coefficients, *logits, *mask_row;
    char *text;
} npufit_predictor;

/* It follows npufit_open, and allocates all that the other calls need. */
int npufit_prepare(npufit_session *session, const npufit_pipeline *pipeline);
int npufit_predict(npufit_session *session, const npufit_frame *frame,
                   const npufit_thresholds *thresholds, npufit_result *result);
int npufit_input_buffer(npufit_session *session, int width, int height, npufit_buffer *buffer);
int npufit_predict_buffer(npufit_session *session, const npufit_thresholds *thresholds,
                          npufit_result *result);
int npufit_mask(npufit_session *session, int index, uint16_t *pixels);

/* Each fills `result` from the model's outputs. */
void npufit_find_detections(npufit_predictor *own);
void npufit_find_classes(npufit_predictor *own);
void npufit_find_text(npufit_predictor *own);

/* Fills `candidates` with the rows that reach the threshold, and returns their end. */
npufit_candidate *npufit_find_candidates(npufit_predictor *own);
/* Takes out the best candidate, and those that it suppresses. */
npufit_candidate npufit_take_best(npufit_predictor *own, npufit_candidate **end);
/* Intersection over union. */
float npufit_overlap(const float *one, const float *other);

static inline const char *npufit_name_of(const npufit_pipeline *pipeline, int class_id) {
    return class_id >= 0 && class_id < pipeline->name_count ? pipeline->names[class_id] : NULL;
}

#endif
