#include "show.h"

#include <math.h>

/* The bytes of the character that starts here, or 0 if it is not UTF-8. */
static int length_of(const uint8_t *text) {
    uint8_t first = text[0];
    if (first < 0x80) return 1;
    int length = first < 0xc2 || first > 0xf4 ? 0 : first < 0xe0 ? 2 : first < 0xf0 ? 3 : 4;
    uint8_t least = first == 0xe0 ? 0xa0 : first == 0xf0 ? 0x90 : 0x80;
    uint8_t most = first == 0xed ? 0x9f : first == 0xf4 ? 0x8f : 0xbf;
    for (int i = 1; i < length; i++, least = 0x80, most = 0xbf)
        if (text[i] < least || text[i] > most) return 0;
    return length;
}

void print_plainly(FILE *to, const char *text) {
    for (const uint8_t *at = (const uint8_t *)text; *at; at++) {
        bool is_control = *at < 0x20 || *at == 0x7f || (*at == 0xc2 && (at[1] & 0xe0) == 0x80);
        fputc(is_control ? ' ' : *at, to);
        at += is_control && *at == 0xc2;
    }
}

const char *label_of(const npufit_item *item, bool ascii, char label[LABEL_SIZE]) {
    const char *name = item->name;
    for (const char *at = name; ascii && at && *at; at++)
        if (*at & 0x80) name = NULL;
    if (name) snprintf(label, LABEL_SIZE, "%.200s %.2f", name, item->score);
    else snprintf(label, LABEL_SIZE, "class %d %.2f", item->class_id, item->score);
    return label;
}

static size_t pixel_count(const npufit_result *result) {
    return (size_t)result->width * (size_t)result->height;
}

static void print_shares(FILE *to, const shown *own) {
    static size_t counts[UINT16_MAX + 1];
    const uint16_t *mask = own->mask(own, 0);
    size_t all = pixel_count(&own->result);
    for (size_t i = 0; i < all; i++) counts[mask[i]]++;
    for (int class_id = 0; class_id <= UINT16_MAX; counts[class_id++] = 0)
        if (counts[class_id])
            fprintf(to, "  class %d: %.1f%% of the pixels\n", class_id, 100.0 * counts[class_id] / all);
}

static void print_items(FILE *to, const npufit_result *result) {
    bool detects = result->kind == NPUFIT_DETECTIONS;
    char label[LABEL_SIZE];
    for (const npufit_item *item = result->items; item < result->items + result->count; item++) {
        const float *box = item->box;
        fputs("  ", to);
        print_plainly(to, label_of(item, false, label));
        if (detects) fprintf(to, " at %.0f %.0f %.0f %.0f", box[0], box[1], box[2], box[3]);
        fputc('\n', to);
    }
    if (!result->count) fputs(detects ? "  nothing found\n" : "  no class\n", to);
}

void print_words(FILE *to, const shown *own) {
    const npufit_result *result = &own->result;
    switch (result->kind) {
    case NPUFIT_MASK: print_shares(to, own); break;
    case NPUFIT_PROBABILITY: fprintf(to, "  %s %.2f\n", result->count ? "yes" : "no", result->score); break;
    case NPUFIT_TEXT:
        fputs("  ", to);
        print_plainly(to, result->text);
        fputc('\n', to);
        break;
    default: print_items(to, result);
    }
}

/* A byte that is not UTF-8, as a file's name may have, is written as Python writes it. */
void print_json_string(FILE *to, const char *text) {
    fputs(text ? "\"" : "null", to);
    for (const uint8_t *at = (const uint8_t *)text; at && *at;) {
        int length = length_of(at);
        if (!length) fprintf(to, "\\udc%02x", *at++);
        else if (*at < 0x20 || *at == 0x7f || *at == '"' || *at == '\\') fprintf(to, "\\u%04x", *at++);
        else while (length--) fputc(*at++, to);
    }
    fputs(text ? "\"" : "", to);
}

static void print_number(FILE *to, const char *before, float number) {
    fputs(before, to);
    if (isfinite(number)) fprintf(to, "%.9g", number);
    else fputs("null", to);
}

static void print_numbers(FILE *to, const float *numbers, int count) {
    for (int i = 0; i < count; i++) print_number(to, i ? ", " : "[", numbers[i]);
    fputc(']', to);
}

/* As runs of equal pixels, row by row. */
static void print_mask(FILE *to, const shown *own, int index) {
    const uint16_t *mask = own->mask(own, index);
    size_t all = pixel_count(&own->result);
    fprintf(to, ", \"mask\": {\"width\": %d, \"height\": %d", own->result.width, own->result.height);
    for (int lengths = 0; lengths < 2; lengths++) {
        fputs(lengths ? "], \"lengths\": [" : ", \"values\": [", to);
        for (size_t start = 0, end = 0; start < all; start = end) {
            while (end < all && mask[end] == mask[start]) end++;
            fprintf(to, start ? ", %zu" : "%zu", lengths ? end - start : mask[start]);
        }
    }
    fputs("]}", to);
}

static void print_item(FILE *to, const shown *own, int index) {
    const npufit_result *result = &own->result;
    const npufit_item *item = &result->items[index];
    print_number(to, index ? ",\n    {\"score\": " : "\n    {\"score\": ", item->score);
    fprintf(to, ", \"class\": %d, \"name\": ", item->class_id);
    print_json_string(to, item->name);
    if (result->kind == NPUFIT_DETECTIONS) {
        fputs(", \"box\": ", to);
        print_numbers(to, item->box, 4);
    }
    for (int point = 0; point < result->point_count; point++) {
        fputs(point ? ", " : ", \"keypoints\": [", to);
        print_numbers(to, item->keypoints + point * result->point_size, result->point_size);
    }
    if (result->point_count) fputc(']', to);
    if (result->mask_count) print_mask(to, own, index);
    fputc('}', to);
}

void print_json(FILE *to, const shown *own) {
    const npufit_result *result = &own->result;
    fprintf(to, ", \"width\": %d, \"height\": %d", result->width, result->height);
    if (result->kind == NPUFIT_MASK) {
        print_mask(to, own, 0);
    } else if (result->kind == NPUFIT_TEXT) {
        fputs(", \"text\": ", to);
        print_json_string(to, result->text);
        print_number(to, ", \"score\": ", result->score);
    } else {
        fprintf(to, ", \"%s\": [", result->kind == NPUFIT_DETECTIONS ? "detections" : "classes");
        for (int index = 0; index < result->count; index++) print_item(to, own, index);
        fputc(']', to);
    }
    if (result->kind == NPUFIT_PROBABILITY) print_number(to, ", \"probability\": ", result->score);
}
