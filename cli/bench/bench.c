/* `weft bench`: parses the options, starts the ranks and runs the chosen benchmarks. */
#include "bench/bench.h"

#include "bench/values.h"
#include "commands.h"
#include "options.h"
#include "run/job.h"

#include "base/dtype.h"
#include "base/quota.h"
#include "bootstrap/store/launch.h"

#include <dlfcn.h>
#include <getopt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: weft bench [OPTIONS] [WHAT...]\n"
    "\n"
    "Times collectives and attention, and checks their results. WHAT is collectives, attention,\n"
    "limits (of the machine), or any of all_reduce, all_gather, reduce_scatter, all_to_all,\n"
    "broadcast, send_recv, reduce, gather and scatter. The default is collectives and attention.\n"
    "Sizes may end in K, M or G.\n"
    "\n"
    "  -n, --ranks N       ranks to start, unless it runs under `weft run` (2)\n"
    "  -b, --min-bytes N   smallest buffer of one rank (16)\n"
    "  -e, --max-bytes N   largest (16M)\n"
    "  -f, --factor N      from one size to the next (16)\n"
    "  --sizes N,N,...     these sizes instead\n"
    "  -d, --type T,T,...  of the collectives' elements, from int8 to float64 (float32)\n"
    "  --in-place          give all_reduce and reduce one buffer\n"
    "  --shared            use buffers from weft_alloc\n"
    "  --rewrite           write each call's source before the call, outside the timing\n"
    "  --rival FILE        time this shared object's collectives too, as one rank of its launcher\n"
    "  --length N          tokens of attention, over all ranks (4096)\n"
    "  --heads N, --kv-heads N, --head-size N   (4, as many, 64)\n"
    "  --full              no causal mask\n"
    "  --threads N         of each rank (its cores, within any CPU quota)\n"
    "  --repeats N         timings to take the median of (9)\n"
    "  --json              print JSON instead of tables\n";

/* The chosen benchmarks are a mask: one bit for each collective, then these. */
enum {
    COLLECTIVE_BITS = (1 << BENCH_OPERATIONS) - 1,
    LIMITS_BIT = 1 << BENCH_OPERATIONS,
    ATTENTION_BIT = 2 << BENCH_OPERATIONS,
};

#define MAX_BYTES (INT64_C(1) << 40)

/* The options that the benchmarks themselves do not read. */
typedef struct request {
    unsigned chosen;
    int64_t ranks, min_bytes, max_bytes, factor;
    const char *rival;
} request;

/* Without a warning, throttled timings would look like the machine's speed. */
static void warn_of_quota(const bench *self)
{
    int local_size = 0;

    for (int rank = 0; rank < self->size; rank++)
        local_size += weft_group_host(self->group, rank) == weft_group_host(self->group, 0);
    if (self->rank == 0 && weft_quota_cpus() < local_size)
        cli_say(
            "the CPU quota is %g, for %d rank%s on this host, so the timings include its pauses",
            weft_quota_cpus(), local_size, local_size == 1 ? "" : "s");
}

static weft_status run_chosen(bench *self, unsigned chosen)
{
    const char *isa;

    WEFT_TRY(weft_isa(&isa));
    warn_of_quota(self);
    if (self->rank == 0 && self->json)
        printf("{\"version\": \"%s\", \"isa\": \"%s\", \"ranks\": %d, \"results\": [",
               weft_version(), isa, self->size);
    else if (self->rank == 0)
        printf("weft %s, %s, %d rank%s\n", weft_version(), isa, self->size,
               self->size == 1 ? "" : "s");
    for (bench_operation operation = 0; operation < BENCH_OPERATIONS; operation++)
        if (chosen & 1U << operation)
            WEFT_TRY(bench_collective(self, operation));
    if (chosen & LIMITS_BIT)
        WEFT_TRY(bench_limits(self));
    if (chosen & ATTENTION_BIT)
        WEFT_TRY(bench_attention(self));
    if (self->rank == 0 && self->json)
        printf("\n]}\n");
    if (self->wrong > 0)
        return weft_fail(WEFT_ERR_MISMATCH, "%" PRId64 " elements were wrong", self->wrong);
    return WEFT_OK;
}

