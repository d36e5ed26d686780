/* From scores to the top classes, or to a text. */
#include "predictor.h"

#include <math.h>
#include <stdio.h>

#define TOP_CLASSES 5

void npufit_find_classes(npufit_predictor *own) {
    const npufit_pipeline *pipeline = own->pipeline;
    npufit_item *items = own->items;
    int count = 0;
    for (int class_id = 0; class_id < pipeline->levels->scores.width; class_id++) {
        float score = own->scores[class_id];
        if (!(score >= own->thresholds.threshold)) continue;
        int place = count;
        for (; place && items[place - 1].score < score; place--) items[place] = items[place - 1];
        items[place] = (npufit_item){.score = score, .class_id = class_id,
                                     .name = npufit_name_of(pipeline, class_id)};
        count += count < TOP_CLASSES;
    }
    own->result.count = count;
    if (pipeline->kind == NPUFIT_PROBABILITY) own->result.score = own->scores[0];
}

/* CTC: repeats merge, and token 0 is the blank. */
void npufit_find_text(npufit_predictor *own) {
    const npufit_pipeline *pipeline = own->pipeline;
    int width = pipeline->levels->scores.width, last = 0, count = 0;
    char *end = own->text;
    double sum = 0;
    *end = '\0';
    for (int row = 0; row < pipeline->rows; row++) {
        const float *scores = own->scores + (size_t)row * (size_t)width;
        int best = pipeline->is_chosen ? (int)lrintf(*scores) : 0;
        for (int token = 1; token < width; token++)
            if (scores[token] > scores[best]) best = token;
        if (best && best != last) {
            const char *name = npufit_name_of(pipeline, best);
            if (name) end += sprintf(end, "%s", name);
            else if (!pipeline->names) end += sprintf(end, count ? " %d" : "%d", best);
            if (!pipeline->is_chosen) sum += scores[best];
            count++;
        }
        last = best;
    }
    own->result.score = pipeline->is_chosen ? 1 : count ? (float)(sum / count) : 0;
}
