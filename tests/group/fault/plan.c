#include "group/fault/plan.h"

#include <stdio.h>
#include <stdlib.h>

/* One round in so many has each of these, since they cost several times the CPU. */
enum { ACROSS_HOSTS = 14, PROBED = 64, MANY_RANKS = 16, LARGE_COUNTS = 16 };

enum { MOST_STEPS = 10 }; /* before the fault, and again after one that the group outlasts */

const fault_traits faults[FAULT_KINDS] = {
    [FAULT_KILL] = {"kill", 24, WEFT_ERR_PEER_LOST, .is_fatal = true},
    [FAULT_EXIT] = {"early exit", 6, WEFT_ERR_PEER_LOST, .is_fatal = true},
    [FAULT_STOP] = {"stop for good", 10, WEFT_ERR_TIMEOUT, .is_fatal = true},
    [FAULT_LONG_PAUSE] = {"stop, continued past the timeout", 5, WEFT_ERR_TIMEOUT},
    [FAULT_TOO_LATE] = {"late past the timeout", 8, WEFT_ERR_TIMEOUT},
    [FAULT_ABORT] = {"abort", 7, WEFT_ERR_ABORTED},
    [FAULT_PAUSE] = {"stop, continued within the timeout", 10, WEFT_OK},
    [FAULT_LATE] = {"late within the timeout", 8, WEFT_OK},
    [FAULT_MISMATCH] = {"mismatch", 15, WEFT_OK},
    [FAULT_REFUSAL] = {"refused argument", 7, WEFT_OK},
};

static int draw(uint64_t *seed, int bound)
{
    return (int)test_random(seed, (uint64_t)bound);
}

static fault_kind draw_fault(uint64_t *seed)
{
    fault_kind kind = 0;

    for (uint64_t left = test_random(seed, 100); left >= faults[kind].percent; kind++)
        left -= faults[kind].percent;
    return kind;
}

static void draw_hosts(plan *self, uint64_t seed)
{
    const char *given = getenv("WEFT_TEST_HOSTS");
    int order[TEST_MAX_RANKS];

    snprintf(self->hosts, sizeof self->hosts, "%s", given ? given : "");
#ifndef TEST_HAS_TRANSPORT
    return;
#endif
    if (given || draw(&seed, ACROSS_HOSTS) != 0)
        return;
    if (draw(&seed, 4) == 0) {
        snprintf(self->hosts, sizeof self->hosts, "ucx");
        return;
    }
    const int hosts = 2 + draw(&seed, self->ranks - 1);
    program_shuffle(order, self->ranks, &seed);
    for (int i = 0; i < self->ranks; i++)
        self->hosts[order[i]] = (char)('0' + (i < hosts ? i : draw(&seed, hosts)));
}

/* Any of the probe's candidates, which covers more than the probe would choose on one machine. */
static weft_tuning draw_tuning(uint64_t seed)
{
    weft_tuning tuning = {0};

    if (draw(&seed, PROBED) == 0)
        return tuning;
    tuning.chunk_bytes = (size_t)(64 << 10) << draw(&seed, 3);
    tuning.uses_non_temporal = draw(&seed, 2) == 0;
#ifdef __x86_64__
    tuning.uses_string_copy = draw(&seed, 2) == 0;
#endif
    for (int traffic = 0; traffic < WEFT_TRAFFIC_KINDS; traffic++)
        if (draw(&seed, 2) == 0)
            tuning.one_copy_bytes[traffic] = (weft_span){8 << 10, (2 << 20) - (8 << 10)};
    return tuning;
}

plan plan_draw(uint64_t seed)
{
    plan self = {.seed = seed};

    self.fault = draw_fault(&seed);
    self.ranks = draw(&seed, MANY_RANKS) == 0 ? 5 + draw(&seed, 4) : 2 + draw(&seed, 3);
    self.victim = draw(&seed, self.ranks);
    self.step = draw(&seed, MOST_STEPS);
    self.delay = 1e-6 * (1 + draw(&seed, 500));
    if ((self.fault == FAULT_PAUSE || self.fault == FAULT_LATE) && draw(&seed, 4) == 0) {
        self.step = START_UP;
        self.delay *= 8;
    }
    /* Some last longer than the half seconds after which weft stops waiting for an answer. */
    self.length = 1e-3 * (1 + draw(&seed, 800 >> draw(&seed, 6)));

    self.program.seed = test_random(&seed, UINT64_MAX);
    self.program.steps = faults[self.fault].status == WEFT_OK ? self.step + MOST_STEPS : INT32_MAX;
    self.program.style = draw(&seed, PROGRAM_STYLES);
    self.program.halvings = draw(&seed, LARGE_COUNTS) == 0 ? 0 : 3 + draw(&seed, 4);
    self.has_subgroups = draw(&seed, 5) < 2;
    for (size_t i = 0; self.has_subgroups && i < WEFT_COUNT_OF(self.subgroups); i++) {
        self.subgroups[i].count = 2 + draw(&seed, self.ranks - 1);
        program_shuffle(self.subgroups[i].ranks, self.ranks, &seed);
    }
    draw_hosts(&self, test_random(&seed, UINT64_MAX));
    self.tuning = draw_tuning(test_random(&seed, UINT64_MAX));
    return self;
}

weft_text plan_describe(const plan *self)
{
    static const char *const styles[PROGRAM_STYLES] = {[PROGRAM_ASYNCHRONOUS] =
                                                           "asynchronous calls",
                                                       [PROGRAM_BLOCKING] = "blocking calls",
                                                       [PROGRAM_CALLBACKS] = "callbacks"};
    weft_text text =
        weft_format("%s: rank %d of %d at step %d, with %s", faults[self->fault].name, self->victim,
                    self->ranks, self->step, styles[self->program.style]);

    for (size_t i = 0; i < WEFT_COUNT_OF(self->subgroups); i++)
        for (int at = 0; at < self->subgroups[i].count; at++)
            weft_text_add(&text, "%s%d", at == 0 ? ", subgroup " : "",
                          self->subgroups[i].ranks[at]);
    if (self->hosts[0] != '\0')
        weft_text_add(&text, ", hosts %s", self->hosts);
    return text;
}

int rank_list_find(const rank_list *list, int rank)
{
    for (int i = 0; i < list->count; i++)
        if (list->ranks[i] == rank)
            return i;
    return -1;
}
