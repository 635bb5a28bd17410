/* Writing text into JSON. */
#ifndef WEFT_BASE_JSON_H
#define WEFT_BASE_JSON_H

#include <stdio.h>

/* Quotes and escapes `string`. Bytes that are not UTF-8 become U+FFFD. */
void weft_json_write_string(FILE *file, const char *string);

#endif
