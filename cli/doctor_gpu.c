/* The part of `weft doctor` that reports on GPUs. */
#include "doctor.h"

#include "base/settings.h"
#include "ccl/nccl/library.h"
#include "device/cuda/driver.h"

static bool show_driver(void)
{
    weft_text text = {""};
    int version;

    if (weft_driver_load() != WEFT_OK || WEFT_CUDA(cuDriverGetVersion, &version) != WEFT_OK)
        return doctor_show_absent("CUDA driver");
    weft_text_add(&text, "for CUDA %d.%d, from %s", version / 1000, version / 10 % 100,
                  weft_library_file((void (*)(void))weft_driver.cuInit));
    doctor_show("CUDA driver", text.chars);
    return true;
}

static weft_status show_gpu(int ordinal)
{
    weft_text topic = {""}, text = {""};
    CUdevice device;
    size_t bytes;

    WEFT_TRY(WEFT_CUDA(cuDeviceGet, &device, ordinal));
    WEFT_TRY(WEFT_CUDA(cuDeviceGetName, text.chars, sizeof text.chars, device));
    WEFT_TRY(WEFT_CUDA(cuDeviceTotalMem, &bytes, device));
    weft_text_add(&topic, "GPU %d", ordinal);
    weft_text_add(&text, ", %.1f GiB", (double)bytes / 0x1p30);
    doctor_show(topic.chars, text.chars);
    return WEFT_OK;
}

/* Without a GPU the driver does not start. */
static weft_status show_gpus(void)
{
    int count;

    WEFT_TRY(weft_driver_start(&count));
    for (int ordinal = 0; ordinal < count; ordinal++)
        WEFT_TRY(show_gpu(ordinal));
    return WEFT_OK;
}

bool doctor_check_gpus(void)
{
    if (weft_setting("WEFT_CUDA_LIBRARY") && weft_driver_load() != WEFT_OK)
        return doctor_problem("CUDA driver", weft_last_error(),
                              "correct WEFT_CUDA_LIBRARY, or unset it");
    const weft_status gpus =
        show_driver() ? show_gpus() : weft_fail(WEFT_ERR_SYSTEM, "there is no driver");
    weft_text text = {""};
    int version;

    if (gpus != WEFT_OK)
        doctor_show_absent("GPUs");
    if (weft_nccl_load(&version) == WEFT_OK) {
        weft_text_add(&text, "%s, from %s", weft_nccl_version_text(version).chars,
                      weft_nccl_file());
        doctor_show("NCCL", text.chars);
    } else if (weft_setting("WEFT_NCCL_LIBRARY")) {
        return doctor_problem("NCCL", weft_last_error(), "correct WEFT_NCCL_LIBRARY, or unset it");
    } else if (gpus == WEFT_OK) {
        return doctor_problem("NCCL", weft_last_error(),
                              "install PyTorch or nvidia-nccl-cu13 with pip beside weft, or name "
                              "libnccl.so.2 in WEFT_NCCL_LIBRARY");
    } else {
        doctor_show_absent("NCCL");
    }
    return true;
}
