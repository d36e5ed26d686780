/* A part that was compiled to plain C. Its settings are one of these. */
#ifndef NPUFIT_PLAIN_H
#define NPUFIT_PLAIN_H

#include <stddef.h>

typedef struct {
    /* It gets the data of the inputs and then of the outputs, and room for its own tensors. */
    void (*run)(void *const *ports, char *room);
    size_t room;
} npufit_plain_part;

#endif
