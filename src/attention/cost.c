#include "attention/cost.h"

weft_unit_costs weft_unit_costs_of(bool on_gpu, weft_dtype dtype, bool spans_hosts)
{
    /* A core of 100 GFLOP/s, 3 GB/s for packing and moving, and 20 microseconds a wait. */
    if (!on_gpu)
        return (weft_unit_costs){.byte = 32, .exchange = 2e6};

    /* An H100's published peaks, with NVLink or one adapter of 400 Gbit/s, and the same wait. */
    const double flop_s = dtype == WEFT_FLOAT32 ? 67e12 : 989e12;
    const double bytes_s = spans_hosts ? 50e9 : 450e9;
    return (weft_unit_costs){.byte = flop_s / bytes_s, .exchange = flop_s * 20e-6};
}

typedef struct team_load {
    double pairs, foreign_keys, tokens;
} team_load;

/* The maximum of each value over the teams. Keys that two runs both see count twice. */
static team_load heaviest(const weft_shards *shards, const weft_schedule *schedule,
                          size_t team_size)
{
    team_load most = {0};

    for (size_t first = 0; first < shards->ranks; first += team_size) {
        const weft_shard team = weft_shard_of(shards, first, team_size);
        size_t foreign_keys = 0;
        double pairs = 0;

        for (size_t run = 0; run < team.run_count; run++) {
            const weft_key_range range = schedule->ranges[team.first_run + run];
            pairs += range.pairs / (double)schedule->mask.rows;
            foreign_keys += range.keys.count - weft_span_overlap(range.keys, team.runs[run]).count;
        }
        foreign_keys = weft_min(foreign_keys, schedule->mask.length - team.tokens);
        most = (team_load){fmax(most.pairs, pairs), fmax(most.foreign_keys, (double)foreign_keys),
                           fmax(most.tokens, (double)team.tokens)};
    }
    return most;
}

/* The cost of the forward pass on the busiest rank. */
static double cost_of(weft_choice choice, weft_unit_costs units, const weft_shape *shape,
                      const weft_shards *shards, const weft_schedule *schedule)
{
    const team_load team = heaviest(shards, schedule, choice.team_size);
    const weft_span heads = weft_heads_of(shape, 0, choice.team_size);
    const size_t teams = shards->ranks / choice.team_size;
    const double size = (double)shape->head_size, value_size = (double)shape->value_size;
    const double width = (double)weft_dtype_size(shape->dtype);
    const double key_cost =
        units.byte * (double)weft_kv_heads_of(shape, heads).count * (size + value_size) * width;
    const double query_cost =
        units.byte * (double)heads.count * (size * width + value_size * sizeof(float));
    const double compute = 2 * team.pairs * (size + value_size) * (double)heads.count;

    if (choice.method == WEFT_METHOD_ALL_GATHER)
        return compute + ((double)schedule->mask.length - team.tokens) * key_cost + units.exchange;

    const double ring =
        fmax(compute, team.foreign_keys * key_cost) + (double)(teams - 1) * units.exchange;
    const double exchanged = team.tokens * (1 - 1 / (double)choice.team_size);
    return ring + exchanged * (query_cost + key_cost) +
           (choice.team_size > 1 ? 2 * units.exchange : 0);
}

static weft_method method_of(size_t team_size, size_t ranks)
{
    if (team_size == 1)
        return WEFT_METHOD_RING;
    return team_size == ranks ? WEFT_METHOD_ULYSSES : WEFT_METHOD_HYBRID;
}

/* If the number of ranks is prime, `only_hybrid` leaves no choice, and gives the ring. */
static weft_choice cheapest_teams(bool only_hybrid, weft_unit_costs units, const weft_shape *shape,
                                  const weft_shards *shards, const weft_schedule *schedule)
{
    weft_choice best = {WEFT_METHOD_RING, 1};
    double least = INFINITY;

    for (size_t team_size = 1; team_size <= shards->ranks; team_size++) {
        const weft_choice next = {method_of(team_size, shards->ranks), team_size};
        if (shards->ranks % team_size != 0 || (only_hybrid && next.method != WEFT_METHOD_HYBRID))
            continue;
        const double cost = cost_of(next, units, shape, shards, schedule);
        best = cost < least ? next : best;
        least = fmin(cost, least);
    }
    return best;
}

weft_choice weft_method_choose(weft_choice wanted, weft_unit_costs units, const weft_shape *shape,
                               const weft_shards *shards, const weft_schedule *schedule)
{
    const weft_choice gather = {WEFT_METHOD_ALL_GATHER, 1};

    if (wanted.method == WEFT_METHOD_RING || wanted.method == WEFT_METHOD_ALL_GATHER)
        return (weft_choice){wanted.method, 1};
    if (wanted.method == WEFT_METHOD_ULYSSES)
        return (weft_choice){wanted.method, shards->ranks};
    if (wanted.team_size > 0)
        return (weft_choice){method_of(wanted.team_size, shards->ranks), wanted.team_size};

    weft_choice best =
        cheapest_teams(wanted.method == WEFT_METHOD_HYBRID, units, shape, shards, schedule);
    if (wanted.method == WEFT_METHOD_HYBRID && best.method != WEFT_METHOD_HYBRID)
        best = cheapest_teams(false, units, shape, shards, schedule);
    if (wanted.method == WEFT_METHOD_AUTO && cost_of(gather, units, shape, shards, schedule) <
                                                 cost_of(best, units, shape, shards, schedule))
        return gather;
    return best;
}
