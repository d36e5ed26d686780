#include "picture.h"

#include <jpeglib.h>
#include <jerror.h>
#include <setjmp.h>
#include <string.h>

#define QUALITY 92

typedef struct {
    struct jpeg_error_mgr manager;
    jmp_buf exit;
    picture *own;
} errors;

static void fail(j_common_ptr codec) {
    errors *handler = (errors *)codec->err;
    codec->err->format_message(codec, handler->own->reason);
    longjmp(handler->exit, 1);
}

/* libjpeg only warns of a file that ends early, and makes the rest of the picture grey. */
static void warn(j_common_ptr codec, int level) {
    if (level < 0 && codec->err->msg_code == JWRN_JPEG_EOF) fail(codec);
}

static struct jpeg_error_mgr *handling(errors *handler, picture *own) {
    jpeg_std_error(&handler->manager);
    handler->manager.error_exit = fail;
    handler->manager.emit_message = warn;
    handler->own = own;
    return &handler->manager;
}

static int orientation_of(jpeg_saved_marker_ptr markers) {
    int exif = 0, xmp = 0;
    for (jpeg_saved_marker_ptr marker = markers; marker; marker = marker->next) {
        bool is_exif = marker->data_length > 6 && !memcmp(marker->data, "Exif\0", 6);
        if (is_exif && !exif) exif = exif_orientation(marker->data + 6, marker->data_length - 6);
        if (!is_exif && !xmp) xmp = xmp_orientation(marker->data, marker->data_length);
    }
    return exif ? exif : xmp;
}

/* A JPEG stores its inks inverted. */
static void cmyk_to_rgb(picture *own) {
    uint8_t *pixels = own->pixels;
    for (size_t i = 0; i < (size_t)own->width * (size_t)own->height; i++) {
        int light = pixels[4 * i + 3];
        for (size_t c = 0; c < 3; c++) pixels[3 * i + c] = (uint8_t)((pixels[4 * i + c] * light + 127) / 255);
    }
}

static bool decode(picture *own, FILE *file, j_decompress_ptr codec) {
    jpeg_create_decompress(codec);
    jpeg_stdio_src(codec, file);
    jpeg_save_markers(codec, JPEG_APP0 + 1, 0xffff);
    jpeg_read_header(codec, TRUE);
    own->orientation = orientation_of(codec->marker_list);
    size_t depth = codec->num_components == 4 ? 4 : 3;
    codec->out_color_space = depth == 4 ? JCS_CMYK : JCS_RGB;
    if (!allocate_pixels(own, codec->image_width, codec->image_height, depth)) return false;
    jpeg_start_decompress(codec);
    while (codec->output_scanline < codec->output_height) {
        JSAMPROW row = own->pixels + (size_t)codec->output_scanline * codec->output_width * depth;
        jpeg_read_scanlines(codec, &row, 1);
    }
    if (depth == 4) cmyk_to_rgb(own);
    return true;
}

bool read_jpeg(picture *own, FILE *file) {
    errors handler;
    struct jpeg_decompress_struct codec = {.err = handling(&handler, own)};
    volatile bool is_read = false;
    if (!setjmp(handler.exit)) is_read = decode(own, file, &codec);
    jpeg_destroy_decompress(&codec);
    return is_read;
}

static bool encode(picture *own, FILE *file, j_compress_ptr codec) {
    jpeg_create_compress(codec);
    jpeg_stdio_dest(codec, file);
    codec->image_width = (JDIMENSION)own->width;
    codec->image_height = (JDIMENSION)own->height;
    codec->input_components = 3;
    codec->in_color_space = JCS_RGB;
    jpeg_set_defaults(codec);
    jpeg_set_quality(codec, QUALITY, TRUE);
    jpeg_start_compress(codec, TRUE);
    while (codec->next_scanline < codec->image_height) {
        JSAMPROW row = own->pixels + (size_t)codec->next_scanline * codec->image_width * 3;
        jpeg_write_scanlines(codec, &row, 1);
    }
    jpeg_finish_compress(codec);
    return true;
}

bool write_jpeg(picture *own, FILE *file) {
    errors handler;
    struct jpeg_compress_struct codec = {.err = handling(&handler, own)};
    volatile bool is_written = false;
    if (!setjmp(handler.exit)) is_written = encode(own, file, &codec);
    jpeg_destroy_compress(&codec);
    return is_written;
}