static weft_status run_with_rival(bench *self, const request *asked)
{
    /* Global, because MPI's own plug-ins look for its symbols there. */
    void *library = dlopen(asked->rival, RTLD_NOW | RTLD_GLOBAL);

    self->rival = library ? dlsym(library, "weft_rival") : NULL;
    if (!self->rival)
        return weft_fail(WEFT_ERR_INVALID, "--rival must define weft_rival: %s", dlerror());
    const char *failure = self->rival->open(self->rank, self->size);
    if (failure)
        return weft_fail(WEFT_ERR_SYSTEM, "the rival cannot start: %s", failure);
    /* After a failure the others may be in another call, and closing would wait for them. */
    WEFT_TRY(run_chosen(self, asked->chosen));
    self->rival->close();
    return WEFT_OK;
}

static int run_rank(bench *self, const request *asked)
{
    weft_status status = weft_group_create(NULL, &self->group);

    self->rank = weft_group_rank(self->group);
    self->size = weft_group_size(self->group);
    setvbuf(stdout, NULL, _IOLBF, 0);
    if (status == WEFT_OK)
        status = asked->rival ? run_with_rival(self, asked) : run_chosen(self, asked->chosen);
    if (status != WEFT_OK)
        cli_say("%s", weft_last_error());
    weft_group_destroy(self->group);
    return status != WEFT_OK;
}

/* The read_ functions parse one argument, or print why they cannot. */
static bool read_choice(const char *name, request *asked)
{
    unsigned bits = strcmp(name, "collectives") == 0 ? COLLECTIVE_BITS
                    : strcmp(name, "limits") == 0    ? LIMITS_BIT
                    : strcmp(name, "attention") == 0 ? ATTENTION_BIT
                                                     : 0;

    for (bench_operation operation = 0; operation < BENCH_OPERATIONS; operation++)
        if (strcmp(name, bench_operation_name(operation)) == 0)
            bits = 1U << operation;
    if (bits == 0)
        cli_say("there is no benchmark \"%s\"; see `weft bench --help`", name);
    asked->chosen |= bits;
    return bits != 0;
}

static bool read_type(const char *name, bench *self)
{
    for (weft_dtype dtype = WEFT_BYTES; (int)dtype < WEFT_DTYPE_END; dtype++) {
        if (bench_has_type(dtype) && strcmp(name, weft_dtype_name(dtype)) == 0) {
            self->types |= 1U << dtype;
            return true;
        }
    }
    cli_say("--type is \"%s\", but must be an integer or float type, such as int32 or bfloat16",
            name);
    return false;
}

static bool read_size(const char *text, bench *self)
{
    int64_t *end = self->sizes;

    while (*end != 0)
        end++;
    if (end < &self->sizes[BENCH_MAX_SIZES - 1])
        return cli_number("--sizes", text, 1, MAX_BYTES, end);
    cli_say("--sizes has more than %d sizes, which is the limit", BENCH_MAX_SIZES - 1);
    return false;
}

static bool read_list(const char *list, bool (*read_item)(const char *, bench *), bench *self)
{
    do {
        const size_t length = strcspn(list, ",");
        weft_text item = {""};

        weft_text_add(&item, "%.*s", (int)length, list);
        if (!read_item(item.chars, self))
            return false;
        list += length;
    } while (*list++ == ',');
    return true;
}

