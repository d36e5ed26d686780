/* A part that only picks values of its padded input. Its settings are one of these. */
#ifndef NPUFIT_COPY_H
#define NPUFIT_COPY_H

#include "program.h"

typedef struct {
    /* The zeros before the input along each axis, and its shape with all of them. */
    int64_t before[NPUFIT_MAX_RANK], padded[NPUFIT_MAX_RANK];
    npufit_view view;
} npufit_copy_part;

#endif
