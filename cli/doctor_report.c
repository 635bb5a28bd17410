/* The rows that `weft doctor` prints. */
#include "doctor.h"

#include "base/error.h"

#include <stdio.h>

void doctor_show(const char *topic, const char *value)
{
    printf("%-17s %s\n", topic, value);
}

bool doctor_problem(const char *topic, const char *value, const char *remedy)
{
    printf("%-17s PROBLEM: %s\n%-17s To mend it: %s.\n", topic, value, "", remedy);
    return false;
}

bool doctor_show_absent(const char *topic)
{
    doctor_show(topic, weft_format("none: %s", weft_last_error()).chars);
    return false;
}
