#include "show.h"

#include <ctype.h>
#include <math.h>
#include <string.h>

#define SURE_POINT 0.5f
#define OPACITY 0.45f
/* Steps by the golden ratio keep the hues of near classes far apart. */
#define HUE_STEP 0.618034

typedef struct {
    uint8_t rgb[3];
} colour;

static const colour black = {{0, 0, 0}}, white = {{255, 255, 255}};

/* Letters of 3 x 5 dots. Each octal digit is a row, from the top. The last stands for all others. */
static const char letters[] = " .,-_:/0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZ";
static const uint16_t dots[sizeof letters] = {
    0,      000002, 000024, 000700, 000007, 002020, 011244, 075557, 026227, 061247, 061216,
    055711, 074616, 034757, 071222, 075757, 075716, 025755, 065656, 034443, 065556, 074647,
    074644, 034553, 055755, 072227, 011152, 055655, 044447, 057755, 065555, 025552, 065644,
    025563, 065655, 034216, 072222, 055557, 055552, 055775, 055255, 055222, 071247, 061202};

static colour colour_of(int class_id) {
    double turns = 0.3 + class_id * HUE_STEP, hue = 6 * (turns - floor(turns));
    colour own;
    for (int c = 0; c < 3; c++) {
        double sector = fmod(5 - 2 * c + hue, 6);
        own.rgb[c] = (uint8_t)lround(255 * (1 - 0.7 * fmax(fmin(fmin(sector, 4 - sector), 1), 0)));
    }
    return own;
}

/* The part of this rectangle that is in the picture. */
static void fill(picture *on, float left, float top, float width, float height, colour own) {
    if (!isfinite(left) || !isfinite(top)) return;
    int x0 = (int)fminf(fmaxf(left, 0), on->width), x1 = (int)fminf(fmaxf(left + width, 0), on->width);
    int y0 = (int)fminf(fmaxf(top, 0), on->height), y1 = (int)fminf(fmaxf(top + height, 0), on->height);
    for (int y = y0; y < y1; y++)
        for (int x = x0; x < x1; x++) memcpy(on->pixels + 3 * ((size_t)y * on->width + x), own.rgb, 3);
}

/* It is 7 dots high, and moves to stay in the picture. */
static void write_text(picture *on, const char *text, float left, float top, int dot, colour ground) {
    float length = (4 * (float)strlen(text) + 1) * dot;
    left = floorf(fmaxf(fminf(left, on->width - length), 0));
    top = floorf(fmaxf(top, 0));
    fill(on, left, top, length, 7 * dot, ground);
    for (; *text; text++) {
        if ((*text & 0xc0) == 0x80) continue; /* the rest of a character of UTF-8 */
        const char *letter = strchr(letters, toupper((unsigned char)*text));
        uint16_t own = dots[letter ? (size_t)(letter - letters) : sizeof letters - 1];
        for (int i = 0; i < 15; i++)
            if (own >> (14 - i) & 1)
                fill(on, left + (1 + i % 3) * dot, top + (1 + i / 3) * dot, dot, dot, black);
        left += 4 * dot;
    }
}

static void tint(picture *on, const shown *own, int index) {
    const uint16_t *mask = own->mask(own, index);
    colour over = black;
    for (size_t i = 0, last = 0; i < (size_t)on->width * (size_t)on->height; i++) {
        if (!mask[i]) continue;
        if (mask[i] != last) over = colour_of(own->result.count ? own->result.items[index].class_id : mask[i]);
        last = mask[i];
        for (size_t c = 0; c < 3; c++)
            on->pixels[3 * i + c] = (uint8_t)(on->pixels[3 * i + c] * (1 - OPACITY) + over.rgb[c] * OPACITY);
    }
}

static void draw_detection(picture *on, const npufit_result *result, const npufit_item *item, int unit) {
    colour own = colour_of(item->class_id);
    float left = item->box[0], top = item->box[1], right = item->box[2], bottom = item->box[3];
    fill(on, left, top, right - left, unit, own);
    fill(on, left, bottom - unit, right - left, unit, own);
    fill(on, left, top, unit, bottom - top, own);
    fill(on, right - unit, top, unit, bottom - top, own);
    for (int i = 0; i < result->point_count; i++) {
        const float *point = item->keypoints + i * result->point_size;
        if (result->point_size < 3 || point[2] >= SURE_POINT)
            fill(on, point[0] - 1.5f * unit, point[1] - 1.5f * unit, 3 * unit, 3 * unit, own);
    }
    char label[LABEL_SIZE];
    write_text(on, label_of(item, true, label), left, top - 7 * (unit + 1), unit + 1, own);
}

void draw(picture *on, const shown *own) {
    const npufit_result *result = &own->result;
    int unit = (int)fmax(round(fmax(on->width, on->height) / 400), 1), dot = unit + 1;
    char label[LABEL_SIZE];
    for (int index = 0; index < result->mask_count; index++) tint(on, own, index);
    for (int index = result->count - 1; index >= 0; index--)
        if (result->kind == NPUFIT_DETECTIONS) draw_detection(on, result, &result->items[index], unit);
        else if (result->kind == NPUFIT_CLASSES)
            write_text(on, label_of(&result->items[index], true, label), 0, 7 * dot * index, dot, white);
    if (result->kind == NPUFIT_TEXT) write_text(on, result->text, 0, 0, dot, white);
    if (result->kind == NPUFIT_PROBABILITY) {
        snprintf(label, sizeof label, "%s %.2f", result->count ? "yes" : "no", result->score);
        write_text(on, label, 0, 0, dot, white);
    }
}
