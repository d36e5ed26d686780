#include "resample.h"

#include <math.h>
#include <string.h>

/* The binary places of a weight, with `antialias`. */
#define PLACES 22
#define HALF (1 << (PLACES - 1))

void npufit_resampler_open(npufit_resampler *own, npufit_session *session, int widest, bool antialias) {
    size_t width = (size_t)widest, side = NPUFIT_MAX_SIDE;
    own->antialias = antialias;
    own->firsts = npufit_allocate(session, width, sizeof(int32_t));
    own->grey = npufit_allocate(session, 2, side);
    if (!antialias) {
        own->blend = npufit_allocate(session, 3 * (side + 1), sizeof(uint16_t));
        own->lefts = npufit_allocate(session, 3 * width, sizeof(uint16_t));
        own->rights = npufit_allocate(session, 3 * width, sizeof(uint16_t));
        own->shares = npufit_allocate(session, 3 * width, sizeof(uint16_t));
        own->pixels = npufit_allocate(session, 3 * width, 1);
        return;
    }
    own->weights = npufit_allocate(session, 2 * side + 3 * width, sizeof(int32_t));
    own->counts = npufit_allocate(session, width, sizeof(int32_t));
    own->kept = npufit_allocate(session, NPUFIT_KEPT_ROWS, 3 * width);
    own->row_weights = npufit_allocate(session, side, sizeof(int32_t));
    own->sums = npufit_allocate(session, 3 * width, sizeof(int32_t));
}

/* Where pixel `i` of `size` lies among `old` pixels, in 256ths of a pixel. */
static int32_t position(int i, int size, int old) {
    int64_t steps = ((2 * (int64_t)i + 1) * old * 256 + size) / (2 * size) - 128;
    return (int32_t)(steps < 0 ? 0 : steps > (old - 1) * 256 ? (old - 1) * 256 : steps);
}

/* The weights of Pillow's bilinear filter for pixel `i` of `size`. Returns how many there are. */
static int weigh(int i, int size, int old, int32_t *first, int32_t *weights) {
    double scale = (double)old / size, reach = fmax(scale, 1), centre = (i + 0.5) * scale;
    int start = (int)fmax(centre - reach + 0.5, 0), end = (int)fmin(centre + reach + 0.5, old);
    double total = 0;
    for (int pass = 0; pass < 2; pass++)
        for (int x = start; x < end; x++) {
            double weight = fmax(1 - fabs((x - centre + 0.5) * (1 / reach)), 0);
            if (pass) weights[x - start] = (int32_t)(0.5 + weight / total * (1 << PLACES));
            else total += weight;
        }
    *first = start;
    return end - start;
}

void npufit_resampler_start(npufit_resampler *own, npufit_plane from, int width, int height) {
    own->from = from;
    own->width = width;
    own->height = height;
    own->channels = from.to_grey ? 1 : from.depth;
    memset(own->kept_rows, -1, sizeof own->kept_rows);
    for (int x = 0, used = 0; x < width; x++)
        if (own->antialias) {
            used += own->counts[x] = weigh(x, width, from.width, &own->firsts[x], own->weights + used);
        } else {
            int32_t at = position(x, width, from.width);
            own->firsts[x] = at >> 8;
            for (int c = 0; c < own->channels; c++) own->shares[x * own->channels + c] = at & 255;
        }
}

/* It lasts until a row that is an even number of rows away is asked for. */
static const uint8_t *old_row(npufit_resampler *own, int y) {
    const uint8_t *row = own->from.data + (size_t)y * own->from.stride;
    const int32_t *by = own->from.to_grey;
    if (!by) return row;
    uint8_t *restrict grey = own->grey + y % 2 * NPUFIT_MAX_SIDE;
    for (int x = 0, width = own->from.width; x < width; x++, row += 3)
        grey[x] = (uint8_t)((row[0] * by[0] + row[1] * by[1] + row[2] * by[2] + 32768) >> 16);
    return grey;
}

/* From pixels that are `step` bytes apart, to an array for each channel. */
static inline void split(const uint8_t *pixels, int step, int depth, int width, uint8_t *const *to) {
    for (int c = 0; c < depth; c++) {
        uint8_t *restrict channel = to[c];
        for (int x = 0; x < width; x++) channel[x] = pixels[x * step + c];
    }
}

