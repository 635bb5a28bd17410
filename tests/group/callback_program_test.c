/* Random programs of collectives and callbacks, with random delays on each rank. A program's serial
 * meaning is that every call matches the same call on the other ranks. */
#include "support/harness.h"

#include <stdlib.h>

enum { GROUPS = 2, FUNCTIONS = 3, MOST_STEPS = 6, MOST_DEPTH = 3, MOST_BODIES = 24, LONG = 3000 };

typedef enum action {
    SUM,
    QUEUE_SUM,
    SPREAD,   /* all_to_all_v, whose header is compared in another way */
    REFUSE,   /* one rank has a bad argument */
    DISAGREE, /* one rank has another count */
    ATTACH,
    ATTACH_AND_WAIT,
    ATTACH_IDLER, /* on one rank, a callback that makes no collective */
    ACTIONS
} action;

typedef enum anchor { COLLECTIVE, MESSAGE, RECORD, ANCHORS } anchor;

typedef struct step {
    action action;
    int group, odd_rank, function;
    anchor anchor;
    size_t count;
    double delay; /* differs between ranks */
    struct body *body;
    int64_t id, *values;
    weft_work *work;
} step;

/* The main thread's steps, or a callback's. */
typedef struct body {
    struct program *program;
    size_t count;
    step steps[MOST_STEPS];
    atomic_int done;
} body;

typedef struct program {
    weft_test *t;
    weft_group *groups[GROUPS];
    weft_stream *stream;
    uint64_t shared_dice, own_dice;
    bool shares_functions; /* if not, each rank has a function of its own */
    size_t count;
    body bodies[MOST_BODIES];
    body idler;
    atomic_int idlers; /* callbacks that have yet to run it */
} program;

static body *invent(program *self, int depth)
{
    body *made = &self->bodies[self->count++];
    uint64_t *dice = &self->shared_dice;

    made->program = self;
    made->count = depth == 0 ? MOST_STEPS : 1 + test_random(dice, 3);
    for (step *each = made->steps; each < made->steps + made->count; each++) {
        const bool may_attach = depth < MOST_DEPTH && self->count < MOST_BODIES;
        each->action = test_random(dice, 3) == 0 ? ATTACH : test_random(dice, ACTIONS);
        if (!may_attach && each->action >= ATTACH)
            each->action = SUM;
        each->group = test_random(dice, 4) == 0;
        each->odd_rank = (int)test_random(dice, (uint64_t)self->t->size);
        each->function = (int)test_random(dice, FUNCTIONS);
        each->anchor = test_random(dice, ANCHORS);
        each->count = test_random(dice, 8) == 0 ? LONG : 1;
        each->id = 1 + (made - self->bodies) * MOST_STEPS + (each - made->steps);
        each->delay = test_random(&self->own_dice, 3) == 0 ? 0.001 : 0;
        if (each->action == ATTACH || each->action == ATTACH_AND_WAIT)
            each->body = invent(self, depth + 1);
    }
    return made;
}

static void run_body(body *self);

#define DEFINE_CALLBACK(name)                                                \
    static void name(void *context, weft_status status, const char *message) \
    {                                                                        \
        CHECK(status == WEFT_OK && *message == '\0');                        \
        run_body(context);                                                   \
    }

DEFINE_CALLBACK(first)
DEFINE_CALLBACK(second)
DEFINE_CALLBACK(third)

static weft_callback *function_for(const program *self, const step *now)
{
    weft_callback *const functions[FUNCTIONS] = {first, second, third};
    return functions[self->shares_functions ? now->function : self->t->rank];
}

static weft_buffer fill(const weft_test *t, step *now, size_t count)
{
    now->values = test_alloc((count + 1) * sizeof *now->values);
    for (size_t i = 0; i <= count; i++)
        now->values[i] = now->id << 16 * t->rank;
    return (weft_buffer){now->values, count, WEFT_INT64, NULL};
}

static void check_sum(const weft_test *t, const step *now)
{
    for (int rank = 0; rank < t->size; rank++)
        CHECK_EQ(now->values[now->count - 1] >> 16 * rank & 0xffff, now->id);
}

static void spread(const weft_test *t, weft_group *group, step *now)
{
    const int64_t ones[] = {1, 1, 1};
    const size_t size = (size_t)t->size;
    int64_t got[WEFT_COUNT_OF(ones)];

    CHECK_OK(weft_all_to_all_v(group, fill(t, now, size),
                               (weft_buffer){got, size, WEFT_INT64, NULL}, ones, ones, size, NULL));
    for (int rank = 0; rank < t->size; rank++)
        CHECK_EQ(got[rank], now->id << 16 * rank);
}

