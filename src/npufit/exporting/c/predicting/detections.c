/* From a detector's rows to the best box of each object. */
#include "predictor.h"

#include <float.h>
#include <math.h>

/* A NaN counts as 0. */
static float score_at(const npufit_batch *batch, int class_id, int row) {
    float score = npufit_column(batch, batch->level->scores.first + class_id)[row];
    return isnan(score) ? 0 : score > FLT_MAX ? FLT_MAX : score;
}

/* Computes and empties the batch. Returns the new end of the candidates. */
static npufit_candidate *add_candidates(npufit_predictor *own, npufit_candidate *end) {
    npufit_batch *batch = &own->batch;
    const npufit_level *level = batch->level;
    npufit_compute(batch);
    for (int row = 0; row < batch->count; row++) {
        npufit_candidate found = {.score = score_at(batch, 0, row), .row = batch->rows[row],
                                  .level = (int)(level - own->pipeline->levels)};
        for (int class_id = 1; class_id < level->scores.width; class_id++)
            if (score_at(batch, class_id, row) > found.score)
                found.score = score_at(batch, found.class_id = class_id, row);
        if (level->classes.width)
            found.class_id = (int)lrintf(npufit_column(batch, level->classes.first)[row]);
        bool is_finite = true;
        for (int i = 0; i < 4; i++) {
            found.box[i] = npufit_column(batch, level->boxes.first + i)[row];
            is_finite = is_finite && isfinite(found.box[i]);
        }
        if (is_finite && found.score >= own->thresholds.threshold) *end++ = found;
    }
    batch->count = 0;
    return end;
}

npufit_candidate *npufit_find_candidates(npufit_predictor *own) {
    npufit_batch *batch = &own->batch;
    npufit_candidate *end = own->candidates;
    batch->count = 0;
    for (int number = 0; number < own->pipeline->level_count; number++) {
        const npufit_level *level = batch->level = &own->pipeline->levels[number];
        npufit_gate(batch->tensors, level, own->thresholds.threshold, own->flags);
        for (int row = 0; row < level->rows; row++) {
            if (own->flags[row]) batch->rows[batch->count++] = row;
            if (batch->count == NPUFIT_BATCH) end = add_candidates(own, end);
        }
        end = add_candidates(own, end);
    }
    return end;
}

static float area(const float *box) { return fabsf((box[2] - box[0]) * (box[3] - box[1])); }

float npufit_overlap(const float *one, const float *other) {
    float shared = 1;
    bool is_same = true;
    for (int i = 0; i < 2; i++) {
        shared *= fmaxf(fminf(one[i + 2], other[i + 2]) - fmaxf(one[i], other[i]), 0);
        is_same = is_same && one[i] == other[i] && one[i + 2] == other[i + 2];
    }
    return is_same ? 1 : shared / fmaxf(area(one) + area(other) - shared, 1e-12f);
}

/* From the model's input to the picture. `axis` is 0 for x, and 1 for y. */
static float to_picture(const npufit_placement *place, int axis, float value) {
    npufit_rectangle from = place->target, to = place->source;
    return (float)(axis ? ((double)value - from.top) * to.height / from.height + to.top
                        : ((double)value - from.left) * to.width / from.width + to.left);
}

static void add_item(npufit_predictor *own, const npufit_candidate *found) {
    const npufit_pipeline *pipeline = own->pipeline;
    const npufit_level *level = &pipeline->levels[found->level];
    int index = own->result.count;
    npufit_item *item = &own->items[index];
    *item = (npufit_item){.score = found->score, .class_id = found->class_id,
                          .name = npufit_name_of(pipeline, found->class_id)};
    for (int i = 0; i < 4; i++) {
        float side = (float)(i % 2 ? own->place.height : own->place.width);
        item->box[i] = fminf(fmaxf(to_picture(&own->place, i % 2, found->box[i]), 0), side);
    }
    /* A box that lies wholly in the letterbox's border is not in the picture. */
    if (item->box[2] <= item->box[0] || item->box[3] <= item->box[1]) return;
    own->result.count++;
    if (!level->keypoints.width && !level->coefficients.width) return;

    npufit_batch row = {own->batch.tensors, level, 1, {found->row}, own->batch.values};
    npufit_compute(&row);
    float *points = own->keypoints + index * level->keypoints.width;
    for (int i = 0; i < level->keypoints.width; i++) {
        int axis = i % pipeline->point_size;
        float value = row.values[level->keypoints.first + i];
        points[i] = axis < 2 ? to_picture(&own->place, axis, value) : value;
        item->keypoints = points;
    }
    for (int i = 0; i < level->coefficients.width; i++)
        own->coefficients[index * level->coefficients.width + i] = row.values[level->coefficients.first + i];
}

/* The C library's qsort may allocate, and suppression looks at each candidate anyway. */
npufit_candidate npufit_take_best(npufit_predictor *own, npufit_candidate **end) {
    npufit_candidate *best = own->candidates, *left = own->candidates;
    for (npufit_candidate *other = own->candidates; other < *end; other++)
        if (other->score > best->score) best = other;
    const npufit_candidate chosen = *best;
    for (npufit_candidate *other = own->candidates; other < *end; other++)
        if (other != best && !(other->class_id == chosen.class_id &&
                               npufit_overlap(chosen.box, other->box) > own->thresholds.overlap))
            *left++ = *other;
    *end = left;
    return chosen;
}

void npufit_find_detections(npufit_predictor *own) {
    const npufit_pipeline *pipeline = own->pipeline;
    npufit_candidate *end = npufit_find_candidates(own);
    for (int kept = 0; kept < NPUFIT_MOST_ITEMS && end > own->candidates; kept++) {
        const npufit_candidate chosen = npufit_take_best(own, &end);
        add_item(own, &chosen);
    }
    own->result.point_size = pipeline->point_size;
    if (pipeline->point_size)
        own->result.point_count = pipeline->levels->keypoints.width / pipeline->point_size;
    if (pipeline->prototype_count && (own->result.mask_count = own->result.count))
        npufit_all_scores(&own->batch, pipeline->prototypes, pipeline->prototype_count, own->scores);
}
