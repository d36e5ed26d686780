/* From JPEG and PNG files to the model's results, printed and drawn.
 * Exit status: 0 all pictures are done, 1 the model does not open, 2 bad input. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include MODEL_HEADER
#include "paths.h"
#include "show.h"

#define USAGE "MODEL_FOLDER PICTURE... [--draw FOLDER] [--json] [--threshold X] [--overlap X]"
#define MESSAGE_SIZE 8192
#define PASTE(start, end) start##_##end
#define JOIN(start, end) PASTE(start, end)
/* For face_model, MODEL(open) is face_model_open. */
#define MODEL(call) JOIN(MODEL_NAME, call)

#ifdef __SANITIZE_ADDRESS__
/* onnxruntime keeps what it has learnt of the processor until the process ends. */
const char *__lsan_default_suppressions(void) { return "leak:cpuinfo_"; }
const char *__lsan_default_options(void) { return "print_suppressions=0"; }
#endif

static const char *model_folder, *draw_folder;
static path_list pictures, copies;
static bool json;
static npufit_thresholds thresholds = {JOIN(MODEL_MACRO, THRESHOLD), JOIN(MODEL_MACRO, OVERLAP)};
static MODEL_NAME *model;
static uint16_t *mask_pixels;

static void complain(const char *start, const char *end) {
    fputs("error: ", stderr);
    print_plainly(stderr, start);
    print_plainly(stderr, end);
    fputc('\n', stderr);
}

static void refuse(const char *start, const char *end) {
    complain(start, end);
    exit(2);
}

static float fraction(const char *option, const char *text) {
    char *rest;
    float number = strtof(text, &rest);
    if (rest == text || *rest || !(number >= 0 && number <= 1))
        refuse(option, " takes a number from 0 to 1.");
    return number;
}

static void read_options(char **words) {
    for (const char *word; (word = *++words);)
        if (!strcmp(word, "--json")) json = true;
        else if (!strcmp(word, "--draw") && words[1]) draw_folder = *++words;
        else if (!strcmp(word, "--threshold") && words[1]) thresholds.threshold = fraction(word, *++words);
        else if (!strcmp(word, "--overlap") && words[1]) thresholds.overlap = fraction(word, *++words);
        else if (word[0] == '-') refuse("write: predict ", USAGE);
        else if (!model_folder) model_folder = word;
        else add_pictures(&pictures, word);
    if (!pictures.count) refuse("there is no JPEG or PNG to read. Write: predict ", USAGE);
    if (!draw_folder) return;
    copies = copies_in(draw_folder, &pictures);
    if (share_a_file(&pictures, &copies))
        refuse(draw_folder, " holds the pictures, and inputs are never changed. Choose another --draw.");
    struct stat folder;
    if (mkdir(draw_folder, 0777) && (stat(draw_folder, &folder) || !S_ISDIR(folder.st_mode)))
        refuse(draw_folder, " cannot be made a folder. Choose another --draw.");
}

static const uint16_t *mask_of(const shown *own, int index) {
    (void)own;
    MODEL(mask)(model, index, mask_pixels);
    return mask_pixels;
}

/* False: `error` says why there is no result. */
static bool predict(int number, picture *file, shown *own, char *error) {
    const char *path = pictures.paths[number];
    if (!read_picture(file, path))
        return !snprintf(error, MESSAGE_SIZE, "cannot read %s (%s). Remove or replace it.", path, file->reason);
    npufit_frame frame = {.format = NPUFIT_RGB8, .width = file->width, .height = file->height,
                          .data = file->pixels};
    if (MODEL(predict)(model, &frame, &thresholds, &own->result))
        return !snprintf(error, MESSAGE_SIZE, "%s: %s", path, MODEL(error)(model));
    size_t size = (size_t)file->width * (size_t)file->height * sizeof *mask_pixels;
    if (own->result.mask_count && !(mask_pixels = malloc(size)))
        return !snprintf(error, MESSAGE_SIZE, "%s: there is too little memory for its mask", path);
    if (draw_folder) draw(file, own);
    if (draw_folder && !write_picture(file, copies.paths[number]))
        return !snprintf(error, MESSAGE_SIZE, "cannot write %s (%s). Choose another --draw.",
                         copies.paths[number], file->reason);
    return true;
}

static bool report_on(int number, FILE *out) {
    picture file;
    shown own = {.mask = mask_of};
    char error[MESSAGE_SIZE];
    bool is_done = predict(number, &file, &own, error);
    if (json) {
        fputs(number ? ",\n  {\"file\": " : "\n  {\"file\": ", out);
        print_json_string(out, pictures.paths[number]);
        if (is_done) print_json(out, &own);
        else fputs(", \"error\": ", out), print_json_string(out, error);
        fputc('}', out);
    } else {
        print_plainly(out, pictures.paths[number]);
        fputs(is_done ? "\n" : "\n  not done\n", out);
        if (is_done) print_words(out, &own);
    }
    fflush(out);
    if (!is_done) complain(error, "");
    free(file.pixels);
    free(mask_pixels);
    mask_pixels = NULL;
    return is_done;
}

static int report_on_all(FILE *out) {
    const char *warning = MODEL(warning)(model);
    int done = 0;
    if (json) fputs("{\"results\": [", out);
    for (int number = 0; number < pictures.count; number++) done += report_on(number, out);
    if (json) {
        fprintf(out, "],\n \"ok\": %s, \"drawn\": ", done == pictures.count ? "true" : "false");
        print_json_string(out, draw_folder);
        fputs(", \"notices\": [", out);
        if (warning) print_json_string(out, warning);
        fputs("]}\n", out);
    } else {
        if (warning) fprintf(out, "note: %s\n", warning);
        fprintf(out, "Did %d of %d pictures.\n", done, pictures.count);
    }
    return done == pictures.count ? 0 : 2;
}

int main(int count, char **words) {
    if (count == 2 && (!strcmp(words[1], "--help") || !strcmp(words[1], "-h")))
        return puts("usage: predict " USAGE) < 0;
    read_options(words);
    /* Vendors' libraries print too, and that must not end up among the results. */
    FILE *out = fdopen(dup(STDOUT_FILENO), "w");
    if (!out || dup2(STDERR_FILENO, STDOUT_FILENO) < 0) refuse("cannot print: ", strerror(errno));

    int status = 1;
    if (MODEL(open)(&model, model_folder, NULL)) complain(MODEL(error)(model), "");
    else status = report_on_all(out);
    MODEL(close)(model);
    free_paths(&pictures);
    free_paths(&copies);
    if (ferror(out) | fclose(out)) refuse("cannot print the results: ", strerror(errno));
    return status;
}
