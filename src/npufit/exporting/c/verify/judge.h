/* Whether an output is within the limits that npufit's judge has worked out for it. */
#ifndef VERIFY_JUDGE_H
#define VERIFY_JUDGE_H

#include "program.h"
#include "sample.h"

typedef struct {
    /* The largest share of a limit that is used. Up to 1, the output agrees. */
    double share;
    char where[96];
} verdict;

/* Reads one output's limits from the sample. It keeps the worse of the two verdicts. */
void judge(sample *limits, const npufit_tensor *output, verdict *worst);

/* Only in a project with `predict`. It runs the picture, and returns -1 if that fails. */
int judge_boxes(sample *limits, npufit_session *model, void *picture, verdict *worst);

#endif
