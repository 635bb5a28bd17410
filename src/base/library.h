/* Loads another library on first use, so that weft runs where that library is missing. */
#ifndef WEFT_BASE_LIBRARY_H
#define WEFT_BASE_LIBRARY_H

#include <weft/status.h>

typedef struct weft_symbol {
    const char *name;
    void *pointer; /* to the function pointer that gets its address */
    bool optional;
} weft_symbol;

/* Declare a table's member for the function `name`, and its weft_symbol. Both follow a header macro
 * that renames the function to a later version. */
#define WEFT_SYMBOL_MEMBER(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */
#define WEFT_SYMBOL(table, name) {WEFT_SYMBOL_TEXT(name), (void *)&(table).name},
#define WEFT_SYMBOL_TEXT(name) #name

/* Resolves the symbols from `file`, which stays loaded. A library of that name which the process
 * has loaded already is used, wherever it came from. NULL stands for the global scope. */
weft_status weft_library_load(const char *file, const weft_symbol *symbols, size_t count);

/* The file from which `function` was loaded. */
const char *weft_library_file(void (*function)(void));

#endif
