#include "base/scratch.h"
#include "group/group.h"

#include <weft/mesh.h>

#include <stdlib.h>
#include <string.h>

enum { NAME_BYTES = 64 };

typedef struct mesh_axis {
    char name[NAME_BYTES];
    int size;
    int stride; /* ranks from one index to the next */
} mesh_axis;

struct weft_mesh {
    weft_group *group;
    size_t count;
    mesh_axis axes[WEFT_MAX_AXES];
};

static const mesh_axis *find(const weft_mesh *mesh, const char *name)
{
    for (size_t i = 0; name && i < mesh->count; i++)
        if (strcmp(mesh->axes[i].name, name) == 0)
            return &mesh->axes[i];
    return NULL;
}

static weft_status no_such_axis(const weft_mesh *mesh, const char *operation, const char *name)
{
    weft_text names = {""};

    for (size_t i = 0; i < mesh->count; i++)
        weft_text_add(&names, "%s%s", i > 0 ? ", " : "", mesh->axes[i].name);
    return weft_fail(WEFT_ERR_INVALID, "%s: the axis is \"%s\", but the mesh has %s", operation,
                     name ? name : "", names.chars);
}

static weft_status lay_out(weft_mesh *mesh, const weft_axis *axes, size_t count)
{
    double product = 1;

    if (!axes || count < 1 || count > WEFT_MAX_AXES)
        return weft_fail(WEFT_ERR_INVALID, "there are %zu axes, but a mesh has from 1 to %d",
                         axes ? count : 0, WEFT_MAX_AXES);
    for (size_t i = 0; i < count; i++) {
        const char *name = axes[i].name;
        if (!name || !*name || strlen(name) >= NAME_BYTES)
            return weft_fail(WEFT_ERR_INVALID, "axis %zu needs a name of 1 to %d bytes", i,
                             NAME_BYTES - 1);
        if (find(mesh, name))
            return weft_fail(WEFT_ERR_INVALID, "two axes are named \"%s\"", name);
        if (axes[i].size < 1)
            return weft_fail(WEFT_ERR_INVALID, "axis \"%s\" has size %d, but needs at least 1",
                             name, axes[i].size);
        memcpy(mesh->axes[i].name, name, strlen(name) + 1);
        mesh->axes[mesh->count++].size = axes[i].size;
        product *= axes[i].size;
    }
    if (product != mesh->group->size)
        return weft_fail(WEFT_ERR_INVALID, "the sizes multiply to %.0f, but the group has %d ranks",
                         product, mesh->group->size);
    for (int stride = 1; count-- > 0; stride *= axes[count].size)
        mesh->axes[count].stride = stride;
    return WEFT_OK;
}

static weft_status agree(const weft_mesh *mesh)
{
    static const weft_field fields[2 + WEFT_MAX_AXES] = {
        {.name = "the number of axes"}, {"the names of the axes", WEFT_FIELD_DIGEST},
        {.name = "the size of axis 0"}, {.name = "the size of axis 1"},
        {.name = "the size of axis 2"}, {.name = "the size of axis 3"},
        {.name = "the size of axis 4"}, {.name = "the size of axis 5"},
        {.name = "the size of axis 6"}, {.name = "the size of axis 7"}};
    int64_t values[WEFT_COUNT_OF(fields)] = {(int64_t)mesh->count};

    for (size_t i = 0; i < mesh->count; i++) {
        values[1] = (int64_t)weft_hash_text((uint64_t)values[1], mesh->axes[i].name);
        values[2 + i] = mesh->axes[i].size;
    }
    return weft_group_agree(mesh->group, WEFT_CALL_MESH, fields, values, WEFT_COUNT_OF(fields),
                            NULL);
}

weft_status weft_mesh_create(weft_group *group, const weft_axis *axes, size_t count,
                             weft_mesh **mesh)
{
    const char *name = weft_call_shapes[WEFT_CALL_MESH].name;

    WEFT_TRY(weft_group_check(group, name));
    if (!mesh)
        return weft_group_refuse(group, name, weft_fail(WEFT_ERR_INVALID, "mesh is NULL"));
    *mesh = NULL;
    weft_mesh *self = weft_calloc(sizeof *self, "a mesh");
    if (!self)
        return weft_group_refuse(group, name, WEFT_ERR_RESOURCE);

    self->group = group;
    weft_status status = lay_out(self, axes, count);
    status = status == WEFT_OK ? agree(self) : weft_group_refuse(group, name, status);
    if (status == WEFT_OK)
        *mesh = self;
    else
        free(self);
    return status;
}

static int coordinate(const weft_mesh *mesh, const mesh_axis *axis)
{
    return mesh->group->rank / axis->stride % axis->size;
}

weft_status weft_mesh_coordinate(const weft_mesh *mesh, const char *axis, int *index)
{
    if (!mesh || !index)
        return weft_fail(WEFT_ERR_INVALID, "mesh_coordinate: %s is NULL", mesh ? "index" : "mesh");
    if (!find(mesh, axis))
        return no_such_axis(mesh, "mesh_coordinate", axis);
    *index = coordinate(mesh, find(mesh, axis));
    return WEFT_OK;
}

/* `ranks` has room for all of the mesh's. */
static weft_status open_group(const weft_mesh *mesh, const char *const *axes, size_t count,
                              int *ranks, weft_group **group)
{
    bool named[WEFT_MAX_AXES] = {false};
    int members = 1;

    ranks[0] = mesh->group->rank;
    /* From the fastest axis to the slowest, each axis repeats the list so far at each index. */
    while (count-- > 0) {
        const mesh_axis *axis = find(mesh, axes[count]);
        if (!axis)
            return no_such_axis(mesh, "mesh_group", axes[count]);
        if (named[axis - mesh->axes])
            return weft_fail(WEFT_ERR_INVALID, "mesh_group: the axis \"%s\" is named twice",
                             axis->name);
        named[axis - mesh->axes] = true;
        for (int i = members * axis->size - 1; i >= 0; i--)
            ranks[i] = ranks[i % members] + (i / members - coordinate(mesh, axis)) * axis->stride;
        members *= axis->size;
    }
    return weft_group_subset(mesh->group, ranks, (size_t)members, NULL, group);
}

weft_status weft_mesh_group(const weft_mesh *mesh, const char *const *axes, size_t count,
                            weft_group **group)
{
    weft_scratch scratch;

    if (group)
        *group = NULL;
    if (!mesh || (!axes && count > 0))
        return weft_fail(WEFT_ERR_INVALID, "mesh_group: %s is NULL", mesh ? "axes" : "mesh");
    int *ranks = weft_scratch_take(&scratch, (size_t)mesh->group->size * sizeof *ranks, "a group");
    if (!ranks)
        return weft_in("mesh_group", WEFT_ERR_RESOURCE);
    return weft_scratch_free(&scratch, open_group(mesh, axes, count, ranks, group));
}

void weft_mesh_destroy(weft_mesh *mesh)
{
    free(mesh);
}
