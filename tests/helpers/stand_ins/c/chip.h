/* A stand-in's calls to helpers/chips.py, which knows a compiled file's tensors and computes. */
#ifndef CHIP_H
#define CHIP_H

#include <stdint.h>

enum { MOST_TENSORS = 64 };
enum { PLAIN, CHANNELS_LAST, BLOCKED };

typedef struct {
    char name[256];
    /* `type` is the vendor's own number. */
    int32_t is_output, type, form, rank, shape[8], padded[8], bytes, zero_point;
    float scale;
} chip_tensor;

typedef struct {
    char path[1024], chip[32], version[32];
    int32_t inputs, count;
    /* The inputs, and then the outputs. */
    chip_tensor tensors[MOST_TENSORS];
} chip_model;

/* False: the chip does not load this file. */
int chip_describe(chip_model *model, const char *path);
/* `how` has a letter for each tensor, which tells the server the form of its memory. */
void chip_compute(const chip_model *model, void *const *memory, const char *how);
/* Ends the process, as a real library might not notice the mistake. */
void chip_require(int holds, const char *what);
/* What is made and not yet destroyed. It must be 0 at the end. */
extern int chip_alive;

#endif
