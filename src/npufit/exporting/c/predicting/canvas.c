#include "canvas.h"

#include <math.h>
#include <string.h>

#include "colour.h"

#define NO_COLOUR 128

/* The largest rectangle in `frame` that has the proportions of `like`, times `share`. */
static npufit_rectangle inside(npufit_rectangle frame, npufit_rectangle like, double share,
                               bool centred) {
    double width = fmin(frame.width, (double)frame.height * like.width / like.height);
    double height = fmin(frame.height, (double)frame.width * like.height / like.width);
    npufit_rectangle own = {0, 0, (int)fmax(width * share + 0.5, 1), (int)fmax(height * share + 0.5, 1)};
    own.left = centred ? (frame.width - own.width) / 2 : 0;
    own.top = centred ? (frame.height - own.height) / 2 : 0;
    return own;
}

npufit_placement npufit_place(const npufit_camera *camera, int width, int height) {
    npufit_rectangle source = {0, 0, width, height}, target = {0, 0, camera->width, camera->height};
    if (camera->resize == NPUFIT_LINE) {
        long long width = ((long long)source.width * target.height - 1) / source.height + 1;
        if (width < target.width) target.width = (int)width;
    }
    if (camera->resize == NPUFIT_LETTERBOX) target = inside(target, source, 1, camera->centred);
    if (camera->resize == NPUFIT_CROP) source = inside(source, target, camera->share, true);
    return (npufit_placement){width, height, source, target};
}

int npufit_canvas_open(npufit_canvas *own, npufit_session *session, const npufit_camera *camera,
                       npufit_array input) {
    size_t width = (size_t)camera->width;
    own->camera = camera;
    own->input = input;
    own->table = npufit_allocate(session, 3 * 256, npufit_type_size(input.type));
    own->chroma_sums = npufit_allocate(session, width, sizeof(float));
    npufit_resampler_open(&own->pixels, session, camera->width, camera->antialias);
    npufit_resampler_open(&own->chroma, session, camera->width, camera->antialias);
    for (int c = 0; c < 3; c++) {
        own->rgb[c] = npufit_allocate(session, width, 1);
        own->yuv[c] = npufit_allocate(session, width, 1);
    }
    if (session->lacks_memory) return -1;

    float values[3 * 256];
    int64_t count = camera->channels * 256;
    for (int i = 0; i < count; i++)
        values[i] = (float)((i % 256 - camera->mean[i / 256]) / camera->std[i / 256]);
    npufit_array table = {input.type, own->table, {1}, input.scale, input.zero_point};
    npufit_array reals = npufit_dense(NPUFIT_FLOAT32, values, 1, &count);
    npufit_copy(&table, &reals, 1, &count);
    return 0;
}

static uint8_t *input_row(const npufit_canvas *own, int y) {
    return npufit_at(&own->input, y * own->input.strides[own->camera->axes[0]]);
}

/* Whether the three channels of a pixel lie side by side. */
static bool is_packed(const npufit_canvas *own) {
    const int *axes = own->camera->axes;
    return own->camera->channels == 3 && own->input.strides[axes[1]] == 3 && own->input.strides[axes[2]] == 1;
}

#define LOOK_UP(T) \
    { \
        T *restrict to = (T *)input_row(own, y); \
        const T *table = own->table; \
        for (int c = 0; c < camera->channels; c++) { \
            const T border = table[256 * c + camera->fill]; \
            for (int x = 0; x < start; x++) to[c * plane + x * step] = border; \
            for (int x = end; x < width; x++) to[c * plane + x * step] = border; \
            for (int x = start; !packed && x < end; x++) to[c * plane + x * step] = table[256 * c + from[c][x]]; \
        } \
        for (int x = start; packed && x < end; x++) \
            for (int c = 0; c < 3; c++) to[3 * x + c] = (table + 256 * c)[from[c][x]]; \
    } \
    break

/* The pixels from `start` to `end` come from `rgb`, and the others are the border. */
static void write_row(npufit_canvas *own, int y, uint8_t *const *rgb, int start, int end) {
    const npufit_camera *camera = own->camera;
    int width = camera->width;
    if (camera->format == NPUFIT_NV12) {
        for (int c = 0; c < 3; c++) {
            memset(rgb[c], camera->fill, (size_t)start);
            memset(rgb[c] + end, camera->fill, (size_t)(width - end));
        }
        uint8_t *chroma = input_row(own, camera->height + y / 2);
        npufit_rgb_to_nv12(input_row(own, y), chroma, own->chroma_sums, rgb, width, y % 2);
        return;
    }
    bool bgr = camera->format == NPUFIT_BGR8, packed = is_packed(own);
    const uint8_t *from[] = {rgb[bgr ? 2 : 0], rgb[1], rgb[bgr ? 0 : 2]};
    ptrdiff_t step = (ptrdiff_t)own->input.strides[camera->axes[1]];
    ptrdiff_t plane = (ptrdiff_t)own->input.strides[camera->axes[2]];
    switch (npufit_type_size(own->input.type)) {
    case 1: LOOK_UP(uint8_t);
    case 2: LOOK_UP(uint16_t);
    case 4: LOOK_UP(uint32_t);
    default: LOOK_UP(uint64_t);
    }
}

