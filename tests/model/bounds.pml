/* What a search covers. Each has a default, which -D overrides. */
#ifndef RANKS
#define RANKS 2 /* 2 to 4 */
#endif
#ifndef CALLS
#define CALLS 2 /* of each rank */
#endif
#ifndef CHUNKS
#define CHUNKS 1 /* of each call */
#endif

/* The algorithms that a call may use. */
#define SLOTS 1
#define PAIRS 2
#define DIRECT 4
#define AHEAD 8
#ifndef KINDS
#define KINDS (SLOTS | PAIRS | DIRECT | AHEAD)
#endif

/* How often a rank refuses a call, or makes another than its peers. */
#ifndef MISTAKES
#define MISTAKES 0
#endif

/* How often a rank dies, closes early, stalls, times out, aborts, or destroys its group. */
#ifndef FAULTS
#define FAULTS 0
#endif

/* 0: a wait only spins, which leaves room for more ranks and calls. */
#ifndef SLEEPS
#define SLEEPS 1
#endif
