/* The rows that `weft doctor` prints. */
#include "doctor.h"

#include <stdio.h>

void doctor_show(const char *topic, const char *finding)
{
    printf("%-17s %s\n", topic, finding);
}

bool doctor_problem(const char *topic, const char *finding, const char *remedy)
{
    printf("%-17s PROBLEM: %s\n%-17s To mend it: %s.\n", topic, finding, "", remedy);
    return false;
}
