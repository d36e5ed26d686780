/* The types of `predict`, which all models from `npufit export` share. */
#ifndef NPUFIT_PICTURE_H
#define NPUFIT_PICTURE_H

#include "npufit.h"

/* The largest width and height of a frame. */
#define NPUFIT_MAX_SIDE 65535

/* NV12 is BT.601. Its values go from 0 to 255, or with _VIDEO from 16 to 235. */
typedef enum { NPUFIT_RGB8, NPUFIT_BGR8, NPUFIT_GRAY8, NPUFIT_NV12, NPUFIT_NV12_VIDEO } npufit_format;

typedef struct {
    npufit_format format;
    int width, height;
    const uint8_t *data;
    /* The bytes from one row to the next. 0: the rows have no padding. */
    size_t stride;
    /* Of NV12: the plane of U and V, with the same stride. Null: it follows the last row of Y. */
    const uint8_t *chroma;
} npufit_frame;

typedef struct {
    int left, top, width, height;
} npufit_rectangle;

/* A frame of the size of the model's input, for the caller to fill. */
typedef struct {
    npufit_format format;
    int width, height;
    uint8_t *data;
    size_t stride;
    /* Scale the part `source` of your picture into the part `target` of this frame. */
    npufit_rectangle source, target;
    /* Whether this is the input memory of the vendor's library. Else it is converted once more. */
    bool is_direct;
} npufit_buffer;

typedef struct {
    /* The least score of a result, and the overlap at which boxes of one class suppress each other. */
    float threshold, overlap;
} npufit_thresholds;

typedef enum {
    NPUFIT_DETECTIONS,
    NPUFIT_CLASSES,
    NPUFIT_PROBABILITY,
    NPUFIT_TEXT,
    NPUFIT_MASK
} npufit_result_kind;

/* A detection, or one of the top classes. Positions are in the picture's own pixels. */
typedef struct {
    float score;
    int class_id;
    /* In UTF-8. Null if the bundle has no name for the class. */
    const char *name;
    /* Left, top, right and bottom. */
    float box[4];
    /* For each point: x, y, and if `point_size` is 3, how sure it is. */
    const float *keypoints;
} npufit_item;

/* What it points to lies in the model's memory, and lasts until the model's next call. */
typedef struct {
    npufit_result_kind kind;
    /* Of the picture. */
    int width, height;
    /* The surest first. */
    int count;
    const npufit_item *items;
    int point_count, point_size;
    /* In UTF-8. */
    const char *text;
    /* The text's score, or the probability. */
    float score;
    /* How many masks there are: one for each item, one for the whole picture, or none. */
    int mask_count;
} npufit_result;

#endif
