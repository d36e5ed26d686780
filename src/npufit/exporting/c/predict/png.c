#include "picture.h"

#include <png.h>
#include <string.h>

static void fail(png_structp codec, png_const_charp reason) {
    picture_fails(png_get_error_ptr(codec), reason);
    png_longjmp(codec, 1);
}

static void ignore(png_structp codec, png_const_charp warning) { (void)codec, (void)warning; }

/* From RGBA to RGB, in place. */
static bool put_on_white(picture *own) {
    uint8_t *pixels = own->pixels, first[4];
    bool is_white = true, is_plain = true;
    memcpy(first, pixels, 4);
    for (size_t i = 0; i < (size_t)own->width * (size_t)own->height; i++) {
        int opacity = pixels[4 * i + 3];
        is_plain = is_plain && !memcmp(pixels + 4 * i, first, 4);
        for (size_t c = 0; c < 3; c++) {
            pixels[3 * i + c] = (uint8_t)(255 - ((255 - pixels[4 * i + c]) * opacity + 127) / 255);
            is_white = is_white && pixels[3 * i + c] == 255;
        }
    }
    return !is_white || is_plain ||
           picture_fails(own, "it is white or transparent all over, so it shows nothing on white");
}

static int orientation_of(png_structp codec, png_infop info) {
    int found = 0;
#ifdef PNG_eXIf_SUPPORTED
    png_uint_32 size;
    png_bytep exif;
    if (png_get_eXIf_1(codec, info, &size, &exif)) found = exif_orientation(exif, size);
#endif
    png_textp texts;
    for (int i = 0, count = png_get_text(codec, info, &texts, NULL); !found && i < count; i++)
        if (!strcmp(texts[i].key, "XML:com.adobe.xmp"))
            found = xmp_orientation((const uint8_t *)texts[i].text, strlen(texts[i].text));
    return found;
}

/* libpng's simple calls would apply the file's gamma, which the model's training did not. */
static bool decode(picture *own, FILE *file, png_structp codec, png_infop info) {
    png_init_io(codec, file);
    png_read_info(codec, info);
    if (MODEL_TAKES_16_BITS && png_get_bit_depth(codec, info) > 8)
        return picture_fails(own, "this model takes its 16 bits, and a frame has 8; use `run`");
    png_set_expand(codec);
    png_set_strip_16(codec);
    png_set_gray_to_rgb(codec);
    png_set_add_alpha(codec, 0xffff, PNG_FILLER_AFTER);
    int passes = png_set_interlace_handling(codec);
    png_read_update_info(codec, info);
    size_t width = png_get_image_width(codec, info), height = png_get_image_height(codec, info);
    if (!allocate_pixels(own, width, height, 4)) return false;
    for (int pass = 0; pass < passes; pass++)
        for (size_t y = 0; y < height; y++) png_read_row(codec, own->pixels + y * width * 4, NULL);
    png_read_end(codec, info);
    own->orientation = orientation_of(codec, info);
    return put_on_white(own);
}

bool read_png(picture *own, FILE *file) {
    png_structp codec = png_create_read_struct(PNG_LIBPNG_VER_STRING, own, fail, ignore);
    png_infop info = png_create_info_struct(codec);
    volatile bool is_read = false;
    if (!info) picture_fails(own, "libpng does not start");
    else if (!setjmp(png_jmpbuf(codec))) is_read = decode(own, file, codec, info);
    png_destroy_read_struct(&codec, &info, NULL);
    return is_read;
}

bool write_png(picture *own, FILE *file) {
    png_image image = {.version = PNG_IMAGE_VERSION, .format = PNG_FORMAT_RGB,
                       .width = (png_uint_32)own->width, .height = (png_uint_32)own->height};
    return png_image_write_to_stdio(&image, file, 0, own->pixels, 0, NULL) ||
           picture_fails(own, image.message);
}
