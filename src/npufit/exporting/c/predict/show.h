/* A result in words, in JSON, or drawn on its picture. */
#ifndef SHOW_H
#define SHOW_H

#include "picture.h"

#define LABEL_SIZE 256

typedef struct shown {
    npufit_result result;
    /* The mask of this number. It lasts until the next is asked for. */
    const uint16_t *(*mask)(const struct shown *own, int index);
} shown;

/* Control characters become spaces. */
void print_plainly(FILE *to, const char *text);
void print_words(FILE *to, const shown *own);

void print_json_string(FILE *to, const char *text);
/* The keys of an object, each with a comma before it. */
void print_json(FILE *to, const shown *own);

/* Its name, or with `ascii` its number if the name has other letters; and its score. */
const char *label_of(const npufit_item *item, bool ascii, char label[LABEL_SIZE]);
void draw(picture *on, const shown *own);

#endif
