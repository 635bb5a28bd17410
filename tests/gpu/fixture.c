#include "gpu/fixture.h"

#include "base/dtype.h"
#include "base/numbers.h"
#include "base/settings.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static int ranks = 1;

bool fixture_is_real(void)
{
    const char *which = getenv("WEFT_TEST_GPUS");
    return which && strcmp(which, "real") == 0;
}

bool fixture_is_old(void)
{
    return getenv("WEFT_TEST_OLD");
}

void fixture_choose_library(bool recent)
{
    char program[PATH_MAX] = "", file[PATH_MAX + 32];

    if (fixture_is_real())
        return;
    CHECK(readlink("/proc/self/exe", program, sizeof program - 1) > 0);
    snprintf(file, sizeof file, "%s/%s", dirname(program), vendor.mocks[recent]);
    setenv(vendor.runtime_setting, file, true);
    setenv(vendor.library_setting, file, true);
}

int fixture_take(int all, int few)
{
    return getenv("WEFT_TEST_GPUS") ? few : all;
}

void fixture_set_ranks(int count)
{
    ranks = count;
}

void fixture_run(const char *name, void (*test)(weft_test *), test_setup setup, bool needs_mock)
{
    setenv("WEFT_ACCELERATOR", vendor.name, true);
    if (!getenv(vendor.runtime_setting))
        fixture_choose_library(!fixture_is_old());
    fixture_set_ranks(setup.ranks);
    if (!needs_mock || !fixture_is_real())
        test_run(name, test, setup);
}

mock_controls *fixture_controls(void)
{
    mock_controls *controls = dlsym(dlopen(weft_setting(vendor.runtime_setting), RTLD_NOW), "mock");
    CHECK(controls);
    return controls;
}

fixture fixture_open(int rank)
{
    fixture self = {vendor_open(rank, ranks)};

    self.host = vendor_alloc(FIXTURE_BYTES, false);
    self.memory = vendor_alloc(FIXTURE_BYTES, true);
    CHECK_OK(vendor.wrap(self.device, vendor_create_stream(), &self.stream));
    return self;
}

void fixture_close(fixture *self)
{
    vendor_close(self->device, vendor.handle_of(self->stream), self->host, self->memory);
    weft_stream_release(self->stream);
}

weft_buffer fixture_buffer(fixture *self, size_t count, weft_dtype dtype)
{
    const weft_buffer buffer = {self->memory + self->used, count, dtype, self->stream};

    self->used += weft_round_up(count * weft_dtype_size(dtype), WEFT_CACHE_LINE);
    CHECK(self->used <= FIXTURE_BYTES);
    return buffer;
}

void *fixture_on_host(const fixture *self, weft_buffer buffer)
{
    return self->host + ((char *)buffer.data - self->memory);
}

void fixture_upload(const fixture *self, weft_buffer buffer)
{
    vendor_copy(buffer.data, fixture_on_host(self, buffer), weft_buffer_bytes(buffer), true,
                vendor.handle_of(buffer.stream));
}

void fixture_download(const fixture *self, weft_buffer buffer)
{
    vendor_copy(fixture_on_host(self, buffer), buffer.data, weft_buffer_bytes(buffer), false,
                vendor.handle_of(buffer.stream));
}

void fixture_delay(weft_stream *stream, double seconds)
{
    vendor_delay(vendor.handle_of(stream), (uintptr_t)(seconds * 1e6));
}

void fixture_synchronize(weft_stream *stream)
{
    vendor_synchronize(vendor.handle_of(stream));
}

weft_buffer fixture_filled(fixture *self, size_t count, int32_t value)
{
    const weft_buffer buffer = fixture_buffer(self, count, WEFT_INT32);
    int32_t *values = fixture_on_host(self, buffer);

    for (size_t i = 0; i < count; i++)
        values[i] = value;
    fixture_upload(self, buffer);
    return buffer;
}

int32_t fixture_read(const fixture *self, weft_buffer buffer)
{
    fixture_download(self, buffer);
    fixture_synchronize(buffer.stream);
    return ((int32_t *)fixture_on_host(self, buffer))[buffer.count - 1];
}

weft_status fixture_outcome(fixture *self, weft_status status)
{
    return status != WEFT_OK ? status : weft_stream_wait(self->stream, 0);
}

void fixture_finish(weft_test *t, fixture *self)
{
    weft_stream *streams[2], *wrapped[2];

    CHECK_OK(weft_group_collective_stream(t->group, self->device, &streams[0]));
    CHECK_OK(weft_group_p2p_stream(t->group, self->device, &streams[1]));
    for (int i = 0; i < 2; i++)
        CHECK_OK(vendor.wrap(self->device, vendor.handle_of(streams[i]), &wrapped[i]));
    weft_group_destroy(t->group);
    t->group = NULL;
    for (int i = 0; i < 2; i++) {
        fixture_synchronize(wrapped[i]);
        weft_stream_release(wrapped[i]);
    }
    fixture_close(self);
}

void fixture_group_works(fixture *self, weft_group *group)
{
    const weft_buffer bits = fixture_filled(self, 1, 1 << weft_group_rank(group));

    CHECK_OK(weft_all_reduce(group, bits, bits, WEFT_SUM, NULL));
    CHECK_EQ(fixture_read(self, bits), (1 << weft_group_size(group)) - 1);
    CHECK_OK(weft_stream_wait(self->stream, 0));
}