static void start_anchor(program *self, step *now)
{
    const weft_test *t = self->t;
    const weft_buffer nothing = {NULL, 0, WEFT_BYTES, NULL};
    const weft_p2p_op ring[] = {
        {WEFT_SEND, nothing, (t->rank + 1) % t->size, (int)now->id},
        {WEFT_RECV, nothing, (t->rank + t->size - 1) % t->size, (int)now->id}};

    if (now->anchor == COLLECTIVE)
        CHECK_OK(weft_barrier(self->groups[now->group], &now->work));
    else if (now->anchor == MESSAGE)
        CHECK_OK(weft_batch_send_recv(self->groups[now->group], ring, 2, &now->work));
    else
        CHECK_OK(weft_stream_record(self->stream, &now->work));
}

static void attach_idler(program *self, const step *now)
{
    self->idlers++;
    CHECK_OK(weft_work_on_done(now->work, function_for(self, now), &self->idler));
}

static void run_step(program *self, step *now)
{
    const weft_test *t = self->t;
    weft_group *group = self->groups[now->group];
    const bool is_odd = t->rank == now->odd_rank;

    if (now->action == SUM || now->action == QUEUE_SUM) {
        const weft_buffer data = fill(t, now, now->count);
        CHECK_OK(
            weft_all_reduce(group, data, data, WEFT_SUM, now->action == SUM ? NULL : &now->work));
    } else if (now->action == SPREAD) {
        spread(t, group, now);
    } else if (now->action == REFUSE) {
        const weft_buffer data = fill(t, now, 1);
        CHECK_FAILS(weft_all_reduce(group, data, data, is_odd ? 99 : WEFT_SUM, NULL),
                    is_odd ? WEFT_ERR_INVALID : WEFT_ERR_REFUSED, "99");
    } else if (now->action == DISAGREE) {
        const weft_buffer data = fill(t, now, 1 + is_odd);
        CHECK_FAILS(weft_all_reduce(group, data, data, WEFT_SUM, NULL), WEFT_ERR_MISMATCH,
                    "differ in count");
    } else {
        start_anchor(self, now);
        if (now->body)
            CHECK_OK(weft_work_on_done(now->work, function_for(self, now), now->body));
        else if (is_odd)
            attach_idler(self, now);
        if (now->action == ATTACH_AND_WAIT)
            test_await(&now->body->done, 1);
    }
}

static void run_body(body *self)
{
    if (self->count == 0) {
        test_sleep(0.002);
        self->program->idlers--;
        return;
    }
    for (step *each = self->steps; each < self->steps + self->count; each++) {
        if (each->delay > 0)
            test_sleep(each->delay);
        run_step(self->program, each);
    }
    self->done = 1;
}

static void finish(program *self)
{
    for (body *each = self->bodies; each < self->bodies + self->count; each++) {
        test_await(&each->done, 1);
        for (step *now = each->steps; now < each->steps + each->count; now++) {
            if (now->work)
                test_complete(now->work);
            if (now->action == SUM || now->action == QUEUE_SUM)
                check_sum(self->t, now);
            free(now->values);
        }
    }
    while (self->idlers > 0)
        test_sleep(0.001);
}

static void random_programs_keep_their_serial_meaning(weft_test *t)
{
    const uint64_t first_seed = test_setting("WEFT_TEST_SEED", 1) + 1000000 * (uint64_t)t->size;
    const uint64_t rounds = test_setting("WEFT_TEST_ROUNDS", test_is_full() ? 200 : 15);
    weft_group *other;
    weft_stream *stream;

    CHECK_OK(weft_group_split(t->group, 0, 0, NULL, &other));
    CHECK_OK(weft_stream_acquire(WEFT_HOST, WEFT_PRIORITY_NORMAL, &stream));
    for (uint64_t seed = first_seed; seed < first_seed + rounds; seed++) {
        program *self = test_alloc(sizeof *self);
        *self = (program){
            t, {t->group, other}, stream, seed, seed * 8 + 1 + (uint64_t)t->rank, seed % 4 != 0};
        self->idler.program = self;
        run_body(invent(self, 0));
        finish(self);
        free(self);
    }
    /* A rank that refuses does not wait, and must not leave before its peers have heard. */
    for (int i = 0; i < GROUPS; i++)
        CHECK_OK(weft_barrier(i == 0 ? t->group : other, NULL));
    weft_stream_release(stream);
    weft_group_destroy(other);
}

int main(void)
{
    for (int ranks = 2; ranks <= 3; ranks++)
        RUN(random_programs_keep_their_serial_meaning, ranks, .processes = true);
    return test_finish();
}
