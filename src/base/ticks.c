#include "base/ticks.h"

#include <stdio.h>
#include <string.h>

/* One moment on both clocks. */
typedef struct anchor {
    uint64_t ticks, time;
} anchor;

bool weft_ticks_are_cycles;
static anchor first;

/* The tightest of a few tries, since an interrupt may fall between the readings. */
static anchor read_anchor(void)
{
    uint64_t tightest = UINT64_MAX;
    anchor best = {0, 0};

    for (int i = 0; i < 8; i++) {
        const uint64_t before = weft_monotonic(), ticks = weft_ticks(),
                       gap = weft_monotonic() - before;
        if (gap < tightest) {
            tightest = gap;
            best = (anchor){ticks, before + gap / 2};
        }
    }
    return best;
}

__attribute__((constructor)) static void choose_ticks(void)
{
    FILE *file = fopen("/sys/devices/system/clocksource/clocksource0/current_clocksource", "re");
    char name[16];

    if (!file)
        return;
    weft_ticks_are_cycles = fgets(name, sizeof name, file) && strcmp(name, "tsc\n") == 0;
    fclose(file);
    first = read_anchor();
}

/* Interpolates back from a later anchor, so that recent stamps are the most exact. The anchor is
 * renewed only for a newer stamp, which keeps stamps in order. */
uint64_t weft_time_of(uint64_t ticks)
{
    static _Thread_local anchor last;

    if (!weft_ticks_are_cycles || ticks == 0)
        return ticks;
    if (ticks > last.ticks)
        last = read_anchor();
    const double rate = (double)(last.time - first.time) / (double)(last.ticks - first.ticks);
    return last.time - (uint64_t)(int64_t)(rate * (double)(int64_t)(last.ticks - ticks));
}
