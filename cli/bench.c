#include "bench.h"

#include "cli.h"
#include "job.h"

#include "base/numbers.h"
#include "base/wait.h"

#include <getopt.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: weft bench [OPTIONS] [WHAT...]\n"
    "\n"
    "Times float32 collectives and attention, and checks their results. WHAT is collectives,\n"
    "attention, or any of all_reduce, all_gather, reduce_scatter, all_to_all, broadcast and\n"
    "send_recv; the default is all. Sizes may end in K, M or G.\n"
    "\n"
    "  -n, --ranks N       ranks to start, unless it runs under `weft run` (2)\n"
    "  -b, --min-bytes N   smallest buffer of one rank (16)\n"
    "  -e, --max-bytes N   largest (16M)\n"
    "  -f, --factor N      from one size to the next (16)\n"
    "  --shared            use buffers from weft_alloc\n"
    "  --length N          tokens of attention, over all ranks (4096)\n"
    "  --heads N, --kv-heads N, --head-size N   (4, as many, 64)\n"
    "  --full              no causal mask\n"
    "  --threads N         of each rank (its cores)\n"
    "  --repeats N         timings to take the median of (5)\n"
    "  --json              print JSON instead of tables\n";

enum {
    MAX_REPEATS = 1000,
    MAX_CALLS = 100000,
    ATTENTION_BIT = 1 << 16,
    COLLECTIVE_BITS = ATTENTION_BIT - 1
};

/* Long enough that the clock and the barrier before it do not count. */
#define SAMPLE_SECONDS 0.01

