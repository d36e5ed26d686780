/* Whether an output is within the limits that npufit's judge has worked out for it. */
#ifndef VERIFY_JUDGE_H
#define VERIFY_JUDGE_H

#include "sample.h"
#include "tensor.h"

typedef struct {
    /* The largest share of a limit that is used. Up to 1, the output agrees. */
    double share;
    char where[96];
} verdict;

/* Reads one output's limits from the sample. It keeps the worse of the two verdicts. */
void judge(sample *limits, const npufit_tensor *output, verdict *worst);

#endif
