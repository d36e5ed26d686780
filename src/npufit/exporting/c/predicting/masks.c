/* From a map over the model's input to a mask in the picture's own pixels. */
#include "predictor.h"

#include <math.h>
#include <string.h>

/* Between two cells of the map. */
typedef struct {
    int first, second;
    float weight;
} position;

/* Of the centre of a pixel of the picture. `axis` is 0 for x, and 1 for y. */
static position position_of(const npufit_predictor *own, int axis, int pixel) {
    const npufit_pipeline *pipeline = own->pipeline;
    npufit_rectangle from = own->place.source, to = own->place.target;
    int cells = axis ? pipeline->map_height : pipeline->map_width;
    double centre = axis ? (pixel + 0.5 - from.top) * to.height / from.height + to.top
                         : (pixel + 0.5 - from.left) * to.width / from.width + to.left;
    double at = centre * cells / (axis ? pipeline->camera.height : pipeline->camera.width) - 0.5;
    at = at < 0 ? 0 : at > cells - 1 ? cells - 1 : at;
    return (position){(int)at, (int)at + ((int)at < cells - 1), (float)(at - (int)at)};
}

static inline float between(const float *values, int step, position at) {
    return values[at.first * step] * (1 - at.weight) + values[at.second * step] * at.weight;
}

/* With one map, a pixel is 1 from `least` on. With more, it is the best class that has a flag. */
static void spread(npufit_predictor *own, const float *maps, int depth, float least,
                   npufit_rectangle part, uint16_t *pixels) {
    int length = own->pipeline->map_width * depth;
    for (int y = part.top; y < part.top + part.height; y++) {
        uint16_t *row = pixels + (size_t)y * (size_t)own->place.width;
        position at = position_of(own, 1, y);
        for (int i = 0; i < length; i++) own->mask_row[i] = between(maps + i, length, at);
        for (int x = part.left; x < part.left + part.width; x++) {
            float best = -INFINITY;
            at = position_of(own, 0, x);
            if (depth == 1) row[x] = between(own->mask_row, 1, at) >= least;
            for (int class_id = 0; depth > 1 && class_id < depth; class_id++)
                if (own->flags[class_id] && between(own->mask_row + class_id, depth, at) > best) {
                    best = between(own->mask_row + class_id, depth, at);
                    row[x] = (uint16_t)class_id;
                }
        }
    }
}

static void mask_of_item(npufit_predictor *own, int index, int cells, uint16_t *pixels) {
    int depth = own->pipeline->levels->coefficients.width, corners[4];
    const float *factors = own->coefficients + index * depth, *prototypes = own->scores;
    for (int cell = 0; cell < cells; cell++, prototypes += depth) {
        float sum = 0;
        for (int i = 0; i < depth; i++) sum += prototypes[i] * factors[i];
        own->logits[cell] = sum;
    }
    /* The pixels whose centres are in the box. */
    for (int i = 0; i < 4; i++) corners[i] = (int)(own->items[index].box[i] + 0.5);
    npufit_rectangle box = {corners[0], corners[1], corners[2] - corners[0], corners[3] - corners[1]};
    spread(own, own->logits, 1, nextafterf(0, 1), box, pixels);
}

/* Only a class that wins in some cell can win in a pixel. What a crop leaves out is class 0. */
static void mask_of_picture(npufit_predictor *own, int cells, uint16_t *pixels) {
    int depth = own->pipeline->levels->scores.width;
    const float *scores = own->scores;
    memset(own->flags, 0, (size_t)depth);
    for (int cell = 0; cell < cells; cell++, scores += depth) {
        int best = 0;
        for (int class_id = 1; class_id < depth; class_id++)
            if (scores[class_id] > scores[best]) best = class_id;
        own->flags[best] = 1;
    }
    spread(own, own->scores, depth, own->thresholds.threshold, own->place.source, pixels);
}

static int nearest_cell(const npufit_predictor *own, int axis, int pixel) {
    position at = position_of(own, axis, pixel);
    return at.weight < 0.5f ? at.first : at.second;
}

static void mask_of_chosen(const npufit_predictor *own, uint16_t *pixels) {
    npufit_rectangle part = own->place.source;
    for (int y = part.top; y < part.top + part.height; y++) {
        const float *classes = own->scores + nearest_cell(own, 1, y) * own->pipeline->map_width;
        uint16_t *row = pixels + (size_t)y * (size_t)own->place.width;
        for (int x = part.left; x < part.left + part.width; x++)
            row[x] = (uint16_t)lrintf(classes[nearest_cell(own, 0, x)]);
    }
}

int npufit_mask(npufit_session *session, int index, uint16_t *pixels) {
    if (!session || !session->is_open) return -1;
    npufit_predictor *own = session->predictor;
    if (index < 0 || index >= own->result.mask_count)
        return npufit_fail(session->error, "there is no mask %d, as the last result has %d. Give an "
                           "index under its mask_count.", index, own->result.mask_count);
    int cells = own->pipeline->map_height * own->pipeline->map_width;
    memset(pixels, 0, (size_t)own->place.width * (size_t)own->place.height * sizeof *pixels);
    if (own->pipeline->is_chosen) mask_of_chosen(own, pixels);
    else if (own->pipeline->kind == NPUFIT_MASK) mask_of_picture(own, cells, pixels);
    else mask_of_item(own, index, cells, pixels);
    return 0;
}
