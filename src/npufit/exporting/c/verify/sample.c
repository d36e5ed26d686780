#include "sample.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SAMPLE "sample.bin"

static FILE *open_in(const char *folder, const char *name) {
    char path[strlen(folder) + strlen(name) + 2];
    sprintf(path, "%s/%s", folder, name);
    return fopen(path, "rb");
}

static uint32_t crc32(uint32_t crc, const void *data, size_t size) {
    static uint32_t table[256];
    for (uint32_t byte = table[1] ? 256 : 0; byte < 256; byte++) {
        table[byte] = byte;
        for (int bit = 0; bit < 8; bit++)
            table[byte] = table[byte] >> 1 ^ (table[byte] & 1 ? 0xedb88320 : 0);
    }
    crc = ~crc;
    for (size_t i = 0; i < size; i++) crc = table[(crc ^ ((const uint8_t *)data)[i]) & 255] ^ crc >> 8;
    return ~crc;
}

int has_checksum(const char *folder, const char *name, int64_t checksum) {
    char block[1 << 16];
    uint32_t crc = 0;
    FILE *file = open_in(folder, name);
    if (!file) return 0;
    for (size_t size; (size = fread(block, 1, sizeof block, file));) crc = crc32(crc, block, size);
    fclose(file);
    return crc == checksum;
}

static void give_up(const char *folder, const char *reason) {
    fprintf(stderr,
            "error: cannot read %s/" SAMPLE " (%s). Run verify from the exported folder, or give "
            "it a whole copy of the folder `model`.\n",
            folder, reason);
    exit(2);
}

/* It starts with the checksum of the rest, so nothing after that needs a check. */
sample read_sample(const char *folder) {
    static sample made;
    FILE *file = open_in(folder, SAMPLE);
    if (!file || fseek(file, 0, SEEK_END)) give_up(folder, strerror(errno));
    made.size = (size_t)ftell(file);
    rewind(file);
    if (!(made.content = malloc(made.size + 1))) give_up(folder, "too little memory");
    int whole = made.size >= 8 && fread(made.content, 1, made.size, file) == made.size;
    fclose(file);
    if (!whole || next_number(&made) != crc32(0, made.content + 8, made.size - 8))
        give_up(folder, "it is damaged");
    return made;
}

int64_t next_number(sample *from) {
    int64_t number;
    memcpy(&number, from->content + from->place, sizeof number);
    from->place += sizeof number;
    return number;
}

/* Null for an array that is absent. */
void *next_array(sample *from) {
    int64_t size = next_number(from);
    if (size < 0) return NULL;
    void *values = from->content + from->place;
    from->place += ((size_t)size + 7) / 8 * 8;
    return values;
}
