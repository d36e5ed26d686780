/* The pictures that the command line names, and where each is drawn. */
#ifndef PATHS_H
#define PATHS_H

#include <stdbool.h>

typedef struct {
    char **paths;
    int count;
} path_list;

/* A folder stands for the JPEG and PNG files in it. */
void add_pictures(path_list *list, const char *path);

/* Each keeps its name. If two have the same name, all get their number before it. */
path_list copies_in(const char *folder, const path_list *pictures);
bool share_a_file(const path_list *some, const path_list *others);

void free_paths(path_list *list);

#endif
