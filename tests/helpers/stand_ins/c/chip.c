#include "chip.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

int chip_alive;

void chip_require(int holds, const char *what) {
    if (holds) return;
    fprintf(stderr, "stand-in: %s\n", what);
    _exit(70);
}

__attribute__((destructor)) static void at_the_end(void) {
    chip_require(!chip_alive, "something was not released");
}

/* Messages have their length before them, as Python's multiprocessing wants it. */
static void put(FILE *to, const void *content, size_t size) {
    uint32_t length = htonl(size);
    fwrite(&length, 4, 1, to);
    fwrite(content, 1, size, to);
    fflush(to);
}

static size_t get(FILE *from, void *content, size_t room) {
    uint32_t length;
    chip_require(fread(&length, 4, 1, from) == 1, "the server gave no answer");
    length = ntohl(length);
    chip_require(length <= room && fread(content, 1, length, from) == length, "a wrong size");
    return length;
}

static FILE *ask(const char *request, const char *path) {
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    strcpy(address.sun_path, getenv("STAND_IN_CHIP"));
    int number = socket(AF_UNIX, SOCK_STREAM, 0);
    chip_require(!connect(number, (struct sockaddr *)&address, sizeof address), "no server");
    FILE *link = fdopen(number, "r+");
    put(link, request, strlen(request));
    char whole[4096];
    chip_require(realpath(path, whole) != NULL, "no such file");
    put(link, whole, strlen(whole));
    return link;
}

int chip_describe(chip_model *model, const char *path) {
    if (access(path, R_OK)) return 0;
    FILE *link = ask("{\"do\": \"tensors\"}", path);
    size_t size = get(link, model->chip, sizeof *model - sizeof model->path);
    fclose(link);
    strcpy(model->path, path);
    return size > 0;
}

void chip_compute(const chip_model *model, void *const *memory, const char *how) {
    FILE *link = ask("{\"do\": \"compute\"}", model->path);
    put(link, how, strlen(how));
    for (int i = 0; i < model->inputs; i++) put(link, memory[i], model->tensors[i].bytes);
    for (int i = model->inputs; i < model->count; i++) get(link, memory[i], model->tensors[i].bytes);
    fclose(link);
}
