/* Resizing, a row at a time. It is all in integers, and gives the same bytes as npufit's Python. */
#ifndef NPUFIT_RESAMPLE_H
#define NPUFIT_RESAMPLE_H

#include "npufit_picture.h"
#include "session.h"

#define NPUFIT_KEPT_ROWS 32

/* Pixels of `depth` bytes. */
typedef struct {
    const uint8_t *data;
    size_t stride;
    int width, height, depth;
    /* If not null, each pixel is first made grey with these three weights. */
    const int32_t *to_grey;
} npufit_plane;

typedef struct {
    npufit_plane from;
    int width, height, channels;
    bool antialias;
    /* For each new column, the first old one that it reads. */
    int32_t *firsts;
    uint8_t *grey;
    /* Without `antialias`: the blend of two old rows, and for each new value its two from that, the
     * right one's share, and the result. */
    uint16_t *blend, *lefts, *rights, *shares;
    uint8_t *pixels;
    /* With it: how many old columns each new one reads, the weights, and the sums of a new row. */
    int32_t *counts, *weights, *row_weights, *sums;
    /* Old rows in the new width, and their numbers. */
    uint8_t *kept;
    int kept_rows[NPUFIT_KEPT_ROWS];
} npufit_resampler;

/* `widest` is the largest new width. */
void npufit_resampler_open(npufit_resampler *own, npufit_session *session, int widest, bool antialias);
void npufit_resampler_start(npufit_resampler *own, npufit_plane from, int width, int height);
/* Writes each channel of the new row `y` to an array of its own. */
void npufit_resample_row(npufit_resampler *own, int y, uint8_t *const *channels);

#endif
