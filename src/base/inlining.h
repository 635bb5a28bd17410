/* A small call costs little but its instructions, which lie in a dozen files. With link-time
 * optimisation these two marks give it one straight path, without the checks of other calls. */
#ifndef WEFT_BASE_INLINING_H
#define WEFT_BASE_INLINING_H

/* All that the function calls becomes part of it, */
#define WEFT_FAST_PATH __attribute__((flatten))

/* except for these. */
#define WEFT_SLOW_PATH __attribute__((noinline))

#endif