static void write_border(npufit_canvas *own, uint8_t *const *rgb, int top, int bottom) {
    size_t size = 3 * (size_t)own->camera->width * npufit_type_size(own->input.type);
    for (int y = top; y < bottom; y++)
        if (y > top && is_packed(own)) memcpy(input_row(own, y), input_row(own, top), size);
        else write_row(own, y, rgb, 0, 0);
}

static npufit_plane part_of(const uint8_t *data, size_t stride, int depth, npufit_rectangle part) {
    data += (size_t)part.top * stride + (size_t)(part.left * depth);
    return (npufit_plane){data, stride, part.width, part.height, depth, NULL};
}

/* In the plane of U and V. */
static npufit_rectangle halved(npufit_rectangle part) {
    return (npufit_rectangle){part.left / 2, part.top / 2, (part.width + 1) / 2, (part.height + 1) / 2};
}

static void start_chroma(npufit_canvas *own, const npufit_frame *frame, npufit_rectangle source,
                         npufit_rectangle target) {
    npufit_plane plane = part_of(frame->chroma, frame->stride, 2, halved(source));
    npufit_resampler_start(&own->chroma, plane, target.width, target.height);
}

/* For a chip that takes NV12 itself, from a frame that is NV12 already. */
static void paint_planes(npufit_canvas *own, const npufit_frame *frame, const npufit_placement *place) {
    const npufit_camera *camera = own->camera;
    npufit_rectangle whole = place->target, half = halved(whole);
    for (int y = 0; y < camera->height * 3 / 2; y++)
        memset(input_row(own, y), y < camera->height ? camera->fill : NO_COLOUR, (size_t)camera->width);
    for (int y = 0; y < whole.height; y++)
        npufit_resample_row(&own->pixels, y, (uint8_t *[]){input_row(own, whole.top + y) + whole.left});
    start_chroma(own, frame, place->source, half);
    for (int y = 0; y < half.height; y++) {
        uint8_t *to = input_row(own, camera->height + half.top + y) + 2 * half.left;
        npufit_resample_row(&own->chroma, y, own->yuv);
        for (int x = 0; x < 2 * half.width; x++) to[x] = own->yuv[x % 2][x / 2];
    }
}

/* NV12 is resized first, as the conversion then has fewer pixels. */
static void convert_row(npufit_canvas *own, const npufit_frame *frame, const npufit_placement *place,
                        int y, uint8_t *const *rgb) {
    npufit_rectangle source = place->source, target = place->target;
    npufit_resample_row(&own->pixels, y, own->yuv);
    if (own->camera->channels == 1) {
        for (int c = 1; c < 3; c++) memset(own->yuv[c], NO_COLOUR, (size_t)target.width);
    } else if (source.width == target.width && source.height == target.height) {
        const uint8_t *row = frame->chroma + (size_t)((source.top + y) / 2) * frame->stride;
        for (int c = 1; c < 3; c++)
            for (int x = 0; x < target.width; x++) own->yuv[c][x] = row[((source.left + x) & ~1) + c - 1];
    } else {
        npufit_resample_row(&own->chroma, y, own->yuv + 1);
    }
    npufit_yuv_to_rgb(rgb, own->yuv, target.width, frame->format == NPUFIT_NV12_VIDEO);
}

void npufit_paint(npufit_canvas *own, const npufit_frame *frame, const npufit_placement *place) {
    static const int32_t to_grey[2][3] = {{19595, 38470, 7471}, {7471, 38470, 19595}};
    const npufit_camera *camera = own->camera;
    npufit_rectangle target = place->target;
    bool bgr = frame->format == NPUFIT_BGR8, colour = bgr || frame->format == NPUFIT_RGB8;
    npufit_plane plane = part_of(frame->data, frame->stride, colour ? 3 : 1, place->source);
    if (colour && camera->channels == 1) plane.to_grey = to_grey[bgr];
    npufit_resampler_start(&own->pixels, plane, target.width, target.height);
    if (camera->format == NPUFIT_NV12 && frame->format == NPUFIT_NV12) {
        paint_planes(own, frame, place);
        return;
    }
    if (frame->chroma) start_chroma(own, frame, place->source, target);

    /* Each channel of the frame is written to the row in which it belongs. */
    uint8_t *rgb[3], *inner[3];
    for (int c = 0; c < 3; c++) rgb[c] = own->rgb[frame->chroma || own->pixels.channels > 1 ? c : 0];
    for (int c = 0; c < 3; c++) inner[c] = rgb[bgr ? 2 - c : c] + target.left;
    write_border(own, rgb, 0, target.top);
    for (int y = 0; y < target.height; y++) {
        if (frame->chroma) convert_row(own, frame, place, y, inner);
        else npufit_resample_row(&own->pixels, y, inner);
        write_row(own, target.top + y, rgb, target.left, target.left + target.width);
    }
    write_border(own, rgb, target.top + target.height, camera->height);
}
