/* Between RGB and NV12, by BT.601. A row has an array for each channel. */
#ifndef NPUFIT_COLOUR_H
#define NPUFIT_COLOUR_H

#include "npufit.h"

void npufit_yuv_to_rgb(uint8_t *const *rgb, uint8_t *const *yuv, int width, bool video_range);

/* In the full range. An even row starts the `sums` of U and V, and an odd one writes `chroma`. */
void npufit_rgb_to_nv12(uint8_t *luma, uint8_t *chroma, float *sums, uint8_t *const *rgb, int width,
                        bool odd);

#endif
