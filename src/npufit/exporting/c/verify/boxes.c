/* Whether a detector finds the original's objects, decoded as `predict` does it. */
#include "judge.h"
#include "predictor.h"

#include <math.h>
#include <stdio.h>
#include <string.h>

extern const npufit_pipeline NPUFIT_PIPELINE;

/* npufit's verdict/boxes.py says what each of these is. */
enum { SURE, SAME_BOX, SAME_SCORE, MOST_CHANGED, MOST_MOVED };
typedef struct {
    float box[4], score, class_id;
} detection;

/* How much `other` overlaps `sure`, or 0 if it cannot stand for it. */
static float likeness(const detection *sure, const detection *other, const double *limits) {
    float shared = npufit_overlap(sure->box, other->box);
    bool scores = other->score >= sure->score - limits[SAME_SCORE];
    return other->class_id == sure->class_id && scores && shared >= limits[SAME_BOX] ? shared : 0;
}

static detection detection_of(const npufit_candidate *found) {
    detection made = {.score = found->score, .class_id = (float)found->class_id};
    memcpy(made.box, found->box, sizeof made.box);
    return made;
}

int judge_boxes(sample *from, npufit_session *model, void *picture, verdict *worst) {
    const npufit_pipeline *pipeline = &NPUFIT_PIPELINE;
    const double *limits = next_array(from);
    int64_t sure_count = next_number(from), known_count = next_number(from);
    const detection *sure = next_array(from), *known = next_array(from);

    if (!model->predictor && npufit_prepare(model, pipeline)) return -1;
    npufit_predictor *own = model->predictor;
    own->thresholds = pipeline->thresholds;
    model->tensors[pipeline->input].data = picture;
    memcpy(model->tensors[pipeline->input].shape, pipeline->shape, sizeof pipeline->shape);
    if (npufit_run_steps(model, pipeline->entry, pipeline->entry->step_count)) return -1;
    npufit_candidate *end = npufit_find_candidates(own);

    int lost = 0, gained = 0;
    double moved = 0;
    for (int64_t i = 0; i < sure_count; i++) {
        float best = 0;
        for (const npufit_candidate *found = own->candidates; found < end; found++) {
            detection theirs = detection_of(found);
            best = fmaxf(best, likeness(&sure[i], &theirs, limits));
        }
        if (best) moved += 1 - best;
        else lost++;
    }
    for (int kept = 0; kept < NPUFIT_MOST_ITEMS && end > own->candidates; kept++) {
        npufit_candidate found = npufit_take_best(own, &end);
        detection theirs = detection_of(&found);
        bool is_new = theirs.score >= limits[SURE];
        for (int64_t i = 0; is_new && i < known_count; i++)
            is_new = !likeness(&theirs, &known[i], limits);
        gained += is_new;
    }
    double changed = (lost + gained) / fmax((double)(sure_count + gained), 1) / limits[MOST_CHANGED];
    moved /= fmax((double)(sure_count - lost), 1) * limits[MOST_MOVED];
    worst->share = fmax(changed, moved);
    if (moved > changed) snprintf(worst->where, sizeof worst->where, "the boxes have moved");
    else snprintf(worst->where, sizeof worst->where, "%d lost and %d new", lost, gained);
    return 0;
}
