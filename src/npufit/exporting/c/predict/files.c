#include "picture.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* As in Pillow. A small file can claim any size. */
#define MOST_PIXELS 178956970

bool picture_fails(picture *own, const char *reason) {
    snprintf(own->reason, sizeof own->reason, "%s", reason);
    return false;
}

bool allocate_pixels(picture *own, size_t width, size_t height, size_t depth) {
    if (width > NPUFIT_MAX_SIDE || height > NPUFIT_MAX_SIDE || width * height > MOST_PIXELS)
        return picture_fails(own, "it has too many pixels");
    own->width = (int)width;
    own->height = (int)height;
    own->pixels = calloc(width * height, depth);
    return own->pixels || picture_fails(own, "there is too little memory");
}

bool read_picture(picture *own, const char *path) {
    *own = (picture){0};
    FILE *file = fopen(path, "rb");
    if (!file) return picture_fails(own, strerror(errno));
    int first = ungetc(fgetc(file), file);
    own->is_png = first == 0x89;
    bool is_read = own->is_png     ? read_png(own, file)
                   : first == 0xff ? read_jpeg(own, file)
                                   : picture_fails(own, "it is neither a JPEG nor a PNG");
    fclose(file);
    return is_read && turn_upright(own);
}

bool write_picture(picture *own, const char *path) {
    char partial[strlen(path) + 32];
    snprintf(partial, sizeof partial, "%s.%ld.part", path, (long)getpid());
    FILE *file = fopen(partial, "wbx");
    if (!file) return picture_fails(own, strerror(errno));
    bool is_written = (own->is_png ? write_png : write_jpeg)(own, file);
    if (fclose(file) || (is_written && rename(partial, path)))
        is_written = picture_fails(own, strerror(errno));
    if (!is_written) remove(partial);
    return is_written;
}
