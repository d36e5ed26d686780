#include "colour.h"

#include <math.h>

/* A factor in 16 binary places, as a whole number and a rest. Each then fits 16 bits, and vector
 * units multiply those fastest. */
#define WHOLE(factor) (((factor) + 32768 + 65536) / 65536 - 1)
#define REST(factor) ((factor) - 65536 * WHOLE(factor))
#define MIX(Y, U, V) \
    clamped((int16_t)(WHOLE(Y) * y + WHOLE(U) * u + WHOLE(V) * v + \
                      ((REST(Y) * y + REST(U) * u + REST(V) * v + 32768) >> 16)))
#define CONVERT(BLACK, Y, RED_V, GREEN_U, GREEN_V, BLUE_U) \
    for (int x = 0; x < width; x++) { \
        int16_t y = (int16_t)(ys[x] - BLACK), u = (int16_t)(us[x] - 128), v = (int16_t)(vs[x] - 128); \
        red[x] = MIX(Y, 0, RED_V); \
        green[x] = MIX(Y, GREEN_U, GREEN_V); \
        blue[x] = MIX(Y, BLUE_U, 0); \
    }

static inline uint8_t clamped(int16_t value) {
    int16_t positive = value < 0 ? 0 : value;
    return (uint8_t)(positive > 255 ? 255 : positive);
}

static void convert(uint8_t *restrict red, uint8_t *restrict green, uint8_t *restrict blue,
                    uint8_t *const *yuv, int width, bool video_range) {
    const uint8_t *ys = yuv[0], *us = yuv[1], *vs = yuv[2];
    if (video_range) CONVERT(16, 76309, 104597, -25675, -53279, 132201)
    else CONVERT(0, 65536, 91881, -22553, -46802, 116130)
}

void npufit_yuv_to_rgb(uint8_t *const *rgb, uint8_t *const *yuv, int width, bool video_range) {
    convert(rgb[0], rgb[1], rgb[2], yuv, width, video_range);
}

void npufit_rgb_to_nv12(uint8_t *luma, uint8_t *chroma, float *sums, uint8_t *const *rgb, int width,
                        bool odd) {
    for (int x = 0; !odd && x < width; x++) sums[x] = 0;
    for (int x = 0; x < width; x++) {
        float red = rgb[0][x], green = rgb[1][x], blue = rgb[2][x];
        luma[x] = clamped((int16_t)lrintf(0.299f * red + 0.587f * green + 0.114f * blue));
        sums[x & ~1] += -0.168736f * red - 0.331264f * green + 0.5f * blue;
        sums[x | 1] += 0.5f * red - 0.418688f * green - 0.081312f * blue;
    }
    for (int x = 0; odd && x < width; x++) chroma[x] = clamped((int16_t)lrintf(sums[x] / 4 + 128));
}
