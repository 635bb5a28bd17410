/* Meshes: the ranks of a group on a grid with named axes, like PyTorch's DeviceMesh. */
#ifndef WEFT_MESH_H
#define WEFT_MESH_H

#include <weft/group.h>

#define WEFT_MAX_AXES 8

typedef struct weft_mesh weft_mesh;

typedef struct weft_axis {
    const char *name; /* of 1 to 63 bytes; it is copied */
    int size;
} weft_axis;

/* A collective of `group`, which must outlive the mesh. The sizes multiply to the group's, and the
 * last axis varies fastest, as in a C array. */
WEFT_API weft_status weft_mesh_create(weft_group *group, const weft_axis *axes, size_t count,
                                      weft_mesh **mesh);

/* This rank's index along the named axis. */
WEFT_API weft_status weft_mesh_coordinate(const weft_mesh *mesh, const char *axis, int *index);

/* Makes the group of the ranks that differ from this one along the named axes only, numbered with
 * the last name varying fastest. Only those ranks call. The caller destroys the group. */
WEFT_API weft_status weft_mesh_group(const weft_mesh *mesh, const char *const *axes, size_t count,
                                     weft_group **group);

WEFT_API void weft_mesh_destroy(weft_mesh *mesh);

#endif
