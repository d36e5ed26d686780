/* The stored sample: a series of numbers and arrays, each padded to eight bytes. */
#ifndef VERIFY_SAMPLE_H
#define VERIFY_SAMPLE_H

#include <stdint.h>
#include <stddef.h>

typedef struct {
    char *content;
    size_t size, place;
} sample;

/* These end the program with a message if the file is missing or damaged. */
sample read_sample(const char *folder);
void *next_array(sample *from);
int64_t next_number(sample *from);

/* Whether a file in the folder has this CRC-32. */
int has_checksum(const char *folder, const char *name, int64_t checksum);

#endif