static int ascending(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static weft_status sample(const bench *self, weft_function *run, void *context, int calls,
                          double *seconds)
{
    const weft_buffer time = {seconds, 1, WEFT_FLOAT64, NULL};

    WEFT_TRY(weft_barrier(self->group, NULL));
    const uint64_t start = weft_now();
    for (int i = 0; i < calls; i++)
        WEFT_TRY(run(context));
    *seconds = (double)(weft_now() - start) * 1e-9 / calls;
    return weft_all_reduce(self->group, time, time, WEFT_MAX, NULL);
}

weft_status bench_time(const bench *self, weft_function *run, void *context, double *seconds)
{
    double samples[MAX_REPEATS];
    int calls = 1;

    for (;; calls *= 4) {
        WEFT_TRY(sample(self, run, context, calls, seconds));
        if (*seconds * calls >= SAMPLE_SECONDS || calls >= MAX_CALLS)
            break;
    }
    for (int64_t i = 0; i < self->repeats; i++)
        WEFT_TRY(sample(self, run, context, calls, &samples[i]));
    qsort(samples, (size_t)self->repeats, sizeof *samples, ascending);
    *seconds = samples[self->repeats / 2];
    return WEFT_OK;
}

weft_status bench_count_wrong(bench *self, int64_t *wrong)
{
    const weft_buffer count = {wrong, 1, WEFT_INT64, NULL};

    WEFT_TRY(weft_all_reduce(self->group, count, count, WEFT_SUM, NULL));
    self->wrong += *wrong;
    return WEFT_OK;
}

void bench_print_json(bench *self, const char *format, ...)
{
    va_list arguments;

    printf("%s\n  {", self->rows > 0 ? "," : "");
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    printf("}");
}

static weft_status run_chosen(bench *self, unsigned chosen)
{
    const char *isa;

    WEFT_TRY(weft_isa(&isa));
    if (self->rank == 0 && self->json)
        printf("{\"version\": \"%s\", \"isa\": \"%s\", \"ranks\": %d, \"results\": [",
               weft_version(), isa, self->size);
    else if (self->rank == 0)
        printf("weft %s, %s, %d rank%s, float32\n", weft_version(), isa, self->size,
               self->size == 1 ? "" : "s");
    for (size_t i = 0; bench_collective_name(i); i++)
        if (chosen & 1U << i)
            WEFT_TRY(bench_collective(self, i));
    if (chosen & ATTENTION_BIT)
        WEFT_TRY(bench_attention(self));
    if (self->rank == 0 && self->json)
        printf("\n]}\n");
    if (self->wrong > 0)
        return weft_fail(WEFT_ERR_MISMATCH, "%" PRId64 " elements were wrong", self->wrong);
    return WEFT_OK;
}

static int run_rank(bench *self, unsigned chosen)
{
    weft_status status = weft_group_create(NULL, &self->group);

    self->rank = weft_group_rank(self->group);
    self->size = weft_group_size(self->group);
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (status == WEFT_OK)
        status = run_chosen(self, chosen);
    if (status != WEFT_OK)
        cli_say("%s", weft_last_error());
    weft_group_destroy(self->group);
    return status != WEFT_OK;
}

static unsigned bits_of(const char *name)
{
    for (size_t i = 0; bench_collective_name(i); i++)
        if (strcmp(name, bench_collective_name(i)) == 0)
            return 1U << i;
    return strcmp(name, "collectives") == 0 ? COLLECTIVE_BITS
           : strcmp(name, "attention") == 0 ? ATTENTION_BIT
                                            : 0;
}

/* Returns the exit status if the command ends here, and otherwise -1. */
static int read_options(int argc, char **argv, bench *self, int64_t *ranks)
{
    const int64_t huge = INT64_C(1) << 40;
    const struct {
        const char *flag;
        int letter;
        int64_t *value, most;
    } numbers[] = {
        {"--ranks", 'n', ranks, WEFT_MAX_RANKS},
        {"--min-bytes", 'b', &self->min_bytes, huge},
        {"--max-bytes", 'e', &self->max_bytes, huge},
        {"--factor", 'f', &self->factor, 1 << 20},
        {"--length", 'L', &self->length, INT32_MAX},
        {"--heads", 'H', &self->heads, 1024},
        {"--kv-heads", 'K', &self->kv_heads, 1024},
        {"--head-size", 'D', &self->head_size, WEFT_MAX_HEAD_SIZE},
        {"--threads", 'T', &self->threads, 1024},
        {"--repeats", 'R', &self->repeats, MAX_REPEATS},
    };
    enum { SWITCHES = 4, NUMBERS = WEFT_COUNT_OF(numbers) };
    struct option options[SWITCHES + NUMBERS + 1] = {{"json", no_argument, NULL, 'J'},
                                                     {"shared", no_argument, NULL, 'S'},
                                                     {"full", no_argument, NULL, 'F'},
                                                     {"help", no_argument, NULL, 'h'}};

    for (size_t i = 0; i < NUMBERS; i++)
        options[SWITCHES + i] =
            (struct option){numbers[i].flag + 2, required_argument, NULL, numbers[i].letter};
    for (int option; (option = getopt_long(argc, argv, ":n:b:e:f:h", options, NULL)) != -1;) {
        if (option == 'h')
            return fputs(usage, stdout) < 0;
        if (option == '?' || option == ':')
            return cli_bad_option(option, argv);
        self->json |= option == 'J';
        self->shared |= option == 'S';
        self->full |= option == 'F';
        for (size_t i = 0; i < NUMBERS; i++)
            if (option == numbers[i].letter &&
                !cli_number(numbers[i].flag, optarg, option == 'f' ? 2 : 1, numbers[i].most,
                            numbers[i].value))
                return EXIT_USAGE;
    }
    return -1;
}

int cli_bench(int argc, char **argv)
{
    bench self = {.factor = 16, .repeats = 5, .length = 4096, .heads = 4, .head_size = 64};
    unsigned chosen = 0;
    int64_t ranks = 2;

    const int status = read_options(argc, argv, &self, &ranks);
    if (status >= 0)
        return status;
    for (int i = optind; i < argc; i++) {
        if (bits_of(argv[i]) == 0) {
            cli_say("there is no benchmark \"%s\"; see `weft bench --help`", argv[i]);
            return EXIT_USAGE;
        }
        chosen |= bits_of(argv[i]);
    }
    if (self.max_bytes == 0)
        self.max_bytes = (int64_t)weft_max(16 << 20, (size_t)self.min_bytes);
    if (self.min_bytes == 0)
        self.min_bytes = (int64_t)weft_min(16, (size_t)self.max_bytes);
    if (self.min_bytes > self.max_bytes) {
        cli_say("--min-bytes is %" PRId64 ", but must not pass --max-bytes, %" PRId64,
                self.min_bytes, self.max_bytes);
        return EXIT_USAGE;
    }
    self.kv_heads = self.kv_heads != 0 ? self.kv_heads : self.heads;
    if (!getenv("WEFT_SIZE"))
        return cli_job_run_self((int)ranks, argc, argv);
    return run_rank(&self, chosen != 0 ? chosen : COLLECTIVE_BITS | ATTENTION_BIT);
}
