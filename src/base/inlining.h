/* A small call's cost is its instructions, which lie in a dozen files. With link-time optimisation
 * these two marks give it one straight path, without the checks of other calls. */
#ifndef WEFT_BASE_INLINING_H
#define WEFT_BASE_INLINING_H

/* Inlines everything that the marked function calls. */
#define WEFT_FAST_PATH __attribute__((flatten))

/* Keeps the marked function out of a fast path. */
#define WEFT_SLOW_PATH __attribute__((noinline))

#endif
