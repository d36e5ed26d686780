/* JPEG and PNG files, as the pixels that a viewer shows: upright, and on a white ground. */
#ifndef PICTURE_H
#define PICTURE_H

#include <stdio.h>

#include "npufit_picture.h"

#define REASON_SIZE 256

typedef struct {
    /* RGB, without padding. The caller frees them, also after a failure. */
    uint8_t *pixels;
    int width, height;
    bool is_png;
    /* EXIF's number, or 0. */
    int orientation;
    /* Why the last call gave false. */
    char reason[REASON_SIZE];
} picture;

bool read_picture(picture *own, const char *path);
/* In the format in which it was read. The file appears whole or not at all. */
bool write_picture(picture *own, const char *path);

/* The rest is for the files of each format. */
bool read_jpeg(picture *own, FILE *file);
bool write_jpeg(picture *own, FILE *file);
bool read_png(picture *own, FILE *file);
bool write_png(picture *own, FILE *file);

/* Keeps the reason, and gives false. */
bool picture_fails(picture *own, const char *reason);
bool allocate_pixels(picture *own, size_t width, size_t height, size_t depth);

/* `exif` starts with its byte order, II or MM. Both give 0 if there is none. */
int exif_orientation(const uint8_t *exif, size_t size);
int xmp_orientation(const uint8_t *xmp, size_t size);
bool turn_upright(picture *own);

#endif
