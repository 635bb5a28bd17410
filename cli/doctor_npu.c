/* The part of `weft doctor` that reports on Ascend NPUs. */
#include "doctor.h"

#include "base/settings.h"
#include "ccl/hccl/library.h"
#include "device/acl/runtime.h"

#define SET_UP "source CANN's set_env.sh, which puts its libraries on LD_LIBRARY_PATH"

static bool show_runtime(void)
{
    int32_t major, minor, patch;

    if (weft_acl_load() != WEFT_OK || WEFT_ACL(aclrtGetVersion, &major, &minor, &patch) != WEFT_OK)
        return doctor_show_absent("ACL");
    doctor_show("ACL",
                weft_format("%d.%d.%d, from %s%s", major, minor, patch,
                            weft_library_file((void (*)(void))weft_acl.aclInit),
                            weft_acl.aclrtValueWait ? "" : ", whose streams wait on the host")
                    .chars);
    return true;
}

static bool show_npus(int count)
{
    static const char *const families[] = {
        [WEFT_ASCEND_A2] = "A2", [WEFT_ASCEND_A3] = "A3", [WEFT_ASCEND_950] = "950"};

    if (weft_acl_check_chip() != WEFT_OK)
        return doctor_problem("NPUs", weft_last_error(), "use HCCL itself on this chip");
    doctor_show(
        "NPUs",
        weft_format("%d x %s (%s)", count, weft_acl_chip(), families[weft_acl_family()]).chars);
    return true;
}

static bool show_library(bool is_needed)
{
    int features;

    if (weft_hccl_load(&features) == WEFT_OK)
        doctor_show("HCCL", weft_format("%s, from %s", weft_hccl_features_text(features).chars,
                                        weft_library_file((void (*)(void))weft_hccl.HcclAllReduce))
                                .chars);
    else if (weft_setting("WEFT_HCCL_LIBRARY"))
        return doctor_problem("HCCL", weft_last_error(), "correct WEFT_HCCL_LIBRARY, or unset it");
    else if (is_needed)
        return doctor_problem("HCCL", weft_last_error(), SET_UP);
    else
        doctor_show_absent("HCCL");
    return true;
}

bool doctor_check_npus(void)
{
    int count = 0;

    if (weft_setting("WEFT_ACL_LIBRARY") && weft_acl_load() != WEFT_OK)
        return doctor_problem("ACL", weft_last_error(), "correct WEFT_ACL_LIBRARY, or unset it");
    const weft_status npus =
        show_runtime() ? weft_acl_start(&count) : weft_fail(WEFT_ERR_SYSTEM, "there is no ACL");
    if (npus != WEFT_OK)
        doctor_show_absent("NPUs");
    const bool is_supported = npus != WEFT_OK || show_npus(count);
    return show_library(npus == WEFT_OK) && is_supported;
}