/* Returns the exit status if the command ends here, and otherwise -1. */
static int read_options(int argc, char **argv, bench *self, request *asked)
{
    const struct {
        const char *flag;
        int letter;
        int64_t *value, most;
    } numbers[] = {
        {"--ranks", 'n', &asked->ranks, WEFT_MAX_LOCAL_RANKS},
        {"--min-bytes", 'b', &asked->min_bytes, MAX_BYTES},
        {"--max-bytes", 'e', &asked->max_bytes, MAX_BYTES},
        {"--factor", 'f', &asked->factor, 1 << 20},
        {"--length", 'L', &self->length, INT32_MAX},
        {"--heads", 'H', &self->heads, 1024},
        {"--kv-heads", 'K', &self->kv_heads, 1024},
        {"--head-size", 'D', &self->head_size, WEFT_MAX_HEAD_SIZE},
        {"--threads", 'T', &self->threads, 1024},
        {"--repeats", 'R', &self->repeats, BENCH_MAX_REPEATS},
    };
    enum { OTHERS = 9, NUMBERS = WEFT_COUNT_OF(numbers) };
    struct option options[OTHERS + NUMBERS + 1] = {
        {"json", no_argument, NULL, 'J'},        {"shared", no_argument, NULL, 'S'},
        {"in-place", no_argument, NULL, 'I'},    {"full", no_argument, NULL, 'F'},
        {"sizes", required_argument, NULL, 'Z'}, {"type", required_argument, NULL, 'd'},
        {"rival", required_argument, NULL, 'V'}, {"rewrite", no_argument, NULL, 'W'},
        {"help", no_argument, NULL, 'h'}};

    for (size_t i = 0; i < NUMBERS; i++)
        options[OTHERS + i] =
            (struct option){numbers[i].flag + 2, required_argument, NULL, numbers[i].letter};
    for (int option; (option = getopt_long(argc, argv, ":n:b:e:f:d:h", options, NULL)) != -1;) {
        if (option == 'h')
            return fputs(usage, stdout) < 0;
        if (option == '?' || option == ':')
            return cli_bad_option(option, argv);
        self->json |= option == 'J';
        self->shared |= option == 'S';
        self->in_place |= option == 'I';
        self->rewrite |= option == 'W';
        self->full |= option == 'F';
        asked->rival = option == 'V' ? optarg : asked->rival;
        if ((option == 'Z' && !read_list(optarg, read_size, self)) ||
            (option == 'd' && !read_list(optarg, read_type, self)))
            return EXIT_USAGE;
        for (size_t i = 0; i < NUMBERS; i++)
            if (option == numbers[i].letter &&
                !cli_number(numbers[i].flag, optarg, option == 'f' ? 2 : 1, numbers[i].most,
                            numbers[i].value))
                return EXIT_USAGE;
    }
    return -1;
}

static bool choose_sizes(bench *self, const request *asked)
{
    const int64_t most = asked->max_bytes != 0
                             ? asked->max_bytes
                             : (int64_t)weft_max(16 << 20, (size_t)asked->min_bytes);
    const int64_t least =
        asked->min_bytes != 0 ? asked->min_bytes : (int64_t)weft_min(16, (size_t)most);

    if (self->sizes[0] != 0) {
        if (asked->min_bytes == 0 && asked->max_bytes == 0)
            return true;
        cli_say("--sizes cannot be combined with --min-bytes or --max-bytes");
        return false;
    }
    if (least > most) {
        cli_say("--min-bytes is %" PRId64 ", but must not pass --max-bytes, %" PRId64, least, most);
        return false;
    }
    for (int64_t bytes = least, *size = self->sizes; bytes <= most; bytes *= asked->factor)
        *size++ = bytes;
    return true;
}

int cli_bench(int argc, char **argv)
{
    bench self = {.repeats = 9, .length = 4096, .heads = 4, .head_size = 64};
    request asked = {.ranks = 2, .factor = 16};

    const int status = read_options(argc, argv, &self, &asked);
    if (status >= 0)
        return status;
    for (int i = optind; i < argc; i++)
        if (!read_choice(argv[i], &asked))
            return EXIT_USAGE;
    if (!choose_sizes(&self, &asked))
        return EXIT_USAGE;
    asked.chosen = asked.chosen != 0 ? asked.chosen : COLLECTIVE_BITS | ATTENTION_BIT;
    self.types = self.types != 0 ? self.types : 1U << WEFT_FLOAT32;
    self.kv_heads = self.kv_heads != 0 ? self.kv_heads : self.heads;
    if (!asked.rival && !weft_launcher_is_present())
        return cli_job_run_self((int)asked.ranks, argc, argv);
    return run_rank(&self, &asked);
}
