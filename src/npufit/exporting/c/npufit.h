/* The types that all models from `npufit export` share. */
#ifndef NPUFIT_H
#define NPUFIT_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define NPUFIT_MAX_RANK 8

/* The bits of a 16-bit float. */
typedef uint16_t npufit_half;

/* Zeros, or a null pointer in place of the whole, choose the defaults. */
typedef struct {
    /* For the parts that run on the CPU. */
    int threads;
    /* The NPU's cores, one bit for each: 1 is core 0, and 3 is cores 0 and 1. */
    unsigned cores;
    /* Which of the machine's cards, from 0. For Sophgo's libbmrt and for Ascend. */
    int device;
} npufit_options;

#endif
