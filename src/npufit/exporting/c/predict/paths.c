#include "paths.h"

#include <dirent.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>

static void *needed(void *memory) {
    if (memory) return memory;
    fputs("error: there is too little memory\n", stderr);
    exit(2);
}

static void add(path_list *list, const char *folder, const char *prefix, const char *name) {
    char *path = needed(malloc(strlen(folder) + strlen(prefix) + strlen(name) + 2));
    sprintf(path, "%s%s%s%s", folder, *folder && folder[strlen(folder) - 1] != '/' ? "/" : "", prefix, name);
    list->paths = needed(realloc(list->paths, (size_t)(list->count + 1) * sizeof path));
    list->paths[list->count++] = path;
}

static int is_picture(const struct dirent *entry) {
    const char *suffix = strrchr(entry->d_name, '.');
    return suffix && entry->d_name[0] != '.' &&
           !(strcasecmp(suffix, ".jpg") && strcasecmp(suffix, ".jpeg") && strcasecmp(suffix, ".png"));
}

void add_pictures(path_list *list, const char *path) {
    struct dirent **entries = NULL;
    int count = scandir(path, &entries, is_picture, alphasort);
    if (count < 0) add(list, "", "", path);
    for (int i = 0; i < count; free(entries[i++])) add(list, path, "", entries[i]->d_name);
    free(entries);
}

static const char *name_of(const char *path) {
    return strrchr(path, '/') ? strrchr(path, '/') + 1 : path;
}

path_list copies_in(const char *folder, const path_list *pictures) {
    path_list copies = {0};
    bool repeats = false;
    for (int i = 0; i < pictures->count; i++)
        for (int other = 0; other < i && !repeats; other++)
            repeats = !strcmp(name_of(pictures->paths[i]), name_of(pictures->paths[other]));
    for (int i = 0; i < pictures->count; i++) {
        char number[16] = "";
        if (repeats) sprintf(number, "%d-", i + 1);
        add(&copies, folder, number, name_of(pictures->paths[i]));
    }
    return copies;
}

bool share_a_file(const path_list *some, const path_list *others) {
    struct stat *files = needed(calloc((size_t)some->count + 1, sizeof *files)), other;
    int count = 0;
    bool shares = false;
    for (int i = 0; i < some->count; i++) count += !stat(some->paths[i], &files[count]);
    for (int i = 0; i < others->count; i++)
        for (int j = stat(others->paths[i], &other) ? count : 0; j < count; j++)
            shares = shares || (files[j].st_dev == other.st_dev && files[j].st_ino == other.st_ino);
    free(files);
    return shares;
}

void free_paths(path_list *list) {
    while (list->count) free(list->paths[--list->count]);
    free(list->paths);
}