/* Only the gathering goes pixel by pixel. A compiler does the rest for many values at once. */
static inline void interpolate_columns(const npufit_resampler *own, int depth, uint8_t *const *to) {
    const int32_t *firsts = own->firsts;
    const uint16_t *blend = own->blend, *shares = own->shares;
    uint16_t *restrict lefts = own->lefts, *restrict rights = own->rights;
    uint8_t *restrict pixels = own->pixels;
    int width = own->width;
    for (int x = 0; x < width; x++) {
        const uint16_t *left = blend + (size_t)firsts[x] * depth;
        memcpy(lefts + x * depth, left, depth * sizeof *left);
        memcpy(rights + x * depth, left + depth, depth * sizeof *left);
    }
    /* (left * rest + right * share + 32768) >> 16, with sums that fit 16 bits. */
    for (int i = 0; i < width * depth; i++) {
        uint16_t share = shares[i], rest = (uint16_t)(256 - share);
        uint16_t low = (uint16_t)((lefts[i] & 255) * rest + (rights[i] & 255) * share);
        uint16_t high = (uint16_t)((lefts[i] >> 8) * rest + (rights[i] >> 8) * share);
        pixels[i] = (uint8_t)((uint16_t)(high + (low >> 8) + 128) >> 8);
    }
    split(pixels, depth, depth, width, to);
}

/* From the four nearest pixels. */
static void interpolate_row(npufit_resampler *own, int y, uint8_t *const *channels) {
    int32_t at = position(y, own->height, own->from.height);
    int depth = own->channels, width = own->width, old = own->from.width;
    uint16_t share = at & 255, rest = (uint16_t)(256 - share), *restrict blend = own->blend;
    const uint8_t *upper = old_row(own, at >> 8);
    /* If the old width is an odd multiple of the new one, each new column lies on an old one. */
    if (!share && old % (2 * width) == width) {
        split(upper + own->firsts[0] * depth, old / width * depth, depth, width, channels);
        return;
    }
    const uint8_t *lower = share ? old_row(own, (at >> 8) + 1) : upper;
    for (int i = 0; i < old * depth; i++) blend[i] = (uint16_t)(upper[i] * rest + lower[i] * share);
    /* With a constant depth, the compiler makes a fast loop for each. */
    if (depth == 1) interpolate_columns(own, 1, channels);
    else if (depth == 2) interpolate_columns(own, 2, channels);
    else interpolate_columns(own, 3, channels);
}

static inline uint8_t rounded(int32_t sum) {
    int32_t value = (sum + HALF) >> PLACES;
    return (uint8_t)(value > 255 ? 255 : value);
}

/* An old row in the new width, one channel after another. */
static const uint8_t *averaged_columns(npufit_resampler *own, int y) {
    int slot = y % NPUFIT_KEPT_ROWS, width = own->width, depth = own->channels;
    uint8_t *restrict to = own->kept + slot * depth * width;
    if (own->kept_rows[slot] == y) return to;
    own->kept_rows[slot] = y;
    const uint8_t *row = old_row(own, y);
    const int32_t *weights = own->weights;
    for (int x = 0; x < width; weights += own->counts[x++])
        for (int c = 0; c < depth; c++) {
            const uint8_t *from = row + own->firsts[x] * depth + c;
            int32_t sum = 0;
            for (int i = 0; i < own->counts[x]; i++) sum += from[i * depth] * weights[i];
            to[c * width + x] = rounded(sum);
        }
    return to;
}

/* From all pixels that the new one covers. */
static void average_row(npufit_resampler *own, int y, uint8_t *const *channels) {
    int32_t first, *restrict sums = own->sums;
    int rows = weigh(y, own->height, own->from.height, &first, own->row_weights);
    int width = own->width, count = own->channels * width;
    memset(sums, 0, (size_t)count * sizeof *sums);
    for (int row = 0; row < rows; row++) {
        const uint8_t *from = averaged_columns(own, first + row);
        int32_t weight = own->row_weights[row];
        for (int i = 0; i < count; i++) sums[i] += from[i] * weight;
    }
    for (int c = 0; c < own->channels; c++) {
        uint8_t *to = channels[c];
        for (int x = 0; x < width; x++) to[x] = rounded(sums[c * width + x]);
    }
}

void npufit_resample_row(npufit_resampler *own, int y, uint8_t *const *channels) {
    (own->antialias ? average_row : interpolate_row)(own, y, channels);
}
