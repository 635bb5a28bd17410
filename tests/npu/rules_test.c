/* Breaks each rule of the mock of ACL and HCCL, without weft, and checks that the mock notices. */
#include "npu/rules/rig.h"

int main(void)
{
    rig_prepare();
    run_device_rules();
    run_stream_rules();
    run_communicator_rules();
    run_call_rules();
    return test_finish();
}
