#include "recompute/outlook.h"

#include <math.h>

enum { REFINEMENTS = 5, MIDDLE = WEFT_PRICES / 2 };

/* Lowers a line by more than rounding may have raised it. */
#define SAFETY (1 - 1e-12)

/* From 0.01% to a factor of 20,000 on either side, since most walks need prices near the middle. */
static void spread_prices(double *prices, double middle)
{
    prices[0] = 0;
    prices[MIDDLE] = middle;
    for (int i = 1; i < MIDDLE; i++) {
        const double factor = exp(1e-4 * pow(1e5, (i - 1.0) / (MIDDLE - 2)));
        prices[MIDDLE - i] = middle / factor;
        prices[MIDDLE + i] = middle * factor;
    }
}

/* Lowers `prospect` to what starting with `move` achieves. */
static void consider(const weft_outlook *outlook, const weft_move *move, weft_prospect *prospect)
{
    const weft_prospect *after = &outlook->prospects[move->next];
    const int64_t least_room = weft_more_bytes(move->working, move->held + after->least_room);
    double at_least_room = 0;

    if (least_room > outlook->room)
        return;
    if (least_room < prospect->least_room)
        prospect->least_room = least_room;
    /* The move needs its least room, so a steeper line may pass through a flatter one's value
     * there. That is how the limits in mid-walk enter the bound. */
    for (size_t i = 0; i < WEFT_PRICES; i++) {
        const double price = outlook->prices[i];
        const double seconds =
            move->seconds + after->intercepts[i] - price * (double)(least_room - move->held);
        at_least_room = seconds > at_least_room ? seconds : at_least_room;
        const double intercept = at_least_room + price * (double)least_room;
        if (intercept < prospect->intercepts[i])
            prospect->intercepts[i] = intercept;
    }
}

static void look_back(weft_outlook *outlook, const weft_forest *forest)
{
    weft_prospect *end = &outlook->prospects[forest->count];

    end->least_room = outlook->room - outlook->most_held;
    for (size_t i = 0; i < WEFT_PRICES; i++)
        end->intercepts[i] = outlook->prices[i] * (double)end->least_room;
    for (size_t at = forest->count; at-- > 0;) {
        weft_prospect *prospect = &outlook->prospects[at];
        prospect->least_room = WEFT_UNLIMITED_BYTES;
        for (size_t i = 0; i < WEFT_PRICES; i++)
            prospect->intercepts[i] = INFINITY;
        for (int choice = 0; choice < WEFT_CHOICES; choice++)
            consider(outlook, &forest->places[at].moves[choice], prospect);
    }
}

static double average_price(const weft_forest *forest)
{
    double seconds = 0, bytes = 1;

    for (size_t i = 0; i < forest->count; i++) {
        seconds += forest->problem.modules[i].seconds;
        bytes += (double)forest->problem.modules[i].kept_bytes;
    }
    return seconds / bytes;
}

void weft_outlook_survey(weft_outlook *outlook, const weft_forest *forest)
{
    double middle = average_price(forest);

    /* Each round centres the prices on the one that bounded the whole walk best. */
    for (int round = 0; round < REFINEMENTS; round++) {
        size_t best = 0;
        spread_prices(outlook->prices, middle);
        look_back(outlook, forest);
        weft_outlook_seconds(outlook, 0, 0, &best);
        if (best == 0 || best == MIDDLE)
            return;
        middle = outlook->prices[best];
    }
}

double weft_outlook_seconds(const weft_outlook *outlook, size_t place, int64_t held, size_t *price)
{
    const weft_prospect *prospect = &outlook->prospects[place];
    const int64_t room = outlook->room - held;
    double highest = -INFINITY;

    if (room < prospect->least_room)
        return INFINITY;
    /* The lines' values rise to one summit, which moves to higher prices as the room shrinks. */
    for (size_t i = *price; i < WEFT_PRICES; i++) {
        const double seconds = SAFETY * prospect->intercepts[i] - outlook->prices[i] * (double)room;
        if (seconds < highest)
            break;
        highest = seconds;
        *price = i;
    }
    return highest > 0 ? highest : 0;
}
