/* The model's input as a picture: from a frame of any size to its values, a row at a time. */
#ifndef NPUFIT_CANVAS_H
#define NPUFIT_CANVAS_H

#include "resample.h"

typedef enum { NPUFIT_STRETCH, NPUFIT_LETTERBOX, NPUFIT_CROP, NPUFIT_LINE } npufit_resize;

/* The bundle's description of its picture. */
typedef struct {
    int width, height, channels;
    /* The input's axes for the rows, the columns and the channels. */
    int axes[3];
    /* The order of its channels, or NV12. */
    npufit_format format;
    /* Whether the chip takes the pixels themselves. Else a value is (pixel - mean) / std. */
    bool takes_bytes;
    double mean[3], std[3];
    npufit_resize resize;
    bool antialias, centred;
    uint8_t fill;
    double share;
} npufit_camera;

/* The part `source` of a picture of this size fills the part `target` of the input. */
typedef struct {
    int width, height;
    npufit_rectangle source, target;
} npufit_placement;

typedef struct {
    const npufit_camera *camera;
    npufit_array input;
    /* For each channel, the input's value for each of the 256 pixels. */
    void *table;
    npufit_resampler pixels, chroma;
    uint8_t *rgb[3], *yuv[3];
    float *chroma_sums;
} npufit_canvas;

npufit_placement npufit_place(const npufit_camera *camera, int width, int height);

/* `input` is where the values go, by the axes of the model's tensor. */
int npufit_canvas_open(npufit_canvas *own, npufit_session *session, const npufit_camera *camera,
                       npufit_array input);
/* The frame has its `stride` and its `chroma`. */
void npufit_paint(npufit_canvas *own, const npufit_frame *frame, const npufit_placement *place);

#endif
