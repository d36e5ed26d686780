/* The note in a picture's file that says which side is up. */
#include "picture.h"

#include <stdlib.h>
#include <string.h>

#define ORIENTATION_TAG 0x112
#define ENTRY_SIZE 12
#define LONG_TYPE 4

static size_t number_at(const uint8_t *exif, size_t place, size_t size) {
    size_t number = 0;
    for (size_t i = 0; i < size; i++) number = number << 8 | exif[place + (*exif == 'M' ? i : size - 1 - i)];
    return number;
}

int exif_orientation(const uint8_t *exif, size_t size) {
    if (size < 8 + ENTRY_SIZE || (*exif != 'I' && *exif != 'M')) return 0;
    size_t table = number_at(exif, 4, 4);
    if (table > size - 2) return 0;
    size_t left = number_at(exif, table, 2);
    for (size_t entry = table + 2; left && entry <= size - ENTRY_SIZE; left--, entry += ENTRY_SIZE)
        if (number_at(exif, entry, 2) == ORIENTATION_TAG)
            return (int)number_at(exif, entry + 8, number_at(exif, entry + 2, 2) == LONG_TYPE ? 4 : 2);
    return 0;
}

int xmp_orientation(const uint8_t *xmp, size_t size) {
    static const char key[] = "tiff:Orientation";
    for (size_t end = sizeof key - 1; end + 3 <= size; end++) {
        if (memcmp(xmp + end - (sizeof key - 1), key, sizeof key - 1)) continue;
        uint8_t digit = xmp[end + (xmp[end] == '=' ? 2 : 1)];
        if (digit >= '1' && digit <= '8') return digit - '0';
    }
    return 0;
}

bool turn_upright(picture *own) {
    int way = own->orientation;
    if (way < 2 || way > 8) return true;
    bool swaps = way > 4, from_right = way == 2 || way == 3 || way >= 7;
    bool from_bottom = way == 3 || way == 4 || way == 6 || way == 7;
    uint8_t *stored = own->pixels;
    size_t width = (size_t)own->width, height = (size_t)own->height;
    bool has_room = allocate_pixels(own, swaps ? height : width, swaps ? width : height, 3);
    for (size_t y = 0; has_room && y < height; y++)
        for (size_t x = 0; x < width; x++) {
            size_t column = from_right ? width - 1 - x : x, row = from_bottom ? height - 1 - y : y;
            size_t place = swaps ? column * height + row : row * width + column;
            memcpy(own->pixels + 3 * place, stored + 3 * (y * width + x), 3);
        }
    free(stored);
    return has_room;
}
